"""A table's cells by name, whatever the format of its files, and errors that name their lines.

A role is what a column is used for, such as the label, the concepts or the features. The user gives
each by an option of that name, as a pattern: names and wildcards with commas between them
(`items_of` parts them). `header.named` returns the positions of the columns of one name, whatever
its letter case and spacing. `header.spellings` has the name by which the user can call each column,
or "" if there is none.
"""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from cbmlib.errors import CbmlibError, require_known
from cbmlib.tables.column_names import Header, items_of, plain
from cbmlib.tables.files import NOT_UTF8
from cbmlib.tables.identifiers import identifying

TEXT = "string[pyarrow]"
TOTALS = ("total", "totals", "grand total", "sum", "mean", "average", "summe", "gesamt")
ADD_HEADER = (
    "To name the columns c1, c2 and so on, in Python: "
    "pandas.read_csv(path, header=None, sep=None, engine='python', skipinitialspace=True)"
    ".rename(columns=lambda n: f'c{n + 1}').to_csv('table.csv', index=False)"
)
NUMBER = re.compile(r"[-+]?[.,]?\d[\d.,]*([eE][-+]?\d+)?")  # with either decimal mark
NO_PLAIN_VALUE = "<no plain value>"  # stands for a cell of nested lists or the like
NOT_TRUE_CONCEPTS = (
    "A vision-language model's scores are not true concepts on any scale, and leakage cannot be "
    "measured against them. For those, test whether they beat random directions: `cbmlib control`, "
    "or random_control in Python."
)
SINGLE_ROLES = ("label", "image", "text", "split", "group")  # each is one column
SPLIT_OF_FILE = -1  # the position of a hidden column: the split that a row's file stands for


@dataclass(frozen=True)
class Table:
    """The cells of one or more files under their header."""

    path: Path  # of the first file
    header: Header
    cells: pd.DataFrame  # by (file, line) and position: stripped text, floats or images' bytes
    decimal: str | None = None  # the user's --decimal
    letter_case: str | None = None  # the user's --letter-case
    points_are_usual: bool = True  # as the decimal mark. They are not between semicolons.
    notes: list[str] = field(default_factory=list)  # how anything surprising was read
    # For the mark in an ambiguous number such as 1.234, the decimal mark by which it was read.
    marks: dict[str, str] = field(default_factory=dict)
    # For the position of a column that came from another file, its own files and lines.
    joined: dict[int, pd.Index] = field(default_factory=dict)

    @classmethod
    def of(cls, path: Path, names: Sequence[str], cells: pd.DataFrame) -> "Table":
        """Make a table of one file's cells, which are indexed by their lines."""
        if not len(cells):
            raise CbmlibError(f"{path} has a header and no rows. Save it again.")
        for position, cell in cells.iloc[-1, :2].items():
            if plain(str(cell)).rstrip(":") in TOTALS and (cells[position] == cell).sum() == 1:
                raise CbmlibError(
                    f"Line {cells.index[-1]} of {path} is a row of totals ({cell!r}), "
                    "and no example. Remove that line."
                )
        places = pd.MultiIndex.from_product([[str(path)], cells.index], names=["file", "line"])
        return cls(path, Header(names), cells.set_axis(places))

    def __len__(self) -> int:
        return len(self.cells)

    def __getitem__(self, name: str) -> pd.Series:
        """Return one column, indexed by file and line."""
        return self.column_at(self._position(name))

    def column_at(self, position: int) -> pd.Series:
        """Return the column at a position of the header, indexed by file and line."""
        places = self.joined.get(position, self.cells.index)
        return self.cells[position].rename(self.header.spellings[position]).set_axis(places)

    def text(self, name: str) -> pd.Series:
        """Return one column as text, with "" for a blank."""
        return as_text(self[name])

    @property
    def places(self) -> pd.DataFrame:
        """Each row's line, and its file if there are several."""
        places = self.cells.index.to_frame(index=False)
        return places if places["file"].nunique() > 1 else places[["line"]]

    def rows(self, kept: np.ndarray) -> "Table":
        """Return the rows that a mask or an array of positions picks."""
        joined = {position: places[kept] for position, places in self.joined.items()}
        return replace(self, cells=self.cells.iloc[kept], joined=joined)

    def with_columns(self, columns: list[pd.Series]) -> "Table":
        """Return the table with more columns, each of which keeps its own files and lines."""
        added = dict(enumerate(columns, start=len(self.header.names)))
        cells = pd.DataFrame({at: column.array for at, column in added.items()}, self.cells.index)
        return replace(
            self,
            header=Header([*self.header.names, *(column.name for column in columns)]),
            cells=pd.concat([self.cells, cells], axis=1),
            joined=self.joined | {at: column.index for at, column in added.items()},
        )

    def name(self, name: str) -> str:
        """Return the header's spelling of one column."""
        return self.header.spellings[self._position(name)]

    def names(self, pattern: str, taken: Collection[str] = ()) -> list[str]:
        """Return the columns that the names and wildcards match. A wildcard skips `taken`."""
        items = items_of(pattern)
        if self.header.named(pattern) or not items:
            items = [pattern]
        chosen = []
        for item in items:
            matches = [self.header.names[position] for position in self.header.matching(item)]
            if matches and not self.header.named(item):
                chosen += [self.name(name) for name in matches if name not in taken]
            elif (name := self.name(item)) in taken:
                raise CbmlibError(f"The column {name!r} is given two roles. Leave it out of one.")
            else:
                chosen.append(name)
        if not chosen:
            raise CbmlibError(
                f"{pattern!r} matches only columns that have another role. Change it."
            )
        return list(dict.fromkeys(chosen))

    def roles(self, **requested: str | None) -> dict[str, list[str]]:
        """Return each role's columns, from a name or a pattern. A role that is None gets none.

        No wildcard takes a column that has a single role, or one that identifies rows or people.
        A bare * takes what is left.
        """
        roles: dict[str, list[str]] = {role: [] for role in requested}
        patterns = {role: pattern for role, pattern in requested.items() if pattern is not None}
        for role in SINGLE_ROLES:
            if role in patterns:
                roles[role] = [self.name(patterns.pop(role))]
        singles = set().union(*roles.values())
        labels = self.text(roles["label"][0])
        takes_rest = {role: "*" in items_of(pattern) for role, pattern in patterns.items()}
        for role in sorted(patterns, key=lambda role: takes_rest[role]):
            taken = set().union(*roles.values()) if takes_rest[role] else singles
            names = self.names(patterns[role], taken)
            roles[role] = self._without_identifiers(names, role, patterns[role], labels)
            if takes_rest[role]:
                self.notes.append(
                    f"--{role} '*' took {len(roles[role])} columns, first {roles[role][:8]}."
                )
        _require_one_role_each(roles)
        return roles

    def _without_identifiers(
        self, names: list[str], role: str, pattern: str, labels: pd.Series
    ) -> list[str]:
        """Leave out the row counters, ids and people's names that only a wildcard matched.

        `names` are the columns that the `pattern` of this `role` matched. `identifying` says which
        of those three a column is, if any. It uses the rows' `labels` to spot numbers that were
        dealt out class by class. What is left out is added to the notes, and it is an error if
        nothing remains.
        """
        items = [pattern, *items_of(pattern)]
        named_in_full = {self.name(item) for item in items if self.header.named(item)}
        skipped = {}
        for name in names:
            if name not in named_in_full and (kind := identifying(self[name], labels)):
                skipped[name] = f"{name!r} ({kind})"
        if skipped:
            listed = ", ".join(islice(skipped.values(), 10))
            note = f"--{role} passed over {listed}. To use such a column, name it in full."
            if len(skipped) == len(names):
                raise CbmlibError(f"No column is left: {note}")
            self.notes.append(note)
        return [name for name in names if name not in skipped]

    def _position(self, name: str) -> int:
        """Return the position of the one column of that name, or raise with the likely cause."""
        positions = self.header.named(name)
        if len(positions) > 1:
            raise CbmlibError(f"{self.path} has two columns of one name for {name!r}. Rename one.")
        if not positions:
            spellings = self.header.spellings
            # No column has this name, so `require_known` always raises. Its message suggests the
            # nearest name and lists the others. The hints add two causes: names garbled by a
            # guessed encoding, which leaves the note `NOT_UTF8`, and a header of mostly numbers.
            try:
                require_known("column", name, [*filter(None, spellings)])
            except CbmlibError as error:
                hint = f" {NOT_UTF8}" if NOT_UTF8 in self.notes else ""
                if len([*filter(NUMBER.fullmatch, spellings)]) > len(spellings) / 2:
                    hint += f" If the file has no header, add one. {ADD_HEADER}"
                raise CbmlibError(f"{self.path}: {error}{hint}") from None
        return positions[0]


