"""metrics.csv and claims.csv: their columns, and reading and updating them."""

from pathlib import Path

import pandas as pd
from filelock import FileLock

from cbmlib.environment import atomic_path, lock_path
from cbmlib.errors import CbmlibError

FORMAT_VERSION = 1  # of every table that is not in VERSIONS
VERSIONS = {"metrics": 2, "claims": 2}
ADDED_TO_CLAIMS = ("recipe", "tuned_verdict", "cause")  # in version 2; blank in older rows
COLUMNS = {
    "metrics": [
        *("notebook", "dataset", "model", "setting", "seed", "metric", "value"),
        *("data", "scale", "device", "format_version", "estimator"),
    ],
    "claims": [
        *("paper", "where", "claim", "published", "ours", "low", "high", "rule", "verdict"),
        *("notebook", "unit", "trivial", "tested", "tested_value", "tested_low", "tested_high"),
        *("dataset", "data", "scale", "seeds", "note", "headline", "format_version"),
        *ADDED_TO_CLAIMS,
    ],
}
TEXT_COLUMNS = (
    *("notebook", "dataset", "setting", "data", "unit", "note", "estimator"),
    *ADDED_TO_CLAIMS,
)


def read_table(folder: Path, name: str) -> pd.DataFrame:
    """The table `name` under `folder`/results, in today's format, or an empty one."""
    path = folder / "results" / f"{name}.csv"
    if not path.exists():
        return pd.DataFrame(columns=COLUMNS[name])
    try:
        table = pd.read_csv(path, dtype=dict.fromkeys(TEXT_COLUMNS, str))
        newer = (table["format_version"] > VERSIONS[name]).any()
        if name == "metrics" and not newer and "estimator" not in table:
            table = _with_estimators(table)
        if name == "claims" and not newer and "cause" not in table:
            table = table.assign(**dict.fromkeys(ADDED_TO_CLAIMS), format_version=2)
        table = table if newer else table[COLUMNS[name]]
    except (KeyError, TypeError, ValueError) as error:
        raise CbmlibError(
            f"{path} is not a cbmlib table. Move it away, or choose another output folder."
        ) from error
    if newer:
        raise CbmlibError(f"{path} was written by a newer cbmlib. Upgrade, or move it away.")
    return table


def _with_estimators(metrics: pd.DataFrame) -> pd.DataFrame:
    """From version 1, where only a predictor estimate of leakage came with a matrix estimate."""
    runs = [metrics[column] for column in ("notebook", "dataset", "model", "setting")]
    by_run = (metrics["metric"] == "leakage_matrix").groupby(runs, dropna=False)
    estimator = by_run.transform("any").map({True: "predictor", False: "nested"})
    return metrics.assign(
        estimator=estimator.where(metrics["metric"] == "leakage"), format_version=2
    )


def update_table(folder: Path, name: str, notebook: str, rows: pd.DataFrame) -> None:
    """Replace the rows of `notebook`, and keep the others."""
    path = folder / "results" / f"{name}.csv"
    rows = rows.assign(notebook=notebook, format_version=VERSIONS[name])
    rows = rows.reindex(columns=COLUMNS[name])
    with FileLock(lock_path(path)):  # notebooks may be run side by side
        old = read_table(folder, name)
        old = old[old["notebook"] != notebook]
        table = pd.concat([part for part in (old, rows) if len(part)] or [rows])
        write_table(path, table.sort_values("notebook", kind="stable"))


def write_table(path: Path, table: pd.DataFrame) -> None:
    with atomic_path(path) as scratch:
        table.to_csv(scratch, index=False, float_format="%.6g", lineterminator="\n")
