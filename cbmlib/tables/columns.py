"""A table's concepts and features: how each column is coded, and its cells as numbers.

- A cell's key (`key_of`) is the text that all spellings of its value share. A blank's key is "".
- `YES_NO` maps the keys 1, yes and true to 1, and 0, no and false to 0. `INITIALS` does so for y
  and n, and for t and f. `FLAGS` has all of these, and ticks such as x.
- `UNCERTAIN` is the key -1, by which some datasets mean uncertain and others mean no.
- `meanings` maps a key that is read specially to 1 (yes), 0 (no) or None (unknown). The user's
  --blank and --uncertain give the entries for "" and -1.
- A state is one of the values of a category, such as red. Findings are states of which one cell may
  list several, as Edema|Mass does.
- A column's coding is its `Column`.

`table.notes` tells the user how anything surprising was read, and the functions that choose a
coding add to it. `require_cells` takes a mask of the valid cells, and raises at the first other one
with its file and line.
"""

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pandas as pd

from cbmlib.data.no_value import says_no_value
from cbmlib.data.spellings import MAX_STATES, YES_NO, spelling_of
from cbmlib.errors import CbmlibError
from cbmlib.tables.cells import (
    FEW_STATES,
    FLAGS,
    INITIALS,
    UNCERTAIN,
    Meanings,
    key_of,
    number_of,
    ordered,
    read_states,
    words_for_unknown,
)
from cbmlib.tables.findings import CONJUNCTIONS, PUNCTUATION, findings_in, separator_of
from cbmlib.tables.identifiers import holds_names
from cbmlib.tables.table import NOT_TRUE_CONCEPTS, Table, require_cells

MAX_CONCEPTS = 2000
STRAY_SHARE = 0.02  # in a column of yes and no, a rarer word is a slip and not a third state
# What was meant as a number. That includes 5% and $5, which are then refused.
NUMERIC = r"[^\w<>]*(inf|infinity|[0-9][0-9\W]*(e\W?[0-9]+)?)"
# Bands and stages, such as 30-39, <5 or 2a.
CODED = "[0-9]+ ?(-|\N{EN DASH}|to) ?[0-9]+|[<>]=? ?[0-9]+|[0-9]+[+a-z]"


@dataclass(frozen=True)
class Column:
    """How one column's cells become numbers.

    Without `states`, a cell gives one number: a feature, or a concept from 0 to 1. With them, it
    gives a 0 or 1 for each state. A cell of a category is exactly one state. If there is a
    `separator`, the states are findings, and a cell lists any number of them.
    """

    name: str
    states: list[str]
    offset: float = 0.0  # subtracted from a number whose changes float32 would round away
    fill: float = 0.0  # stands in for a blank number, after the offset
    separator: str = ""
    meanings: Meanings = field(default_factory=dict)  # of the keys that are read specially
    salt: str = ""  # if there is one, the states are digests of the values, which stay unreadable

    @property
    def parts(self) -> list[str]:
        """The names of the numbers that a cell gives, such as colour=red."""
        prefix = "" if self.separator else f"{self.name}="
        return [prefix + state for state in self.states] or [self.name]

    @property
    def choices(self) -> str:
        """What a valid cell holds, in words for a message."""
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
            value = FLAGS.get(key, number_of(key))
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
        return replace(self, states=digests, salt=salt)

    @cached_property
    def _positions(self) -> dict[str, int]:
        """Map each state's key to its position, or its spelling if two states share that key.

        A spelling keeps its letter case and a key does not, so AA and aa can be two states.
        """
        keys = Counter(map(key_of, self.states))
        return {
            key_of(state) if keys[key_of(state)] == 1 else spelling_of(state): position
            for position, state in enumerate(self.states)
        }

    def _position(self, value: str) -> int | None:
        """Return the position of the state that a value spells, or None if it spells none.

        If the column has a `salt`, its states are digests, so the value's digest is looked up.
        """
        forms = [spelling_of(value), key_of(value)]
        if self.salt:
            forms = [_digest(self.salt, form) for form in forms]
        return next((self._positions[form] for form in forms if form in self._positions), None)

    def read(self, table: Table) -> np.ndarray:
        """Return a concept's values, of shape (rows, parts)."""
        cells = table.text(self.name)
        values, is_valid = self.encode_all(cells)
        require_cells(is_valid, cells, self.choices)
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
        cells = table.text(self.name)
        values, is_valid = self.encode_all(cells)
        if len(unseen := cells[~is_valid]):
            table.notes.append(
                f"{len(unseen):,} rows have a category under {self.name!r} that training lacked, "
                f"such as {list(unseen.unique()[:5])}. They count as none of its categories."
            )
        if blanks := np.isnan(values[is_valid, 0]).sum():
            table.notes.append(f"{blanks:,} blanks under {self.name!r} count as no category.")
        return np.nan_to_num(values)

    def encode_all(self, cells: pd.Series) -> tuple[np.ndarray, np.ndarray]:
        """Return the cells' values (rows, parts), and a mask of the valid ones. Others are NaN."""
        positions, distinct = pd.factorize(cells)
        codes = [self.encoded(cell) for cell in distinct]
        values = np.array([code or [np.nan] * len(self.parts) for code in codes])
        is_valid = np.array([code is not None for code in codes])
        return values[positions], is_valid[positions]


