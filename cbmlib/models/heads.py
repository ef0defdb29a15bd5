"""Heads map (..., width) to class logits. An additive one also splits them by input."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from cbmlib.models.model import Spec


class AffineHead(nn.Module):
    takes_any_axes = True

    def ranking(self) -> tuple[Tensor, Tensor]:
        """A weight (classes, width) and a bias, whose scores order the classes as the logits do."""
        raise NotImplementedError


class AdditiveHead(nn.Module):
    def terms(self, x: Tensor) -> Tensor:
        """(rows, width, classes): each input's share of each logit. Only a bias is left out."""
        raise NotImplementedError


class LinearHead(AdditiveHead, AffineHead):
    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.linear = nn.Linear(width, classes)

    @property
    def weight(self) -> Tensor:
        """(classes, width)"""
        return self.linear.weight

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight, self.linear.bias)

    def terms(self, x: Tensor) -> Tensor:
        return x[..., None] * self.weight.T

    def ranking(self) -> tuple[Tensor, Tensor]:
        return self.weight, self.linear.bias


class PostHocHead(LinearHead):
    """Linear in the concepts, plus a `residual` that is linear in any side units."""

    def __init__(self, width: int, spec: Spec) -> None:
        super().__init__(spec.concepts, spec.classes)
        self.residual = nn.Parameter(torch.zeros(spec.classes, width - spec.concepts))

    @property
    def weight(self) -> Tensor:
        return torch.cat([self.linear.weight, self.residual], 1)

    def elastic_net(self) -> Tensor:
        """Of the concepts' weights, per weight."""
        weight = self.linear.weight
        return (0.99 * weight.abs().sum() + 0.01 * weight.norm()) / weight.numel()


class PrototypeHead(AdditiveHead, AffineHead):
    """One learned vector per class; the logit is minus the squared distance to it."""

    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.prototypes = nn.Parameter(torch.randn(classes, width) / width**0.5)

    def forward(self, x: Tensor) -> Tensor:
        return -_squared_distances(x, self.prototypes)

    def terms(self, x: Tensor) -> Tensor:
        return -(x[..., None] - self.prototypes.T).square()

    def ranking(self) -> tuple[Tensor, Tensor]:
        return 2 * self.prototypes, -self.prototypes.square().sum(1)


class ClassEmbeddingHead(AffineHead):
    """ProbCBM's head: a linear map, then the root mean squared distance to class vectors."""

    SIZE = 128

    def __init__(self, width: int, spec: Spec) -> None:
        super().__init__()
        self.project = nn.Linear(width, self.SIZE)
        self.class_vectors = nn.Parameter(torch.randn(spec.classes, self.SIZE))
        self.sharpness = nn.Parameter(torch.tensor(5.0))

    def forward(self, x: Tensor) -> Tensor:
        squared = _squared_distances(self.project(x), self.class_vectors) / self.SIZE
        return -self.sharpness * squared.clamp(min=1e-10).sqrt()

    def ranking(self) -> tuple[Tensor, Tensor]:
        vectors, sign = self.class_vectors, self.sharpness.sign()
        bias = 2 * vectors @ self.project.bias - vectors.square().sum(1)
        return sign * 2 * vectors @ self.project.weight, sign * bias


# By exact type: a subclass may compute something else.
AFFINE_HEADS = (LinearHead, PostHocHead, PrototypeHead, ClassEmbeddingHead)


def chosen_head(width: int, spec: Spec) -> nn.Module:
    """The head that the settings ask for."""
    return {"linear": LinearHead, "prototype": PrototypeHead}[spec.settings.head](
        width, spec.classes
    )


def hidden_layer_head(width: int, spec: Spec) -> nn.Module:
    return nn.Sequential(nn.Linear(width, 256), nn.ReLU(), nn.Linear(256, spec.classes))


def _squared_distances(x: Tensor, points: Tensor) -> Tensor:
    return x.square().sum(-1, keepdim=True) - 2 * x @ points.T + points.square().sum(1)
