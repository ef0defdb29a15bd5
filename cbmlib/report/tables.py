"""metrics.csv and claims.csv: their columns, and reading and updating them."""

from pathlib import Path

import pandas as pd
from filelock import FileLock

from cbmlib.errors import CbmlibError
from cbmlib.folders import atomic_path, lock_path

FORMAT_VERSION = 1
COLUMNS = {
    "metrics": [
        *("notebook", "dataset", "model", "setting", "seed", "metric", "value"),
        *("data", "scale", "device", "format_version"),
    ],
    "claims": [
        *("paper", "where", "claim", "published", "ours", "low", "high", "rule", "verdict"),
        *("notebook", "unit", "trivial", "tested", "tested_value", "tested_low", "tested_high"),
        *("dataset", "data", "scale", "seeds", "note", "headline", "format_version"),
    ],
}


def read_table(folder: Path, name: str) -> pd.DataFrame:
    """The table `name` under `folder`/results, or an empty one."""
    path = folder / "results" / f"{name}.csv"
    if not path.exists():
        return pd.DataFrame(columns=COLUMNS[name])
    try:
        table = pd.read_csv(path, dtype=dict.fromkeys(("notebook", "setting", "data", "note"), str))
        newer = (table["format_version"] > FORMAT_VERSION).any()
        table = table if newer else table[COLUMNS[name]]
    except (KeyError, TypeError, ValueError) as error:
        raise CbmlibError(
            f"{path} is not a cbmlib table. Move it away, or choose another output folder."
        ) from error
    if newer:
        raise CbmlibError(f"{path} was written by a newer cbmlib. Upgrade, or move it away.")
    return table


def update_table(folder: Path, name: str, rows: pd.DataFrame) -> None:
    """Replace the rows of the notebooks that `rows` covers, and keep the others."""
    path = folder / "results" / f"{name}.csv"
    rows = rows.assign(format_version=FORMAT_VERSION).reindex(columns=COLUMNS[name])
    with FileLock(lock_path(path)):  # notebooks may be run side by side
        old = read_table(folder, name)
        old = old[~old["notebook"].isin(rows["notebook"])]
        table = pd.concat([old, rows]) if len(old) else rows
        write_table(path, table.sort_values("notebook", kind="stable"))


def write_table(path: Path, table: pd.DataFrame) -> None:
    with atomic_path(path) as scratch:
        table.to_csv(scratch, index=False, float_format="%.6g", lineterminator="\n")
