"""Classifiers that model the columns given the class. Of all kinds, they need the fewest rows.

Each is fitted on the rows of the mask `train`, and scores a row by its log likelihood in each
class. The scores hold no prior, so they can be added to another model's logits.

`folds.y` holds each row's class. A `Scorer` is a fitted classifier: a function from row numbers to
scores (rows, classes). A `basis` (rows, terms) spans the columns that are already known, such as
the true concepts.
"""

import torch
from torch import Tensor
from torch.nn import functional

from cbmlib.measures.folds import Folds, Scorer

EM_STEPS = 25
MAX_GAP = 30.0  # nats; a Gaussian's certainty beyond this comes from its thin tails


def naive_bayes(x: Tensor, folds: Folds, train: Tensor, strength: float) -> Scorer:
    """Fit 0/1 columns. A class's rates are drawn to the overall ones, as by `strength` rows."""
    y = folds.y[train]
    ones = torch.zeros(folds.classes, x.shape[1]).index_add_(0, y, x[train])
    sizes = y.bincount(minlength=folds.classes)[:, None]
    rates = (ones + strength * (ones.sum(0) + 1) / (sizes.sum() + 2)) / (sizes + strength)
    weight = rates.logit(1e-6).T
    bias = (1 - rates).clamp(min=1e-6).log().sum(1)
    return lambda rows: _below_best(x[rows] @ weight + bias)


def inverse_gram(basis: Tensor, train: Tensor) -> Tensor:
    """Return the pseudo-inverse of B'B, where B is the `basis` in the rows of the mask `train`."""
    return torch.linalg.pinv(basis[train].T @ basis[train], rtol=1e-8, hermitian=True)


