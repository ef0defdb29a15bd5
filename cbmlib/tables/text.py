"""CSV and its kin, in any of the usual encodings and delimiters."""

import codecs
import csv
import gzip
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from cbmlib.errors import CbmlibError
from cbmlib.tables.limits import first_bytes, parsing, require_within

END = "\uffff"  # Unicode keeps it out of text
DELIMITERS = ",;\t|"
_LINE = re.compile(
    r"[^\r\n]*(\r\n|\r|\n)|[^\r\n]+"
)  # StringIO would copy the text at 4 bytes a letter
Row = tuple[int, list[str]]  # its line, counted from 1, and its cells


def read_text(path: Path, limit_rows: bool = True) -> str:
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
        return raw.removeprefix(codecs.BOM_UTF8).decode("cp1252", errors="replace")


def rows_of(text: str, delimiter: str, path: Path) -> Iterator[Row]:
    lines = (line.group() for line in _LINE.finditer(text))
    # A mark at the end is a row of its own, unless a quote is still open.
    reader = csv.reader(chain(lines, [END]), delimiter=delimiter, skipinitialspace=True)
    line = 0
    try:
        for cells in reader:
            if cells == [END]:
                return
            if cells and cells[-1].endswith(END):
                raise csv.Error("it runs to the end of the file")
            yield line + 1, cells
            line = reader.line_num
    except csv.Error as error:
        raise CbmlibError(
            f"Line {line + 1} of {path} is not CSV ({error}). Look for a quote that is not closed."
        ) from error
