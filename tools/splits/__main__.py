"""Writes results/near_copies.csv and results/hidden_groups.csv, or those that are named."""

import sys
from pathlib import Path

from scipy.stats import binomtest

from cbmlib.errors import require_known
from cbmlib.report.tables import write_table

from . import groups, images

RESULTS = Path(__file__).parents[2] / "results"
FORMAT_VERSION = 1
TABLES = {"near_copies": images.rates, "hidden_groups": groups.rates}


def main(names: list[str]) -> None:
    for name in names or TABLES:
        table = TABLES[require_known("table", name, TABLES)]()
        table["share"] = table["count"] / table["of"]
        tests = map(binomtest, table["count"], table["of"])
        table[["low", "high"]] = [test.proportion_ci(method="wilson") for test in tests]
        print(table.to_string(index=False, float_format="{:.4f}".format))
        write_table(RESULTS / f"{name}.csv", table.round(4).assign(format_version=FORMAT_VERSION))


if __name__ == "__main__":
    main(sys.argv[1:])
