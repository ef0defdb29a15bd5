"""The bottlenecks of the sigmoid, Hard and Hybrid CBMs, the black box, CEM and ProbCBM."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from cbmlib.models.model import Bottleneck, Code, Spec


class ScalarBottleneck(Bottleneck):
    """One unit per concept, a probability or `rounded` to 0 or 1, and any sigmoid side units."""

    size = 1

    def __init__(self, spec: Spec, rounded: bool = False, side: int = 0) -> None:
        super().__init__()
        self.rounded, self.side = rounded, side
        self.project = nn.Linear(spec.features, spec.concepts + side)

    def forward(self, features: Tensor, inputs: Tensor, training: bool) -> Code:
        outputs = self.project(features)
        logits, side = outputs.tensor_split([outputs.shape[1] - self.side], dim=1)
        values = (logits >= 0).to(logits.dtype) if self.rounded else logits.sigmoid()
        on, off = logits.new_ones(1), logits.new_zeros(1)
        return Code(logits, values[None, ..., None], on, off, side.sigmoid()[None])


class EmbeddingBottleneck(Bottleneck):
    """CEM: two input-dependent embeddings per concept, mixed by its probability."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.size = spec.settings.embedding_size
        self.project = nn.Linear(spec.features, spec.concepts * 2 * self.size)
        self.score = nn.Linear(2 * self.size, 1)  # shared by all concepts

    def forward(self, features: Tensor, inputs: Tensor, training: bool) -> Code:
        pairs = functional.leaky_relu(self.project(features)).unflatten(1, (-1, 2 * self.size))
        logits = self.score(pairs)  # (rows, k, 1)
        on, off = pairs.chunk(2, dim=2)
        p = logits.sigmoid()
        return Code(
            logits[..., 0], torch.lerp(off, on, p)[None], on, off, aligned=p, residual=pairs
        )


class ProbabilisticBottleneck(Bottleneck):
    """ProbCBM: a Gaussian embedding per concept, scored by its distance to two anchors."""

    KL_WEIGHT = 5e-5

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        k, m = spec.concepts, spec.settings.embedding_size
        self.size, self.samples = m, spec.settings.samples
        self.stem = nn.Sequential(nn.Linear(spec.features, k * m), nn.BatchNorm1d(k * m), nn.ReLU())
        # Three affine maps per concept. On a pooled vector, attention pooling is the average.
        self.maps = nn.Conv1d(k * m, k * 3 * m, kernel_size=1, groups=k)
        self.norm_weight = nn.Parameter(torch.ones(k, m))
        self.norm_bias = nn.Parameter(torch.zeros(k, m))
        self.anchors = nn.Parameter(torch.randn(2, k, m) / m**0.5)
        self.sharpness = nn.Parameter(torch.tensor(5.0))

    def forward(self, features: Tensor, inputs: Tensor, training: bool) -> Code:
        mapped = self.maps(self.stem(features)[..., None]).view(len(features), -1, 3, self.size)
        direct, gated, log_variance = mapped.unbind(2)  # each (rows, k, m)
        normed = functional.layer_norm(direct + gated.sigmoid(), (self.size,))
        mean = functional.normalize(normed * self.norm_weight + self.norm_bias, dim=2)
        draws = mean[None]
        penalty: Tensor | float = 0.0
        if training:
            log_variance = log_variance.clamp(max=10)
            noise = torch.randn(self.samples, *mean.shape, device=mean.device)
            draws = mean + noise * (log_variance / 2).exp()
            divergence = (mean.square() + log_variance.exp() - 1 - log_variance).sum(2).mean() / 2
            penalty = self.KL_WEIGHT * divergence
        off, on = functional.normalize(self.anchors, dim=2)
        scores = self.sharpness * ((draws - off).norm(dim=3) - (draws - on).norm(dim=3))
        # The logit of the mean probability over draws.
        log_on, log_off = (functional.logsigmoid(s).logsumexp(0) for s in (scores, -scores))
        return Code(log_on - log_off, draws, on, off, penalty=penalty)
