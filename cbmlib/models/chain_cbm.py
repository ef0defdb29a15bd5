"""ChainCBM, this project's own model: one distribution over the concepts and the label.

    p(c, y | x)  ∝  p(c, y) exp(a(x)·c + r_y(x))

p(c, y), and with it p(y | c), is fitted on true concepts alone and frozen. The input only adds
evidence: a for the concepts, and r for the label. An intervention conditions on a concept, and so
updates the others too. A what-if replaces the concept, and keeps a share of the centred residual.
"""

import copy
from dataclasses import dataclass, replace
from typing import Any, Self, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from cbmlib.models.anchor import kept_share
from cbmlib.models.base import Batch, Bottleneck, Code, ConceptModel, Spec
from cbmlib.models.recipes import RECIPES, Recipe, Stage, TrainingRows
from cbmlib.models.settings import Option, count, flag, share

EM_STEPS, EM_ROWS, CHUNK = 30, 20_000, 256
BROAD = 0.001  # the share of p(c, y) that is naive Bayes, for patterns that training lacks
DOUBT = 64  # the distinct patterns that a class needs before its naive Bayes is half trusted
SMOOTHING = 0.01  # draws every pattern to the base rates, so that nothing is ever ruled out
SURE, FAR = 1e-6, 40.0  # within float32's reach: a probability, and a gap in nats
OPTIONS = {
    "patterns": Option(128, count),  # or as many as there are classes
    "expert_error": Option(0.0, share),  # the chance that an intervention is wrong
    "use_residual": Option(True, flag),
}


class Prior(nn.Module):
    """p(c, y) = sum_z p(z, y) prod_v p(c_v | z), for patterns z and each category or concept v.

    Within a pattern the concepts are independent, so any number of them sum out exactly. A `belief`
    (rows, k) is each concept's probability by its own evidence: 0 or 1, or the `base` without any.
    """

    base: Tensor  # p(c_i = 1): (k,)
    rates: Tensor  # p(c_i = 1 | z): (patterns, k). The first are the classes' own, broad ones.
    shares: Tensor  # p(z, y): (patterns, classes)
    states: Tensor  # each v's columns of [c, 1 - c, 0]: (variables, most states)

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        k, patterns = spec.concepts, spec.classes + max(spec.classes, spec.settings.patterns)
        variables = list(spec.categories.values())
        variables += [[i, k + i] for i in range(k) if not any(i in own for own in variables)]
        padded = [own + [2 * k] * (max(map(len, variables)) - len(own)) for own in variables]
        self.register_buffer("states", torch.tensor(padded))
        self.register_buffer("base", torch.full([k], 0.5))
        self.register_buffer("rates", torch.full([patterns, k], 0.5))
        self.register_buffer("shares", torch.ones(patterns, spec.classes))

    @property
    def places(self) -> Tensor:
        """Each concept's, in the flattened `states`."""
        return self.states.flatten().argsort()[: len(self.base)]

    def by_state(self, values: Tensor) -> Tensor:
        """From (rows, k) to (variables, rows, states)."""
        columns = torch.cat([values, 1 - values, 0 * values[:, :1].nan_to_num()], 1)
        return columns[:, self.states].transpose(0, 1)

    def ratios(self) -> Tensor:
        """p(c_v | z) / p(c_v): (variables, patterns, states)."""
        return self.by_state(self.rates) / self.by_state(self.base[None]).clamp(min=SURE)

    def fits(self, belief: Tensor) -> Tensor:
        """Each variable's log evidence for each pattern: (variables, rows, patterns)."""
        return (self.by_state(belief) @ self.ratios().mT + SURE**2).log()

    def scores(self, fit: Tensor) -> Tensor:
        """log p(y) plus the log evidence for y, from that for the patterns (..., patterns)."""
        best = fit.amax(-1, keepdim=True).detach()
        return ((fit - best).clamp(min=-FAR).exp() @ self.shares).log() + best

    def forward(self, belief: Tensor) -> Tensor:
        """log p(y | c): (rows, classes)."""
        return self.scores(self.fits(belief).sum(0)).log_softmax(1)

    def posterior(self, fits: Tensor, labels: Tensor) -> Tensor:
        """p(z | all evidence): (rows, patterns). `labels` (rows, classes) is the label's."""
        logits = fits.sum(0) + (labels @ self.shares.T).log()
        return (logits - logits.amax(1, keepdim=True)).clamp(min=-FAR).softmax(1)

    def marginals(self, belief: Tensor, fits: Tensor, labels: Tensor) -> Tensor:
        """p(c_i = 1 | all evidence): (rows, k)."""
        support = (self.posterior(fits, labels) * (-fits).exp()) @ self.ratios()
        return (belief * support.transpose(0, 1).flatten(1)[:, self.places]).clamp(max=1)

    def fit(self, c: Tensor, y: Tensor) -> None:
        """Expectation maximisation from the commonest patterns. A blank is summed out."""
        self.base[:] = (c.nansum(0) + 0.5) / ((~c.isnan()).sum(0) + 1)
        rows, classes = torch.randperm(len(c))[:EM_ROWS].to(c.device), self.shares.shape[1]
        c, labels = c[rows], functional.one_hot(y[rows], classes).to(c.dtype)
        belief, known = c.where(~c.isnan(), self.base), (~c.isnan()).to(c.dtype)

        def rates(weights: Tensor, prior_rows: float) -> Tensor:
            on = weights.T @ c.nan_to_num() + prior_rows * self.base
            return (on / (weights.T @ known + prior_rows)).lerp(self.base, SMOOTHING)

        seen, pattern, times = belief.unique(dim=0, return_inverse=True, return_counts=True)
        start = seen[(times + torch.rand_like(seen[:, 0])).argsort(descending=True)]
        start = start[: len(self.rates) - classes].lerp(self.base, 0.1)
        sharp = slice(classes, classes + len(start))
        # The broad ones stand for new patterns, so each old one counts once, as in Kneser-Ney.
        once = labels / times[pattern, None]
        broad = once.sum(0) / once.sum() * torch.eye(*self.shares.shape, device=c.device)
        self.rates[:], self.shares[:] = self.base, SURE**2
        self.rates[:classes], self.rates[sharp], self.shares[sharp] = rates(once, DOUBT), start, 1
        for _ in range(EM_STEPS):
            parts = zip(belief.split(CHUNK), labels.split(CHUNK), strict=True)
            weights = torch.cat([self.posterior(self.fits(own), label) for own, label in parts])
            self.rates[sharp] = rates(weights[:, sharp], 0.02)
            self.shares[:] = (weights.T @ labels / len(c)).lerp(broad, BROAD) + SURE**2


