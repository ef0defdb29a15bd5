"""Cauchy-Schwarz quadratic mutual information, CS-QMI (Li, Yu and Jenssen, Eq. 22)."""

from typing import Any

import torch
from torch import Tensor

SPREAD_SHARE = 1e-6  # of all distances, added to the middle ones, which are 0 if most rows agree
EXPONENT_FLOOR = -40  # further below 0, exp gives slow subnormal numbers
CACHED_CELLS = 2**17  # of Gram matrices, that fit a processor's cache


def cs_qmi(k: Tensor, q: Tensor) -> Tensor:
    """Return Eq. 22: the information that two variables share, in nats, from their Gram matrices.

    Parameters
    ----------
    k : (..., rows, rows)
        The Gram matrix of one variable, or a stack of them.
    q : (rows, rows)
        That of the other.

    Returns
    -------
    Tensor of shape (...)

    Examples
    --------
    >>> x = torch.randn(200, 2)
    >>> a, b = gram(x[:, :1], 0.5), gram(x[:, 1:], 0.5)
    >>> bool(cs_qmi(a, b) < 0.1 < cs_qmi(a, a))
    True
    """
    k_rows = k.mean(-1)
    q_rows = q.mean(-1)
    joint = (k * q).mean((-2, -1))
    marginals = k_rows.mean(-1) * q_rows.mean()
    cross = (k_rows * q_rows).mean(-1)
    return joint.log() + marginals.log() - 2 * cross.log()


def gram(x: Tensor, width: float) -> Tensor:
    """Return the Gaussian kernel between each two rows of `x`.

    Parameters
    ----------
    x : (..., rows, d)
        The rows must be in random order.
    width : float
        Sigma, as a share of the root mean squared distance between rows. A fixed sigma would give
        the identity on wide features, and a model could escape its penalty by shrinking.

    Returns
    -------
    Tensor of shape (..., rows, rows)

    Examples
    --------
    >>> gram(torch.randn(8, 3), width=0.5).shape
    torch.Size([8, 8])
    """
    scaled = in_kernel_units(x, width)
    return kernel(scaled, scaled)


def in_kernel_units(x: Tensor, width: float, trimmed: bool = True) -> Tensor:
    """Centre the rows of `x`, and divide them by the sigma that `gram` describes.

    `trimmed` averages only the middle half of the distances between neighbouring rows. Without it,
    a model learns to widen the kernel with a few huge rows.
    """
    centred = x - x.mean(-2, keepdim=True)
    typical = 2 * centred.square().sum(-1).mean(-1)  # the mean squared distance between two rows
    if trimmed:
        to_neighbour = (x - x.roll(1, -2)).square().sum(-1).sort(-1).values
        rows = x.shape[-2]
        middle_half = to_neighbour[..., rows // 4 : rows - rows // 4]
        typical = middle_half.mean(-1) + SPREAD_SHARE * typical
    return centred * (width**2 * (typical + 1e-12)).rsqrt()[..., None, None]


def kernel(a: Tensor, b: Tensor) -> Tensor:
    """Return exp(-|a_i - b_j|^2 / 2), for each row i of `a` and each row j of `b`."""
    half_a = _half_square(a)
    half_b = _half_square(b)
    return (a @ b.mT - half_a - half_b.mT).clamp(EXPONENT_FLOOR, 0).exp()


def _half_square(x: Tensor) -> Tensor:
    """Return half of each row's squared length, as a column."""
    return x.square().sum(-1, keepdim=True) / 2


def fused_cs_qmi(x: Tensor, q: Tensor, width: float) -> Tensor:
    """Return `cs_qmi(gram(x, width), q)`, faster, for `x` (count, rows, d). `q` gets no gradient.

    Autograd would keep several Gram matrices for every concept. Here a few at a time are made,
    summed and turned into the gradient while they are still in the processor's cache.
    """
    return _FusedCsQmi.apply(in_kernel_units(x, width), q)


class _FusedCsQmi(torch.autograd.Function):
    """`cs_qmi` and its gradient in one pass, for `x` (count, rows, d) already divided by sigma.

    With K the Gram matrix of x, each of Eq. 22's three sums is S_t = sum_ij W_tij K_ij for some
    weights W_t that depend only on Q, the other variable's Gram matrix `q`. So

        I = log S_joint + log S_marginal - 2 log S_cross + log mean(Q)
        G_ij = dI / d(log K_ij) = K_ij sum_t power_t W_tij / S_t, with the powers 1, 1 and -2
        dI / dx_i = 2 sum_j G_ij (x_j - x_i)
    """

    @staticmethod
    def forward(context: Any, x: Tensor, q: Tensor) -> Tensor:
        half_q_rows = q.mean(1) / 2
        cross_weights = half_q_rows + half_q_rows[:, None]  # symmetric, so that G is too
        weights = torch.stack([q, torch.ones_like(q), cross_weights]).flatten(1)
        powers = torch.ones_like(weights[:, 0])
        powers[2:].fill_(-2)  # in place, since a GPU would wait for a copy

        # -|a - b|^2 / 2 = [a, 1, -|a|^2 / 2] . [b, -|b|^2 / 2, 1], so one product gives log K.
        minus_half_square = -_half_square(x)
        one = torch.ones_like(minus_half_square)
        left = torch.cat([x, one, minus_half_square], 2)
        right = torch.cat([x, minus_half_square, one], 2)

        at_once = max(1, CACHED_CELLS // q.numel()) if x.is_cpu else len(x)
        sums = []
        g_times_left = []
        for a, b in zip(left.split(at_once), right.split(at_once), strict=True):
            k = (a @ b.mT).clamp_(EXPONENT_FLOOR, 0).exp_()
            s = k.flatten(1) @ weights.T
            g = k.mul_(((powers / s) @ weights).view_as(k))
            sums.append(s)
            g_times_left.append(g @ a)

        # `left` begins with x and 1, so these are sum_j G_ij x_j and sum_j G_ij.
        g_times_x, g_rows, _ = torch.cat(g_times_left).split([x.shape[2], 1, 1], dim=2)
        context.save_for_backward(2 * (g_times_x - g_rows * x))
        return torch.cat(sums).log() @ powers + q.mean().log()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, output_gradient: Tensor) -> tuple[Tensor, None]:
        (gradient,) = context.saved_tensors
        return gradient * output_gradient[:, None, None], None
