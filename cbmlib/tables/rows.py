"""Delimited text and workbooks, whose header has to be found among their first rows.

pandas would read the cells too. But it tells no cell's line, fills up a line that was cut short,
reads a formula without a result as a blank, and holds a whole sheet before its size is known.

`wanted` holds the user's options that name columns. Each is a name, a wildcard such as c_*, or
several of these with commas between them. The header is the row that matches most of them, and
among equals the one with most words. `require_within` raises if a file has too many rows, columns,
cells or bytes.
"""

import csv
import io
import re
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain, islice
from pathlib import Path
from typing import Any

import pandas as pd

from cbmlib.errors import CbmlibError, require_known
from cbmlib.tables.cells import number_of
from cbmlib.tables.column_names import Header, items_of, plain
from cbmlib.tables.files import require_within
from cbmlib.tables.table import ADD_HEADER, NUMBER, TEXT, Table

HEADER_WITHIN = 30  # rows; a title may stand above the header
CHUNK = 2_000_000  # cells held as Python strings at a time
DELIMITERS = ",;\t|"
END = "\uffff"  # marks the end of a text. Unicode keeps it out of the text itself.
LINE = re.compile(r"[^\r\n]*(\r\n|\r|\n)|[^\r\n]+")  # StringIO would take 4 bytes a letter
Row = tuple[int, list[str]]  # its line, counted from 1, and its stripped cells


@dataclass(frozen=True)
class HeaderRow:
    """A row that may be the header."""

    line: int
    names: list[str]
    matches: int  # how many of the user's names and wildcards it holds
    words: int  # how many of its cells start with a letter

    @property
    def fit(self) -> tuple[int, int]:
        return self.matches, self.words


def from_delimited(text: str, path: Path, wanted: Sequence[str]) -> Table:
    """Read CSV or the like, with the delimiter and header that best match the names `wanted`."""
    delimiter, header = _find_delimiter(text, path, wanted)
    body = _below(header.line, _text_rows(text, delimiter, path))
    first_rows = list(islice(body, 1000))
    # R writes no name for its row names. Between bare commas, a decimal comma would look the same.
    may_have_row_names = delimiter != "," or re.match(r'"[^\r\n]*[\r\n]+"', text)
    have_extra_cell = all(len(cells) == len(header.names) + 1 for _, cells in first_rows)
    if may_have_row_names and have_extra_cell and any(cells[-1] for _, cells in first_rows):
        header = replace(header, names=["", *header.names])
    table = _as_table(header, chain(first_rows, body), path, is_ragged=False)
    return replace(table, points_are_usual=delimiter != ";")


def _find_delimiter(text: str, path: Path, wanted: Sequence[str]) -> tuple[str, HeaderRow]:
    """Return the delimiter under which a row is most like the header, and that row."""

    def rows_until_error(delimiter: str) -> Iterator[Row]:
        with suppress(CbmlibError):  # a wrong delimiter may fail, and the right one is read again
            yield from _text_rows(text, delimiter, path)

    headers = {mark: _find_header(rows_until_error(mark), wanted) for mark in DELIMITERS}
    delimiter = max(headers, key=lambda mark: headers[mark].fit)
    best = headers[delimiter]
    # Spaces are also found within cells, so they part a table only where nothing else does.
    if len(best.names) < 2:
        spaced = _find_header(rows_until_error(" "), wanted)
        # A bare * matches any row, so its match is no evidence for a single column.
        if spaced.matches > best.matches or not best.matches or "*" in wanted:
            return " ", spaced
    return delimiter, best


def _find_header(rows: Iterator[Row], wanted: Sequence[str]) -> HeaderRow:
    """Return the first of the top rows that fits the names `wanted` best.

    If all rows are empty, the result has no names, and a fit that any real row beats.
    """
    items = {item for pattern in wanted for item in (pattern, *items_of(pattern))}
    candidates = [HeaderRow(line=0, names=[], matches=-1, words=0)]
    for line, cells in islice(_below(0, rows), HEADER_WITHIN):
        header = Header(cells)
        matches = sum(bool(header.matching(item)) for item in items)
        words = sum(name[:1].isalpha() for name in header.names)
        candidates.append(HeaderRow(line, cells, matches, words))
    return max(candidates, key=lambda candidate: candidate.fit)


def _below(header_line: int, rows: Iterator[Row]) -> Iterator[Row]:
    """Return the rows after that line, without the empty ones."""
    return ((line, cells) for line, cells in rows if line > header_line and any(cells))


