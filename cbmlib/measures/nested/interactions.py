"""Finding the products of concepts that a model has missed. Networks are slow to learn parities."""

from itertools import combinations
from math import comb

import numpy as np
import torch
from scipy import stats
from torch import Tensor

from cbmlib.measures.arrays import pattern_ids

MAX_TRIED = 70_000  # every product of 16 concepts, those of up to 5 of 25, or the pairs of 370
MAX_KEPT = 16
MAX_ROWS = 4000


def missed_parities(x: np.ndarray, errors: Tensor, seed: int) -> np.ndarray:
    """The parities (rows, found) of 0/1 columns that go with `errors`, one-hot y less its model."""
    k, order = x.shape[1], 1
    while order < k and sum(comb(k, size) for size in range(2, order + 2)) <= MAX_TRIED:
        order += 1
    subsets = [subset for size in range(2, order + 1) for subset in combinations(range(k), size)]
    if not subsets:
        return x[:, :0]
    members = torch.zeros(len(subsets), k)
    owners = [number for number, subset in enumerate(subsets) for _ in subset]
    members[owners, [column for subset in subsets for column in subset]] = 1

    rows = np.random.default_rng(seed).permutation(len(x))[:MAX_ROWS]
    pattern, errors = pattern_ids(x[rows]), errors[rows] - errors[rows].mean(0)
    patterns = torch.tensor(x[rows][np.unique(pattern, return_index=True)[1]]).float()
    errors = errors / (errors.square().sum(0) + 1).sqrt()
    totals = errors.new_zeros(len(patterns), errors.shape[1])
    totals.index_add_(0, torch.tensor(pattern), errors)
    # A sum over odd rows is half the sum with signs, since the errors add up to 0.
    z = torch.cat([2 * (part @ patterns.T).fmod_(2) @ totals for part in members.split(512)])
    evidence = z.square().mean(1) * (freedom := errors.shape[1] - 1)
    best = evidence.argsort(descending=True)[:MAX_KEPT]
    found = best[evidence[best] > stats.chi2.isf(0.01 / len(subsets), freedom)]
    return x @ members[found].double().numpy().T % 2
