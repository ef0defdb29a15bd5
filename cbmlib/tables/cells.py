"""Cells as what they mean: states and numbers, however each was spelt."""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np
import pandas as pd

from cbmlib.errors import CbmlibError
from cbmlib.tables.table import NO_PLAIN_VALUE, Table, first_of, require_cells

# As spreadsheets, pandas, R and SQL write an empty cell.
BLANKS = ("", "na", "nan", "n/a", "#n/a", "#nv", "<na>", "null", "?")
YES_NO = {"1": 1.0, "yes": 1.0, "true": 1.0, "0": 0.0, "no": 0.0, "false": 0.0}
INITIALS = ({"y": 1.0, "n": 0.0}, {"t": 1.0, "f": 0.0})  # only if the column holds nothing else
MAX_STATES = 100
GAPS = " '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{RIGHT SINGLE QUOTATION MARK}"
FLAGS = {"true": 1.0, "false": 0.0}
OTHER = {".": ",", ",": "."}


def key_of(cell: str) -> str:
    """What is left without letter case, stray spaces, a full stop or a whole number's decimals.

    It is "" for a blank.
    """
    key = " ".join(unicodedata.normalize("NFKC", cell).split()).casefold()
    key = re.sub(r"(?<=[^\W\d])\.$", "", key).replace("\N{MINUS SIGN}", "-")
    number = number_of(key) if "." in key or "," in key else None
    if number is not None and number.is_integer():
        return str(int(number))
    return "" if key in BLANKS else key


def read_states(table: Table, name: str) -> pd.Series:
    """Each cell as the commonest spelling of its state, or "" if it is blank."""
    cells, spelling, states = table.text(name), {"": ""}, {}
    require_cells(cells != NO_PLAIN_VALUE, cells, "a word or a number")
    commonest: dict[str, str] = {}
    merged = []
    for cell in cells.value_counts().index:
        key = key_of(cell)
        states[cell] = spelling.setdefault(key, key if number_of(key) is not None else cell)
        if commonest.setdefault(key, cell) != cell and key not in ("", *YES_NO):
            merged.append(f"{cell!r} and {commonest[key]!r}")
    if merged:
        table.notes.append(f"Under {cells.name!r}, {merged[0]} were read as one value.")
    return cells.map(states).astype(object)


def read_classes(table: Table, name: str, role: str) -> pd.Series:
    """States that may not be blank."""
    states = read_states(table, name)
    require_cells(states != "", table.text(name), f"{role} (NA and the like count as blank)")
    return states


def ordered(states: pd.Series) -> list[str]:
    """The distinct states but the blank: numbers by size, then words."""
    distinct = {state: number_of(state) for state in set(states) - {""}}
    return sorted(distinct, key=lambda s: (distinct[s] is None, distinct[s] or 0, key_of(s)))


def require_few(table: Table, name: str, states: int) -> None:
    if states > min(MAX_STATES, len(table) // 2):
        raise CbmlibError(
            f"The column {name!r} has {states:,} different values, too many for categories "
            f"({MAX_STATES} at most, with two rows each). Leave it out, or merge values."
        )


def number_of(key: str) -> float | None:
    try:
        number = float(key.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        return None
    return None if "_" in key or number != number else number


def read_numbers(table: Table, names: Sequence[str], blanks: bool = False) -> np.ndarray:
    """Finite floats (rows, columns), and NaN for a blank if `blanks` are allowed.

    1,234 and 1.234 can each be read in two ways. The other cells of the column decide, or else
    those of the other columns.
    """
    values, doubtful, shown = np.empty((len(table), len(names)), order="F"), {}, set()
    for index, name in enumerate(names):
        cells = table[name]
        if cells.dtype.kind == "f":
            values[:, index] = cells
        else:
            cells = table.text(name)
            read = {mark: _to_numbers(cells, mark) for mark in OTHER}
            valid = {mark: ~np.isnan(read[mark]) for mark in OTHER}
            marks = {mark for mark, other in OTHER.items() if (valid[mark] & ~valid[other]).any()}
            shown |= marks
            values[:, index] = np.where(valid["."], read["."], read[","])
            if not (valid["."] | valid[","]).any():
                values[:, index] = cells.str.lower().map(FLAGS)
            if (unsure := valid["."] & valid[","] & (read["."] != read[","])).any():
                doubtful[index] = cells[unsure], unsure, marks
        if not (fine := np.isfinite(values[:, index])).all():
            is_blank = table.text(name).str.lower().isin(BLANKS).to_numpy()
            require_cells(fine | (is_blank & blanks), cells, "a finite number")
    chosen: dict[str, str] = {}
    for index, (cells, unsure, marks) in doubtful.items():
        decimal = _decimal_mark(table, cells, marks, shown)
        values[unsure, index] = _to_numbers(cells, decimal)
        chosen |= {mark: decimal for mark in OTHER if cells.str.contains(mark, regex=False).any()}
    table.marks.update(chosen | table.marks)
    return values


def _decimal_mark(table: Table, doubtful: pd.Series, own: set[str], shown: set[str]) -> str:
    """`own` are the decimal marks that the column's other cells show, and `shown` the table's."""
    mark = "," if doubtful.str.contains(",").any() else "."
    if table.decimal and own == {OTHER[table.decimal]}:
        raise CbmlibError(
            f"{first_of(doubtful)}, whose other cells have the decimal mark {own.pop()!r} and not "
            f"{table.decimal!r}. Change --decimal, or save the table with one mark."
        )
    if table.decimal or len(own) == 1:
        return table.decimal or own.pop()
    if mark in table.marks:
        note = f"In numbers such as 1{mark}234, the mark sets off thousands, as it did in training."
        if table.marks[mark] != mark and note not in table.notes:
            table.notes.append(note)
        return table.marks[mark]
    if len(shown) == 1:
        return next(iter(shown))
    if not shown and table.points_are_usual and mark == ".":
        return "."
    raise CbmlibError(
        f"{first_of(doubtful)}, whose mark may set off decimals or thousands. "
        "Name the decimal mark with --decimal . or --decimal ,"
    )


def _to_numbers(cells: pd.Series, decimal: str) -> np.ndarray:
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
