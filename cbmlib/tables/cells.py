"""Cells as what they mean: states and numbers, however each was spelt.

- A cell's key is the text that all spellings of its value share. A blank's key is "".
- A state is one of the values of a category, such as red.
- A mark is a point or a comma in a number. It sets off either the decimals or the thousands.

`table.notes` tells the user how anything surprising was read. `require_cells` takes a mask of the
valid cells, and raises at the first other one with its file and line.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from cbmlib.data.no_value import says_no_value
from cbmlib.data.spellings import BLANKS, YES_NO, common_spellings, spelling_of
from cbmlib.errors import CbmlibError, require_known
from cbmlib.tables.identifiers import holds_names
from cbmlib.tables.table import NO_PLAIN_VALUE, TEXT, Table, as_text, describe_first, require_cells

INITIALS = ({"y": 1.0, "n": 0.0}, {"t": 1.0, "f": 0.0})  # only if the column holds nothing else
TICKS = dict.fromkeys(("x", "present", "positive", "\N{CHECK MARK}", "\N{HEAVY CHECK MARK}"), 1.0)
FLAGS = YES_NO | INITIALS[0] | INITIALS[1] | TICKS  # every key that can mean yes or no
UNCERTAIN = "-1"  # as CheXpert writes it. CelebA writes no so.
FEW_STATES = 12  # more may be people's names, in a form that is not recognised
OTHER_MARK = {".": ",", ",": "."}
THOUSANDS_GAPS = " '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{RIGHT SINGLE QUOTATION MARK}"
Meanings = dict[str, float | None]  # by key, such as a blank's or that of -1. None is unknown.


def key_of(cell: str) -> str:
    """Return what all spellings of the cell's value share, or "" for a blank.

    A key has no letter case, and a whole number's has no decimals.
    """
    key = spelling_of(cell).casefold()
    number = number_of(key) if "." in key or "," in key else None
    if number is not None and number.is_integer():
        return str(int(number))
    return "" if key in BLANKS else key


def number_of(key: str) -> float | None:
    """Return the number that a key spells with either decimal mark, or None if it is a word."""
    try:
        number = float(key.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        return None
    return None if "_" in key or number != number else number  # Python would take 1_000 and nan


def words_for_unknown(keys: set[str]) -> list[str]:
    """Return such keys as "not applicable", if the others are numbers, or yes and no."""
    words = set(filter(says_no_value, keys))
    others = keys - words - {""}
    are_values = all(key in FLAGS or number_of(key) is not None for key in others)
    return sorted(words) if are_values and len(others) > 1 else []  # beside ticks, a dash means no


def read_states(table: Table, name: str) -> pd.Series:
    """Return each cell as the commonest spelling of its state, or "" if it is blank.

    A rare Red among red is a slip. Where both are common, as AA and aa may be, the user decides.
    """
    cells = table.text(name)
    require_cells(cells != NO_PLAIN_VALUE, cells, "a word or a number")
    counts_by_key: dict[str, Counter[str]] = defaultdict(Counter)
    for cell, count in cells.value_counts().items():  # the commonest first
        counts_by_key[key_of(cell)][cell] = count
    states = {}
    merged = []
    for key, counts in counts_by_key.items():
        _require_no_thousands(cells.name, key, counts)
        is_word = key != "" and number_of(key) is None
        is_flag = key in ("", *YES_NO)
        keeps_case = is_word and not is_flag and _keeps_case(table, cells.name, counts)
        commonest: dict[str, str] = {}
        for cell in counts:
            usual = commonest.setdefault(spelling_of(cell) if keeps_case else key, cell)
            states[cell] = usual if is_word else key
            if usual != cell and not is_flag:
                merged.append(f"{cell!r} and {usual!r}")
    if merged:  # notes are saved with a model, so they quote nothing that may be a name
        may_be_names = len(counts_by_key) > FEW_STATES or holds_names(cells)
        example = "spellings that differ in case or spacing" if may_be_names else merged[0]
        table.notes.append(f"Under {cells.name!r}, {example} were read as one value.")
    return cells.map(states).astype(object)


def _require_no_thousands(column: str, key: str, counts: Counter[str]) -> None:
    """Stop if 1 and 1,000 would become one state, since the second may mean a thousand.

    `counts` holds the column's spellings that share this `key`. Both of those get the key 1,
    because a key reads either mark as a decimal mark.
    """
    thousands = [cell for cell in counts if re.fullmatch(r"-?[1-9]\d{0,2}[.,]000", cell.strip())]
    if thousands and key in map(str.strip, counts):
        raise CbmlibError(
            f"The column {column!r} has both {key} and {thousands[0]}, which may or may not be "
            f"one value. Write the second as {key} or as {key}000."
        )


def _keeps_case(table: Table, column: str, counts: Counter[str]) -> bool:
    """Say whether the spellings of one word, such as AA and aa, are different states.

    `counts` says how often each occurs. The user's --letter-case decides, if it was given.
    Otherwise a rare spelling is a slip, and two common ones raise an error that asks for that
    option.
    """
    if len(counts) == 1:
        return False
    if table.letter_case is not None:
        return require_known("--letter-case", table.letter_case, ("keep", "ignore")) == "keep"
    common = common_spellings(counts)
    if len(common) > 1:
        raise CbmlibError(
            f"The column {column!r} has {' and '.join(map(repr, common[:3]))}, and each is "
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

    def rank(state: str) -> tuple[bool, float, str, str]:
        number = number_of(state)
        return number is None, number or 0, key_of(state), state

    return sorted(set(states) - {""}, key=rank)


def read_numbers(table: Table, names: Sequence[str], blanks: bool = False) -> np.ndarray:
    """Return finite floats (rows, columns), with NaN for a blank if `blanks` are allowed.

    1,234 and 1.234 can each be read in two ways. The other cells of the column decide, or else
    those of the other columns. The choice is recorded in `table.marks`.
    """
    values = np.empty((len(table), len(names)), order="F")
    undecided = []
    table_marks: set[str] = set()
    for column, name in zip(values.T, names, strict=True):
        cells = table[name]
        if cells.dtype.kind == "f":
            column[:] = cells
        else:
            column[:], is_ambiguous, column_marks = _with_either_mark(as_text(cells))
            table_marks |= column_marks
            if is_ambiguous.any():
                undecided.append((column, is_ambiguous, cells[is_ambiguous], column_marks))
        _require_finite(column, cells, blanks)

    chosen: dict[str, str] = {}
    for column, is_ambiguous, cells, column_marks in undecided:
        decimal = _decimal_mark(table, cells, column_marks, table_marks)
        column[is_ambiguous] = _to_numbers(cells, decimal)
        chosen |= {mark: decimal for mark in ".," if cells.str.contains(mark, regex=False).any()}
    table.marks.update(chosen | table.marks)
    return values


def count_numbers(cells: Sequence[str]) -> int:
    """Count the cells that `read_numbers` can read, with one decimal mark or the other."""
    return int(np.isfinite(_with_either_mark(pd.Series(cells, dtype=TEXT))[0]).sum())


def _with_either_mark(cells: pd.Series) -> tuple[np.ndarray, np.ndarray, set[str]]:
    """Read the cells with a decimal point, or else with a decimal comma.

    Return the numbers, a mask of the cells that the two marks read differently, and the marks that
    some cell can only be read with. A column without any number may hold true and false.
    """
    by_point = _to_numbers(cells, ".")
    by_comma = _to_numbers(cells, ",")
    fits_point = ~np.isnan(by_point)
    fits_comma = ~np.isnan(by_comma)
    numbers = np.where(fits_point, by_point, by_comma)
    if np.isnan(numbers).all():
        numbers[:] = cells.str.lower().map({"true": 1.0, "false": 0.0})
    needs = {".": fits_point & ~fits_comma, ",": fits_comma & ~fits_point}
    is_ambiguous = fits_point & fits_comma & (by_point != by_comma)
    return numbers, is_ambiguous, {mark for mark in needs if needs[mark].any()}


def _to_numbers(cells: pd.Series, decimal: str) -> np.ndarray:
    """Read numbers with this decimal mark and any thousands set apart. Other cells are NaN."""
    mark = re.escape(decimal)
    gap = f"[{OTHER_MARK[decimal]}{THOUSANDS_GAPS}]"
    whole = rf"([0-9]+|[1-9][0-9]{{0,2}}({gap}[0-9]{{3}})+)"
    number = rf"[+-]?({whole}({mark}[0-9]*)?|{mark}[0-9]+)([eE][+-]?[0-9]+)?"
    cells = cells.str.replace("\N{MINUS SIGN}", "-")
    is_number = cells.str.fullmatch(number).to_numpy(bool)
    digits = cells[is_number].str.replace(gap, "", regex=True).str.replace(decimal, ".")
    values = np.full(len(cells), np.nan)
    values[is_number] = digits.astype("float64[pyarrow]")
    return values


def _require_finite(numbers: np.ndarray, cells: pd.Series, allows_blanks: bool) -> None:
    """Raise at the first cell that gave no finite number, unless it is a blank that is allowed.

    `numbers` holds what each of the `cells` was read as. Words such as "not available" count as
    blanks.
    """
    is_valid = np.isfinite(numbers)
    if is_valid.all():
        return
    if allows_blanks:
        texts = as_text(cells[~is_valid])
        blanks = [text for text in texts.unique() if not key_of(text) or says_no_value(text)]
        is_valid[~is_valid] = texts.isin(blanks)
    fix = "Write numbers, empty the unknown cells, or leave the column out."
    require_cells(is_valid, cells, "a finite number", fix)


def _decimal_mark(
    table: Table, ambiguous: pd.Series, column_marks: set[str], table_marks: set[str]
) -> str:
    """Choose the decimal mark for `ambiguous` cells such as 1,234, or raise to ask the user.

    The two sets hold the decimal marks that other cells need, in the column and in the whole table.
    The first of these that gives an answer decides:

    - the user's --decimal (`table.decimal`), which is an error if the column contradicts it;
    - the column's other cells;
    - how the model's training table was read (`table.marks`, from the mark in such a cell to the
      decimal mark). If the mark set off thousands there, a note says so;
    - the other columns;
    - custom, by which a point sets off decimals unless semicolons part the file's cells
      (`table.points_are_usual`).
    """
    if table.decimal and column_marks == {OTHER_MARK[table.decimal]}:
        raise CbmlibError(
            f"{describe_first(ambiguous)}, whose other cells have the decimal mark "
            f"{OTHER_MARK[table.decimal]!r} and not {table.decimal!r}. Change --decimal, or save "
            "the table with one mark."
        )
    if table.decimal or len(column_marks) == 1:
        return table.decimal or min(column_marks)
    mark = "," if ambiguous.str.contains(",").any() else "."
    if mark in table.marks:
        note = f"In numbers such as 1{mark}234, the mark sets off thousands, as it did in training."
        if table.marks[mark] != mark and note not in table.notes:
            table.notes.append(note)
        return table.marks[mark]
    if len(table_marks) == 1:
        return min(table_marks)
    if not table_marks and table.points_are_usual and mark == ".":
        return "."
    raise CbmlibError(
        f"{describe_first(ambiguous)}, whose mark may set off decimals or thousands. "
        "Name the decimal mark with --decimal . or --decimal ,"
    )
