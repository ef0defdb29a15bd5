"""Cells as numbers, with a decimal point or a decimal comma."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from cbmlib.errors import CbmlibError
from cbmlib.tables.table import Table, require_cells

GAPS = " '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{RIGHT SINGLE QUOTATION MARK}"
FLAGS = {"true": 1.0, "false": 0.0}
OTHER = {".": ",", ",": "."}


def to_numbers(cells: pd.Series, decimal: str) -> np.ndarray:
    """NaN for a cell that is no number with this decimal mark. Thousands may be set apart."""
    mark, gap = re.escape(decimal), f"[{OTHER[decimal]}{GAPS}]"
    whole = rf"([0-9]+|[1-9][0-9]{{0,2}}({gap}[0-9]{{3}})+)"
    number = rf"[+-]?({whole}({mark}[0-9]*)?|{mark}[0-9]+)([eE][+-]?[0-9]+)?"
    cells = cells.str.replace("\N{MINUS SIGN}", "-")
    valid = cells.str.fullmatch(number).to_numpy(bool)
    digits = cells[valid].str.replace(gap, "", regex=True).str.replace(decimal, ".")
    values = np.full(len(cells), np.nan)
    values[valid] = digits.astype("float64[pyarrow]")
    return values


def read_numbers(table: Table, names: Sequence[str]) -> np.ndarray:
    """Finite floats (rows, columns).

    1,234 and 1.234 can each be read in two ways. The other cells of the column decide, or else
    those of the other columns.
    """
    values, doubtful, shown = np.empty((len(table), len(names)), order="F"), {}, set()
    for index, name in enumerate(names):
        cells = table[name]
        if cells.dtype.kind == "f":
            values[:, index] = cells
        elif cells.iloc[0].lower() in FLAGS:
            values[:, index] = cells.str.lower().map(FLAGS)
        else:
            read = {mark: to_numbers(cells, mark) for mark in OTHER}
            valid = {mark: ~np.isnan(read[mark]) for mark in OTHER}
            marks = {mark for mark, other in OTHER.items() if (valid[mark] & ~valid[other]).any()}
            shown |= marks
            values[:, index] = np.where(valid["."], read["."], read[","])
            if (unsure := valid["."] & valid[","] & (read["."] != read[","])).any():
                doubtful[index] = cells[unsure], unsure, marks
        require_cells(np.isfinite(values[:, index]), cells, table.path, "a finite number")
    for index, (cells, unsure, marks) in doubtful.items():
        values[unsure, index] = to_numbers(cells, _decimal_mark(table, cells, marks or shown))
    return values


def _decimal_mark(table: Table, doubtful: pd.Series, shown: set[str]) -> str:
    if table.decimal or len(shown) == 1:
        return table.decimal or next(iter(shown))
    if not shown and table.points_are_usual and not doubtful.str.contains(",").any():
        return "."
    raise CbmlibError(
        f"Line {doubtful.index[0]} of {table.path} has {doubtful.iloc[0]!r} under "
        f"{doubtful.name!r}, whose mark may set off decimals or thousands. "
        "Name the decimal mark with --decimal . or --decimal ,"
    )
