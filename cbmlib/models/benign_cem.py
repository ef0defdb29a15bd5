"""BenignCEM, this project's own model: concepts as evidence, and one named residual.

    logit(y) = bias(y) + sum_i [log(e_i t_i + (1 - e_i)(1 - t_i)) + log(w) / k] + residual(y)

e_i is the evidence for concept i, which an intervention sets to 0 or 1. t_i is how often the
concept is on in the prototype of class y that fits the evidence best, and w is its weight.
"""

import copy
from typing import Self

import torch
from torch import Tensor, nn

from cbmlib.models.base import Bottleneck, Code, ConceptModel, Spec, new_encoder
from cbmlib.models.recipes import RECIPES, Recipe, Stage, TrainingRows, head_alone
from cbmlib.models.settings import Option, count, share

SMOOTHING = 0.02  # rows added to each count, so that no intervention rules a class out
UNSEEN_CLASS = -1000.0  # the prior of a class with no training row
AXES = 512  # of the training features, at most. Further directions share the last one's variance.
FITTED_ROWS = 10_000  # for those axes, at most
FAMILIAR_SHARE = 0.99  # the share of unseen training rows whose residual is left alone
OPTIONS = {
    "trust": Option(0.5, share),  # in a predicted concept, against 1 after an intervention
    "prototypes": Option(4, count),  # for each class; with 1, the concepts do not interact
}


class Evidence(nn.Module):
    """The evidence e, in which a predicted concept counts for less than one that an expert set.

    The concepts are read off the same features and err together, so at face value their product
    would be far too sure.
    """

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.trust = spec.settings.trust
        self.offset = nn.Parameter(torch.zeros(spec.concepts))  # takes out the base rate

    def forward(self, logits: Tensor) -> Tensor:
        return 0.5 + self.trust * ((logits + self.offset).sigmoid() - 0.5)


class Familiarity(nn.Module):
    """The residual's factor: 1 near the training rows, and falling with the distance beyond."""

    centre: Tensor
    axes: Tensor
    precisions: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("axes", torch.zeros(width, min(width, AXES)))
        self.register_buffer("precisions", torch.zeros(min(width, AXES)))

    def distance(self, features: Tensor) -> Tensor:
        """Return each row's squared Mahalanobis distance, in units of the threshold."""
        centred = features - self.centre
        along = centred @ self.axes
        across = centred - along @ self.axes.T
        return along.square() @ self.precisions + across.square().sum(1) * self.precisions[-1]

    def forward(self, features: Tensor) -> Tensor:
        return 1 / self.distance(features).clamp(min=1)[:, None]


def fold_calibration(_: nn.Module, tensors: dict[str, Tensor], prefix: str, *rest: object) -> None:
    """Fold the scale and shift of the concept logits, which some stored models have, into them."""
    if f"{prefix}calibration.scale" in tensors:
        scale = tensors.pop(f"{prefix}calibration.scale")
        shift = tensors.pop(f"{prefix}calibration.shift")
        tensors[f"{prefix}project.weight"] = scale[:, None] * tensors[f"{prefix}project.weight"]
        tensors[f"{prefix}project.bias"] = scale * tensors[f"{prefix}project.bias"] + shift


class BenignBottleneck(Bottleneck):
    """The evidence for each concept, and the residual's logits as a side channel.

    The residual has its own encoder, since that of the concepts may drop everything else.
    """

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.project = nn.Linear(spec.features, spec.concepts)
        self.evidence = Evidence(spec)
        self.residual = nn.Sequential(new_encoder(spec), nn.Linear(spec.features, spec.classes))
        self.familiarity = Familiarity(spec.features)
        self.zero_the_residual()  # so that the concepts are first trained alone
        self.register_load_state_dict_pre_hook(fold_calibration)

    def zero_the_residual(self) -> None:
        for parameter in self.residual[-1].parameters():
            nn.init.zeros_(parameter)

    def forward(self, features: Tensor, inputs: Tensor, training: bool) -> Code:
        logits = self.competing(self.project(features))
        residual = self.residual(inputs)
        if not training:
            residual = residual * self.familiarity(features)
        evidence = self.evidence(logits)[..., None]
        return Code(logits, evidence, on=logits.new_ones(1), off=logits.new_zeros(1), side=residual)


