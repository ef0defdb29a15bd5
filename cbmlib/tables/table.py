"""A table's cells, and the choice of its columns by name or pattern."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

from cbmlib.errors import CbmlibError, require_known
from cbmlib.tables.names import Header, items_of, plain
from cbmlib.tables.text import NOT_UTF8

TEXT = "string[pyarrow]"
TOTALS = ("total", "totals", "grand total", "sum", "mean", "average", "summe", "gesamt")


@dataclass(frozen=True)
class Table:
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
