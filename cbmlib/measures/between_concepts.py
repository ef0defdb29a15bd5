"""Leakage from concept to concept: I(c_j; concept i's columns | c_i), in nats."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from cbmlib.measures.nested import Folds
from cbmlib.measures.nested.columns import basis_of, network_inputs, principal_axes
from cbmlib.measures.nested.folds import FOLDS
from cbmlib.measures.nested.network import Networks


@torch.no_grad()
def leaks_from(source: int, columns: np.ndarray, codes: np.ndarray, folds: Folds) -> np.ndarray:
    """Each unseen row's gain in log likelihood (rows, k), for the states `codes` (rows, k).

    Counts give p(c_j | c_source). One network for all j adds to them, so a row of the matrix
    costs one fit.
    """
    states, sizes = torch.tensor(codes), torch.tensor(codes.max(0) + 1)
    own = functional.one_hot(states[:, source])
    axes = principal_axes(columns, basis_of(own.numpy()))
    if not axes.numel():
        return np.zeros(codes.shape)
    x = torch.cat([own.float(), network_inputs(axes)], 1)

    # Every concept's states lie side by side on one axis.
    owner, targets = torch.repeat_interleave(sizes), states + sizes.cumsum(0) - sizes
    members = functional.one_hot(owner).float()
    present = torch.zeros(len(x), len(owner)).scatter_(1, targets, 1)
    prior = (present.sum(0) + 0.5) / len(x)  # counts for one row
    tables = [(own[train].T.float() @ present[train] + prior).log() for train in folds.train]
    offsets = torch.stack(tables)  # (folds, the source's states, all states)
    networks = Networks(FOLDS, (x.shape[1], 64, 32, len(owner)), folds.seed)

    def losses(logits: Tensor, rows: Tensor) -> Tensor:
        logits = logits.clamp(-40, 40)
        return (logits.exp() @ members).log() - logits.gather(-1, targets[rows])

    def loss(rows: Tensor) -> Tensor:
        offset = offsets[torch.arange(FOLDS)[:, None], states[rows, source]]
        return losses(offset + networks(x[rows]), rows).sum(2).mean(1)

    networks.fit(loss, folds.train & ~folds.stop, folds.stop)
    parts = []
    for fold, rows in enumerate(folds.test):
        offset, donors = offsets[fold, states[rows, source]], folds.donors(fold, states[:, source])
        read, *swapped = (losses(offset + networks(x[r], fold), rows) for r in (rows, *donors))
        borrowed = np.log(len(swapped)) - (-torch.stack(swapped)).logsumexp(0)
        parts.append(torch.stack([read, losses(offset, rows), borrowed], 1))
    read, counted, borrowed = folds.gather(parts).double().unbind(1)
    # The network may only have mended the counts, which shows with other rows' columns too.
    return (counted.where(counted.mean(0) < borrowed.mean(0), borrowed) - read).numpy()
