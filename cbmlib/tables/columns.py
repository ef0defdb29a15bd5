"""A table's concepts and features: how each column is coded, and its cells as numbers."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pandas as pd

from cbmlib.errors import CbmlibError
from cbmlib.tables.cells import (
    FEW_STATES,
    INITIALS,
    UNCERTAIN,
    WORDS,
    YES_NO,
    Meanings,
    key_of,
    number_of,
    ordered,
    read_states,
    require_few,
    says_no_value,
    spelling_of,
    words_for_unknown,
)
from cbmlib.tables.findings import CONJUNCTIONS, PUNCTUATION, findings_in, separator_of
from cbmlib.tables.identifiers import holds_names
from cbmlib.tables.table import Table, require_cells

MAX_CONCEPTS = 2000
STRAY_SHARE = 0.02  # in a column of yes and no, a rarer word is a slip and not a third state
# With 5% and $5, which are then refused.
NUMERIC = r"[^\w<>]*(inf|infinity|[0-9][0-9\W]*(e\W?[0-9]+)?)"
CODED = "[0-9]+ ?(-|\N{EN DASH}|to) ?[0-9]+|[<>]=? ?[0-9]+|[0-9]+[+a-z]"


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
    salt: str = ""  # if there is one, the states are digests of the values, which stay unreadable

    @property
    def parts(self) -> list[str]:
        prefix = "" if self.separator else f"{self.name}="
        return [prefix + state for state in self.states] or [self.name]

    @property
    def choices(self) -> str:
        if self.salt:
            return "one of the values that the training table had"
        if self.states:
            return f"{'some' if self.separator else 'one'} of {self.states}"
        return "yes or no, true or false, or a number from 0 to 1"

    def encoded(self, cell: str) -> list[float] | None:
        """Return a value for each part, or NaN if unknown. None means that the cell is invalid."""
        key = key_of(cell)
        if key in self.meanings or not key:
            meaning = self.meanings.get(key)
            return [np.nan if meaning is None else meaning] * len(self.parts)
        if not self.states:
            if says_no_value(cell):
                return [np.nan]
            value = WORDS.get(key, number_of(key))
            return [value] if value is not None and 0 <= value <= 1 else None
        values = findings_in(cell, self.separator) if self.separator else [cell]
        positions = {self._position(value) for value in values}
        if None in positions:
            return None
        return [float(position in positions) for position in range(len(self.states))]

    def hidden(self) -> "Column":
        """Return the column with digests for its states. It still tells every value apart."""
        salt = hashlib.sha256(ascii(self.states).encode()).hexdigest()[:16]
        digests = [_digest(salt, form) for form in self._positions]
        return replace(self, states=sorted(digests), salt=salt)

    @cached_property
    def _positions(self) -> dict[str, int]:
        """Map each state's key to its position, or its spelling if two states share that key."""
        keys = Counter(map(key_of, self.states))
        return {
            key_of(state) if keys[key_of(state)] == 1 else spelling_of(state): position
            for position, state in enumerate(self.states)
        }

    def _position(self, value: str) -> int | None:
        forms = [spelling_of(value), key_of(value)]
        if self.salt:
            forms = [_digest(self.salt, form) for form in forms]
        return next((self._positions[form] for form in forms if form in self._positions), None)

    def read(self, table: Table) -> np.ndarray:
        """Return a concept's values, of shape (rows, parts)."""
        values, known = self._read(table)
        require_cells(known, table.text(self.name), self.choices)
        return values

    def as_frame(self, table: Table) -> pd.DataFrame:
        """Return a concept's values, with a category as one column of its states."""
        values = self.read(table)
        if not self.states or self.separator:
            return pd.DataFrame(values, columns=self.parts)
        states = np.where(np.isnan(values[:, 0]), "", np.array(self.states)[values.argmax(1)])
        return pd.DataFrame({self.name: states})

    def read_feature(self, table: Table) -> np.ndarray:
        """Return a category as 0/1 (rows, states). A blank or an unseen state has none on."""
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
        codes = [self.encoded(cell) for cell in distinct]
        values = np.array([code or [np.nan] * len(self.parts) for code in codes])
        return values[positions], np.array([code is not None for code in codes])[positions]


def _digest(salt: str, text: str) -> str:
    return "#" + hashlib.sha256(ascii([salt, text]).encode()).hexdigest()[:10]


def meanings_of(blank: str | None, uncertain: str | None) -> Meanings:
    """Read the options that say what a blank and a -1 mean."""
    options = {"": ("--blank", blank), UNCERTAIN: ("--uncertain", uncertain)}
    meanings: Meanings = {}
    for key, (option, word) in options.items():
        if word is not None:
            if (answer := key_of(str(word))) not in (*YES_NO, "unknown"):
                raise CbmlibError(f"{option} must be no, yes or unknown, not {word!r}.")
            meanings[key] = YES_NO.get(answer)
    return meanings


