"""Heads map (..., width) to class logits (..., classes).

A head with `terms` splits its logits by input, which explains a prediction. One with `ranking`
orders the classes by an affine function, which makes an intervention curve quick. One with
`after_change` gives its logits after a change in a few columns, without reading the others again.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from cbmlib.models.base import Spec


class LinearHead(nn.Module):
    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.linear = nn.Linear(width, classes)

    @property
    def weight(self) -> Tensor:
        """The weights (classes, width)."""
        return self.linear.weight

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight, self.linear.bias)

    def terms(self, x: Tensor) -> Tensor:
        """Return each input's share of each logit (rows, width, classes), without the bias."""
        return x[..., None] * self.weight.T

    def ranking(self) -> tuple[Tensor, Tensor]:
        """Return a weight (classes, width) and a bias that order the classes as the logits do."""
        return self.weight, self.linear.bias


class PrototypeHead(nn.Module):
    """One learned vector per class; the logit is minus the squared distance to it."""

    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.prototypes = nn.Parameter(torch.randn(classes, width) / width**0.5)

    def forward(self, x: Tensor) -> Tensor:
        return -squared_distances(x, self.prototypes)

    def terms(self, x: Tensor) -> Tensor:
        return -(x[..., None] - self.prototypes.T).square()

    def ranking(self) -> tuple[Tensor, Tensor]:
        return 2 * self.prototypes, -self.prototypes.square().sum(1)


def chosen_head(width: int, spec: Spec) -> nn.Module:
    """Build the head that the settings ask for."""
    kind = LinearHead if spec.settings.head == "linear" else PrototypeHead
    return kind(width, spec.classes)


def squared_distances(x: Tensor, points: Tensor) -> Tensor:
    """Return the squared distance from each of `x` (..., width) to each of `points` (n, width)."""
    return x.square().sum(-1, keepdim=True) - 2 * x @ points.T + points.square().sum(1)
