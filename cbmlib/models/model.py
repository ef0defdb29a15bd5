"""The one model interface: `encode` an input to a `Code`, then `decode` it, corrected or not."""

import math
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn

from cbmlib.backbones import normalised, untrained
from cbmlib.models.settings import Settings


@dataclass(frozen=True)
class Spec:
    """All that is needed to build a model again."""

    recipe: str
    inputs: int  # columns of x, or the width of the backbone's output
    concept_names: list[str]
    class_names: list[str]
    settings: Settings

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


@dataclass(frozen=True)
class Code:
    """What a bottleneck makes of a batch. `samples` is 1 unless it averages over random draws."""

    logits: Tensor  # (rows, k)
    predicted: Tensor  # (samples, rows, k, m)
    on: Tensor  # broadcasts to `predicted`
    off: Tensor  # likewise
    side: Tensor | None = None  # (samples, rows, units): read by the head, never corrected
    penalty: Tensor | float = 0.0
    # For Definition 5.1, if `on` and `off` depend on the input: what chooses between them and what
    # they are made from, each (rows, k, width). Otherwise `predicted` is all that a concept has.
    aligned: Tensor | None = None
    residual: Tensor | None = None

    def corrected(self, concepts: Tensor | None = None, mask: Tensor | None = None) -> Tensor:
        """`predicted`, with `on` or `off` swapped in where `mask` is set (everywhere if None).

        A blank concept, NaN, is never swapped in.
        """
        if concepts is None:
            return self.predicted
        given = torch.where(concepts.bool()[..., None], self.on, self.off)
        return torch.where(correctable(concepts, mask)[..., None], given, self.predicted)


def correctable(concepts: Tensor, mask: Tensor | None) -> Tensor:
    known = ~concepts.isnan()
    return known if mask is None else known & mask.bool()


class Bottleneck(nn.Module):
    """Features to a `Code`. `size` is m, and `side` the number of side units."""

    size: int
    side: int = 0

    def forward(self, features: Tensor, inputs: Tensor, training: bool) -> Code:
        """`inputs` is the frozen input behind `features`.

        `training` asks for noise and penalties. It is the model's mode, not this module's: a
        frozen bottleneck still draws samples while the head learns.
        """
        raise NotImplementedError


class ConceptModel(nn.Module):
    """An encoder, a bottleneck and a head. If it reads images, a backbone comes first."""

    centre: Tensor
    spread: Tensor

    def __init__(self, spec: Spec, bottleneck: Bottleneck, head: nn.Module) -> None:
        super().__init__()
        self.spec = spec
        self.register_buffer("centre", torch.zeros(spec.inputs))
        self.register_buffer("spread", torch.ones(spec.inputs))
        self.backbone = (
            untrained(spec.settings.backbone) if spec.settings.backbone else nn.Identity()
        )
        self.encoder = _encoder(spec)
        self.bottleneck = bottleneck
        self.head = head

    @property
    def device(self) -> torch.device:
        return self.centre.device

    def embed(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The encoder's output and its input. Images are uint8 (rows, height, width, 3)."""
        if self.spec.settings.backbone:
            pooled = self.backbone(normalised(x))
            return self.encoder(pooled), pooled.detach()
        inputs = (x - self.centre) / self.spread
        return self.encoder(inputs), inputs

    def encode(self, x: Tensor) -> Code:
        return self.bottleneck(*self.embed(x), self.training)

    def head_input(
        self, code: Code, concepts: Tensor | None = None, mask: Tensor | None = None
    ) -> Tensor:
        """What the head reads: (samples, rows, k * m + side units)."""
        representation = code.corrected(concepts, mask).flatten(2)
        return representation if code.side is None else torch.cat([representation, code.side], 2)

    def decode(
        self, code: Code, concepts: Tensor | None = None, mask: Tensor | None = None
    ) -> Tensor:
        """Class logits (rows, classes), with `concepts` (rows, k) written in under `mask`."""
        return self.classify(self.head_input(code, concepts, mask))

    def classify(self, head_input: Tensor) -> Tensor:
        logits = self.head(head_input)
        if len(logits) == 1:
            return logits[0]
        return logits.log_softmax(2).logsumexp(0) - math.log(len(logits))  # the mean probability

    def forward(
        self, x: Tensor, concepts: Tensor | None = None, mask: Tensor | None = None
    ) -> Tensor:
        return self.decode(self.encode(x), concepts, mask)


def _encoder(spec: Spec) -> nn.Module:
    layers: list[nn.Module] = [nn.Dropout(spec.settings.dropout)]
    for before, after in pairwise((spec.inputs, *spec.settings.hidden)):
        layers += [nn.Linear(before, after), nn.LeakyReLU()]
    if spec.settings.hidden:
        layers.append(nn.Linear(spec.features, spec.features))
    return nn.Sequential(*layers)
