"""BenignCEM, this project's own model: concepts as evidence, and one named residual.

    logit(y) = bias(y) + sum_i [log(e_i t_i + (1 - e_i)(1 - t_i)) + log(w) / k] + residual(y)

e_i is the evidence for concept i, which an intervention sets to 0 or 1. t_i is how often the
concept is on in the prototype of class y that fits the evidence best, and w is its weight.
"""

import copy
from dataclasses import replace
from typing import Self, cast

import torch
from torch import Tensor, nn

from cbmlib.models.base import Bottleneck, Code, ConceptModel, Spec, new_encoder
from cbmlib.models.mixcem import Calibration, calibrating
from cbmlib.models.recipes import RECIPES, Recipe, Stage, head_alone
from cbmlib.models.settings import Option, Settings, count, one_of, share

SMOOTHING = 0.02  # rows added to each count, so that no intervention rules a class out
UNSEEN_CLASS = -1000.0  # the prior of a class with no training row
AXES = 512  # of the training features, at most. Further directions share the last one's variance.
FITTED_ROWS = 10_000  # for those axes, at most
FAMILIAR = 0.99  # the share of unseen training rows whose residual is left alone
OPTIONS = {
    "trust": Option(0.5, share),  # in a predicted concept, against 1 after an intervention
    "prototypes": Option(4, count),  # for each class; with 1, the concepts do not interact
    "ablation": Option(None, one_of("joint", "subsets", "calibrated", "no-shrinking")),
}


class Evidence(nn.Module):
    """A predicted concept counts for less than one that an expert has set.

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
        """The squared Mahalanobis distance, in units of the threshold."""
        along = (features - self.centre) @ self.axes
        across = features - self.centre - along @ self.axes.T
        return along.square() @ self.precisions + across.square().sum(1) * self.precisions[-1]

    def forward(self, features: Tensor) -> Tensor:
        return 1 / self.distance(features).clamp(min=1)[:, None]


class BenignBottleneck(Bottleneck):
    """The residual has an encoder of its own, since the concepts' need keep nothing else."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        calibrated = spec.settings.ablation == "calibrated"
        self.project = nn.Linear(spec.features, spec.concepts)
        self.calibration = Calibration(spec.concepts) if calibrated else nn.Identity()
        self.evidence = Evidence(spec)
        self.residual = nn.Sequential(new_encoder(spec), nn.Linear(spec.features, spec.classes))
        self.familiarity = Familiarity(spec.features)
        self.switch_off()  # so that the concepts are first trained alone

    def switch_off(self) -> None:
        for parameter in self.residual[-1].parameters():
            nn.init.zeros_(parameter)

    def forward(self, features: Tensor, inputs: Tensor, training: bool) -> Code:
        logits = self.competing(self.calibration(self.project(features)))
        residual = self.residual(inputs)
        if not training:
            residual = residual * self.familiarity(features)
        on, off = logits.new_ones(1), logits.new_zeros(1)
        return Code(logits, self.evidence(logits)[..., None], on, off, residual)


class EvidenceHead(nn.Module):
    from_no_evidence = True  # its terms need no centring to be read as reasons
    frequencies: Tensor  # t: (classes, prototypes, k)

    def __init__(self, width: int, spec: Spec) -> None:
        super().__init__()
        shape = spec.classes, spec.settings.prototypes
        self.register_buffer("frequencies", torch.full([*shape, spec.concepts], 0.5))
        self.priors = nn.Parameter(torch.zeros(shape))

    @property
    def bias(self) -> Tensor:
        """Each class's best prior, which no concept should be given the credit for."""
        return self.priors.amax(1)

    def forward(self, x: Tensor) -> Tensor:
        evidence, residual = x.tensor_split([self.frequencies.shape[2]], -1)
        return (self._fits(evidence).sum(-1) + self.priors).amax(-1) + residual

    def terms(self, x: Tensor) -> Tensor:
        k = self.frequencies.shape[2]
        each = self._fits(x[:, :k]) + (self.priors - self.bias[:, None])[..., None] / k
        best = each.sum(3, keepdim=True).argmax(2, keepdim=True)
        return torch.cat([each.take_along_dim(best, 2).squeeze(2).mT, x[:, k:].diag_embed()], 1)

    def _fits(self, evidence: Tensor) -> Tensor:
        """(..., classes, prototypes, k)"""
        t = self.frequencies
        return torch.lerp(1 - t, t, evidence[..., None, None, :].contiguous()).log()


