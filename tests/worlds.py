"""Generated worlds whose counterfactuals are known.

A row has concepts and two hidden factors. Its input shows all of them, with noise, and a rule
turns them into the class logits. A what-if replaces a concept and leaves the hidden factors alone.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

from cbmlib.data import ConceptData, Split

NAMES = ["a", "b", "c", "idle", "size=small", "size=medium", "size=large"]
GROUPS = {"a": [0], "b": [1], "c": [2], "idle": [3], "size": [4, 5, 6]}


def binary(logit):
    return np.column_stack([0 * logit, logit])


RULES = {
    "sum": lambda a, b, c, size, h, g: binary(2.5 * a + 1.5 * b - c - 1.5 + 2 * h),
    "xor": lambda a, b, c, size, h, g: binary(4 * (a != b) - 2 + c + 1.5 * h),
    "parity": lambda a, b, c, size, h, g: binary(4 * ((a + b + c) % 2) - 2 + h),
    "and": lambda a, b, c, size, h, g: binary(4 * a * b - 1.5 + 1.5 * h),
    "category": lambda a, b, c, size, h, g: binary(2 * size - 3 + 2 * a * (size != 1) + 1.5 * h),
    "classes": lambda a, b, c, size, h, g: np.column_stack(
        [2.5 * a + 1.5 * h, 2.5 * b - 1.5 * h, 1.5 * size + g - 0.5, 3 * c * (1 - a) - g]
    ),
    "threshold": lambda a, b, c, size, h, g: binary(50 * (1.5 * a + b + size - c - 1.7 + h)),
    "certain": lambda a, b, c, size, h, g: 40 * np.eye(3)[(a + b * (size > 0)).astype(int)],
}


@dataclass
class World:
    data: ConceptData
    rule: Callable
    hidden: np.ndarray  # of the test rows
    chances: np.ndarray  # the true class probabilities of all rows

    def truth(self, changes):
        """Return the test rows' true class probabilities under the changes."""
        c = self.data["test"].c.copy()
        for name, value in changes.items():
            is_state = [column == f"size={value}" for column in NAMES[4:]]
            c[:, GROUPS[name]] = is_state if name == "size" else value
        return chances(self.rule, c, self.hidden)


def chances(rule, c, hidden):
    return softmax(rule(*c[:, :3].T, c[:, 4:].argmax(1), *hidden.T), 1)


def world(name, seed=0, rows=3000):
    rng, rule = np.random.default_rng(seed), RULES[name]
    c = np.hstack([rng.integers(2, size=(rows, 4)), np.eye(3)[rng.integers(3, size=rows)]])
    hidden = rng.normal(size=(rows, 2))
    shown = np.hstack([2 * c - 1 + rng.normal(0, 0.25, c.shape), hidden])
    x = shown @ np.linalg.qr(rng.normal(size=(shown.shape[1],) * 2))[0]
    truth = chances(rule, c, hidden)
    every_row = Split(x, c, (truth.cumsum(1) < rng.random((rows, 1))).sum(1))
    val, test = int(0.65 * rows), int(0.8 * rows)
    splits = {"train": every_row[:val], "val": every_row[val:test], "test": every_row[test:]}
    classes = [f"class {number}" for number in range(truth.shape[1])]
    return World(ConceptData(name, splits, NAMES, classes, GROUPS), rule, hidden[test:], truth)
