"""From one file or data frame to a `Table`. The content decides, and not the suffix."""

import csv
import io
import json
import re
import warnings
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from itertools import islice
from pathlib import Path
from types import ModuleType
from typing import Any

import pandas as pd

from cbmlib.errors import CbmlibError, require_known
from cbmlib.tables.cells import number_of
from cbmlib.tables.files import first_bytes, parsing, read_text, require_within
from cbmlib.tables.foreign import refuse_foreign_table
from cbmlib.tables.table import ADD_HEADER, TEXT, Header, Table, is_number, plain

FRAME = Path("the data frame")  # what messages call one
HEADER_WITHIN = 30  # rows; a title may stand above the header
CHUNK = 2_000_000  # cells held as Python strings at a time
END = "\uffff"  # Unicode keeps it out of text
DELIMITERS = ",;\t|"
_LINE = re.compile(r"[^\r\n]*(\r\n|\r|\n)|[^\r\n]+")  # StringIO would take 4 bytes a letter
_LIST = r"\[\s*[-+.\d][-+.\deE,\s]*\]"
_JSON = re.compile(r'\s*(\[\s*)?\{\s*"')
Row = tuple[int, list[str]]  # its line, counted from 1, and its cells


def read_table(
    path: Path,
    wanted: Sequence[str],
    sheet: str | None = None,
    decimal: str | None = None,
    *,
    encoding: str | None = None,
    names_classes: bool = True,
) -> Table:
    """Read one file. Its header is the row that best matches the names or patterns `wanted`.

    Without `names_classes`, Parquet gives its class numbers, and not the names stored for them.
    """
    if decimal is not None:
        require_known("decimal mark", decimal, (".", ","))
    start = first_bytes(path)
    refuse_foreign_table(path, start)
    if start.startswith(b"PK\x03\x04"):
        with parsing(path, "an xlsx file"), warnings.catch_warnings(action="ignore"):  # on styles
            return Table.of(path, *_from_workbook(path, wanted, sheet), decimal=decimal)
    if sheet is not None:
        raise CbmlibError(f"{path} is not an xlsx file, so it has no sheets. Leave --sheet out.")
    if start.startswith(b"PAR1"):
        with parsing(path, "a Parquet file"):
            return Table.of(path, *_typed().from_parquet(path, names_classes), decimal=decimal)

    text, notes = read_text(path, encoding=encoding)
    if "\0" in text:
        raise CbmlibError(
            f"{path} has NUL characters, so it is not CSV, TSV, JSON Lines, xlsx or Parquet. "
            "Save it as CSV, or if it is UTF-16 without a mark, give --encoding utf-16-le."
        )
    if _JSON.match(text):
        return Table.of(path, *_from_json(text, path), decimal=decimal, notes=notes)
    rows: dict[str, Callable[[], Iterator[Row]]]
    rows = {mark: partial(_csv_rows, text, mark, path) for mark in DELIMITERS}
    candidates = {mark: _find_header(_until_error(rows[mark]()), wanted) for mark in rows}
    delimiter = max(candidates, key=lambda mark: candidates[mark][0])
    # Spaces are also found within cells, so they part a table only where nothing else does.
    rows[" "] = lambda: _csv_rows(
        re.sub(r"(?<! ) +(?=[\r\n]|$)", "", text.replace("\t", " ")), " ", path
    )
    (matches, _), line = candidates[delimiter]
    if len(next((cells for at, cells in rows[delimiter]() if at == line), [])) < 2:
        candidates[" "] = _find_header(_until_error(rows[" "]()), wanted)
        delimiter = (
            " " if candidates[" "][0][0] > matches or not matches or "*" in wanted else delimiter
        )
    line = candidates[delimiter][1]
    # R writes no name for its row names. Between bare commas, a decimal comma would look the same.
    may_have_names = delimiter != "," or bool(re.match(r'"[^\r\n]*[\r\n]+"', text))
    named = may_have_names and _lacks_first_name(rows[delimiter](), line)
    cells = _with_lists(*_below_header(rows[delimiter](), line, path, row_names=named))
    return Table.of(path, *cells, decimal=decimal, points_are_usual=delimiter != ";", notes=notes)


def from_frame(frame: pd.DataFrame, decimal: str | None = None) -> Table:
    """Read a frame, whose lines count from 1. An index that is no row number becomes a column."""
    if frame.index.names != [None] or frame.index.dtype.kind not in "iu":
        frame = frame.reset_index(names=[n or "" for n in frame.index.names], allow_duplicates=True)
    columns = [(str(name), column) for name, column in frame.items()]
    return Table.of(
        FRAME, *_typed().from_values(columns, range(1, len(frame) + 1)), decimal=decimal
    )


def from_other_frame(frame: Any, decimal: str | None, names_classes: bool) -> Table:
    """Read a table of Polars, PyArrow or another library that offers an Arrow stream."""
    if not hasattr(frame, "__arrow_c_stream__") or not hasattr(frame, "schema"):
        raise CbmlibError(
            f"A table is a path, or a data frame of pandas, Polars or PyArrow, and not a "
            f"{type(frame).__name__}. Make one of it, or save it as Parquet."
        )
    return Table.of(FRAME, *_typed().from_arrow_table(frame, names_classes), decimal=decimal)


