"""A control for intervention curves: a black box that rules out contradicted classes."""

from collections.abc import Callable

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
        return Code(unknown[..., 0], unknown, on, off, side=self.project(features).sigmoid())


class FilteredHead(nn.Module):
    """The black box's head, less a large penalty for each known state that contradicts a class."""

    never_seen: Tensor  # (2 k, classes): whether each concept's on, then off, contradicts the class

    def __init__(self, width: int, spec: Spec) -> None:
        super().__init__()
        self.inner = chosen_head(width - 2 * spec.concepts, spec)
        self.register_buffer("never_seen", torch.zeros(2 * spec.concepts, spec.classes))

    def forward(self, x: Tensor) -> Tensor:
        known, units = x.tensor_split([len(self.never_seen)], -1)
        return self.inner(units) - CONTRADICTION * known @ self.never_seen

    def after_change(self, x: Tensor) -> Callable[[list[int], Tensor], Tensor]:
        """Return a function from a change in some of the concepts' columns of `x` to the logits."""
        logits = self(x)
        return lambda columns, change: logits - CONTRADICTION * change @ self.never_seen[columns]


def note_contradictions(model: ConceptModel, rows: TrainingRows) -> None:
    """Note the states that contradict a class: no training row of it has them, or a blank there."""
    _, c, y = rows
    is_possible = torch.stack([c != 0, c != 1], 2).flatten(1)  # each concept's on, then its off
    counts = c.new_zeros(model.spec.classes, 2 * model.spec.concepts)
    counts.index_add_(0, y, is_possible.to(c.dtype))
    model.get_buffer("head.never_seen").copy_(counts.T == 0)


RECIPES["filtered-black-box"] = Recipe(
    "Filtered black box",
    FilterBottleneck,
    (note_contradictions,),
    head=FilteredHead,
    starts_from="black-box",
    colour="#555555",
    marker="s",
)
