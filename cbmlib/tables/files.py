"""Users' files: the limits on them, text and arrays read from them, and CSV written for them."""

import gzip
import math
import re
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path
from typing import IO

import numpy as np
import pandas as pd
from numpy.lib import format as npy

from cbmlib.errors import CbmlibError
from cbmlib.tables.column_names import plain
from cbmlib.tables.foreign import refuse_foreign_table

LIMITS = {
    "rows": 1_100_000,  # a full spreadsheet
    "columns": 20_000,
    "cells": 500_000_000,
    "bytes unpacked": 4_000_000_000,
}
SIGNATURE = 2**16  # bytes that tell a file's format. Long comments may open an ARFF file.
WESTERN = "cp1252"
NOT_UTF8 = "The file was read as Windows-1252. If its names look garbled, give --encoding."
# What starts a formula, also in its full-width form. A signed number is harmless.
FORMULA = re.compile(r"(?![+-][0-9]+(\.[0-9]+)?\Z)\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r]")


def require_within(path: Path, rows: int = 0, columns: int = 0, size: int = 0) -> None:
    """Raise if a file with so many rows, columns or unpacked bytes is over one of the `LIMITS`."""
    amounts = {"rows": rows, "columns": columns, "cells": rows * columns, "bytes unpacked": size}
    for unit, limit in LIMITS.items():
        if amounts[unit] > limit:
            raise CbmlibError(
                f"{path} is over the limit of {limit:,} {unit}. Save fewer rows or columns."
            )


def first_bytes(path: Path) -> bytes:
    """Return the start of a file, which must exist and be neither empty nor too large."""
    if not path.is_file():
        raise CbmlibError(f"There is no file {path}.")
    require_within(path, size=path.stat().st_size)
    with path.open("rb") as file:
        if start := file.read(SIGNATURE):
            return start
    raise CbmlibError(f"{path} is empty. Save it again.")


@contextmanager
def parsing(path: Path, kind: str) -> Iterator[None]:
    """Turn any of the many ways in which a parser fails on a damaged file into one message."""
    try:
        yield
    except (CbmlibError, MemoryError):
        raise
    except Exception as error:
        raise CbmlibError(
            f"{path} is cut short, damaged or not {kind} ({type(error).__name__}). Save it again."
        ) from error


def read_text(path: Path, encoding: str | None = None) -> tuple[str, list[str]]:
    """Return the text of a file, gzipped or not, and a note if it was taken for Windows-1252.

    A file in UTF-8, or with a byte-order mark, is read as such whatever `encoding` says. So one
    encoding serves several files, of which only some need it.
    """
    from bs4 import UnicodeDammit  # slow to import

    content = _unpacked(path)
    refuse_foreign_table(path, content[:SIGNATURE])
    encodings = ["utf-8", encoding or WESTERN]
    if encoding and (b"\0" in content or (b"\x1b" in content and content.isascii())):
        encodings.reverse()  # UTF-16 without a mark, and ISO 2022, would pass for UTF-8
    # Latin-1 takes any bytes, so the library never guesses.
    decoded = UnicodeDammit(content, user_encodings=[*encodings, "latin-1"])
    text = decoded.unicode_markup or ""
    if "\0" in text:
        raise CbmlibError(
            f"{path} has NUL characters, so it is not CSV, TSV, JSON Lines, xlsx or Parquet. "
            "Save it as CSV, or if it is UTF-16 without a mark, give --encoding utf-16-le."
        )
    if decoded.original_encoding not in (WESTERN, "latin-1"):
        return text, []
    if encoding is None:
        _require_western(text, path)
        return text, [NOT_UTF8]
    if encoding.lower() not in (WESTERN, "latin-1"):
        raise CbmlibError(
            f"{path} is neither UTF-8 nor {encoding}. Give --encoding another of Python's "
            "encodings, such as cp1251."
        )
    return text, []