class ChainBottleneck(Bottleneck):
    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.project = nn.Linear(spec.features, spec.concepts)  # a, plus the base rates' logits
        self.residual = nn.Linear(spec.features, spec.classes)  # r
        self.trust = -torch.tensor(spec.settings.expert_error).logit().item()  # infinite at 0

    def forward(self, features: Tensor, inputs: Tensor, training: bool) -> Code:
        logits = self.competing(self.project(features))
        belief, on, off = ((logits[..., None] + s).sigmoid() for s in (0, self.trust, -self.trust))
        return Code(logits, belief.clamp(SURE, 1 - SURE), on, off, self.residual(features))


class ChainHead(nn.Module):
    """log p(y | c) + m(c) + u, for the concepts' probabilities c and the centred residual u."""

    from_no_evidence = True
    centres: Tensor  # m's weights

    def __init__(self, width: int, spec: Spec) -> None:
        super().__init__()
        self.prior, self.k = Prior(spec), spec.concepts
        self.keep = float(spec.settings.use_residual)
        self.register_buffer("centres", torch.zeros(len(self.prior.rates) + self.k, spec.classes))

    @property
    def bias(self) -> Tensor:
        return self.prior.shares.sum(0).log()

    def design(self, c: Tensor) -> Tensor:
        """What m is linear in: the patterns' probabilities, and the concepts."""
        no_label = torch.ones_like(self.centres[:1])
        return torch.cat([self.prior.posterior(self.prior.fits(c), no_label), c], 1)

    def forward(self, x: Tensor, keep: Tensor | float = 1.0) -> Tensor:
        c, u = x[0].tensor_split([self.k], 1)
        return (self.prior(c) + self.keep * keep * (self.design(c) @ self.centres + u))[None]

    def terms(self, x: Tensor) -> Tensor:
        """Each concept's step from log p(y) to log p(y | c), as the mean of two opposite orders."""
        prior, c = self.prior, x[:, : self.k]

        def steps(fits: Tensor) -> Tensor:
            path = prior.scores(torch.cat([0 * fits[:1], fits]).cumsum(0))
            return path.log_softmax(2).diff(dim=0)

        fits, owners = prior.fits(c), prior.places // prior.states.shape[1]
        by_variable = (steps(fits) + steps(fits.flip(0)).flip(0)) / 2
        in_category = prior.states[owners, 1] < self.k  # whose states share its step
        return by_variable[owners].transpose(0, 1) * c.where(in_category, 1)[..., None]


