"""From a CSV, TSV, xlsx or Parquet file to a `Table`. The content decides, and not the suffix."""

import csv
import io
import re
import warnings
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import compute, parquet

from cbmlib.errors import CbmlibError, require_known
from cbmlib.tables.files import first_bytes, parsing, read_text, require_within
from cbmlib.tables.table import TEXT, Header, Table, plain

LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
HEADER_WITHIN = 30  # rows; a title may stand above the header
CHUNK = 2_000_000  # cells held as Python strings at a time
END = "\uffff"  # Unicode keeps it out of text
DELIMITERS = ",;\t|"
_LINE = re.compile(r"[^\r\n]*(\r\n|\r|\n)|[^\r\n]+")  # StringIO would take 4 bytes a letter
Row = tuple[int, list[str]]  # its line, counted from 1, and its cells


def read_table(
    path: Path, wanted: Sequence[str], sheet: str | None = None, decimal: str | None = None
) -> Table:
    """The header is the row that best matches the names or patterns `wanted`."""
    if decimal is not None:
        require_known("decimal mark", decimal, (".", ","))
    start = first_bytes(path)
    if start.startswith(b"\xd0\xcf"):
        raise CbmlibError(f"{path} is an old or a locked Excel file. Save it as plain xlsx or CSV.")
    if start.startswith(b"PK\x03\x04"):
        with parsing(path, "an xlsx file"), warnings.catch_warnings(action="ignore"):  # on styles
            return Table(path, *_from_workbook(path, wanted, sheet), decimal)
    if sheet is not None:
        raise CbmlibError(f"{path} is not an xlsx file, so it has no sheets. Leave --sheet out.")
    if start.startswith(b"PAR1"):
        with parsing(path, "a Parquet file"):
            return Table(path, *_from_parquet(path), decimal)

    text, notes = read_text(path)
    if "\0" in text:
        raise CbmlibError(f"{path} is not CSV, TSV, xlsx or Parquet. Save it as CSV in UTF-8.")
    found = {
        mark: _find_header(_until_error(_csv_rows(text, mark, path)), wanted) for mark in DELIMITERS
    }
    delimiter = max(found, key=lambda mark: found[mark][0])
    cells = _below_header(_csv_rows(text, delimiter, path), found[delimiter][1], path, ragged=False)
    return Table(path, *cells, decimal, points_are_usual=delimiter != ";", notes=notes)


def _find_header(rows: Iterator[Row], wanted: Sequence[str]) -> tuple[tuple[int, int], int]:
    """The best row's fit, and its line."""
    best = (-1, 0), 0
    for line, cells in islice(_filled(rows), HEADER_WITHIN):
        fit = Header([cell.strip() for cell in cells]).fit(wanted)
        best = (fit, line) if fit > best[0] else best
    return best


def _until_error(rows: Iterator[Row]) -> Iterator[Row]:
    with suppress(CbmlibError):  # the wrong delimiter may fail; the right one is read again
        yield from rows


def _filled(rows: Iterator[Row]) -> Iterator[Row]:
    return (row for row in rows if any(map(str.strip, row[1])))


