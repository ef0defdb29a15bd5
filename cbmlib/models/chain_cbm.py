"""ChainCBM, this project's own model: one distribution over the concepts and the label.

    p(c, y | x)  ∝  p(c, y) exp(a(x)·c + r_y(x))

p(c, y), and with it p(y | c), is fitted on true concepts alone and frozen. The input only adds
evidence: a for the concepts, and r for the label. An intervention conditions on a concept, and so
updates the others too. A what-if replaces the concept, and keeps a share of the centred residual.
"""

import copy
from dataclasses import dataclass, replace
from typing import Self, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from cbmlib.models.anchor import kept_share
from cbmlib.models.base import Batch, Bottleneck, Code, ConceptModel, Spec
from cbmlib.models.recipes import RECIPES, Recipe, Stage, TrainingRows
from cbmlib.models.settings import Option, count, flag, share

EM_STEPS = 30
EM_ROWS = 20_000  # at most
CHUNK = 256  # rows at once, which bounds the memory of a fit
BROAD_SHARE = 0.001  # the share of p(c, y) that is naive Bayes, for patterns that training lacks
BROAD_DOUBT = 64  # the distinct patterns that a class needs before its naive Bayes is half trusted
SHARP_DOUBT = 0.02  # likewise, the rows that any other pattern needs
SMOOTHING = 0.01  # draws every pattern to the base rates, so that nothing is ever ruled out
TINY = 1e-6  # a probability that is still within float32's reach
LARGEST_GAP = 40.0  # likewise, between two log probabilities
OPTIONS = {
    "patterns": Option(128, count),  # or as many as there are classes
    "expert_error": Option(0.0, share),  # the chance that an intervention is wrong
    "use_residual": Option(True, flag),
}

# The prior, p(c, y)


