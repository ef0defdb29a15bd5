"""Choose the settings that the papers leave open, on validation data alone (`make tune`).

The trials go to results/tuning.csv and results/tuning_paper2.csv, and the winners to
cbmlib/scales/chosen.json and chosen_paper2.json.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from cbmlib.data import ConceptData
from cbmlib.device import choose_device
from cbmlib.measures import Sample
from cbmlib.models import RECIPES, ConceptModel, Settings, Stage
from cbmlib.report.paper2 import ALL_MODELS
from cbmlib.scales import scale_of
from cbmlib.scales.settings import CHOSEN_FILE, CHOSEN_FILE_2, PUBLISHED, TUNED_RECIPE, published_2
from cbmlib.study import Measure, Search, Variant, variant
from cbmlib.study.grid import Grid
from cbmlib.study.search import validation_auc
from cbmlib.study.workers import Workers
from cbmlib.training.batches import rows_of
from cbmlib.training.descent import validate

RESULTS = Path(__file__).parent.parent / "results"
MODELS = {  # slowest first
    "mnist": ["probcbm", "static-cem-bl", "cem", "static-cem", "black-box", "hard-cbm"],
    "nih": ["beyond-cbm", "static-cem-bl", "cem", "static-cem", "black-box", "hard-cbm"],
    "cub": ["static-cem-bl", "cem", "static-cem", "black-box", "hard-cbm"],
}
SHARED_CHANGES = [("standardise", False), ("dropout", 0.2), ("dropout", 0.5), ("batch_size", 64)]
OPTIMISER_CHANGES = [
    ("learning_rate", 3e-4),
    ("learning_rate", 3e-3),
    ("weight_decay", 0.1),
    ("batch_size", 256),
]
OWN_CHANGES: dict[str, list[tuple[str, Any]]] = {
    "static-cem-bl": [
        ("straight_through", True),
        ("temperature", 0.5),
        ("kernel_width", 1.0),
        ("embedding_size", 8),
    ],
    "static-cem": [("temperature", 0.5), *OPTIMISER_CHANGES[:2], ("embedding_size", 8)],
    "cem": [("randint", 0.5), *OPTIMISER_CHANGES[:2], ("embedding_size", 8)],
    "probcbm": [("learning_rate", 0.01), *OPTIMISER_CHANGES[:2], ("embedding_size", 8)],
}
RATES = (3e-4, 1e-3, 3e-3, 1e-2)
PANEL = ("cem-no-randint", "hybrid-cbm", "logit-cbm", "joint-cbm")
REGULARISATIONS: list[dict[str, Any]] = [
    {"dropout": 0.0},
    {"dropout": 0.2},
    {"dropout": 0.5},
    {"dropout": 0.5, "standardise": "floored"},
]


def first_paper() -> None:
    """Every model tries equally many changes, one at a time, and keeps each that helps."""
    scale = scale_of("standard")
    chosen = {}
    trials = []
    for name, models in MODELS.items():
        data = scale.features(scale.read(name), choose_device())
        shared = PUBLISHED[name].changed(**scale.image_training)
        criterion = "loss" if shared.monitor == "loss" else "error"
        kept = {model: variant(model) for model in models}
        for changes in zip(*map(_changes, models), strict=True):
            tried = {
                model: variant(kept[model], **change)
                for model, change in zip(models, changes, strict=True)
            }
            settings = {
                candidate: shared.changed(**dict(candidate.changes))
                for candidate in (*kept.values(), *tried.values())
            }
            scores = _scores(data, settings, Measure(_trainers_score, "val"))
            for model, candidate in tried.items():
                score = tuple(scores[candidate].values[0])
                if score < tuple(scores[kept[model]].values[0]):
                    kept[model] = candidate
                as_json = json.dumps(dict(candidate.changes))
                is_kept = kept[model] == candidate
                trials.append((name, model, as_json, criterion, round(score[0], 6), is_kept))
        chosen[name] = {model: dict(best.changes) for model, best in kept.items()}
    columns = ["dataset", "model", "changes", "criterion", "validation", "kept"]
    pd.DataFrame(trials, columns=columns).to_csv(RESULTS / "tuning.csv", index=False)
    CHOSEN_FILE.write_text(json.dumps(chosen, indent=2) + "\n")


def _changes(model: str) -> list[dict[str, Any]]:
    """List the changes that a model tries, starting with none."""
    changes = [*SHARED_CHANGES, *OWN_CHANGES.get(model, OPTIMISER_CHANGES)]
    return [{}, *({name: value} for name, value in changes)]


def _trainers_score(model: ConceptModel, data: ConceptData, split: str) -> dict[str, Sample]:
    """Measure the pair of numbers by which the trainer picks an epoch. Lower is better."""
    whole = Stage(concept_loss=RECIPES[model.spec.recipe].learns_concepts)
    rows = rows_of(data[split], model.spec.backbone, model.device)
    return {"score": Sample(np.array(validate(model, whole, rows)))}


def second_paper() -> None:
    """Tune by the paper's own criterion, the intervention AUC on CUB-Incomplete.

    Each model first chooses among the same learning rates, without L_int. Then one regularisation
    is chosen for all of them, by the mean over a panel with and without L_int.
    """
    scale = scale_of("standard", paper=2)
    data = scale.features(scale.read("cub-incomplete"), choose_device())
    trials: list[tuple[Any, ...]] = []

    def aucs(step: str, models: list[Variant]) -> list[float]:
        settings = {
            model: published_2(model.recipe).changed(
                **TUNED_RECIPE | dict(model.changes), samples=5
            )
            for model in models
        }
        scores = _scores(data, settings, Search([], validation_auc).measure)
        means = [round(scores[model].mean, 6) for model in models]
        for model, mean in zip(models, means, strict=True):
            trials.append((step, model.model, model.setting, mean))
        return means

    rates = {}
    for name in ALL_MODELS:
        if not RECIPES[name].starts_from:  # a PCBM takes its black box's rate
            by_rate = aucs("rate", [variant(name, learning_rate=rate) for rate in RATES])
            rates[name] = {"learning_rate": RATES[np.argmax(by_rate)]}
    panel = [variant(name, lint_weight=w, **rates[name]) for name in PANEL for w in (0, 5)]
    panel_means = [
        np.mean(aucs("regularisation", [variant(model, **changes) for model in panel]))
        for changes in REGULARISATIONS
    ]
    columns = ["search", "model", "setting", "validation_area"]
    pd.DataFrame(trials, columns=columns).to_csv(RESULTS / "tuning_paper2.csv", index=False)
    chosen = {"all models": REGULARISATIONS[np.argmax(panel_means)], "models": rates}
    CHOSEN_FILE_2.write_text(json.dumps(chosen, indent=2) + "\n")


def _scores(
    data: ConceptData, settings: dict[Variant, Settings], measure: Measure
) -> dict[Variant, Sample]:
    """Train each model with the seed 0, and return the measure's metric "score"."""
    measured = Grid(Workers.chosen()).scores(data, settings, [0], [measure])
    return {model: measured[model, measure]["score"] for model in settings}


if __name__ == "__main__":
    first_paper()
    second_paper()
