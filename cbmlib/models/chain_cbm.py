"""ChainCBM, this project's own model: patterns of concepts, a plain rule, and a residual.

    q(c, y | x)  ∝  q(c, y) exp(a(x)·c)
    logits       =  t log q(y | x) + W belief(x) + b + r(x)

q(c, y) is a mixture of the concepts' patterns, and W and b are a linear rule. They and t are fitted
on true concepts alone, and frozen. The input adds evidence: a for the concepts, which gives each a
belief, and r for the label. An intervention replaces a belief, which conditions q and so updates
the other concepts too. A what-if replaces the concept, and keeps a share of the centred residual.
"""

import copy
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, Self, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from cbmlib.models.anchor import kept_share
from cbmlib.models.base import Batch, Bottleneck, Code, ConceptModel, Spec
from cbmlib.models.recipes import RECIPES, Recipe, Stage, TrainingRows
from cbmlib.models.settings import Option, count, flag, share

EM_STEPS = 30
PRIOR_ROWS = 20_000  # at most
CHUNK = 256  # rows at once, which bounds the memory of a fit
MANY_CLASSES = 384  # above this, EM takes the labels as a sparse matrix, for speed
BLOCK = 128  # variables at once, since one huge tensor takes twice the time of its parts
BROAD_SHARE = 0.001  # the share of q(c, y) that is naive Bayes, for patterns that training lacks
BROAD_DOUBT = 64  # the distinct patterns that a class needs before its naive Bayes is half trusted
SHARP_DOUBT = 0.02  # likewise, the rows that any other pattern needs
SMOOTHING = 0.01  # draws every pattern to the base rates, so that nothing is ever ruled out
BLURS = (0.4, 0.3, 0.2, 0.1, 0.05, 0.0)  # how much further they may be drawn, after EM
BLUR_COST = 0.05  # the most that this may lose of what the concepts say of the label, in nats
BLUR_COST_SHARE = 0.025  # likewise, as a share
FOLDS = 3
RULE_PENALTY = 0.05  # on the weights' squares, beside the loss summed over the rows
LEAST_LOSS = 0.02  # a row with less is sure enough, so no concept weighs more than the label needs
WORTH_OVERRULING = 0.02  # the gain in a concept's accuracy for which q may overrule its belief
TINY = 1e-6  # a probability that is still within float32's reach
LARGEST_GAP = 40.0  # likewise, between two log probabilities
OPTIONS = {
    "patterns": Option(128, count),  # or as many as there are classes
    "expert_error": Option(0.0, share),  # the chance that an intervention is wrong
    "use_residual": Option(True, flag),
}

# The prior: all that is learned from true concepts alone


