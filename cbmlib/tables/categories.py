"""Cells as states: labels, groups and concepts, however each was spelt."""

import unicodedata

import pandas as pd

from cbmlib.errors import CbmlibError
from cbmlib.tables.table import Table, require_cells

# As spreadsheets, pandas, R and SQL write an empty cell.
BLANKS = ("", "na", "nan", "n/a", "#n/a", "#nv", "<na>", "null", "?")
YES_NO = {"1": 1.0, "yes": 1.0, "true": 1.0, "0": 0.0, "no": 0.0, "false": 0.0}
INITIALS = ({"y": 1.0, "n": 0.0}, {"t": 1.0, "f": 0.0})  # only if the column holds nothing else
MAX_STATES = 100
STRAY_SHARE = 0.02  # in a column of yes and no, a rarer word is a slip and not a third state


def key_of(cell: str) -> str:
    """What is left without letter case, stray spaces or a whole number's decimals; "" if blank."""
    key = " ".join(unicodedata.normalize("NFKC", cell).split()).casefold()
    number = _number(key) if "." in key or "," in key else None
    if number is not None and number.is_integer():
        return str(int(number))
    return "" if key in BLANKS else key


def read_states(table: Table, name: str) -> pd.Series:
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
    states = read_states(table, name)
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
    cells, states = table.text(name), read_states(table, name)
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
