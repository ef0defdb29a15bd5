"""BenignCEM, this project's own model: concepts as evidence, and one named residual.

    logit(y) = bias(y) + sum_i [log(e_i t_i + (1 - e_i)(1 - t_i)) + log(w) / k] + residual(y)

e_i is the evidence for concept i, which an intervention sets to 0 or 1. t_i is how often the
concept is on in the prototype of class y that fits the evidence best, and w is its weight.
"""

import copy
from typing import Self, cast

import torch
from torch import Tensor, nn

from cbmlib.models.base import Bottleneck, Code, ConceptModel, Spec, new_encoder
from cbmlib.models.recipes import RECIPES, Recipe, Stage, TrainingRows, head_alone
from cbmlib.models.settings import Option, count, share

SMOOTHING = 0.02  # rows added to each count, so that no intervention rules a class out
UNSEEN_CLASS = -1000.0  # the prior of a class with no training row
AXES = 512  # of the training features, at most. Further directions share the last one's variance.
FITTED_ROWS = 10_000  # for those axes, at most
FAMILIAR = 0.99  # the share of unseen training rows whose residual is left alone
OPTIONS = {
    "trust": Option(0.5, share),  # in a predicted concept, against 1 after an intervention
    "prototypes": Option(4, count),  # for each class; with 1, the concepts do not interact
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


def fold_calibration(_: nn.Module, tensors: dict[str, Tensor], prefix: str, *rest: object) -> None:
    """Fold the scale and shift of the concept logits, which some stored models have, into them."""
    if f"{prefix}calibration.scale" in tensors:
        scale = tensors.pop(f"{prefix}calibration.scale")
        shift = tensors.pop(f"{prefix}calibration.shift")
        tensors[f"{prefix}project.weight"] = scale[:, None] * tensors[f"{prefix}project.weight"]
        tensors[f"{prefix}project.bias"] = scale * tensors[f"{prefix}project.bias"] + shift


class BenignBottleneck(Bottleneck):
    """The residual has an encoder of its own, since the concepts' need keep nothing else."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.project = nn.Linear(spec.features, spec.concepts)
        self.evidence = Evidence(spec)
        self.residual = nn.Sequential(new_encoder(spec), nn.Linear(spec.features, spec.classes))
        self.familiarity = Familiarity(spec.features)
        self.switch_off()  # so that the concepts are first trained alone
        self.register_load_state_dict_pre_hook(fold_calibration)

    def switch_off(self) -> None:
        for parameter in self.residual[-1].parameters():
            nn.init.zeros_(parameter)

    def forward(self, features: Tensor, inputs: Tensor, training: bool) -> Code:
        logits = self.competing(self.project(features))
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


def count_prototypes(model: ConceptModel, training: TrainingRows) -> None:
    """Each class's commonest patterns of concepts, each averaged with the rows nearest to it."""
    _, c, y = training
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


def fit_familiarity(model: ConceptModel, rows: TrainingRows) -> None:
    """A fifth of the rows set the threshold, since rows that were fitted look too familiar."""
    features = rows.features()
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
    EvidenceHead,
    BenignCEM,
    options=OPTIONS,
    colour="#0033DD",
    marker="*",
)
