"""Many small networks trained side by side, in one matrix product a layer."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

BATCH = 256
CHECK_EVERY = 20  # steps
PATIENCE = 8  # checks without progress
MAX_CHECKS = 75
STOP_ROWS = 1024
Loss = Callable[[Tensor], Tensor]  # row numbers (members, batch) to each member's mean loss


class Networks:
    """`members` perceptrons with the given layer widths. Their output starts at 0."""

    def __init__(self, members: int, widths: Sequence[int], seed: int) -> None:
        self.generator = torch.Generator().manual_seed(seed)
        self.weights = [
            torch.randn(members, before, after, generator=self.generator) / max(before, 1) ** 0.5
            for before, after in pairwise(widths)
        ]
        self.biases = [torch.zeros(members, 1, after) for after in widths[1:]]
        self.weights[-1].zero_()

    def __call__(self, x: Tensor, members: int | slice = slice(None)) -> Tensor:
        """(members, rows, inputs) to (members, rows, outputs); or one member's rows."""
        for layer, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            x = (functional.relu(x) if layer else x) @ weight[members] + bias[members]
        return x

    @torch.enable_grad()
    def fit(self, loss: Loss, train: Tensor, stop: Tensor) -> None:
        """Each member learns on its `train` rows, and keeps its best state on its `stop` rows.

        Both are masks (members, rows). What is judged and kept is a running mean of the weights.
        """
        parameters = [tensor.requires_grad_() for tensor in (*self.weights, *self.biases)]
        optimiser = torch.optim.AdamW(parameters, 0.01, weight_decay=0.1, fused=True)
        mean, best = ([tensor.detach().clone() for tensor in parameters] for _ in range(2))
        judged = self._draw(stop, min(STOP_ROWS, int(stop.sum(1).max())))
        batch = min(BATCH, int(train.sum(1).max()) // 4 + 1)
        lowest, waited = _loss_at(mean, parameters, loss, judged), 0
        for _ in range(MAX_CHECKS):
            for rows in self._draw(train, CHECK_EVERY * batch).chunk(CHECK_EVERY, 1):
                optimiser.zero_grad()
                loss(rows).sum().backward()
                optimiser.step()
                for average, tensor in zip(mean, parameters, strict=True):
                    average.lerp_(tensor.detach(), 0.05)
            losses = _loss_at(mean, parameters, loss, judged)
            for kept, average in zip(best, mean, strict=True):
                kept[losses < lowest] = average[losses < lowest]
            progress = (lowest - losses).clamp(min=0).nan_to_num().mean()
            waited, lowest = 0 if progress > 3e-4 else waited + 1, lowest.fmin(losses)
            if waited == PATIENCE:
                break
        for tensor, kept in zip(parameters, best, strict=True):
            tensor.requires_grad_(False).copy_(kept)

    def _draw(self, masks: Tensor, count: int) -> Tensor:
        """`count` of each mask's rows in a random order, repeated if it has fewer."""
        drawn = []
        for mask in masks:
            rows = mask.nonzero()[:, 0]
            order = torch.randperm(len(rows), generator=self.generator)
            drawn.append(rows[order[torch.arange(count) % len(rows)]])
        return torch.stack(drawn)


@torch.no_grad()
def _loss_at(values: list[Tensor], parameters: list[Tensor], loss: Loss, rows: Tensor) -> Tensor:
    own = [tensor.clone() for tensor in parameters]
    for tensor, value in zip(parameters, values, strict=True):
        tensor.copy_(value)
    losses = loss(rows)
    for tensor, value in zip(parameters, own, strict=True):
        tensor.copy_(value)
    return losses


def boosters(
    x: Tensor, offset: Tensor, y: Tensor, train: Tensor, stop: Tensor, seed: int
) -> Networks:
    """One classifier for each row of the masks, which adds to the fixed logits `offset`."""
    networks = Networks(len(train), (x.shape[1], 64, 64, offset.shape[1]), seed)

    def loss(rows: Tensor) -> Tensor:
        logits = (offset[rows] + networks(x[rows])).flatten(0, 1)
        losses = functional.cross_entropy(logits, y[rows].flatten(), reduction="none")
        return losses.view_as(rows).mean(1)

    networks.fit(loss, train & ~stop, stop)
    return networks
