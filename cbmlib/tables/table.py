"""A table's cells, and the choice of its columns by the names and patterns that users type."""

import csv
import fnmatch
import re
import unicodedata
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

from cbmlib.errors import CbmlibError, require_known

TEXT = "string[pyarrow]"
TOTALS = ("total", "totals", "grand total", "sum", "mean", "average", "summe", "gesamt")
NOT_UTF8 = "The file was read as Windows-1252. If its names look garbled, save it as UTF-8."
THE_REST = "*"
SINGLE_ROLES = ("label", "image", "split", "group")  # each is one column
INDEX = re.compile(r"Unnamed: [0-9.]+|__index_level_[0-9]+__")  # as pandas stores row numbers
WILDCARDS = frozenset("*?[")


def plain(name: str) -> str:
    """Letter case, spaces and underscores do not tell two names apart."""
    return " ".join(unicodedata.normalize("NFKC", name).replace("_", " ").split()).casefold()


def items_of(pattern: str) -> list[str]:
    """The parts between commas. A name with a comma of its own goes in double quotes."""
    parts = next(csv.reader([" ".join(pattern.splitlines())], skipinitialspace=True), [])
    return [part.strip() for part in parts if part.strip()]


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

    def named(self, name: str) -> list[int]:
        """The columns of that name: those spelt exactly so, if there are any."""
        found = self._positions.get(plain(name), [])
        return [position for position in found if self.names[position] == name] or found

    def matching(self, item: str) -> list[int]:
        """A name, or else a shell-style pattern."""
        if (found := self.named(item)) or WILDCARDS.isdisjoint(item):
            return found
        keys = fnmatch.filter(self._positions, plain(item))
        return sorted({position for key in keys for position in self._positions[key]})

    def assigned(self, assignment: str) -> tuple[int, str] | None:
        """The column and the value of NAME=VALUE. Either may hold an = of its own."""
        for cut, letter in enumerate(assignment):
            if letter == "=" and (found := self.named(assignment[:cut].strip())):
                return found[0], assignment[cut + 1 :]
        return None

    def fit(self, patterns: Sequence[str]) -> tuple[int, int]:
        """How like the wanted header this row is: by what it matches, then by its words."""
        items = {item for pattern in patterns for item in (pattern, *items_of(pattern))}
        words = sum(name[:1].isalpha() for name in self.names)
        return sum(bool(self.matching(item)) for item in items), words


@dataclass(frozen=True)
class Table:
    """A file's cells under their header, whatever its format."""

    path: Path
    header: Header
    cells: pd.DataFrame  # by line and position: stripped text, or Parquet's floats
    decimal: str | None = None  # the user's word on what 1,234 and 1.234 mean
    points_are_usual: bool = True  # not so between semicolons
    notes: list[str] = field(default_factory=list)  # how anything surprising was read

    def __post_init__(self) -> None:
        if not len(self):
            raise CbmlibError(f"{self.path} has a header and no rows. Save it again.")
        for position, cell in self.cells.iloc[-1, :2].items():
            if plain(str(cell)).rstrip(":") in TOTALS and (self.cells[position] == cell).sum() == 1:
                raise CbmlibError(
                    f"Line {self.cells.index[-1]} of {self.path} is a row of totals ({cell!r}), "
                    "and no example. Remove that line."
                )

    def __len__(self) -> int:
        return len(self.cells)

    def name(self, name: str) -> str:
        """The header's spelling of one column."""
        return self._spelling(name, self.header.named(name))[0]

    def names(self, pattern: str, taken: Collection[str] = ()) -> list[str]:
        """The columns that comma-separated names or wildcards match. A wildcard skips `taken`."""
        chosen = []
        for item in [pattern] if self.header.named(pattern) else items_of(pattern) or [pattern]:
            if not self.header.named(item):
                found = self._spelling(item, self.header.matching(item), several=True)
                chosen += [name for name in found if name not in taken]
            elif (name := self.name(item)) in taken:
                raise CbmlibError(f"The column {name!r} is given two roles. Leave it out of one.")
            else:
                chosen.append(name)
        if not chosen:
            raise CbmlibError(
                f"{pattern!r} matches only columns that have another role. Change it."
            )
        return list(dict.fromkeys(chosen))

    def roles(self, **given: str | None) -> dict[str, list[str]]:
        """Each role's columns, from one name or from a pattern. A role that is None gets none.

        No wildcard takes a column that has a single role, and a bare * takes what is left.
        """
        roles: dict[str, list[str]] = {role: [] for role in given}
        patterns = {role: pattern for role, pattern in given.items() if pattern is not None}
        for role in SINGLE_ROLES:
            if role in patterns:
                roles[role] = [self.name(patterns.pop(role))]
        singles = {name for names in roles.values() for name in names}
        for role in sorted(patterns, key=lambda role: patterns[role] == THE_REST):
            taken = {name for names in roles.values() for name in names}
            roles[role] = self.names(
                patterns[role], taken if patterns[role] == THE_REST else singles
            )
            if patterns[role] == THE_REST:  # an id among them would carry the rows' order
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

    def __getitem__(self, name: str) -> pd.Series:
        """One column, by line."""
        name = self.name(name)
        return self.cells[self.header.named(name)[0]].rename(name)

    def text(self, name: str) -> pd.Series:
        return self[name].astype(TEXT).fillna("")

    def _spelling(self, item: str, positions: Sequence[int], several: bool = False) -> list[str]:
        names = [self.header.names[position] for position in positions]
        if not names:
            try:
                require_known("column", item, [name for name in self.header.names if name])
            except CbmlibError as error:
                hint = f" {NOT_UTF8}" * (NOT_UTF8 in self.notes)
                raise CbmlibError(f"{self.path}: {error}{hint}") from None
        if len(set(names)) < len(names) or (len(names) > 1 and not several):
            raise CbmlibError(f"{self.path} has two columns of one name for {item!r}. Rename one.")
        return names


def require_cells(valid: pd.Series | np.ndarray, cells: pd.Series, path: Path, rule: str) -> None:
    """Raise at the first cell that is not `valid`."""
    wrong = cells[~np.asarray(valid, bool)]
    if len(wrong):
        found = repr(cell[:60]) if (cell := str(wrong.iloc[0])) else "a blank"
        raise CbmlibError(
            f"Line {wrong.index[0]} of {path} has {found} under {cells.name!r}, "
            f"which must be {rule}. Mend or remove that line."
        )
