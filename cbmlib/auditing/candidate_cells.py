"""The candidates that a user passes to an audit, checked and made into one data frame."""

import re
import warnings
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from cbmlib.data.arrays import unwrapped
from cbmlib.data.no_value import says_no_value
from cbmlib.data.spellings import BLANKS, spelling_of
from cbmlib.errors import CbmlibError
from cbmlib.measures.candidates import FEW_LEVELS, MAX_LEVELS, as_columns, repeats_label

DASH = re.compile(r"[-\N{EN DASH}\N{EM DASH}]+")
CLOCK_FORMATS = ("%H:%M", "%H:%M:%S", "%I:%M %p")


def pandas_parts(candidates: Any) -> list[pd.DataFrame | pd.Series]:
    """Return the frame that the candidates are, or the series among them: all that has an index."""
    parts = candidates.values() if isinstance(candidates, Mapping) else [candidates]
    return [part for part in parts if isinstance(part, pd.DataFrame | pd.Series)]


def require_unshuffled(candidates: Any) -> None:
    """Refuse an index of row numbers out of order, for a split that has no index to compare."""
    for part in pandas_parts(candidates):
        index = part.index
        is_range = index.dtype.kind in "iu" and index.max() - index.min() + 1 == len(index)
        if is_range and not index.is_monotonic_increasing:
            raise CbmlibError(
                "The candidates' index is shuffled, and rows are paired by position. Call "
                "sort_index() on them, or reset_index(drop=True) if they are in the split's order."
            )


def require_no_label(frame: pd.DataFrame | None, y: np.ndarray) -> None:
    """Refuse a candidate that is the labels `y` under other names."""
    if frame is not None and (copies := [name for name in frame if repeats_label(frame[name], y)]):
        raise CbmlibError(
            f"The candidate {copies[0]!r} matches the labels one to one. Leave it out. If it is "
            "something else, such as the site, only rows in which the two differ can test it."
        )


def candidate_frame(candidates: Any, rows: int, concepts: Collection[str]) -> pd.DataFrame:
    """Return a column of floats or of text for each candidate, with NaN or None for a blank."""
    frame = _as_frame(candidates, rows)
    names = [str(name) for name in frame.columns]
    if len(set(names)) < len(names):
        raise CbmlibError("Two candidates share a name. Rename one.")
    if taken := [name for name in names if name in concepts]:
        raise CbmlibError(f"The candidate {taken[0]!r} is a concept already. Leave it out.")
    frame = frame.set_axis(names, axis=1)
    return pd.DataFrame({name: _numbers_or_text(frame[name]) for name in names}, frame.index)


def _as_frame(candidates: Any, rows: int) -> pd.DataFrame:
    """Return a frame, a series, a dict of columns or an array as a frame, pairing by position."""
    candidates = unwrapped(candidates)
    listed = [candidates] if isinstance(candidates, str) else candidates
    if isinstance(listed, list | tuple) and len(listed) < 50 and all(map(np.isscalar, listed)):
        raise CbmlibError(
            "candidates must be the columns themselves, such as frame[['site', 'size']], and not "
            "their names. Names go in from_table(candidates=)."
        )
    try:
        if isinstance(candidates, Mapping):
            columns = {
                name: _by_position(pd.Series(unwrapped(cells)), rows, f"The candidate {name!r}")
                for name, cells in candidates.items()
            }
            frame = pd.DataFrame(columns)
        else:
            frame = _by_position(pd.DataFrame(candidates), rows, "candidates")
    except CbmlibError:
        raise
    except (TypeError, ValueError) as error:
        raise CbmlibError(
            f"candidates must be a data frame, or columns of equal length ({error})."
        ) from error
    is_unnamed = isinstance(frame.columns, pd.RangeIndex) and not hasattr(candidates, "columns")
    return frame.add_prefix("candidate") if is_unnamed else frame


