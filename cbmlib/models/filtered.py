"""A control for intervention curves: a black box that rules out contradicted classes."""

from typing import cast

import torch
from torch import Tensor, nn

from cbmlib.models.base import Bottleneck, Code, ConceptModel, Spec
from cbmlib.models.cbm import LARGE_SIDE
from cbmlib.models.heads import chosen_head
from cbmlib.models.recipes import RECIPES, Recipe, TrainingRows

CONTRADICTION = 1000.0  # in logits. Being finite, it leaves the least contradicted class standing.


class FilterBottleneck(Bottleneck):
    """The black box's units, and for each concept whether it is known to be on, or to be off."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.concepts = spec.concepts
        self.project = nn.Linear(spec.features, spec.concepts + LARGE_SIDE)

    def forward(self, features: Tensor, inputs: Tensor, training: bool) -> Code:
        unknown = features.new_zeros(len(features), self.concepts, 2)
        on, off = torch.eye(2, device=features.device, dtype=features.dtype)
        return Code(unknown[..., 0], unknown, on, off, self.project(features).sigmoid())


class FilteredHead(nn.Module):
    never_seen: Tensor

    def __init__(self, width: int, spec: Spec) -> None:
        super().__init__()
        self.inner = chosen_head(width - 2 * spec.concepts, spec)
        self.register_buffer("never_seen", torch.zeros(2 * spec.concepts, spec.classes))

    def forward(self, x: Tensor) -> Tensor:
        known, units = x.tensor_split([len(self.never_seen)], -1)
        return self.inner(units) - CONTRADICTION * known @ self.never_seen


def note_contradictions(model: ConceptModel, rows: TrainingRows) -> None:
    """A state contradicts a class if no training row of the class has it, or leaves it blank."""
    _, c, y = rows
    possible = torch.stack([c != 0, c != 1], 2).flatten(1).to(c.dtype)
    seen = c.new_zeros(model.spec.classes, possible.shape[1]).index_add_(0, y, possible)
    cast(FilteredHead, model.head).never_seen.copy_(seen.T == 0)


RECIPES["filtered-black-box"] = Recipe(
    "Filtered black box",
    FilterBottleneck,
    (note_contradictions,),
    FilteredHead,
    starts_from="black-box",
    colour="#555555",
    marker="s",
)
