"""Probabilistic concept bottleneck models (Kim et al., 2023)."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from cbmlib.models.base import Bottleneck, Code, PerConcept, Spec
from cbmlib.models.heads import squared_distances
from cbmlib.models.recipes import CONCEPTS_FIRST, RECIPES, Recipe, head_alone
from cbmlib.models.settings import Option, Settings, count

KL_WEIGHT = 5e-5
OPTIONS = {
    "samples": Option(50, count),  # draws for each row, in training
    "class_size": Option(128, count),  # of a class's embedding
}


class ProbabilisticBottleneck(Bottleneck):
    """A Gaussian embedding for each concept, scored by its distance to two anchors."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        k = spec.concepts
        m = spec.settings.embedding_size
        self.samples = spec.settings.samples
        self.stem = nn.Sequential(nn.Linear(spec.features, k * m), nn.BatchNorm1d(k * m))
        self.maps = PerConcept(k, m, 3 * m)  # on a pooled vector, attention pooling is the average
        self.norm_weight = nn.Parameter(torch.ones(k, m))
        self.norm_bias = nn.Parameter(torch.zeros(k, m))
        self.anchors = nn.Parameter(torch.randn(2, k, m) / m**0.5)  # off, then on
        self.sharpness = nn.Parameter(torch.tensor(5.0))

    def forward(self, features: Tensor, inputs: Tensor, training: bool) -> Code:
        direct, gated, log_variance = self.maps(self.stem(features).relu()).chunk(3, dim=2)
        normed = functional.layer_norm(direct + gated.sigmoid(), direct.shape[2:])
        mean = functional.normalize(normed * self.norm_weight + self.norm_bias, dim=2)
        draws = mean[None]  # (samples, rows, k, m)
        penalty = mean.new_zeros(())
        if training:
            log_variance = log_variance.clamp(max=10)
            noise = torch.randn_like(mean.expand(self.samples, -1, -1, -1))
            draws = mean + noise * (log_variance / 2).exp()
            divergence = (mean.square() + log_variance.exp() - 1 - log_variance).sum(2) / 2
            penalty = KL_WEIGHT * divergence.mean()  # from a standard normal
        off, on = functional.normalize(self.anchors, dim=2)
        scores = self.sharpness * ((draws - off).norm(dim=3) - (draws - on).norm(dim=3))
        # The logit of the mean probability over the draws.
        log_on, log_off = (
            functional.logsigmoid(signed).logsumexp(0) for signed in (scores, -scores)
        )
        return Code(log_on - log_off, draws, on, off, penalty=penalty)


class ClassEmbeddingHead(nn.Module):
    """A linear map, then the root mean squared distance to each class's vector."""

    def __init__(self, width: int, spec: Spec) -> None:
        super().__init__()
        self.size = spec.settings.class_size
        self.project = nn.Linear(width, self.size)
        self.class_vectors = nn.Parameter(torch.randn(spec.classes, self.size))
        self.sharpness = nn.Parameter(torch.tensor(5.0))

    def forward(self, x: Tensor) -> Tensor:
        return self.logits_at(self.project(x))

    def logits_at(self, point: Tensor) -> Tensor:
        """Return the logits of a point among the classes' vectors."""
        squared = squared_distances(point, self.class_vectors) / self.size
        return -self.sharpness * squared.clamp(min=1e-10).sqrt()

    def after_change(self, x: Tensor) -> Callable[[list[int], Tensor], Tensor]:
        """Return a function from a change in some columns of `x` to the logits."""
        point = self.project(x)
        weight = self.project.weight
        return lambda columns, change: self.logits_at(point + change @ weight[:, columns].T)

    def ranking(self) -> tuple[Tensor, Tensor]:
        """Return a weight and a bias, whose scores order the classes as the logits do."""
        vectors = self.class_vectors
        sign = self.sharpness.sign()
        bias = 2 * vectors @ self.project.bias - vectors.square().sum(1)
        return sign * 2 * vectors @ self.project.weight, sign * bias


def all_or_none(code: Code, settings: Settings) -> Tensor:
    """Draw a mask that, for each sample and row, has an even chance of holding every concept."""
    return torch.rand_like(code.predicted[:, :, :1, 0]) < 0.5


RECIPES["probcbm"] = Recipe(
    "ProbCBM",
    ProbabilisticBottleneck,
    (CONCEPTS_FIRST, head_alone(interventions=all_or_none)),
    head=ClassEmbeddingHead,
    options=OPTIONS,
    colour="#CC79A7",
    marker="p",
)
