"""Leakage from concept to concept: I(c_j; concept i's columns | c_i), for all j in one fit.

This is a small nested estimate. The first model counts p(c_j | c_i), and the second is one network
that adds to those counts for every j.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from cbmlib.device import small_fits
from cbmlib.measures.columns import basis_of, network_inputs, principal_axes
from cbmlib.measures.folds import DONORS, FOLDS, Folds
from cbmlib.measures.networks import Networks


@small_fits()
@torch.no_grad()
def leaks_from(source: int, columns: np.ndarray, codes: np.ndarray, folds: Folds) -> np.ndarray:
    """Return what the `columns` of the concept `source` gain about each concept, in each row.

    `codes` (rows, k) are the concepts' true states, from 0. The result has that shape, in nats.
    """
    states = torch.tensor(codes)
    source_states = states[:, source]
    source_one_hot = functional.one_hot(source_states)
    axes = principal_axes(columns, basis_of(source_one_hot.numpy()))
    if not axes.numel():
        return np.zeros(codes.shape)
    x = torch.cat([source_one_hot.float(), network_inputs(axes)], 1)

    # Every concept's states lie side by side on one axis, with a logit for each.
    sizes = states.amax(0) + 1
    targets = states + sizes.cumsum(0) - sizes  # (rows, k), as places on that axis
    members = functional.one_hot(torch.repeat_interleave(sizes)).float()  # (all states, k)
    is_present = torch.zeros(len(x), len(members)).scatter_(1, targets, 1)
    prior = (is_present.sum(0) + 0.5) / len(x)  # it counts as one row
    counts = [source_one_hot[train].T.float() @ is_present[train] + prior for train in folds.train]
    log_counts = torch.stack([table.log() for table in counts])  # (folds, source's, all states)

    def concept_losses(logits: Tensor, rows: Tensor) -> Tensor:
        logits = logits.clamp(-40, 40)
        return (logits.exp() @ members).log() - logits.gather(-1, targets[rows])

    def training_loss(networks: Networks, rows: Tensor) -> Tensor:
        counted = log_counts[torch.arange(FOLDS)[:, None], source_states[rows]]
        return concept_losses(counted + networks(x[rows]), rows).sum(2).mean(1)

    networks = Networks((x.shape[1], 64, 32, len(members)), folds)
    networks.fit(training_loss)

    by_fold = []
    for fold, rows in enumerate(folds.test):
        counted = log_counts[fold, source_states[rows]]
        with_columns = concept_losses(counted + networks(x[rows], fold), rows)
        by_donor = [
            concept_losses(counted + networks(x[donors], fold), rows)
            for donors in folds.donors(fold, source_states)
        ]
        swapped = np.log(DONORS) - (-torch.stack(by_donor)).logsumexp(0)  # of the mean probability
        by_fold.append(torch.stack([with_columns, concept_losses(counted, rows), swapped], 1))
    with_columns, by_counts, swapped = folds.gather(by_fold).double().unbind(1)
    # The network may only have mended the counts, which shows with other rows' columns too.
    without_columns = torch.where(by_counts.mean(0) < swapped.mean(0), by_counts, swapped)
    return (without_columns - with_columns).numpy()
