"""A table's label, concepts and features: how each column is coded, and its cells as numbers."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from cbmlib.errors import CbmlibError
from cbmlib.tables.cells import (
    INITIALS,
    YES_NO,
    key_of,
    number_of,
    ordered,
    read_numbers,
    read_states,
    require_few,
)
from cbmlib.tables.table import Table, require_cells

MAX_CONCEPTS = 2000
STRAY_SHARE = 0.02  # in a column of yes and no, a rarer word is a slip and not a third state
MANY_NUMBERS = 12  # as classes, or as a feature's values
UNCERTAIN = "-1"  # as CheXpert writes it. CelebA writes no so.
TICKS = dict.fromkeys(("x", "present", "positive", "\N{CHECK MARK}", "\N{HEAVY CHECK MARK}"), 1.0)
WORDS = YES_NO | INITIALS[0] | INITIALS[1] | TICKS
NO_FINDING = ("none", "no finding", "no findings", "nothing")
# With 5% and $5, which are then refused.
NUMERIC = r"[^\w<>]*(inf|infinity|[0-9][0-9\W]*(e\W?[0-9]+)?)"
CODED = "[0-9]+ ?(-|\N{EN DASH}|to) ?[0-9]+|[<>]=? ?[0-9]+|[0-9]+[+a-z]"
LISTED = re.compile(r"\[(.*)\]|c\((.*)\)")  # as Python, NumPy and R print a list
Meanings = dict[str, float | None]  # of a blank, and of -1. None is unknown.


@dataclass(frozen=True)
class Column:
    """A number, or a concept from 0 to 1. With `states`, there is one such part for each.

    The states are a category's, or else findings, of which a cell lists any between `separator`s.
    """

    name: str
    states: list[str]
    offset: float = 0.0  # subtracted from a number whose changes float32 would round away
    fill: float = 0.0  # stands in for a blank number, after the offset
    separator: str = ""
    meanings: Meanings = field(default_factory=dict)

    @property
    def parts(self) -> list[str]:
        prefix = "" if self.separator else f"{self.name}="
        return [prefix + state for state in self.states] or [self.name]

    @property
    def choices(self) -> str:
        if self.states:
            return f"{'some' if self.separator else 'one'} of {self.states}"
        return "yes or no, true or false, or a number from 0 to 1"

    def encoded(self, cell: str) -> list[float] | None:
        """A value for each part, with NaN for unknown. None if the cell is none of the choices."""
        key, keys = key_of(cell), list(map(key_of, self.states))
        if key in self.meanings or not key:
            meaning = self.meanings.get(key)
            return [np.nan if meaning is None else meaning] * len(self.parts)
        if not self.states:
            value = WORDS.get(key, number_of(key))
            return [value] if value is not None and 0 <= value <= 1 else None
        listed = {*map(key_of, _findings(cell, self.separator))} if self.separator else {key}
        return [float(own in listed) for own in keys] if listed <= set(keys) else None

    def read(self, table: Table) -> np.ndarray:
        """A concept's values (rows, parts)."""
        values, known = self._read(table)
        require_cells(known, table.text(self.name), self.choices)
        return values

    def as_frame(self, table: Table) -> pd.DataFrame:
        """The same, with a category as one column of its states."""
        values = self.read(table)
        if not self.states or self.separator:
            return pd.DataFrame(values, columns=self.parts)
        states = np.where(np.isnan(values[:, 0]), "", np.array(self.states)[values.argmax(1)])
        return pd.DataFrame({self.name: states})

    def read_feature(self, table: Table) -> np.ndarray:
        """A category's (rows, states). A blank, or a state that training lacked, has none on."""
        values, known = self._read(table)
        if not known.all():
            unseen = list(table.text(self.name)[~known].unique()[:5])
            table.notes.append(
                f"{(~known).sum():,} rows have a category under {self.name!r} that training "
                f"lacked, such as {unseen}. They count as none of its categories."
            )
        if blanks := int(np.isnan(values[known, 0]).sum()):
            table.notes.append(f"{blanks:,} blanks under {self.name!r} count as no category.")
        return np.nan_to_num(values)

    def _read(self, table: Table) -> tuple[np.ndarray, np.ndarray]:
        positions, distinct = pd.factorize(table.text(self.name))
        found = [self.encoded(cell) for cell in distinct]
        values = np.array([own or [np.nan] * len(self.parts) for own in found])
        return values[positions], np.array([own is not None for own in found])[positions]


def meanings_of(blank: str | None, uncertain: str | None) -> Meanings:
    """What the user says that a blank and a -1 mean."""
    given = {"": ("--blank", blank), UNCERTAIN: ("--uncertain", uncertain)}
    meanings: Meanings = {}
    for key, (option, word) in given.items():
        if word is not None:
            if (own := key_of(str(word))) not in (*YES_NO, "unknown"):
                raise CbmlibError(f"{option} must be no, yes or unknown, not {word!r}.")
            meanings[key] = YES_NO.get(own)
    return meanings


