"""What users pass to a measure (arrays, tensors, data frames or lists), checked and coded.

A concept's *states* are its distinct values, and its *cells* are its values row by row. A *blank*
is a cell that was not given. A *soft* concept has scores between 0 and 1 in place of states.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from cbmlib.data.arrays import unwrapped
from cbmlib.data.spellings import MAX_STATES, YES_NO, common_spellings
from cbmlib.errors import CbmlibError

MISSING = ["", "nan", "<NA>"]  # what NaN turns into among text


def as_array(name: str, values: Any, rows: int | None = None) -> np.ndarray:
    """Return `values` as an array. With `rows`, it must have that many, and some column."""
    values = unwrapped(values)
    try:
        array = np.atleast_1d(np.asarray(values))
    except (TypeError, ValueError, RuntimeError) as error:
        raise CbmlibError(f"{name} must be one array, with rows of equal length.") from error
    if rows is not None and (len(array) != rows or not array.size):
        raise CbmlibError(
            f"{name} has the shape {array.shape}, but there are {rows} labels. "
            "Give one row per label."
        )
    return array


def numbers(name: str, values: Any, rows: int) -> np.ndarray:
    """Return finite floats (rows, columns). Further axes are flattened."""
    array = as_array(name, values, rows)
    try:
        if array.dtype.kind in "cmM":
            raise TypeError(f"it holds {array.dtype}")
        if array.dtype == object:
            array = np.where(pd.isna(array), np.nan, array)
        array = array.astype(float, copy=False).reshape(rows, -1)
    except (TypeError, ValueError) as error:
        raise CbmlibError(f"{name} must be an array of numbers ({error}).") from error
    is_finite = np.isfinite(array).all(1)
    if not is_finite.all():
        raise CbmlibError(
            f"{name} holds NaN or infinite values, first in row {is_finite.argmin()} (from 0). "
            "Drop or fill those rows."
        )
    return array


def class_indices(labels: Any) -> np.ndarray:
    """Return each row's class as a number from 0, in the sorted order of the labels."""
    shape = as_array("labels", labels).shape
    if shape[1:] > (1,):
        raise CbmlibError(
            f"labels need the shape (rows,), not {shape}. Multi-label targets are out of scope."
        )
    y = _one_column("labels", labels)
    if y.dtype.kind == "f" and not (y == y.round()).all():
        raise CbmlibError(
            "labels hold fractions, and regression is out of scope. Give class numbers or names."
        )
    if not len(y):
        raise CbmlibError("labels are empty. Give one for each row.")
    classes, indices = np.unique(y, return_inverse=True)
    if len(classes) < 2:
        raise CbmlibError("labels hold a single class, so nothing can leak. Give two or more.")
    return indices


def group_indices(groups: Any, rows: int) -> np.ndarray | None:
    """Return each row's group as a number from 0, or None if there are no groups."""
    if groups is None:
        return None
    return np.unique(_one_column("groups", groups, rows), return_inverse=True)[1]


def _one_column(name: str, values: Any, rows: int | None = None) -> np.ndarray:
    """Return `values` as an array (rows,) of numbers or text, and refuse a blank among them.

    `name` is what an error calls the values. With `rows`, there must be that many.
    """
    array = as_array(name, values, rows)
    if array.shape[1:] == (1,):
        array = array[:, 0]
    if array.ndim != 1:
        raise CbmlibError(f"{name} must have the shape (rows,), not {array.shape}.")
    if pd.isna(array).any() or (array.dtype.kind == "f" and np.isinf(array).any()):
        raise CbmlibError(f"{name} hold NaN or infinite values. Drop those rows.")
    # Python objects, bytes and strings are all read as text.
    if array.dtype.kind in "OSU":
        array = array.astype(str)
        if np.isin(np.char.strip(array), MISSING).any():
            raise CbmlibError(f"{name} hold NaN or empty text. Drop those rows.")
    return array


def require_one_order(*inputs: Any) -> None:
    """Refuse data frames that hold the same rows in different orders, since position pairs them."""
    indexes = [item.index for item in inputs if isinstance(item, pd.DataFrame | pd.Series)]
    for index in indexes[1:]:
        same_rows = len(index) == len(indexes[0]) and set(index) == set(indexes[0])
        if same_rows and not index.equals(indexes[0]):
            raise CbmlibError(
                "The data frames have the same index in different orders, and rows are paired by "
                "position. Reindex them alike, or pass their values."
            )


def column_names(values: Any, prefix: str, count: int) -> list[str]:
    """Return a data frame's column names, or else `prefix` and a number from 0."""
    values = unwrapped(values)
    if isinstance(values, pd.DataFrame):
        return [str(name) for name in values.columns]
    if isinstance(values, pd.Series) and values.name is not None:
        return [str(values.name)]
    return [f"{prefix}{index}" for index in range(count)]