def _unpacked(path: Path) -> bytes:
    """Return a file's bytes, decompressed if it starts as a gzip file does.

    A first pass only counts its bytes and lines, so that a file over the `LIMITS` is refused before
    it fills the memory.
    """
    opener = gzip.open if first_bytes(path).startswith(b"\x1f\x8b") else open
    with parsing(path, "text"), opener(path, "rb") as file:
        size = lines = 0
        while block := file.read(2**24):
            size += len(block)
            lines += block.count(b"\n")
            require_within(path, rows=lines, size=size)
        file.seek(0)
        return file.read()


def _require_western(text: str, path: Path) -> None:
    """Raise if text that was decoded as Windows-1252 seems to be in another encoding.

    Western languages seldom have three different accents in a row, but Russian or Chinese turns
    into just that. The text is refused if over a fifth of its runs of non-ASCII characters are so
    long, and are more than one character repeated.
    """
    runs = re.findall(r"[^\0-\x7f]+", text[: 2**24])
    garbled = [run for run in runs if len(run) >= 3 and len(set(run)) > 1]  # ££££ is a grade
    if len(garbled) > len(runs) / 5:
        raise CbmlibError(
            f"{path} is not UTF-8, and as Windows-1252 it has words such as {garbled[0][:30]!r}. "
            "Name its encoding with --encoding, such as cp1250, cp1251, cp1252, gbk or shift_jis."
        )


def read_arrays(
    path: Path, needed: Sequence[str], optional: Sequence[str]
) -> tuple[dict[str, np.ndarray], list[str]]:
    """Return named arrays of an npz file, and a note on any others. Nothing is ever unpickled."""
    first_bytes(path)
    with parsing(path, "an npz file"), zipfile.ZipFile(path) as archive:
        members = {plain(item.filename.removesuffix(".npy")): item for item in archive.infolist()}
        if missing := [name for name in needed if name not in members]:
            raise CbmlibError(
                f"{path} has no array named {missing[0]!r}, only {list(members)[:10]}. "
                f"Save it with numpy.savez and the names {', '.join(needed)}."
            )
        wanted = {name: members.pop(name) for name in (*needed, *optional) if name in members}
        others = [item.filename.removesuffix(".npy") for item in members.values()]
        for name in others:  # a misspelt `groups` would change the result
            if near := get_close_matches(plain(name), set(optional) - set(wanted), cutoff=0.85):
                raise CbmlibError(
                    f"{path} has an array {name!r}, which the command does not know. Name it "
                    f"{near[0]!r}, or leave it out."
                )
        require_within(path, size=sum(item.file_size for item in wanted.values()))
        arrays = {name: _read_array(archive.open(wanted[name]), name, path) for name in wanted}
    note = f"The arrays {others[:10]} were not used. A file may also hold {' and '.join(optional)}."
    return arrays, [note] if others else []


def _read_array(file: IO[bytes], name: str, path: Path) -> np.ndarray:
    """Read one array of the npz file `path`, once its header has shown a safe type and size."""
    is_version_1 = npy.read_magic(file) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
    shape, _, dtype = read_header(file)
    if dtype.hasobject or dtype.names:
        raise CbmlibError(
            f"{name!r} in {path} is an object or record array, and objects could run code when "
            "read. Save it as numbers or text: array.astype(float) or array.astype(str)."
        )
    size = math.prod(shape) * dtype.itemsize
    require_within(path, rows=math.prod(shape[:1]), columns=math.prod(shape[1:]), size=size)
    file.seek(0)
    return npy.read_array(file, allow_pickle=False)


def as_csv(table: pd.DataFrame) -> str:
    """Return the table as CSV, in which no text can run as a spreadsheet's formula."""
    safe = table.apply(lambda column: column if column.dtype.kind in "fiu" else column.map(_inert))
    # With CRLF as the line's end, a cell is quoted for either letter.
    return safe.rename(columns=_inert).to_csv(
        index=False, float_format="%.6g", lineterminator="\r\n"
    )


def _inert(text: str) -> str:
    """Return the text with an apostrophe before anything that would start a formula.

    A spreadsheet shows such a cell as text, where it would otherwise run it.
    """
    # Where semicolons or tabs part the cells, what follows one would start a cell of its own.
    pieces = re.split(r"(?<=[;\t\r\n])", text)
    return "".join(f"'{piece}" if FORMULA.match(piece) else piece for piece in pieces)
