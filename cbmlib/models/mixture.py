"""MixCEM (Espinosa Zarlenga et al., 2025): a CEM that falls back on constants when in doubt."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from cbmlib.models.layers import Calibration, Projection
from cbmlib.models.model import Bottleneck, Code, ConceptModel, Spec


class Embeddings(nn.Module):
    """All that is learned before the calibration."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        k, m = spec.concepts, spec.settings.embedding_size
        self.project = Projection(spec.features, k * 2 * m)
        self.constants = nn.Parameter(torch.randn(k, 2 * m, 1))  # on, then off
        self.scorers = nn.Conv1d(k * 2 * m, k, kernel_size=1, groups=k)  # only holds the weights

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """The residuals (k, 2 m, rows) and the scores (rows, k)."""
        columns = functional.leaky_relu(self.project(features).T)
        residuals = columns.unflatten(0, self.constants.shape[:2])
        weight, bias = self.scorers.weight.mT, self.scorers.get_parameter("bias")[:, None, None]
        return residuals, torch.baddbmm(bias + weight @ self.constants, weight, residuals)[:, 0].T


class MixtureBottleneck(Bottleneck):
    """Each embedding is a learned constant, plus CEM's embedding times the concept's certainty."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.size, self.kept = spec.settings.embedding_size, 1 - spec.settings.residual_dropout
        self.embeddings, self.calibration = Embeddings(spec), Calibration(spec.concepts)

    def forward(self, features: Tensor, inputs: Tensor, training: bool) -> Code:
        residuals, scores = self.embeddings(features)
        logits = self.calibration(scores)
        p = logits.sigmoid()
        certainty = 1 - (functional.softplus(logits) - p * logits) / math.log(2)  # 1 - H(p)
        # Both heads are affine, so the mean logit over all draws is the logit of the mean draw.
        kept = torch.rand_like(p) < self.kept if training else self.kept
        pairs = torch.addcmul(self.embeddings.constants, (kept * certainty).T[:, None], residuals)
        on, off = (half.permute(2, 0, 1) for half in pairs.chunk(2, dim=1))
        return Code.mixed(logits, p[..., None], on, off, residuals.permute(2, 0, 1))


def from_constants(model: ConceptModel, concepts: Tensor) -> Tensor:
    """The logits behind the prior loss: the true concepts, with no residual."""
    on, off = model.get_parameter("bottleneck.embeddings.constants").squeeze(2).chunk(2, dim=1)
    return model.head(torch.lerp(off, on, concepts.nan_to_num(0.5)[..., None]).flatten(1))
