"""What a study measures of a trained model: its accuracies, its curves, and a user's measures.

A `Sample` holds a metric's value for each row, and any groups of rows that belong together. An
`Expert` says how concepts are set to their true values: in which `order`, with which `error_rate`,
and over how many random `repeats`. A curve is the accuracy after each number of interventions.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from cbmlib.data import ConceptData, Split
from cbmlib.errors import CbmlibError
from cbmlib.interventions import Expert, intervention_curve
from cbmlib.measures import Sample
from cbmlib.models import RECIPES, ConceptModel
from cbmlib.scoring import METRIC_NAMES, accuracies
from cbmlib.study.outline import Dataset

Metrics = dict[str, Sample]  # by the metric's name
RowMeasure = Callable[[ConceptModel, Split], Any]  # a user's: it gives a value for each row


@dataclass(frozen=True)
class Measure:
    """One thing to measure of a model on one split. Each measure is cached by itself."""

    function: Callable[..., Metrics]  # takes the model, the data, the split and the options
    split: str = "test"
    options: tuple[Any, ...] = ()
    estimator: str = ""  # of its metric `leakage`, if it has one

    def __call__(self, model: ConceptModel, data: ConceptData) -> Metrics:
        return self.function(model, data, self.split, *self.options)


def scored_splits(data: Dataset) -> list[str]:
    """Return "test", and "shift" too if the data has that split."""
    return [split for split in ("test", "shift") if split in data.splits]


def table_name(data: Dataset, split: str) -> str:
    """Return what result tables call this split's dataset. A shift is a dataset of its own."""
    if split == "shift":
        return data.shift_name or f"{data.name}-shift"
    return data.name


def scores(model: ConceptModel, data: ConceptData, split: str, has_curve: bool) -> Metrics:
    """Measure the task's accuracies, and those of the concepts if the model has any.

    A curve treats a black box's first k units as concepts, so beside a curve they are scored too.
    """
    with_concepts = has_curve or RECIPES[model.spec.recipe].learns_concepts
    return accuracies(model, data, split, with_concepts)


def curve(model: ConceptModel, data: ConceptData, split: str, expert: Expert) -> Metrics:
    """Measure the intervention AUC, and each point of the curve."""
    measured = intervention_curve(model, data, expert, split=split)
    points = {point_metric(expert, count): point for count, point in enumerate(measured.points)}
    return {auc_metric(expert): measured.area, **points}


def auc_metric(expert: Expert) -> str:
    """Return the name of the metric that holds this expert's intervention AUC."""
    return f"{_prefix(expert)}intervention_auc"


def point_metric(expert: Expert, concept_groups: int) -> str:
    """Return the name of the metric that holds the accuracy after that many interventions."""
    return f"{_prefix(expert)}after_{concept_groups}_groups_accuracy"


def _prefix(expert: Expert) -> str:
    """Return the start of a metric's name, which says how this expert differs from the default.

    `Expert.order` and `Expert.repeats`, on the class, are the defaults. Theirs is the empty prefix.
    """
    order = f"{expert.order}_" if expert.order != Expert.order else ""
    errors = f"wrong_{expert.error_rate:g}_" if expert.error_rate else ""
    repeats = f"{expert.repeats}_repeats_" if expert.repeats != Expert.repeats else ""
    return order + errors + repeats


@torch.no_grad()
def by_row(model: ConceptModel, data: ConceptData, split: str, function: RowMeasure) -> Metrics:
    """Take a user's measure, which gives one value a row, or a dict of such values by metric."""
    rows = data[split]
    answer = function(model, rows)
    by_metric = answer if isinstance(answer, dict) else {getattr(function, "__name__", ""): answer}
    return {metric: _checked(metric, values, rows) for metric, values in by_metric.items()}


def _checked(metric: str, values: Any, rows: Split) -> Sample:
    """Return a user's values as a sample, if their name is free and they have one for each row.

    A name is not free if it is in `METRIC_NAMES`, which lists cbmlib's own metrics. A `Sample` is
    taken as it is.
    """
    if not str(metric).isidentifier() or metric in METRIC_NAMES:
        raise CbmlibError(
            f"A measure cannot be called {metric!r}. Give the function a name of your own, "
            "or have it return {name: values}."
        )
    if isinstance(values, Sample):
        return values
    if isinstance(values, torch.Tensor):
        values = values.numpy(force=True)
    if np.shape(values) != (len(rows),):
        raise CbmlibError(
            f"{metric} must have one value for each of the {len(rows)} rows, and not the "
            f"shape {np.shape(values)}. The study takes the mean and its interval."
        )
    return Sample(values, rows.groups)
