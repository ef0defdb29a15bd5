"""The splits that a user has chosen, by a column or by the names of files.

A cell's key (`key_of`) is the text that all spellings of its value share. `SPLITS` maps words such
as "dev" to train, val or test. `YES_NO` maps 1, yes and true to 1, and 0, no and false to 0. A code
is a key that is a whole number, or a yes or no, and `code_counts` says how many rows have each.
"""

import pandas as pd

from cbmlib.data.spellings import YES_NO
from cbmlib.errors import CbmlibError
from cbmlib.tables.cells import key_of
from cbmlib.tables.name_hints import SPLITS, splits_named_in, words_of
from cbmlib.tables.table import SPLIT_OF_FILE, Table, require_cells


def given_splits(table: Table, column: str | None) -> pd.Series | None:
    """Return each row's split, by file and line, or None if the user has chosen none."""
    if column is not None:
        return _from_column(table.text(column), table.notes)
    if SPLIT_OF_FILE not in table.cells:
        return None
    splits = table.cells[SPLIT_OF_FILE].rename("its file's split")
    if len(unnamed := splits[splits == ""]):
        raise CbmlibError(
            f"Some rows of {unnamed.index[0][0]} lie in no file or folder that is named train, "
            "val or test, as the others do. Rename it."
        )
    return splits


def _from_column(cells: pd.Series, notes: list[str]) -> pd.Series:
    """Return each cell's split. A cell is a word for it, or a code whose meaning is plain.

    How the codes were read is added to `notes`. A cell that gives no split raises an error.
    """
    keys = cells.map({cell: key_of(cell) for cell in cells.unique()})
    counts = keys.value_counts().sort_index()
    code_counts = {key: count for key, count in counts.items() if key.isdigit() or key in YES_NO}
    meanings = _flag_meanings(code_counts, cells.name) or _number_meanings(code_counts, cells.name)
    if meanings:
        listed = ", ".join(f"{code} as {split}" for code, split in meanings.items())
        notes.append(f"Under {cells.name!r}, the splits were read so: {listed}.")
    splits = keys.map(SPLITS | meanings)
    fix = (
        "Write the splits out, as with pandas: "
        f"rows[{cells.name!r}] = rows[{cells.name!r}].replace({{0: 'train', 1: 'val', 2: 'test'}})"
        ", with your own codes."
    )
    require_cells(splits.notna(), cells, "train, val or test", fix)
    return splits


def _flag_meanings(code_counts: dict[str, int], column: str) -> dict[str, str]:
    """Map each yes and no to a split, if the column's name has one split, as is_train has.

    Yes is that split. No is test beside train, and train beside the others. The result is empty if
    the name is negated, as not_test is, or if some code is neither yes nor no.
    """
    named = splits_named_in(column)
    is_negated = not {"no", "not", "non"}.isdisjoint(words_of(column).split())
    if len(named) != 1 or is_negated or not code_counts.keys() <= YES_NO.keys():
        return {}
    marked = named.pop()
    unmarked = "test" if marked == "train" else "train"
    return {code: marked if YES_NO[code] else unmarked for code in code_counts}


def _number_meanings(code_counts: dict[str, int], column: str) -> dict[str, str]:
    """Map three numbers to train, val and test, if the splits' sizes bear that order out.

    Otherwise the result is empty. `code_counts` must be in rising order of the codes. The folds of
    a cross-validation are numbered too, but they are about equally large. So the first split must
    hold most of the rows, or be 1.5 times the second in a column that is not named for folds.
    """
    codes = list(code_counts)
    if codes not in (["0", "1", "2"], ["1", "2", "3"]):
        return {}
    train, val, test = code_counts.values()
    is_plausible = train > val + test or (train >= 1.5 * val and "fold" not in words_of(column))
    # From 1, some datasets count train, test, val. Then the second is the larger of the two.
    may_be_swapped = codes[0] == "1" and val > 1.25 * test
    if not is_plausible or may_be_swapped:
        return {}
    return dict(zip(codes, ("train", "val", "test"), strict=True))
