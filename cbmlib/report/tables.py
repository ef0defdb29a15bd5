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
    """Return the table `name` under `folder`/results in today's format, or an empty one."""
    path = folder / "results" / f"{name}.csv"
    if not path.exists():
        return pd.DataFrame(columns=COLUMNS[name])
    try:
        table = pd.read_csv(path, dtype=dict.fromkeys(TEXT_COLUMNS, str))
        is_newer = (table["format_version"] > VERSIONS[name]).any()
        if not is_newer:
            return _upgraded(table, name)[COLUMNS[name]]
    except (KeyError, TypeError, ValueError) as error:
        raise CbmlibError(
            f"{path} is not a cbmlib table. Move it away, or choose another output folder."
        ) from error
    raise CbmlibError(f"{path} was written by a newer cbmlib. Upgrade, or move it away.")


def _upgraded(table: pd.DataFrame, name: str) -> pd.DataFrame:
    """Add the columns of version 2 to a table of version 1, and return any other as it is."""
    if name == "claims" and "cause" not in table:
        return table.assign(**dict.fromkeys(ADDED_TO_CLAIMS), format_version=2)
    if name == "metrics" and "estimator" not in table:
        return table.assign(estimator=_estimators_in_version_1(table), format_version=2)
    return table


def _estimators_in_version_1(metrics: pd.DataFrame) -> pd.Series:
    """Return the name of the estimator behind each row of the metric leakage, and NaN for others.

    Version 1 did not store it, and there were two: "predictor" and "nested". Only the first was
    measured together with the metric leakage_matrix. So that metric, among the rows of the same
    notebook, dataset, model and setting, tells them apart.
    """
    runs = [metrics[column] for column in ("notebook", "dataset", "model", "setting")]
    is_matrix = metrics["metric"] == "leakage_matrix"
    run_has_matrix = is_matrix.groupby(runs, dropna=False).transform("any")
    estimators = run_has_matrix.map({True: "predictor", False: "nested"})
    return estimators.where(metrics["metric"] == "leakage")


def update_table(folder: Path, name: str, notebook: str, rows: pd.DataFrame) -> None:
    """Replace the rows of `notebook`, and keep the others."""
    path = folder / "results" / f"{name}.csv"
    rows = rows.assign(notebook=notebook, format_version=VERSIONS[name])
    rows = rows.reindex(columns=COLUMNS[name])
    with FileLock(lock_path(path)):  # notebooks may be run side by side
        stored = read_table(folder, name)
        others = stored[stored["notebook"] != notebook]
        parts = [part for part in (others, rows) if len(part)]  # an empty one would change dtypes
        table = pd.concat(parts) if parts else rows
        write_table(path, table.sort_values("notebook", kind="stable"))


def write_table(path: Path, table: pd.DataFrame) -> None:
    """Write a CSV file whole or not at all, with six digits and the same bytes on any system."""
    with atomic_path(path) as scratch:
        table.to_csv(scratch, index=False, float_format="%.6g", lineterminator="\n")
