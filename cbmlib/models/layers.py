"""Small layers and random draws. Those that replace PyTorch's do so for speed alone."""

import math
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

POOL = 2**22  # random numbers, at least


class Projection(nn.Linear):
    """A linear layer whose output (rows, width) is stored by column.

    The product is faster that way, and later steps then run along all rows at once, and not along
    an embedding that is too short for the processor's vectors.
    """

    def forward(self, x: Tensor) -> Tensor:
        if x.dim() != 2:
            return super().forward(x)
        return torch.addmm(self.bias[:, None], self.weight, x.T.contiguous()).T


class Dropout(nn.Dropout):
    def forward(self, x: Tensor) -> Tensor:
        if not self.training or not self.p or not x.is_cpu:
            return super().forward(x)
        return x * _window(x.shape, self.p).to(x.dtype)


class Calibration(nn.Module):
    """Platt scaling of each concept's logit. It starts as the identity."""

    def __init__(self, concepts: int) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.ones(concepts))
        self.shift = nn.Parameter(torch.zeros(concepts))

    def forward(self, logits: Tensor) -> Tensor:
        return logits * self.scale + self.shift


class SquaredLength(torch.autograd.Function):
    """Along the second axis, with a gradient of one pass where autograd's takes three."""

    @staticmethod
    def plain(x: Tensor) -> Tensor:
        return (x * x).sum(1, keepdim=True)

    @staticmethod
    def forward(context: Any, x: Tensor) -> Tensor:
        context.save_for_backward(x)
        return SquaredLength.plain(x)

    @staticmethod
    def backward(context: Any, incoming: Tensor) -> Tensor:
        return context.saved_tensors[0] * (2 * incoming)


def stored_like(x: Tensor, other: Tensor) -> Tensor:
    """`x`, which broadcasts to `other`, with its type and with its order of axes in memory."""
    shape = (1,) * (other.dim() - x.dim()) + x.shape
    order = sorted(range(other.dim()), key=other.stride().__getitem__, reverse=True)
    return torch.empty_permuted(shape, order, dtype=other.dtype, device=other.device).copy_(x)


def normal_noise(shape: tuple[int, ...], like: Tensor) -> Tensor:
    """Not to be changed in place."""
    return _window(shape, None).to(like.dtype) if like.is_cpu else like.new_empty(shape).normal_()


def _window(shape: tuple[int, ...], dropout: float | None) -> Tensor:
    """A stretch of a fixed pool of independent draws, from a random start.

    PyTorch's CPU generator is serial, and drawing afresh would take a third of a small step.
    """
    count = math.prod(shape)
    pool = _pool(max(POOL, 2 << count.bit_length()), dropout)
    start = int(torch.randint(len(pool) - count, ()))
    return pool[start : start + count].view(shape)


@lru_cache(maxsize=4)
@torch.inference_mode(False)
def _pool(size: int, dropout: float | None) -> Tensor:
    pool, generator = torch.empty(size, dtype=torch.float32), torch.Generator().manual_seed(0)
    if dropout is None:
        return pool.normal_(generator=generator)
    return pool.bernoulli_(1 - dropout, generator=generator).div_(1 - dropout)