class Prior(nn.Module):
    """A mixture of patterns z, within each of which the variables v are independent.

        p(c, y) = sum_z p(z, y) prod_v p(c_v | z)

    A variable is a category, or a concept that is in none. Any number of them sum out exactly.
    A `belief` (rows, k) is each concept's probability by its own evidence alone: 0 or 1 if the
    concept is known, and its base rate if nothing is.
    """

    base: Tensor  # p(c_i = 1): (k,)
    # The patterns are a broad one for each class, and then the sharp ones.
    rates: Tensor  # p(c_i = 1 | z): (patterns, k)
    shares: Tensor  # p(z, y): (patterns, classes)
    states: Tensor  # (variables, most states), from `state_columns`

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        patterns = spec.classes + max(spec.classes, spec.settings.patterns)
        self.register_buffer("states", state_columns(spec))
        self.register_buffer("base", torch.full([spec.concepts], 0.5))
        self.register_buffer("rates", torch.full([patterns, spec.concepts], 0.5))
        self.register_buffer("shares", torch.ones(patterns, spec.classes))

    @property
    def places(self) -> Tensor:
        """Each concept's place (k,) in the flattened `states`."""
        return self.states.flatten().argsort()[: len(self.base)]

    def by_state(self, c: Tensor) -> Tensor:
        """Arrange the concepts' probabilities (rows, k) as (variables, rows, states)."""
        columns = torch.cat([c, 1 - c, torch.zeros_like(c[:, :1])], 1)
        return columns[:, self.states].transpose(0, 1)

    def ratios(self) -> Tensor:
        """Return p(c_v | z) / p(c_v), as (variables, patterns, states)."""
        return self.by_state(self.rates) / self.by_state(self.base[None]).clamp(min=TINY)

    def evidence(self, belief: Tensor) -> Tensor:
        """Return e_vz = log sum_{c_v} belief(c_v) p(c_v | z) / p(c_v): (variables, rows, patterns).

        It is what each variable says for each pattern.
        """
        return (self.by_state(belief) @ self.ratios().mT + TINY**2).log()

    def class_scores(self, total_evidence: Tensor) -> Tensor:
        """Return log sum_z p(z, y) exp(e_z) (..., classes), where e_z (..., patterns) sums e_vz."""
        largest = total_evidence.amax(-1, keepdim=True).detach()
        likelihoods = (total_evidence - largest).clamp(min=-LARGEST_GAP).exp()
        return (likelihoods @ self.shares).log() + largest

    def forward(self, belief: Tensor) -> Tensor:
        """Return log p(y | c), as (rows, classes)."""
        return self.class_scores(self.evidence(belief).sum(0)).log_softmax(1)

    def posterior(self, evidence: Tensor, label_evidence: Tensor) -> Tensor:
        """Return p(z | all evidence) (rows, patterns), with a factor (rows, classes) for each y."""
        logits = evidence.sum(0) + (label_evidence @ self.shares.T).log()
        return (logits - logits.amax(1, keepdim=True)).clamp(min=-LARGEST_GAP).softmax(1)

    def marginals(self, belief: Tensor, evidence: Tensor, label_evidence: Tensor) -> Tensor:
        """Return p(c_i = 1 | all evidence) (rows, k): the belief, times what the others say."""
        without_itself = self.posterior(evidence, label_evidence) * (-evidence).exp()
        support = (without_itself @ self.ratios()).transpose(0, 1).flatten(1)
        return (belief * support[:, self.places]).clamp(max=1)

    def fit(self, c: Tensor, y: Tensor) -> None:
        """Fit by expectation maximisation, from the commonest patterns. A blank is summed out."""
        classes = self.shares.shape[1]
        self.base[:] = (c.nansum(0) + 0.5) / ((~c.isnan()).sum(0) + 1)
        sample = torch.randperm(len(c))[:EM_ROWS].to(c.device)
        c = c[sample]
        labels = functional.one_hot(y[sample], classes).to(c.dtype)
        belief = c.where(~c.isnan(), self.base)
        distinct, row_pattern, counts = belief.unique(
            dim=0, return_inverse=True, return_counts=True
        )
        self.rates[:] = self.base
        self.shares[:] = TINY**2

        # The broad patterns stand for new ones, so each old one counts once, as in Kneser-Ney.
        counted_once = labels / counts[row_pattern, None]
        self.rates[:classes] = self.weighted_rates(c, counted_once, BROAD_DOUBT)
        class_shares = counted_once.sum(0) / counted_once.sum()
        broad_shares = class_shares * torch.eye(*self.shares.shape, device=c.device)

        # The sharp patterns start near the commonest rows. Ties are broken at random.
        by_count = (counts + torch.rand_like(distinct[:, 0])).argsort(descending=True)
        commonest = distinct[by_count[: len(self.rates) - classes]]
        sharp = slice(classes, classes + len(commonest))
        self.rates[sharp] = commonest.lerp(self.base, 0.1)
        self.shares[sharp] = 1

        chunks = list(zip(belief.split(CHUNK), labels.split(CHUNK), strict=True))
        for _ in range(EM_STEPS):
            posterior = torch.cat([self.posterior(self.evidence(b), label) for b, label in chunks])
            self.rates[sharp] = self.weighted_rates(c, posterior[:, sharp], SHARP_DOUBT)
            shares = posterior.T @ labels / len(c)
            self.shares[:] = shares.lerp(broad_shares, BROAD_SHARE) + TINY**2

    def weighted_rates(self, c: Tensor, weights: Tensor, doubt: float) -> Tensor:
        """Return the concepts' means (patterns, k) under the rows' `weights` (rows, patterns).

        Blanks are left out, and `doubt` rows at the base rates are added.
        """
        on = weights.T @ c.nan_to_num() + doubt * self.base
        known = weights.T @ (~c.isnan()).to(c.dtype) + doubt
        return (on / known).lerp(self.base, SMOOTHING)


def state_columns(spec: Spec) -> Tensor:
    """Return the columns of [c, 1 - c, 0] that hold each variable's states, padded with the 0."""
    k = spec.concepts
    categories = list(spec.categories.values())
    in_a_category = {i for states in categories for i in states}
    variables = categories + [[i, k + i] for i in range(k) if i not in in_a_category]
    most_states = max(map(len, variables))
    return torch.tensor([states + [2 * k] * (most_states - len(states)) for states in variables])


# The input's evidence, a(x) and r(x)


