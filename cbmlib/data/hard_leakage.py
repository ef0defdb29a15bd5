"""Two kinds of case that the nested estimator misreads, for testing the audit's checks.

Both have two classes and a known leakage, as the cases of `known_leakage` do. The seed draws their
sizes as well as their rows.
"""

import numpy as np
from scipy import stats

from cbmlib.data.known_leakage import KnownCase


def striped_case(rows: int, seed: int) -> KnownCase:
    """Draw a leak in fine stripes: along one column of noise, the label changes back and forth.

    That column has 20 to 200 stripes, each as likely as the next, and up to a quarter of the labels
    are flipped. The concepts say nothing of the label.
    """
    rng = np.random.default_rng(seed)
    c = rng.integers(2, size=(rows, rng.integers(2, 7)))
    noise = rng.normal(size=(rows, rng.integers(1, 13)))
    stripes = 2 * rng.integers(10, 101)
    flip_rate = rng.uniform(0, 0.25)
    stripe = (stripes * stats.norm.cdf(noise[:, 0])).astype(int)
    y = (stripe + (rng.random(rows) < flip_rate)) % 2
    leakage = np.log(2) - stats.bernoulli.entropy(flip_rate)
    return KnownCase(c, y, np.hstack([c, noise]), leakage)


def lone_parity_case(rows: int, seed: int) -> KnownCase:
    """Draw a case without a leak, whose one informative column looks unrelated to the concepts.

    That column is the parity of half of 25 to 100 concepts, plus noise, so hardly two rows share
    their concepts. The label is the same parity, with up to a quarter of its values flipped.
    """
    rng = np.random.default_rng(seed)
    k = rng.integers(25, 101)
    c = rng.integers(2, size=(rows, k))
    parity = c[:, : k // 2].sum(1) % 2
    y = (parity + (rng.random(rows) < rng.uniform(0, 0.25))) % 2
    noisy_parity = rng.normal(parity, rng.uniform(0, 0.5))
    return KnownCase(c, y, np.column_stack([c, noisy_parity, rng.normal(size=(rows, 5))]))
