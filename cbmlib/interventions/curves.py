"""Intervention curves: accuracy as an expert intervenes on one concept group after another."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cbmlib.data import ConceptData, Split
from cbmlib.data.base import Raw
from cbmlib.errors import CbmlibError, require_known, require_whole
from cbmlib.features import frozen_as_for
from cbmlib.measures import Sample
from cbmlib.models import Code, ConceptModel, foreign
from cbmlib.models.inference import encoded

CACHED_SCORES = 2**17  # that fit a processor's cache
Decode = Callable[[Tensor, Tensor], Tensor]  # from a batch's concepts and mask to its class logits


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
    points: list[Sample]  # accuracy after intervening on 0, 1, ... and all groups

    @property
    def area(self) -> Sample:
        """The intervention AUC: the mean accuracy along the curve."""
        values = np.mean([point.values for point in self.points], axis=0)
        return Sample(values, self.points[0].groups)


@torch.no_grad()
def intervention_curve(
    model: ConceptModel | foreign.Model,
    data: ConceptData,
    expert: Expert | None = None,
    *,
    split: str = "test",
    seed: int = 0,
    image_size: int | None = None,
    reads_concepts: bool = True,
) -> Curve:
    """The accuracy as an expert sets one concept group after another to its true value.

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
    require_known("split", split, data.splits)
    expert, rows, columns = expert or Expert(), data[split], range(len(data.concept_names))
    require_fit(model, data, expert)
    image_size = image_size or data.image_size
    if reads_concepts and not isinstance(model, ConceptModel):
        foreign.require_concepts_read(model, rows, image_size)
    members = np.array([np.isin(columns, group) for group in data.all_concept_groups.values()])
    repeats = expert.repeats if expert.order == "random" or expert.error_rate else 1
    # Separate streams, so that an erring expert takes the same orders as a perfect one.
    order_rng, error_rng = np.random.default_rng(seed).spawn(2)
    priorities = order_rng.random((repeats, len(rows), len(members)), np.float32)
    answers = rows.c[None]
    if expert.error_rate:
        categories = list(data.competing.values())
        answers = _with_errors(rows.c, categories, expert.error_rate, repeats, error_rng)
    # Concepts of one kind are in the same groups, and so are set together.
    patterns, kinds = np.unique(members, axis=1, return_inverse=True)
    owners = [np.resize(np.flatnonzero(kind), patterns.sum(0).max()) for kind in patterns.T]

    own = model if isinstance(model, ConceptModel) else None
    on_device = partial(torch.tensor, device=own.device if own else "cpu")
    groups, labels = on_device(members), []
    for batch, decode, code in decoders(model, rows, len(data.class_names), image_size):
        priority = on_device(priorities[:, batch])  # (repeats, rows, groups); the lowest is first
        if code and expert.order == "uncertain":
            sureness = torch.where(groups, code.logits.abs()[:, None], torch.inf)
            priority = sureness.amin(2).expand_as(priority)
        turns = priority.argsort(dim=2, stable=True).argsort(2)
        turn = turns[..., on_device(np.array(owners))].amin(3)  # of each kind: its groups' first
        given = on_device(answers[:, batch])
        found = turns.new_empty((len(groups) + 1, *turns.shape[:2]))
        every = torch.ones_like(given[0], dtype=torch.bool)
        found[0] = (own.decode(code) if own and code else decode(given[0], ~every)).argmax(1)
        found[-1] = torch.stack([decode(answer, every).argmax(1) for answer in given])
        between = partial(_by_decoding, decode)
        if own and code and _adds_up(own, code):
            between = partial(_by_sums, own, code)
        if len(groups) > 1:
            found[1:-1] = between(given, turn, on_device(kinds.ravel()), len(groups))
        labels.append(found.cpu())
    right = torch.cat(labels, 2).numpy() == rows.y  # (points, repeats, rows)
    return Curve([Sample(point.mean(0), rows.groups) for point in right])


def require_fit(model: object, data: ConceptData, expert: Expert) -> None:
    """Stop unless the model, the data and the expert go together."""
    names = list(data.concept_names), list(data.class_names)
    if isinstance(model, ConceptModel):
        if (model.spec.concept_names, model.spec.class_names) != names:
            raise CbmlibError(
                f"The model's concepts or classes are not those of {data.name}. "
                "Give the dataset that it was trained on."
            )
        holds_features = not any(isinstance(split.x, Raw) for split in data.splits.values())
        if holds_features and model.spec.backbone and not model.spec.settings.backbone:
            frozen_as_for(data, model.spec.backbone, model.device)  # stops on another encoder's
    elif not foreign.takes_interventions(model):
        raise CbmlibError(
            "The model must be a cbmlib model, or a callable model(x, concepts, mask) that gives "
            "class logits. Wrap yours in a function of those three."
        )
    elif expert.order == "uncertain":
        raise CbmlibError("Only a cbmlib model says how sure it is. Take the order 'random'.")


