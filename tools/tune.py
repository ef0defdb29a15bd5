"""Choose the settings that the first paper leaves open, on validation data alone (`make tune`).

The trials go to results/tuning.csv. The winners are printed, to be written into each notebook's
`TUNED`, and a test holds the two equal.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from cbmlib.data import ConceptData
from cbmlib.features import extract
from cbmlib.measures import Sample
from cbmlib.models import RECIPES, ConceptModel, Stage
from cbmlib.study import Measure, Study, Variant, variant
from cbmlib.training.batches import rows_of
from cbmlib.training.descent import validate
from tools.notebook_cells import settings_in

TABLE = Path(__file__).parent.parent / "results" / "tuning.csv"
FORMAT_VERSION = 1
NOTEBOOKS = {"mnist": "02", "nih": "04", "cub": "03"}  # by their datasets

# Every model tries the shared changes, and then four of its own or else the optimiser's.
SHARED_CHANGES = [{"standardise": False}, {"dropout": 0.2}, {"dropout": 0.5}, {"batch_size": 64}]
RATES = [{"learning_rate": 3e-4}, {"learning_rate": 3e-3}]
OPTIMISER_CHANGES = [*RATES, {"weight_decay": 0.1}, {"batch_size": 256}]
OWN_CHANGES: dict[str, list[Any]] = {
    "static-cem-bl": [
        {"straight_through": True},
        {"temperature": 0.5},
        {"kernel_width": 1.0},
        {"embedding_size": 8},
    ],
    "static-cem": [{"temperature": 0.5}, *RATES, {"embedding_size": 8}],
    "cem": [{"randint": 0.5}, *RATES, {"embedding_size": 8}],
    "probcbm": [{"learning_rate": 0.01}, *RATES, {"embedding_size": 8}],
}


def main() -> None:
    """Tune each model of the three notebooks, write the table, and print the winners."""
    searches = []
    for dataset, number in NOTEBOOKS.items():
        page = settings_in(number, scale="standard")
        data = extract(page.scale.read(dataset), page.BACKBONE, page.IMAGE_SIZE)
        untuned = page.START.changed(**page.BUDGET)
        study = Study("tuning", settings=untuned, scale=page.scale, seeds=1)
        searches.append(search(study, data, list(page.TUNED)))
    trials = pd.concat(searches).assign(format_version=FORMAT_VERSION)
    trials.to_csv(TABLE, index=False)
    for dataset, number in NOTEBOOKS.items():
        print(f"Notebook {number}: TUNED = {winners(trials, dataset)}")


def search(study: Study, data: ConceptData, models: list[str]) -> pd.DataFrame:
    """Have each model try its changes in turn and keep those that help. Return a row a trial."""
    kept = {model: variant(model) for model in models}
    criterion = "loss" if study.settings(data, models[0]).monitor == "loss" else "error"

    def score(model: Variant) -> tuple[float, ...]:
        return tuple(study.results[data.name, model, "score"].values[0])

    trials = []
    for changes in zip(*map(_changes_for, models), strict=True):
        tried = [
            variant(kept[model], **change) for model, change in zip(models, changes, strict=True)
        ]
        study.measure(data, tried, [Measure(_trainers_score, "val")])
        for model, candidate in zip(models, tried, strict=True):
            if score(candidate) < score(kept[model]):
                kept[model] = candidate
            trial = {
                "dataset": data.name,
                "model": model,
                "changes": json.dumps(dict(candidate.changes)),
                "criterion": criterion,
                "validation": round(score(candidate)[0], 6),
                "kept": kept[model] == candidate,
            }
            trials.append(trial)
    return pd.DataFrame(trials)


def winners(trials: pd.DataFrame, dataset: str) -> dict[str, dict[str, Any]]:
    """Return the changes that each model kept last on this dataset."""
    kept = trials[trials["kept"] & (trials["dataset"] == dataset)]
    return kept.groupby("model")["changes"].last().map(json.loads).to_dict()


def _changes_for(model: str) -> list[Any]:
    """List the changes that a model tries, starting with none."""
    return [{}, *SHARED_CHANGES, *OWN_CHANGES.get(model, OPTIMISER_CHANGES)]


def _trainers_score(model: ConceptModel, data: ConceptData, split: str) -> dict[str, Sample]:
    """Measure the pair of numbers by which the trainer picks an epoch. Lower is better."""
    whole = Stage(concept_loss=RECIPES[model.spec.recipe].learns_concepts)
    rows = rows_of(data[split], model.spec.backbone, model.device)
    return {"score": Sample(np.array(validate(model, whole, rows)))}


if __name__ == "__main__":
    main()
