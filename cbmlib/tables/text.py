"""CSV and its kin, in any of the usual encodings and delimiters."""

import codecs
import csv
import gzip
import re
from collections.abc import Iterator
from pathlib import Path

from cbmlib.errors import CbmlibError
from cbmlib.tables.limits import first_bytes, parsing, require_within

END = "\uffff"  # Unicode keeps it out of text
NOT_UTF8 = "The file was read as Windows-1252. If its names look garbled, save it as UTF-8."
DELIMITERS = ",;\t|"
_LINE = re.compile(r"[^\r\n]*(\r\n|\r|\n)|[^\r\n]+")  # StringIO would take 4 bytes a letter
Row = tuple[int, list[str]]  # its line, counted from 1, and its cells


def read_text(path: Path, limit_rows: bool = True, notes: list[str] | None = None) -> str:
    """Decode a text file, gzipped or not, in UTF-8, UTF-16 or Windows-1252."""
    opener = gzip.open if first_bytes(path).startswith(b"\x1f\x8b") else open
    with parsing(path, "text"), opener(path, "rb") as file:
        size = lines = 0
        while block := file.read(2**24):
            size, lines = size + len(block), lines + block.count(b"\n")
            require_within(path, rows=lines * limit_rows, size=size)
        file.seek(0)
        raw = file.read()
    if raw[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        return raw.decode("utf-16", errors="replace")
    try:
        return raw.decode("utf-8-sig")
    except UnicodeDecodeError:
        if notes is not None:
            notes.append(NOT_UTF8)
        return raw.removeprefix(codecs.BOM_UTF8).decode("cp1252", errors="backslashreplace")


def rows_of(text: str, delimiter: str, path: Path) -> Iterator[Row]:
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
