"""What is refused before it is loaded, and how a file that cannot be read is reported."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from cbmlib.errors import CbmlibError

LIMITS = {
    "rows": 1_100_000,  # a full spreadsheet
    "columns": 20_000,
    "cells": 500_000_000,
    "bytes unpacked": 4_000_000_000,
}


def require_within(path: Path, rows: int = 0, columns: int = 0, size: int = 0) -> None:
    for (what, limit), found in zip(
        LIMITS.items(), (rows, columns, rows * columns, size), strict=True
    ):
        if found > limit:
            raise CbmlibError(
                f"{path} is over the limit of {limit:,} {what}. Save fewer rows or columns."
            )


def first_bytes(path: Path) -> bytes:
    if not path.is_file():
        raise CbmlibError(f"There is no file {path}.")
    require_within(path, size=path.stat().st_size)
    with path.open("rb") as file:
        if start := file.read(8):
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
