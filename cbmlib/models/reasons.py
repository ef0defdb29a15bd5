"""Why a model gave its answer: one signed number for each concept."""

from dataclasses import dataclass

import numpy as np

from cbmlib.models.heads import AdditiveHead
from cbmlib.models.inference import Corrections, Inputs, contributions, effects, predict
from cbmlib.models.model import ConceptModel


@dataclass(frozen=True)
class Reasons:
    kind: str  # "contribution" or "effect"
    concepts: np.ndarray  # (rows, k); above 0 speaks for the predicted class
    rest: np.ndarray | None  # (rows,): what no correction changes, such as side units and the bias


def reasons(model: ConceptModel, x: Inputs, corrections: Corrections | None = None) -> Reasons:
    """Each concept's part in the predicted class's lead over the runner-up, in logits.

    It is counted from midway between on and off, so that a concept's absence is a reason too.
    Where the logits are no sum, it is the predicted class's probability with the concept as it is
    read, minus with its opposite, and with the other concepts uncorrected.
    """
    seen = predict(model, x, corrections)
    rows, (best, second) = (
        np.arange(len(seen.logits)),
        np.argsort(-seen.logits, 1, "stable")[:, :2].T,
    )
    if isinstance(model.head, AdditiveHead):
        on, off = (
            contributions(model, x, dict.fromkeys(model.spec.concept_names, state))
            for state in (1, 0)
        )
        terms = contributions(model, x, corrections) - (on + off) / 2
        parts = terms[rows, :, best] - terms[rows, :, second]
        lead = seen.logits[rows, best] - seen.logits[rows, second]
        return Reasons("contribution", parts, lead - parts.sum(1))
    read = seen.concepts.astype(float)
    for name, values in (corrections or {}).items():
        column, given = read[:, model.spec.concept_names.index(name)], np.asarray(values, float)
        column[:] = np.where(np.isnan(given), column, given)
    return Reasons("effect", (2 * read - 1) * effects(model, x)[rows, :, best], None)
