"""Which of a table's rows train, validate and test."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from cbmlib.data.base import Raw, places_in_class
from cbmlib.data.copies import equal_rows, linked, repeats_of
from cbmlib.data.images import Images
from cbmlib.data.thumbnails import Thumbnails
from cbmlib.errors import CbmlibError
from cbmlib.tables import Table
from cbmlib.tables.cells import read_states
from cbmlib.tables.given_splits import given_splits
from cbmlib.tables.hidden_groups import GroupSearch
from cbmlib.tables.table import holds_images, require_cells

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

    `roles` lists the table's columns by their use, such as "split" and "group". Without a group,
    an unused column that looks like one is an error, unless `no_group` says that it is none.
    """
    group = next(iter(roles["group"]), None)
    if group is not None and no_group:
        raise CbmlibError("--group and --no-group contradict each other. Leave one out.")
    groups = np.arange(len(y)) if group is None else _read_groups(table, group)
    chosen = given_splits(table, next(iter(roles["split"]), None))
    if chosen is not None:
        _require_whole_groups(chosen, groups)
    names = None if chosen is None else chosen.to_numpy(object, copy=True)

    inputs = Thumbnails.of(x) if isinstance(x, Images) else x
    repeats = repeats_of(inputs)
    if group is None and not no_group:
        kept_together = [repeats] if names is None else [repeats, pd.factorize(names)[0]]
        suspect = GroupSearch(inputs, y, kept_together).group_among(_unused(table, roles))
        if suspect is not None:
            raise CbmlibError(_question_on_group(suspect, has_splits=names is not None))

    if copies := len(y) - len(set(repeats)):
        table.notes.append(
            f"{copies:,} rows repeat the input of another. Repeats stay in one split, and count "
            "as one in intervals."
        )
    elif isinstance(x, np.ndarray) and (different := len(set(equal_rows(x)))) < len(x):
        table.notes.append(
            f"The features take only {different:,} different combinations, so test rows can have "
            "the inputs of training rows."
        )
    units = linked(groups, repeats)
    names = split_names(names, y, units, repeats, seed, table.notes)
    return names, units if copies or group is not None else None


def _read_groups(table: Table, column: str) -> np.ndarray:
    """Return a number for each row's group. A row whose group is blank is a group by itself."""
    states = read_states(replace(table, letter_case="ignore"), column)
    groups = pd.factorize(states)[0]
    is_blank = (states == "").to_numpy()
    if is_blank.all():
        raise CbmlibError(f"The column {column!r} is blank in every row. Change --group.")
    if blanks := int(is_blank.sum()):
        groups[is_blank] = len(groups) + np.arange(blanks)
        table.notes.append(f"{blanks:,} rows are blank under {column!r}. Each is its own group.")
    return groups


def _require_whole_groups(splits: pd.Series, groups: np.ndarray) -> None:
    _, first, group = np.unique(groups, return_index=True, return_inverse=True)
    names = splits.to_numpy(object)
    fix = "Move each group into one split, or give no splits, so that whole groups are dealt out."
    rule = "the split of the first row of its group"
    require_cells(names == names[first][group], splits, rule, fix)


def _unused(table: Table, roles: dict[str, list[str]]) -> Iterator[pd.Series]:
    """Yield the named columns that have no role."""
    used = {name for names in roles.values() for name in names}
    for position, name in enumerate(table.header.spellings()):
        if name and name not in used and not holds_images(table.cells[position]):
            yield table.cells[position].rename(name)


def _question_on_group(column: str, has_splits: bool) -> str:
    if has_splits:
        fix = f"Move each group into one split, or drop your splits and give --group {column!r}"
    else:
        fix = f"Keep them together with --group {column!r}"
    return (
        f"Rows that share a value of {column!r} have much closer inputs than other rows, as one "
        f"patient's do. The splits would part them, and the test score would be too high. {fix}. "
        "If the rows are independent, say so with --no-group."
    )


def split_names(
    chosen: np.ndarray | None,
    y: np.ndarray,
    units: np.ndarray,
    repeats: np.ndarray,
    seed: int,
    notes: list[str],
) -> np.ndarray:
    """Return each row's split: as the user has `chosen`, or at random. No input is in two."""
    names = dealt(y, units, SHARES, seed) if chosen is None else chosen
    if chosen is not None:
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
            fix = "Give more rows, in more groups" if chosen is None else "Mark more"
            different = len(set(repeats))
            cause = f", of which only {different:,} differ" if different < len(y) else ""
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
    """Deal out each class's units in the `shares`. Its first unit goes to the first split."""
    _, first, unit = np.unique(units, return_index=True, return_inverse=True)
    strata = y[first]
    if len(first) < len(y):  # a class that leads only a few groups cannot be shared out alone
        strata = np.where(np.bincount(strata)[strata] < FEW_GROUPS, -1, strata)
    position = places_in_class(strata, np.random.default_rng(seed))
    part = np.digitize(position, np.cumsum(list(shares.values()))[:-1])
    return np.array(list(shares), object)[part[unit]]
