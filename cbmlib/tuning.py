"""The one tuner, which chooses on validation data."""

import ast
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np

from cbmlib.data import ConceptData
from cbmlib.device import small_fits
from cbmlib.environment import parse_seeds, progress
from cbmlib.errors import CbmlibError, Note, require_known
from cbmlib.features import frozen
from cbmlib.interventions import intervention_curve
from cbmlib.models import RECIPES, ConceptModel, Settings
from cbmlib.training import train
from cbmlib.training.defaults import candidates
from cbmlib.training.trainer import faults_of

LINT = "+lint"  # ends the name of a model that is trained with L_int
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
        A name in `RECIPES`. With "+lint" after it, L_int is added with the weight 5.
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
    recipe, seeds = recipe_of(model), parse_seeds(seeds)
    stated = Settings(lint_weight=LINT_WEIGHT if model.endswith(LINT) else 0).changed(**settings)
    data = data if stated.backbone else frozen(data, device, stated.last_block)
    tried = candidates(data, stated.stated())
    weights = data.backbone.file if data.backbone and tried[0].backbone else None
    responds, models = RECIPES[recipe].learns_concepts or tried[0].lint_weight, {}
    bar = progress(None, f"training {model}", total=len(tried) * len(seeds))

    def score(own: Settings, seed: int) -> float:
        with warnings.catch_warnings(action="ignore", category=Note):  # it may not win
            models[own, seed] = train(recipe, data, own, seed=seed, device=device, weights=weights)
        curve = intervention_curve(models[own, seed], data, split="val")
        bar.update()
        return (curve.area if responds else curve.points[0]).mean

    def validate(trials: list[tuple[str, Settings]]) -> list[Any]:
        return [np.mean([score(own, seed) for seed in seeds]) for _, own in trials]

    x = data["train"].x
    is_small = isinstance(x, np.ndarray) and x.shape[1] * len(data.concept_names) < SMALL_LAYER
    with bar, small_fits() if is_small else nullcontext():
        best = search({model: tried}, validate)[model].best
    for fault in {fault: None for seed in seeds for fault in faults_of(models[best, seed], data)}:
        warnings.warn(fault, Note, stacklevel=2)
    return [models[best, seed] for seed in seeds]


def recipe_of(model: str) -> str:
    return require_known("model", str(model).removesuffix(LINT), RECIPES)


def parse_settings(assignments: Sequence[str]) -> dict[str, Any]:
    """Each is NAME=VALUE, and is checked."""
    given = {}
    for assignment in assignments:
        name, equals, text = (part.strip() for part in assignment.partition("="))
        if not equals:
            raise CbmlibError(f"Cannot set {assignment!r}. Give NAME=VALUE, such as epochs=50.")
        try:
            given[name] = ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
        except (SyntaxError, ValueError):
            given[name] = text
    Settings(**given)
    return given
