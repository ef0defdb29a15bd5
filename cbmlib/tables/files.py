"""Users' files: the limits on them, text and arrays read from them, and CSV written for them."""

import gzip
import math
import re
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.lib import format as npy

from cbmlib.errors import CbmlibError
from cbmlib.tables.encodings import decoded
from cbmlib.tables.foreign import refuse_foreign_table
from cbmlib.tables.table import plain

LIMITS = {
    "rows": 1_100_000,  # a full spreadsheet
    "columns": 20_000,
    "cells": 500_000_000,
    "bytes unpacked": 4_000_000_000,
}
SIGNATURE = 2**16  # bytes that tell a file's format. Long comments may open an ARFF file.
_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r]")  # with their full-width forms
_NUMBER = re.compile(r"[+-]?[0-9]+(\.[0-9]+)?")


def require_within(path: Path, rows: int = 0, columns: int = 0, size: int = 0) -> None:
    for (what, limit), amount in zip(
        LIMITS.items(), (rows, columns, rows * columns, size), strict=True
    ):
        if amount > limit:
            raise CbmlibError(
                f"{path} is over the limit of {limit:,} {what}. Save fewer rows or columns."
            )


def first_bytes(path: Path) -> bytes:
    if not path.is_file():
        raise CbmlibError(f"There is no file {path}.")
    require_within(path, size=path.stat().st_size)
    with path.open("rb") as file:
        if start := file.read(SIGNATURE):
            return start
    raise CbmlibError(f"{path} is empty. Save it again.")


@contextmanager
def parsing(path: Path, kind: str) -> Iterator[None]:
    try:
        yield
    except (CbmlibError, MemoryError):
        raise
    except Exception as error:  # each parser has many ways to fail on a damaged file
        raise CbmlibError(
            f"{path} is cut short, damaged or not {kind} ({type(error).__name__}). Save it again."
        ) from error


def read_text(
    path: Path, limit_rows: bool = True, encoding: str | None = None
) -> tuple[str, list[str]]:
    """Return the text of a file, gzipped or not, and a note if its encoding was assumed."""
    opener = gzip.open if first_bytes(path).startswith(b"\x1f\x8b") else open
    with parsing(path, "text"), opener(path, "rb") as file:
        size = lines = 0
        while block := file.read(2**24):
            size, lines = size + len(block), lines + block.count(b"\n")
            require_within(path, rows=lines * limit_rows, size=size)
        file.seek(0)
        content = file.read()
    refuse_foreign_table(path, content[:SIGNATURE])
    return decoded(content, path, encoding)


def read_arrays(
    path: Path, needed: Sequence[str], optional: Sequence[str]
) -> tuple[dict[str, np.ndarray], list[str]]:
    """Return named arrays of an npz file, and a note on any others. Nothing is ever unpickled."""
    first_bytes(path)
    with parsing(path, "an npz file"), zipfile.ZipFile(path) as archive:
        members = {plain(name.removesuffix(".npy")): name for name in archive.namelist()}
        if missing := [name for name in needed if name not in members]:
            raise CbmlibError(
                f"{path} has no array named {missing[0]!r}, only {list(members)[:10]}. "
                f"Save it with numpy.savez and the names {', '.join(needed)}."
            )
        wanted = {name: members[name] for name in (*needed, *optional) if name in members}
        others = [members[name].removesuffix(".npy") for name in members if name not in wanted]
        absent = [name for name in optional if name not in wanted]
        for name in others:  # a misspelt `groups` would change the result
            if near := get_close_matches(plain(name), absent, 1, 0.85):
                raise CbmlibError(
                    f"{path} has an array {name!r}, which the audit does not know. Name it "
                    f"{near[0]!r}, or leave it out."
                )
        require_within(path, size=sum(archive.getinfo(m).file_size for m in wanted.values()))
        for name, member in wanted.items():
            _check_header(path, name, archive, member)
        arrays = {n: npy.read_array(archive.open(m), allow_pickle=False) for n, m in wanted.items()}
    note = f"The arrays {others[:10]} were not used. The audit also reads {' and '.join(optional)}."
    return arrays, [note] if others else []


def _check_header(path: Path, name: str, archive: zipfile.ZipFile, member: str) -> None:
    with archive.open(member) as file:
        first = npy.read_magic(file) == (1, 0)
        shape, _, dtype = (npy.read_array_header_1_0 if first else npy.read_array_header_2_0)(file)
    if dtype.hasobject or dtype.names:
        raise CbmlibError(
            f"{name!r} in {path} is an object or record array, and objects could run code when "
            "read. Save it as numbers or text: array.astype(float) or array.astype(str)."
        )
    rows, columns = math.prod(shape[:1]), math.prod(shape[1:])
    require_within(path, rows, columns, rows * columns * dtype.itemsize)


def as_csv(table: pd.DataFrame) -> str:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front."""
    safe = table.apply(lambda column: column if column.dtype.kind in "fiu" else column.map(_inert))
    # With CRLF as the line's end, a cell is quoted for either letter.
    return safe.rename(columns=_inert).to_csv(
        index=False, float_format="%.6g", lineterminator="\r\n"
    )


def _inert(text: str) -> str:
    # Where semicolons or tabs part the cells, what follows one would start a cell of its own.
    pieces = re.split(r"(?<=[;\t\r\n])", text)
    return "".join(f"'{p}" if _FORMULA.match(p) and not _NUMBER.fullmatch(p) else p for p in pieces)
