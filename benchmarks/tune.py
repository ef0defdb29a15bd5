"""Choose the settings that the paper leaves open, on validation data alone (`make tune`).

Every model gets the same number of trials: the paper's settings and our defaults, then one change
at a time, each kept if it helps. The trials go to results/tuning.csv, and the winners to
cbmlib/runs/chosen.json.
"""

import json
import sys
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from cbmlib.data import ConceptData
from cbmlib.device import choose_device
from cbmlib.models import RECIPES
from cbmlib.models.stages import Stage
from cbmlib.runs import datasets
from cbmlib.runs.cache import Run
from cbmlib.runs.scales import CHOSEN_FILE, PUBLISHED, SCALES
from cbmlib.runs.workers import Task, Workers
from cbmlib.training import validate
from cbmlib.training.keys import data_key
from cbmlib.training.rows import rows_of

TRIALS_FILE = Path(__file__).parent.parent / "results" / "tuning.csv"
SCALE = SCALES["standard"]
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


def search(model: str, key: str, device: torch.device, data: ConceptData) -> list[dict[str, Any]]:
    whole_model = Stage(concept_loss=RECIPES[model].learns_concepts)
    changes = [*SHARED_CHANGES, *OWN_CHANGES.get(model, OPTIMISER_CHANGES)]
    kept: dict[str, Any] = {}
    best, trials = None, []
    for change in [{}, *({name: value} for name, value in changes)]:
        tried = {**kept, **change}
        settings = PUBLISHED[data.name].changed(**tried, **SCALE.image_training)
        network = Run(model, settings, 0, device, data.name, key).model(data)
        score = validate(network, whole_model, rows_of(data["val"], settings.image_size, device))
        better = best is None or score < best
        if better:
            kept, best = tried, score
        trials.append(
            {
                "dataset": data.name,
                "model": model,
                "changes": json.dumps(tried),
                "criterion": "loss" if settings.monitor == "loss" else "error",
                "validation": round(score[0], 6),
                "kept": better,
            }
        )
        print(*trials[-1].values(), file=sys.stderr, flush=True)
    return trials


def main() -> None:
    device, trials = choose_device(), []
    for name, models in MODELS.items():
        data = datasets.as_features(datasets.read(name, SCALE), SCALE, None, device)
        key = data_key(data)
        tasks = [Task(model, partial(search, model, key, device)) for model in models]
        jobs = len(tasks) if device.type == "cpu" else 1
        searched = Workers.chosen().finish(tasks, name, data, jobs)
        trials += [trial for found in searched for trial in found]
    chosen: dict[str, dict[str, Any]] = {name: {} for name in MODELS}
    for trial in trials:
        if trial["kept"]:
            chosen[trial["dataset"]][trial["model"]] = json.loads(trial["changes"])
    TRIALS_FILE.parent.mkdir(exist_ok=True)
    pd.DataFrame(trials).to_csv(TRIALS_FILE, index=False)
    CHOSEN_FILE.write_text(json.dumps(chosen, indent=2) + "\n")


if __name__ == "__main__":
    main()
