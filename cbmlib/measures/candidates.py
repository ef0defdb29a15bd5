"""What the two measures of a candidate share: the leak as scores, and the candidate as numbers.

A *candidate* is a column that is not a concept, and that might explain a model's leak. `closing`
asks how much of the leak would go if it were a concept, and `reading` whether the model reads it.
Neither looks at the representation again, so each candidate costs only a few small fits.

A *unit* is a set of rows that belong together, as one patient's do, or else one row.
"""

from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np
import pandas as pd
import scipy  # its parts are slow to import, and load when they are first used
from torch import Tensor

from cbmlib.measures.first_model import FirstModel

LEVEL_UNITS = 5  # a level with fewer units gets no column of its own
MAX_LEVELS = 50
FEW_LEVELS = 12  # whole numbers with no more values are read only as a category
COUNTER_GAP = 20  # on average, between the numbers of rows that were drawn for an audit
ROWS_PER_CURVE = 50
MAX_CURVES = 5
ROWS_PER_TERM = 10
MAX_PRODUCTS = 64  # of a candidate's columns with the concepts' terms
PRIOR_ROWS = 4.0  # what a candidate says among like concepts is drawn to what it says overall


@dataclass(frozen=True)
class Leak:
    """A leak, row by row. Each probability is from a fit that left the row's fold out."""

    y: np.ndarray  # (rows,): the class, from 0
    without: np.ndarray  # (rows, classes): log p(y | c), for the true concepts c
    with_leak: np.ndarray  # (rows, classes): log p(y | c, representation)
    terms: np.ndarray  # (rows, terms): functions of c with a mean square of 1, the broadest first
    patterns: np.ndarray  # (rows,): a number that rows with equal concepts share
    units: np.ndarray  # (rows,)
    folds: np.ndarray  # (rows,)

    @classmethod
    def of(cls, first: FirstModel, second_log_p: Tensor) -> "Leak":
        """Take the leak from the nested estimator's two models."""
        return cls(
            y=first.folds.y.numpy(),
            without=first.log_p.unseen.double().numpy(),
            with_leak=second_log_p.double().numpy(),
            terms=first.basis.flip(1).numpy() * len(first.basis) ** 0.5,
            patterns=first.patterns.numpy(),
            units=first.folds.units,
            folds=first.folds.train.numpy().argmin(0),
        )

    def __getitem__(self, rows: np.ndarray) -> "Leak":
        return Leak(*(getattr(self, entry.name)[rows] for entry in fields(self)))

    @cached_property
    def one_hot(self) -> np.ndarray:
        return self.y[:, None] == np.arange(self.without.shape[1])

    @cached_property
    def errors(self) -> np.ndarray:
        """What the concepts miss: the one-hot labels, less p(y | c)."""
        return self.one_hot - np.exp(self.without)


def as_columns(cells: pd.Series, units: np.ndarray) -> np.ndarray:
    """Return a candidate's cells, none of them blank, as centred columns (rows, any) that vary.

    Each common level of a category gets a 0/1 column, and a category that has mostly rare levels,
    such as an id, gets none. A number gives a few smooth curves over its ranks.
    Whole numbers may be codes or amounts, so if they have many values they give both.
    """
    is_number = cells.dtype.kind == "f"
    is_whole = is_number and (cells % 1 == 0).all()
    columns = [np.empty((len(cells), 0))]
    if is_whole and _is_counter(cells, units):
        return columns[0]
    if is_whole or not is_number:
        columns.append(_common_levels(pd.factorize(cells)[0], units))
    if is_number and (cells.nunique() > FEW_LEVELS or not columns[-1].size):
        columns.append(_curves(cells))
    table = np.hstack(columns)
    table = table - table.mean(0)
    return table[:, table.std(0) > 1e-6]


def repeats_label(cells: pd.Series, y: np.ndarray) -> bool:
    """Say whether a candidate has no blank, and matches the classes `y` one to one."""
    classes = len(np.unique(y))
    if cells.hasnans or cells.nunique() != classes:
        return False
    return len(set(zip(cells, y, strict=True))) == classes


def _is_counter(numbers: pd.Series, units: np.ndarray) -> bool:
    """Say whether whole numbers only count the rows or units, and so follow a sorted class.

    Each then has its own, and they run in order, or lie too close for a measurement not to repeat.
    """
    distinct = numbers.nunique()
    if distinct <= FEW_LEVELS or distinct not in (len(numbers), len(np.unique(units))):
        return False
    return numbers.is_monotonic_increasing or np.ptp(numbers.to_numpy()) < COUNTER_GAP * distinct


def _common_levels(codes: np.ndarray, units: np.ndarray) -> np.ndarray:
    """Return a 0/1 column for each common level, or none if those cover under half the rows."""
    count = codes.max() + 1
    units_by_level = np.bincount(np.unique(units * count + codes) % count)
    commonest = np.argsort(-units_by_level, stable=True)[:MAX_LEVELS]
    indicators = codes[:, None] == commonest[units_by_level[commonest] >= LEVEL_UNITS]
    if indicators.sum() < len(codes) / 2:
        return indicators[:, :0]
    return indicators[:, :1] if count == 2 else indicators


def _curves(numbers: pd.Series) -> np.ndarray:
    """Return cosines over the ranks, of which the first falls steadily and later ones are smaller.

    A fit with a ridge penalty then prefers a smooth curve. More rows get more of them.
    """
    places = (scipy.stats.rankdata(numbers) - 0.5) / len(numbers)
    orders = np.arange(1, np.clip(len(numbers) // ROWS_PER_CURVE, 2, MAX_CURVES) + 1)
    return np.cos(np.pi * places[:, None] * orders) / orders


def design_of(columns: np.ndarray, terms: np.ndarray) -> np.ndarray:
    """Return what a candidate's `columns` add to the concepts' `terms`, and its products with them.

    The products let a concept change what the candidate means. They are scaled down, so that a
    ridge penalty of 1 holds them back until the rows call for them.
    """
    rows, width = columns.shape
    most_terms = max(1, rows // ROWS_PER_TERM)
    news = remainder(columns, terms[:, :most_terms])
    broadest = terms[:, : min(MAX_PRODUCTS, most_terms) // width]
    products = (news[:, :, None] * broadest[:, None]).reshape(rows, -1)
    return np.hstack([news, products / np.sqrt(PRIOR_ROWS * broadest.shape[1])])


def totals_by(codes: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Sum the `values` (rows, columns) of the rows that share each code from 0 on."""
    rows = np.arange(len(codes))
    return (
        scipy.sparse.csc_array((np.ones(len(codes)), codes, np.append(rows, len(codes)))) @ values
    )


def remainder(values: np.ndarray, design: np.ndarray, ridge: float = 1e-7) -> np.ndarray:
    """Return what a least-squares fit to the columns of `design` leaves of the `values`."""
    gram = design.T @ design
    return values - design @ np.linalg.solve(gram + ridge * np.eye(len(gram)), design.T @ values)
