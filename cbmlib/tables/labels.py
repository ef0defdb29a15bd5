"""A table's label: one class for each row, from one column or from a tick in one of several.

- A cell's key (`key_of`) is the text that all spellings of its value share. A blank's key is "".
- `FLAGS` maps each key that can mean yes or no, such as "true" or the tick "x", to 1 or 0.
- `UNCERTAIN` is the key -1, by which some datasets mean uncertain and others mean no.
- `meanings` holds the user's --blank and --uncertain. It maps "" and -1 to 1 (yes), 0 (no) or None
  (unknown), and has no entry for an option that was not given.

`require_cells` takes a mask of the valid cells, and raises at the first other one with its file and
line. `table.notes` tells the user how anything surprising was read.
"""

from dataclasses import replace

import numpy as np
import pandas as pd

from cbmlib.errors import CbmlibError
from cbmlib.tables.cells import (
    FLAGS,
    UNCERTAIN,
    Meanings,
    key_of,
    number_of,
    ordered,
    read_states,
    words_for_unknown,
)
from cbmlib.tables.column_names import Header
from cbmlib.tables.findings import PUNCTUATION, parts_findings
from cbmlib.tables.table import TEXT, Table, require_cells

MANY_NUMBERS = 12  # a label with so many different ones may be a measurement


def labelled(
    table: Table, name: str, meanings: Meanings, fewest: int = 0
) -> tuple[Table, pd.Series]:
    """Return the rows whose class is known, and their classes. `name` may match several columns."""
    if not table.header.named(name) and len(tick_columns := table.names(name)) > 1:
        table = _with_ticked_class(table, tick_columns, name, meanings)
    labels = _read_labels(table, name, meanings)
    is_known = (labels != "").to_numpy()
    if unknown := (~is_known).sum():
        table.notes.append(f"{unknown:,} rows were left out, since their class is unknown.")
        table = table.rows(is_known)
        labels = labels[is_known]
    if len(table) < fewest:
        raise CbmlibError(f"{len(table)} rows are too few to train on. Give {fewest} or more.")
    _check_classes(name, labels, table.notes)
    return table, labels


def _read_labels(table: Table, name: str, meanings: Meanings) -> pd.Series:
    """Return each row's class, or "" where the user says that it is unknown.

    A class is named by its commonest spelling (`read_states`). Among numbers, or yes and no, words
    such as "not available" count as blanks. A blank that `meanings` does not explain is an error.
    """
    states = read_states(table, name)
    keys = states.map({state: key_of(state) for state in set(states)})
    is_blank = keys.isin(["", *words_for_unknown(set(keys))])
    labels = states.mask(is_blank, "")
    if set(keys[~is_blank]) <= {*FLAGS, UNCERTAIN}:  # only among yes and no do `meanings` apply
        spellings = {FLAGS.get(key_of(state)): state for state in set(labels)}
        classes = {0.0: "0", 1.0: "1"} | spellings | {None: ""}
        for key, meaning in meanings.items():
            labels = labels.mask(keys == key, classes[meaning])
    if meanings.get("", 0) is not None:
        fix = (
            "--blank no reads them as no if they are empty, and --blank unknown leaves those rows "
            "out. If they are a class, give it another name."
        )
        rule = "a class (NA and the like count as blank)"
        require_cells(~is_blank | (labels != ""), table.text(name), rule, fix)
    return labels


def _with_ticked_class(table: Table, names: list[str], label: str, meanings: Meanings) -> Table:
    """Replace the columns `names` by one, `label`, which names the column that each row ticks.

    A row without a tick is an error, unless `meanings` maps the blank to None, for unknown.
    """
    keys = pd.DataFrame({name: table.text(name).map(key_of).to_numpy() for name in names})
    keys = keys.replace(["-", "\N{EN DASH}", "\N{EM DASH}"], "")
    ticks = {key for key in set(keys.to_numpy().ravel()) if FLAGS.get(key) != 0} - {"", UNCERTAIN}
    if len(ticks) > 1:  # a single mark is a tick, whatever it looks like
        for name in names:
            is_valid = keys[name].isin([*FLAGS, "", UNCERTAIN])
            require_cells(is_valid, table.text(name), "a tick, yes, no or blank")
    is_ticked = keys.isin(ticks).to_numpy()
    tick_counts = is_ticked.sum(1)
    if tick_counts.max() > 1:
        line = table.places["line"][tick_counts.argmax()]
        raise _multi_label(f"Line {line} ticks several of the label's columns {names[:5]}")
    if meanings.get("", 0) is not None:
        rule = f"ticked, or else another of {names[:5]}. --blank unknown leaves such rows out"
        require_cells(tick_counts, table.text(names[0]), rule)

    table.notes.append(f"A row's class is the one of {len(names)} columns that it ticks.")
    classes = np.where(tick_counts, np.array(names)[is_ticked.argmax(1)], "")
    # The ticked columns lose their names, so that no wildcard can take them as inputs or concepts.
    header = Header(["" if name in names else name for name in table.header.names])
    column = pd.Series(classes, table.cells.index, dtype=TEXT, name=label)
    return replace(table, header=header).with_columns([column])


def _check_classes(name: str, labels: pd.Series, notes: list[str]) -> None:
    """Raise if the labels are no classes to train on, and note what is merely doubtful."""
    classes = ordered(labels)
    numbers = [number_of(label) for label in classes]
    # Over ten different numbers, some of them with fractions, are taken for a measurement.
    if len(classes) > 10 and None not in numbers and any(n and n % 1 for n in numbers):
        raise CbmlibError(
            f"The label {name!r} is a measurement, and regression is out of scope. "
            "Group its values into classes."
        )
    # This asks whether the labels are lists, such as cat|dog, with |, ; or a comma between the
    # items.
    if any(parts_findings(mark, classes) for mark in PUNCTUATION):
        raise _multi_label(f"The label {name!r} lists several classes in one cell")
    if len(classes) < 2:
        raise CbmlibError(f"The label {name!r} holds a single class. Give two or more.")
    if len(labels) < 3 * len(classes):
        raise CbmlibError(
            f"{len(labels):,} rows are too few for the {len(classes):,} classes of {name!r}. Give "
            "3 or more rows a class. If it is a measurement, regression is out of scope."
        )
    if set(numbers) == {-1, 0, 1}:
        notes.append(f"{name!r} has three classes. If -1 means uncertain, give --uncertain.")
    if len(numbers) >= MANY_NUMBERS and None not in numbers:
        notes.append(
            f"The {len(numbers)} numbers under {name!r} were read as classes, in no order. If they "
            "are a measurement, group them: regression is out of scope."
        )
    if len(lone := labels.drop_duplicates(keep=False)):
        notes.append(f"These classes have one row each, and may be slips: {list(lone[:5])}.")


def _multi_label(cause: str) -> CbmlibError:
    """Return the error for a label that gives a row several classes."""
    return CbmlibError(
        f"{cause}, and multi-label targets are out of scope. Give one class for each row; the "
        "others can be concepts."
    )
