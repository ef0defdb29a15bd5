"""Reading the CSV files of labels that come with a dataset, even after a spreadsheet saved them."""

import csv
import gzip
import io
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from cbmlib.errors import CbmlibError, require_known


def read_columns(path: Path, names: Sequence[str]) -> pd.DataFrame:
    """Return the named columns as stripped text, indexed by file and line.

    The file may be gzipped. Its encoding and its delimiter are guessed, and the letter case of a
    column's name does not matter. Empty lines are skipped. A short line or a missing column is an
    error.
    """
    from bs4 import UnicodeDammit  # which a bare host lacks

    try:
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        lines = (
            UnicodeDammit(content, user_encodings=["utf-8", "latin-1"]).unicode_markup or ""
        ).splitlines()
        # The header is the first line that names a wanted column. Any above it are titles.
        wanted = names[-1].casefold()
        titles = next((at for at, line in enumerate(lines) if wanted in line.casefold()), 0)
        text = io.StringIO("\n".join(lines[titles:]))
        table = pd.read_csv(
            text,
            sep=None,
            engine="python",
            dtype=str,
            keep_default_na=False,
            skip_blank_lines=False,
        )
    except (ValueError, EOFError, gzip.BadGzipFile, zlib.error, csv.Error) as error:
        raise CbmlibError(f"{path} is empty, damaged or not CSV. Restore it.") from error
    # Lines count from 1, and the header takes one.
    line_numbers = np.arange(len(table)) + titles + 2
    table.index = pd.MultiIndex.from_product([[str(path)], line_numbers])
    table = table[(table.fillna("") != "").any(axis=1)]
    if table.empty:
        raise CbmlibError(f"{path} has a header and no rows. Restore it.")
    if len(short_rows := table[table.isna().any(axis=1)]):
        raise CbmlibError(f"Line {short_rows.index[0][1]} of {path} lacks cells. Restore it.")
    columns = {title.strip().casefold(): table[title] for title in table}
    for name in names:
        # This raises, and suggests the nearest name, if the file lacks the column.
        require_known(f"column of {path}:", name.casefold(), columns)
    return pd.DataFrame({name: columns[name.casefold()].str.strip() for name in names})


def require_cells(is_valid: pd.Series, cells: pd.Series, rule: str) -> None:
    """Raise at the first of the `cells` that is not valid, with its file and line."""
    if len(wrong := cells[~is_valid.to_numpy(bool)]):
        file, line = wrong.index[0]
        raise CbmlibError(
            f"Line {line} of {file} has {wrong.iloc[0]!r} under {cells.name!r}, which must be "
            f"{rule}. Mend that line, or restore the file."
        )