def _with_errors(
    c: np.ndarray, categories: list[list[int]], rate: float, repeats: int, rng: np.random.Generator
) -> np.ndarray:
    """(repeats, rows, k). A wrong category has another of its states, and a blank stays blank."""
    wrong = rng.random((repeats, *c.shape)) < rate
    answers = np.where(wrong, 1 - c, c)
    for states in categories:
        shift = wrong[..., states[:1]] * rng.integers(1, len(states), (repeats, len(c), 1))
        moved = (np.arange(len(states)) + shift) % len(states)
        answers[..., states] = np.take_along_axis(c[None][..., states], moved, 2)
    return answers


def decoders(
    model: ConceptModel | foreign.Model,
    split: Split,
    classes: int,
    image_size: int | None,
    trial_rows: Split | None = None,
) -> Iterator[tuple[slice, Decode, Code | None]]:
    """Yield each batch's rows, its logits under any intervention, and a cbmlib model's code.

    Whether a user's model gives probabilities is judged on `trial_rows`, or else on the split.
    """
    if isinstance(model, ConceptModel):
        for rows, code in encoded(model, split.x):
            yield rows, partial(model.decode, code), code
    else:
        as_probabilities = foreign.gives_probabilities(model, trial_rows or split, image_size)
        for rows, x in foreign.batches(split, image_size):
            yield rows, partial(foreign.logits_of, model, classes, as_probabilities, x), None


def _adds_up(model: ConceptModel, code: Code) -> bool:
    """Whether each intervention moves the classes' scores by an amount of its own."""
    return model.interventions_add_up and type(code) is Code and len(code.predicted) == 1


def _by_decoding(decode: Decode, given: Tensor, turn: Tensor, kinds: Tensor, groups: int) -> Tensor:
    """The labels (points, repeats, rows) between the curve's ends.

    `given` is (repeats or 1, rows, k), `turn` (repeats, rows, kinds) and `kinds` (k,).
    """
    pairs = list(zip(given.expand(len(turn), -1, -1), turn[..., kinds], strict=True))
    return torch.stack(
        [
            torch.stack([decode(own, when < count).argmax(1) for own, when in pairs])
            for count in range(1, groups)
        ]
    )


def _by_sums(
    model: ConceptModel, code: Code, given: Tensor, turn: Tensor, kinds: Tensor, groups: int
) -> Tensor:
    """The same, from one pass of the head: the first scores, plus the moves made so far."""
    head: Any = model.head
    weight, bias = head.ranking()
    start = torch.addmm(bias, model.head_input(code)[0], weight.T)[:, None]  # (rows, 1, classes)
    (_, _, k, m), labels = code.predicted.shape, []
    by_concept = weight[:, : k * m].T.unflatten(0, (k, m))
    members = [(kinds == kind).nonzero()[:, 0] for kind in range(turn.shape[2])]
    weights = [by_concept[own].flatten(0, 1) for own in members]
    counts = torch.arange(1, groups, device=model.device)[:, None]
    at_once = max(1, CACHED_SCORES // (groups * len(weight))) if start.is_cpu else len(start)
    for repeat, when in enumerate(turn):
        if repeat < len(given):
            change = (code.intervened(given[repeat]) - code.predicted)[0]  # (rows, k, m)
            pairs = zip(members, weights, strict=True)
            moves = torch.stack([change[:, own].flatten(1) @ w for own, w in pairs], 1)
        made = (when[:, None] < counts).to(moves.dtype)  # (rows, points, kinds)
        parts = zip(*(own.split(at_once) for own in (start, made, moves)), strict=True)
        labels.append(torch.cat([_best(torch.baddbmm(*part)) for part in parts]).T)
    return torch.stack(labels, 1)


def _best(scores: Tensor) -> Tensor:
    # NumPy's argmax is vectorised, and PyTorch's on the CPU is not.
    return torch.from_numpy(scores.numpy().argmax(-1)) if scores.is_cpu else scores.argmax(-1)