def _digest(salt: str, text: str) -> str:
    """Return a short hash of the text, which a saved model keeps in place of, say, a name.

    The `salt` is hashed with it, so that one text gets other codes in a column with other states.
    """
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
    _require_clear_flags(table, keys, meanings)
    columns = [_concept(table, name, keys[name], unknowns[name], meanings) for name in names]
    parts = pd.Index([part for column in columns for part in column.parts])
    if len(parts) > MAX_CONCEPTS:
        raise CbmlibError(f"There are over {MAX_CONCEPTS:,} concepts and categories. Choose fewer.")
    if len(repeated := parts[parts.duplicated()]):
        raise CbmlibError(f"Two columns give the concept {repeated[0]!r}. Leave one out.")
    return columns


def _is_ticked(keys: set[str]) -> bool:
    """Say whether a column with these distinct values has only blanks and ways to say yes."""
    return "" in keys and {FLAGS.get(key) for key in keys - {""}} == {1}


def _require_clear_flags(table: Table, keys: dict[str, set[str]], meanings: Meanings) -> None:
    """Raise if the columns of yes and no leave a blank or a -1 in doubt.

    `keys` has each column's distinct values, with "" for a blank. `meanings` has an entry for the
    blank or the -1 if the user has said how to read it.
    """
    flags = [name for name in keys if keys[name] <= {*FLAGS, UNCERTAIN, ""}]
    with_blanks = [name for name in flags if keys[name] > {""}]
    ticked = [name for name in with_blanks if _is_ticked(keys[name])]
    # In a ticked column a blank means no. In the table's others it may mean no or unknown.
    if "" not in meanings and ticked and ticked != with_blanks:
        raise CbmlibError(
            f"The concept {ticked[0]!r} has only 1s and blanks, so its blanks mean no. Say what "
            "those of the other concepts mean, with --blank no or --blank unknown."
        )
    if UNCERTAIN in meanings:
        return
    # Beside 1s alone, -1 is taken for no. That is in doubt if the table has another way to say no,
    # or if over a quarter of the column is blank, since those blanks may be the no.
    has_other_no = meanings.get("") == 0 or any({"0", UNCERTAIN} <= keys[name] for name in flags)
    for name in with_blanks:
        if keys[name] - {"1", ""} == {UNCERTAIN}:
            is_sparse = (table.text(name).map(key_of) == "").mean() > 0.25
            if has_other_no or is_sparse:
                raise CbmlibError(
                    f"The concept {name!r} has blanks too, so its -1 may mean no or uncertain. "
                    "Say how to read it, with --uncertain no, yes or unknown."
                )


def _concept(
    table: Table, name: str, keys: set[str], unknowns: list[str], meanings: Meanings
) -> Column:
    """Return one concept's coding: as yes and no, a soft score, findings or a category.

    `unknowns` are the column's words for an unknown value, and `keys` those of its other cells.
    """
    notes = table.notes
    if unknowns:
        notes.append(f"Under {name!r}, {unknowns} count as unknown.")
    if keys <= {""}:
        raise CbmlibError(f"The concept {name!r} is blank in every row. Leave it out.")
    if _is_ticked(keys) and meanings.get("") is None:
        notes.append(f"The concept {name!r} has only 1s and blanks. Its blanks were read as no.")
        meanings = meanings | {"": 0.0}
    if keys - {"1", ""} == {UNCERTAIN} and UNCERTAIN not in meanings:
        if "" in keys:
            notes.append(f"Under {name!r}, -1 was read as no. If it is not, give --uncertain.")
        meanings = meanings | {UNCERTAIN: 0.0}

    values = keys - {"", *meanings}
    if _is_ticked(keys) or any(values <= words.keys() for words in (YES_NO, *INITIALS)):
        column = Column(name, [], meanings=meanings)
        if not {0, 1} <= set(column.read(table)[:, 0]):
            notes.append(f"The concept {name!r} has one value.")
        return column
    if any(number is not None and not number.is_integer() for number in map(number_of, values)):
        return _soft_column(table, name, meanings)

    cells = table.text(name)
    _refuse_strays(cells, values, understood=[*meanings, *unknowns])
    states = [state for state in ordered(read_states(table, name)) if key_of(state) not in unknowns]
    are_names = holds_names(cells)
    if not are_names and (separator := separator_of(states)):
        return _findings_column(table, name, states, separator, meanings)
    if len(states) == 1 and "" in keys:
        raise CbmlibError(f"The concept {name!r} has one value and blanks. Write it as 1 and 0.")
    _require_few(states, name, len(table))
    column = Column(name, states, meanings=dict.fromkeys(unknowns))
    if are_names:
        notes.append(f"The concept {name!r} holds people's names, so its states are codes.")
        return column.hidden()
    listed = ", ".join(map(repr, states[:8])) + (", ..." if len(states) > 8 else "")
    notes.append(f"The concept {name!r} was read as {len(states)} categories: {listed}.")
    if values <= {"0", "1", UNCERTAIN}:
        notes[-1] += " If -1 means uncertain, give --uncertain."
    return column


