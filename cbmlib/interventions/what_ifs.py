"""What-ifs: a model's answer had a concept been different, and its score against real edits.

Any model's log probabilities l(x) can be anchored to a classifier p(y | c) of true concepts:

    log p(y | c') + keep (l(x) - log p(y | c)),   for the row's own concepts c and the new ones c'
"""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import permutations
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from cbmlib.data import ConceptData, Split
from cbmlib.errors import CbmlibError, Note, require_known
from cbmlib.interventions.curves import Expert, decoders, require_fit
from cbmlib.measures import Sample
from cbmlib.models import RECIPES, ConceptModel, Settings, foreign
from cbmlib.models.base import Code, kept_share
from cbmlib.models.inference import (
    Corrections,
    Inputs,
    as_inputs,
    concept_chances,
    intervention_table,
    one_state,
)
from cbmlib.models.settings import share
from cbmlib.training import train

KEEP = 0.25  # as CEBaB's validation pairs choose it
ANCHOR_STEPS, ANCHOR_BATCH = 800, 256
LARGEST_GROUP = 1000  # versions of one example; their pairs grow with the square
Model = ConceptModel | foreign.Model


def what_if(
    model: Model,
    x: Inputs,
    changes: Corrections,
    *,
    known: Corrections | None = None,
    anchor: ConceptModel | None = None,
    keep: float = KEEP,
) -> np.ndarray:
    """The class probabilities that each row would have, had some of its concepts been different.

    Parameters
    ----------
    model : ConceptModel; or with an `anchor`, any callable as for `intervention_curve`
    x : (rows, inputs), or as for `predict`
    changes : dict
        The concepts' new values, in the form of `predict`'s corrections.
    known : dict, optional
        The rows' own true concepts, likewise. They first correct the model's predicted ones.
    anchor : ConceptModel, optional
        From `fit_anchor`. It gives the anchored answer in place of the model's own.
    keep : float
        The share of the residual that outlasts a change, in an anchored answer or ChainCBM's.

    Returns
    -------
    ndarray of shape (rows, classes)

    Examples
    --------
    >>> from cbmlib import data
    >>> xor, row = data.load("xor"), [[0.9, 0.9]]  # both concepts are on, so its class is 0
    >>> model = train("black-box", xor, Settings(max_steps=1))
    >>> given = {"known": {"x1 > 0.5": 1, "x2 > 0.5": 1}, "anchor": fit_anchor(xor)}
    >>> int(what_if(model, row, {"x1 > 0.5": 0}, **given).argmax())
    1
    """
    _require_usable(model, anchor, [keep])
    if not isinstance(changes, Mapping) or not isinstance(known, Mapping | None):
        raise CbmlibError(
            "Give changes and known by name, such as {'warm': 1}. From an array c of shape "
            "(rows, k), that is dict(zip(concept_names, c.T))."
        )
    if not (named := model if isinstance(model, ConceptModel) else anchor):
        raise CbmlibError("Your own model needs an anchor here. For its own answer, call it.")
    if anchor and not known and not _knows_concepts(model):
        raise CbmlibError(
            "This model predicts no concepts, so an anchored what-if needs the rows' own. Give "
            "them as `known`, or with --use-concepts."
        )
    inputs: Any = as_inputs(model, x) if isinstance(model, ConceptModel) else x
    spec, rows = named.spec, len(inputs)
    before, after = (intervention_table(spec, rows, own or {}) for own in (known, changes))
    split = Split(inputs, before, np.zeros(rows, int))
    return answers(model, split, spec.classes, after[None], anchor, [keep])[0, 0]


