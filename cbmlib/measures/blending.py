"""Several models' class scores, added to some logits with the weights that predict best."""

from collections.abc import Sequence

import numpy as np
import scipy  # its parts are slow to import, and load when they are first used
import torch
from torch import Tensor
from torch.nn import functional

from cbmlib.measures.folds import Scores

LOWEST_WEIGHT = 1e-3  # above 0, so that an estimate with no leak is noise and never a clipped 0
HIGHEST_WEIGHT = 4.0


def best_weights(
    logits: Tensor, scores: Sequence[Tensor], y: Tensor, start: np.ndarray | None = None
) -> np.ndarray:
    """Return the weights that minimise the log loss of `logits` plus the weighted `scores`."""
    table = torch.stack(list(scores)).flatten(1)  # (models, rows * classes)

    def loss_and_gradient(weights: np.ndarray) -> tuple[float, np.ndarray]:
        added = (torch.tensor(weights).float() @ table).view_as(logits)
        log_p = (logits + added).log_softmax(1)
        loss = functional.nll_loss(log_p, y, reduction="none").double().mean()
        errors = log_p.exp_()
        errors[torch.arange(len(y)), y] -= 1
        return loss.item(), (table @ errors.flatten()).double().numpy() / len(y)

    if start is None:
        start = np.full(len(table), 1 / len(table))
    return scipy.optimize.minimize(
        loss_and_gradient,
        start,
        jac=True,
        bounds=[(LOWEST_WEIGHT, HIGHEST_WEIGHT)] * len(table),
        options={"maxfun": 30, "ftol": 1e-7, "gtol": 1e-6},
    ).x


def blended(logits: Tensor, scores: Sequence[Tensor], weights: np.ndarray) -> Tensor:
    """Return the log probabilities of `logits` plus the weighted `scores`."""
    terms = (float(weight) * score for weight, score in zip(weights, scores, strict=True))
    return sum(terms, logits).log_softmax(1)


def improved(log_p: Scores, change: Tensor, y: Tensor) -> Scores:
    """Return `log_p` plus as much of `change` as helps on unseen rows."""
    weights = best_weights(log_p.unseen, [change], y)
    return Scores(blended(log_p.unseen, [change], weights), blended(log_p.seen, [change], weights))
