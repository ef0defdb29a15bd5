"""What-ifs: a model's answer had a concept been different, with all else as it is.

For its *own* answer, a model usually only sets the concepts. But its *head*, the final classifier,
may also read a *residual* that still tells of their old values, and so ignore the change. The
*anchored* answer takes the change's effect from a *rule*, which is a logistic regression of the
label on the true concepts and on some products of them. An *anchor* is a rule joined to one model's
logits.

A `code` is what a model's bottleneck makes of a batch of rows. A table of concepts is (rows, k),
with NaN for a *blank*, where no value is given. A *category* is several 0/1 concepts, its *states*,
of which one is on.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from cbmlib.data import ConceptData
from cbmlib.data.arrays import unwrapped
from cbmlib.device import choose_device
from cbmlib.errors import CbmlibError, require_known
from cbmlib.models.anchor import Anchor, ConceptRule
from cbmlib.models.base import Code, ConceptModel, Spec
from cbmlib.models.foreign import Model
from cbmlib.models.inference import concept_chances
from cbmlib.models.inputs import (
    Inputs,
    Interventions,
    as_inputs,
    completed,
    encoded,
    intervention_table,
)
from cbmlib.models.residual import reads_a_residual
from cbmlib.models.settings import share
from cbmlib.models.wrapping import as_concept_model
from cbmlib.training.anchoring import anchor_for, fit_rule, joined_to, sample_of


class Answer(np.ndarray):
    """A what-if's class probabilities, which say in `answer` and in their repr which they are."""

    answer: ClassVar[str]

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        """Return what is computed from an answer as a plain array or number."""
        return np.asarray(array)[()]


class AnchoredAnswer(Answer):
    answer = "anchored"


class OwnAnswer(Answer):
    answer = "own"


@dataclass(frozen=True)
class UnjoinedAnchor:
    """What `fit_anchor` returns: a rule, and the rows on which it is joined to any model."""

    rule: ConceptRule
    data: ConceptData
    seed: int

    def wrapped(self, model: Model) -> ConceptModel:
        """Return the model as a `ConceptModel` of this anchor's data."""
        return as_concept_model(model, self.data, sample_of(self.data["val"], self.seed))

    def joined_to(self, model: Model) -> Anchor:
        """Return this model's anchor. Store it as `model.anchor` to have it saved too."""
        return joined_to(self.wrapped(model), self.rule, self.data, self.seed)


def what_if(
    model: Model,
    x: Inputs,
    changes: Interventions,
    *,
    known: Interventions | None = None,
    answer: str = "anchored",
    anchor: UnjoinedAnchor | None = None,
    keep: float = 1.0,
) -> Answer:
    """Return each row's class probabilities, had some of its concepts been different.

    Parameters
    ----------
    model : ConceptModel; or with an `anchor`, any callable as for `intervention_curve`
    x : (rows, inputs), or as for `predict`
    changes : dict or data frame
        The concepts' new values, in the form of `predict`'s interventions.
    known : dict or data frame, optional
        The rows' own true concepts, likewise, which are set first, as interventions. Your own
        model needs them, since cbmlib cannot see what it predicts of the concepts.
    answer : {"anchored", "own"}
        The anchored answer holds the model's residual fixed. The model's own answer only sets the
        concepts, which most models with a residual ignore. A model that needs no anchor gives its
        own answer under both names.
    anchor : optional
        From `fit_anchor`, for a model that does not carry its own.
    keep : float
        The share of the residual that outlasts a change. Lower it only if real edits of your
        examples, scored by `what_if_scores` on the validation rows, call for that.

    Returns
    -------
    ndarray of shape (rows, classes)
        Its attribute `answer` says which answer it holds.

    Examples
    --------
    >>> from cbmlib import data, models, training
    >>> settings = models.Settings(hidden=(32,), learning_rate=0.02, epochs=5)
    >>> model = training.train("cem", data.load("xor"), settings)
    >>> row = [[0.9, 0.9]]  # both concepts are on, so its class is 0
    >>> chances = what_if(model, row, {"x1 > 0.5": 0})
    >>> int(chances.argmax()), chances.answer
    (1, 'anchored')
    """
    if not callable(model):
        raise CbmlibError("what_if needs a model. Of a ConceptClassifier, give its `model_`.")
    keep = share("keep", keep)
    if isinstance(anchor, UnjoinedAnchor):
        model = anchor.wrapped(model)
    if not isinstance(model, ConceptModel):
        raise CbmlibError(
            "A what-if on your own model needs anchor=fit_anchor(data), from cbmlib.interventions, "
            "with the data that it was trained on. For its own answer, call it with the changed "
            "concepts."
        )
    joined = chosen_anchor(model, answer, anchor)
    inputs = as_inputs(model, x)
    before = intervention_table(model.spec, len(inputs), as_dict({} if known is None else known))
    after = intervention_table(model.spec, len(inputs), as_dict(changes))
    if model.is_opaque and joined:
        before, after = _completed_from_known(model.spec, joined.rule, before, after)
    chances = answers(model, inputs, before, after[None], anchor=joined, keeps=[keep])[0, 0]
    return chances.view(AnchoredAnswer if joined else OwnAnswer)


