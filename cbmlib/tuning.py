"""The one tuner, which chooses on validation data, and what it tries on a user's data."""

import ast
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from cbmlib.data import ConceptData
from cbmlib.device import small_fits
from cbmlib.errors import CbmlibError, require_known
from cbmlib.interventions import intervention_curve
from cbmlib.models import RECIPES, ConceptModel, Settings
from cbmlib.training import train

LINT = "+lint"  # ends the name of a model that is trained with L_int
# The loss picks the epoch, since accuracy cannot tell models apart where concepts are rare.
OWN_DATA = Settings(concept_weight=5, monitor="loss", samples=10, learning_rate=0.01, epochs=200)
TRIED: dict[str, list[dict[str, Any]]] = {
    "features": [{}, {"learning_rate": 0.003, "hidden": (128, 128)}],
    "images": [
        {"learning_rate": rate, "epochs": 100, "dropout": 0.2, "standardise": False}
        for rate in (0.001, 0.01)
    ],
    "fine-tuning": [{"learning_rate": 1e-4, "batch_size": 32, "epochs": 30, "patience": 5}],
}
SMALL_LAYER = 10_000  # inputs times concepts
LINT_WEIGHT = 5  # the second paper's choice for its Hybrid CBM and CEM


class Choice(NamedTuple):
    best: Any
    scores: dict[Any, Any]  # of each candidate, in the order tried


def search(
    candidates: Mapping[Any, Sequence[Any]],
    validate: Callable[[list[tuple[Any, Any]]], Sequence[Any]],
    key: Callable[[Any], Any] = lambda score: score,
) -> dict[Any, Choice]:
    """For each model, its candidate with the highest score. A tie goes to the first.

    `validate` gets all (model, candidate) pairs at once, so that they can run side by side.
    """
    trials = [(model, candidate) for model, own in candidates.items() for candidate in own]
    scores: dict[Any, dict[Any, Any]] = {model: {} for model in candidates}
    for (model, candidate), score in zip(trials, validate(trials) if trials else [], strict=True):
        scores[model][candidate] = score
    return {
        model: Choice(max(own.items(), key=lambda item: key(item[1]))[0], own)
        for model, own in scores.items()
    }


def candidates(model: str, assignments: Sequence[str], image_size: int | None) -> list[Settings]:
    """The settings to try. `image_size` is None for features; an assignment is NAME=VALUE."""
    require_known("model", model.removesuffix(LINT), RECIPES)
    given: dict[str, Any] = {"lint_weight": LINT_WEIGHT} if model.endswith(LINT) else {}
    for assignment in assignments:
        name, equals, text = (part.strip() for part in assignment.partition("="))
        if not equals:
            raise CbmlibError(f"Cannot set {assignment!r}. Give NAME=VALUE, such as epochs=50.")
        try:
            given[name] = ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
        except (SyntaxError, ValueError):
            given[name] = text
    kind = "features" if image_size is None else "images"
    if given.get("backbone"):
        kind, given = "fine-tuning", {"image_size": image_size or 1, **given}
    return list(dict.fromkeys(OWN_DATA.changed(**tried | given) for tried in TRIED[kind]))


def best_model(
    model: str,
    data: ConceptData,
    tried: Sequence[Settings],
    seed: int,
    device: str,
    weights: Path | None,
) -> ConceptModel:
    """The model with the highest intervention AUC on the validation rows."""
    recipe, x, models = model.removesuffix(LINT), data["train"].x, {}

    def area(settings: Settings) -> float:
        if settings.standardise and not settings.backbone:
            models[settings] = _standardised(recipe, data, settings, seed, device)
        else:
            start = weights if settings.backbone else None
            models[settings] = train(
                recipe, data, settings, seed=seed, device=device, weights=start
            )
        return intervention_curve(models[settings], data, split="val").area.mean

    is_small = isinstance(x, np.ndarray) and x.shape[1] * len(data.concept_names) < SMALL_LAYER
    with small_fits() if is_small else nullcontext():
        choices = search({model: tried}, lambda trials: [area(own) for _, own in trials])
    return models[choices[model].best]


def _standardised(
    recipe: str, data: ConceptData, settings: Settings, seed: int, device: str
) -> ConceptModel:
    """`train` takes its columns to share one unit, and would not scale up a table's small ones."""
    x = data["train"].features.astype(float)
    centre, spread = x.mean(0), np.where(np.ptp(x, axis=0) > 0, x.std(0), 1)
    scaled = {n: replace(s, x=(s.features - centre) / spread) for n, s in data.splits.items()}
    unscaled = settings.changed(standardise=False)
    model = train(recipe, replace(data, splits=scaled), unscaled, seed=seed, device=device)
    model.centre.copy_(torch.from_numpy(centre))
    model.spread.copy_(torch.from_numpy(spread))
    model.spec = replace(model.spec, settings=model.spec.settings.changed(standardise=True))
    return model
