"""A table's label: one class for each row, from one column or from a tick in one of several."""

import numpy as np
import pandas as pd

from cbmlib.errors import CbmlibError
from cbmlib.tables.cells import (
    UNCERTAIN,
    WORDS,
    Meanings,
    key_of,
    number_of,
    ordered,
    read_states,
    words_for_unknown,
)
from cbmlib.tables.findings import PUNCTUATION, parts_findings
from cbmlib.tables.table import Table, require_cells

MANY_NUMBERS = 12


def labelled(
    table: Table, name: str, meanings: Meanings, fewest: int = 0
) -> tuple[Table, pd.Series]:
    """Return the rows whose class is known, and their classes."""
    if not table.header.named(name) and len(several := table.names(name)) > 1:
        table = table.merging(several, name, _ticked_classes(table, several, meanings))
        table.notes.append(f"A row's class is the one of {len(several)} columns that it ticks.")
    labels = _read_labels(table, name, meanings)
    if not (known := (labels != "").to_numpy()).all():
        table.notes.append(f"{(~known).sum():,} rows were left out, since their class is unknown.")
        table, labels = table.rows(np.flatnonzero(known)), labels[known]
    if len(table) < fewest:
        raise CbmlibError(f"{len(table)} rows are too few to train on. Give {fewest} or more.")
    _require_classes(name, ordered(labels), len(labels))
    numbers = [number_of(label) for label in set(labels)]
    if set(numbers) == {-1, 0, 1}:
        table.notes.append(f"{name!r} has three classes. If -1 means uncertain, give --uncertain.")
    if len(numbers) >= MANY_NUMBERS and None not in numbers:
        table.notes.append(
            f"The {len(numbers)} numbers under {name!r} were read as classes, in no order. If they "
            "are a measurement, group them: regression is out of scope."
        )
    if len(lone := labels.drop_duplicates(keep=False)):
        table.notes.append(f"These classes have one row each, and may be slips: {list(lone[:5])}.")
    return table, labels


def _read_labels(table: Table, name: str, meanings: Meanings) -> pd.Series:
    """Return each row's class, or "" where the user says that it is unknown."""
    states = read_states(table, name)
    keys = states.map({state: key_of(state) for state in set(states)})
    is_blank = keys.isin(["", *words_for_unknown(set(keys))])
    labels = states.mask(is_blank, "")
    if set(keys[~is_blank]) <= {*WORDS, UNCERTAIN}:
        spellings = {WORDS.get(key_of(state)): state for state in set(labels)}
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


def _ticked_classes(table: Table, names: list[str], meanings: Meanings) -> np.ndarray:
    """Return the name of the column that each row ticks, or "" if it ticks none."""
    keys = pd.DataFrame({name: table.text(name).map(key_of).to_numpy() for name in names})
    keys = keys.replace(["-", "\N{EN DASH}", "\N{EM DASH}"], "")
    marks = {key for key in set(keys.to_numpy().ravel()) if WORDS.get(key) != 0} - {"", UNCERTAIN}
    if len(marks) > 1:  # a single mark is a tick, whatever it looks like
        for name in names:
            is_known = keys[name].isin([*WORDS, "", UNCERTAIN])
            require_cells(is_known, table.text(name), "a tick, yes, no or blank")
    ticks = keys.isin(marks).to_numpy()
    if (ticks.sum(1) > 1).any():
        line = table.places["line"][ticks.sum(1).argmax()]
        raise _multi_label(f"Line {line} ticks several of the label's columns {names[:5]}")
    if meanings.get("", 0) is not None:
        rule = f"ticked, or else another of {names[:5]}. --blank unknown leaves such rows out"
        require_cells(ticks.any(1), table.text(names[0]), rule)
    return np.where(ticks.any(1), np.array(names)[ticks.argmax(1)], "")


def _require_classes(name: str, classes: list[str], rows: int) -> None:
    numbers = [number_of(label) for label in classes]
    if len(classes) > 10 and None not in numbers and any(n and n % 1 for n in numbers):
        raise CbmlibError(
            f"The label {name!r} is a measurement, and regression is out of scope. "
            "Group its values into classes."
        )
    if any(parts_findings(mark, classes) for mark in PUNCTUATION):
        raise _multi_label(f"The label {name!r} lists several classes in one cell")
    if len(classes) < 2:
        raise CbmlibError(f"The label {name!r} holds a single class. Give two or more.")
    if rows < 3 * len(classes):
        raise CbmlibError(
            f"{rows:,} rows are too few for the {len(classes):,} classes of {name!r}. Give 3 or "
            "more rows a class. If it is a measurement, regression is out of scope."
        )


def _multi_label(cause: str) -> CbmlibError:
    return CbmlibError(
        f"{cause}, and multi-label targets are out of scope. Give one class for each row; the "
        "others can be concepts."
    )
