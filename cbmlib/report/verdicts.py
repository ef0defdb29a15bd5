"""Judging a study's claims, and writing its verdicts and measurements to results/."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from cbmlib.errors import CbmlibError
from cbmlib.report import causes, summary, tables
from cbmlib.report.causes import Trial
from cbmlib.report.claims import NOT_RUN, Claim, judge, withheld
from cbmlib.report.outputs import WholeTable, save_table
from cbmlib.scales.settings import recipe_name
from cbmlib.study import Study


def conclude(study: Study, claims: Sequence[Claim], trials: Sequence[Trial] = ()) -> pd.DataFrame:
    """Judge the claims, replace the study's rows in the result tables, and return the verdicts.

    `trials` are the experiments on these claims, from `causes.explain` and `causes.recheck`.
    """
    if not study.results.samples:
        raise CbmlibError("There is nothing to conclude yet. Call run first.")
    rows = [_row_of(study, claim, trials) for claim in claims]
    judged = pd.DataFrame(rows, columns=tables.COLUMNS["claims"])
    metrics = study.results.table().assign(device=study.grid.device.type)

    if experiments := causes.trials_of(claims, trials):
        save_table(study, pd.DataFrame(experiments), "factors")
    runs = [{"dataset": name} | record for (name, _, _), record in study.grid.records.items()]
    if runs:
        save_table(study, pd.DataFrame(runs), "runs")
    for name, table in {"metrics": metrics, "claims": judged}.items():
        tables.update_table(study.out, name, study.name, table.assign(scale=study.scale.label))

    for note in dict.fromkeys(row["note"] for row in rows if row["verdict"] == NOT_RUN):
        print(f"Rows marked 'not run': {note}.")
    return WholeTable(summary.readable(judged).set_index(["Where", "Claim"]))


def _row_of(study: Study, claim: Claim, trials: Sequence[Trial]) -> dict[str, Any]:
    """Return the claim's row of claims.csv: its verdict, any cause, and the settings behind it."""
    row = judge(claim, study.results, withheld(study, claim))
    row |= causes.findings(causes.trials_of([claim], trials), row["verdict"])
    if data := study.datasets.get(claim.quantity.dataset):
        row["recipe"] = recipe_name(study.scale, "" if study.shared_settings else data.origin)
    return row
