"""A second table's columns beside the rows that they belong to.

A key is a cell by which rows are matched, such as an id. A row's partner is the row of the second
table that has the same key.
"""

from itertools import product

import numpy as np
import pandas as pd

from cbmlib.data.spellings import spelling_of
from cbmlib.errors import CbmlibError
from cbmlib.tables.cells import key_of, number_of
from cbmlib.tables.column_names import plain
from cbmlib.tables.paths import image_id, names_images
from cbmlib.tables.table import Table, as_text, holds_images, require_cells


def joined(table: Table, other: Table, on: str | None) -> Table:
    """Add the columns of `other`, matched by COLUMN or COLUMN=OTHER, or by whichever fit.

    A row that has no partner there is left out.
    """
    other = other.rows(~other.cells.duplicated().to_numpy())
    if on is None:
        left, right = _matching_columns(table, other)
    elif assignment := table.header.assigned(on):
        left = table.header.spellings[assignment[0]]
        right = assignment[1].strip()
    else:
        left = right = on
    keys = table.text(left)
    other_keys = other.text(right)
    partners = partners_of(keys, other_keys)
    if partners is None:
        _refuse_long_form(other, other_keys.name)
        is_repeat = other_keys.map(key_of).duplicated()
        require_cells(~is_repeat, other_keys, "unlike every other line's", "Change --on.")
    assert partners is not None
    has_partner = partners >= 0
    if not has_partner.any():
        require_cells(has_partner, keys, f"in {other.path}", "Change --on.")

    note = f"{other.path} was joined by {keys.name!r} and its {other_keys.name!r}."
    if lost := (~has_partner).sum():
        note += f" {lost:,} of {len(table):,} rows have no partner there, and were left out."
    table.notes.extend([*other.notes, note])
    return side_by_side(table.rows(has_partner), other.rows(partners[has_partner]), other_keys.name)


def partners_of(keys: pd.Series, other_keys: pd.Series) -> np.ndarray | None:
    """Return each key's position among the other keys, or -1. Return None if those repeat.

    The keys are compared as states, as spelt, or as images' ids, whichever pairs the most.
    """
    candidates = []
    for normalise in (key_of, spelling_of, lambda key: image_id(key_of(key))):
        # A blank gets a key of its own, which nothing matches.
        index = pd.Index([normalise(key) or f"\0{row}" for row, key in enumerate(other_keys)])
        if index.is_unique:
            candidates.append(index.get_indexer(keys.map(normalise)))
    return max(candidates, key=lambda partners: (partners >= 0).sum(), default=None)


def side_by_side(table: Table, other: Table, key: str = "") -> Table:
    """Add the columns of `other`, whose rows are in the same order, but for those that repeat.

    Its column `key` repeats one of the same name however its cells are spelt.
    """
    columns = []
    for position, name in enumerate(other.header.names):
        cells = other.column_at(position)
        is_repeat = any(
            name == key or np.array_equal(as_text(table.cells[namesake]), as_text(cells))
            for namesake in table.header.named(name)
        )
        if name and not is_repeat:
            columns.append(cells)
    return table.with_columns(columns)


def _matching_columns(table: Table, other: Table) -> tuple[str, str]:
    """Return the names of the key columns in `table` and in `other`: the two that pair most rows.

    A column of `other` is tried if it has more different values than half its rows. Columns of
    numbers are tried only if they have the same name, or against a column of image files. Raise if
    no two columns fit, or if another two give over 5% of the rows a different partner.
    """
    lefts = _text_columns(table)
    rights = [cells for cells in _text_columns(other) if cells.nunique() > len(other) / 2]
    pairings = {}
    for right, left in product(rights, lefts):
        has_same_name = plain(left.name) == plain(right.name) and right.name in other.header.names
        are_words = number_of(left.iloc[0]) is None and number_of(right.iloc[0]) is None
        if has_same_name or are_words or names_images(left):
            partners = partners_of(left, right)
            if partners is not None and (partners >= 0).any():
                pairings[left.name, right.name] = partners
    if pairings:
        best = max(pairings, key=lambda pair: (pairings[pair] >= 0).sum())
        # A running number would pair every row, and wrongly.
        conflicts = [(rows >= 0) & (rows != pairings[best]) for rows in pairings.values()]
        if np.mean(conflicts, axis=1).max() <= 0.05:
            return best
    # A shared column whose values mostly repeat may be the key of a table in long form.
    for name in filter(table.header.named, other.header.names):
        if other.text(name).duplicated().mean() >= 0.5:
            _refuse_long_form(other, name)
    raise CbmlibError(
        f"Cannot tell which columns match the rows of {table.path} to those of {other.path}. "
        "Name them with --on COLUMN, or --on COLUMN=OTHER."
    )


def _text_columns(table: Table) -> list[pd.Series]:
    """Return as text each column that has a name and holds no images."""
    columns = [table[name] for name in table.header.spellings if name]
    return [as_text(cells) for cells in columns if not holds_images(cells)]


def _refuse_long_form(table: Table, key: str) -> None:
    """Raise if the table is in long form, with a row for each value of `key` and each attribute.

    Such a table has rows like (image 1, wing colour, red), where a join needs one row for each
    image. A column may hold the attributes if its values recur, but never with the same key. The
    error gives a line of Python that pivots the table.
    """
    names = [name for name in table.header.names if name and name != key]
    for attribute in sorted(names, key=lambda name: table.text(name).nunique()):
        attributes = table.text(attribute)
        pairs = pd.MultiIndex.from_arrays([table.text(key), attributes])
        if attributes.nunique() <= len(table) / 2 and pairs.is_unique:
            reshape = f"pandas.crosstab(rows[{key!r}], rows[{attribute!r}])"
            if values := [name for name in names if name != attribute]:
                reshape = f"rows.pivot(index={key!r}, columns={attribute!r}, values={values[0]!r})"
            raise CbmlibError(
                f"{table.path} is in long form, with a row for each {key!r} and {attribute!r}. "
                f"Pivot it to one row for each {key!r}, in Python: rows = pandas.read_csv(path); "
                f"{reshape}.to_csv('wide.csv')"
            )