class ChainBottleneck(Bottleneck):
    """Each concept is represented by its belief, and r is the side channel."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.project = nn.Linear(spec.features, spec.concepts)  # a, plus the base rates' logits
        self.residual = nn.Linear(spec.features, spec.classes)  # r
        # The log odds that an expert is right, which are infinite for one who never errs.
        self.trust = -torch.tensor(spec.settings.expert_error).logit().item()

    def forward(self, features: Tensor, inputs: Tensor, training: bool) -> Code:
        logits = self.competing(self.project(features))
        belief = logits[..., None].sigmoid()
        on = (logits[..., None] + self.trust).sigmoid()
        off = (logits[..., None] - self.trust).sigmoid()
        return Code(logits, belief.clamp(TINY, 1 - TINY), on, off, side=self.residual(features))


def belief_after(code: Code, concepts: Tensor | None = None, mask: Tensor | None = None) -> Tensor:
    """Return the belief (rows, k) after any intervention."""
    return code.intervened(concepts, mask)[0, ..., 0]


def residual_of(code: Code) -> Tensor:
    """Return r(x), as (rows, classes)."""
    return cast(Tensor, code.side)[0]


# The model


class ChainHead(nn.Module):
    """The logits, split into what the concepts' probabilities c explain and a centred residual u.

        logits = log p(y | c) + m(c) + u

    m(c) is the mean, at those concepts, of what the input adds to log p(y | c).
    """

    from_no_evidence = True  # its terms need no centring to be read as reasons
    centres: Tensor  # m's weights: (patterns + k, classes)

    def __init__(self, width: int, spec: Spec) -> None:
        super().__init__()
        self.k = spec.concepts
        self.prior = Prior(spec)
        self.residual_weight = 1.0 if spec.settings.use_residual else 0.0
        self.register_buffer("centres", torch.zeros(len(self.prior.rates) + self.k, spec.classes))

    @property
    def bias(self) -> Tensor:
        """The logits without any evidence, log p(y)."""
        return self.prior.shares.sum(0).log()

    def regressors(self, c: Tensor) -> Tensor:
        """Return what m is linear in: the patterns' probabilities, and the concepts."""
        any_label = torch.ones_like(self.centres[:1])
        return torch.cat([self.prior.posterior(self.prior.evidence(c), any_label), c], 1)

    def mean_residual(self, c: Tensor) -> Tensor:
        """Return m(c), as (rows, classes)."""
        return self.regressors(c) @ self.centres

    def forward(self, x: Tensor, keep: Tensor | float = 1.0) -> Tensor:
        """Return the logits of x = [c, u], with the share `keep` of m(c) + u."""
        c, u = x[0].tensor_split([self.k], 1)
        return (self.prior(c) + self.residual_weight * keep * (self.mean_residual(c) + u))[None]

    def terms(self, x: Tensor) -> Tensor:
        """Return each concept's step from log p(y) to log p(y | c), as (rows, k, classes).

        A step depends on the variables that came before, so it is the mean of two opposite orders.
        """
        prior = self.prior
        c = x[:, : self.k]

        def steps(evidence: Tensor) -> Tensor:
            evidence_so_far = torch.cat([torch.zeros_like(evidence[:1]), evidence]).cumsum(0)
            return prior.class_scores(evidence_so_far).log_softmax(2).diff(dim=0)

        evidence = prior.evidence(c)
        by_variable = (steps(evidence) + steps(evidence.flip(0)).flip(0)) / 2
        variables = prior.places // prior.states.shape[1]  # each concept's
        in_a_category = prior.states[variables, 1] < self.k
        shares = c.where(in_a_category, 1)  # a category's states share its step
        return by_variable[variables].transpose(0, 1) * shares[..., None]


@dataclass(kw_only=True)
class ChainCode(Code):
    class_logits: Tensor  # log p(y | x), up to a constant