def count_prototypes(model: ConceptModel, c: Tensor, y: Tensor) -> None:
    """Each class's commonest patterns of concepts, each averaged with the rows nearest to it."""
    head = cast(EvidenceHead, model.head)
    classes, prototypes, _ = head.frequencies.shape
    head.priors.fill_(UNSEEN_CLASS)
    for label in y.unique().tolist():
        own = c[y == label].cpu()
        patterns, counts = own.nan_to_num(0.5).unique(dim=0, return_counts=True)
        common = patterns[counts.argsort(descending=True, stable=True)[:prototypes]]
        nearest = torch.cdist(own.nan_to_num(0.5), common, p=1).argmin(1)
        for slot in range(prototypes):  # spare ones repeat the others
            rows = own[nearest == slot % len(common)]
            t = (rows.nansum(0) + SMOOTHING) / ((~rows.isnan()).sum(0) + 2 * SMOOTHING)
            head.frequencies[label, slot] = t.clamp(1e-6, 1 - 1e-6)  # within float32's reach
            head.priors[label, slot] = torch.tensor(classes * len(rows) / len(y)).log()


def fit_familiarity(model: ConceptModel, features: Tensor, c: Tensor) -> None:
    """A fifth of the rows set the threshold, since rows that were fitted look too familiar."""
    gate = cast(Familiarity, model.get_submodule("bottleneck.familiarity"))
    order = torch.randperm(len(features))[:FITTED_ROWS].to(features.device)
    held, fitted = features[order].tensor_split([max(1, len(order) // 5)])
    gate.centre.copy_(fitted.mean(0))
    _, lengths, axes = torch.linalg.svd((fitted - gate.centre).cpu(), full_matrices=False)
    variances, count = torch.zeros(len(gate.precisions)), min(len(lengths), len(gate.precisions))
    variances[:count], gate.axes[:, :count] = lengths[:count].square(), axes[:count].T
    gate.precisions.copy_(1 / (variances + 0.01 * variances.mean() + 1e-12))
    gate.precisions /= gate.distance(held).quantile(FAMILIAR).clamp(min=1e-12)


class BenignCEM(ConceptModel):
    def without_residual(self) -> Self:
        alone = copy.deepcopy(self)
        cast(BenignBottleneck, alone.bottleneck).switch_off()
        return alone


def random_subsets(code: Code, settings: Settings) -> Tensor:
    """L_y and L_int on a random subset, in one pass: half of the rows get a uniform share each."""
    chance = 2 * torch.rand_like(code.logits[:, :1]) - 1
    return torch.rand_like(code.logits) < chance


PATH = head_alone(
    learns=("encoder.0", "bottleneck.evidence", "head"), learning_rate=0.03, epochs=30
)
RESIDUAL = head_alone(learns=("encoder.0", "bottleneck.residual"))
IN_TURN = [
    replace(stage, when=lambda s: s.ablation not in ("joint", "subsets"))
    for stage in (PATH, RESIDUAL)
]
ON_SUBSETS = [
    replace(
        stage, corrections=random_subsets, by_group=True, when=lambda s: s.ablation == "subsets"
    )
    for stage in (PATH, RESIDUAL)
]
STAGES = (
    Stage(learns=("encoder", "bottleneck.project"), task_loss=False),
    calibrating(Stage(task_loss=False, when=lambda s: s.ablation == "calibrated")),
    Stage(count=count_prototypes, concept_loss=False),
    *IN_TURN,
    *ON_SUBSETS,
    head_alone(learns=(*PATH.learns, "bottleneck.residual"), when=lambda s: s.ablation == "joint"),
    Stage(fit=fit_familiarity, concept_loss=False, when=lambda s: s.ablation != "no-shrinking"),
)

RECIPES["benign-cem"] = Recipe(
    "BenignCEM",
    BenignBottleneck,
    STAGES,
    EvidenceHead,
    BenignCEM,
    options=OPTIONS,
    colour="#0033DD",
    marker="*",
)
