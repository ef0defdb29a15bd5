"""The splits that a user has chosen, by a column or by the names of files."""

import re

import pandas as pd

from cbmlib.errors import CbmlibError
from cbmlib.tables import Table
from cbmlib.tables.cells import YES_NO, key_of
from cbmlib.tables.sources import SPLITS
from cbmlib.tables.table import SPLIT_OF_FILE, require_cells


def given_splits(table: Table, column: str | None) -> pd.Series | None:
    """Return each row's split, by file and line, or None if the user has chosen none."""
    if column is not None:
        return _from_column(table.text(column), table.notes)
    if SPLIT_OF_FILE not in table.cells:
        return None
    names = table.cells[SPLIT_OF_FILE].rename("its file's split")
    if len(unnamed := names[names == ""]):
        raise CbmlibError(
            f"Some rows of {unnamed.index[0][0]} lie in no file or folder that is named train, "
            "val or test, as the others do. Rename it."
        )
    return names


def _from_column(cells: pd.Series, notes: list[str]) -> pd.Series:
    keys = cells.map({cell: key_of(cell) for cell in cells.unique()})
    counts = keys.value_counts().sort_index()
    counts = counts.loc[[key.isdigit() or key in YES_NO for key in counts.index]]  # of the codes
    title = re.findall(r"[a-z]+", re.sub(r"(?=[A-Z][a-z])", " ", str(cells.name)).lower())
    codes = _flags(counts, title) or _numbered(counts, title)
    if codes:
        meanings = ", ".join(f"{code} as {name}" for code, name in codes.items())
        notes.append(f"Under {cells.name!r}, the splits were read so: {meanings}.")
    names = keys.map(SPLITS | codes)
    fix = (
        "Write the splits out, as with pandas: "
        f"rows[{cells.name!r}] = rows[{cells.name!r}].replace({{0: 'train', 1: 'val', 2: 'test'}})"
        ", with your own codes."
    )
    require_cells(names.notna(), cells, "train, val or test", fix)
    return names


def _flags(counts: pd.Series, title: list[str]) -> dict[str, str]:
    """Read yes and no under a title that names one split, such as is_training_image."""
    named = {SPLITS[word] for word in title if word in SPLITS}
    is_negated = not {"no", "not", "non"}.isdisjoint(title)
    if len(named) != 1 or is_negated or not set(counts.index) <= set(YES_NO):
        return {}
    marked = named.pop()
    unmarked = "test" if marked == "train" else "train"
    return {key: marked if YES_NO[key] else unmarked for key in counts.index}


def _numbered(counts: pd.Series, title: list[str]) -> dict[str, str]:
    """Read three numbers in the order train, val, test, where the splits' sizes bear that out.

    The folds of a cross-validation are numbered too, but they are about equally large.
    """
    codes = list(counts.index)
    if codes not in (["0", "1", "2"], ["1", "2", "3"]):
        return {}
    train, val, test = counts
    is_plausible = train > val + test or (train >= 1.5 * val and "fold" not in title)
    # From 1, some datasets count train, test, val. Then the second is the larger of the two.
    may_be_swapped = codes[0] == "1" and val > 1.25 * test
    if not is_plausible or may_be_swapped:
        return {}
    return dict(zip(codes, ("train", "val", "test"), strict=True))
