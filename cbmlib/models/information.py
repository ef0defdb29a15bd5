"""Gaussian Gram matrices and Cauchy-Schwarz quadratic mutual information (Eq. 22)."""

import torch
from torch import Tensor
from torch.nn import functional

SPREAD_SHARE = 1e-6  # of all distances, added to the middle ones, which are 0 if most rows agree
EXPONENT_FLOOR = -40  # further below 0, exp gives slow subnormal numbers


def gram(x: Tensor, width: float, trimmed: bool = True) -> Tensor:
    """The Gaussian kernel between the rows of `x`: (..., rows, d) to (..., rows, rows).

    Sigma is `width` times the root mean squared distance between rows. A fixed sigma would give
    the identity on wide features, and a model could escape its penalty by shrinking.

    `trimmed` averages only the middle half of the distances between neighbouring rows, which must
    be in random order. Without it, a model learns to widen the kernel with a few huge rows.
    """
    return kernel(*factors(x, width, trimmed))


def factors(x: Tensor, width: float, trimmed: bool) -> tuple[Tensor, Tensor]:
    """Two (..., rows, d + 2) arrays, from which `kernel` makes any rows of the Gram matrix."""
    centred = x - x.mean(-2, keepdim=True)
    typical = 2 * centred.square().sum(-1).mean(-1)
    if trimmed:
        pairs = (x - x.roll(1, -2)).square().sum(-1).sort(-1).values
        quarter = pairs.shape[-1] // 4
        middle = pairs[..., quarter : pairs.shape[-1] - quarter].mean(-1)
        typical = middle + SPREAD_SHARE * typical
    scaled = centred / (width * (typical + 1e-12).sqrt())[..., None, None]
    # -|a - b|^2 / 2 = [a, -|a|^2 / 2, 1] . [b, 1, -|b|^2 / 2]: one product makes the whole matrix.
    half_norm = -0.5 * scaled.square().sum(-1, keepdim=True)
    one = torch.ones_like(half_norm)
    return torch.cat([scaled, half_norm, one], -1), torch.cat([scaled, one, half_norm], -1)


def kernel(left: Tensor, right: Tensor) -> Tensor:
    return functional.hardtanh(left @ right.mT, EXPONENT_FLOOR, 0).exp()  # rounding can pass 0


def cs_qmi(k: Tensor, q: Tensor) -> Tensor:
    """Eq. 22 in nats, for Gram matrices `k` (..., rows, rows) against one `q` (rows, rows)."""
    k_rows, q_rows = k.mean(-1), q.mean(-1)
    joint = k.flatten(-2) @ q.flatten() / q.numel()
    marginals = k_rows.mean(-1) * q_rows.mean()
    cross = (k_rows * q_rows).mean(-1)
    return joint.log() + marginals.log() - 2 * cross.log()