def as_dict(concepts: Any) -> Interventions:
    """Return a dict or a data frame of concepts as a dict.

    A data frame of Polars or PyArrow is first `unwrapped` into one of pandas. Anything without
    names, such as an array, raises an error.
    """
    concepts = unwrapped(concepts)
    if not isinstance(concepts, Mapping | pd.DataFrame):
        raise CbmlibError(
            "Give changes and known by name, such as {'warm': 1}. From an array c of shape "
            "(rows, k), that is dict(zip(concept_names, c.T))."
        )
    return {name: concepts[name] for name in concepts}


def _completed_from_known(
    spec: Spec, rule: ConceptRule, known: np.ndarray, changes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return both tables (rows, k) with whole categories, for a model that shows no concepts.

    That is a user's own model, of which only the class logits can be seen. `known` holds the rows'
    present concepts, and `changes` their new values. Where a category is partly set, `completed`
    gives what is left of 1 to the blank state with the highest score, and 0 to the other blank
    ones.

    No prediction can stand in for a blank here. So `known` must hold each concept that changes, and
    each that the rule multiplies with one, or an error is raised.
    """
    scores = torch.tensor(known).nan_to_num(0.5)  # so a blank ranks between on and off
    before = completed(spec, torch.tensor(known), scores)
    after = completed(spec, torch.tensor(changes), scores)
    is_changed = ~after.isnan()
    products = rule.products.float()  # (products, k), with 1 for the concepts that each multiplies
    interacts = is_changed.float() @ products.T @ products > 0  # with a changed concept
    is_missing = (before.isnan() & (is_changed | interacts)).any(0)
    if is_missing.any():
        missing = spec.concept_names[is_missing.int().argmax()]
        raise CbmlibError(
            "A what-if on your own model needs each row's present concepts, true or as your model "
            f"predicts them. Give them as `known`, which lacks {missing!r} in some or all rows."
        )
    return before.numpy(), after.numpy()


def fit_anchor(
    data: ConceptData, seed: int = 0, device: str | torch.device = "auto"
) -> UnjoinedAnchor:
    """Fit an anchor for a model that carries none: your own, or one from an older file.

    It learns p(y | c) from the true concepts, and `what_if` joins that to the model's residual on
    the validation rows. So the model must not have been trained on those rows.

    Parameters
    ----------
    data : ConceptData
    seed : int
        Fixes which rows are drawn from a large dataset.
    device : str

    Examples
    --------
    >>> from cbmlib import data
    >>> def own_model(x, concepts, mask):  # it ignores interventions
    ...     return -40 * (x[:, 0] - 0.5) * (x[:, 1] - 0.5)
    >>> known = {"x1 > 0.5": 1, "x2 > 0.5": 1}
    >>> anchor = fit_anchor(data.load("xor"))
    >>> int(what_if(own_model, [[0.9, 0.9]], {"x1 > 0.5": 0}, known=known, anchor=anchor).argmax())
    1
    """
    if not isinstance(data, ConceptData):
        raise CbmlibError("Give fit_anchor the whole ConceptData that the model was trained on.")
    return UnjoinedAnchor(fit_rule(data, seed, choose_device(device)), data, seed)


def chosen_anchor(
    model: ConceptModel, answer: str, anchor: UnjoinedAnchor | None, data: ConceptData | None = None
) -> Anchor | None:
    """Return the anchor that gives this answer, or None if the model gives it by itself.

    A missing anchor is fitted on `data`, where the caller has the model's data at hand.
    """
    if require_known("answer", answer, ("anchored", "own")) == "own":
        if anchor is not None:
            raise CbmlibError("The model's own answer takes no anchor. Leave one of the two out.")
        return None
    if anchor is not None:
        if not isinstance(anchor, UnjoinedAnchor):
            raise CbmlibError("anchor must come from fit_anchor(data). Fit it again.")
        return anchor.joined_to(model)
    if model.anchor:
        return model.anchor
    if not reads_a_residual(model):  # its concepts' scores may still leak
        return None if data is None else anchor_for(model, data)
    if data is None:
        raise CbmlibError(
            "This model carries no anchor, and without one it may ignore a what-if. Give "
            "anchor=fit_anchor(data), from cbmlib.interventions, with the data that it was "
            "trained on. For a cbmlib model's own answer, give answer='own'."
        )
    return fit_anchor(data, device="cpu").joined_to(model)


@torch.no_grad()
def answers(
    model: ConceptModel,
    x: Inputs,
    known: np.ndarray,
    sets: np.ndarray,
    *,
    anchor: Anchor | None = None,
    keeps: Sequence[float] = (1.0,),
) -> np.ndarray:
    """Return the class probabilities (keeps, sets, rows, classes) of several what-ifs at once.

    `known` (rows, k) holds the rows' true concepts, and `sets` (sets, rows, k) each what-if's
    changes, both with NaN elsewhere. The answers are the model's own, unless an anchor is given.
    """
    batches = []
    for rows, code in encoded(model, x):
        predicted = _predicted_concepts(model, code, anchor)
        tables = list(torch.tensor(np.vstack([known[None, rows], sets[:, rows]])).to(model.device))
        if not model.is_opaque:  # which does not show a category's likeliest state
            tables = [completed(model.spec, table, predicted) for table in tables]
        truth, *all_changes = tables
        questions = [(changes, keep) for keep in keeps for changes in all_changes]
        if anchor:
            # A model whose concepts the anchor must read for it takes no interventions.
            logits = model.decode(code, truth, ~truth.isnan() & (anchor.reader is None))
            logits = logits.float().cpu()
            before = _filled(_filled(truth, predicted), anchor.rule.base_rates)
            # The residual comes from the logits before any intervention, as in the anchor's fit.
            # After one, it would hold the known concepts too, and so resist their change.
            residual = anchor.residual(model.decode(code).float().cpu(), before)
            chances = [
                anchor.what_if(logits, residual, before, _filled(changes, before), keep)
                for changes, keep in questions
            ]
        else:
            chances = [model.what_if(code, truth, *question).softmax(1) for question in questions]
        batches.append(torch.stack(chances).unflatten(0, (len(keeps), len(sets))).cpu())
    return torch.cat(batches, 2).float().numpy()


def _predicted_concepts(model: ConceptModel, code: Code, anchor: Anchor | None) -> Tensor:
    """Return the concepts' probabilities (rows, k): by the anchor's reader, or else the model's.

    A model that is not trained to predict concepts, such as a black box, has none to give. Its
    anchor then has a *reader*: a logistic regression of the concepts on the input of the model's
    head. An anchor's tensors stay on the CPU.
    """
    if anchor is None or anchor.reader is None:
        return concept_chances(model.spec, code)
    # The head's input is (draws, rows, width), with several draws only if the model is random.
    return anchor.read_concepts(model.head_input(code).mean(0).cpu()).to(model.device)


def _filled(concepts: Tensor, fallback: Tensor) -> Tensor:
    """Return the concepts on the CPU, with each blank replaced by its value in `fallback`."""
    return torch.where(concepts.isnan().cpu(), fallback.cpu(), concepts.cpu())
