"""Discrete cases in which both sides of sufficiency and of localization are known exactly."""

from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
from scipy.stats import entropy

FLIP = 0.1  # the chance that a bit of the label is flipped


@dataclass(frozen=True)
class BenignCase:
    arguments: dict[str, Any]  # for `cbmlib.audit`
    sufficiency: tuple[float, float]  # the left and the right side, in nats
    localization: dict[str, tuple[float, float]]  # likewise, by concept


def benign_case(sufficient: bool, localized: bool, rows: int = 4000, seed: int = 0) -> BenignCase:
    """Draw a representation that meets or fails each condition of benign leakage.

    The input is four fair bits: two concepts, a hidden bit and an idle one. The label has two bits,
    c0 xor c1 and the hidden one, each flipped one time in ten. The aligned part is the concepts.

    Parameters
    ----------
    sufficient : bool
        Whether the residual keeps the hidden bit.
    localized : bool
        If not, the residual repeats the concepts, so that they are not in the aligned part alone.
    rows, seed : int
        The size and the seed of the draw. The exact values depend on neither.

    Returns
    -------
    BenignCase
        The `arguments` for `cbmlib.audit`, and the exact `sufficiency` and `localization`.

    Examples
    --------
    >>> np.round(benign_case(sufficient=True, localized=True).sufficiency, 3)
    array([0.368, 0.368])
    """
    outcomes = np.array(list(product((0, 1), repeat=6)))
    c0, c1, hidden, idle, flip0, flip1 = outcomes.T
    chances = np.where(outcomes[:, 4:], FLIP, 1 - FLIP).prod(1) / 16
    y = 2 * (c0 ^ c1 ^ flip0) + (hidden ^ flip1)
    x = [c0, c1, hidden, idle]
    residual = [idle]
    if sufficient:
        residual += [hidden]
    if not localized:
        residual += [c0, c1]

    def joint_entropy(columns: list[np.ndarray]) -> float:
        cells = np.unique(np.column_stack(columns), axis=0, return_inverse=True)[1].ravel()
        return float(entropy(np.bincount(cells, chances)))

    def label_entropy(columns: list[np.ndarray]) -> float:  # H(y | columns)
        return joint_entropy([y, *columns]) - joint_entropy(columns)

    def information(a: list[np.ndarray], b: list[np.ndarray]) -> float:  # I(y; a | b)
        return label_entropy(b) - label_entropy(b + a)

    drawn = np.random.default_rng(seed).choice(len(outcomes), rows, p=chances)
    return BenignCase(
        arguments={
            "concepts": np.column_stack([c0, c1])[drawn],
            "labels": y[drawn],
            "representation": np.column_stack([c0, c1, *residual])[drawn],
            "features": np.column_stack(x)[drawn],
            "aligned": {"c0": [0], "c1": [1]},
        },
        sufficiency=(information(residual, [c0, c1]), information(x, [c0, c1])),
        localization={
            "c0": (information([c0], [*residual, c1]), information([c0], [c1])),
            "c1": (information([c1], [*residual, c0]), information([c1], [c0])),
        },
    )
