"""The information terms of Eq. 12 and 13 for training: `cs_qmi(gram(...))` with its gradient.

Autograd would keep several Gram matrices for every concept. Here a few at a time are made, summed
and turned into the gradient while they are still in the processor's cache.
"""

from typing import Any

import torch
from torch import Tensor

from cbmlib.models.information import EXPONENT_FLOOR, SPREAD_SHARE

CACHED_CELLS = 2**17


@torch.no_grad()
def source_weights(inputs: Tensor, width: float) -> Tensor:
    """Eq. 22's three sums are a Gram matrix's products with these weights: (3, rows * rows)."""
    centred = inputs - inputs.mean(0)
    products = centred @ centred.T  # the inputs are wide, so all else is read off this
    lengths = products.diagonal()
    squared = (lengths + lengths[:, None]).sub_(products, alpha=2).relu_()
    steps = torch.cat([squared[0, -1:], squared.diagonal(1)])
    variance, _ = _variance(steps[None], lengths[None], width)
    q = squared.div_(-2 * variance).clamp_(min=EXPONENT_FLOOR).exp_()
    halves = q.mean(1) / 2
    return torch.stack([q, torch.ones_like(q), halves + halves[:, None]]).flatten(1)


def information(x: Tensor, source: Tensor, width: float) -> Tensor:
    """Eq. 22 between each of `x` (count, d, rows) and the source."""
    return _Information.apply(x.contiguous(), source, width)


def _variance(steps: Tensor, lengths: Tensor, width: float) -> tuple[Tensor, Tensor]:
    """Sigma squared as in `gram`, and the rows whose steps set it.

    Both arguments are (count, rows), and squared: from the row before, and from the mean.
    """
    rows = steps.shape[1]
    kept, (ordered, order) = slice(rows // 4, rows - rows // 4), steps.sort(1)
    typical = ordered[:, kept].mean(1).add_(lengths.mean(1), alpha=2 * SPREAD_SHARE).add_(1e-12)
    return typical.mul_(width**2), order[:, kept]


class _Information(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, source: Tensor, width: float) -> Tensor:
        count, d, rows = x.shape
        # Rows of [x, half the squared length, 1] times those of [x, -1, -half], as in `factors`.
        left, right = x.new_ones(count, d + 2, rows), x.new_empty(count, d + 2, rows)
        centred = torch.sub(x, x.mean(2, keepdim=True), out=left[:, :d])
        steps, lengths = x - x.roll(1, 2), (centred * centred).sum(1)
        variance, middle = _variance((steps * steps).sum(1), lengths, width)
        precision = variance.reciprocal()[:, None, None]
        torch.mul(lengths, -0.5, out=left[:, d + 1])
        torch.mul(centred, precision, out=right[:, :d])
        torch.mul(left[:, d:].flip(1), precision, out=right[:, d:])

        powers = torch.ones_like(source[:, 0])
        powers[2:].fill_(-2)  # Eq. 22 is log joint + log marginal - 2 log cross
        sums, pulls = x.new_empty(count, 3), x.new_empty(count, d + 2, rows)
        at_once = max(1, CACHED_CELLS // rows**2) if x.is_cpu else count
        parts = (whole.split(at_once) for whole in (left, right, sums, pulls))
        for one, other, three, pull in zip(*parts, strict=True):
            kernels = torch.bmm(one.mT, other).clamp_(EXPONENT_FLOOR, 0).exp_()
            cells = kernels.flatten(1)
            cells.mul_((powers / torch.mm(cells, source.T, out=three)) @ source)  # by each exponent
            torch.bmm(one, kernels, out=pull)
        slope = torch.addcmul(pulls[:, :d], centred, pulls[:, d : d + 1], value=-1)

        # Sigma depends on x too: through the middle steps, and slightly through the spread.
        by_sigma = (slope * centred).sum((1, 2), keepdim=True).mul_(precision).mul_(-(width**2))
        shares = torch.zeros_like(lengths).scatter_(1, middle, 1 / middle.shape[1])
        steps.mul_(shares[:, None] * by_sigma)
        slope.add_(steps).sub_(steps.roll(-1, 2))
        slope.addcmul_(centred, by_sigma, value=2 * SPREAD_SHARE / rows)
        context.save_for_backward(slope, 2 * precision)
        return sums.log() @ powers + source[0].mean().log()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, incoming: Tensor) -> tuple[Tensor, None, None]:
        slope, factor = context.saved_tensors
        return slope * (factor * incoming[:, None, None]), None, None