class Prior(nn.Module):
    """A mixture of patterns z, within each of which the variables v are independent, and a rule.

        q(c, y) = sum_z p(z, y) prod_v p(c_v | z)
        p(y | c) ∝ q(y | c)^t exp(W c + b)

    A variable is a category, or a concept that is in none. Any number of them sum out exactly.
    A `belief` (rows, k) is each concept's probability by its own evidence alone: 0 or 1 if the
    concept is known, and its base rate if nothing is.
    """

    base: Tensor  # p(c_i = 1): (k,)
    # The patterns are a broad one for each class, and then the sharp ones.
    rates: Tensor  # p(c_i = 1 | z): (patterns, k)
    shares: Tensor  # p(z, y): (patterns, classes)
    states: Tensor  # (variables, most states), from `state_columns`
    is_plain: Tensor  # (k,): whether the input shows a concept well enough by itself
    pattern_weight: Tensor  # t
    rule_weights: Tensor  # W: (variables, most states, classes)
    rule_bias: Tensor  # b: (classes,)

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        patterns = spec.classes + max(spec.classes, spec.settings.patterns)
        self.register_buffer("states", state_columns(spec))
        self.register_buffer("base", torch.full([spec.concepts], 0.5))
        self.register_buffer("rates", torch.full([patterns, spec.concepts], 0.5))
        self.register_buffer("shares", torch.ones(patterns, spec.classes))
        self.register_buffer("is_plain", torch.zeros(spec.concepts, dtype=torch.bool))
        self.register_buffer("pattern_weight", torch.ones(()))
        self.register_buffer("rule_weights", torch.zeros(*self.states.shape, spec.classes))
        self.register_buffer("rule_bias", torch.zeros(spec.classes))

    def _load_from_state_dict(self, tensors: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        """Load the tensors. Those that format 4 lacks keep their first values, which do nothing."""
        for name in ("is_plain", "pattern_weight", "rule_weights", "rule_bias"):
            tensors.setdefault(prefix + name, self.get_buffer(name))
        super()._load_from_state_dict(tensors, prefix, *rest)

    @property
    def places(self) -> Tensor:
        """Each concept's place (k,) in the flattened `states`."""
        return self.states.flatten().argsort()[: len(self.base)]

    @property
    def variables(self) -> Tensor:
        """Each concept's variable (k,)."""
        return self.places // self.states.shape[1]

    def by_state(self, c: Tensor) -> Tensor:
        """Arrange the concepts' probabilities (rows, k) as (variables, rows, states)."""
        columns = torch.cat([c, 1 - c, torch.zeros_like(c[:, :1])], 1)
        return columns[:, self.states].transpose(0, 1)

    def ratios(self) -> Tensor:
        """Return p(c_v | z) / p(c_v), as (variables, patterns, states)."""
        return self.by_state(self.rates) / self.by_state(self.base[None]).clamp(min=TINY)

    def evidence(self, belief: Tensor) -> Iterator[Tensor]:
        """Yield e_vz = log sum_{c_v} belief(c_v) p(c_v | z) / p(c_v): (variables, rows, patterns).

        It is what each variable says for each pattern, for a `BLOCK` of variables at a time.
        """
        blocks = zip(self.by_state(belief).split(BLOCK), self.ratios().split(BLOCK), strict=True)
        for beliefs, ratios in blocks:
            yield (beliefs @ ratios.mT + TINY**2).log()

    def total_evidence(self, belief: Tensor) -> Tensor:
        """Return e_z (rows, patterns), the sum of all variables' `evidence`."""
        return torch.stack([block.sum(0) for block in self.evidence(belief)]).sum(0)

    def votes(self, belief: Tensor) -> Tensor:
        """Return each variable's part of W c (variables, rows, classes), from its base rate."""
        return (self.by_state(belief) - self.by_state(self.base[None])) @ self.rule_weights

    def pattern_scores(self, total_evidence: Tensor) -> Tensor:
        """Return log sum_z p(z, y) exp(e_z) (..., classes), where e_z (..., patterns) sums e_vz."""
        largest = total_evidence.amax(-1, keepdim=True).detach()
        likelihoods = (total_evidence - largest).clamp(min=-LARGEST_GAP).exp()
        return (likelihoods @ self.shares).log() + largest

    def log_chances(self, total_evidence: Tensor, total_votes: Tensor) -> Tensor:
        """Return log p(y | c) (..., classes), from the sums of `evidence` and of `votes`."""
        by_patterns = self.pattern_weight * self.pattern_scores(total_evidence)
        return (by_patterns + total_votes + self.rule_bias).log_softmax(-1)

    def forward(self, belief: Tensor) -> Tensor:
        """Return log p(y | c), as (rows, classes)."""
        return self.log_chances(self.total_evidence(belief), self.votes(belief).sum(0))

    def posterior(self, total_evidence: Tensor, label_evidence: Tensor) -> Tensor:
        """Return p(z | all evidence) (rows, patterns), with a factor (rows, classes) for each y."""
        logits = total_evidence + (label_evidence @ self.shares.T).log()
        return (logits - logits.amax(1, keepdim=True)).clamp(min=-LARGEST_GAP).softmax(1)

    def marginals(self, belief: Tensor, heard: Tensor, label_evidence: Tensor) -> Tensor:
        """Return each concept's probability (rows, k): its belief, times what the others say.

        The others speak with the beliefs `heard`, which may be fewer than there are.
        """
        posterior = self.posterior(self.total_evidence(heard), label_evidence)
        blocks = zip(self.evidence(heard), self.ratios().split(BLOCK), strict=True)
        # Each variable's own evidence is taken out of the posterior again.
        support = [(posterior * (-evidence).exp()) @ ratios for evidence, ratios in blocks]
        weights = self.by_state(belief) * torch.cat(support)
        chances = weights / weights.sum(2, keepdim=True).clamp(min=TINY**2)
        return chances.transpose(0, 1).flatten(1)[:, self.places]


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
        return self.prior(self.prior.base[None])[0]

    def regressors(self, c: Tensor) -> Tensor:
        """Return what m is linear in: the patterns' probabilities, and the concepts."""
        any_label = torch.ones_like(self.centres[:1])
        return torch.cat([self.prior.posterior(self.prior.total_evidence(c), any_label), c], 1)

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

        def steps(*parts: Tensor) -> Tensor:
            sums_so_far = [torch.cat([torch.zeros_like(p[:1]), p]).cumsum(0) for p in parts]
            return prior.log_chances(*sums_so_far).diff(dim=0)

        evidence = torch.cat([*prior.evidence(c)])
        votes = prior.votes(c)
        by_variable = (steps(evidence, votes) + steps(evidence.flip(0), votes.flip(0)).flip(0)) / 2
        in_a_category = prior.states[prior.variables, 1] < self.k
        shares = c.where(in_a_category, 1)  # a category's states share its step
        return by_variable[prior.variables].transpose(0, 1) * shares[..., None]


class ChainCBM(ConceptModel):
    head: ChainHead

    def encode(self, x: Tensor) -> Code:
        code = super().encode(x)
        if not self.training:  # no loss reads these
            code.logits = self.updated(code, belief_after(code)).logit(TINY)
        return code

    def decode(
        self, code: Code, concepts: Tensor | None = None, mask: Tensor | None = None
    ) -> Tensor:
        # A residual that is switched off still takes part in training, to help read the concepts.
        if not self.head.residual_weight and not self.training:
            return super().decode(code, concepts, mask)
        return self.head.prior(belief_after(code, concepts, mask)) + residual_of(code)

    def as_sums(self, code: Code) -> tuple[Callable, Callable] | None:
        """Return `decode` as the two functions of `interventions.sums.Sums`, for quick curves."""
        prior = self.head.prior

        def terms(concepts: Tensor) -> Tensor:
            belief = belief_after(code, concepts)
            evidence = torch.cat([*prior.evidence(belief)])
            by_variable = torch.cat([evidence, prior.votes(belief)], 2)
            by_concept = belief.new_zeros(*belief.shape, by_variable.shape[2])
            return by_concept.index_copy_(1, prior.states[:, 0], by_variable.transpose(0, 1))

        def logits(totals: Tensor) -> Tensor:
            evidence, votes = totals.tensor_split([len(prior.rates)], 2)
            return prior.log_chances(evidence, votes) + residual_of(code)[:, None]

        return (terms, logits) if self.head.residual_weight else None

    def head_input(
        self, code: Code, concepts: Tensor | None = None, mask: Tensor | None = None
    ) -> Tensor:
        """Return [c, u]: the concepts' probabilities, and the residual that gives the logits."""
        prior = self.head.prior
        belief = belief_after(code, concepts, mask)
        c = self.updated(code, belief)
        unexplained = prior(belief) + residual_of(code) - prior(c)
        u = unexplained - unexplained.mean(1, keepdim=True) - self.head.mean_residual(c)
        return torch.cat([c, self.head.residual_weight * u], 1)[None]

    @torch.no_grad()
    def updated(self, code: Code, belief: Tensor) -> Tensor:
        """Return the concepts' probabilities (rows, k), from a `belief_after` interventions."""
        prior = self.head.prior
        label_evidence = residual_of(code).softmax(1)
        given_all = prior.marginals(belief, belief, label_evidence)
        # A plain concept hears only interventions, so the input can show a pattern that is new.
        interventions = belief.where(belief != belief_after(code), prior.base)
        given_those = prior.marginals(belief, interventions, torch.ones_like(label_evidence))
        return given_those.where(prior.is_plain, given_all)

    def concepts_after(self, code: Code, interventions: Tensor) -> Tensor:
        return self.updated(code, belief_after(code, interventions))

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
    """Fit the prior, and set the concepts' biases to their base rates, so that a starts near 0."""
    prior = model.head.prior
    prior.base[:] = (rows.c.nansum(0) + 0.5) / ((~rows.c.isnan()).sum(0) + 1)
    model.get_parameter("bottleneck.project.bias").copy_(prior.base.logit())
    sample = torch.randperm(len(rows.y))[:PRIOR_ROWS].to(rows.y.device)
    c = rows.c[sample]
    y = rows.y[sample]

    fit_patterns(prior, c, y)
    blur = affordable_blur(prior, c, y)
    prior.rates.lerp_(prior.base, blur)

    # Patterns learn their own rows by heart, so only other rows can say how far to trust them.
    held_out_chances = c.new_zeros(len(y), model.spec.classes)
    trial = copy.deepcopy(prior)
    for fold in range(FOLDS):
        is_held_out = torch.arange(len(y), device=y.device) % FOLDS == fold
        fit_patterns(trial, c[~is_held_out], y[~is_held_out])
        held_out_chances[is_held_out] = pattern_chances(trial, c[is_held_out], blur)
    fit_rule(prior, c, y, held_out_chances)


def fit_patterns(prior: Prior, c: Tensor, y: Tensor) -> None:
    """Fit q(c, y) by expectation maximisation (EM), from the commonest patterns."""
    classes = prior.shares.shape[1]
    labels = functional.one_hot(y, classes).to(c.dtype)
    filled = c.where(~c.isnan(), prior.base)
    distinct, row_pattern, counts = filled.unique(dim=0, return_inverse=True, return_counts=True)
    values = c.nan_to_num()
    is_known = (~c.isnan()).to(c.dtype)
    prior.rates[:] = prior.base
    prior.shares[:] = TINY**2

    def weighted_rates(weights: Tensor, doubt: float) -> Tensor:
        """Return the means under `weights` (rows, patterns), with `doubt` rows at base rates."""
        rates = (weights.T @ values + doubt * prior.base) / (weights.T @ is_known + doubt)
        return rates.lerp(prior.base, SMOOTHING)

    # The broad patterns stand for new ones, so each old one counts once, as in Kneser-Ney.
    counted_once = labels / counts[row_pattern, None]
    prior.rates[:classes] = weighted_rates(counted_once, BROAD_DOUBT)
    class_shares = counted_once.sum(0) / counted_once.sum()
    broad_shares = class_shares * torch.eye(*prior.shares.shape, device=c.device)

    # The sharp patterns start near the commonest rows. Ties are broken at random.
    by_count = (counts + torch.rand_like(distinct[:, 0])).argsort(descending=True)
    commonest = distinct[by_count[: len(prior.rates) - classes]]
    sharp = slice(classes, classes + len(commonest))
    prior.rates[sharp] = commonest.lerp(prior.base, 0.1)
    prior.shares[sharp] = 1

    states = flat_states(prior, c).nan_to_num()  # so a blank is summed out
    if classes > MANY_CLASSES and labels.is_cpu:
        labels = labels.to_sparse()
    for _ in range(EM_STEPS):
        posterior = prior.posterior(states @ log_rates(prior).T, labels)
        prior.rates[sharp] = weighted_rates(posterior[:, sharp], SHARP_DOUBT)
        shares = posterior.T @ labels / len(c)
        prior.shares[:] = shares.lerp(broad_shares, BROAD_SHARE) + TINY**2


def affordable_blur(prior: Prior, c: Tensor, y: Tensor) -> float:
    """Return the largest of `BLURS` under which the true concepts still tell the label.

    A blur is the chance that a variable ignores its pattern, and follows its base rate. It lets the
    other concepts outvote a wrong one, and costs little where there are enough of them to do so.
    """
    losses = {blur: functional.nll_loss(pattern_chances(prior, c, blur), y) for blur in (1, *BLURS)}
    information = losses[1] - losses[0]  # a blur of 1 leaves the concepts no say
    allowed_loss = losses[0] + (BLUR_COST_SHARE * information).clamp(0, BLUR_COST)
    return max(blur for blur in BLURS if losses[blur] <= allowed_loss)


def flat_states(prior: Prior, c: Tensor) -> Tensor:
    """Return the concepts (rows, k) with a column for each state of each variable."""
    return prior.by_state(c).transpose(0, 1).flatten(1)


def log_rates(prior: Prior, blur: float = 0.0) -> Tensor:
    """Return log p(c_v | z), with a row for each pattern and the columns of `flat_states`."""
    return (flat_states(prior, prior.rates.lerp(prior.base, blur)) + TINY**2).log()


def pattern_chances(prior: Prior, c: Tensor, blur: float) -> Tensor:
    """Return log q(y | c) (rows, classes) of true concepts, whose evidence is a product."""
    total_evidence = flat_states(prior, c).nan_to_num() @ log_rates(prior, blur).T
    return prior.pattern_scores(total_evidence).log_softmax(1)


@torch.enable_grad()
def fit_rule(prior: Prior, c: Tensor, y: Tensor, held_out_chances: Tensor) -> None:
    """Fit t, W and b, by a logistic regression of the label on log q(y | c) and the concepts."""
    centred = (flat_states(prior, c) - flat_states(prior, prior.base[None])).nan_to_num()
    prior.pattern_weight.fill_(0.5)  # to start between its bounds
    buffers = prior.pattern_weight, prior.rule_weights, prior.rule_bias
    t, weights, bias = (buffer.clone().requires_grad_() for buffer in buffers)
    optimiser = torch.optim.LBFGS([t, weights, bias], max_iter=100, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimiser.zero_grad()
        logits = t.clamp(0, 1) * held_out_chances + centred @ weights.flatten(0, 1) + bias
        misfit = functional.cross_entropy(logits, y, reduction="none").clamp(min=LEAST_LOSS).mean()
        size = (t - 1).square() + weights.square().sum() + bias.square().sum()
        total = misfit + RULE_PENALTY * size / len(y)
        total.backward()
        return total.detach()

    optimiser.step(loss)
    for buffer, fitted in zip(buffers, (t.clamp(0, 1), weights, bias), strict=True):
        buffer.copy_(fitted.detach())


def true_concepts_loss(model: ChainCBM, code: Code, batch: Batch) -> Tensor:
    """Return 2 lambda_c times the beliefs' own cross entropy, plus L_int.

    L_int is the label's loss with the true concepts set, which keeps r from overruling them. With
    L_y the label then counts twice, and so the concepts do too.
    """
    prior = model.head.prior
    log_belief = prior.by_state(belief_after(code)).clamp(min=TINY).log()
    own_loss = -(prior.by_state(batch.c).nan_to_num() * log_belief).sum(2).mean()
    intervened = prior(belief_after(code, batch.c)) + residual_of(code)
    label_loss = functional.cross_entropy(intervened, batch.y)
    return 2 * model.spec.settings.concept_weight * own_loss + label_loss


def in_chunks(model: ChainCBM, rows: TrainingRows) -> Iterator[tuple[Tensor, Tensor]]:
    """Return the features and the true concepts of a few rows at a time."""
    size = model.spec.batch_rows(CHUNK)
    return zip(rows.features().split(size), rows.c.split(size), strict=True)


def find_plain_concepts(model: ChainCBM, rows: TrainingRows) -> None:
    """Mark the concepts that are read about as well by their own belief as with all of q."""
    prior = model.head.prior
    gains = rows.c.new_zeros(len(prior.states))  # in the rows where each variable is read right
    for features, truth in in_chunks(model, rows):
        code = model.bottleneck(features, features, False)
        belief = belief_after(code)
        given_all = prior.marginals(belief, belief, residual_of(code).softmax(1))
        read = torch.stack([prior.by_state(c).argmax(2) for c in (belief, given_all)], 2)
        is_right = prior.by_state(truth).nan_to_num().gather(2, read)  # (variables, rows, 2)
        gains += is_right.sum(1).diff()[:, 0]
    prior.is_plain[:] = gains[prior.variables] < WORTH_OVERRULING * (~rows.c.isnan()).sum(0)


def fit_centres(model: ChainCBM, rows: TrainingRows) -> None:
    """Fit m(c), by a ridge regression of the residual on the true concepts."""
    head = model.head
    gram = torch.zeros(len(head.centres), len(head.centres), dtype=torch.float64)
    moments = torch.zeros(head.centres.shape, dtype=torch.float64)
    for features, truth in in_chunks(model, rows):
        code = model.bottleneck(features, features, False)
        c, u = model.head_input(code, truth)[0].tensor_split([head.k], 1)
        regressors = head.regressors(c).cpu().double()
        gram += regressors.T @ regressors
        moments += regressors.T @ u.cpu().double()
    head.centres.copy_(torch.linalg.solve(gram + torch.eye(len(gram)), moments))


STAGES = (
    fit_prior,
    Stage(learns=("encoder", "bottleneck"), concept_loss=False, loss=true_concepts_loss),
    find_plain_concepts,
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
    most_concepts_by_classes=500_000,
)
