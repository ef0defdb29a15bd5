"""Every model with its default search on easy generated tasks, beside two logistic regressions.

    python -m tools.defaults [--seeds 3] [--models cem,hard-cbm] [--tasks AND,soft]

A cell is the mean balanced test accuracy in percent, with half the width of its 95% interval. Each
seed draws the task's rows anew. The last column is the processor time of all the row's searches.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd
from scipy import stats
from sklearn.metrics import balanced_accuracy_score

from cbmlib.data import ConceptData
from cbmlib.models import RECIPES, predict
from cbmlib.tuning import tune

from .easy_tasks import TASKS, generated, two_regressions

FIRST_SEED = 100  # the defaults were chosen on lower ones
Classifier = Callable[[ConceptData], np.ndarray]  # gives the test rows' classes


def majority(data: ConceptData) -> np.ndarray:
    """Predict the commonest training class for every test row."""
    return np.full(len(data["test"]), np.bincount(data["train"].y).argmax())


def tuned(recipe: str, data: ConceptData) -> np.ndarray:
    """Predict the test rows' classes with the best model of the default search."""
    (model,) = tune(recipe, data, device="cpu")
    return predict(model, data["test"].x).labels


def cell(classify: Classifier, task: str, seeds: int) -> str:
    """Return the mean balanced accuracy over several draws of the task, with its margin."""
    draws = [generated(task, FIRST_SEED + seed) for seed in range(seeds)]
    scores = [100 * balanced_accuracy_score(data["test"].y, classify(data)) for data in draws]
    if seeds == 1:
        return f"{scores[0]:.0f}"
    return f"{np.mean(scores):.0f} ± {stats.t.ppf(0.975, seeds - 1) * stats.sem(scores):.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--models", default=",".join(RECIPES))
    parser.add_argument("--tasks", default=",".join(TASKS))
    options = parser.parse_args()
    classifiers: dict[str, Classifier] = {"majority": majority, "two regressions": two_regressions}
    classifiers |= {recipe: partial(tuned, recipe) for recipe in options.models.split(",")}
    rows = {}
    for name, classify in classifiers.items():
        start = time.process_time()
        cells = {task: cell(classify, task, options.seeds) for task in options.tasks.split(",")}
        rows[name] = cells | {"seconds": f"{time.process_time() - start:.0f}"}
    print(pd.DataFrame(rows).T.to_string())


if __name__ == "__main__":
    main()
