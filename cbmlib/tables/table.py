"""A table's cells, and the choice of its columns by the names and patterns that users type."""

import csv
import fnmatch
import re
import unicodedata
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from cbmlib.errors import CbmlibError, require_known
from cbmlib.tables.encodings import NOT_UTF8
from cbmlib.tables.identifiers import identifying

TEXT = "string[pyarrow]"
TOTALS = ("total", "totals", "grand total", "sum", "mean", "average", "summe", "gesamt")
ADD_HEADER = (
    "To name the columns c1, c2 and so on, in Python: "
    "pandas.read_csv(path, header=None, sep=None, engine='python', skipinitialspace=True)"
    ".rename(columns=lambda n: f'c{n + 1}').to_csv('table.csv', index=False)"
)
THE_REST = "*"
NO_PLAIN_VALUE = "<no plain value>"  # stands for a cell of nested lists or the like
SINGLE_ROLES = ("label", "image", "text", "split", "group")  # each is one column
ROW_NAMES = "row names"  # what a first column without a name can be called
SPLIT_OF_FILE = -1  # the position of a hidden column: the split that a row's file stands for
INDEX = re.compile(r"Unnamed: [0-9.]+|__index_level_[0-9]+__")  # as pandas stores row numbers
WILDCARDS = frozenset("*?[")


def plain(name: str) -> str:
    """Return a name without what does not tell two apart: case, spacing and underscores."""
    return " ".join(unicodedata.normalize("NFKC", name).replace("_", " ").split()).casefold()


def is_number(text: str) -> bool:
    return bool(re.fullmatch(r"[-+]?[.,]?\d[\d.,]*(e[-+]?\d+)?", text, re.IGNORECASE))


def items_of(pattern: str) -> list[str]:
    """Return the parts between commas. A name that holds a comma goes in double quotes."""
    parts = next(csv.reader([" ".join(pattern.splitlines())], skipinitialspace=True), [])
    return [part.strip() for part in parts if part.strip()]


def as_pattern(names: Any) -> Any:
    """Write a list of names as `items_of` reads them. Anything else stays as it is."""
    if names is None or isinstance(names, str):
        return names
    names = [str(name).replace('"', '""') for name in np.atleast_1d(names)]
    return names[0] if len(names) == 1 and '"' not in names[0] else '"' + '","'.join(names) + '"'


