"""Which of a table's rows train, validate and test.

A group is a set of rows that must lie in one split, such as a patient's. `roles` lists the names of
the table's columns by their use, such as "label" or "features". `table.notes` tells the user how
anything surprising was read.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
import pandas as pd

from cbmlib.data.base import Raw, places_in_class
from cbmlib.data.copies import equal_rows, linked, repeats_of
from cbmlib.data.images import Images
from cbmlib.data.thumbnails import Thumbnails
from cbmlib.errors import CbmlibError
from cbmlib.tables.cells import read_states
from cbmlib.tables.given_splits import given_splits
from cbmlib.tables.hidden_groups import GroupSearch
from cbmlib.tables.table import Table, holds_images, require_cells

SHARES = {"train": 0.65, "val": 0.15, "test": 0.2}
LEFT_OUT = "left out"
FEW_GROUPS = 5  # a class that leads fewer groups cannot be shared out alone


def split_rows(
    table: Table,
    x: np.ndarray | Raw,
    y: np.ndarray,
    roles: Mapping[str, list[str]],
    *,
    no_group: bool,
    seed: int,
) -> tuple[np.ndarray, np.ndarray | None]:
    """Return each row's split, and its group if any rows belong together.

    `roles` lists the table's columns by their use, such as "split" and "group". Without a group,
    an unused column that looks like one is an error, unless `no_group` says that it is none.
    """
    has_groups = bool(roles["group"])
    if has_groups and no_group:
        raise CbmlibError("--group and --no-group contradict each other. Leave one out.")
    groups = _read_groups(table, roles["group"][0]) if has_groups else np.arange(len(y))
    chosen = given_splits(table, roles["split"][0] if roles["split"] else None)
    if chosen is not None:
        _require_whole_groups(chosen, groups)

    inputs = Thumbnails.of(x) if isinstance(x, Images) else x
    repeats = repeats_of(inputs)
    if not has_groups and not no_group:
        kept_together = [repeats] if chosen is None else [repeats, pd.factorize(chosen)[0]]
        if suspect := GroupSearch(inputs, y, kept_together).group_among(_unused(table, roles)):
            raise _hidden_group_error(suspect, has_splits=chosen is not None)
    copies = len(y) - len(set(repeats))
    if copies:
        table.notes.append(
            f"{copies:,} rows repeat the input of another. Repeats stay in one split, and count "
            "as one in intervals."
        )
    elif isinstance(x, np.ndarray) and (different := len(set(equal_rows(x)))) < len(x):
        table.notes.append(
            f"The features take only {different:,} different combinations, so test rows can have "
            "the inputs of training rows."
        )

    units = linked(groups, repeats)  # rows that must lie in one split share a unit
    if chosen is None:
        splits = dealt(y, units, SHARES, seed)
    else:
        splits = _without_shared_inputs(chosen, repeats, table.notes)
        is_train = splits == "train"
        if "val" not in splits and is_train.any():
            splits[is_train] = dealt(y[is_train], units[is_train], {"train": 0.8, "val": 0.2}, seed)
            table.notes.append("No row is marked val, so a fifth of the training rows served.")
    fix = "Give more rows, in more groups" if chosen is None else "Mark more"
    _require_usable(splits, y, copies, fix)
    return splits, units if copies or has_groups else None


def _read_groups(table: Table, column: str) -> np.ndarray:
    """Return a number for each row's group. A row whose group is blank is a group by itself.

    Cells that differ only in spelling or letter case are one group. A note counts the blanks.
    """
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
    """Raise at the first row that lies in another split than the first row of its group."""
    first_splits = splits.groupby(groups).transform("first")
    fix = "Move each group into one split, or give no splits, so that whole groups are dealt out."
    rule = "the split of the first row of its group"
    require_cells(splits == first_splits, splits, rule, fix)


def _unused(table: Table, roles: Mapping[str, list[str]]) -> Iterator[pd.Series]:
    """Yield the columns that have a name, no role and no images. Any of them may be a group."""
    used = set().union(*roles.values())
    for position, name in enumerate(table.header.spellings):
        if name and name not in used and not holds_images(table.cells[position]):
            yield table.column_at(position)


def _hidden_group_error(column: str, has_splits: bool) -> CbmlibError:
    """Return the error that asks whether the rows that share a value of `column` are a group."""
    if has_splits:
        fix = f"Move each group into one split, or drop your splits and give --group {column!r}"
    else:
        fix = f"Keep them together with --group {column!r}"
    return CbmlibError(
        f"Rows that share a value of {column!r} have much closer inputs than other rows, as one "
        f"patient's do. The splits would part them, and the test score would be too high. {fix}. "
        "If the rows are independent, say so with --no-group."
    )


def _without_shared_inputs(chosen: pd.Series, repeats: np.ndarray, notes: list[str]) -> np.ndarray:
    """Return the user's splits, in which a row is `LEFT_OUT` if a later split has its input.

    The order is train, val, test, so that no model is scored on an input that it has seen. Copies
    of one input share a number in `repeats`. Without test rows, the validation rows become the test
    rows. Both changes are added to `notes`.
    """
    splits = chosen.to_numpy(object, copy=True)
    if "test" not in splits and "val" in splits:
        splits[splits == "val"] = "test"
        notes.append("No row is marked test, so the validation rows served as such.")
    for later in ("test", "val"):
        has_its_input = np.isin(repeats, repeats[splits == later])
        splits[has_its_input & (splits != later)] = LEFT_OUT
    if count := (splits == LEFT_OUT).sum():
        notes.append(f"{count:,} rows were left out, since a later split has the same input.")
    return splits


def _require_usable(splits: np.ndarray, y: np.ndarray, copies: int, fix: str) -> None:
    """Raise unless each split has two rows, and training has two classes and one that is tested.

    `y` has each row's class. The other two serve the message: `copies` counts the rows that repeat
    another's input, and `fix` says how to get more rows into a split.
    """
    for name in SHARES:
        if (count := (splits == name).sum()) < 2:
            cause = f", of which only {len(y) - copies:,} differ" if copies else ""
            raise CbmlibError(
                f"{count} rows are too few for the {name} split. {fix}; there are "
                f"{len(y):,}{cause}."
            )
    trained_classes = set(y[splits == "train"])
    if len(trained_classes) < 2:
        raise CbmlibError("The training rows hold a single class. Give two or more.")
    if trained_classes.isdisjoint(y[splits == "test"]):
        raise CbmlibError(
            "No test row has a class of the training rows. If the test labels are hidden, leave "
            "those rows out."
        )


def dealt(y: np.ndarray, units: np.ndarray, shares: dict[str, float], seed: int) -> np.ndarray:
    """Return each row's split, with each class's `units` dealt out at random in the `shares`.

    A unit has the class of its first row, and each class's first unit goes to the first split.
    """
    _, first_rows, unit_of_row = np.unique(units, return_index=True, return_inverse=True)
    strata = y[first_rows]
    if len(first_rows) < len(y):
        strata = np.where(np.bincount(strata)[strata] < FEW_GROUPS, -1, strata)
    places = places_in_class(strata, np.random.default_rng(seed))  # from 0 to 1
    split_of_unit = np.digitize(places, np.cumsum(list(shares.values()))[:-1])
    return np.array(list(shares), object)[split_of_unit[unit_of_row]]
