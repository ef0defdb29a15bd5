"""Intervention curves: accuracy as an expert intervenes on one concept group after another.

A model encodes a batch once, into a `code`, which represents each of k concepts by m numbers.
`code.predicted` (draws, rows, k, m) holds them, with one draw unless the model is random, and
`code.intervened(concepts)` is the same with the concepts set. `model.decode(code, concepts, mask)`
sets the concepts under the mask, and returns the class logits (rows, classes) of the model's
*head*, its final classifier. The *unaided* prediction has no concept set.

A *repeat* is one draw of the expert's order and errors. A *category* is several 0/1 concepts, its
*states*, of which one is on. A *blank* is a concept whose true value is NaN, and is never set.
"""

from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cbmlib.data import ConceptData
from cbmlib.errors import CbmlibError, require_known, require_whole
from cbmlib.interventions.choosing import (
    ConceptReader,
    best_fixed_order,
    informative_turns,
    read_chances,
)
from cbmlib.interventions.concept_groups import ConceptGroups
from cbmlib.interventions.sums import Sums, encoded_in_parts, is_linear, sums_of
from cbmlib.measures import Sample
from cbmlib.models import Code, ConceptModel
from cbmlib.models.foreign import Model
from cbmlib.models.inputs import Inputs, encoded
from cbmlib.models.wrapping import as_concept_model

CACHED_SCORES = 2**17  # that fit a processor's cache
MANY_GROUPS = 128  # above this, a curve takes the form whose time is linear in their number
MOST_POINTS = 128  # between its ends, of a curve that runs the model anew for each
ORDERS = ("random", "uncertain", "informative", "best-fixed")


@dataclass(frozen=True, kw_only=True)
class Expert:
    """Who intervenes: in which order, how reliably, and how many times over.

    The `order` of the concept groups is one of these:

    - "random", drawn for each row.
    - "uncertain": first the group with the probability nearest to 0.5.
    - "informative": each row's `next_concept`, given the answers so far.
    - "best-fixed": the `best_fixed_order` of the validation rows, for all rows.

    Examples
    --------
    >>> careless = Expert(order="uncertain", error_rate=0.1)
    """

    order: str = "random"
    error_rate: float = 0.0  # the chance that each concept, or category, is given a wrong value
    repeats: int = 5  # draws of the order and the errors, per row

    def __post_init__(self) -> None:
        require_known("order", self.order, ORDERS)
        if not isinstance(self.error_rate, Real) or not 0 <= self.error_rate <= 1:
            raise CbmlibError(f"error_rate must be a share from 0 to 1, not {self.error_rate!r}.")
        require_whole("repeats", self.repeats, 1)


@dataclass(frozen=True)
class Curve:
    """An intervention curve."""

    points: list[Sample]  # accuracy after intervening on 0, 1, ... and all groups
    is_thinned: bool = False  # whether all but `MOST_POINTS` inner points repeat their nearest

    @property
    def area(self) -> Sample:
        """The intervention AUC: the mean accuracy along the curve."""
        values = np.mean([point.values for point in self.points], axis=0)
        return Sample(values, self.points[0].groups)