def labelled(
    table: Table, name: str, meanings: Meanings, fewest: int = 0
) -> tuple[Table, pd.Series]:
    """The rows whose class is known, and their classes."""
    if not table.header.named(name) and len(several := table.names(name)) > 1:
        marks = read_numbers(table, several, blanks=True) == 1
        if (marks.sum(1) != 1).any():
            raise _multi_label(f"--label takes the {len(several)} columns {several[:5]}")
        table = table.merging(several, name, np.array(several)[marks.argmax(1)])
        table.notes.append(
            f"Each row has a 1 in one of {len(several)} columns, which is its class."
        )
    labels, cells = read_states(table, name), table.text(name)
    keys = {label: key_of(label) for label in set(labels)}
    if set(keys.values()) <= {*WORDS, UNCERTAIN, ""}:
        spelt = {0.0: "0", 1.0: "1"} | {WORDS[k]: own for own, k in keys.items() if k in WORDS}
        meant = {key: "" if value is None else spelt[value] for key, value in meanings.items()}
        labels = labels.map({label: meant.get(key, label) for label, key in keys.items()})
    if meanings.get("", 0) is not None:
        blank = (labels == "") & cells.map(key_of).eq("")
        fix = "--blank no reads them as no, and --blank unknown leaves those rows out."
        require_cells(~blank, cells, "a class (NA and the like count as blank)", fix)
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


def _require_classes(name: str, classes: list[str], rows: int) -> None:
    numbers = [number_of(label) for label in classes]
    if len(classes) > 10 and None not in numbers and any(n and n % 1 for n in numbers):
        raise CbmlibError(
            f"The label {name!r} is a measurement, and regression is out of scope. "
            "Group its values into classes."
        )
    if _separator(classes):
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


def concept_columns(table: Table, names: Sequence[str], meanings: Meanings) -> list[Column]:
    """Each column's coding, read off its cells where `meanings` leaves it open."""
    keys = {name: set(map(key_of, table.text(name).unique())) for name in names}
    flags = [name for name in names if keys[name] <= {*WORDS, UNCERTAIN, ""}]
    with_blanks = [name for name in flags if "" in keys[name] and keys[name] != {""}]
    ticked = [name for name in with_blanks if {WORDS.get(k) for k in keys[name] - {""}} == {1}]
    if "" not in meanings and ticked and ticked != with_blanks:
        raise CbmlibError(
            f"The concept {ticked[0]!r} has only 1s and blanks, so its blanks mean no. Say what "
            "those of the other concepts mean, with --blank no or --blank unknown."
        )
    if UNCERTAIN not in meanings:
        is_doubt = any({"0", UNCERTAIN} <= keys[name] for name in flags) or meanings.get("") == 0
        for name in with_blanks:
            is_sparse = (table.text(name).map(key_of) == "").mean() > 0.25
            if UNCERTAIN in keys[name] <= {"1", UNCERTAIN, ""} and (is_doubt or is_sparse):
                raise CbmlibError(
                    f"The concept {name!r} has blanks too, so its -1 may mean no or uncertain. "
                    "Say how to read it, with --uncertain no, yes or unknown."
                )
    columns = [_concept(table, name, keys[name], meanings, name in ticked) for name in names]
    parts = [part for column in columns for part in column.parts]
    if len(parts) > MAX_CONCEPTS:
        raise CbmlibError(f"There are over {MAX_CONCEPTS:,} concepts and categories. Choose fewer.")
    if len(twice := pd.Index(parts)[pd.Index(parts).duplicated()]):
        raise CbmlibError(f"Two columns give the concept {twice[0]!r}. Leave one out.")
    return columns