def fit_anchor(
    data: ConceptData, seed: int = 0, device: str | torch.device = "auto"
) -> ConceptModel:
    """A classifier p(y | c) of the true concepts alone, to which any model can be anchored.

    It is a black box whose inputs are the concepts, with 0.5 for a blank, and can be saved as one.

    Examples
    --------
    >>> from cbmlib import data, models
    >>> models.predict(fit_anchor(data.load("xor")), [[0, 1], [1, 1]]).labels.tolist()
    [1, 0]
    """
    splits = {name: replace(rows, x=rows.states) for name, rows in data.splits.items()}
    names = data.concept_names, data.class_names, data.groups
    concepts = ConceptData(data.name, splits, *names, origin=data.origin)
    epochs = math.ceil(ANCHOR_STEPS / math.ceil(len(data["train"]) / ANCHOR_BATCH))
    settings = Settings(learning_rate=0.01, batch_size=ANCHOR_BATCH, monitor="loss")
    settings = settings.changed(epochs=epochs, patience=min(30, math.ceil(epochs / 4)))
    with warnings.catch_warnings(action="ignore", category=Note):  # concepts may say nothing
        return train("black-box", concepts, settings, seed=seed, device=device)


def pairs_of(data: ConceptData, split: str = "test") -> tuple[np.ndarray, np.ndarray]:
    """The ordered pairs of rows that are versions of one example, with one concept changed.

    Versions share their entry in `patients`. A category counts as one concept, and both rows must
    have the same blanks.

    Returns
    -------
    first, second : ndarrays of row numbers, of shape (pairs,)

    Examples
    --------
    >>> rows = Split(np.eye(3), [[0, 0], [0, 1], [1, 1]], [0, 0, 1], patients=[7, 7, 7])
    >>> data = ConceptData("edits", dict.fromkeys(["train", "val", "test"], rows), [*"ab"], [*"01"])
    >>> np.transpose(pairs_of(data)).tolist()
    [[0, 1], [1, 0], [1, 2], [2, 1]]
    """
    rows = data[require_known("split", split, data.splits)]
    versions = pd.Series(rows.units).groupby(rows.units).indices.values()
    if (most := max(map(len, versions))) > LARGEST_GROUP:
        raise CbmlibError(
            f"A group of {most:,} rows is too large to be one example's versions. Give each "
            "example a group of its own."
        )
    candidates = [pair for own in versions for pair in permutations(own, 2)]
    first, second = np.array(candidates, int).reshape(-1, 2).T
    differs, blank = rows.states[first] != rows.states[second], np.isnan(rows.c)
    changed = sum(differs[:, columns].any(1) for columns in data.variables.values())
    kept = (changed == 1) & (blank[first] == blank[second]).all(1)
    return first[kept], second[kept]


def what_if_scores(
    model: Model,
    data: ConceptData,
    *,
    split: str = "test",
    anchor: ConceptModel | None = None,
    keep: float = KEEP,
) -> dict[str, Sample]:
    """Score what-ifs on `pairs_of(data)`: a model gets the first row and the second's concepts.

    Parameters
    ----------
    model : ConceptModel, or any callable as for `intervention_curve`
    data : ConceptData
    split : str
    anchor, keep
        As for `what_if`.

    Returns
    -------
    dict of Sample, with each example's pairs as one unit
        `what_if_accuracy` is how often the model names the second row's class. The others need
        classes in a meaningful order, such as ratings. `what_if_effect` is the mean size of the
        change in the expected class, over that of the true change, so any movement raises it.
        `what_if_signed_effect` counts a change only by how far it goes the true way.

    Examples
    --------
    >>> from cbmlib.data.synthetic import reviews
    >>> ignoring = lambda x, concepts, mask: x[:, :5]
    >>> what_if_scores(ignoring, reviews())["what_if_effect"].mean
    0.0
    """
    return scores_by_keep(model, data, split, anchor, [keep])[0]


