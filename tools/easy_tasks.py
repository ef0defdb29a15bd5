"""Generated tasks that two logistic regressions solve, and those regressions as a baseline."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import expit, xlogy
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from cbmlib.data import ConceptData, Split

TEST_ROWS = 2000
Arrays = tuple[np.ndarray, np.ndarray, np.ndarray]  # x (rows, inputs), c (rows, k) and y (rows,)


class Task(NamedTuple):
    draw: Callable[[np.random.Generator, int], Arrays]
    rows: int  # of which a fifth validate
    categories: dict[str, list[int]] | None = None


def both_of_two(rng: np.random.Generator, rows: int) -> Arrays:
    x = rng.normal(size=(rows, 3))
    c = x[:, :2] > 0
    return x, c, np.all(c, axis=1)


def all_of_three(rng: np.random.Generator, rows: int) -> Arrays:
    """One row in eight has the rare class."""
    x = rng.normal(size=(rows, 6))
    c = x[:, :3] > 0
    return x, c, np.all(c, axis=1)


def all_of_three_soft(rng: np.random.Generator, rows: int) -> Arrays:
    """The concepts are scores from 0 to 1, and the label needs each to be above a half."""
    x, _, y = all_of_three(rng, rows)
    return x, expit(3 * x[:, :3]), y


def rare_concept(rng: np.random.Generator, rows: int) -> Arrays:
    """One row in twenty has the rare class."""
    x = rng.normal(size=(rows, 8))
    c = x[:, :3] > [1.28, 0, 0.5]
    return x, c, c[:, 0] & c[:, 1]


def half_of_eight(rng: np.random.Generator, rows: int) -> Arrays:
    x = rng.normal(size=(rows, 16))
    c = x[:, :8] + x[:, 8:] > 0
    return x, c, c.sum(1) >= 4


def count_as_class(rng: np.random.Generator, rows: int) -> Arrays:
    """The class is the number of concepts that are on, from 0 to 4."""
    x = rng.normal(size=(rows, 6))
    c = x[:, :4] > 0
    return x, c, c.sum(1)


def with_a_category(rng: np.random.Generator, rows: int) -> Arrays:
    """The class is the category's state where a yes/no concept is on, and else a fourth one."""
    x = rng.normal(size=(rows, 6))
    state = x[:, :3].argmax(1)
    is_on = x[:, 3] > -0.5
    return x, np.column_stack([np.eye(3)[state], is_on]), np.where(is_on, state, 3)


def unscaled(rng: np.random.Generator, rows: int) -> Arrays:
    """The columns' units run from a thousandth to ten thousand."""
    x, c, y = all_of_three(rng, rows)
    return (x + 20) * [1e-3, 1, 1e4, 100, 100, 1e3], c, y


def like_an_embedding(rng: np.random.Generator, rows: int) -> Arrays:
    """Each of 384 noisy columns mixes the three concepts with 20 factors that do not matter."""
    c = rng.random((rows, 3)) < 0.5
    factors = np.hstack([2 * c - 1, rng.normal(size=(rows, 20))])
    mixed = factors @ rng.normal(size=(23, 384)) + 4 * rng.normal(size=(rows, 384))
    return np.maximum(mixed, 0) / 10, c, np.all(c, axis=1)


def wide_table(rng: np.random.Generator, rows: int) -> Arrays:
    """Two of 300 columns matter, and each column has a unit of its own."""
    c = rng.random((rows, 2)) < 0.5
    x = rng.normal(size=(rows, 300))
    x[:, :2] += 6 * c
    return x * 10 ** rng.uniform(-3, 3, 300), c, np.all(c, axis=1)


TASKS = {
    "60 rows": Task(both_of_two, 60),
    "AND": Task(all_of_three, 500),
    "soft": Task(all_of_three_soft, 500),
    "rare": Task(rare_concept, 1000),
    "4 of 8": Task(half_of_eight, 3000),
    "count": Task(count_as_class, 400),
    "category": Task(with_a_category, 300, {"category": [0, 1, 2]}),
    "unscaled": Task(unscaled, 200),
    "embedding": Task(like_an_embedding, 500),
    "wide table": Task(wide_table, 500),
}


def generated(name: str, seed: int) -> ConceptData:
    """Draw the rows of the task `name`."""
    task = TASKS[name]
    x, c, y = task.draw(np.random.default_rng(seed), task.rows + TEST_ROWS)
    rows = Split(x, c, y.astype(int))
    trained = task.rows * 4 // 5
    splits = {"train": rows[:trained], "val": rows[trained : task.rows], "test": rows[task.rows :]}
    concept_names = [f"c{i}" for i in range(c.shape[1])]
    class_names = [f"y{i}" for i in range(y.max() + 1)]
    return ConceptData(name, splits, concept_names, class_names, task.categories or {})


def two_regressions(data: ConceptData) -> np.ndarray:
    """Predict the test rows' classes from the concepts' probabilities, by logistic regressions."""
    train = data["train"]
    val = data["val"]
    scaled = StandardScaler().fit(train.x).transform
    readers = [
        _regression(scaled(train.x), _off_and_on(train_c), scaled(val.x), _off_and_on(val_c))
        for train_c, val_c in zip(train.c.T, val.c.T, strict=True)
    ]

    def concepts_of(rows: Split) -> np.ndarray:
        return np.column_stack([reader.predict_proba(scaled(rows.x))[:, 1] for reader in readers])

    one_hot = np.eye(len(data.class_names))
    head = _regression(concepts_of(train), one_hot[train.y], concepts_of(val), one_hot[val.y])
    return head.predict(concepts_of(data["test"]))


def _off_and_on(concept: np.ndarray) -> np.ndarray:
    """Return a concept's values (rows,) as the probabilities of off and of on (rows, 2)."""
    return np.column_stack([1 - concept, concept])


def _regression(
    x: np.ndarray, targets: np.ndarray, val_x: np.ndarray, val_targets: np.ndarray
) -> LogisticRegression:
    """Fit the probabilities `targets` (rows, classes), with the penalty that validates best."""
    rows, classes = targets.nonzero()  # a row with a soft target counts in part for each class
    fits = [
        LogisticRegression(C=C, max_iter=1000).fit(x[rows], classes, targets[rows, classes])
        for C in (0.01, 1, 100)
    ]
    return max(fits, key=lambda fit: xlogy(val_targets, fit.predict_proba(val_x)).sum())
