"""Matching the names and patterns that users type to the columns of a header."""

import csv
import fnmatch
import re
import unicodedata
from collections.abc import Sequence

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
