"""Small perceptrons, one for each fold, trained side by side in one matrix product a layer."""

from collections.abc import Callable, Sequence
from copy import copy
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from cbmlib.measures.folds import FOLDS, Folds

BATCH = 256
CHECK_EVERY = 20  # steps
PATIENCE = 8  # checks without progress
MAX_CHECKS = 75
STOP_ROWS = 1024


class Networks:
    """One perceptron for each fold, with the given layer widths. Its output starts at 0."""

    def __init__(self, widths: Sequence[int], folds: Folds) -> None:
        self.folds = folds
        self.generator = torch.Generator().manual_seed(folds.seed)
        self.parameters: list[Tensor] = []  # each layer's weight, then its bias
        for inputs, outputs in pairwise(widths):
            weight = torch.randn(FOLDS, inputs, outputs, generator=self.generator)
            self.parameters += [weight / max(inputs, 1) ** 0.5, torch.zeros(FOLDS, 1, outputs)]
        self.parameters[-2].zero_()

    def __call__(self, x: Tensor, fold: int | slice = slice(None)) -> Tensor:
        """Map (folds, rows, inputs) to (folds, rows, outputs), or map one `fold`'s rows."""
        layers = zip(self.parameters[::2], self.parameters[1::2], strict=True)
        for layer, (weight, bias) in enumerate(layers):
            if layer > 0:
                x = functional.relu(x)
            x = x @ weight[fold] + bias[fold]
        return x

    @torch.enable_grad()
    def fit(self, loss: Callable[["Networks", Tensor], Tensor]) -> None:
        """Train each fold's network, and keep its best state on that fold's stopping rows.

        `loss` takes networks and row numbers (folds, batch), and gives each fold's mean loss. What
        is judged and kept is a running average of the learner's weights.
        """
        learner = copy(self)
        learner.parameters = [tensor.clone().requires_grad_() for tensor in self.parameters]
        average = copy(self)
        average.parameters = [tensor.clone() for tensor in self.parameters]
        optimiser = torch.optim.AdamW(learner.parameters, 0.01, weight_decay=0.1, fused=True)

        stop = self.folds.stop
        train = self.folds.train & ~stop
        stop_rows = self._draw(stop, min(STOP_ROWS, int(stop.sum(1).max())))
        batch_size = min(BATCH, int(train.sum(1).max()) // 4 + 1)
        lowest = loss(average, stop_rows)
        idle_checks = 0
        for _ in range(MAX_CHECKS):
            for rows in self._draw(train, CHECK_EVERY * batch_size).chunk(CHECK_EVERY, 1):
                optimiser.zero_grad()
                loss(learner, rows).sum().backward()
                optimiser.step()
                for averaged, learned in zip(average.parameters, learner.parameters, strict=True):
                    averaged.lerp_(learned.detach(), 0.05)

            losses = loss(average, stop_rows)
            is_better = losses < lowest
            for best, averaged in zip(self.parameters, average.parameters, strict=True):
                best[is_better] = averaged[is_better]
            progress = (lowest - losses).clamp(min=0).nan_to_num().mean()
            lowest = lowest.fmin(losses)
            idle_checks = 0 if progress > 3e-4 else idle_checks + 1
            if idle_checks == PATIENCE:
                break

    def _draw(self, masks: Tensor, count: int) -> Tensor:
        """Return `count` of each mask's rows in a random order, repeated if it has fewer.

        `masks` (folds, rows) marks the rows that each fold may use. The result is row numbers
        (folds, count).
        """
        drawn = []
        for mask in masks:
            rows = mask.nonzero()[:, 0]
            order = torch.randperm(len(rows), generator=self.generator)
            drawn.append(rows[order[torch.arange(count) % len(rows)]])
        return torch.stack(drawn)


def boost(logits: Tensor, x: Tensor, folds: Folds) -> tuple[Networks, Tensor]:
    """Fit networks on `x` that add to `logits`. Return them, and what they add on unseen rows."""

    def loss(networks: Networks, rows: Tensor) -> Tensor:
        boosted = (logits[rows] + networks(x[rows])).flatten(0, 1)
        losses = functional.cross_entropy(boosted, folds.y[rows].flatten(), reduction="none")
        return losses.view_as(rows).mean(1)

    networks = Networks((x.shape[1], 64, 64, folds.classes), folds)
    networks.fit(loss)
    return networks, folds.gather([networks(x[rows], fold) for fold, rows in enumerate(folds.test)])