@dataclass(kw_only=True)
class ChainCode(Code):
    joint: Tensor  # log p(y | x), up to a constant


class ChainCBM(ConceptModel):
    head: ChainHead
    has_own_what_if = True

    def conditioned(self, code: Code, *intervention: Tensor | None) -> tuple[Tensor, Tensor]:
        """log p(y | x, the concepts that are set) up to a constant, and p(c_i | the same)."""
        prior, belief = self.head.prior, code.intervened(*intervention)[0, ..., 0]
        fits, r = prior.fits(belief), cast(Tensor, code.side)[0]
        with torch.no_grad():
            concepts = prior.marginals(belief, fits, r.softmax(1))
        return prior.scores(fits.sum(0)) + r, concepts

    def label_logits(self, code: Code, belief: Tensor) -> Tensor:
        """The first of those alone, which is quicker."""
        prior = self.head.prior
        return prior.scores(prior.fits(belief).sum(0)) + cast(Tensor, code.side)[0]

    def encode(self, x: Tensor) -> Code:
        joint, concepts = self.conditioned(code := super().encode(x))
        return ChainCode(**vars(code) | {"logits": concepts.logit(SURE)}, joint=joint)

    def decode(
        self, code: Code, concepts: Tensor | None = None, mask: Tensor | None = None
    ) -> Tensor:
        if not (self.head.keep or self.training):  # r always trains: it helps to read the concepts
            return super().decode(code, concepts, mask)
        if concepts is None:
            return cast(ChainCode, code).joint
        return self.label_logits(code, code.intervened(concepts, mask)[0, ..., 0])

    def head_input(
        self, code: Code, concepts: Tensor | None = None, mask: Tensor | None = None
    ) -> Tensor:
        joint, c = self.conditioned(code, concepts, mask)
        beyond = joint - self.head.prior(c)
        u = beyond - beyond.mean(1, keepdim=True) - self.head.design(c) @ self.head.centres
        return torch.cat([c, self.head.keep * u], 1)[None]

    def concepts_after(self, code: Code, interventions: Tensor) -> Tensor:
        return self.conditioned(code, interventions)[1]

    def what_if(self, code: Code, known: Tensor, changes: Tensor, keep: float) -> Tensor:
        c, u = self.head_input(code, known)[0].tensor_split([self.head.k], 1)
        changed = c.where(changes.isnan() | (changes == known), changes)
        return self.head(torch.cat([changed, u], 1)[None], kept_share(c, changed, keep))[0]

    def without_residual(self) -> Self:
        alone = copy.deepcopy(self)
        alone.spec = replace(self.spec, settings=self.spec.settings.changed(use_residual=False))
        alone.head.keep = 0.0
        return alone


def fit_prior(model: Any, rows: TrainingRows) -> None:
    model.head.prior.fit(rows.c, rows.y)
    model.bottleneck.project.bias[:] = model.head.prior.base.logit()  # so that a starts near 0


def concepts_given_label(model: Any, code: Any, batch: Batch) -> Tensor:
    """-log p(c | y, x), over the concepts that are not blank. With L_y it is -log p(c, y | x)."""
    (_, c, y), prior, belief = batch, model.head.prior, code.predicted[0, ..., 0]
    own = prior.by_state(c).nan_to_num() * prior.by_state(belief).clamp(min=SURE).log()
    ratios = model.label_logits(code, belief.where(c.isnan(), c)) - code.joint
    return -own.sum() / len(y) - ratios.gather(1, y[:, None]).mean()


def fit_centres(model: Any, rows: TrainingRows) -> None:
    """m(c): a ridge regression of the residual on the true concepts."""
    head, gram, moments = model.head, 0, 0
    for own, known in zip(rows.features().split(CHUNK), rows.c.split(CHUNK), strict=True):
        read = model.head_input(model.bottleneck(own, own, False), known)[0]
        design = head.design(read[:, : head.k]).cpu().double()
        gram, moments = (
            gram + design.T @ design,
            moments + design.T @ read[:, head.k :].cpu().double(),
        )
    head.centres.copy_(torch.linalg.solve(gram + torch.eye(len(head.centres)), moments))


STAGES = (
    fit_prior,
    Stage(learns=("encoder", "bottleneck"), concept_loss=False, loss=concepts_given_label),
    fit_centres,
)

RECIPES["chain-cbm"] = Recipe(
    "ChainCBM",
    ChainBottleneck,
    STAGES,
    ChainHead,
    ChainCBM,
    options=OPTIONS,
    colour="#AA0044",
    marker="*",
    has_own_concept_loss=True,
)
