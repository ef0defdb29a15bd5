"""BenignCEM, this project's own model: concepts as evidence, and one named residual.

    logit(y) = bias(y) + sum_i [log(e_i t_i + (1 - e_i)(1 - t_i)) + log(w) / k] + residual(y)

e_i is the evidence for concept i, which a correction sets to 0 or 1. t_i is how often the concept
is on in the prototype of class y that fits the evidence best, and w is that prototype's weight.
"""

from typing import cast

import torch
from torch import Tensor, nn

from cbmlib.models.familiarity import Familiarity
from cbmlib.models.heads import AdditiveHead
from cbmlib.models.layers import Calibration, Projection
from cbmlib.models.model import Bottleneck, Code, ConceptModel, Spec, new_encoder

SMOOTHING = 0.02  # rows added to each count, so that no correction rules a class out for good
UNSEEN_CLASS = -1000.0  # the prior of a class with no training row


class Evidence(nn.Module):
    """A predicted concept counts for less than a corrected one.

    The concepts are read off the same features and err together, so at face value their product
    would be far too sure.
    """

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.trust = spec.settings.trust
        self.offset = nn.Parameter(torch.zeros(spec.concepts))  # takes out the base rate

    def forward(self, logits: Tensor) -> Tensor:
        return 0.5 + self.trust * ((logits + self.offset).sigmoid() - 0.5)


class BenignBottleneck(Bottleneck):
    """The residual has an encoder of its own, since the concepts' need keep nothing else."""

    size = 1

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.side, ablation = spec.classes, spec.settings.ablation
        self.project = Projection(spec.features, spec.concepts)
        self.calibration = Calibration(spec.concepts) if ablation == "calibrated" else nn.Identity()
        self.evidence = Evidence(spec)
        self.residual = nn.Sequential(new_encoder(spec), nn.Linear(spec.features, spec.classes))
        self.familiarity = Familiarity(spec.features)
        self.switch_off()  # so that the concepts are first trained alone

    def switch_off(self) -> None:
        for parameter in self.residual[-1].parameters():
            nn.init.zeros_(parameter)

    def forward(self, features: Tensor, inputs: Tensor, training: bool) -> Code:
        logits, residual = self.calibration(self.project(features)), self.residual(inputs)
        if not training:
            residual = residual * self.familiarity(features)
        on, off = logits.new_ones(1), logits.new_zeros(1)
        return Code(logits, self.evidence(logits)[None, ..., None], on, off, residual[None])


class EvidenceHead(AdditiveHead):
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
