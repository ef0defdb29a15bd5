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
from cbmlib.measures import Sample
from cbmlib.models import Code, ConceptModel
from cbmlib.models.foreign import Model
from cbmlib.models.inputs import encoded
from cbmlib.models.wrapping import as_concept_model

CACHED_SCORES = 2**17  # that fit a processor's cache


@dataclass(frozen=True, kw_only=True)
class Expert:
    """Who intervenes: in which order, how reliably, and how many times over.

    Examples
    --------
    >>> careless = Expert(order="uncertain", error_rate=0.1)
    """

    order: str = "random"  # or "uncertain": first the group with the probability nearest to 0.5
    error_rate: float = 0.0  # the chance that each concept, or category, is given a wrong value
    repeats: int = 5  # draws of the order and the errors, per row

    def __post_init__(self) -> None:
        require_known("order", self.order, ("random", "uncertain"))
        if not isinstance(self.error_rate, Real) or not 0 <= self.error_rate <= 1:
            raise CbmlibError(f"error_rate must be a share from 0 to 1, not {self.error_rate!r}.")
        require_whole("repeats", self.repeats, 1)


@dataclass(frozen=True)
class Curve:
    """An intervention curve."""

    points: list[Sample]  # accuracy after intervening on 0, 1, ... and all groups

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

    Returns
    -------
    Curve
        Its `points` are groups + 1 accuracies, and `area` is their mean. Each is a `Sample`.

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
    if expert.order == "uncertain" and model.is_opaque:
        raise CbmlibError("Only a cbmlib model says how sure it is. Take the order 'random'.")

    groups = _ConceptGroups(data, model.device)
    repeats = expert.repeats if expert.order == "random" or expert.error_rate else 1
    # Separate streams, so that an erring expert takes the same orders as a perfect one.
    order_rng, error_rng = np.random.default_rng(seed).spawn(2)
    random_priorities = order_rng.random((repeats, len(rows), groups.count), np.float32)
    experts_values = rows.c[None]  # without errors, one copy serves every repeat
    if expert.error_rate:
        is_wrong = error_rng.random((repeats, *rows.c.shape)) < expert.error_rate
        experts_values = _with_errors(rows.c, is_wrong, data.competing, error_rng)

    labels = []
    for batch, code in encoded(model, rows.x):
        if expert.order == "random":
            priorities = torch.tensor(random_priorities[:, batch], device=model.device)
        else:
            priorities = groups.least(code.logits.abs()).expand(repeats, -1, -1)
        turns = groups.turns(priorities)
        values = torch.tensor(experts_values[:, batch], device=model.device)
        unaided = model.decode(code).argmax(1)
        all_set = torch.stack([model.decode(code, concepts).argmax(1) for concepts in values])
        is_quick = model.interventions_add_up and type(code) is Code and len(code.predicted) == 1
        labels_between = _labels_by_sums if is_quick else _labels_by_decoding
        between = labels_between(model, code, values, turns, groups=groups)
        points = [unaided.expand(repeats, -1), *between, all_set.expand(repeats, -1)]
        labels.append(torch.stack(points).cpu())
    is_right = torch.cat(labels, 2).numpy() == rows.y  # (points, repeats, rows)
    return Curve([Sample(point.mean(0), rows.groups) for point in is_right])


class _ConceptGroups:
    """A dataset's concept groups as tensors. Groups may overlap.

    A block is a set of concepts that lie in just the same groups, and so are always set together.
    Where no groups overlap, the blocks are the groups. `block_of` numbers each concept's block, and
    `count` is the number of groups. A concept that the data put in no group is a group by itself.
    """

    def __init__(self, data: ConceptData, device: torch.device) -> None:
        concepts = range(len(data.concept_names))
        members = np.array([np.isin(concepts, group) for group in data.all_concept_groups.values()])
        self.count = len(members)
        self.members = torch.tensor(members, device=device)  # (groups, k), as a mask
        block_members, block_of = np.unique(members, axis=1, return_inverse=True)
        self.block_of = torch.tensor(block_of.ravel(), device=device)  # (k,)
        # Each block's groups, repeated to fill a table (blocks, most groups of a block).
        most = block_members.sum(0).max()
        groups_of = [np.resize(np.flatnonzero(is_in), most) for is_in in block_members.T]
        self.groups_of = torch.tensor(np.array(groups_of), device=device)

    def least(self, values: Tensor) -> Tensor:
        """Return the least of `values` (rows, k) in each group, as (rows, groups)."""
        return torch.where(self.members, values[:, None], torch.inf).amin(2)

    def turns(self, priorities: Tensor) -> Tensor:
        """Return each block's turn (..., blocks), from 0. It is that of the first of its groups.

        The groups are taken by rising `priorities` (..., groups).
        """
        turns_of_groups = priorities.argsort(dim=-1, stable=True).argsort(-1)
        return turns_of_groups[..., self.groups_of].amin(-1)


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


def _labels_by_decoding(
    model: ConceptModel, code: Code, values: Tensor, turns: Tensor, *, groups: _ConceptGroups
) -> list[Tensor]:
    """Return the predicted labels (repeats, rows) with 1, 2, ... and all but one of the groups set.

    The expert sets the concepts to `values` (repeats or 1, rows, k), each in its block's turn.
    `turns` (repeats, rows, blocks) counts from 0, so `turn < count` masks what `count` groups set.
    """
    repeats = list(zip(values.expand(len(turns), -1, -1), turns[..., groups.block_of], strict=True))
    points = []
    for count in range(1, groups.count):
        labels = [
            model.decode(code, concepts, turn < count).argmax(1) for concepts, turn in repeats
        ]
        points.append(torch.stack(labels))
    return points


def _labels_by_sums(
    model: ConceptModel, code: Code, values: Tensor, turns: Tensor, *, groups: _ConceptGroups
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
