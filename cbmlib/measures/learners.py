"""The small models that the nested estimator fits, and the folds that they are fitted on."""

from collections.abc import Callable, Sequence
from copy import copy
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import scipy  # its parts are slow to import, and load when they are first used
import torch
from torch import Tensor
from torch.nn import functional

from cbmlib.errors import CbmlibError

# Folds: which rows a model is fitted on, and which it is scored on.

FOLDS = 5
DONORS = 8
MIN_ROWS = 50
MIN_GROUPS = 10
Scorer = Callable[[Tensor], Tensor]  # row numbers to class scores (rows, classes)


class Scores(NamedTuple):
    """Class scores (rows, classes) from models that did not see each row, and that did."""

    unseen: Tensor
    seen: Tensor

    @property
    def midway(self) -> Tensor:
        return (self.unseen + self.seen) / 2


def require_rows_for_classes(labels: np.ndarray) -> None:
    classes = len(set(labels))
    if len(labels) < 3 * classes:
        raise CbmlibError(
            f"{len(labels)} rows are too few for {classes} classes. Give 3 or more rows a class, "
            "and check that the labels are classes and not measurements."
        )


class Folds:
    """`labels` count from 0. Rows that share a value in `groups` share a fold."""

    def __init__(self, labels: np.ndarray, groups: np.ndarray | None, seed: int) -> None:
        self.y, self.classes, self.seed = torch.tensor(labels), int(labels.max()) + 1, seed
        self.groups = groups
        units = np.arange(len(labels)) if groups is None else groups
        _, first, self.units = np.unique(units, return_index=True, return_inverse=True)
        if len(labels) < MIN_ROWS:
            raise CbmlibError(f"{len(labels)} rows are too few to audit. Give {MIN_ROWS} or more.")
        if len(first) < MIN_GROUPS:
            raise CbmlibError(
                f"{len(first)} groups are too few to audit. Give {MIN_GROUPS} or more, or none."
            )
        # Dealt in turn, class by class, so that each fold has its share of every class.
        order = np.lexsort((np.random.default_rng(seed).random(len(first)), labels[first]))
        turn, fold = torch.tensor(order.argsort()[self.units]), torch.arange(FOLDS)[:, None]
        self.train = turn % FOLDS != fold  # (folds, rows)
        self.stop = self.train & (turn % (FOLDS + 1) == fold + 1)  # tells a network when to stop
        self.test = [(~rows).nonzero()[:, 0] for rows in self.train]

    def shuffled(self, one_a_unit: bool) -> np.ndarray:
        """The rows in a random order, or just one of each unit, so that they are independent."""
        rows = np.random.default_rng(self.seed).permutation(len(self.y))
        if one_a_unit:
            rows = rows[np.sort(np.unique(self.units[rows], return_index=True)[1])]
        return rows

    def gather(self, parts: Sequence[Tensor]) -> Tensor:
        """One tensor per fold's test rows, back in the order of the rows."""
        return torch.cat(list(parts))[torch.cat(self.test).argsort()]

    def scores(self, scorers: Sequence[Scorer]) -> Scores:
        """From one model per fold. A row is in the training rows of the next fold's model."""
        unseen, seen = (
            [scorers[(fold + shift) % FOLDS](rows) for fold, rows in enumerate(self.test)]
            for shift in (0, 1)
        )
        return Scores(self.gather(unseen), self.gather(seen))

    def donors(self, fold: int, patterns: Tensor) -> Tensor:
        """(DONORS, test rows): training rows with each row's pattern, or any if none has it."""
        pool, wanted = self.train[fold].nonzero()[:, 0], patterns[self.test[fold]]
        present, order = patterns[pool].sort(stable=True)
        start, end = (torch.searchsorted(present, wanted, right=right) for right in (False, True))
        start, count = start.where(end > start, 0), (end - start).where(end > start, len(pool))
        generator = torch.Generator().manual_seed(self.seed + fold)
        draws = torch.randint(2**31, (DONORS, len(wanted)), generator=generator)
        return pool[order[start + draws % count]]

    def losses(self, logits: Tensor) -> np.ndarray:
        return functional.cross_entropy(logits, self.y, reduction="none").double().numpy()

    def margin(self, values: np.ndarray) -> float:
        """Half the width of the 95% t interval of a mean over rows, with groups as the units.

        Three nats in all are added, for losses too rare to have shown (the rule of three).
        """
        totals = np.bincount(self.units, values - values.mean())
        error = totals.std(ddof=1) * len(totals) ** 0.5 / len(values)
        return float(scipy.stats.t.ppf(0.975, len(totals) - 1) * error + 3 / len(values))