class Header:
    """A row of column names, and the positions that a name or a pattern picks."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = ["" if INDEX.fullmatch(name) else name for name in names]
        self._positions: dict[str, list[int]] = {}
        if names and (uncommented := self.names[0].lstrip("# ")) not in ("", self.names[0]):
            self._positions[plain(self.names[0])] = [0]
            self.names[0] = uncommented  # as numpy.savetxt writes a header
        for position, name in enumerate(self.names):
            if name:  # an index column has none, and is never meant
                self._positions.setdefault(plain(name), []).append(position)
        self._has_row_names = self.names[:1] == [""] and ROW_NAMES not in self._positions

    def named(self, name: str) -> list[int]:
        """Return the positions of the columns of that name. An exact spelling wins."""
        if self._has_row_names and plain(name) == ROW_NAMES:
            return [0]
        positions = self._positions.get(plain(name), [])
        return [position for position in positions if self.names[position] == name] or positions

    def spelt(self, position: int) -> str:
        return ROW_NAMES if position == 0 and self._has_row_names else self.names[position]

    def spellings(self) -> list[str]:
        return [self.spelt(position) for position in range(len(self.names))]

    def matching(self, item: str) -> list[int]:
        """Return the positions that `item` picks as a name, or else as a shell-style pattern."""
        if (positions := self.named(item)) or WILDCARDS.isdisjoint(item):
            return positions
        keys = fnmatch.filter(self._positions, plain(item))
        return sorted({position for key in keys for position in self._positions[key]})

    def assigned(self, assignment: str) -> tuple[int, str] | None:
        """Return the position and the value that NAME=VALUE gives. Either part may hold an =."""
        for cut, letter in enumerate(assignment):
            if letter == "=" and (positions := self.named(assignment[:cut].strip())):
                return positions[0], assignment[cut + 1 :]
        return None

    def fit(self, patterns: Sequence[str]) -> tuple[int, int]:
        """Score this row as the header: count the patterns that it matches, and its words."""
        items = {item for pattern in patterns for item in (pattern, *items_of(pattern))}
        words = sum(name[:1].isalpha() for name in self.names)
        return sum(bool(self.matching(item)) for item in items), words


@dataclass(frozen=True)
class Table:
    """The cells of one or more files under their header, whatever the format."""

    path: Path  # the first file
    header: Header
    cells: pd.DataFrame  # by (file, line) and position: stripped text, floats or images' bytes
    decimal: str | None = None  # the user's word on what 1,234 and 1.234 mean
    letter_case: str | None = None  # the user's word on whether AA and aa are two values
    points_are_usual: bool = True  # not so between semicolons
    notes: list[str] = field(default_factory=list)  # how anything surprising was read
    # For the mark in a number such as 1.234, the decimal mark by which it is read.
    marks: dict[str, str] = field(default_factory=dict)
    joined: dict[int, pd.Index] = field(default_factory=dict)  # the lines of another file's columns

    @classmethod
    def of(cls, path: Path, header: Header, cells: pd.DataFrame, **options: Any) -> "Table":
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
        return cls(path, header, cells.set_axis(places), **options)

    def rows(self, kept: np.ndarray) -> "Table":
        joined = {position: places[kept] for position, places in self.joined.items()}
        return replace(self, cells=self.cells.iloc[kept], joined=joined)

    def merging(self, names: Sequence[str], name: str, cells: Any) -> "Table":
        """Return the table with one new column in place of the columns `names`."""
        kept = ["" if old_name in names else old_name for old_name in self.header.names]
        added = pd.DataFrame({len(kept): pd.array(cells, TEXT)}, self.cells.index)
        return replace(
            self, header=Header([*kept, name]), cells=pd.concat([self.cells, added], axis=1)
        )

    @property
    def places(self) -> pd.DataFrame:
        """Each row's line, and its file if there are several."""
        places = self.cells.index.to_frame(index=False)
        return places if places["file"].nunique() > 1 else places[["line"]]

    def __len__(self) -> int:
        return len(self.cells)

    def name(self, name: str) -> str:
        """Return the header's spelling of one column."""
        return self._spelling(name, self.header.named(name))[0]

    def names(self, pattern: str, taken: Collection[str] = ()) -> list[str]:
        """Return the columns that the names and wildcards match. A wildcard skips `taken`."""
        chosen = []
        for item in [pattern] if self.header.named(pattern) else items_of(pattern) or [pattern]:
            if not self.header.named(item):
                matches = self._spelling(item, self.header.matching(item), several=True)
                chosen += [name for name in matches if name not in taken]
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
        singles = {name for names in roles.values() for name in names}
        labels = self.text(roles["label"][0]) if roles.get("label") else None
        takes_rest = {role: THE_REST in items_of(pattern) for role, pattern in patterns.items()}
        for role in sorted(patterns, key=takes_rest.__getitem__):
            taken = {name for names in roles.values() for name in names}
            names = self.names(patterns[role], taken if takes_rest[role] else singles)
            roles[role] = self._without_identifiers(names, role, patterns[role], labels)
            if takes_rest[role]:
                self.notes.append(
                    f"--{role} '*' took {len(roles[role])} columns, first {roles[role][:8]}."
                )

        first: dict[str, str] = {}
        for role, names in roles.items():
            for name in names:
                other = first.setdefault(name, role)
                if other != role and {other, role} != {"representation", "features"}:
                    raise CbmlibError(
                        f"--{other} and --{role} both take the column {name!r}. Narrow one of them."
                    )
        return roles

    def _without_identifiers(
        self, names: list[str], role: str, pattern: str, labels: pd.Series | None
    ) -> list[str]:
        """Leave out the row counters, ids and people's names that only a wildcard matched."""
        items = [pattern, *items_of(pattern)]
        named = {self.header.spelt(at) for item in items for at in self.header.named(item)}
        kinds = {name: identifying(self[name], labels) for name in names if name not in named}
        skipped = {name: kind for name, kind in kinds.items() if kind}
        if skipped:
            listed = ", ".join(f"{name!r} ({kind})" for name, kind in islice(skipped.items(), 10))
            note = f"--{role} passed over {listed}. To use such a column, name it in full."
            if len(skipped) == len(names):
                raise CbmlibError(f"No column is left: {note}")
            self.notes.append(note)
        return [name for name in names if name not in skipped]

    def __getitem__(self, name: str) -> pd.Series:
        """Return one column, indexed by file and line."""
        name = self.name(name)
        position = self.header.named(name)[0]
        return (
            self.cells[position].rename(name).set_axis(self.joined.get(position, self.cells.index))
        )

    def text(self, name: str) -> pd.Series:
        return as_text(self[name])

    def _spelling(self, item: str, positions: Sequence[int], several: bool = False) -> list[str]:
        names = [self.header.spelt(position) for position in positions]
        if not names:
            every = self.header.spellings()
            try:
                require_known("column", item, [*filter(None, every)])
            except CbmlibError as error:
                hint = f" {NOT_UTF8}" if NOT_UTF8 in self.notes else ""
                if sum(map(is_number, every)) > len(every) / 2:
                    hint += f" If the file has no header, add one. {ADD_HEADER}"
                raise CbmlibError(f"{self.path}: {error}{hint}") from None
        if len(set(names)) < len(names) or (len(names) > 1 and not several):
            raise CbmlibError(f"{self.path} has two columns of one name for {item!r}. Rename one.")
        return names


def holds_images(cells: pd.Series) -> bool:
    """Say whether the cells are the bytes of files."""
    return cells.dtype == object


def as_text(cells: pd.Series) -> pd.Series:
    shown = cells.map(lambda _: "<an image>", "ignore") if holds_images(cells) else cells
    return shown.astype(TEXT).fillna("")


def first_of(cells: pd.Series) -> str:
    """Describe the first cell, as in: Line 2 of a.csv has 'x' under 'ripe'."""
    (file, line), cell = cells.index[0], as_text(cells[:1]).iloc[0]
    return (
        f"Line {line} of {file} has {repr(cell[:100]) if cell else 'a blank'} under {cells.name!r}"
    )


def require_cells(valid: Any, cells: pd.Series, rule: str, fix: str = "") -> None:
    """Raise at the first cell that is not `valid`. `fix` is for a fault that many lines share."""
    wrong = cells[~np.asarray(valid, bool)]
    if not len(wrong):
        return
    advice = "Mend or remove that line."
    if len(wrong) > 1:
        count = "Every line fails" if len(wrong) == len(cells) else f"{len(wrong):,} lines fail"
        usual = "Check that it is the right column." if len(wrong) == len(cells) else "Mend them."
        advice = f"{count} alike. {fix or usual}"
    raise CbmlibError(f"{first_of(wrong)}, which must be {rule}. {advice}")