@torch.no_grad()
def intervention_curve(
    model: Model,
    data: ConceptData,
    expert: Expert | None = None,
    *,
    split: str = "test",
    seed: int = 0,
    image_size: int | None = None,
    reads_concepts: bool = True,
    concept_probabilities: ConceptReader | None = None,
) -> Curve:
    """Return the accuracy as an expert sets one concept group after another to its true value.

    Parameters
    ----------
    model : ConceptModel, or any callable
        `model(x, concepts, mask)` gives class logits or probabilities (rows, classes), with the
        `concepts` (rows, k) set wherever the `mask` is. An `nn.Module` is put in evaluation mode
        meanwhile, and gets tensors on its own device.
    data : ConceptData
        The dataset that the model was trained on.
    expert : Expert, optional
        By default one who makes no error, and takes five random orders for each row.
    split : str
    seed : int
        Fixes each row's orders and errors, which are the same for every model.
    image_size : int, optional
        Your own model gets `Images` as uint8 (rows, size, size, 3). The default is the size that
        `from_table` was given, or else 224.
    reads_concepts : bool
        If no concept moves your own model's output, the call may be wrong, which is an error. False
        confirms that the model reads no concepts.
    concept_probabilities : callable, optional
        For the orders "uncertain" and "informative" of your own model. It gets `x` as the model
        does, and gives the probabilities (rows, k) that the model has for the concepts.

    Returns
    -------
    Curve
        Its `points` are groups + 1 accuracies, and `area` is their mean. Each is a `Sample`.
        Beyond 129 groups, a model whose scores are no sum over concepts, such as your own, is run
        at 130 evenly spaced points. The others repeat their nearest, and `is_thinned` is then True.

    Examples
    --------
    >>> from cbmlib import data, models, training
    >>> xor = data.load("xor")
    >>> model = training.train("cem", xor, models.Settings(max_steps=1))
    >>> len(intervention_curve(model, xor).points)
    3
    """
    if not isinstance(data, ConceptData) or not isinstance(expert, Expert | None):
        raise CbmlibError(
            "Give the whole ConceptData and one Expert, as in "
            'intervention_curve(model, data, Expert(order="uncertain"), split="val").'
        )
    require_whole("seed", seed, 0)
    rows = data[require_known("split", split, data.splits)]
    model = as_concept_model(
        model, data, rows, image_size=image_size, reads_concepts=reads_concepts
    )
    expert = expert or Expert()

    groups = ConceptGroups(data.all_concept_groups, model.spec, model.device)
    repeats = expert.repeats if expert.order == "random" or expert.error_rate else 1
    # Separate streams, so that an erring expert takes the same orders as a perfect one.
    order_rng, error_rng = np.random.default_rng(seed).spawn(2)
    experts_values = rows.c[None]  # without errors, one copy serves every repeat
    if expert.error_rate:
        is_wrong = error_rng.random((repeats, *rows.c.shape)) < expert.error_rate
        experts_values = _with_errors(rows.c, is_wrong, data.competing, error_rng)
    all_priorities: Tensor | None
    if expert.order == "random":
        shape = repeats, len(rows), groups.count
        all_priorities = torch.from_numpy(order_rng.random(shape, np.float32))
    else:
        all_priorities = _chosen_priorities(
            model,
            data,
            rows.x,
            expert.order,
            values=experts_values,
            groups=groups,
            reader=concept_probabilities,
        )

    labels = []
    is_thinned = False
    in_batches = encoded_in_parts if groups.count > MANY_GROUPS else encoded
    for batch, code in in_batches(model, rows.x):
        if all_priorities is None:
            priorities = groups.least(code.logits.abs())
        else:
            priorities = all_priorities[:, batch].to(model.device)
        turns = groups.turns(priorities.expand(repeats, -1, -1))
        values = torch.tensor(experts_values[:, batch], device=model.device)
        unaided = model.decode(code).argmax(1)
        all_set = torch.stack([model.decode(code, concepts).argmax(1) for concepts in values])
        between = _labels_between(model, code, values, turns, groups=groups)
        is_thinned = len(between) < groups.count - 1
        if is_thinned:
            nearest = np.linspace(0, len(between) - 1, groups.count - 1).round().astype(int)
            between = [between[point] for point in nearest]
        points = [unaided.expand(repeats, -1), *between, all_set.expand(repeats, -1)]
        labels.append(torch.stack(points).cpu())
    is_right = torch.cat(labels, 2).numpy() == rows.y  # (points, repeats, rows)
    return Curve([Sample(point.mean(0), rows.groups) for point in is_right], is_thinned)


def _chosen_priorities(
    model: ConceptModel,
    data: ConceptData,
    x: Inputs,
    order: str,
    *,
    values: np.ndarray,
    groups: ConceptGroups,
    reader: ConceptReader | None,
) -> Tensor | None:
    """Return the priorities (repeats or 1, rows, groups) of an order that is not random.

    The expert answers with `values` (repeats or 1, rows, k), and takes the lowest priority first.
    The result is None for a cbmlib model's order "uncertain", which each batch's code tells.
    """
    if order == "best-fixed":
        names = best_fixed_order(model, data)
        turns = torch.tensor([names.index(name) for name in groups.names])
        return turns.expand(1, values.shape[1], -1)
    chances = read_chances(model, x, reader)
    if order == "informative":
        by_repeat = [informative_turns(model, x, answers, groups, chances) for answers in values]
        return torch.stack(by_repeat)
    return None if chances is None else groups.least(chances.logit().abs())[None]


def _with_errors(
    c: np.ndarray, is_wrong: np.ndarray, categories: dict[str, list[int]], rng: np.random.Generator
) -> np.ndarray:
    """Return copies of the concepts `c` that are wrong wherever `is_wrong` (repeats, rows, k) is.

    `c` is (rows, k), and a wrong concept is 1 - c. `categories` lists each category's columns. A
    category is wrong where `is_wrong` marks its first column, and then takes another of its states
    at random. A blank stays blank.
    """
    values = np.where(is_wrong, 1 - c, c)
    for states in categories.values():
        # Rotating the states by 1 to len(states) - 1 places picks another, and by 0 keeps it.
        shift = is_wrong[..., states[:1]] * rng.integers(1, len(states), (len(is_wrong), len(c), 1))
        rotated = (np.arange(len(states)) + shift) % len(states)
        values[..., states] = np.take_along_axis(c[None][..., states], rotated, 2)
    return values


def _labels_between(
    model: ConceptModel, code: Code, values: Tensor, turns: Tensor, *, groups: ConceptGroups
) -> list[Tensor]:
    """Return what `_labels_by_decoding` does, in the quickest form that the model allows."""
    if groups.count > MANY_GROUPS or hasattr(model, "as_sums"):
        sums = sums_of(model, code)
        if sums and not groups.splits_a_category:  # whose states may share one term
            return _labels_by_running_totals(sums, values, turns, groups=groups)
    labels_between = _labels_by_products if is_linear(model, code) else _labels_by_decoding
    return labels_between(model, code, values, turns, groups=groups)


