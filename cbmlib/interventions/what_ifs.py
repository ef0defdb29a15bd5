"""What-ifs: a model's answer had a concept been different, with all else as it is."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from cbmlib.data import ConceptData, Split
from cbmlib.data.arrays import unwrapped
from cbmlib.data.base import Raw
from cbmlib.device import choose_device
from cbmlib.errors import CbmlibError, require_known
from cbmlib.interventions.curves import Decode, Expert, decoders, require_fit
from cbmlib.models import RECIPES, ConceptModel, Settings, foreign
from cbmlib.models.anchor import Anchor, ConceptRule
from cbmlib.models.base import Code, Spec
from cbmlib.models.inference import (
    Inputs,
    Interventions,
    as_inputs,
    concept_chances,
    intervention_table,
    one_state,
)
from cbmlib.models.residual import reads_a_residual
from cbmlib.models.settings import share
from cbmlib.training.anchoring import MODEL_ROWS, at_most, fit_rule, fit_weights, joined_to

ANSWERS = ("anchored", "own")
Model = ConceptModel | foreign.Model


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

    @torch.no_grad()
    def joined_to(self, model: Model) -> Anchor:
        """Return this model's anchor. Store it as `model.anchor` to have it saved too."""
        require_fit(model, self.data, Expert())
        if isinstance(model, ConceptModel):
            return joined_to(model, self.rule, self.data, self.seed)
        rows, logits = at_most(MODEL_ROWS, self.data["val"], self.seed), []
        classes = len(self.data.class_names)
        for batch, decode, _ in decoders(model, rows, classes, self.data.image_size):
            concepts = torch.tensor(rows.c[batch])
            logits.append(decode(concepts, torch.zeros_like(concepts, dtype=torch.bool)))
        return fit_weights(self.rule, torch.cat(logits), rows)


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
        The concepts' new values, in the form of `predict`'s corrections.
    known : dict or data frame, optional
        The rows' own true concepts, likewise. They first correct the model's predicted ones. Your
        own model needs them, since cbmlib cannot see what it predicts of the concepts.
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
    >>> from cbmlib import data, training
    >>> xor, row = data.load("xor"), [[0.9, 0.9]]  # both concepts are on, so its class is 0
    >>> model = training.train("cem", xor, Settings(hidden=(32,), learning_rate=0.02, epochs=5))
    >>> chances = what_if(model, row, {"x1 > 0.5": 0})
    >>> int(chances.argmax()), chances.answer
    (1, 'anchored')
    """
    if not callable(model):
        raise CbmlibError("what_if needs a model. Of a ConceptClassifier, give its `model_`.")
    keep = share("keep", keep)
    changes, known = _by_name(changes), _by_name({} if known is None else known)
    joined = chosen_anchor(model, answer, anchor)
    if not isinstance(model, ConceptModel):
        if anchor is None:
            raise CbmlibError("For your own model's own answer, call it with the changed concepts.")
        assert joined is not None
        chances = _of_your_model(model, x, changes, known, anchor.data, joined, keep)
        return chances.view(AnchoredAnswer)
    inputs = as_inputs(model, x)
    before = intervention_table(model.spec, len(inputs), known)
    after = intervention_table(model.spec, len(inputs), changes)
    rows = Split(inputs, before, np.zeros(len(inputs), int))
    chances = answers(model, rows, model.spec.classes, after[None], joined, [keep])[0, 0]
    return chances.view(AnchoredAnswer if joined else OwnAnswer)


def _by_name(concepts: Any) -> Interventions:
    """Return a dict or a data frame of concepts as a dict."""
    concepts = unwrapped(concepts)
    if not isinstance(concepts, Mapping | pd.DataFrame):
        raise CbmlibError(
            "Give changes and known by name, such as {'warm': 1}. From an array c of shape "
            "(rows, k), that is dict(zip(concept_names, c.T))."
        )
    return {name: concepts[name] for name in concepts}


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
    model: Model, answer: str, anchor: UnjoinedAnchor | None, data: ConceptData | None = None
) -> Anchor | None:
    """Return the anchor that gives this answer, or None if the model gives it by itself.

    A missing anchor is fitted on `data`, where the caller has the model's data at hand.
    """
    if require_known("answer", answer, ANSWERS) == "own":
        if anchor is not None:
            raise CbmlibError("The model's own answer takes no anchor. Leave one of the two out.")
        return None
    if anchor is not None:
        if not isinstance(anchor, UnjoinedAnchor):
            raise CbmlibError("anchor must come from fit_anchor(data). Fit it again.")
        return anchor.joined_to(model)
    if isinstance(model, ConceptModel) and (model.anchor or not reads_a_residual(model)):
        return model.anchor
    if data is None:
        raise CbmlibError(
            "This model carries no anchor, and without one it may ignore a what-if. Give "
            "anchor=fit_anchor(data), from cbmlib.interventions, with the data that it was "
            "trained on. For a cbmlib model's own answer, give answer='own'."
        )
    return fit_anchor(data, device="cpu").joined_to(model)


@torch.no_grad()
def answers(
    model: Model,
    rows: Split,
    classes: int,
    changes: np.ndarray,
    anchor: Anchor | None = None,
    keeps: Sequence[float] = (1.0,),
    image_size: int | None = None,
    trial_rows: Split | None = None,
) -> np.ndarray:
    """Return probabilities (keeps, sets, rows, classes) for each set of `changes` (sets, rows, k).

    They are the model's own answers, unless an anchor is given. `rows.c` holds what is known.
    """
    batches = []
    for batch, decode, code in decoders(model, rows, classes, image_size, trial_rows):
        tables = np.vstack([rows.c[None, batch], changes[:, batch]])
        known, *sets = torch.tensor(tables, device=code.logits.device if code else "cpu")
        if isinstance(model, ConceptModel) and code:
            as_read = _read_concepts(model, code, anchor)
            known, *sets = (one_state(model.spec, table, as_read) for table in (known, *sets))
        else:
            as_read = known
        if anchor:
            chances = _anchored_answers(decode, anchor, as_read, known, sets, keeps)
        else:
            chances = _own_answers(model, decode, code, known, sets, keeps)
        batches.append(torch.stack(chances).unflatten(0, (len(keeps), len(sets))).cpu())
    return torch.cat(batches, 2).float().numpy()


def _anchored_answers(
    decode: Decode,
    anchor: Anchor,
    as_read: Tensor,
    known: Tensor,
    sets: list[Tensor],
    keeps: Sequence[float],
) -> list[Tensor]:
    """Return the probabilities for each share and set. `as_read` has the model's concepts."""
    takes_corrections = anchor.reader is None
    logits = decode(known, ~known.isnan() & takes_corrections).float().cpu()
    before = _overwritten(as_read, known).cpu()
    before = _overwritten(anchor.rule.base_rates, before)  # your own model's may be blank
    afters = [_overwritten(before, changes.cpu()) for changes in sets]
    return [anchor.what_if(logits, before, after, keep) for keep in keeps for after in afters]