class EvidenceHead(nn.Module):
    """The sum at the top of this file, of the evidence and the residual side by side."""

    from_no_evidence = True  # its terms need no centring to be read as reasons
    frequencies: Tensor  # t: (classes, prototypes, k)

    def __init__(self, width: int, spec: Spec) -> None:
        super().__init__()
        self.k = spec.concepts
        shape = spec.classes, spec.settings.prototypes
        self.register_buffer("frequencies", torch.full([*shape, self.k], 0.5))
        self.priors = nn.Parameter(torch.zeros(shape))  # bias(y) + log(w)

    @property
    def bias(self) -> Tensor:
        """Each class's best prior, which no concept should be given the credit for."""
        return self.priors.amax(1)

    def agreement(self, evidence: Tensor) -> Tensor:
        """Return log(e t + (1 - e)(1 - t)), from (..., k) to (..., classes, prototypes, k)."""
        t = self.frequencies
        e = evidence[..., None, None, :].contiguous()
        return torch.lerp(1 - t, t, e).log()

    def forward(self, x: Tensor) -> Tensor:
        evidence, residual = x.tensor_split([self.k], -1)
        by_prototype = self.agreement(evidence).sum(-1) + self.priors
        return by_prototype.amax(-1) + residual

    def terms(self, x: Tensor) -> Tensor:
        """Return each concept's term, and then each residual's: (rows, k + classes, classes)."""
        evidence, residual = x.tensor_split([self.k], -1)
        log_w = self.priors - self.bias[:, None]
        by_prototype = self.agreement(evidence) + log_w[..., None] / self.k
        best = by_prototype.sum(3, keepdim=True).argmax(2, keepdim=True)
        by_concept = by_prototype.take_along_dim(best, 2).squeeze(2).mT
        return torch.cat([by_concept, residual.diag_embed()], 1)


class BenignCEM(ConceptModel):
    bottleneck: BenignBottleneck
    head: EvidenceHead

    def without_residual(self) -> Self:
        """Return a copy that predicts from its concepts alone."""
        alone = copy.deepcopy(self)
        alone.bottleneck.zero_the_residual()
        return alone


def count_prototypes(model: BenignCEM, rows: TrainingRows) -> None:
    """Set t and w from each class's commonest concept patterns, and the rows nearest to each."""
    head = model.head
    classes, prototypes, _ = head.frequencies.shape
    head.priors.fill_(UNSEEN_CLASS)
    for label in rows.y.unique().tolist():
        c = rows.c[rows.y == label].cpu()
        patterns, counts = c.nan_to_num(0.5).unique(dim=0, return_counts=True)
        commonest = patterns[counts.argsort(descending=True, stable=True)[:prototypes]]
        nearest = torch.cdist(c.nan_to_num(0.5), commonest, p=1).argmin(1)
        for prototype in range(prototypes):  # spare ones repeat the others
            members = c[nearest == prototype % len(commonest)]
            t = (members.nansum(0) + SMOOTHING) / ((~members.isnan()).sum(0) + 2 * SMOOTHING)
            head.frequencies[label, prototype] = t.clamp(1e-6, 1 - 1e-6)  # within float32's reach
            head.priors[label, prototype] = torch.tensor(classes * len(members) / len(rows.y)).log()


def fit_familiarity(model: BenignCEM, rows: TrainingRows) -> None:
    """Fit a Gaussian to the training features, and set the distance at which the residual shrinks.

    A fifth of the rows are held out to set it, since rows that were fitted look too familiar.
    """
    gate = model.bottleneck.familiarity
    features = rows.features()
    sample = features[torch.randperm(len(features))[:FITTED_ROWS].to(features.device)]
    held_out, fitted = sample.tensor_split([max(1, len(sample) // 5)])

    gate.centre.copy_(fitted.mean(0))
    _, lengths, axes = torch.linalg.svd((fitted - gate.centre).cpu(), full_matrices=False)
    rank = min(len(lengths), len(gate.precisions))
    gate.axes[:, :rank] = axes[:rank].T
    variances = torch.zeros(len(gate.precisions))
    variances[:rank] = lengths[:rank].square()
    gate.precisions.copy_(1 / (variances + 0.01 * variances.mean() + 1e-12))

    threshold = gate.distance(held_out).quantile(FAMILIAR_SHARE)
    gate.precisions /= threshold.clamp(min=1e-12)


# The concepts are learned first, then how to weigh them, and only then the residual.
STAGES = (
    Stage(learns=("encoder", "bottleneck.project"), task_loss=False),
    count_prototypes,
    head_alone(learns=("encoder.0", "bottleneck.evidence", "head"), learning_rate=0.03, epochs=30),
    head_alone(learns=("encoder.0", "bottleneck.residual")),
    fit_familiarity,
)

RECIPES["benign-cem"] = Recipe(
    "BenignCEM",
    BenignBottleneck,
    STAGES,
    head=EvidenceHead,
    model=BenignCEM,
    options=OPTIONS,
    colour="#0033DD",
    marker="*",
    most_concepts_by_classes=500_000,
)