# Columns, in a form that small models can learn from. Nothing here sees a label.

MAX_AXES = 512
ROWS_PER_AXIS = 4
ALL_AXES = 1024  # up to so many are all kept, given two rows for each: a leak may lie in the last
HEAVY_KURTOSIS = 10
ROUNDING = 1e-6  # what is smaller than this share of a column is float32's noise


def basis_of(columns: np.ndarray) -> Tensor:
    """An orthonormal basis of the columns and a constant."""
    design = torch.tensor(np.column_stack([np.ones(len(columns)), columns]))
    squares, axes = torch.linalg.eigh(design.T @ design)
    kept = squares > 1e-11 * squares[-1]
    return design @ (axes[:, kept] / squares[kept].sqrt())


def principal_axes(columns: np.ndarray, basis: Tensor | None = None) -> Tensor:
    """What `basis` leaves unexplained, standardised, along its principal axes: largest first."""
    basis = basis_of(columns[:, :0]) if basis is None else basis  # the constant alone
    if not columns.size:
        return basis[:, :0]
    x, varies = residuals(columns, basis)
    x, most = x[:, varies], most_axes(int(varies.sum()), basis)
    if x.shape[1] > 2 * MAX_AXES:
        from sklearn.utils.extmath import randomized_svd  # slow to import

        x = x @ torch.tensor(randomized_svd(x.numpy(), most, n_iter=2, random_state=0)[2].T.copy())
    variances, axes = torch.linalg.eigh(x.T @ x / len(x))
    return x @ axes[:, variances > (10 * ROUNDING) ** 2].flip(1)[:, :most]