class ChainCBM(ConceptModel):
    head: ChainHead
    has_own_what_if = True

    def label_logits(self, belief: Tensor, r: Tensor) -> Tensor:
        """Return log p(y | the belief and r), up to a constant."""
        prior = self.head.prior
        return prior.class_scores(prior.evidence(belief).sum(0)) + r

    def conditioned(self, belief: Tensor, r: Tensor) -> tuple[Tensor, Tensor]:
        """Return the `label_logits`, and p(c_i = 1 | the belief and r), from one pass."""
        prior = self.head.prior
        evidence = prior.evidence(belief)
        with torch.no_grad():
            concepts = prior.marginals(belief, evidence, r.softmax(1))
        return prior.class_scores(evidence.sum(0)) + r, concepts

    def encode(self, x: Tensor) -> Code:
        code = super().encode(x)
        class_logits, concepts = self.conditioned(belief_after(code), residual_of(code))
        code.logits = concepts.logit(TINY)  # given all the evidence, and not each one's own alone
        return ChainCode(**vars(code), class_logits=class_logits)

    def decode(
        self, code: Code, concepts: Tensor | None = None, mask: Tensor | None = None
    ) -> Tensor:
        # A residual that is switched off still takes part in training, to help read the concepts.
        if not self.head.residual_weight and not self.training:
            return super().decode(code, concepts, mask)
        if concepts is None:
            return cast(ChainCode, code).class_logits
        return self.label_logits(belief_after(code, concepts, mask), residual_of(code))

    def head_input(
        self, code: Code, concepts: Tensor | None = None, mask: Tensor | None = None
    ) -> Tensor:
        """Return [c, u]: the concepts' probabilities, and the residual that gives the logits."""
        class_logits, c = self.conditioned(belief_after(code, concepts, mask), residual_of(code))
        unexplained = class_logits - self.head.prior(c)
        u = unexplained - unexplained.mean(1, keepdim=True) - self.head.mean_residual(c)
        return torch.cat([c, self.head.residual_weight * u], 1)[None]

    def concepts_after(self, code: Code, interventions: Tensor) -> Tensor:
        return self.conditioned(belief_after(code, interventions), residual_of(code))[1]

    def what_if(self, code: Code, known: Tensor, changes: Tensor, keep: float) -> Tensor:
        c, u = self.head_input(code, known)[0].tensor_split([self.head.k], 1)
        changed = c.where(changes.isnan() | (changes == known), changes)
        return self.head(torch.cat([changed, u], 1)[None], kept_share(c, changed, keep))[0]

    def without_residual(self) -> Self:
        """Return a copy that predicts from its concepts alone."""
        alone = copy.deepcopy(self)
        alone.spec = replace(self.spec, settings=self.spec.settings.changed(use_residual=False))
        alone.head.residual_weight = 0.0
        return alone


# Training


def fit_prior(model: ChainCBM, rows: TrainingRows) -> None:
    """Fit p(c, y), and set the concepts' biases to their base rates, so that a starts near 0."""
    model.head.prior.fit(rows.c, rows.y)
    model.get_parameter("bottleneck.project.bias").copy_(model.head.prior.base.logit())


def concepts_given_label(model: ChainCBM, code: ChainCode, batch: Batch) -> Tensor:
    """Return -log p(c | y, x) of the concepts that are not blank. With L_y it is -log p(c, y | x).

    log p(c | y, x) is the log belief in c, plus what knowing c adds to the logit of y.
    """
    _, c, y = batch
    prior = model.head.prior
    belief = belief_after(code)
    log_belief = prior.by_state(c).nan_to_num() * prior.by_state(belief).clamp(min=TINY).log()
    knowing_c = model.label_logits(belief.where(c.isnan(), c), residual_of(code))
    gain = (knowing_c - code.class_logits).gather(1, y[:, None])
    return -log_belief.sum() / len(y) - gain.mean()


def fit_centres(model: ChainCBM, rows: TrainingRows) -> None:
    """Fit m(c), by a ridge regression of the residual on the true concepts."""
    head = model.head
    gram = torch.zeros(len(head.centres), len(head.centres), dtype=torch.float64)
    moments = torch.zeros(head.centres.shape, dtype=torch.float64)
    for features, truth in zip(rows.features().split(CHUNK), rows.c.split(CHUNK), strict=True):
        code = model.bottleneck(features, features, False)
        c, u = model.head_input(code, truth)[0].tensor_split([head.k], 1)
        regressors = head.regressors(c).cpu().double()
        gram += regressors.T @ regressors
        moments += regressors.T @ u.cpu().double()
    head.centres.copy_(torch.linalg.solve(gram + torch.eye(len(gram)), moments))


STAGES = (
    fit_prior,
    Stage(learns=("encoder", "bottleneck"), concept_loss=False, loss=concepts_given_label),
    fit_centres,
)

RECIPES["chain-cbm"] = Recipe(
    "ChainCBM",
    ChainBottleneck,
    STAGES,
    head=ChainHead,
    model=ChainCBM,
    options=OPTIONS,
    colour="#AA0044",
    marker="*",
    has_own_concept_loss=True,
)