def _by_position(cells: Any, rows: int, subject: str) -> Any:
    """Return a frame or a series of that many `rows` without its index, which pandas would sort."""
    if len(cells) != rows:
        raise CbmlibError(
            f"{subject} has {len(cells):,} rows, but {rows:,} are audited. Give one for each, in "
            "their order, with NaN where a row was not annotated, as pilot.reindex(frame.index) "
            "does. For a table that is split for you, name the columns in from_table(candidates=)."
        )
    return cells.reset_index(drop=True)


def _numbers_or_text(cells: pd.Series) -> pd.Series:
    """Return floats if each cell that is not blank is a number or a time, and otherwise text."""
    cells = cells.infer_objects()
    if cells.dtype.kind in "mM":
        return _ranks(cells)
    if cells.dtype.kind in "biuf":
        numbers = cells.astype(float)
    else:
        text = _without_blanks(cells.astype(object).map(_as_text, na_action="ignore"))
        numbers = pd.to_numeric(text, errors="coerce").astype(float)
        words = text[numbers.isna()].dropna()
        if len(words) and numbers.nunique() > max(MAX_LEVELS, words.nunique()):
            raise CbmlibError(
                f"The candidate {cells.name!r} has {words.iloc[0]!r} among its numbers, in row "
                f"{words.index[0]} (from 0). Write a number there, or NaN."
            )
        if words.nunique() > FEW_LEVELS and len(words) == text.count():
            ordered = _amounts_or_times(words)
            if ordered is not None:
                return _ranks(ordered).reindex(cells.index)
        if len(words) or isinstance(cells.dtype, pd.CategoricalDtype):
            return text
    if np.isinf(numbers).any():
        raise CbmlibError(f"The candidate {cells.name!r} holds infinite values. Write NaN there.")
    return numbers


def _as_text(cell: Any) -> str:
    """Return a cell as text without outer spaces."""
    return (cell.decode(errors="replace") if isinstance(cell, bytes) else str(cell)).strip()


def _without_blanks(text: pd.Series) -> pd.Series:
    """Return the text with NaN for each blank, and for such words as "unknown".

    A dash is a blank too, but beside a plus or a single other value, such as a tick, it means no.
    """
    spellings = {cell: spelling_of(cell).casefold() for cell in text.dropna().unique()}
    values = {cell for cell in spellings if not (spellings[cell] in BLANKS or says_no_value(cell))}
    if len(values) == 1 or any(set(cell) == {"+"} for cell in values):
        values |= {cell for cell in spellings if DASH.fullmatch(spellings[cell])}
    return text.astype(object).where(text.isin(values))


def _amounts_or_times(words: pd.Series) -> pd.Series | None:
    """Return the words as times or percentages, or None unless all are such, in one clear order.

    Words that repeat enough to be a category stay one, unless they are ISO dates.
    """
    if (times := _as_times(words, "ISO8601")) is not None:
        return times
    if as_columns(words, np.arange(len(words))).size:
        return None
    percentages = pd.to_numeric(words.str.removesuffix("%").str.strip(), errors="coerce")
    if percentages.notna().all():
        return percentages
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # pandas warns if the day cannot be where it was asked for
        guesses = [
            guess_datetime_format(word, dayfirst=is_day_first)
            for word in words.iloc[:20]  # one alone may mislead: May is its own short form
            for is_day_first in (False, True)
        ]
    formats = {*filter(None, guesses), *CLOCK_FORMATS}
    readings = [times for form in formats if (times := _as_times(words, form)) is not None]
    return readings[0] if len(readings) == 1 else None


def _as_times(words: pd.Series, form: str) -> pd.Series | None:
    """Return the words as times of that format, or None if any is not."""
    times = pd.to_datetime(words, format=form, errors="coerce", utc=True)
    return times if times.notna().all() else None


def _ranks(values: pd.Series) -> pd.Series:
    """Return the values' ranks, since only the order of a number counts."""
    # Whole numbers that never repeat would be taken for a count of the rows.
    return values.rank() - (0.5 if values.dropna().is_unique else 0)
