"""Cells as what they mean: states and numbers, however each was spelt."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from cbmlib.data.spellings import BLANKS, MAX_STATES, YES_NO, common_spellings, spelling_of
from cbmlib.errors import CbmlibError, require_known
from cbmlib.tables.identifiers import holds_names
from cbmlib.tables.table import NO_PLAIN_VALUE, Table, first_of, require_cells

# Among numbers, or among yes and no, these are blanks too. Among other words they are states.
NO_VALUE = frozenset(
    [
        *("-", "--", "---", ".", "..", "...", "??", "\N{EN DASH}", "\N{EM DASH}"),
        *("n.a", "n.d", "n/k", "k.a", "unk", "unknown", "missing", "undefined", "unavailable"),
        *("no data", "no answer", "no value", "don't know", "do not know", "unsure", "refused"),
        *(f"not {word}" for word in ("applicable", "assessed", "available", "done", "evaluated")),
        *(f"not {word}" for word in ("given", "known", "measured", "recorded", "reported")),
        *(
            f"not {word}"
            for word in ("determined", "examined", "specified", "stated", "sure", "tested")
        ),
    ]
)
INITIALS = ({"y": 1.0, "n": 0.0}, {"t": 1.0, "f": 0.0})  # only if the column holds nothing else
TICKS = dict.fromkeys(("x", "present", "positive", "\N{CHECK MARK}", "\N{HEAVY CHECK MARK}"), 1.0)
WORDS = YES_NO | INITIALS[0] | INITIALS[1] | TICKS
UNCERTAIN = "-1"  # as CheXpert writes it. CelebA writes no so.
LETTER_CASES = ("keep", "ignore")
FEW_STATES = 12  # more may be people's names, in a form that is not recognised
GAPS = " '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{RIGHT SINGLE QUOTATION MARK}"
FLAGS = {"true": 1.0, "false": 0.0}
OTHER = {".": ",", ",": "."}
Meanings = dict[str, float | None]  # of a blank, and of -1. None is unknown.


def key_of(cell: str) -> str:
    """Return its spelling without letter case or a whole number's decimals, or "" for a blank."""
    key = spelling_of(cell).casefold()
    number = number_of(key) if "." in key or "," in key else None
    if number is not None and number.is_integer():
        return str(int(number))
    return "" if key in BLANKS else key


def says_no_value(cell: str) -> bool:
    """Say whether a cell is words such as "not available", or [Not_Available]."""
    return key_of(cell.replace("_", " ").strip("[]() ")) in NO_VALUE


def words_for_unknown(keys: set[str]) -> list[str]:
    """Return such keys as "not applicable", if the others are numbers, or yes and no."""
    words = set(filter(says_no_value, keys))
    others = keys - words - {""}
    are_values = all(key in WORDS or number_of(key) is not None for key in others)
    return sorted(words) if are_values and len(others) > 1 else []  # beside ticks, a dash means no


def read_states(table: Table, name: str) -> pd.Series:
    """Return each cell as the commonest spelling of its state, or "" if it is blank.

    A rare Red among red is a slip. Where both are common, as AA and aa may be, the user decides.
    """
    cells = table.text(name)
    require_cells(cells != NO_PLAIN_VALUE, cells, "a word or a number")
    variants: dict[str, Counter[str]] = defaultdict(Counter)
    for cell, count in cells.value_counts().items():
        variants[key_of(cell)][cell] = count
    states, merged = {}, []
    for key, counts in variants.items():
        is_word = key not in ("", *YES_NO) and number_of(key) is None
        keeps_case = is_word and len(counts) > 1 and _keeps_case(table, cells, counts)
        commonest: dict[str, str] = {}
        for cell in counts:
            first = commonest.setdefault(spelling_of(cell) if keeps_case else key, cell)
            states[cell] = first if key and number_of(key) is None else key
            if first != cell and key not in ("", *YES_NO):
                merged.append(f"{cell!r} and {first!r}")
    if merged:  # notes are saved with a model, so they quote nothing that may be a name
        may_be_names = len(variants) > FEW_STATES or holds_names(cells)
        example = "spellings that differ in case or spacing" if may_be_names else merged[0]
        table.notes.append(f"Under {cells.name!r}, {example} were read as one value.")
    return cells.map(states).astype(object)


