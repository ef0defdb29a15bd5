"""StaticCEM and Benign Leakage, from Eq. 1 to Eq. 13 in the paper's order.

Li, Yu and Jenssen, "An Information-Theoretic Approach to Benign Leakage in Static Concept
Embedding Models" (2026), section 2.

    z        (rows, k, m)  each concept's dynamic embedding, f_psi_i(f_phi(x))
    off, on  (k, m)        each concept's two static embeddings, c_i^s- and c_i^s+
"""

import torch
from torch import Tensor, nn

from cbmlib.measures.information import fused_cs_qmi, gram
from cbmlib.models.base import Bottleneck, Code, Spec
from cbmlib.models.recipes import RECIPES, Recipe
from cbmlib.models.settings import Option, flag, positive, weight

# Section 2.1: StaticCEM


def distances(z: Tensor, off: Tensor, on: Tensor) -> tuple[Tensor, Tensor]:
    """The squared distances (rows, k) from each dynamic embedding to its two static ones."""
    d_off = (z - off).square().sum(-1)  # Eq. 1
    d_on = (z - on).square().sum(-1)  # Eq. 2
    return d_off, d_on


def concept_logits(d_off: Tensor, d_on: Tensor, temperature: float, noisy: bool) -> Tensor:
    """The log odds (rows, k) that each concept is on.

    Eq. 3 predicts the nearer state. Eq. 4 would train that choice, but it has no gradient, so
    training adds Gumbel noise and takes a softmax. Without noise, a logit's sign is Eq. 3.
    """
    scores = torch.stack([-d_off, -d_on])
    if noisy:
        uniform = torch.rand_like(scores).clamp(min=1e-20)
        scores = scores - (-uniform.log()).log()  # plus a Gumbel draw
    score_off, score_on = scores / temperature
    return score_on - score_off  # Eq. 5: a softmax over two scores is the sigmoid of their gap


# Eq. 6, the binary cross entropy of these logits, is `concept_loss` in training/losses.py.


def choose_static(
    logits: Tensor, off: Tensor, on: Tensor, straight_through: bool = False
) -> Tensor:
    """Each concept's static embedding (rows, k, m): that of its likelier state."""
    chosen = torch.where(logits[..., None] >= 0, on, off)  # Eq. 7
    if straight_through:  # the same values, with the gradient of a soft choice
        p = logits.sigmoid()[..., None]
        chosen = chosen + (p - p.detach()) * (on - off)
    return chosen


class StaticBottleneck(Bottleneck):
    """The head reads the chosen static embeddings, and nothing else of the input."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.settings = spec.settings
        k = spec.concepts
        m = spec.settings.embedding_size
        self.project = nn.Linear(spec.features, k * m)  # f_psi_i, for all concepts at once
        # Off, then on. About unit length, so that m does not set the scale of the logits.
        self.codebook = nn.Parameter(torch.randn(2, k, m) / m**0.5)

    def quantise(self, features: Tensor, training: bool) -> tuple[Tensor, Tensor, Tensor]:
        """Eq. 1 to 7: the dynamic embeddings, the concept logits and the static embeddings."""
        off, on = self.codebook
        z = self.project(features).unflatten(1, on.shape)
        d_off, d_on = distances(z, off, on)
        logits = concept_logits(d_off, d_on, self.settings.temperature, noisy=training)
        # `competing` and `decided` are for categories, and leave the paper's concepts alone.
        logits = self.competing(logits)
        static = choose_static(self.decided(logits), off, on, self.settings.straight_through)
        return z, logits, static

    def forward(self, features: Tensor, inputs: Tensor, training: bool) -> Code:
        _, logits, static = self.quantise(features, training)
        off, on = self.codebook
        return Code(logits, static, on, off)


# Eq. 8, the comparative leakage measure, judges a trained model. It is `cbmlib.measures.clm`.

# Section 2.2: Benign Leakage


def inject(static: Tensor, z: Tensor) -> Tensor:
    """One number for each concept (rows, k): its static embedding times its dynamic one."""
    return (static * z).sum(-1)  # Eq. 9. A row of them is the vector of Eq. 10.


# Eq. 11 is the information bottleneck: maximise I(y; t) - beta I(t; x) for a representation t.
# It is applied twice. The first terms are the concept loss and the task loss, and the second
# terms follow. Each I is Eq. 22, against the Gram matrix `source` (rows, rows) of f_phi(x).


def concept_compression(z: Tensor, source: Tensor, width: float) -> Tensor:
    """Eq. 12's second term: the mean over the concepts of I(z_i; f_phi(x))."""
    return fused_cs_qmi(z.transpose(0, 1), source, width).mean()


def label_compression(injected: Tensor, source: Tensor, width: float) -> Tensor:
    """Eq. 13's second term: I(the injected vector; f_phi(x))."""
    return fused_cs_qmi(injected[None], source, width).squeeze()


class BenignLeakageBottleneck(StaticBottleneck):
    """The head reads the injected vector. An intervention swaps the static embedding in Eq. 9."""

    def forward(self, features: Tensor, inputs: Tensor, training: bool) -> Code:
        z, logits, static = self.quantise(features, training)
        injected = inject(static, z)
        off, on = (inject(state, z)[..., None] for state in self.codebook)
        penalty = self.compression(z, injected, inputs) if training else 0.0
        choice = (self.decided(logits) >= 0).to(z.dtype)[..., None]
        return Code(
            logits, injected[..., None], on, off, penalty=penalty, aligned=choice, residual=z
        )

    def compression(self, z: Tensor, injected: Tensor, inputs: Tensor) -> Tensor:
        """Return what Eq. 12 and 13 add to the loss. f_phi(x) is the frozen input."""
        settings = self.settings
        width = settings.kernel_width
        source = gram(inputs.detach(), width)
        penalty = z.new_zeros(())
        if settings.beta_cib:
            penalty = penalty + settings.beta_cib * concept_compression(z, source, width)
        if settings.beta_lib:
            penalty = penalty + settings.beta_lib * label_compression(injected, source, width)
        return penalty


STATIC_OPTIONS = {
    "temperature": Option(1.0, positive),  # tau in Eq. 5
    "straight_through": Option(False, flag),  # the paper does not say if a gradient passes Eq. 7
}
LEAKAGE_OPTIONS = STATIC_OPTIONS | {
    "beta_cib": Option(0.25, weight),  # in Eq. 12
    "beta_lib": Option(0.25, weight),  # in Eq. 13
    "kernel_width": Option(0.5, positive),  # in Eq. 22, as a share of the typical distance
}

RECIPES["static-cem"] = Recipe(
    "StaticCEM", StaticBottleneck, options=STATIC_OPTIONS, colour="#009E73"
)
RECIPES["static-cem-bl"] = Recipe(
    "StaticCEM+BL", BenignLeakageBottleneck, options=LEAKAGE_OPTIONS, colour="#0072B2"
)
