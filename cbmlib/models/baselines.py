"""The bottlenecks of the sigmoid, Hard and Hybrid CBMs, the black box, CEM and ProbCBM."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from cbmlib.models.layers import Projection, SquaredLength, normal_noise
from cbmlib.models.model import Bottleneck, Code, Spec


class ScalarBottleneck(Bottleneck):
    """One unit per concept, a probability or `rounded` to 0 or 1, and any sigmoid side units."""

    size = 1

    def __init__(self, spec: Spec, rounded: bool = False, side: int = 0) -> None:
        super().__init__()
        self.rounded, self.side = rounded, side
        self.project = Projection(spec.features, spec.concepts + side)

    def forward(self, features: Tensor, inputs: Tensor, training: bool) -> Code:
        outputs = self.project(features)
        logits, side = outputs, None
        if self.side:
            first, rest = outputs.T.split([outputs.shape[1] - self.side, self.side])
            logits, side = first.T, rest.T.sigmoid()[None]
        values = (logits >= 0).to(logits.dtype) if self.rounded else logits.sigmoid()
        on, off = logits.new_ones(1), logits.new_zeros(1)
        return Code(logits, values[None, ..., None], on, off, side)


class EmbeddingBottleneck(Bottleneck):
    """CEM: two input-dependent embeddings per concept, mixed by its probability."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.size = spec.settings.embedding_size
        self.project = Projection(spec.features, spec.concepts * 2 * self.size)
        self.score = nn.Linear(2 * self.size, 1)  # shared by all concepts

    def forward(self, features: Tensor, inputs: Tensor, training: bool) -> Code:
        columns = functional.leaky_relu(self.project(features).T)
        pairs = columns.unflatten(0, (-1, 2 * self.size))  # (k, 2 m, rows)
        scorer = self.score.weight.expand(pairs.shape[0], 1, -1)
        logits = torch.baddbmm(self.score.bias, scorer, pairs).squeeze(1).T
        on, off = (half.permute(2, 0, 1) for half in pairs.chunk(2, dim=1))
        p, residual = logits.sigmoid()[..., None], pairs.permute(2, 0, 1)
        return Code.mixed(logits, p, on, off, residual)


class ProbabilisticBottleneck(Bottleneck):
    """ProbCBM: a Gaussian embedding per concept, scored by its distance to two anchors."""

    KL_WEIGHT = 5e-5

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        k, m = spec.concepts, spec.settings.embedding_size
        self.size, self.samples = m, spec.settings.samples
        self.stem = nn.Sequential(Projection(spec.features, k * m), nn.BatchNorm1d(k * m))
        # Three affine maps per concept. On a pooled vector, attention pooling is the average.
        # The layer only holds their weights: one batched product is faster than calling it.
        self.maps = nn.Conv1d(k * m, k * 3 * m, kernel_size=1, groups=k)
        self.norm_weight = nn.Parameter(torch.ones(k, m))
        self.norm_bias = nn.Parameter(torch.zeros(k, m))
        self.anchors = nn.Parameter(torch.randn(2, k, m) / m**0.5)
        self.sharpness = nn.Parameter(torch.tensor(5.0))

    def forward(self, features: Tensor, inputs: Tensor, training: bool) -> Code:
        k, m = self.norm_weight.shape
        squares = SquaredLength.apply if training else SquaredLength.plain  # for torch.func
        hidden = self.stem[1](self.stem[0](features).T[None]).relu()
        weight, bias = self.maps.weight.view(k, 3 * m, m), self.maps.get_parameter("bias")
        mapped = torch.baddbmm(bias.view(k, -1, 1), weight, hidden.view(k, m, -1))
        direct, gated, log_variance = mapped.chunk(3, dim=1)  # each (k, m, rows)
        mixed = direct + gated.sigmoid()
        centred = mixed - mixed.mean(1, keepdim=True)
        normed = centred * (squares(centred) / m + 1e-5).rsqrt()  # layer norm
        moved = torch.addcmul(self.norm_bias[..., None], normed, self.norm_weight[..., None])
        mean = moved * squares(moved).clamp(min=1e-24).rsqrt()
        draws = mean[:, :, None]  # (k, m, samples, rows)
        penalty: Tensor | float = 0.0
        if training:
            log_variance = log_variance.clamp(max=10)
            deviation = (log_variance / 2).exp()
            noise = normal_noise((k, m, self.samples, len(features)), mean)
            draws = torch.addcmul(draws, noise, deviation[:, :, None])
            # The KL divergence from a standard normal, given that the mean has length 1.
            divergence = (1 + m * ((deviation * deviation - log_variance).mean() - 1)) / 2
            penalty = self.KL_WEIGHT * divergence
        anchors, flat = functional.normalize(self.anchors, dim=2), draws.flatten(2)
        squared = torch.baddbmm(squares(flat) + 1, anchors.transpose(0, 1), flat, alpha=-2)
        to_off, to_on = squared.clamp(min=1e-12).sqrt().unbind(1)
        scores = (self.sharpness * (to_off - to_on)).view_as(draws[:, 0])
        # The logit of the mean probability over draws.
        log_on, log_off = (functional.logsigmoid(s).logsumexp(1) for s in (scores, -scores))
        off, on = anchors
        return Code((log_on - log_off).T, draws.permute(2, 3, 0, 1), on, off, penalty=penalty)