def _keeps_case(table: Table, cells: pd.Series, counts: Counter[str]) -> bool:
    """Say whether the spellings of one word, with these `counts`, are different states."""
    if table.letter_case is not None:
        return require_known("--letter-case", table.letter_case, LETTER_CASES) == "keep"
    common = common_spellings(counts)
    if len(common) > 1:
        raise CbmlibError(
            f"The column {cells.name!r} has {' and '.join(map(repr, common[:3]))}, and each is "
            "common. Give --letter-case keep if they are different values, or else "
            "--letter-case ignore."
        )
    return False


def read_classes(table: Table, name: str, role: str) -> pd.Series:
    """Return states that may not be blank, such as groups. Letter case never parts them."""
    states = read_states(replace(table, letter_case="ignore"), name)
    require_cells(states != "", table.text(name), f"{role} (NA and the like count as blank)")
    return states


def ordered(states: pd.Series) -> list[str]:
    """Return the distinct states but the blank: numbers by size, then words."""
    distinct = {state: number_of(state) for state in set(states) - {""}}
    return sorted(distinct, key=lambda s: (distinct[s] is None, distinct[s] or 0, key_of(s), s))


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
    """Return finite floats (rows, columns), with NaN for a blank if `blanks` are allowed.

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
            others = table.text(name)[~fine].unique()
            empty = [cell for cell in others if not key_of(cell) or says_no_value(cell)]
            is_blank = table.text(name).isin(empty).to_numpy()
            fix = "Write numbers, empty the unknown cells, or leave the column out."
            require_cells(fine | (is_blank & blanks), cells, "a finite number", fix)
    chosen: dict[str, str] = {}
    for index, (cells, unsure, marks) in doubtful.items():
        decimal = _decimal_mark(table, cells, marks, shown)
        values[unsure, index] = _to_numbers(cells, decimal)
        chosen |= {mark: decimal for mark in OTHER if cells.str.contains(mark, regex=False).any()}
    table.marks.update(chosen | table.marks)
    return values


def _decimal_mark(
    table: Table, doubtful: pd.Series, in_column: set[str], in_table: set[str]
) -> str:
    """Choose the decimal mark, by those that the other cells of the column or the table show."""
    mark = "," if doubtful.str.contains(",").any() else "."
    if table.decimal and in_column == {OTHER[table.decimal]}:
        raise CbmlibError(
            f"{first_of(doubtful)}, whose other cells have the decimal mark {in_column.pop()!r} "
            f"and not {table.decimal!r}. Change --decimal, or save the table with one mark."
        )
    if table.decimal or len(in_column) == 1:
        return table.decimal or in_column.pop()
    if mark in table.marks:
        note = f"In numbers such as 1{mark}234, the mark sets off thousands, as it did in training."
        if table.marks[mark] != mark and note not in table.notes:
            table.notes.append(note)
        return table.marks[mark]
    if len(in_table) == 1:
        return next(iter(in_table))
    if not in_table and table.points_are_usual and mark == ".":
        return "."
    raise CbmlibError(
        f"{first_of(doubtful)}, whose mark may set off decimals or thousands. "
        "Name the decimal mark with --decimal . or --decimal ,"
    )


def _to_numbers(cells: pd.Series, decimal: str) -> np.ndarray:
    """Read numbers with this decimal mark and any thousands set apart. Other cells are NaN."""
    mark, gap = re.escape(decimal), f"[{OTHER[decimal]}{GAPS}]"
    whole = rf"([0-9]+|[1-9][0-9]{{0,2}}({gap}[0-9]{{3}})+)"
    number = rf"[+-]?({whole}({mark}[0-9]*)?|{mark}[0-9]+)([eE][+-]?[0-9]+)?"
    cells = cells.str.replace("\N{MINUS SIGN}", "-")
    valid = cells.str.fullmatch(number).to_numpy(bool)
    digits = cells[valid].str.replace(gap, "", regex=True).str.replace(decimal, ".")
    values = np.full(len(cells), np.nan)
    values[valid] = digits.astype("float64[pyarrow]")
    return values
