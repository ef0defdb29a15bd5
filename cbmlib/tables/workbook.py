"""The sheets of an xlsx file as rows of text. Formulas are never evaluated."""

import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any

from cbmlib.tables.limits import require_within
from cbmlib.tables.text import Row


class Workbook(ExitStack):
    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path = path
        with zipfile.ZipFile(path) as archive:
            require_within(path, size=sum(member.file_size for member in archive.infolist()))
        self.enter_context(warnings.catch_warnings(action="ignore"))  # of styles that we skip

    @property
    def sheets(self) -> list[str]:
        return [sheet.title for sheet in self._typed.worksheets]

    def rows(self, sheet: str) -> Iterator[Row]:
        """A formula gives its stored result, or its own text if it has none."""
        results = None
        for line, cells in enumerate(_values(self._typed[sheet]), start=1):
            require_within(self.path, line, len(cells))
            if results is None and any(map(_is_formula, cells)):
                results = _values(self._results[sheet], line)
            if results is not None:
                cells = [
                    typed if result is None else result
                    for typed, result in zip(cells, next(results), strict=True)
                ]
            yield line, [_as_text(cell) for cell in cells]

    @cached_property
    def _typed(self) -> Any:
        return self._open(data_only=False)

    @cached_property
    def _results(self) -> Any:
        return self._open(data_only=True)

    def _open(self, data_only: bool) -> Any:
        from openpyxl import load_workbook  # slow to import

        # An open file, because openpyxl judges a path by its suffix.
        file = self.enter_context(self.path.open("rb"))
        return load_workbook(file, read_only=True, data_only=data_only, keep_links=False)


def _values(sheet: Any, first: int = 1) -> Iterator[Any]:
    sheet.reset_dimensions()  # many programs store a wrong size
    return sheet.iter_rows(min_row=first, values_only=True)


def _is_formula(cell: object) -> bool:
    return cell.startswith("=") if isinstance(cell, str) else "Formula" in type(cell).__name__


def _as_text(cell: object) -> str:
    text = "" if cell is None else str(cell)
    # A fourth decimal, so that 1.234 cannot be taken for a thousand and more.
    return (
        f"{text}0"
        if isinstance(cell, float) and re.fullmatch(r"-?[1-9]\d{0,2}\.\d{3}", text)
        else text
    )
