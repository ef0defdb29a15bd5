"""Scoring one model, or the trivial baselines, on a dataset."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cbmlib.data import ConceptData
from cbmlib.interventions import Expert, intervention_curve
from cbmlib.measures import Sample, leakage
from cbmlib.measures.estimators import surprise_by_row
from cbmlib.models import RECIPES, ConceptModel, predict
from cbmlib.runs.information import sufficiency
from cbmlib.runs.results import VALIDATION_AREA, area_metric, point_metric
from cbmlib.scoring import accuracies, residual_use, true_concepts


@dataclass(frozen=True)
class Measure:
    """One thing to measure of a model on a split. Each is cached apart."""

    function: Callable[..., dict[str, Sample]]  # gives a sample for each metric
    split: str
    options: tuple[Any, ...] = ()

    def __call__(self, model: ConceptModel, data: ConceptData) -> dict[str, Sample]:
        return self.function(model, data, self.split, *self.options)


def scored_splits(data: ConceptData) -> list[str]:
    return [split for split in ("test", "shift") if split in data.splits]


def table_name(data: ConceptData, split: str) -> str:
    """What result tables call the dataset of this split."""
    return (data.shift_name or f"{data.name}-shift") if split == "shift" else data.name


def held_out_plan(
    data: ConceptData,
    recipe: str,
    with_leakage: bool,
    with_sufficiency: bool,
    experts: Sequence[Expert],
) -> list[Measure]:
    learns_concepts, measures = RECIPES[recipe].learns_concepts, []
    for split in scored_splits(data):
        # A curve treats a black box's first k units as concepts, so those are scored too.
        measures.append(Measure(accuracies, split, (learns_concepts or bool(experts),)))
        measures += [Measure(curve, split, (expert,)) for expert in experts]
    if with_leakage and learns_concepts:
        measures.append(Measure(leakages, "test"))
    if with_sufficiency:
        measures.append(Measure(sufficiency, "test"))
    return measures


def scorecard_plan(data: ConceptData, recipe: str, experts: Sequence[Expert]) -> list[Measure]:
    """Unlike `held_out_plan`, it draws no curve under shift."""
    measures = [Measure(accuracies, split, (True,)) for split in scored_splits(data)]
    measures += [Measure(curve, "test", (expert,)) for expert in experts]
    if "shift" in data.splits and not np.isin(data["shift"].y, data["train"].y).all():
        measures.append(Measure(unseen_classes, "shift"))
    if recipe == "benign-cem":
        measures += [Measure(residual_use, split) for split in scored_splits(data)]
    return measures


def validation_plan(data: ConceptData, recipe: str) -> list[Measure]:
    return [Measure(validation_area, "val")]


def curve(model: ConceptModel, data: ConceptData, split: str, expert: Expert) -> dict[str, Sample]:
    found = intervention_curve(model, data, expert, split=split)
    points = {point_metric(expert, count): point for count, point in enumerate(found.points)}
    return {area_metric(expert): found.area, **points}


def validation_area(model: ConceptModel, data: ConceptData, split: str) -> dict[str, Sample]:
    return {VALIDATION_AREA: intervention_curve(model, data, split=split).area}


def unseen_classes(model: ConceptModel, data: ConceptData, name: str) -> dict[str, Sample]:
    """Accuracy apart on the classes that training had, and on those that it lacked."""
    split, found = data[name], {}
    seen = np.isin(split.y, data["train"].y)
    for prefix, given in (("", None), ("intervened_", true_concepts(model, split))):
        right = predict(model, split.x, given).labels == split.y
        for kind, rows in (("seen", seen), ("unseen", ~seen)):
            if rows.any():
                found[f"{prefix}{kind}_class_accuracy"] = Sample(right[rows])
    return found


def leakages(model: ConceptModel, data: ConceptData, name: str) -> dict[str, Sample]:
    """Every seed's model is measured on the same rows, so that the estimates can be paired."""
    split = data[name]
    prediction = predict(model, split.x)
    read, rounded = prediction.representation, prediction.concepts
    c = np.nan_to_num(split.c, nan=2)  # a blank is a state of its own
    predictor, matrix, permuted = (
        leakage(c, split.y, read, estimator=estimator)
        for estimator in ("predictor", "matrix", "matrix-permuted")
    )
    with_rounded = surprise_by_row(split.y, np.hstack([c, rounded]))
    return {
        "leakage": predictor,
        "leakage_matrix": matrix,
        "leakage_matrix_permuted": permuted,
        # Eq. 8, as in measures.clm, without fitting the expensive side a second time.
        "clm_predictor": predictor - leakage(c, split.y, rounded),
        "clm_matrix": matrix - leakage(c, split.y, rounded, estimator="matrix"),
        "error_leakage": Sample(surprise_by_row(split.y, c) - with_rounded),
    }