def _typed() -> ModuleType:
    from cbmlib.tables import typed  # it needs pyarrow, which a bare host may lack

    return typed


def _with_lists(header: Header, cells: pd.DataFrame) -> tuple[Header, pd.DataFrame]:
    """Lists of numbers that were saved as text, such as [0, 1], read as they would from Parquet."""
    first = cells[:1].to_numpy().ravel()
    listed = [at for at, cell in enumerate(first) if re.fullmatch(_LIST, cell)]
    if not (listed := [at for at in listed if cells[at].str.fullmatch(rf"({_LIST}|\[\])?").all()]):
        return header, cells
    columns: list[Any] = [cells[at] for at in cells]
    for at in listed:
        items = (re.findall(r"[^][,\s]+", cell) if cell else None for cell in cells[at])
        with suppress(ValueError):
            columns[at] = [numbers and [*map(float, numbers)] for numbers in items]
    return _typed().from_values(list(zip(header.names, columns, strict=True)), cells.index)


def _lacks_first_name(rows: Iterator[Row], header_line: int) -> bool:
    header, *below = [c for at, c in islice(_filled(rows), 1000) if at >= header_line] or [[]]
    longer = bool(below) and all(len(cells) == len(header) + 1 for cells in below)
    return longer and any(cells[-1].strip() for cells in below)


def _find_header(rows: Iterator[Row], wanted: Sequence[str]) -> tuple[tuple[int, int], int]:
    """Return the fit and the line of the row that is most like the header."""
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
    rows: Iterator[Row], header_line: int, path: Path, ragged: bool = False, row_names: bool = False
) -> tuple[Header, pd.DataFrame]:
    """Return the header and the cells below it. With `ragged`, a row may lack its last cells."""
    rows = (row for row in _filled(rows) if row[0] >= header_line)
    names = [cell.strip() for cell in next(rows, (0, []))[1]]
    if row_names:
        names.insert(0, "")
    if not names:
        raise CbmlibError(f"{path} is empty. Save it again.")
    width, chunks, count = max(i for i, name in enumerate(names) if name) + 1, [], 0
    require_within(path, columns=width)
    while chunk := list(islice(rows, CHUNK // width)):
        require_within(path, count := count + len(chunk), width)
        for line, cells in chunk:
            if not ragged and (len(cells) < width or "".join(cells[len(names) :]).strip()):
                cause = "is cut short" if len(cells) < width else "has bare commas"
                raise CbmlibError(
                    f"Line {line} of {path} has {len(cells)} cells, but the header has "
                    f"{len(names)}. Mend that line; if the file {cause}, save it again."
                )
        grid = [
            [*map(str.strip, cells[:width]), *[""] * (width - len(cells))] for _, cells in chunk
        ]
        chunks.append(pd.DataFrame(grid, [line for line, _ in chunk], dtype=TEXT))
    if chunks and _is_example(names[:width], chunks[0][:1000]):
        raise CbmlibError(
            f"{path} has no header with the columns that you named. Line {header_line} fits them "
            f"best, and is an example like those below it. {ADD_HEADER}"
        )
    return Header(names[:width]), pd.concat(chunks or [pd.DataFrame()])


def _is_example(names: list[str], below: pd.DataFrame) -> bool:
    """Say whether a would-be header holds only numbers, and words that its columns hold too.

    Numbers that rise from left to right are names, such as years or pandas' 0, 1, 2.
    """
    others = below[(below != names).any(axis=1)]  # stacked files may repeat their header
    words = {at: name for at, name in enumerate(names) if name and not is_number(name)}
    if not all((others[at] == word).any() for at, word in words.items()):
        return False
    numbers = pd.Index([number_of(name) for name in names if is_number(name)])
    return bool(words) or not (numbers.is_monotonic_increasing and numbers.is_unique)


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
    candidates = {name: _find_header(_sheet_rows(book, name, path), wanted) for name in sheets}
    best = max(candidates, key=lambda name: candidates[name][0])
    rivals = [name for name in candidates if candidates[name][0][0] == candidates[best][0][0] > 0]
    if len(rivals) > 1:
        raise CbmlibError(f"The sheets {rivals} of {path} all fit. Choose one with --sheet.")
    return _below_header(_sheet_rows(book, best, path), candidates[best][1], path, ragged=True)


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


def _from_json(text: str, path: Path) -> tuple[Header, pd.DataFrame]:
    """Read one object a line, or one list of objects, which then count as its lines."""
    lines = [text] if text.lstrip()[0] == "[" else re.split(r"\r\n?|\n", text)
    records: dict[int, Any] = {}
    for line, content in enumerate(lines, start=1):
        try:
            parsed = json.loads(content) if content.strip() else []
        except (ValueError, RecursionError) as error:
            raise CbmlibError(f"Line {line} of {path} is not JSON ({error}). Mend it.") from error
        records |= dict(enumerate(parsed if isinstance(parsed, list) else [parsed], start=line))
    if wrong := [line for line, record in records.items() if not isinstance(record, dict)]:
        raise CbmlibError(f"Line {wrong[0]} of {path} is no JSON object. Remove it.")
    names = list({name: None for record in records.values() for name in record})
    require_within(path, len(records), len(names))
    columns = [(n, [record.get(n) for record in records.values()]) for n in names]
    return _typed().from_values(columns, list(records))