def _concept(table: Table, name: str, keys: set[str], meanings: Meanings, ticked: bool) -> Column:
    cells, notes, filled = table.text(name), table.notes, keys - {""}
    if not filled:
        raise CbmlibError(f"The concept {name!r} is blank in every row. Leave it out.")
    if ticked and meanings.get("") is None:
        notes.append(f"The concept {name!r} has only 1s and blanks. Its blanks were read as no.")
        meanings = meanings | {"": 0.0}
    if UNCERTAIN in filled <= {"1", UNCERTAIN} and UNCERTAIN not in meanings:
        if "" in keys:
            notes.append(f"Under {name!r}, -1 was read as no. If it is not, give --uncertain.")
        meanings = meanings | {UNCERTAIN: 0.0}
    filled -= meanings.keys()
    if any(filled <= words.keys() for words in (YES_NO, *INITIALS)) or ticked:
        column = Column(name, [], meanings=meanings)
        if len(set(column.read(table)[:, 0]) & {0, 1}) < 2:
            notes.append(f"The concept {name!r} has one value.")
        return column

    numbers = [number_of(key) for key in filled]
    if any(number is not None and not number.is_integer() for number in numbers):
        column = Column(name, [], meanings=meanings)
        valid = cells.map(lambda cell: column.encoded(cell) is not None)
        require_cells(valid, cells, "a score from 0 to 1", "Rescale the column, or round it.")
        notes.append(f"The concept {name!r} was read as soft: a score from 0 to 1.")
        if np.nanmax(scores := column.read(table)) < 0.5 or np.nanmin(scores) >= 0.5:
            notes[-1] += (
                " Its scores never cross 0.5, so accuracies and hard models see a constant. "
                "Stretch them from 0 to 1."
            )
        return column
    usual = cells.map(key_of).isin([*YES_NO, *meanings, ""])
    strays = 1 if None not in numbers else max(1, STRAY_SHARE * len(cells))
    if {YES_NO.get(key) for key in filled} >= {0, 1} and (~usual).sum() <= strays:
        rule = "yes or no like the rest of its column, or blank"
        require_cells(usual, cells, rule + ", unless --uncertain reads it" * (UNCERTAIN in filled))

    states = read_states(table, name)
    if separator := _separator(ordered(states)):
        return _findings_column(table, name, ordered(states), separator, meanings)
    if len(filled) == 1 and "" in keys:
        raise CbmlibError(f"The concept {name!r} has one value and blanks. Write it as 1 and 0.")
    require_few(table, name, len(ordered(states)))
    listed = ", ".join(map(repr, ordered(states)[:8])) + ", ..." * (len(filled) > 8)
    hint = " If -1 means uncertain, give --uncertain." * (filled <= {"0", "1", UNCERTAIN})
    notes.append(f"The concept {name!r} was read as {len(filled)} categories: {listed}.{hint}")
    return Column(name, ordered(states))


def _findings_column(
    table: Table, name: str, cells: list[str], separator: str, meanings: Meanings
) -> Column:
    lists = [_findings(cell, separator) for cell in cells]
    if {key_of(own) for listed in lists for own in listed} <= {*YES_NO, UNCERTAIN}:
        raise CbmlibError(
            f"The concept {name!r} lists several votes or values in one cell. Give their mean, or "
            "a column for each."
        )
    states = ordered(pd.Series({key_of(own): own for listed in lists for own in listed}))
    # Without a word for it, a blank is the only way to say that nothing was found.
    blank = meanings.get("", 0.0 if all(lists) else None)
    table.notes.append(
        f"The column {name!r} lists findings, and was read as {len(states)} concepts: "
        f"{', '.join(states[:20])}. A blank is {'unknown' if blank is None else 'no finding'}."
    )
    return Column(name, states, separator=separator, meanings={"": blank})


def _separator(cells: list[str]) -> str:
    """What parts the findings, if the cells list any. A category's name may have a comma too."""
    for separator in "|;,":
        lists = [set(map(key_of, _findings(cell, separator))) for cell in cells]
        together = set().union(*(own for own in lists if len(own) > 1))
        alone = set().union(*(own for own in lists if len(own) == 1))
        is_sure = separator == "|" or any(map(LISTED.fullmatch, cells))
        recur = len(together & alone) > len(together) / 2 or len(together | alone) < 0.75 * len(
            cells
        )
        if together and (is_sure or recur):
            return separator
    return ""


def _findings(cell: str, separator: str) -> list[str]:
    items = cell.split(separator)
    if listed := LISTED.fullmatch(cell):
        quoted = re.findall(r"""'([^']*)'|"([^"]*)\"""", inner := listed[1] or listed[2] or "")
        items = [*map("".join, quoted)] or inner.split(",")
    found = [item.strip(" '\"") for item in items]
    return [item for item in found if key_of(item) not in ("", *NO_FINDING)]


def feature_column(table: Table, name: str) -> Column:
    """A category if no cell is a number, so that a slip in a column of numbers is an error.

    So is a column of a few values of which several are no numbers, such as 30-39 or 2a.
    """
    if table[name].dtype.kind == "f":
        return Column(name, [])
    distinct = table.text(name).drop_duplicates()
    if distinct.str.fullmatch(NUMERIC, case=False).any():
        coded = distinct.str.fullmatch(CODED, case=False)
        if len(distinct) > 2 * MANY_NUMBERS or coded.sum() < max(2, len(distinct) / 4):
            return Column(name, [])
    states = ordered(read_states(table, name))
    require_few(table, name, len(states))
    if states:
        table.notes.append(
            f"The feature {name!r} was read as {len(states)} categories, and not as numbers."
        )
    return Column(name, states)
