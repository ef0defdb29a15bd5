"""Which of a table's rows train, validate and test."""

import numpy as np
import pandas as pd

from cbmlib.data.base import Raw, places_in_class
from cbmlib.data.copies import linked, repeats_of
from cbmlib.errors import CbmlibError
from cbmlib.tables import Table
from cbmlib.tables.cells import key_of, read_classes
from cbmlib.tables.sources import SPLITS
from cbmlib.tables.table import SPLIT_OF_FILE, require_cells

SHARES = {"train": 0.65, "val": 0.15, "test": 0.2}
LEFT_OUT = "left out"
FEW_GROUPS = 5


def split_rows(
    table: Table,
    x: np.ndarray | Raw,
    y: np.ndarray,
    roles: dict[str, list[str]],
    no_group: bool,
    seed: int,
) -> tuple[np.ndarray, np.ndarray | None]:
    """Return each row's split, and its group if any rows belong together.

    `roles` lists the table's columns by their use, such as "split" and "group".
    """
    split = next(iter(roles["split"]), None)
    group = next(iter(roles["group"]), None)
    groups = np.arange(len(y))
    if group is not None:
        groups = pd.factorize(read_classes(table, group, "a group"))[0]
    names = _given_splits(table, split, groups)
    repeats = repeats_of(x)
    units = linked(groups, repeats)
    if copies := len(y) - len(set(repeats)):
        table.notes.append(
            f"{copies:,} rows repeat the input of another. Repeats stay in one split, and count "
            "as one in intervals."
        )
    elif isinstance(x, np.ndarray) and (apart := len({row.tobytes() for row in x})) < len(x):
        table.notes.append(
            f"The features take only {apart} different combinations, so the test rows have the "
            "inputs of training rows."
        )
    names = split_names(names, y, units, repeats, seed, table.notes)
    return names, units if copies or group is not None else None


def _given_splits(table: Table, column: str | None, groups: np.ndarray) -> np.ndarray | None:
    """Each row's split, as a column or the name of its file says."""
    if column is not None:
        cells = table.text(column)
        keys, words = cells.map(key_of), SPLITS
        if set(keys) == {"0", "1", "2"} and (keys == "0").mean() > 0.5:  # as CelebA writes them
            words = dict(zip("012", SHARES, strict=True))
            table.notes.append(
                f"Under {cells.name!r}, 0, 1 and 2 were read as train, val and test."
            )
        names = keys.map(words).fillna("").to_numpy(object, copy=True)
        require_cells(names != "", cells, "train, val or test")
    elif SPLIT_OF_FILE in table.cells:
        cells = table.cells[SPLIT_OF_FILE].rename("its file's split")
        if "" in (names := cells.to_numpy(object, copy=True)):
            raise CbmlibError(
                f"Some rows of {cells.index[list(names).index('')][0]} lie in no file or folder "
                "that is named train, val or test, as the others do. Rename it."
            )
    else:
        return None
    _, first, unit = np.unique(groups, return_index=True, return_inverse=True)
    require_cells(names == names[first][unit], cells, "the split of the first row of its group")
    return names


def split_names(
    given: np.ndarray | None,
    y: np.ndarray,
    units: np.ndarray,
    repeats: np.ndarray,
    seed: int,
    notes: list[str],
) -> np.ndarray:
    """Each row's split: as `given`, or at random. No input is ever in two."""
    names = dealt(y, units, SHARES, seed) if given is None else given
    if given is not None:
        if "test" not in names and "val" in names:
            names[names == "val"] = "test"
            notes.append("No row is marked test, so the validation rows served as such.")
        for kept in ("test", "val"):
            names[np.isin(repeats, repeats[names == kept]) & (names != kept)] = LEFT_OUT
        if count := int((names == LEFT_OUT).sum()):
            notes.append(f"{count:,} rows were left out, since a later split has the same input.")
        if "val" not in names and (train := names == "train").any():
            names[train] = dealt(y[train], units[train], {"train": 0.8, "val": 0.2}, seed)
            notes.append("No row is marked val, so a fifth of the training rows served.")
    for name in SHARES:
        if (count := int((names == name).sum())) < 2:
            fix = "Give more rows, in more groups" if given is None else "Mark more"
            apart = len(set(repeats))
            cause = f", of which only {apart:,} differ" * (apart < len(y))
            raise CbmlibError(
                f"{count} rows are too few for the {name} split. {fix}; there are "
                f"{len(y):,}{cause}."
            )
    if len(set(y[names == "train"])) < 2:
        raise CbmlibError("The training rows hold a single class. Give two or more.")
    if set(y[names == "train"]).isdisjoint(y[names == "test"]):
        raise CbmlibError(
            "No test row has a class of the training rows. If the test labels are hidden, leave "
            "those rows out."
        )
    return names


def dealt(y: np.ndarray, units: np.ndarray, shares: dict[str, float], seed: int) -> np.ndarray:
    """Each class's units in the given shares. A class's first unit goes to the first split."""
    _, first, unit = np.unique(units, return_index=True, return_inverse=True)
    strata = y[first]
    if len(first) < len(y):  # a class that leads only a few groups cannot be shared out alone
        strata = np.where(np.bincount(strata)[strata] < FEW_GROUPS, -1, strata)
    position = places_in_class(strata, np.random.default_rng(seed))
    part = np.digitize(position, np.cumsum(list(shares.values()))[:-1])
    return np.array(list(shares), object)[part[unit]]
