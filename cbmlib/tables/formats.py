"""From one file or data frame to a `Table`. The content decides, and not the suffix.

The module `typed` is imported only where it is used, since a bare host may lack its pyarrow.

`typed.from_columns` makes a table from pairs of a column's name and its values, and from the rows'
line numbers. It spreads equally long lists of numbers over the columns NAME_0, NAME_1 and so on.
"""

import json
import re
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from cbmlib.errors import CbmlibError
from cbmlib.tables.files import first_bytes, parsing, read_text, require_within
from cbmlib.tables.foreign import refuse_foreign_table
from cbmlib.tables.rows import from_delimited, from_workbook
from cbmlib.tables.table import Table

FRAME = Path("the data frame")  # what messages call one
LIST_OF_NUMBERS = r"\[\s*[-+.\d][-+.\deE,\s]*\]"
JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')


def read_table(
    path: Path,
    wanted: Sequence[str],
    *,
    sheet: str | None = None,
    encoding: str | None = None,
    names_classes: bool = True,
) -> Table:
    """Read one file. Its header is the row that best matches the names or wildcards `wanted`.

    Without `names_classes`, Parquet gives its class numbers, and not the names stored for them.
    """
    from cbmlib.tables import typed

    start = first_bytes(path)
    refuse_foreign_table(path, start)
    if start.startswith(b"PK\x03\x04"):
        with parsing(path, "an xlsx file"), warnings.catch_warnings(action="ignore"):  # on styles
            return from_workbook(path, wanted, sheet)
    if sheet is not None:
        raise CbmlibError(f"{path} is not an xlsx file, so it has no sheets. Leave --sheet out.")
    if start.startswith(b"PAR1"):
        with parsing(path, "a Parquet file"):
            return typed.from_parquet(path, names_classes)
    text, notes = read_text(path, encoding)
    if JSON_START.match(text):
        return replace(_from_json(text, path), notes=notes)
    return replace(_with_lists_spread(from_delimited(text, path, wanted)), notes=notes)


def from_frame(frame: Any) -> Table:
    """Read a data frame of pandas, Polars or PyArrow. Its lines count from 1.

    An index of pandas that is no row number becomes a column.
    """
    from cbmlib.tables import typed

    if isinstance(frame, pd.DataFrame):
        counts_rows = frame.index.dtype.kind in "iu" and frame.index.is_unique
        if frame.index.names != [None] or not counts_rows:
            index_names = [name or "" for name in frame.index.names]
            frame = frame.reset_index(names=index_names, allow_duplicates=True)
        return typed.from_columns(FRAME, frame.items(), range(1, len(frame) + 1))
    if not hasattr(frame, "__arrow_c_stream__") or not hasattr(frame, "schema"):
        raise CbmlibError(
            f"A table is a path, or a data frame of pandas, Polars or PyArrow, and not a "
            f"{type(frame).__name__}. Make one of it, or save it as Parquet."
        )
    return typed.from_arrow(FRAME, frame)


def _from_json(text: str, path: Path) -> Table:
    """Read JSON Lines, which has an object on each line, or one JSON list of objects.

    Each object is a row, and its keys name the columns. Messages name a row by its line, and for a
    list that is the object's place in it.
    """
    from cbmlib.tables import typed

    _refuse_json_by_columns(text, path)
    if text.lstrip().startswith("["):
        records = dict(enumerate(_parsed_json(text, path, first_line=1), start=1))
    else:
        lines = enumerate(re.split(r"\r\n?|\n", text), start=1)
        records = {line: _parsed_json(row, path, line) for line, row in lines if row.strip()}
    for line, record in records.items():
        if not isinstance(record, dict):
            raise CbmlibError(f"Line {line} of {path} is no JSON object. Remove it.")
    names = dict.fromkeys(name for record in records.values() for name in record)
    # This raises if the table would have too many rows, columns or cells.
    require_within(path, len(records), len(names))
    columns = [(name, [record.get(name) for record in records.values()]) for name in names]
    return typed.from_columns(path, columns, list(records))


def _parsed_json(text: str, path: Path, first_line: int) -> Any:
    """Parse text that starts at this line of the file, or raise with the line of its fault."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        line = first_line + getattr(error, "lineno", 1) - 1
        fault = getattr(error, "msg", error)
        raise CbmlibError(f"Line {line} of {path} is not JSON ({fault}). Mend it.") from error


def _refuse_json_by_columns(text: str, path: Path) -> None:
    """Raise if the text is one JSON object that holds a whole table, as pandas writes one.

    pandas has several such layouts, which it calls orients. The error names the one that fits, in a
    line of Python that converts the file.
    """
    try:
        whole = json.loads(text)
    except (ValueError, RecursionError):  # JSON Lines fail here, at their second line
        return
    if not isinstance(whole, dict) or len(whole) < 2:
        return
    if whole.keys() >= {"columns", "data"}:
        orient = "split"
    elif whole.keys() >= {"schema", "data"}:
        orient = "table"
    elif all(isinstance(value, dict) for value in whole.values()):
        orient = "index" if next(iter(whole)).isdecimal() else "columns"
    else:
        return
    raise CbmlibError(
        f"{path} is one JSON object, and not an object for each row. Convert it in Python: "
        f"pandas.read_json(path, orient={orient!r}).to_csv('table.csv', index=False)"
    )


def _with_lists_spread(table: Table) -> Table:
    """Return the table with each column of lists, such as [0, 1], read as it is from Parquet.

    The lists arrive as text. A column is converted if its first cell is a list of numbers, and each
    other cell is a list of numbers or a blank. `table.cells` names its columns by their positions.
    """
    from cbmlib.tables import typed

    lists = {}
    for position, first_cell in table.cells.iloc[0].items():
        if re.fullmatch(LIST_OF_NUMBERS, first_cell):
            with suppress(ValueError):
                lists[position] = [_numbers_in(cell) for cell in table.cells[position]]
    if not lists:
        return table
    columns = [(name, lists.get(at, table.cells[at])) for at, name in enumerate(table.header.names)]
    spread = typed.from_columns(table.path, columns, table.places["line"])
    return replace(table, header=spread.header, cells=spread.cells)


def _numbers_in(cell: str) -> list[float] | None:
    """Return the numbers in a cell such as [0, 1], or None for a blank. Else raise ValueError."""
    if not re.fullmatch(rf"({LIST_OF_NUMBERS}|\[\])?", cell):
        raise ValueError(cell)
    return [float(item) for item in re.findall(r"[^][,\s]+", cell)] if cell else None
