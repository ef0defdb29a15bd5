"""The one tuner, which chooses on validation data."""

import ast
import warnings
from collections.abc import Sequence
from contextlib import nullcontext
from itertools import product
from typing import Any

import numpy as np

from cbmlib.data import ConceptData
from cbmlib.device import small_fits
from cbmlib.environment import parse_seeds, progress
from cbmlib.errors import CbmlibError, Note
from cbmlib.interventions import intervention_curve
from cbmlib.measures import Sample
from cbmlib.models import RECIPES, ConceptModel, Settings
from cbmlib.models.recipes import recipe_of
from cbmlib.training import train
from cbmlib.training.building import check_size, prepared
from cbmlib.training.defaults import candidates
from cbmlib.training.trainer import faults_of

SMALL_LAYER = 10_000  # inputs times concepts


def tune(
    model: str,
    data: ConceptData,
    seeds: int | Sequence[int] = 1,
    device: str = "auto",
    **settings: Any,
) -> list[ConceptModel]:
    """Train as `cbmlib train` does: try a few settings, and keep the best on the validation rows.

    Parameters
    ----------
    model : str
        A name in `RECIPES`. With "+lint" after it, L_int is added, as in `train`.
    data : ConceptData
    seeds : int or list of int
        A count, or the seeds themselves. Settings are judged by the mean over them of the
        intervention AUC, or of the accuracy for a model that learns no concepts.
    device : str
    **settings
        Values that every trial keeps.

    Returns
    -------
    list of ConceptModel, one for each seed

    Examples
    --------
    >>> from cbmlib.data import load
    >>> (model,) = tune("joint-cbm+lint", load("xor").subsample(64), epochs=1)
    >>> model.spec.settings.lint_weight
    5.0
    """
    recipe = recipe_of(model)
    seeds = parse_seeds(seeds)
    stated = Settings(**settings).for_model(model)
    check_size(recipe, data)
    data = prepared(data, stated, device)
    weights = data.backbone.file if data.backbone and stated.backbone else None
    tried = candidates(stated, data)

    models: dict[Settings, list[ConceptModel]] = {candidate: [] for candidate in tried}
    scores: dict[Settings, list[float]] = {candidate: [] for candidate in tried}
    with small_fits() if _is_small(data) else nullcontext():
        for candidate, seed in progress(list(product(tried, seeds)), f"training {model}"):
            with warnings.catch_warnings(action="ignore", category=Note):  # it may not win
                trained = train(recipe, data, candidate, seed=seed, device=device, weights=weights)
            models[candidate].append(trained)
            scores[candidate].append(validation_score(trained, data).mean)
    best = max(tried, key=lambda candidate: np.mean(scores[candidate]))  # the first, in a tie
    faults = [fault for trained in models[best] for fault in faults_of(trained, data)]
    for fault in dict.fromkeys(faults):
        warnings.warn(fault, Note, stacklevel=2)
    return models[best]


def validation_score(model: ConceptModel, data: ConceptData) -> Sample:
    """Return the intervention AUC on the validation rows.

    A model with neither a concept loss nor L_int is judged by its accuracy there instead.
    """
    curve = intervention_curve(model, data, split="val")
    responds = RECIPES[model.spec.recipe].learns_concepts or model.spec.settings.lint_weight
    return curve.area if responds else curve.points[0]


def _is_small(data: ConceptData) -> bool:
    """Say whether a model's layers on this data are so small that one thread is fastest.

    The first layer has about a weight for each input and concept. Images and texts, which are no
    array, never count as small.
    """
    x = data["train"].x
    return isinstance(x, np.ndarray) and x.shape[1] * len(data.concept_names) < SMALL_LAYER


def parse_settings(assignments: Sequence[str]) -> dict[str, Any]:
    """Turn texts of the form NAME=VALUE into checked settings, by name."""
    values = {}
    for assignment in assignments:
        name, equals, text = (part.strip() for part in assignment.partition("="))
        if not equals:
            raise CbmlibError(f"Cannot set {assignment!r}. Give NAME=VALUE, such as epochs=50.")
        try:
            values[name] = ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
        except (SyntaxError, ValueError):
            values[name] = text
    Settings(**values)  # stops at an unknown name or a bad value
    return values
