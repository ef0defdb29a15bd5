"""Cells as what they mean: labels, groups, concepts and numbers, however each was spelt."""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np
import pandas as pd

from cbmlib.errors import CbmlibError
from cbmlib.tables.table import Table, require_cells

# As spreadsheets, pandas, R and SQL write an empty cell.
BLANKS = ("", "na", "nan", "n/a", "#n/a", "#nv", "<na>", "null", "?")
YES_NO = {"1": 1.0, "yes": 1.0, "true": 1.0, "0": 0.0, "no": 0.0, "false": 0.0}
INITIALS = ({"y": 1.0, "n": 0.0}, {"t": 1.0, "f": 0.0})  # only if the column holds nothing else
MAX_STATES = 100
STRAY_SHARE = 0.02  # in a column of yes and no, a rarer word is a slip and not a third state
GAPS = " '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{RIGHT SINGLE QUOTATION MARK}"
FLAGS = {"true": 1.0, "false": 0.0}
OTHER = {".": ",", ",": "."}


def key_of(cell: str) -> str:
    """What is left without letter case, stray spaces or a whole number's decimals; "" if blank."""
    key = " ".join(unicodedata.normalize("NFKC", cell).split()).casefold()
    number = _number(key) if "." in key or "," in key else None
    if number is not None and number.is_integer():
        return str(int(number))
    return "" if key in BLANKS else key


def _read_states(table: Table, name: str) -> pd.Series:
    """Each cell as the commonest spelling of its state, or "" if it is blank."""
    cells, spelling, states = table.text(name), {"": ""}, {}
    commonest: dict[str, str] = {}
    merged = []
    for cell in cells.value_counts().index:
        key = key_of(cell)
        states[cell] = spelling.setdefault(key, key if _number(key) is not None else cell)
        if commonest.setdefault(key, cell) != cell and key not in ("", *YES_NO):
            merged.append(f"{cell!r} and {commonest[key]!r}")
    if merged:
        table.notes.append(f"Under {cells.name!r}, {merged[0]} were read as one value.")
    return cells.map(states).astype(object)


def read_classes(table: Table, name: str, role: str) -> pd.Series:
    """States that may not be blank."""
    states = _read_states(table, name)
    require_cells(
        states != "", table.text(name), table.path, f"{role} (NA and the like count as blank)"
    )
    return states


def read_labels(table: Table, name: str) -> pd.Series:
    labels = read_classes(table, name, "a class")
    if len(lone := labels.drop_duplicates(keep=False)):
        table.notes.append(f"These classes have one row each, and may be slips: {list(lone[:5])}.")
    return labels


def ordered(states: pd.Series) -> list[str]:
    """The distinct states but the blank: numbers by size, then words."""
    distinct = {state: _number(state) for state in set(states) - {""}}
    return sorted(distinct, key=lambda s: (distinct[s] is None, distinct[s] or 0, key_of(s)))


def read_concept(table: Table, name: str) -> pd.Series:
    """Floats 0, 1 and NaN for a column of yes and no. Otherwise its states, with "" for a blank."""
    cells, states = table.text(name), _read_states(table, name)
    keys = states.map({state: key_of(state) for state in set(states)})
    distinct = set(keys) - {""}
    if not distinct:
        raise CbmlibError(f"The concept {name!r} is blank in every row. Leave it out.")
    if len(distinct) == 1:
        table.notes.append(
            f"The concept {name!r} has one value. If a blank means no, write 0 there."
        )
    for words in (YES_NO, *INITIALS):
        if distinct <= words.keys():
            return keys.map(words).astype(float)

    numbers = {key: number for key in distinct if (number := _number(key)) is not None}
    fractions = [key for key, number in numbers.items() if not number.is_integer()]
    rule = "a concept's true value (0, 1, yes, no or a category) and not a probability"
    require_cells(~keys.isin(fractions), cells, table.path, rule)
    usual = keys.isin([*YES_NO, ""])
    strays = 1 if distinct == numbers.keys() else max(1, STRAY_SHARE * len(keys))
    if {YES_NO.get(key) for key in distinct} >= {0, 1} and (~usual).sum() <= strays:
        require_cells(usual, cells, table.path, "yes or no like the rest of its column, or blank")
    require_few(table, name, len(distinct))
    listed = ", ".join(map(repr, ordered(states)[:8])) + ", ..." * (len(distinct) > 8)
    table.notes.append(f"The concept {name!r} was read as {len(distinct)} categories: {listed}.")
    return states


def require_few(table: Table, name: str, states: int) -> None:
    if states > min(MAX_STATES, len(table) // 2):
        raise CbmlibError(
            f"The column {name!r} has {states:,} different values, too many for categories "
            f"({MAX_STATES} at most, with two rows each). Leave it out, or merge values."
        )


def _number(key: str) -> float | None:
    try:
        number = float(key.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        return None
    return None if "_" in key or number != number else number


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
            read = {mark: _to_numbers(cells, mark) for mark in OTHER}
            valid = {mark: ~np.isnan(read[mark]) for mark in OTHER}
            marks = {mark for mark, other in OTHER.items() if (valid[mark] & ~valid[other]).any()}
            shown |= marks
            values[:, index] = np.where(valid["."], read["."], read[","])
            if (unsure := valid["."] & valid[","] & (read["."] != read[","])).any():
                doubtful[index] = cells[unsure], unsure, marks
        require_cells(np.isfinite(values[:, index]), cells, table.path, "a finite number")
    for index, (cells, unsure, marks) in doubtful.items():
        values[unsure, index] = _to_numbers(cells, _decimal_mark(table, cells, marks or shown))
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
