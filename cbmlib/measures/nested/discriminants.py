"""Classifiers that model the columns given the class. They need the fewest rows a class."""

import torch
from torch import Tensor
from torch.nn import functional

from cbmlib.measures.nested.folds import Scorer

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
