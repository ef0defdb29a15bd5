"""Cauchy-Schwarz quadratic mutual information, CS-QMI (Li, Yu and Jenssen, Eq. 22)."""

from typing import Any

import torch
from torch import Tensor

SPREAD_SHARE = 1e-6  # of all distances, added to the middle ones, which are 0 if most rows agree
EXPONENT_FLOOR = -40  # further below 0, exp gives slow subnormal numbers
CACHED_CELLS = 2**17  # of Gram matrices, that fit a processor's cache


def cs_qmi(k: Tensor, q: Tensor) -> Tensor:
    """Eq. 22: the information that two variables share, in nats, from their Gram matrices.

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
    k_rows, q_rows = k.mean(-1), q.mean(-1)
    joint = (k * q).mean((-2, -1))
    marginals = k_rows.mean(-1) * q_rows.mean()
    cross = (k_rows * q_rows).mean(-1)
    return joint.log() + marginals.log() - 2 * cross.log()


def gram(x: Tensor, width: float, trimmed: bool = True) -> Tensor:
    """The Gaussian kernel between each two rows of `x`.

    Parameters
    ----------
    x : (..., rows, d)
    width : float
        Sigma, as a share of the root mean squared distance between rows. A fixed sigma would give
        the identity on wide features, and a model could escape its penalty by shrinking.
    trimmed : bool
        Averages only the middle half of the distances between neighbouring rows, which must be in
        random order. Without it, a model learns to widen the kernel with a few huge rows.

    Returns
    -------
    Tensor of shape (..., rows, rows)

    Examples
    --------
    >>> gram(torch.randn(8, 3), width=0.5).shape
    torch.Size([8, 8])
    """
    scaled = in_kernel_units(x, width, trimmed)
    return kernel(scaled, scaled)


def in_kernel_units(x: Tensor, width: float, trimmed: bool = True) -> Tensor:
    """The centred rows over sigma."""
    centred = x - x.mean(-2, keepdim=True)
    typical = 2 * centred.square().sum(-1).mean(-1)  # the mean squared distance between two rows
    if trimmed:
        pairs = (x - x.roll(1, -2)).square().sum(-1).sort(-1).values
        quarter = pairs.shape[-1] // 4
        middle = pairs[..., quarter : pairs.shape[-1] - quarter].mean(-1)
        typical = middle + SPREAD_SHARE * typical
    return centred * (width**2 * (typical + 1e-12)).rsqrt()[..., None, None]


def kernel(rows: Tensor, others: Tensor) -> Tensor:
    """exp(-|a - b|^2 / 2), for each a of `rows` and each b of `others`."""
    own, other = (part.square().sum(-1, keepdim=True) / 2 for part in (rows, others))
    return (rows @ others.mT - own - other.mT).clamp(EXPONENT_FLOOR, 0).exp()


def fused_cs_qmi(x: Tensor, q: Tensor, width: float) -> Tensor:
    """`cs_qmi(gram(x, width), q)` for `x` of shape (count, rows, d). `q` gets no gradient.

    Autograd would keep several Gram matrices for every concept. Here a few at a time are made,
    summed and turned into the gradient while they are still in the processor's cache.
    """
    return _Fused.apply(in_kernel_units(x, width), q)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, q: Tensor) -> Tensor:
        # Eq. 22's three sums are the products of a Gram matrix with these three, and it is
        # log joint + log marginal - 2 log cross.
        halves = q.mean(1) / 2
        weights = torch.stack([q, torch.ones_like(q), halves + halves[:, None]]).flatten(1)
        powers = torch.ones_like(weights[:, 0])
        powers[2:].fill_(-2)
        # -|a - b|^2 / 2 = [a, 1, -|a|^2 / 2] . [b, -|b|^2 / 2, 1], so one product makes a matrix.
        half_norm = -x.square().sum(2, keepdim=True) / 2
        one = torch.ones_like(half_norm)
        left, right = torch.cat([x, one, half_norm], 2), torch.cat([x, half_norm, one], 2)

        at_once = max(1, CACHED_CELLS // q.numel()) if x.is_cpu else len(x)
        sums, pulls = [], []
        for a, b in zip(left.split(at_once), right.split(at_once), strict=True):
            k = (a @ b.mT).clamp_(EXPONENT_FLOOR, 0).exp_()
            sums.append(k.flatten(1) @ weights.T)
            by_exponent = k.mul_(((powers / sums[-1]) @ weights).view_as(k))
            pulls.append(by_exponent @ a)
        # Row i's gradient is twice the sum over j of by_exponent_ij (x_j - x_i).
        toward_others, total, _ = torch.cat(pulls).split([x.shape[2], 1, 1], dim=2)
        context.save_for_backward(2 * (toward_others - total * x))
        return torch.cat(sums).log() @ powers + q.mean().log()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, incoming: Tensor) -> tuple[Tensor, None]:
        return context.saved_tensors[0] * incoming[:, None, None], None
