"""The one model interface: `encode` an input to a `Code`, then `decode` it, corrected or not."""

import math
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from cbmlib.backbones import normalised, untrained
from cbmlib.device import mixed_precision
from cbmlib.models.layers import Dropout, stored_like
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
    mix: Tensor | None = field(default=None, init=False)  # so `replace` drops it

    @classmethod
    def mixed(
        cls, logits: Tensor, mix: Tensor, on: Tensor, off: Tensor, residual: Tensor
    ) -> "Code":
        """With mix * on + (1 - mix) * off as `predicted`. A correction then only sets `mix`."""
        code = cls(logits, torch.lerp(off, on, mix)[None], on, off, aligned=mix, residual=residual)
        object.__setattr__(code, "mix", mix)
        return code

    def corrected(self, concepts: Tensor | None = None, mask: Tensor | None = None) -> Tensor:
        """`predicted`, with `on` or `off` swapped in where `mask` is set (everywhere if None).

        A blank concept, NaN, is never swapped in.
        """
        if concepts is None:
            return self.predicted
        swapped, states = correctable(concepts, mask)[..., None], concepts.bool()[..., None]
        if self.mix is not None and swapped.dim() <= 3:  # a third of the work of the lines below
            mix = _swapped_in(states, self.mix, swapped)
            return torch.lerp(self.off, self.on, mix)[None]
        return _swapped_in(torch.where(states, self.on, self.off), self.predicted, swapped)


def _swapped_in(new: Tensor, old: Tensor, where: Tensor) -> Tensor:
    """`torch.where`, several times as fast. At weights of 0 and 1, lerp is exact."""
    return torch.lerp(old, stored_like(new, old), stored_like(where, old))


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
    in_trainer = False  # while it is set, `embed` and `encode` skip copies that change no value
    group_leaders: Tensor | slice = slice(None)  # in the trainer, each concept's group's first

    def __init__(self, spec: Spec, bottleneck: Bottleneck, head: nn.Module) -> None:
        super().__init__()
        self.spec = spec
        self.provenance: dict[str, Any] = {}  # of its training: seed, device and package versions
        self.register_buffer("centre", torch.zeros(spec.inputs))
        self.register_buffer("spread", torch.ones(spec.inputs))
        self.backbone = (
            untrained(spec.settings.backbone) if spec.settings.backbone else nn.Identity()
        )
        self.encoder = new_encoder(spec)
        self.bottleneck = bottleneck
        self.head = head

    @property
    def device(self) -> torch.device:
        return self.centre.device

    def embed(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The encoder's output and its input. Images are uint8 (rows, height, width, 3)."""
        if self.spec.settings.backbone:
            with mixed_precision(x.device, self.training and x.is_cuda):
                pooled = self.backbone(normalised(x)).to(self.centre.dtype)
            return self.encoder(pooled), pooled.detach()
        unscaled = self.in_trainer and not self.spec.settings.standardise
        inputs = x if unscaled else (x - self.centre) / self.spread
        return self.encoder(inputs), inputs

    def encode(self, x: Tensor) -> Code:
        code = self.bottleneck(*self.embed(x), self.training)
        if not self.in_trainer:  # callers may `view` the logits, which a `Projection` rules out
            object.__setattr__(code, "logits", code.logits.contiguous())
        return code

    def head_input(
        self, code: Code, concepts: Tensor | None = None, mask: Tensor | None = None
    ) -> Tensor:
        """What the head reads: (samples, rows, k * m + side units)."""
        representation = code.corrected(concepts, mask).flatten(2)
        if code.side is None or not code.side.shape[2]:
            return representation
        return torch.cat([representation.mT, code.side.mT], 1).mT  # stays stored by column

    def decode(
        self, code: Code, concepts: Tensor | None = None, mask: Tensor | None = None
    ) -> Tensor:
        """Class logits (rows, classes), with `concepts` (rows, k) written in under `mask`."""
        return self.classify(self.head_input(code, concepts, mask))

    def classify(self, head_input: Tensor) -> Tensor:
        if head_input.shape[0] == 1 and getattr(self.head, "takes_any_axes", False):
            return self.head(head_input.squeeze(0))  # one fused product
        logits = self.head(head_input)
        if len(logits) == 1:
            return logits[0]
        return logits.log_softmax(2).logsumexp(0) - math.log(len(logits))  # the mean probability

    def forward(
        self, x: Tensor, concepts: Tensor | None = None, mask: Tensor | None = None
    ) -> Tensor:
        return self.decode(self.encode(x), concepts, mask)


def new_encoder(spec: Spec) -> nn.Module:
    layers: list[nn.Module] = [Dropout(spec.settings.dropout)]
    for before, after in pairwise((spec.inputs, *spec.settings.hidden)):
        layers += [nn.Linear(before, after), nn.LeakyReLU()]
    if spec.settings.hidden:
        layers.append(nn.Linear(spec.features, spec.features))
    return nn.Sequential(*layers)
