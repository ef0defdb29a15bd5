"""How far an input lies from the training rows, as a factor on BenignCEM's residual."""

from typing import cast

import torch
from torch import Tensor, nn

from cbmlib.models.model import ConceptModel

AXES = 512  # at most. All further directions share the variance of the last.
ROWS = 10_000  # at most, for the fit
FAMILIAR = 0.99  # the share of unseen training rows that are left alone


class Familiarity(nn.Module):
    """1 up to a threshold of squared Mahalanobis distance, and inverse to the distance beyond."""

    centre: Tensor
    axes: Tensor
    precisions: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("axes", torch.zeros(width, min(width, AXES)))
        self.register_buffer("precisions", torch.zeros(min(width, AXES)))

    def distance(self, features: Tensor) -> Tensor:
        """In units of the threshold."""
        along = (features - self.centre) @ self.axes
        across = features - self.centre - along @ self.axes.T
        return along.square() @ self.precisions + across.square().sum(1) * self.precisions[-1]

    def forward(self, features: Tensor) -> Tensor:
        return 1 / self.distance(features).clamp(min=1)[:, None]


def fit_familiarity(model: ConceptModel, features: Tensor, c: Tensor) -> None:
    """A fifth of the rows set the threshold, since rows that were fitted look too familiar."""
    gate = cast(Familiarity, model.get_submodule("bottleneck.familiarity"))
    order = torch.randperm(len(features))[:ROWS].to(features.device)
    held, fitted = features[order].tensor_split([max(1, len(order) // 5)])
    gate.centre.copy_(fitted.mean(0))
    _, lengths, axes = torch.linalg.svd((fitted - gate.centre).cpu(), full_matrices=False)
    variances, count = torch.zeros(len(gate.precisions)), min(len(lengths), len(gate.precisions))
    variances[:count], gate.axes[:, :count] = lengths[:count].square(), axes[:count].T
    gate.precisions.copy_(1 / (variances + 0.01 * variances.mean() + 1e-12))
    gate.precisions /= gate.distance(held).quantile(FAMILIAR).clamp(min=1e-12)
