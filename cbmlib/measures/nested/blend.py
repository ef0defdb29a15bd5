"""Adding several models' class scores with the weights that predict best."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor
from torch.nn import functional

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
    return minimize(objective, start, jac=True, bounds=bounds, options=options).x


def blended(offset: Tensor, scores: Sequence[Tensor], weights: np.ndarray) -> Tensor:
    """Log probabilities."""
    terms = (float(weight) * score for weight, score in zip(weights, scores, strict=True))
    return sum(terms, offset).log_softmax(1)