def _own_answers(
    model: Model,
    decode: Decode,
    code: Code | None,
    known: Tensor,
    sets: list[Tensor],
    keeps: Sequence[float],
) -> list[Tensor]:
    """Return the model's own probabilities for each share and set."""
    if isinstance(model, ConceptModel) and code:
        logits = [model.what_if(code, known, changes, keep) for keep in keeps for changes in sets]
    else:
        merged = [_overwritten(known, changes) for changes in sets]
        logits = [decode(concepts, ~concepts.isnan()) for concepts in merged] * len(keeps)
    return [table.softmax(1) for table in logits]


def _read_concepts(model: ConceptModel, code: Code, anchor: Anchor | None) -> Tensor:
    """Return the concepts' probabilities: the model's, or else those that its anchor reads."""
    if anchor is None or RECIPES[model.spec.recipe].learns_concepts:
        return concept_chances(model.spec, code)
    head_input = model.head_input(code).mean(0)
    return anchor.read_concepts(head_input.cpu()).to(head_input.device)


def _overwritten(concepts: Tensor, values: Tensor) -> Tensor:
    """Return the concepts, with those of `values` in their place wherever they are not blank."""
    return torch.where(values.isnan(), concepts, values)


def _of_your_model(
    model: foreign.Model,
    x: Any,
    changes: Interventions,
    known: Interventions,
    data: ConceptData,
    anchor: Anchor,
    keep: float,
) -> np.ndarray:
    """Return `what_if` for a user's callable, whose concepts and classes are those of `data`."""
    x = _like(data["val"].x, x)
    names = list(data.concept_names)
    spec = Spec("", 0, names, list(data.class_names), Settings(), data.competing)
    before = torch.tensor(intervention_table(spec, len(x), known))
    after = torch.tensor(intervention_table(spec, len(x), changes))
    likelier = before.nan_to_num(0.5)
    before, after = one_state(spec, before, likelier), one_state(spec, after, likelier)
    is_changed = ~after.isnan()
    products = anchor.rule.products.float()
    interacts = is_changed.float() @ products.T @ products > 0  # with a changed concept
    is_missing = (before.isnan() & (is_changed | interacts)).any(0)
    if is_missing.any():
        missing = names[is_missing.int().argmax()]
        raise CbmlibError(
            "A what-if on your own model needs each row's present concepts, true or as your model "
            f"predicts them. Give them as `known`, which lacks {missing!r} in some or all rows."
        )
    rows = Split(x, before.numpy(), np.zeros(len(x), int))
    trial_rows = at_most(MODEL_ROWS, data["val"], seed=0)  # a few rows' logits may lie in 0 to 1
    sets = after[None].numpy()
    chances = answers(model, rows, spec.classes, sets, anchor, [keep], data.image_size, trial_rows)
    return chances[0, 0]


def _like(examples: np.ndarray | Raw, x: Any) -> np.ndarray | Raw:
    """Return `x` in the form of the `examples`, which is the one that a user's model reads."""
    x = [x] if isinstance(x, str | Path) else unwrapped(x)
    if isinstance(examples, Raw):
        x = x if isinstance(x, Raw) else type(examples)(x)
        fits, form = type(x) is type(examples), type(examples).__name__
    else:
        x = x if isinstance(x, Raw) else np.asarray(x)
        fits = isinstance(x, np.ndarray) and x.shape[1:] == examples.shape[1:]
        form = f"rows of the shape {examples.shape[1:]}"
    if not fits or not len(x):
        raise CbmlibError(f"x must be one or more {form}, as in the anchor's data.")
    return x