def _labels_by_decoding(
    model: ConceptModel, code: Code, values: Tensor, turns: Tensor, *, groups: ConceptGroups
) -> list[Tensor]:
    """Return the predicted labels (repeats, rows) with 1, 2, ... and all but one of the groups set.

    The expert sets the concepts to `values` (repeats or 1, rows, k), each in its block's turn.
    `turns` (repeats, rows, blocks) counts from 0, so `turn < count` masks what `count` groups set.
    Each point takes a pass over all concepts, so at most `MOST_POINTS` evenly spaced ones are made.
    """
    repeats = list(zip(values.expand(len(turns), -1, -1), turns[..., groups.block_of], strict=True))
    counts = np.linspace(1, groups.count - 1, min(groups.count - 1, MOST_POINTS))
    points = []
    for count in counts.round().astype(int).tolist():
        labels = [
            model.decode(code, concepts, turn < count).argmax(1) for concepts, turn in repeats
        ]
        points.append(torch.stack(labels))
    return points


def _labels_by_running_totals(
    sums: Sums, values: Tensor, turns: Tensor, *, groups: ConceptGroups
) -> list[Tensor]:
    """Return what `_labels_by_decoding` does, by adding each turn's change to the sum of terms."""
    unaided = sums.terms(torch.full_like(values[0], torch.nan))  # (rows, k, width)
    rows, _, width = unaided.shape
    first_of_row = groups.count * torch.arange(rows, device=turns.device)[:, None]
    labels = []
    for repeat, turn in enumerate(turns):
        if repeat < len(values):  # or else the values, and so the changes, are the same again
            changes = (sums.terms(values[repeat]) - unaided).flatten(0, 1)
        places = first_of_row + turn[:, groups.block_of]  # in the flattened (rows, turns)
        by_turn = unaided.new_zeros(rows * groups.count, width)
        by_turn = by_turn.index_add_(0, places.flatten(), changes).view(rows, -1, width)
        totals = unaided.sum(1, keepdim=True) + by_turn.cumsum(1)
        labels.append(_argmax(sums.scores(totals))[:, :-1].T)
    return list(torch.stack(labels, 1))


def _labels_by_products(
    model: ConceptModel, code: Code, values: Tensor, turns: Tensor, *, groups: ConceptGroups
) -> list[Tensor]:
    """Return what `_labels_by_decoding` does, quickly, for a head that ranks classes by W x + b.

    Setting a block moves those scores by an amount of its own. So the scores at any point are the
    unaided ones, plus the moves of the blocks whose turn has come.

    `head.ranking()` gives W (classes, width) and b. The head's input x is the k * m numbers of the
    concepts, followed by any that no intervention changes. The code must have only one draw, which
    each `[0]` below takes.
    """
    head: Any = model.head
    weight, bias = head.ranking()
    unaided = torch.addmm(bias, model.head_input(code)[0], weight.T)[:, None]  # (rows, 1, classes)
    k, m = code.predicted.shape[2:]
    concept_weights = weight[:, : k * m].T.unflatten(0, (k, m))  # (k, m, classes)
    blocks = [(groups.block_of == block).nonzero()[:, 0] for block in range(turns.shape[2])]
    block_weights = [concept_weights[block].flatten(0, 1) for block in blocks]
    counts = torch.arange(1, groups.count, device=model.device)[:, None]
    scores_of_a_row = groups.count * model.spec.classes
    rows_at_once = max(1, CACHED_SCORES // scores_of_a_row) if unaided.is_cpu else len(unaided)

    def moves_to(concepts: Tensor) -> Tensor:
        """Return each block's move of the scores (rows, blocks, classes)."""
        change = (code.intervened(concepts) - code.predicted)[0]  # (rows, k, m)
        pairs = zip(blocks, block_weights, strict=True)
        return torch.stack([change[:, block].flatten(1) @ weights for block, weights in pairs], 1)

    labels = []
    for repeat, turn in enumerate(turns):
        if repeat < len(values):  # or else the values, and so the moves, are the same again
            moves = moves_to(values[repeat])
        is_set = (turn[:, None] < counts).to(moves.dtype)  # (rows, points, blocks)
        chunks = zip(*(part.split(rows_at_once) for part in (unaided, is_set, moves)), strict=True)
        # `baddbmm` is unaided + is_set @ moves.
        labels.append(torch.cat([_argmax(torch.baddbmm(*chunk)) for chunk in chunks]).T)
    return list(torch.stack(labels, 1))


def _argmax(scores: Tensor) -> Tensor:
    """Return `scores.argmax(-1)`. On the CPU, NumPy's is vectorised and PyTorch's is not."""
    return torch.from_numpy(scores.numpy().argmax(-1)) if scores.is_cpu else scores.argmax(-1)
