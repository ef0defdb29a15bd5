"""The one model interface: `encode` an input to a `Code`, then `decode` it to class logits."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import chain, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from cbmlib.data.backbone import Backbone
from cbmlib.data.base import variables_of
from cbmlib.device import index_on
from cbmlib.models.anchor import Anchor
from cbmlib.models.modes import mode_of
from cbmlib.models.settings import Settings

ROW_CELLS = 2**16  # that a row of a usual batch may take
EXTRA_CELLS = 128  # allowed for each concept, beside one for each class


class Batch(NamedTuple):
    x: Tensor  # (rows, inputs), or uint8 images (rows, height, width, 3)
    c: Tensor  # (rows, k): from 0 to 1, or NaN where a concept is blank
    y: Tensor  # (rows,)


@dataclass(frozen=True)
class Spec:
    """All that is needed to build a model again."""

    recipe: str
    inputs: int  # columns of x, or the width of the backbone's output
    concept_names: list[str]
    class_names: list[str]
    settings: Settings
    categories: dict[str, list[int]] = field(default_factory=dict)  # as in `ConceptData`
    backbone: Backbone | None = None  # it is frozen, unless the settings name it too

    @property
    def features(self) -> int:
        """The width of the encoder's output."""
        return self.settings.hidden[-1] if self.settings.hidden else self.inputs

    @property
    def concepts(self) -> int:
        return len(self.concept_names)

    @property
    def classes(self) -> int:
        return len(self.class_names)

    @property
    def variables(self) -> dict[str, list[int]]:
        """The columns of each category, and of each other concept by itself."""
        return variables_of(self.concept_names, self.categories)

    @property
    def cells_of_a_row(self) -> int:
        """About how many numbers a model holds for one row, which sizes its batches."""
        return self.concepts * (self.classes + EXTRA_CELLS)

    def batch_rows(self, usual: int) -> int:
        """Return the `usual` rows of a batch, or fewer if concepts times classes are many."""
        if self.cells_of_a_row <= ROW_CELLS:
            return usual
        return max(1, usual * ROW_CELLS // self.cells_of_a_row)


@dataclass
class Code:
    """What a bottleneck makes of a batch: k concepts, each represented by m numbers.

    Parameters
    ----------
    logits : (rows, k)
        The concept logits.
    predicted : (rows, k, m)
        Each concept's representation. It is stored as (samples, rows, k, m), and a model that
        averages over random draws gives that shape.
    on, off : broadcast to `predicted`
        The representation after an intervention sets the concept on, or off.
    side : (rows, units), optional
        What the head reads beside the concepts, and no intervention changes. It is stored with
        the axis of samples too.
    penalty : scalar
        A term that is added to the loss in training.
    aligned, residual : (rows, k, any), optional
        For Definition 5.1, where `on` and `off` depend on the input: what chooses between them,
        and what they are made from.

    Examples
    --------
    >>> logits = torch.zeros(1, 2)
    >>> code = Code(logits, logits.sigmoid()[..., None], on=torch.ones(1), off=torch.zeros(1))
    >>> code.intervened(torch.ones(1, 2), mask=torch.tensor([[True, False]])).flatten().tolist()
    [1.0, 0.5]
    """

    logits: Tensor
    predicted: Tensor
    on: Tensor
    off: Tensor
    side: Tensor | None = None
    penalty: Tensor | float = 0.0
    aligned: Tensor | None = None
    residual: Tensor | None = None

    def __post_init__(self) -> None:
        self.logits = self.logits.contiguous()
        if self.predicted.dim() == 3:
            self.predicted = self.predicted[None]
        if self.side is not None and self.side.dim() == 2:
            self.side = self.side.expand(len(self.predicted), -1, -1)

    def intervened(self, concepts: Tensor | None = None, mask: Tensor | None = None) -> Tensor:
        """Return `predicted`, with `on` or `off` wherever `mask` is set, or everywhere if None.

        A soft concept, between 0 and 1, gives that mixture of the two.
        """
        if concepts is None:
            return self.predicted
        c = concepts.to(self.on.dtype).nan_to_num()
        set_to = torch.lerp(self.off, self.on, c[..., None])
        return torch.where(without_blanks(concepts, mask)[..., None], set_to, self.predicted)


def without_blanks(concepts: Tensor, mask: Tensor | None) -> Tensor:
    """Return where an intervention takes place: under the mask, but never on a blank concept."""
    known = ~concepts.isnan()
    return known if mask is None else known & mask.bool()


class Bottleneck(nn.Module):
    """The part that makes a model what it is: from the encoder's features to a `Code`.

    A subclass is built from a `spec`, which has the counts `features`, `concepts` and `classes`,
    and the `settings`.

    Examples
    --------
    >>> class Probabilities(Bottleneck):
    ...     def __init__(self, spec):
    ...         super().__init__()
    ...         self.project = nn.Linear(spec.features, spec.concepts)
    ...
    ...     def forward(self, features, inputs, training):
    ...         logits = self.project(features)
    ...         on, off = logits.new_ones(1), logits.new_zeros(1)
    ...         return Code(logits, logits.sigmoid()[..., None], on, off)
    """

    # These are set when the model is built.
    size: int  # m
    side: int  # the number of side units
    categories: Sequence[list[int]] = ()  # the concepts that are the states of one category

    def forward(self, features: Tensor, inputs: Tensor, training: bool) -> Code:
        """Return the `Code` of the encoder's output, `features`. `inputs` is what the encoder read.

        `training` asks for noise and penalties. It is the model's mode, and not this module's: a
        frozen bottleneck still draws samples while the head learns.
        """
        raise NotImplementedError

    def competing(self, logits: Tensor) -> Tensor:
        """Return logits (rows, k) whose sigmoids are a softmax over each category's states."""

        def against_others(scores: Tensor) -> Tensor:
            itself = torch.eye(scores.shape[1], dtype=torch.bool, device=logits.device)
            return scores - scores[:, None].masked_fill(itself, -torch.inf).logsumexp(2)

        return self._in_each_category(against_others, logits)

    def decided(self, logits: Tensor) -> Tensor:
        """Return logits (rows, k) that are 0 or more for each category's likeliest state alone."""

        def signed(scores: Tensor) -> Tensor:
            places = torch.arange(scores.shape[1], device=logits.device)
            is_best = scores.argmax(1, keepdim=True) == places
            return torch.where(is_best, scores.clamp(min=0), scores.clamp(max=-1e-6))

        return self._in_each_category(signed, logits)

    def _in_each_category(self, change: Callable[[Tensor], Tensor], logits: Tensor) -> Tensor:
        """Return the logits, with `change` applied to each category's own (rows, states)."""
        if not self.categories:
            return logits
        states = index_on(logits.device, *chain.from_iterable(self.categories))
        by_category = logits[:, states].split([len(columns) for columns in self.categories], 1)
        return logits.index_copy(1, states, torch.cat([*map(change, by_category)], 1))


class ConceptModel(nn.Module):
    """An encoder, a bottleneck and a head, as `train` and `load` return them.

    `model(x, concepts, mask)` gives the class logits (rows, classes), with an intervention on
    `concepts` (rows, k) wherever `mask` (rows, k) is set. It is `decode(encode(x), ...)`.

    Examples
    --------
    >>> from cbmlib import data, training
    >>> model = training.train("cem", data.load("xor"), Settings(max_steps=1), device="cpu")
    >>> code = model.encode(torch.rand(5, 2))
    >>> model.decode(code, concepts=torch.ones(5, 2), mask=torch.eye(5, 2)).shape
    torch.Size([5, 2])
    """

    centre: Tensor
    spread: Tensor
    is_opaque = False  # whether its class logits are all that can be seen, as of a user's function

    def __init__(self, spec: Spec, bottleneck: Bottleneck, head: nn.Module) -> None:
        super().__init__()
        self.spec = spec
        self.provenance: dict[str, Any] = {}  # its training's seed, device and package versions
        self.anchor: Anchor | None = None  # for what-ifs; `train` fits it
        self.register_buffer("centre", torch.zeros(spec.inputs))
        self.register_buffer("spread", torch.ones(spec.inputs))
        self.backbone = mode_of(spec.settings).untrained(spec.backbone)
        self.encoder = new_encoder(spec)
        self.bottleneck = bottleneck
        self.head = head

    @property
    def device(self) -> torch.device:
        return self.centre.device

    @property
    def interventions_add_up(self) -> bool:
        """Whether each intervention moves the head's `ranking` by an amount of its own.

        A subclass of the model or of the head may compute something else, so this is False for it.
        """
        return type(self) is ConceptModel and "ranking" in vars(type(self.head))

    def embed(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the encoder's output and its input."""
        return mode_of(self.spec.settings).embed(self, x)

    def encode(self, x: Tensor) -> Code:
        """Return the `Code` of `x`: (rows, inputs), or uint8 images (rows, height, width, 3)."""
        return self.bottleneck(*self.embed(x), self.training)

    def head_input(
        self, code: Code, concepts: Tensor | None = None, mask: Tensor | None = None
    ) -> Tensor:
        """Return what the head reads after the intervention: (samples, rows, k * m + side)."""
        representation = code.intervened(concepts, mask).flatten(2)
        return representation if code.side is None else torch.cat([representation, code.side], 2)

    def decode(
        self, code: Code, concepts: Tensor | None = None, mask: Tensor | None = None
    ) -> Tensor:
        """Return the class logits (rows, classes). Without a `mask`, all `concepts` are set."""
        return self.classify(self.head_input(code, concepts, mask))

    def what_if(self, code: Code, known: Tensor, changes: Tensor, keep: float) -> Tensor:
        """Return its own class logits, had the rows the concepts `changes` in place of `known`.

        Both are (rows, k), with NaN where nothing is given. Most models cannot tell this from an
        intervention, and ignore `keep`, which `anchor.kept_share` explains.
        """
        return self.decode(code, known.where(changes.isnan(), changes))

    def concepts_after(self, code: Code, interventions: Tensor) -> Tensor | None:
        """Return the concepts' probabilities (rows, k), if an intervention updates the others."""
        return None

    def classify(self, head_input: Tensor) -> Tensor:
        """Return the head's logits. Over several samples, they are the log mean probability."""
        logits = self.head(head_input)
        if len(logits) == 1:
            return logits.squeeze(0)
        return logits.log_softmax(2).logsumexp(0) - math.log(len(logits))

    def forward(
        self, x: Tensor, concepts: Tensor | None = None, mask: Tensor | None = None
    ) -> Tensor:
        return self.decode(self.encode(x), concepts, mask)


def new_encoder(spec: Spec) -> nn.Module:
    """Build the input dropout, followed by any hidden layers and one more linear layer."""
    layers: list[nn.Module] = [nn.Dropout(spec.settings.dropout)]
    for before, after in pairwise((spec.inputs, *spec.settings.hidden)):
        layers += [nn.Linear(before, after), nn.LeakyReLU()]
    if spec.settings.hidden:
        layers.append(nn.Linear(spec.features, spec.features))
    return nn.Sequential(*layers)


class PerConcept(nn.Conv1d):
    """A linear layer of its own for each concept: (rows, k, before) to (rows, k, after)."""

    def __init__(self, concepts: int, before: int, after: int) -> None:
        super().__init__(concepts * before, concepts * after, kernel_size=1, groups=concepts)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.reshape(len(x), -1, 1)).view(len(x), self.groups, -1)