def _require_one_role_each(roles: dict[str, list[str]]) -> None:
    """Raise if two roles take one column.

    Only the representation, which is what an audited model's head reads, may share columns with the
    features, which are that model's inputs.
    """
    first_roles: dict[str, str] = {}
    for role, names in roles.items():
        for name in names:
            other = first_roles.setdefault(name, role)
            if other != role and {other, role} != {"representation", "features"}:
                fix = "Narrow one of them."
                if {other, role} == {"concepts", "representation"}:
                    fix += f" {NOT_TRUE_CONCEPTS}"
                raise CbmlibError(f"--{other} and --{role} both take the column {name!r}. {fix}")


def holds_images(cells: pd.Series) -> bool:
    """Say whether the cells are the bytes of files."""
    return cells.dtype == object


def as_text(cells: pd.Series) -> pd.Series:
    """Return the cells as text, with "" for a blank and a placeholder for an image's bytes."""
    if holds_images(cells):
        cells = cells.map(lambda _: "<an image>", na_action="ignore")
    return cells.astype(TEXT).fillna("")


def describe_first(cells: pd.Series) -> str:
    """Describe the first cell, as in: Line 2 of a.csv has 'x' under 'ripe'."""
    file, line = cells.index[0]
    cell = as_text(cells[:1]).iloc[0]
    shown = repr(cell[:100]) if cell else "a blank"
    return f"Line {line} of {file} has {shown} under {cells.name!r}"


def require_cells(valid: Any, cells: pd.Series, rule: str, fix: str = "") -> None:
    """Raise at the first cell that is not `valid`. `fix` is for a fault that many lines share."""
    wrong = cells[~np.asarray(valid, bool)]
    if not len(wrong):
        return
    if len(wrong) == 1:
        advice = "Mend or remove that line."
    elif len(wrong) == len(cells):
        advice = f"Every line fails alike. {fix or 'Check that it is the right column.'}"
    else:
        advice = f"{len(wrong):,} lines fail alike. {fix or 'Mend them.'}"
    raise CbmlibError(f"{describe_first(wrong)}, which must be {rule}. {advice}")