def concept_columns(table: Table, names: Sequence[str], meanings: Meanings) -> list[Column]:
    """Return each column's coding, which its cells decide where `meanings` leaves it open."""
    keys = {name: set(map(key_of, table.text(name).unique())) for name in names}
    unknowns = {name: words_for_unknown(keys[name]) for name in names}
    keys = {name: keys[name] - set(unknowns[name]) for name in names}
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
    columns = []
    for name in names:
        if unknowns[name]:
            table.notes.append(f"Under {name!r}, {unknowns[name]} count as unknown.")
        column = _concept(table, name, keys[name], meanings, unknowns[name], name in ticked)
        columns.append(column)
    parts = [part for column in columns for part in column.parts]
    if len(parts) > MAX_CONCEPTS:
        raise CbmlibError(f"There are over {MAX_CONCEPTS:,} concepts and categories. Choose fewer.")
    if len(twice := pd.Index(parts)[pd.Index(parts).duplicated()]):
        raise CbmlibError(f"Two columns give the concept {twice[0]!r}. Leave one out.")
    return columns


def _concept(
    table: Table, name: str, keys: set[str], meanings: Meanings, unknowns: list[str], ticked: bool
) -> Column:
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
    usual = cells.map(key_of).isin([*YES_NO, *meanings, *unknowns, ""])
    strays = 1 if None not in numbers else max(1, STRAY_SHARE * len(cells))
    if {YES_NO.get(key) for key in filled} >= {0, 1} and (~usual).sum() <= strays:
        rule = "yes or no like the rest of its column, or blank"
        if UNCERTAIN in filled:
            rule += ", unless --uncertain reads it"
        require_cells(usual, cells, rule)

    states = [state for state in ordered(read_states(table, name)) if key_of(state) not in unknowns]
    are_names = holds_names(cells)
    if not are_names and (separator := separator_of(states)):
        return _findings_column(table, name, states, separator, meanings)
    if len(states) == 1 and "" in keys:
        raise CbmlibError(f"The concept {name!r} has one value and blanks. Write it as 1 and 0.")
    require_few(table, name, len(states))
    column = Column(name, states, meanings=dict.fromkeys(unknowns))
    if are_names:
        notes.append(f"The concept {name!r} holds people's names, so its states are codes.")
        return column.hidden()
    listed = ", ".join(map(repr, states[:8])) + (", ..." if len(states) > 8 else "")
    notes.append(f"The concept {name!r} was read as {len(states)} categories: {listed}.")
    if filled <= {"0", "1", UNCERTAIN}:
        notes[-1] += " If -1 means uncertain, give --uncertain."
    return column


def _findings_column(
    table: Table, name: str, cells: list[str], separator: str, meanings: Meanings
) -> Column:
    lists = [findings_in(cell, separator) for cell in cells if not says_no_value(cell)]
    if {key_of(finding) for listed in lists for finding in listed} <= {*YES_NO, UNCERTAIN}:
        raise CbmlibError(
            f"The concept {name!r} lists several votes or values in one cell. Give their mean, or "
            "a column for each."
        )
    states = ordered(
        pd.Series({key_of(finding): finding for listed in lists for finding in listed})
    )
    if (second := separator_of(states)) in (*PUNCTUATION, *CONJUNCTIONS) and separator != "|":
        raise CbmlibError(
            f"The concept {name!r} seems to join its findings both by {separator!r} and by "
            f"{second!r}. Join them all by |."
        )
    # Without a word for it, a blank is the only way to say that nothing was found.
    blank = meanings.get("", 0.0 if all(lists) else None)
    table.notes.append(
        f"The column {name!r} lists findings, and was read as {len(states)} concepts: "
        f"{', '.join(states[:20])}. A blank is {'unknown' if blank is None else 'no finding'}."
    )
    # A word such as "unknown" says so, and a mere dash is another way to leave the cell empty.
    empties = filter(says_no_value, map(key_of, cells))
    meanings = {key: None if any(map(str.isalpha, key)) else blank for key in empties}
    return Column(name, states, separator=separator, meanings=meanings | {"": blank})


def feature_column(table: Table, name: str) -> Column:
    """Return a feature's coding: as a category if no cell is a number, and else as numbers.

    A slip among numbers is thus an error. A few codes, such as 30-39 or 2a, are a category too.
    """
    if table[name].dtype.kind == "f":
        return Column(name, [])
    distinct = table.text(name).drop_duplicates()
    if distinct.str.fullmatch(NUMERIC, case=False).any():
        coded = distinct.str.fullmatch(CODED, case=False)
        if len(distinct) > 2 * FEW_STATES or coded.sum() < max(2, len(distinct) / 4):
            return Column(name, [])
    states = ordered(read_states(table, name))
    require_few(table, name, len(states))
    if states:
        table.notes.append(
            f"The feature {name!r} was read as {len(states)} categories, and not as numbers."
        )
    column = Column(name, states)
    # Nothing shows a feature's states, so no list that may be of people need be kept.
    may_be_names = len(states) > FEW_STATES or holds_names(table.text(name))
    return column.hidden() if may_be_names else column
