"""StaticCEM and Benign Leakage (Li, Yu and Jenssen), with the paper's equation numbers."""

import torch
from torch import Tensor, nn

from cbmlib.models.information import cs_qmi, gram
from cbmlib.models.model import Bottleneck, Code, Spec


class StaticBottleneck(Bottleneck):
    """Each concept passes on one of two learned vectors: whichever is nearer to its input."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.settings = spec.settings
        self.size = m = spec.settings.embedding_size
        self.project = nn.Linear(spec.features, spec.concepts * m)
        # Off, then on. About unit length, so that m does not set the scale of the logits.
        self.codebook = nn.Parameter(torch.randn(2, spec.concepts, m) / m**0.5)

    def forward(self, features: Tensor, inputs: Tensor, training: bool) -> Code:
        _, logits, choice = self.quantise(features, training)
        off, on = self.codebook
        return Code(logits, torch.lerp(off, on, choice[None]), on, off)  # Eq. 7

    def quantise(self, features: Tensor, training: bool) -> tuple[Tensor, Tensor, Tensor]:
        """Dynamic embeddings (rows, k, m), concept logits (rows, k), 0/1 choices (rows, k, 1)."""
        off, on = self.codebook
        dynamic = self.project(features).unflatten(1, on.shape)
        # Eq. 2 subtracted from Eq. 1, in which the dynamic embedding's own length cancels.
        gap = ((2 * dynamic - on - off) * (on - off)).sum(2)
        if training:  # Eq. 5: the difference of two Gumbel draws is logistic
            gap = gap + torch.rand_like(gap).logit(eps=1e-6)
        logits = gap / self.settings.temperature
        choice = (logits >= 0).to(logits.dtype)  # Eq. 3
        if training and self.settings.straight_through:
            soft = logits.sigmoid()
            choice = choice + (soft - soft.detach())
        return dynamic, logits, choice[..., None]


class BenignLeakageBottleneck(StaticBottleneck):
    """Each concept passes on one number: its chosen static vector times its dynamic one."""

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self.size = 1

    def forward(self, features: Tensor, inputs: Tensor, training: bool) -> Code:
        dynamic, logits, choice = self.quantise(features, training)
        off, on = ((dynamic * static).sum(2, keepdim=True) for static in self.codebook)  # Eq. 9
        injected = torch.lerp(off, on, choice)  # Eq. 10
        penalty = self.information(dynamic, injected[..., 0], inputs) if training else 0.0
        return Code(
            logits, injected[None], on, off, penalty=penalty, aligned=choice, residual=dynamic
        )

    def information(self, dynamic: Tensor, injected: Tensor, inputs: Tensor) -> Tensor | float:
        """The compression terms of Eq. 12 and 13. The concept and task losses are the others."""
        cib, lib, width = self.settings.beta_cib, self.settings.beta_lib, self.settings.kernel_width
        penalty: Tensor | float = 0.0
        if cib or lib:
            source = gram(inputs, width)
            if cib:
                penalty = cib * cs_qmi(gram(dynamic.transpose(0, 1), width), source).mean()
            if lib:
                penalty = penalty + lib * cs_qmi(gram(injected, width), source)
        return penalty
