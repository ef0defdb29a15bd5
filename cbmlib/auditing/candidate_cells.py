"""The candidates that a user passes to an audit, checked and made into one data frame."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pandas as pd

from cbmlib.data.arrays import unwrapped
from cbmlib.data.spellings import BLANKS
from cbmlib.errors import CbmlibError
from cbmlib.measures.candidates import FEW_LEVELS, MAX_LEVELS


def candidate_frame(candidates: Any, rows: int, concepts: Collection[str]) -> pd.DataFrame:
    """Return a column of floats or of text for each candidate, with NaN or None for a blank."""
    frame = _as_frame(candidates)
    if len(frame) != rows:
        raise CbmlibError(
            f"candidates has {len(frame):,} rows, but {rows:,} are audited. Give one for each, in "
            "their order, with NaN where a row was not annotated. For a table that is split for "
            "you, name the columns in from_table(candidates=)."
        )
    names = [str(name) for name in frame.columns]
    if len(set(names)) < len(names):
        raise CbmlibError("Two candidates share a name. Rename one.")
    if taken := [name for name in names if name in concepts]:
        raise CbmlibError(f"The candidate {taken[0]!r} is a concept already. Leave it out.")
    frame = frame.reset_index(drop=True).set_axis(names, axis=1)
    return pd.DataFrame({name: _numbers_or_text(frame[name]) for name in names}, frame.index)


def _as_frame(candidates: Any) -> pd.DataFrame:
    """Return a frame, a series, a dict of columns or an array as a frame."""
    candidates = unwrapped(candidates)
    listed = [candidates] if isinstance(candidates, str) else candidates
    if isinstance(listed, list | tuple) and len(listed) < 50 and all(map(np.isscalar, listed)):
        raise CbmlibError(
            "candidates must be the columns themselves, such as frame[['site', 'size']], and not "
            "their names. Names go in from_table(candidates=)."
        )
    try:
        if isinstance(candidates, Mapping):
            columns = {name: unwrapped(cells) for name, cells in candidates.items()}
            frame = pd.DataFrame(columns)
        else:
            frame = pd.DataFrame(candidates)
    except (TypeError, ValueError) as error:
        raise CbmlibError(
            f"candidates must be a data frame, or columns of equal length ({error})."
        ) from error
    is_unnamed = isinstance(frame.columns, pd.RangeIndex) and not hasattr(candidates, "columns")
    return frame.add_prefix("candidate") if is_unnamed else frame


def _numbers_or_text(cells: pd.Series) -> pd.Series:
    """Return floats if each cell that is not blank is a number or a time, and otherwise text."""
    cells = cells.infer_objects()
    if cells.dtype.kind in "mM":
        return cells.rank()  # only the order of a number counts
    if cells.dtype.kind in "biuf":
        numbers = cells.astype(float)
    else:
        text = cells.astype(object).map(_as_text, na_action="ignore").astype(object)
        numbers = pd.to_numeric(text, errors="coerce").astype(float)
        words = text[numbers.isna()].dropna()
        if len(words) and numbers.nunique() > max(MAX_LEVELS, words.nunique()):
            raise CbmlibError(
                f"The candidate {cells.name!r} has {words.iloc[0]!r} among its numbers, in row "
                f"{words.index[0]} (from 0). Write a number there, or NaN."
            )
        if words.nunique() > FEW_LEVELS and len(words) == text.count():
            times = pd.to_datetime(text, format="ISO8601", errors="coerce", utc=True)
            if times.count() == len(words):
                return times.rank()
        if len(words) or isinstance(cells.dtype, pd.CategoricalDtype):
            return text
    if np.isinf(numbers).any():
        raise CbmlibError(f"The candidate {cells.name!r} holds infinite values. Write NaN there.")
    return numbers


def _as_text(cell: Any) -> str | None:
    """Return a cell as text without outer spaces, or None if it spells a blank."""
    text = (cell.decode(errors="replace") if isinstance(cell, bytes) else str(cell)).strip()
    return None if text.casefold() in BLANKS else text