def _as_table(header: HeaderRow, body: Iterator[Row], path: Path, is_ragged: bool) -> Table:
    """Return the rows as a table. Unless it `is_ragged`, each must be as long as the header.

    A sheet is ragged, since it does not store the empty cells at a row's end. Columns after the
    last one with a name are dropped. Raise if the header looks like a row of data.
    """
    names = header.names
    if not names:
        raise CbmlibError(f"{path} is empty. Save it again.")
    width = 1 + max(position for position, name in enumerate(names) if name)
    require_within(path, columns=width)
    chunks = []
    row_count = 0
    while rows := dict(islice(body, CHUNK // width)):
        row_count += len(rows)
        require_within(path, row_count, width)
        for line, cells in rows.items():
            if not is_ragged and (len(cells) < width or any(cells[len(names) :])):
                cause = "is cut short" if len(cells) < width else "has bare commas"
                raise CbmlibError(
                    f"Line {line} of {path} has {len(cells)} cells, but the header has "
                    f"{len(names)}. Mend that line; if the file {cause}, save it again."
                )
        grid = [cells[:width] + [""] * (width - len(cells)) for cells in rows.values()]
        chunks.append(pd.DataFrame(grid, index=list(rows), dtype=TEXT))
    if chunks and _is_example(names[:width], chunks[0][:1000]):
        raise CbmlibError(
            f"{path} has no header with the columns that you named. Line {header.line} fits them "
            f"best, and is an example like those below it. {ADD_HEADER}"
        )
    return Table.of(path, names[:width], pd.concat(chunks or [pd.DataFrame()]))


def _is_example(names: list[str], below: pd.DataFrame) -> bool:
    """Say whether a would-be header holds only numbers, and words that its columns hold too.

    Numbers that rise from left to right are names, such as years or pandas' 0, 1, 2.

    It is then a row of data, and the file has no header. `below` holds the first rows under it,
    with the columns named by their positions.
    """
    examples = below[(below != names).any(axis=1)]  # stacked files may repeat their header
    words = {at: name for at, name in enumerate(names) if name and not NUMBER.fullmatch(name)}
    if words:
        return all((examples[at] == word).any() for at, word in words.items())
    numbers = pd.Index([number_of(name) for name in names if name])
    return not (numbers.is_monotonic_increasing and numbers.is_unique)


def _text_rows(text: str, delimiter: str, path: Path) -> Iterator[Row]:
    """Yield the rows of delimited text, and raise where a quote is not closed."""
    if delimiter == " ":  # tabs count as spaces, and those at a line's end part nothing
        text = re.sub(r"(?<! ) +(?=[\r\n]|$)", "", text.replace("\t", " "))
    row_lines: list[str] = []  # a quoted cell may take several

    def lines() -> Iterator[str]:
        for match in LINE.finditer(text):
            row_lines.append(match.group())
            yield row_lines[-1]
        yield END  # a row of its own, unless a quote is still open

    line = 1
    try:
        for cells in csv.reader(lines(), delimiter=delimiter, skipinitialspace=True):
            if cells == [END]:
                return
            if cells and cells[-1].endswith(END):
                raise csv.Error("it runs to the end of the file")
            # A quoted cell may span lines. But if each of those lines has the delimiters of a whole
            # row, two stray quotes have merged rows that were meant to be apart.
            are_whole_rows = (part.count(delimiter) == len(cells) - 1 for part in row_lines)
            if len(row_lines) > 1 and len(cells) > 1 and all(are_whole_rows):
                raise csv.Error(f"one cell would swallow the next {len(row_lines) - 1} rows")
            yield line, [*map(str.strip, cells)]
            line += len(row_lines)
            row_lines.clear()
    except csv.Error as error:
        raise CbmlibError(
            f"Line {line} of {path} is not CSV ({error}). Look for a quote that is not closed."
        ) from error


def from_workbook(path: Path, wanted: Sequence[str], sheet: str | None) -> Table:
    """Read the named sheet of an xlsx file, or the one that best matches the names `wanted`."""
    from openpyxl import load_workbook  # slow to import

    with zipfile.ZipFile(path) as archive:
        require_within(path, size=sum(member.file_size for member in archive.infolist()))

    @cache
    def workbook(with_results: bool) -> Any:
        content = io.BytesIO(path.read_bytes())  # openpyxl would judge a path by its suffix
        return load_workbook(content, read_only=True, data_only=with_results, keep_links=False)

    titles = [worksheet.title for worksheet in workbook(False).worksheets]
    if sheet is not None:
        sheet = next((title for title in titles if plain(title) == plain(sheet)), sheet)
        titles = [require_known("sheet", sheet, titles)]
    headers = {title: _find_header(_sheet_rows(workbook, title, path), wanted) for title in titles}
    best = max(titles, key=lambda title: headers[title].fit)
    rivals = [title for title in titles if headers[title].matches == headers[best].matches > 0]
    if len(rivals) > 1:
        raise CbmlibError(f"The sheets {rivals} of {path} all fit. Choose one with --sheet.")
    body = _below(headers[best].line, _sheet_rows(workbook, best, path))
    return _as_table(headers[best], body, path, is_ragged=True)


def _sheet_rows(workbook: Callable[[bool], Any], title: str, path: Path) -> Iterator[Row]:
    """Yield a sheet's rows. A formula gives its stored result, or its own text if it has none.

    `workbook(True)` has the results in place of the formulas. It is read from the first formula on.
    """

    def values(with_results: bool, first_line: int) -> Iterator[Any]:
        sheet = workbook(with_results)[title]
        sheet.reset_dimensions()  # many programs store a wrong size
        return sheet.iter_rows(min_row=first_line, values_only=True)

    results = None
    for line, cells in enumerate(values(with_results=False, first_line=1), start=1):
        require_within(path, line, len(cells))
        if results is None and any(map(_is_formula, cells)):
            results = values(with_results=True, first_line=line)
        if results is not None:
            pairs = zip(cells, next(results), strict=True)
            cells = [cell if result is None else result for cell, result in pairs]
        yield line, [_cell_text(cell) for cell in cells]


def _is_formula(cell: object) -> bool:
    """Say whether a cell is a formula: text after =, or openpyxl's object for an array formula."""
    return cell.startswith("=") if isinstance(cell, str) else "Formula" in type(cell).__name__


def _cell_text(cell: object) -> str:
    """Return a sheet's cell as text.

    The number 1.234 is written as 1.2340, so that its point cannot later be taken for one that sets
    off thousands.
    """
    text = "" if cell is None else str(cell).strip()
    if isinstance(cell, float) and re.fullmatch(r"-?[1-9]\d{0,2}\.\d{3}", text):
        return f"{text}0"
    return text