def _below_header(
    rows: Iterator[Row], header_line: int, path: Path, ragged: bool
) -> tuple[Header, pd.DataFrame]:
    """With `ragged`, a row may leave out its last cells."""
    rows = (row for row in _filled(rows) if row[0] >= header_line)
    names = [cell.strip() for cell in next(rows, (0, []))[1]]
    if not names:
        raise CbmlibError(f"{path} is empty. Save it again.")
    width, chunks, count = max(i for i, name in enumerate(names) if name) + 1, [], 0
    require_within(path, columns=width)
    while chunk := list(islice(rows, CHUNK // width)):
        require_within(path, count := count + len(chunk), width)
        for line, cells in chunk:
            if not ragged and (len(cells) < width or "".join(cells[len(names) :]).strip()):
                cause = "is cut short" if len(cells) < width else "has row names or bare commas"
                raise CbmlibError(
                    f"Line {line} of {path} has {len(cells)} cells, but the header has "
                    f"{len(names)}. Mend that line; if the file {cause}, save it again."
                )
        grid = [
            [*map(str.strip, cells[:width]), *[""] * (width - len(cells))] for _, cells in chunk
        ]
        chunks.append(pd.DataFrame(grid, [line for line, _ in chunk], dtype=TEXT))
    return Header(names[:width]), pd.concat(chunks or [pd.DataFrame()])


def _csv_rows(text: str, delimiter: str, path: Path) -> Iterator[Row]:
    record: list[str] = []  # the lines of the row that is being read

    def lines() -> Iterator[str]:
        for match in _LINE.finditer(text):
            record.append(match.group())
            yield record[-1]
        yield END  # a row of its own, unless a quote is still open

    line = 1
    try:
        for cells in csv.reader(lines(), delimiter=delimiter, skipinitialspace=True):
            if cells == [END]:
                return
            if cells and cells[-1].endswith(END):
                raise csv.Error("it runs to the end of the file")
            if len(record) > 1 < len(cells) and all(
                part.count(delimiter) == len(cells) - 1 for part in record
            ):
                raise csv.Error(f"one cell would swallow the next {len(record) - 1} rows")
            yield line, cells
            line += len(record)
            record.clear()
    except csv.Error as error:
        raise CbmlibError(
            f"Line {line} of {path} is not CSV ({error}). Look for a quote that is not closed."
        ) from error


def _from_workbook(
    path: Path, wanted: Sequence[str], sheet: str | None
) -> tuple[Header, pd.DataFrame]:
    from openpyxl import load_workbook  # slow to import

    with zipfile.ZipFile(path) as archive:
        require_within(path, size=sum(member.file_size for member in archive.infolist()))

    @cache
    def book(results: bool) -> Any:
        content = io.BytesIO(path.read_bytes())  # openpyxl would judge a path by its suffix
        return load_workbook(content, read_only=True, data_only=results, keep_links=False)

    sheets = titles = [worksheet.title for worksheet in book(False).worksheets]
    if sheet is not None:
        sheets = [name for name in titles if plain(name) == plain(sheet)]
        require_known("sheet", sheets[0] if sheets else sheet, titles)
    found = {name: _find_header(_sheet_rows(book, name, path), wanted) for name in sheets}
    best = max(found, key=lambda name: found[name][0])
    rivals = [name for name in found if found[name][0][0] == found[best][0][0] > 0]
    if len(rivals) > 1:
        raise CbmlibError(f"The sheets {rivals} of {path} all fit. Choose one with --sheet.")
    return _below_header(_sheet_rows(book, best, path), found[best][1], path, ragged=True)


def _sheet_rows(book: Callable[[bool], Any], name: str, path: Path) -> Iterator[Row]:
    """A formula is never run. It gives its stored result, or its own text if it has none."""

    def values(results: bool, first: int) -> Iterator[Any]:
        sheet = book(results)[name]
        sheet.reset_dimensions()  # many programs store a wrong size
        return sheet.iter_rows(min_row=first, values_only=True)

    results = None
    for line, cells in enumerate(values(False, 1), start=1):
        require_within(path, line, len(cells))
        if results is None and any(map(_is_formula, cells)):
            results = values(True, line)
        if results is not None:
            pairs = zip(cells, next(results), strict=True)
            cells = [typed if result is None else result for typed, result in pairs]
        yield line, [_as_text(cell) for cell in cells]


def _is_formula(cell: object) -> bool:
    return cell.startswith("=") if isinstance(cell, str) else "Formula" in type(cell).__name__


def _as_text(cell: object) -> str:
    text = "" if cell is None else str(cell)
    if isinstance(cell, float) and re.fullmatch(r"-?[1-9]\d{0,2}\.\d{3}", text):
        return f"{text}0"  # so that 1.234 cannot be taken for a thousand and more
    return text


def _from_parquet(path: Path) -> tuple[Header, pd.DataFrame]:
    """Numbers stay numbers. A column of equally long lists becomes NAME_0, NAME_1 and so on."""
    with parquet.ParquetFile(path) as file:
        about = file.metadata
        groups = [about.row_group(index) for index in range(about.num_row_groups)]
        values = sum(g.column(i).num_values for g in groups for i in range(g.num_columns))
        width = values // max(about.num_rows, 1)
        require_within(path, about.num_rows, width, sum(g.total_byte_size for g in groups))
        stored = file.read()
    names, columns = [], []
    for name, column in zip(stored.column_names, stored.columns, strict=True):
        name, is_list = name.strip(), isinstance(column.type, LISTS)
        if is_list and len(compute.unique(compute.list_value_length(column))) == 1:
            flat = compute.list_flatten(column)
            width = len(flat) // len(column)
            parts = [flat.take(np.arange(index, len(flat), width)) for index in range(width)]
            names += [f"{name}_{index}" for index in range(len(parts))]
            columns += [_from_arrow(part) for part in parts]
        else:
            names.append(name)
            columns.append(_from_arrow(column))
    cells = pd.concat(columns, axis=1, ignore_index=True).set_axis(range(1, len(stored) + 1))
    empty = np.all([cells[i].isna() | (cells[i] == "") for i in cells], axis=0)
    return Header(names), cells[~empty]


def _from_arrow(column: pa.Array) -> pd.Series:
    if pa.types.is_floating(column.type):
        return pd.Series(np.asarray(column))
    if pa.types.is_nested(column.type) or "binary" in str(column.type):
        return pd.Series(["<no plain value>"] * len(column), dtype=TEXT)
    return column.to_pandas(integer_object_nulls=True).astype(TEXT).fillna("").str.strip()
