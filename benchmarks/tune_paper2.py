"""Choose the second paper's settings for frozen features, on validation data alone (`make tune`).

The criterion is the paper's own, the area under the intervention curve, on CUB-Incomplete. Each
model first chooses among the same learning rates, without L_int. Then one regularisation is chosen
for all of them, by the mean over a panel with and without L_int. The trials go to
results/tuning_paper2.csv, and the winners to cbmlib/runs/chosen_paper2.json.
"""

import json
from pathlib import Path
from typing import Any

import pandas as pd

from cbmlib.device import choose_device
from cbmlib.models import RECIPES
from cbmlib.report.paper2 import ALL_MODELS
from cbmlib.runs import datasets
from cbmlib.runs.evaluate import validation_plan
from cbmlib.runs.grid import Grid
from cbmlib.runs.results import Variant, variant
from cbmlib.runs.scales import CHOSEN_FILE_2, frozen_resnet18, published_2
from cbmlib.runs.workers import Workers

TRIALS_FILE = Path(__file__).parent.parent / "results" / "tuning_paper2.csv"
RATES = (3e-4, 1e-3, 3e-3, 1e-2)
PANEL = ("cem-no-randint", "hybrid-cbm", "logit-cbm", "joint-cbm")
# Views, then settings.
REGULARISATIONS: list[tuple[int, dict[str, Any]]] = [
    (0, {}),
    (0, {"dropout": 0.2}),
    (0, {"dropout": 0.5}),
    (0, {"dropout": 0.5, "standardise": True}),
    (4, {}),
    (4, {"dropout": 0.2}),
]


def trials(search: str, models: list[Variant], views: int) -> pd.DataFrame:
    scale, device = frozen_resnet18(views), choose_device()
    data = datasets.as_features(datasets.read("cub-incomplete", scale), scale, None, device)
    grid = {
        model: published_2(model.recipe).changed(**dict(model.changes), **scale.image_training)
        for model in models
    }
    areas = Grid(device, Workers.chosen()).scores(data, grid, [0], validation_plan)
    rows = [
        (search, model.model, views, model.setting, round(area.mean, 6))
        for (_, model, _), area in areas.items()
    ]
    return pd.DataFrame(rows, columns=["search", "model", "views", "setting", "validation_area"])


def main() -> None:
    # A PCBM takes its black box's rate.
    names = [name for name in ALL_MODELS if not RECIPES[name].starts_from]
    by_rate = trials(
        "rate", [variant(name, learning_rate=rate) for name in names for rate in RATES], views=0
    )
    best = by_rate["validation_area"].to_numpy().reshape(len(names), len(RATES)).argmax(1)
    rates = {name: {"learning_rate": RATES[index]} for name, index in zip(names, best, strict=True)}

    panel = [
        variant(name, lint_weight=weight, **rates[name]) for name in PANEL for weight in (0, 5)
    ]
    by_regularisation = [
        trials("regularisation", [variant(model, **changes) for model in panel], views)
        for views, changes in REGULARISATIONS
    ]
    means = [found["validation_area"].mean() for found in by_regularisation]
    views, changes = REGULARISATIONS[means.index(max(means))]

    pd.concat([by_rate, *by_regularisation]).to_csv(TRIALS_FILE, index=False)
    chosen = {"views": views, "all models": changes, "models": rates}
    CHOSEN_FILE_2.write_text(json.dumps(chosen, indent=2) + "\n")


if __name__ == "__main__":
    main()
