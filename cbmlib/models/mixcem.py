"""MixCEM (Espinosa Zarlenga et al., 2025): a CEM that falls back on constants when in doubt."""

import math
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from cbmlib.data import ConceptData
from cbmlib.models.base import Batch, Bottleneck, Code, ConceptModel, PerConcept, Spec
from cbmlib.models.recipes import RECIPES, Recipe, Stage, randint
from cbmlib.models.settings import Option, share

OPTIONS = {"residual_dropout": Option(0.5, share)}  # the chance of dropping a concept's residual


class Embeddings(nn.Module):
    """All that is learned before the calibration."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        k = spec.concepts
        m = spec.settings.embedding_size
        self.project = nn.Linear(spec.features, k * 2 * m)
        self.constants = nn.Parameter(torch.randn(k, 2 * m, 1))  # on, then off
        self.scorers = PerConcept(k, 2 * m, 1)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the constants (k, 2 m), the residuals (rows, k, 2 m) and the scores (rows, k)."""
        constants = self.constants.squeeze(2)
        residuals = functional.leaky_relu(self.project(features)).unflatten(1, constants.shape)
        return constants, residuals, self.scorers(constants + residuals).squeeze(2)


class Calibration(nn.Module):
    """Platt scaling of each concept's logit. It starts as the identity."""

    def __init__(self, concepts: int) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.ones(concepts))
        self.shift = nn.Parameter(torch.zeros(concepts))

    def forward(self, logits: Tensor) -> Tensor:
        return logits * self.scale + self.shift


class MixtureBottleneck(Bottleneck):
    """Each embedding is a learned constant, plus CEM's embedding times the concept's certainty."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.keep_chance = 1 - spec.settings.residual_dropout
        self.embeddings = Embeddings(spec)
        self.calibration = Calibration(spec.concepts)

    def forward(self, features: Tensor, inputs: Tensor, training: bool) -> Code:
        constants, residuals, scores = self.embeddings(features)
        logits = self.competing(self.calibration(scores))
        p = logits.sigmoid()
        certainty = 1 - (functional.softplus(logits) - p * logits) / math.log(2)  # 1 - H(p)
        # Both heads are affine, so the mean logit over all draws is the logit of the mean draw.
        kept = torch.rand_like(p) < self.keep_chance if training else self.keep_chance
        on, off = (constants + (kept * certainty)[..., None] * residuals).chunk(2, dim=2)
        mixed = torch.lerp(off, on, p[..., None])  # p * on + (1 - p) * off
        return Code(logits, mixed, on, off, aligned=p[..., None], residual=residuals)


def prior_loss(model: ConceptModel, code: Code, batch: Batch) -> Tensor:
    """Return the task loss of the true concepts' constant embeddings, with no residual."""
    on, off = model.get_parameter("bottleneck.embeddings.constants").squeeze(2).chunk(2, dim=1)
    constants = torch.lerp(off, on, batch.c.nan_to_num(0.5)[..., None])
    return functional.cross_entropy(model.head(constants.flatten(1)), batch.y)


class ByConceptGroup(Stage):
    """A stage that intervenes on whole concept groups, and not only on whole categories."""

    def concept_groups(self, data: ConceptData) -> dict[str, list[int]]:
        return data.all_concept_groups


JOINTLY = ByConceptGroup(
    learns=("encoder", "bottleneck.embeddings", "head"), loss=prior_loss, interventions=randint
)
# The same losses once more, on the validation rows.
CALIBRATING = replace(
    JOINTLY, learns=("bottleneck.calibration",), rows="val", epochs=30, stops_early=False
)

RECIPES["mixcem"] = Recipe(
    "MixCEM",
    MixtureBottleneck,
    (JOINTLY, CALIBRATING),
    options=OPTIONS,
    colour="#EE3377",
    marker="h",
)
