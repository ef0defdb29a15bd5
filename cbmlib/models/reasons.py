"""Why a model gave its answer: one signed number for each concept."""

from dataclasses import dataclass

import numpy as np

from cbmlib.models.heads import AdditiveHead
from cbmlib.models.inference import Corrections, Inputs, contributions, effects, predict
from cbmlib.models.model import ConceptModel
from cbmlib.models.residual import has_residual


@dataclass(frozen=True)
class Reasons:
    kind: str  # "contribution" or "effect"
    concepts: np.ndarray  # (rows, k); above 0 speaks for the predicted class
    rest: np.ndarray | None  # (rows,): what no correction changes, such as side units and the bias


def reasons(model: ConceptModel, x: Inputs, corrections: Corrections | None = None) -> Reasons:
    """Each concept's part in the predicted class's lead over the runner-up, in logits.

    It is counted from midway between on and off, or from no evidence, so that a concept's absence
    is a reason too. Where the logits are no sum, it is the predicted class's probability with the
    concept as it is read, minus with its opposite, and with the other concepts uncorrected.
    """
    seen = predict(model, x, corrections)
    if isinstance(model.head, AdditiveHead):
        terms = contributions(model, x, corrections)
        if not has_residual(model):  # whose terms are counted from no evidence already
            on, off = (
                contributions(model, x, dict.fromkeys(model.spec.concept_names, state))
                for state in (1, 0)
            )
            terms = terms - (on + off) / 2
        parts = seen.lead(terms)
        return Reasons("contribution", parts, seen.lead(seen.logits) - parts.sum(1))
    read = seen.concepts.astype(float)
    for name, values in (corrections or {}).items():
        column, given = read[:, model.spec.concept_names.index(name)], np.asarray(values, float)
        column[:] = np.where(np.isnan(given), column, given)
    on_predicted = effects(model, x)[np.arange(len(read)), :, seen.labels]
    return Reasons("effect", (2 * read - 1) * on_predicted, None)
