"""Writes results/checks.csv and results/rows_needed.csv, in about a quarter of an hour.

    python -m tools.checks [FOLDER]

A FOLDER keeps the draws' estimates, which take most of that time, for the next run. Empty it when
the estimator or the draws change.
"""

import sys
from pathlib import Path

import joblib
import pandas as pd

from cbmlib.device import small_fits
from cbmlib.environment import progress
from cbmlib.report.tables import write_table

from .ablation import ablation
from .draws import measured, seeded_kinds
from .settling import second_findings

RESULTS = Path(__file__).parents[2] / "results"
FORMAT_VERSION = 1


def save(name: str, table: pd.DataFrame) -> None:
    print(table.to_string(index=False))
    write_table(RESULTS / f"{name}.csv", table.assign(format_version=FORMAT_VERSION))


@small_fits()
def main(folder: str | None = None) -> None:
    kept = joblib.Memory(folder, verbose=0).cache(measured)
    save("checks", ablation(kept(kind, seed) for kind, seed in progress(seeded_kinds(), "draws")))
    save("rows_needed", second_findings())


if __name__ == "__main__":
    main(*sys.argv[1:])
