"""Which rows of a table are for training, for validation and for the test."""

import numpy as np

from cbmlib.data.base import places_in_class
from cbmlib.errors import CbmlibError
from cbmlib.tables import Table
from cbmlib.tables.categories import key_of
from cbmlib.tables.table import require_cells

SHARES = {"train": 0.65, "val": 0.15, "test": 0.2}
FEW_GROUPS = 5
WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validate", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def split_names(
    table: Table, column: str | None, y: np.ndarray, groups: np.ndarray | None, seed: int
) -> np.ndarray:
    """Each row's split: as `column` says, or at random. A group is never parted."""
    units = np.arange(len(y)) if groups is None else groups
    if column is None:
        names = _dealt(y, units, SHARES, seed)
    else:
        cells = table.text(column)
        names = np.array([WORDS.get(key_of(cell), "") for cell in cells], object)
        require_cells(names != "", cells, table.path, "train, val or test")
        _, first, unit = np.unique(units, return_index=True, return_inverse=True)
        rule = "the split of the first row of its group"
        require_cells(names == names[first][unit], cells, table.path, rule)
        if "val" not in names and (train := names == "train").any():
            names[train] = _dealt(y[train], units[train], {"train": 0.8, "val": 0.2}, seed)
            table.notes.append("No row is marked val, so a fifth of the training rows served.")
    for name in SHARES:
        if (count := int((names == name).sum())) < 2:
            fix = f"Mark more under {column!r}." if column else "Give more rows, in more groups."
            raise CbmlibError(f"{count} rows are too few for the {name} split. {fix}")
    if len(set(y[names == "train"])) < 2:
        raise CbmlibError("The training rows hold a single class. Give two or more.")
    return names


def _dealt(y: np.ndarray, units: np.ndarray, shares: dict[str, float], seed: int) -> np.ndarray:
    """Each class's units in the given shares. A class's first unit goes to the first split."""
    _, first, unit = np.unique(units, return_index=True, return_inverse=True)
    strata = y[first]
    if len(first) < len(y):  # a class that leads only a few groups cannot be shared out alone
        strata = np.where(np.bincount(strata)[strata] < FEW_GROUPS, -1, strata)
    position = places_in_class(strata, np.random.default_rng(seed))
    part = np.digitize(position, np.cumsum(list(shares.values()))[:-1])
    return np.array(list(shares), object)[part[unit]]