@dataclass(frozen=True)
class ConceptStates:
    """Each concept's state in each row, counted from 0. A blank is a state too."""

    names: list[str]
    codes: np.ndarray  # (rows, k)
    blank: np.ndarray  # (rows, k)
    soft: dict[str, np.ndarray]  # the scores (rows,) of concepts whose codes only round them

    @classmethod
    def of(cls, concepts: Any, rows: int) -> "ConceptStates":
        array = as_array("concepts", concepts, rows)
        if array.ndim > 2:
            raise CbmlibError(f"concepts must have the shape (rows, k), not {array.shape}.")
        columns = array.reshape(rows, -1).T
        names = column_names(concepts, "c", len(columns))
        if len(set(names)) < len(names):
            raise CbmlibError("Two concepts share a name. Rename one.")
        soft = {}
        codes = np.empty((rows, len(names)), int)
        for position, (name, column) in enumerate(zip(names, columns, strict=True)):
            cells = _tidied(column)
            scores = _soft_scores(name, cells)
            if scores is not None:
                soft[name] = scores
                cells = pd.Series(np.floor(scores + 0.5))
            codes[:, position] = _state_codes(name, cells)
        blank = codes < 0
        if blank.all():
            raise CbmlibError("The concepts are all blank. Give their true values.")
        return cls(names, np.where(blank, codes.max(0) + 1, codes), blank, soft)

    def indicators(self, names: Sequence[str] | None = None) -> np.ndarray:
        """Return a 0/1 column for each state of the named concepts, or one for a pair of states.

        A soft concept gives its scores, and a column that marks its blanks.
        """
        columns = [np.empty((len(self.codes), 0))]
        for name in self.names if names is None else names:
            if name in self.soft:
                scores = self.soft[name]
                columns.append(np.column_stack([np.nan_to_num(scores, nan=0.5), np.isnan(scores)]))
            else:
                codes = self.codes[:, self.names.index(name)]
                states = [1] if codes.max() == 1 else np.arange(codes.max() + 1)
                columns.append(codes[:, None] == states)
        return np.hstack(columns)


def _tidied(column: np.ndarray) -> pd.Series:
    """Return a concept's cells. Text loses its outer spaces and its slips of letter case.

    Text that stands for a missing value becomes a blank. Numbers are left as they are.
    """
    cells = pd.Series(column.astype(str) if column.dtype.kind == "S" else column).infer_objects()
    # NumPy's kinds are "S" for bytes, "U" for strings and "O" for Python objects.
    if cells.dtype.kind not in "OU":
        return cells
    cells = cells.astype("string").str.strip()
    return _without_slips(cells.mask(cells.isin(MISSING)))


def _without_slips(cells: pd.Series) -> pd.Series:
    """Fold letter case, but for words such as AA and aa that are common in several spellings.

    A slip is a rare spelling, such as one Red among many red. A spelling is common if it occurs
    more than twice, and more often than the square root of its word's count or a fifth of that
    count. The words in `YES_NO` (yes, no, true and false) are always folded.

    To merge two states would hide part of the concept, and that part would read as a leak.
    """
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for cell, count in cells.value_counts().items():
        spellings[cell.casefold()][cell] = count
    ambiguous = [
        word
        for word, counts in spellings.items()
        if len(common_spellings(counts)) > 1 and word not in YES_NO
    ]
    folded = cells.str.casefold()
    return folded.mask(folded.isin(ambiguous), cells)


def _soft_scores(name: str, cells: pd.Series) -> np.ndarray | None:
    """Return a concept's scores from 0 to 1, with NaN for a blank, or None if it is not soft.

    It is soft if some cell holds a fraction. An error is raised if it then also holds text, or a
    number outside 0 to 1.
    """
    values = pd.to_numeric(cells, errors="coerce").to_numpy(float, na_value=np.nan)
    known = values[~np.isnan(values)]
    if np.isfinite(known).all() and (known == known.round()).all():
        return None
    if len(known) < cells.count() or ((known < 0) | (known > 1)).any():
        raise CbmlibError(
            f"The concept {name!r} holds fractions or infinite values, and is no score from 0 to "
            "1. Give its true states, or rescale it if people rated it. A vision-language model's "
            "scores are not true concepts on any scale, and leakage cannot be measured against "
            "them. For those, cbmlib.random_control tests whether they beat random directions."
        )
    return values


def _state_codes(name: str, cells: pd.Series) -> np.ndarray:
    """Number a concept's states from 0, in their sorted order, or refuse if they are too many.

    It returns each row's number, which is -1 for a blank.
    """
    codes, states = pd.factorize(cells, sort=True)
    if len(states) > MAX_STATES:
        raise CbmlibError(
            f"The concept {name!r} has {len(states):,} states, and the limit is {MAX_STATES}. "
            "Leave it out, or merge its states."
        )
    return codes


def pattern_ids(rows: np.ndarray) -> np.ndarray:
    """Return a number from 0 for each row, which equal rows share."""
    return np.unique(rows.reshape(len(rows), -1), axis=0, return_inverse=True)[1].ravel()
