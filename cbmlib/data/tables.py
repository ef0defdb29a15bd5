"""Reading a dataset's label tables by column name, however they were last saved."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from cbmlib.tables import read_table


def read_columns(path: Path, names: Sequence[str]) -> pd.DataFrame:
    """The named columns as stripped text, indexed by line number."""
    table = read_table(path, names)
    return pd.DataFrame({name: table.text(name).astype(str) for name in names})


def to_numbers(cells: pd.Series) -> pd.Series:
    """Small numbers with a decimal point or comma; NaN for anything else."""
    return pd.to_numeric(
        cells.str.replace(",", ".").str.replace("\N{MINUS SIGN}", "-"), errors="coerce"
    )