def scores_by_keep(
    model: Model, data: ConceptData, split: str, anchor: ConceptModel | None, keeps: Sequence[float]
) -> list[dict[str, Sample]]:
    _require_usable(model, anchor, keeps)
    for own in [model, anchor] if anchor else [model]:
        require_fit(own, data, Expert())
    first, second = pairs_of(data, split)
    if not len(first):
        raise CbmlibError(
            f"The {split} split has no pairs: rows of one group that differ in one concept. Give "
            "each example's versions the same group. Without pairs, see an audit's agreement."
        )
    rows, classes = data[split], len(data.class_names)
    sets = np.stack([rows.c[first], rows.c[second]])
    found = answers(model, rows[first], classes, sets, anchor, keeps, data.image_size)
    true_change, units = rows.y[second] - rows.y[first], rows.units[first]

    def share_of_change(made: np.ndarray) -> Sample:
        """Each pair's value is the ratio plus its influence on it, as in `scoring`."""
        sizes = np.abs(true_change)
        ratio = made.sum() / max(sizes.sum(), 1)
        return Sample(ratio + (made - ratio * sizes) / max(sizes.mean(), 1e-12), units)

    def scored(before: np.ndarray, after: np.ndarray) -> dict[str, Sample]:
        change = (after - before) @ np.arange(classes)
        return {
            "what_if_accuracy": Sample(after.argmax(1) == rows.y[second], units),
            "what_if_effect": share_of_change(np.abs(change)),
            "what_if_signed_effect": share_of_change(change * np.sign(true_change)),
        }

    return [scored(*own) for own in found]


@torch.no_grad()
def answers(
    model: Model,
    rows: Split,
    classes: int,
    changes: np.ndarray,
    anchor: ConceptModel | None = None,
    keeps: Sequence[float] = (KEEP,),
    image_size: int | None = None,
) -> np.ndarray:
    """Probabilities (keeps, sets, rows, classes) under each set of `changes` (sets, rows, k)."""
    found = []
    for batch, decode, code in decoders(model, rows, classes, image_size):
        device = code.logits.device if code else "cpu"
        known, *sets = torch.tensor(
            np.vstack([rows.c[None, batch], changes[:, batch]]), device=device
        )
        if named := model if isinstance(model, ConceptModel) else anchor:
            likelier = code.logits if code else known.nan_to_num(0.5)
            known, *sets = (one_state(named.spec, own, likelier) for own in (known, *sets))
        if anchor:
            own = _own_concepts(model, code, known)
            takes_corrections = _knows_concepts(model) or not isinstance(model, ConceptModel)
            as_is = decode(known, ~known.isnan() & takes_corrections)
            logits = [[_anchored(anchor, as_is, own, c, keep) for c in sets] for keep in keeps]
        elif isinstance(model, ConceptModel) and code:
            logits = [[model.what_if(code, known, c, keep) for c in sets] for keep in keeps]
        else:
            merged = [known.where(c.isnan(), c) for c in sets]
            logits = [[decode(c, ~c.isnan()) for c in merged]] * len(keeps)
        found.append(torch.stack([torch.stack(own) for own in logits]).softmax(3).cpu())
    return torch.cat(found, 2).float().numpy()


def _anchored(
    anchor: ConceptModel, logits: Tensor, own: Tensor, changes: Tensor, keep: float
) -> Tensor:
    changed = own.where(changes.isnan(), changes)
    before, after = (anchor.eval()(c.to(anchor.device)).to(logits.device) for c in (own, changed))
    return after + kept_share(own, changed, keep) * (logits - before)


def _own_concepts(model: Model, code: Code | None, known: Tensor) -> Tensor:
    """What is not known is as the model predicts it, or else blank."""
    if code and isinstance(model, ConceptModel) and _knows_concepts(model):
        return known.where(~known.isnan(), concept_chances(model.spec, code))
    return known.nan_to_num(0.5)


def _knows_concepts(model: Model) -> bool:
    return isinstance(model, ConceptModel) and RECIPES[model.spec.recipe].learns_concepts


def _require_usable(model: Model, anchor: object, keeps: Sequence[float]) -> None:
    for keep in keeps:
        share("keep", keep)
    if anchor is None:
        return
    if not isinstance(anchor, ConceptModel) or anchor.spec.inputs != anchor.spec.concepts:
        raise CbmlibError("anchor must be a classifier of the concepts. Give fit_anchor(data).")
    specs = [own.spec for own in (model, anchor) if isinstance(own, ConceptModel)]
    if len({(*own.concept_names, *own.class_names) for own in specs}) > 1:
        raise CbmlibError("The anchor has other concepts or classes. Fit it on the model's data.")
