"""A scorecard's results as one table."""

import pandas as pd

from cbmlib.study import Dataset, Models, Results, variant
from cbmlib.study.measuring import table_name

BASELINES = ("majority", "concepts-only")
COLUMNS = {  # each metric, by its title
    "accuracy": "task_accuracy",
    "concept AUC": "concept_auc",
    "after interventions": "intervened_accuracy",
    "intervention AUC": "intervention_auc",
}
SHIFT_COLUMNS = {"shifted": "task_accuracy", "shifted, after interventions": "intervened_accuracy"}


def card(results: Results, data: Dataset, models: Models) -> pd.DataFrame:
    """Return a scorecard's results on `data` as a table of text, with a row for each of `models`.

    A cell holds a mean and its 95% interval. The trivial baselines come first.

    Examples
    --------
    >>> from cbmlib.data import load
    >>> from cbmlib.models import Settings
    >>> from cbmlib.scorecard import Scorecard
    >>> study = Scorecard("example", Settings(epochs=1), seeds=1, jobs=1)
    >>> xor = load("xor")
    >>> list(card(study.compare(xor, ["cem"]), xor, ["cem"]).index)
    ['Majority', 'True concepts', 'CEM']
    """
    rows = {}
    for model in map(variant, [*BASELINES, *models]):
        row = {title: results.cell(data.name, model, metric) for title, metric in COLUMNS.items()}
        if "shift" in data.splits:
            for title, metric in SHIFT_COLUMNS.items():
                row[title] = results.cell(table_name(data, "shift"), model, metric)
        rows[model.title] = row
    return pd.DataFrame(rows).T.rename_axis(columns=data.title)