def most_axes(columns: int, basis: Tensor) -> int:
    free = len(basis) - basis.shape[1]
    if columns <= min(ALL_AXES, free // 2):
        return columns
    return max(1, min(MAX_AXES, free // ROWS_PER_AXIS))


def residuals(columns: np.ndarray, basis: Tensor) -> tuple[Tensor, Tensor]:
    """What `basis` leaves of each column, standardised, and whether that is anything."""
    columns = _unsquashed(columns)
    x, varies = _standardised_residuals(columns, basis)
    # A few huge values would hide the rest. Ranks keep all that a column says, and have no tails.
    if (heavy := varies & (x.square().square().mean(0) > HEAVY_KURTOSIS)).any():
        ranks = scipy.stats.rankdata(columns[:, heavy.numpy()], axis=0) / (len(columns) + 1)
        scores = _standardised_residuals(scipy.stats.norm.ppf(ranks), basis)[0]
        x[:, heavy] = scores.where(scores.square().square().mean(0) < HEAVY_KURTOSIS, x[:, heavy])
    return x, varies


def network_inputs(axes: Tensor) -> Tensor:
    """Scaled as a whole and not axis by axis, which would raise the noise to the signal."""
    return (axes / axes.square().mean().sqrt()).float()


def _standardised_residuals(columns: np.ndarray, basis: Tensor) -> tuple[Tensor, Tensor]:
    """They, and which of them are more than rounding error."""
    x = torch.tensor(columns)
    rounding = torch.where((x.float() == x).all(0), ROUNDING, ROUNDING**2)
    x /= x.abs().amax(0).clamp(min=1e-300)  # so that no square overflows
    size, own = x.square().mean(0).sqrt(), x.std(0)
    x -= x.mean(0)
    x -= basis @ (basis.T @ x)
    spread = x.square().mean(0).sqrt()
    return x / spread, (spread > rounding * size) & (spread > ROUNDING * own)


def _unsquashed(columns: np.ndarray) -> np.ndarray:
    """Saturated probabilities as logits, where 0.001 and 0.002 are as far apart as they matter."""
    columns = np.array(columns, dtype=float)
    edge = np.minimum(columns, 1 - columns)
    saturated = (edge >= 0).all(0) & (((edge > 0) & (edge < 0.1)).mean(0) > 0.25)
    p = columns[:, saturated]
    p = p.clip(p.min(0, where=p > 0, initial=1), p.max(0, where=p < 1, initial=0))
    columns[:, saturated] = np.log(p / (1 - p))
    return columns


# Discriminants, which model the columns given the class. They need the fewest rows a class.

EM_STEPS = 25
NEAR = 30.0  # nats; a Gaussian's certainty beyond this comes from its thin tails


def naive_bayes(x: Tensor, y: Tensor, classes: int, train: Tensor, strength: float) -> Scorer:
    """For 0/1 columns. A class's rates are drawn to the overall ones, as by `strength` rows."""
    on = torch.zeros(classes, x.shape[1]).index_add_(0, y[train], x[train])
    sizes = y[train].bincount(minlength=classes)[:, None]
    rates = (on + strength * (on.sum(0) + 1) / (sizes.sum() + 2)) / (sizes + strength)
    weight, bias = rates.logit(1e-6).T, (1 - rates).clamp(min=1e-6).log().sum(1)
    return lambda rows: _relative(x[rows] @ weight + bias)


class Gaussians:
    """x is a linear function of `basis`, plus the class's centre, plus noise of one covariance."""

    def __init__(self, x: Tensor, basis: Tensor, y: Tensor, classes: int, train: Tensor) -> None:
        self.y, self.classes, self.train = y[train], classes, train
        one_hot = functional.one_hot(self.y, classes).double()
        # Frisch-Waugh: the centres are the regression of x on the class, both less the basis.
        solve = torch.linalg.pinv(basis[train].T @ basis[train], rtol=1e-8, hermitian=True)
        to_class, to_x = (solve @ (basis[train].T @ target) for target in (one_hot, x[train]))
        surprise, x = one_hot - basis[train] @ to_class, x - basis @ to_x
        sizes, contrasts = torch.linalg.eigh(surprise.T @ surprise)
        contrasts = (contrasts / sizes.sqrt())[:, sizes > 1e-6]
        effects = contrasts.T @ (surprise.T @ x[train])  # with no leak, independent draws of x

        # Less the axes, so that the whitened effects of pure noise have the variance 1.
        freedom = max(1, len(self.y) - basis.shape[1] - len(effects) - x.shape[1])
        total = x[train].T @ x[train]
        within = (total - effects.T @ effects + 1e-4 * total.diag().diag()) / freedom
        variances, axes = torch.linalg.eigh(within)
        variances = variances.clamp(min=1e-14)
        self.unwhiten = (axes * variances.sqrt()).T.float()
        whiten = axes * variances.rsqrt()
        centres = contrasts @ _denoised(effects @ whiten)
        self.x, self.centres = (x @ whiten + basis @ (to_class @ centres)).float(), centres.float()

    def one_cluster(self) -> Scorer:
        """Linear discriminant analysis."""
        x, centres = self.x, self.centres
        return lambda rows: _relative(x[rows] @ centres.T - centres.square().sum(1) / 2)

    def two_clusters(self) -> Scorer:
        """Each class is two equal clusters, an arm's length either side of its centre."""
        x, centres = self.x, self.centres
        offsets = x[self.train] - centres[self.y]
        sizes = self.y.bincount(minlength=self.classes)[:, None]

        def class_means(side: Tensor, columns: Tensor) -> Tensor:
            sums = columns.new_zeros(self.classes, columns.shape[1])
            return sums.index_add_(0, self.y, side[:, None] * columns) / (sizes + 1)

        plain = offsets @ self.unwhiten  # whitening would flatten the split that is sought
        side = plain[:, 0]
        for _ in range(EM_STEPS // 2):  # the power method: each class's principal axis
            side = (plain * functional.normalize(class_means(side, plain))[self.y]).sum(1)
        side, total = side.sign(), offsets.T @ offsets / len(offsets)
        for _ in range(EM_STEPS):
            arms = class_means(side, offsets)
            within = total - arms.T @ (arms * sizes) / len(offsets) + 1e-3 * torch.eye(len(total))
            side = (offsets * torch.linalg.solve(within, arms.T).T[self.y]).sum(1).tanh()
        to_centre, to_arm = (torch.linalg.solve(within, part.T) for part in (centres, arms))
        bias = ((centres * to_centre.T).sum(1) + (arms * to_arm.T).sum(1)) / 2

        def score(rows: Tensor) -> Tensor:
            along = x[rows] @ to_arm - (centres * to_arm.T).sum(1)
            return _relative(x[rows] @ to_centre + along.logaddexp(-along) - bias)

        return score


def _denoised(effects: Tensor) -> Tensor:
    """The expected signal in a matrix of signal plus unit noise.

    Singular values that stand out are shrunk as by Gavish and Donoho (2017), and the rest by
    James and Stein's common factor.
    """
    if not effects.numel():
        return effects
    left, values, right = torch.linalg.svd(effects, full_matrices=False)
    (p, q), squares, large = effects.shape, values.square(), 0
    for _ in range(len(values)):
        bulk = max(1.02, float(squares[large:].sum()) / ((p - large) * (q - large)))
        found = int((squares[:-1] > 1.1 * bulk * (p**0.5 + q**0.5) ** 2).sum())
        if found <= large:
            break
        large = found
    kept = torch.full_like(values, 1 - 1 / bulk)
    kept[:large] = ((squares[:large] - p - q).square() - 4 * p * q).sqrt() / squares[:large]
    return (left * (kept * values)) @ right


def _relative(scores: Tensor) -> Tensor:
    return (scores - scores.amax(1, keepdim=True)).clamp(min=-NEAR)


# Networks, trained side by side in one matrix product a layer.

BATCH = 256
CHECK_EVERY = 20  # steps
PATIENCE = 8  # checks without progress
MAX_CHECKS = 75
STOP_ROWS = 1024


class Networks:
    """`members` perceptrons with the given layer widths. Their output starts at 0."""

    def __init__(self, members: int, widths: Sequence[int], seed: int) -> None:
        self.generator = torch.Generator().manual_seed(seed)
        self.parameters: list[Tensor] = []  # each layer's weight, then its bias
        for before, after in pairwise(widths):
            weight = torch.randn(members, before, after, generator=self.generator)
            self.parameters += [weight / max(before, 1) ** 0.5, torch.zeros(members, 1, after)]
        self.parameters[-2].zero_()

    def __call__(self, x: Tensor, members: int | slice = slice(None)) -> Tensor:
        """(members, rows, inputs) to (members, rows, outputs); or one member's rows."""
        layers = zip(self.parameters[::2], self.parameters[1::2], strict=True)
        for layer, (weight, bias) in enumerate(layers):
            x = (functional.relu(x) if layer else x) @ weight[members] + bias[members]
        return x

    @torch.enable_grad()
    def fit(
        self, loss: Callable[["Networks", Tensor], Tensor], train: Tensor, stop: Tensor
    ) -> None:
        """Each member learns on its `train` rows, and keeps its best state on its `stop` rows.

        Both are masks (members, rows). `loss` takes row numbers (members, batch) to each member's
        mean loss. What is judged and kept is a running mean of the weights.
        """
        learner, mean = copy(self), copy(self)
        learner.parameters = [tensor.clone().requires_grad_() for tensor in self.parameters]
        mean.parameters = [tensor.clone() for tensor in self.parameters]
        optimiser = torch.optim.AdamW(learner.parameters, 0.01, weight_decay=0.1, fused=True)
        judged = self._draw(stop, min(STOP_ROWS, int(stop.sum(1).max())))
        batch = min(BATCH, int(train.sum(1).max()) // 4 + 1)
        lowest, waited = loss(mean, judged), 0
        for _ in range(MAX_CHECKS):
            for rows in self._draw(train, CHECK_EVERY * batch).chunk(CHECK_EVERY, 1):
                optimiser.zero_grad()
                loss(learner, rows).sum().backward()
                optimiser.step()
                for average, tensor in zip(mean.parameters, learner.parameters, strict=True):
                    average.lerp_(tensor.detach(), 0.05)
            losses = loss(mean, judged)
            for kept, average in zip(self.parameters, mean.parameters, strict=True):
                kept[losses < lowest] = average[losses < lowest]
            progress = (lowest - losses).clamp(min=0).nan_to_num().mean()
            waited, lowest = 0 if progress > 3e-4 else waited + 1, lowest.fmin(losses)
            if waited == PATIENCE:
                break

    def _draw(self, masks: Tensor, count: int) -> Tensor:
        """`count` of each mask's rows in a random order, repeated if it has fewer."""
        drawn = []
        for mask in masks:
            rows = mask.nonzero()[:, 0]
            order = torch.randperm(len(rows), generator=self.generator)
            drawn.append(rows[order[torch.arange(count) % len(rows)]])
        return torch.stack(drawn)


def boosters(x: Tensor, offset: Tensor, folds: Folds) -> tuple[Networks, Tensor]:
    """A classifier for each fold that adds to the logits `offset`, and what it adds unseen."""
    networks = Networks(FOLDS, (x.shape[1], 64, 64, offset.shape[1]), folds.seed)

    def loss(networks: Networks, rows: Tensor) -> Tensor:
        logits = (offset[rows] + networks(x[rows])).flatten(0, 1)
        losses = functional.cross_entropy(logits, folds.y[rows].flatten(), reduction="none")
        return losses.view_as(rows).mean(1)

    networks.fit(loss, folds.train & ~folds.stop, folds.stop)
    return networks, folds.gather([networks(x[rows], fold) for fold, rows in enumerate(folds.test)])


# Blends: several models' class scores, added with the weights that predict best.

LOWEST_WEIGHT = 1e-3  # above 0, so that an estimate with no leak is noise and never a clipped 0
HIGHEST_WEIGHT = 4.0


def best_weights(
    offset: Tensor, scores: Sequence[Tensor], y: Tensor, start: np.ndarray | None = None
) -> np.ndarray:
    """The weights that minimise the log loss of `offset` plus the weighted `scores`."""
    table = torch.stack(list(scores)).flatten(1)

    def objective(weights: np.ndarray) -> tuple[float, np.ndarray]:
        log_p = (offset + (torch.tensor(weights).float() @ table).view_as(offset)).log_softmax(1)
        loss = functional.nll_loss(log_p, y, reduction="none").double().mean()
        errors = log_p.exp_()
        errors[torch.arange(len(y)), y] -= 1
        return loss.item(), (table @ errors.flatten()).double().numpy() / len(y)

    start = np.full(len(table), 1 / len(table)) if start is None else start
    bounds = [(LOWEST_WEIGHT, HIGHEST_WEIGHT)] * len(table)
    options = {"maxfun": 30, "ftol": 1e-7, "gtol": 1e-6}
    return scipy.optimize.minimize(objective, start, jac=True, bounds=bounds, options=options).x


def blended(offset: Tensor, scores: Sequence[Tensor], weights: np.ndarray) -> Tensor:
    """Log probabilities."""
    terms = (float(weight) * score for weight, score in zip(weights, scores, strict=True))
    return sum(terms, offset).log_softmax(1)


def improved(log_p: Scores, change: Tensor, y: Tensor) -> Scores:
    """`log_p` plus as much of `change` as helps on unseen rows."""
    weights = best_weights(log_p.unseen, [change], y)
    return Scores(*(blended(own, [change], weights) for own in log_p))
