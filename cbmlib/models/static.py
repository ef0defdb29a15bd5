"""StaticCEM and Benign Leakage (Li, Yu and Jenssen), with the paper's equation numbers."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from cbmlib.models.compression import information, source_weights
from cbmlib.models.layers import Projection
from cbmlib.models.model import Bottleneck, Code, Spec


class StaticBottleneck(Bottleneck):
    """Each concept passes on one of two learned vectors: whichever is nearer to its input."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.settings = spec.settings
        self.size = m = spec.settings.embedding_size
        self.project = Projection(spec.features, spec.concepts * m)
        # Off, then on. About unit length, so that m does not set the scale of the logits.
        self.codebook = nn.Parameter(torch.randn(2, spec.concepts, m) / m**0.5)

    def forward(self, features: Tensor, inputs: Tensor, training: bool) -> Code:
        off, on = self.codebook
        # Only the dynamic embedding's product with on - off is used, so that is taken of the
        # weights: once, and not for each row.
        axis = (on - off)[:, None]
        weight, bias = (
            (axis @ p.view(*on.shape, -1)).squeeze(1)
            for p in (self.project.weight, self.project.bias)
        )
        logits, choice = self.quantise(torch.addmm(bias, weight, features.T).T, training)
        chosen = torch.lerp(off[..., None], on[..., None], choice.permute(1, 2, 0))  # Eq. 7
        return Code(logits, chosen.permute(2, 0, 1)[None], on, off)

    def quantise(self, along: Tensor, training: bool) -> tuple[Tensor, Tensor]:
        """Logits (rows, k) and 0/1 choices (rows, k, 1), from dynamic . (on - off)."""
        # Eq. 2 subtracted from Eq. 1, in which the dynamic embedding's own length cancels.
        off, on = self.codebook.square().sum(2)
        gap = torch.add(off - on, along, alpha=2)
        if training:  # Eq. 5: the difference of two Gumbel draws is logistic
            gap = gap + torch.rand_like(gap).logit(eps=1e-6)
        logits = gap / self.settings.temperature
        choice = (logits >= 0).to(logits.dtype)  # Eq. 3
        if training and self.settings.straight_through:
            soft = logits.sigmoid()
            choice = choice + (soft - soft.detach())
        return logits, choice[..., None]


class BenignLeakageBottleneck(StaticBottleneck):
    """Each concept passes on one number: its chosen static vector times its dynamic one."""

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self.size = 1

    def forward(self, features: Tensor, inputs: Tensor, training: bool) -> Code:
        dynamic = self.project(features).T.unflatten(0, self.codebook.shape[1:])  # (k, m, rows)
        products = self.codebook.transpose(0, 1) @ dynamic  # Eq. 9
        off, on = products.permute(2, 0, 1).chunk(2, dim=2)
        logits, choice = self.quantise((on - off).squeeze(2), training)
        injected = torch.lerp(off, on, choice)  # Eq. 10
        penalty = self.information(dynamic, injected, inputs) if training else 0.0
        residual = dynamic.permute(2, 0, 1)
        return Code(
            logits, injected[None], on, off, penalty=penalty, aligned=choice, residual=residual
        )

    def information(self, dynamic: Tensor, injected: Tensor, inputs: Tensor) -> Tensor | float:
        """The compression terms of Eq. 12 and 13. The concept and task losses are the others."""
        cib, lib, width = self.settings.beta_cib, self.settings.beta_lib, self.settings.kernel_width
        if not cib and not lib:
            return 0.0
        (k, m, _), source = dynamic.shape, source_weights(inputs, width)
        vector = injected.permute(2, 1, 0)  # (1, k, rows)
        if cib and lib and k <= m:  # padded with zeros, it joins the embeddings in one batch
            both = torch.cat([dynamic, functional.pad(vector, (0, 0, 0, m - k))])
            each, whole = information(both, source, width).split([k, 1])
            return cib * each.mean() + lib * whole.mean()
        terms = ((cib, dynamic), (lib, vector))
        return sum(beta * information(x, source, width).mean() for beta, x in terms if beta)
