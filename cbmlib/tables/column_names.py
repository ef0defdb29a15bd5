"""A table's header, and the columns that a user's names and wildcards pick from it."""

import csv
import fnmatch
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np

ROW_NAMES = "row names"  # what a first column without a name can be called
INDEX = re.compile(r"Unnamed: [0-9.]+|__index_level_[0-9]+__")  # as pandas stores row numbers
WILDCARDS = frozenset("*?[")


def plain(name: str) -> str:
    """Return a name without what does not tell two apart: case, spacing and underscores."""
    return " ".join(unicodedata.normalize("NFKC", name).replace("_", " ").split()).casefold()


def items_of(pattern: str) -> list[str]:
    """Return the parts between commas. A name that holds a comma goes in double quotes."""
    parts = next(csv.reader([" ".join(pattern.splitlines())], skipinitialspace=True), [])
    return [part.strip() for part in parts if part.strip()]


def as_pattern(names: Any) -> Any:
    """Return a list of names as one text that `items_of` reads. Text and None stay as they are."""
    if names is None or isinstance(names, str):
        return names
    escaped = [str(name).replace('"', '""') for name in np.atleast_1d(names)]
    if len(escaped) == 1 and '"' not in escaped[0]:
        return escaped[0]
    return ",".join(f'"{name}"' for name in escaped)


class Header:
    """A row of column names.

    Attributes
    ----------
    names : list of str
        Each column's name. It is "" for a column of row numbers, which no wildcard takes.
    spellings : list of str
        The same, but that a first column without a name is called "row names".
    """

    def __init__(self, names: Sequence[str]) -> None:
        self.names = ["" if INDEX.fullmatch(name) else name for name in names]
        self._positions: dict[str, list[int]] = {}  # by plain name
        if names and (uncommented := self.names[0].lstrip("# ")) not in ("", self.names[0]):
            self._positions[plain(self.names[0])] = [0]
            self.names[0] = uncommented  # numpy.savetxt writes its header as a comment
        for position, name in enumerate(self.names):
            if name:
                self._positions.setdefault(plain(name), []).append(position)
        self.spellings = list(self.names)
        if self.names[:1] == [""] and ROW_NAMES not in self._positions:
            self.spellings[0] = ROW_NAMES

    def named(self, name: str) -> list[int]:
        """Return the positions of the columns of that name. An exact spelling wins."""
        if self.spellings[:1] == [ROW_NAMES] and plain(name) == ROW_NAMES:
            return [0]
        positions = self._positions.get(plain(name), [])
        return [position for position in positions if self.names[position] == name] or positions

    def matching(self, item: str) -> list[int]:
        """Return the positions that `item` picks as a name, or else as a shell-style wildcard."""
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
