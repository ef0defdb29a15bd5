"""Choose the settings that the papers leave open, on validation data alone (`make tune`).

The trials go to results/tuning.csv and results/tuning_paper2.csv, and the winners to
cbmlib/runs/chosen.json and chosen_paper2.json.
"""

import json
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from cbmlib.data import ConceptData
from cbmlib.device import choose_device
from cbmlib.measures import Sample
from cbmlib.models import RECIPES, ConceptModel, Stage
from cbmlib.report.paper2 import ALL_MODELS
from cbmlib.runs import scales
from cbmlib.runs.evaluate import Measure, validation_plan
from cbmlib.runs.grid import Grid
from cbmlib.runs.results import VALIDATION_AREA, Variant, variant
from cbmlib.runs.workers import Workers
from cbmlib.training.batches import rows_of
from cbmlib.training.descent import validate
from cbmlib.tuning import search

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
    {"dropout": 0.5, "standardise": True},
]


def first_paper() -> None:
    """Every model tries equally many changes, one at a time, and keeps each that helps."""
    scale, chosen, trials = scales.SCALES["standard"], {}, []
    for name, models in MODELS.items():
        data = _features(name, scale)
        criterion = "loss" if scales.PUBLISHED[name].monitor == "loss" else "error"
        kept = {model: variant(model) for model in models}
        for turn in zip(*map(_changes, models), strict=True):
            tried = {m: variant(kept[m], **change) for m, change in zip(models, turn, strict=True)}
            candidates = {model: [kept[model], tried[model]] for model in models}
            for model, choice in search(candidates, partial(_scores, data)).items():
                kept[model], own = choice.best, tried[model]
                score = round(-choice.scores[own][0], 6)
                trials.append(
                    (
                        name,
                        model,
                        json.dumps(dict(own.changes)),
                        criterion,
                        score,
                        choice.best == own,
                    )
                )
        chosen[name] = {model: dict(own.changes) for model, own in kept.items()}
    columns = ["dataset", "model", "changes", "criterion", "validation", "kept"]
    pd.DataFrame(trials, columns=columns).to_csv(RESULTS / "tuning.csv", index=False)
    scales.CHOSEN_FILE.write_text(json.dumps(chosen, indent=2) + "\n")


def _changes(model: str) -> list[dict[str, Any]]:
    """The paper's settings and our defaults come first."""
    changes = [*SHARED_CHANGES, *OWN_CHANGES.get(model, OPTIMISER_CHANGES)]
    return [{}, *({name: value} for name, value in changes)]


def _scores(data: ConceptData, trials: list[tuple[str, Variant]]) -> list[tuple[float, ...]]:
    """The trainer's own validation score for the whole model, negated so that higher is better."""
    shared = scales.PUBLISHED[data.origin].changed(**scales.SCALES["standard"].image_training)
    grid = {model: shared.changed(**dict(model.changes)) for _, model in trials}
    found = _grid().scores(data, grid, [0], lambda *_: [Measure(_validation, "val")])
    return [tuple(-found[data.name, model, "score", ""].values[0]) for _, model in trials]


def _validation(model: ConceptModel, data: ConceptData, split: str) -> dict[str, Sample]:
    whole = Stage(concept_loss=RECIPES[model.spec.recipe].learns_concepts)
    rows = rows_of(data[split], model.spec.backbone, model.device)
    return {"score": Sample(np.array(validate(model, whole, rows)))}


def second_paper() -> None:
    """By the paper's own criterion, the intervention AUC on CUB-Incomplete.

    Each model first chooses among the same learning rates, without L_int. Then one regularisation
    is chosen for all of them, by the mean over a panel with and without L_int.
    """
    data = _features("cub-incomplete", scales.SCALES_2["standard"])
    trials: list[tuple[Any, ...]] = []

    def areas(step: str, models: list[Variant]) -> list[float]:
        grid = {
            model: scales.published_2(model.recipe).changed(
                **scales.TUNED_RECIPE | dict(model.changes), samples=5
            )
            for model in models
        }
        found = _grid().scores(data, grid, [0], validation_plan)
        means = {own: round(found[data.name, own, VALIDATION_AREA, ""].mean, 6) for own in models}
        trials.extend((step, own.model, own.setting, mean) for own, mean in means.items())
        return list(means.values())

    # A PCBM takes its black box's rate.
    names = [name for name in ALL_MODELS if not RECIPES[name].starts_from]
    by_rate = search(
        dict.fromkeys(names, RATES),
        lambda tried: areas("rate", [variant(m, learning_rate=rate) for m, rate in tried]),
    )
    rates = {name: {"learning_rate": choice.best} for name, choice in by_rate.items()}
    panel = [variant(name, lint_weight=w, **rates[name]) for name in PANEL for w in (0, 5)]
    best = max(
        REGULARISATIONS,
        key=lambda changes: np.mean(
            areas("regularisation", [variant(model, **changes) for model in panel])
        ),
    )
    columns = ["search", "model", "setting", "validation_area"]
    pd.DataFrame(trials, columns=columns).to_csv(RESULTS / "tuning_paper2.csv", index=False)
    chosen = {"all models": best, "models": rates}
    scales.CHOSEN_FILE_2.write_text(json.dumps(chosen, indent=2) + "\n")


def _features(name: str, scale: scales.Scale) -> ConceptData:
    return scales.as_features(scales.read(name, scale), scale, None, choose_device())


def _grid() -> Grid:
    return Grid(choose_device(), Workers.chosen())


if __name__ == "__main__":
    first_paper()
    second_paper()
