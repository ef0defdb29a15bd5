"""CSV in which users' text stays text."""

import re

import pandas as pd

_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r]")  # with their full-width forms
_NUMBER = re.compile(r"[+-]?[0-9]+(\.[0-9]+)?")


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