def _soft_column(table: Table, name: str, meanings: Meanings) -> Column:
    """Return the coding of a concept with fractions, each of which must be from 0 to 1.

    A soft concept is a score, such as the share of raters who said yes. Accuracies and hard models,
    whose concepts are only 0 or 1, round it at 0.5.
    """
    column = Column(name, [], meanings=meanings)
    scores, is_valid = column.encode_all(table.text(name))
    fix = f"If people rated or measured it, rescale the column, or round it. {NOT_TRUE_CONCEPTS}"
    require_cells(is_valid, table.text(name), "a score from 0 to 1", fix)
    table.notes.append(f"The concept {name!r} was read as soft: a score from 0 to 1.")
    if np.nanmax(scores) < 0.5 or np.nanmin(scores) >= 0.5:
        table.notes[-1] += (
            " Its scores never cross 0.5, so accuracies and hard models see a constant. "
            "If people rated it, stretch them from 0 to 1."
        )
    if (
        len(np.unique(scores[~np.isnan(scores)])) > MAX_STATES
        and NOT_TRUE_CONCEPTS not in table.notes
    ):
        table.notes.append(NOT_TRUE_CONCEPTS)
    return column


def _refuse_strays(cells: pd.Series, keys: set[str], understood: list[str]) -> None:
    """Raise if a column with these `keys` is yes and no, but for a few cells that must be slips.

    A blank and the keys that are `understood` are no slips.
    If every value is a number, only a lone odd cell counts as one.
    """
    if not {0, 1} <= {YES_NO.get(key) for key in keys}:
        return
    is_usual = cells.map(key_of).isin([*YES_NO, *understood, ""])
    has_words = None in map(number_of, keys)
    most_slips = max(1, STRAY_SHARE * len(cells)) if has_words else 1
    if (~is_usual).sum() <= most_slips:
        rule = "yes or no like the rest of its column, or blank"
        if UNCERTAIN in keys:
            rule += ", unless --uncertain reads it"
        require_cells(is_usual, cells, rule)


def _require_few(states: list[str], name: str, rows: int) -> None:
    """Raise if the column `name`, of so many `rows`, has too many states for a category.

    A category may have `MAX_STATES` states at most, and needs two rows for each on average.
    """
    if len(states) > min(MAX_STATES, rows // 2):
        raise CbmlibError(
            f"The column {name!r} has {len(states):,} different values, too many for categories "
            f"({MAX_STATES} at most, with two rows each). Leave it out, or merge values."
        )


def _findings_column(
    table: Table, name: str, cells: list[str], separator: str, meanings: Meanings
) -> Column:
    """Return the coding of a column whose different `cells` list findings, as Edema|Mass does.

    Each finding becomes a concept of its own, which is 1 in the rows that list it.
    """
    lists = [findings_in(cell, separator) for cell in cells if not says_no_value(cell)]
    findings = {key_of(finding): finding for listed in lists for finding in listed}
    if findings.keys() <= {*YES_NO, UNCERTAIN}:
        raise CbmlibError(
            f"The concept {name!r} lists several votes or values in one cell. Give their mean, or "
            "a column for each."
        )
    states = ordered(pd.Series(findings))
    # If the findings still look like lists themselves, the column has a second separator.
    second = separator_of(states)
    if second in (*PUNCTUATION, *CONJUNCTIONS) and separator != "|":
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
        codes = distinct.str.fullmatch(CODED, case=False).sum()
        if len(distinct) > 2 * FEW_STATES or codes < max(2, len(distinct) / 4):
            return Column(name, [])
    states = ordered(read_states(table, name))
    _require_few(states, name, len(table))
    if not states:
        return Column(name, [])
    table.notes.append(
        f"The feature {name!r} was read as {len(states)} categories, and not as numbers."
    )
    # Nothing shows a feature's states, and any of them may be people, so none is kept readable.
    return Column(name, states).hidden()
