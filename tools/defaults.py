"""Every model with its default search on easy generated tasks, beside two logistic regressions.

    python -m tools.defaults [--seeds 3] [--models cem,hard-cbm] [--tasks AND,soft]

It measures the mean balanced test accuracy in percent, with a 95% t interval over the seeds. Each
seed draws the task's rows anew. Without options, it writes results/defaults.csv.
"""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats
from sklearn.metrics import balanced_accuracy_score

from cbmlib.data import ConceptData
from cbmlib.environment import progress
from cbmlib.models import RECIPES, predict
from cbmlib.report.tables import write_table
from cbmlib.tuning import tune

from .easy_tasks import TASKS, generated, two_regressions

FILE = Path(__file__).parents[1] / "results" / "defaults.csv"
FORMAT_VERSION = 1
FIRST_SEED = 100  # the defaults were chosen on lower ones
Classifier = Callable[[ConceptData], np.ndarray]  # gives the test rows' classes


def majority(data: ConceptData) -> np.ndarray:
    """Predict the commonest training class for every test row."""
    return np.full(len(data["test"]), np.bincount(data["train"].y).argmax())


def tuned(recipe: str, data: ConceptData) -> np.ndarray:
    """Predict the test rows' classes with the best model of the default search."""
    (model,) = tune(recipe, data, device="cpu")
    return predict(model, data["test"].x).labels


def scored(classify: Classifier, task: str, seeds: int) -> dict[str, float]:
    """Return the mean balanced accuracy over several draws of the task, and its interval."""
    draws = [generated(task, FIRST_SEED + seed) for seed in range(seeds)]
    scores = [100 * balanced_accuracy_score(data["test"].y, classify(data)) for data in draws]
    mean = float(np.mean(scores))
    margin = stats.t.ppf(0.975, seeds - 1) * stats.sem(scores) if seeds > 1 else np.nan
    low, high = np.clip([mean - margin, mean + margin], 0, 100)
    return {"balanced_accuracy": mean, "low": low, "high": high}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--models", default=",".join(RECIPES))
    parser.add_argument("--tasks", default=",".join(TASKS))
    options = parser.parse_args()
    classifiers: dict[str, Classifier] = {"majority": majority, "two regressions": two_regressions}
    classifiers |= {recipe: partial(tuned, recipe) for recipe in options.models.split(",")}
    rows = [
        {"model": name, "task": task, **scored(classify, task, options.seeds)}
        for name, classify in progress(classifiers.items(), "models")
        for task in options.tasks.split(",")
    ]
    table = pd.DataFrame(rows).assign(seeds=options.seeds, format_version=FORMAT_VERSION)
    means = table.pivot_table("balanced_accuracy", "model", "task", sort=False)
    print(means.round().to_string())
    if not sys.argv[1:]:
        write_table(FILE, table)


if __name__ == "__main__":
    main()