class Gaussians:
    """A fit of x as a linear function of `basis`, plus its class's centre, plus Gaussian noise.

    All classes share one covariance. The attributes `x` and `centres` are in whitened units, in
    which that covariance is the identity, and `x` has lost its linear function.

    `inverse` is the basis's `inverse_gram`, if that is at hand. It is slow with many terms.
    """

    def __init__(
        self, x: Tensor, basis: Tensor, folds: Folds, train: Tensor, inverse: Tensor | None = None
    ) -> None:
        self.y = folds.y[train]
        self.classes = folds.classes
        self.train = train

        # By Frisch and Waugh, the centres are the regression of x on the class, once both have
        # lost what the basis explains.
        one_hot = functional.one_hot(self.y, self.classes).double()
        if inverse is None:
            inverse = inverse_gram(basis, train)
        class_slopes = inverse @ (basis[train].T @ one_hot)
        x_slopes = inverse @ (basis[train].T @ x[train])
        surprise = one_hot - basis[train] @ class_slopes
        x = x - basis @ x_slopes

        # Along orthonormal contrasts of the classes, and with no leak, the effects are
        # independent draws of the noise.
        squares, contrasts = torch.linalg.eigh(surprise.T @ surprise)
        contrasts = (contrasts / squares.sqrt())[:, squares > 1e-6]
        effects = contrasts.T @ (surprise.T @ x[train])

        # The columns count against the freedom too, so that whitened noise has the variance 1.
        freedom = max(1, len(self.y) - basis.shape[1] - len(effects) - x.shape[1])
        total = x[train].T @ x[train]
        covariance = (total - effects.T @ effects + 1e-4 * total.diag().diag()) / freedom
        variances, axes = torch.linalg.eigh(covariance)
        variances = variances.clamp(min=1e-14)
        whiten = axes * variances.rsqrt()
        self.unwhiten = (axes * variances.sqrt()).T.float()

        centres = contrasts @ _denoised(effects @ whiten)
        self.x = (x @ whiten + basis @ (class_slopes @ centres)).float()
        self.centres = centres.float()

    def one_cluster(self) -> Scorer:
        """Return the linear discriminant."""
        bias = self.centres.square().sum(1) / 2
        return lambda rows: _below_best(self.x[rows] @ self.centres.T - bias)

    def two_clusters(self) -> Scorer:
        """Fit each class as two equal clusters, at its centre plus and minus an *arm*.

        This finds a leak whose sign flips from row to row, which leaves the class means equal.
        """
        offsets = self.x[self.train] - self.centres[self.y]
        sizes = self.y.bincount(minlength=self.classes)[:, None]

        def class_means(sides: Tensor, columns: Tensor) -> Tensor:
            sums = columns.new_zeros(self.classes, columns.shape[1])
            return sums.index_add_(0, self.y, sides[:, None] * columns) / (sizes + 1)

        # The power method finds each class's principal axis, and each row starts on its side of it.
        unwhitened = offsets @ self.unwhiten  # whitening would flatten the split that is sought
        sides = unwhitened[:, 0]
        for _ in range(EM_STEPS // 2):
            directions = functional.normalize(class_means(sides, unwhitened))
            sides = (unwhitened * directions[self.y]).sum(1)
        sides = sides.sign()

        # Expectation maximisation refines the arms, and each row's expected side from -1 to 1.
        total = offsets.T @ offsets / len(offsets)
        ridge = 1e-3 * torch.eye(len(total))
        for _ in range(EM_STEPS):
            arms = class_means(sides, offsets)
            covariance = total - arms.T @ (arms * sizes) / len(offsets) + ridge
            arm_weights = torch.linalg.solve(covariance, arms.T)
            sides = (offsets * arm_weights.T[self.y]).sum(1).tanh()
        centre_weights = torch.linalg.solve(covariance, self.centres.T)
        bias = ((self.centres * centre_weights.T).sum(1) + (arms * arm_weights.T).sum(1)) / 2

        def score(rows: Tensor) -> Tensor:
            along_arm = self.x[rows] @ arm_weights - (self.centres * arm_weights.T).sum(1)
            either_side = along_arm.logaddexp(-along_arm)
            return _below_best(self.x[rows] @ centre_weights + either_side - bias)

        return score


def _denoised(effects: Tensor) -> Tensor:
    """Return the expected signal in a matrix of signal plus noise of the variance 1.

    `effects` (class contrasts, columns) holds the estimated differences between the classes. The
    *bulk* is the singular values that noise could explain. For p rows and q columns of noise alone,
    the largest is near sqrt(p) + sqrt(q), which is the bulk's *edge*.

    Singular values that stand out from the bulk are shrunk as by Gavish and Donoho (2017), and the
    rest by James and Stein's common factor, which is the signal's share of their variance.
    """
    if not effects.numel():
        return effects
    p, q = effects.shape
    left, values, right = torch.linalg.svd(effects, full_matrices=False)
    squares = values.square()
    outliers = 0
    for _ in values:  # each outlier that leaves the bulk lowers its edge, and may expose another
        bulk_variance = float(squares[outliers:].sum()) / ((p - outliers) * (q - outliers))
        # Noise alone gives 1. The floor is a little higher, so the bulk's factor stays above 0.
        bulk_variance = max(1.02, bulk_variance)
        # The edge is squared, as the values are, and has a tenth to spare for chance.
        edge = 1.1 * bulk_variance * (p**0.5 + q**0.5) ** 2
        beyond_edge = int((squares[:-1] > edge).sum())  # the smallest always stays in the bulk
        if beyond_edge <= outliers:
            break
        outliers = beyond_edge
    factors = torch.full_like(values, 1 - 1 / bulk_variance)
    large = squares[:outliers]
    factors[:outliers] = ((large - p - q).square() - 4 * p * q).sqrt() / large
    return (left * (factors * values)) @ right


def _below_best(scores: Tensor) -> Tensor:
    """Shift each row's scores so that the best class has 0, and none is below `-MAX_GAP`.

    `scores` (rows, classes) are log likelihoods, so the shift changes no probability.
    """
    return (scores - scores.amax(1, keepdim=True)).clamp(min=-MAX_GAP)
