"""What a study measures of each trained model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy.special import log_softmax

from cbmlib.data import ConceptData, Split
from cbmlib.errors import CbmlibError
from cbmlib.interventions import Expert, intervention_curve
from cbmlib.measures import Sample, benign, conditional_entropy, leakage
from cbmlib.measures.estimators import surprise_by_row
from cbmlib.measures.learners import MIN_GROUPS, MIN_ROWS
from cbmlib.models import RECIPES, ConceptModel, predict
from cbmlib.models.inference import columns
from cbmlib.models.residual import has_residual
from cbmlib.runs.results import VALIDATION_AREA, area_metric, point_metric
from cbmlib.scoring import METRIC_NAMES, accuracies, by_group, residual_use, true_concepts

ROWS, ROWS_PER_CLASS = 2000, 30  # for Definition 5.1, whichever is more
OwnMeasure = Callable[[ConceptModel, Split], Any]


@dataclass(frozen=True)
class Measure:
    """One thing to measure of a model on a split. Each is cached apart."""

    function: Callable[..., dict[str, Sample]]  # gives a sample for each metric
    split: str
    options: tuple[Any, ...] = ()
    estimator: str = ""  # of its metric `leakage`, which two estimators measure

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
    own: Sequence[OwnMeasure],
) -> list[Measure]:
    learns_concepts, measures = RECIPES[recipe].learns_concepts, []
    for split in scored_splits(data):
        # A curve treats a black box's first k units as concepts, so those are scored too.
        measures.append(Measure(accuracies, split, (learns_concepts or bool(experts),)))
        measures += [Measure(curve, split, (expert,)) for expert in experts]
        measures += [Measure(users, split, (function,)) for function in own]
    if with_leakage and learns_concepts:
        measures.append(Measure(leakages, "test", estimator="predictor"))
    if with_sufficiency:
        measures.append(Measure(sufficiency, "test"))
    return measures


def scorecard_plan(data: ConceptData, recipe: str, experts: Sequence[Expert]) -> list[Measure]:
    """Unlike `held_out_plan`, it draws no curve under shift."""
    measures = [Measure(accuracies, split, (True,)) for split in scored_splits(data)]
    measures += [Measure(curve, "test", (expert,)) for expert in experts]
    if "shift" in data.splits and not np.isin(data["shift"].y, data["train"].y).all():
        measures.append(Measure(unseen_classes, "shift"))
    return measures + [Measure(any_residual, split) for split in scored_splits(data)]


def validation_plan(data: ConceptData, recipe: str) -> list[Measure]:
    return [Measure(validation_area, "val")]


@torch.no_grad()
def users(
    model: ConceptModel, data: ConceptData, split: str, function: OwnMeasure
) -> dict[str, Sample]:
    """A user's measure. It gives one value a row, or a dict of such values by metric."""
    rows, name = data[split], getattr(function, "__name__", "")
    found = function(model, rows)
    samples = {}
    for metric, given in found.items() if isinstance(found, dict) else [(name, found)]:
        if not str(metric).isidentifier() or metric in METRIC_NAMES:
            raise CbmlibError(
                f"A measure cannot be called {metric!r}. Give the function a name of your own, "
                "or have it return {name: values}."
            )
        if not isinstance(given, Sample):
            values = given.numpy(force=True) if isinstance(given, torch.Tensor) else given
            if np.shape(values) != (len(rows),):
                raise CbmlibError(
                    f"{metric} must have one value for each of the {len(rows)} rows, and not the "
                    f"shape {np.shape(values)}. The study takes the mean and its interval."
                )
            given = Sample(values, rows.groups)
        samples[metric] = given
    return samples


def any_residual(model: ConceptModel, data: ConceptData, split: str) -> dict[str, Sample]:
    return residual_use(model, data, split) if has_residual(model) else {}


def curve(model: ConceptModel, data: ConceptData, split: str, expert: Expert) -> dict[str, Sample]:
    found = intervention_curve(model, data, expert, split=split)
    points = {point_metric(expert, count): point for count, point in enumerate(found.points)}
    return {area_metric(expert): found.area, **points}


def validation_area(model: ConceptModel, data: ConceptData, split: str) -> dict[str, Sample]:
    return {VALIDATION_AREA: intervention_curve(model, data, split=split).area}


def unseen_classes(model: ConceptModel, data: ConceptData, name: str) -> dict[str, Sample]:
    """Accuracy apart on the classes that training had, and on those that it lacked."""
    split = data[name]
    found: dict[str, Sample] = {}
    seen = np.isin(split.y, data["train"].y)
    for prefix, given in (("", None), ("intervened_", true_concepts(model, split))):
        right = predict(model, split.x, given).labels == split.y
        for kind, rows in (("seen", seen), ("unseen", ~seen)):
            if rows.any():
                found |= by_group({f"{prefix}{kind}_class_accuracy": right[rows]}, split[rows])
    return found


def leakages(model: ConceptModel, data: ConceptData, name: str) -> dict[str, Sample]:
    """Every seed's model is measured on the same rows, so that the estimates can be paired."""
    split = data[name]
    prediction = predict(model, split.x)
    read, rounded = prediction.representation, prediction.concepts
    c = np.nan_to_num(split.c, nan=2)  # a blank is a state of its own

    def by(estimator: str, representation: np.ndarray) -> Sample:
        return leakage(c, split.y, representation, estimator=estimator, groups=split.groups)

    predictor, matrix = by("predictor", read), by("matrix", read)
    with_rounded = surprise_by_row(split.y, np.hstack([c, rounded]))
    return {
        "leakage": predictor,
        "leakage_matrix": matrix,
        "leakage_matrix_permuted": by("matrix-permuted", read),
        # Eq. 8, as in measures.clm, without fitting the expensive side a second time.
        "clm_predictor": predictor - by("predictor", rounded),
        "clm_matrix": matrix - by("matrix", rounded),
        "error_leakage": Sample(surprise_by_row(split.y, c) - with_rounded, split.groups),
    }


# Definition 5.1 and Theorem A.1, by the nested estimator


def is_measurable(data: ConceptData) -> bool:
    rows = data["test"]
    return len(rows) >= MIN_ROWS and (rows.groups is None or len({*rows.groups}) >= MIN_GROUPS)


def telling_group(data: ConceptData) -> str:
    """The group whose loss costs the true concepts most, by counting on the training rows."""
    rows, groups = data["train"], data.all_concept_groups

    def doubt(name: str) -> float:
        states = rows.states
        states[:, groups[name]] = 0
        return conditional_entropy(rows.y, states)

    return max(groups, key=doubt)


def leakage_and_sufficiency(
    model: ConceptModel, data: ConceptData, split: str
) -> dict[str, Sample]:
    """I(y; Z | c) for what the head reads. With every concept intervened on, it is I(y; R | c)."""
    rows, truth = _rows(data, split)
    intervened = predict(model, rows.x, true_concepts(model, rows))
    return _plain(
        leakage=truth.leakage(predict(model, rows.x).representation),
        corrected_leakage=benign.sufficiency_left(truth, intervened.representation),
    )


def localized(model: ConceptModel, data: ConceptData, split: str) -> dict[str, Sample]:
    """Localization's left side, for the telling group."""
    (rows, truth), group = _rows(data, split), data.all_concept_groups[telling_group(data)]
    _, aligned, residual = columns(model, rows.x)
    own, others = (
        part.reshape(len(rows), -1) for part in (aligned[:, group], np.delete(aligned, group, 1))
    )
    return _plain(localized_information=benign.localization_left(truth, own, residual, [others]))


def right_sides(data: ConceptData, split: str) -> dict[str, Sample]:
    """Both right sides, which depend on no model."""
    (rows, truth), group = _rows(data, split), data.all_concept_groups[telling_group(data)]
    return _plain(
        input_information=benign.sufficiency_right(truth, rows.features),
        group_information=benign.localization_right(truth, [truth.c.names[i] for i in group]),
    )


def sufficiency(model: ConceptModel, data: ConceptData, name: str) -> dict[str, Sample]:
    """Theorem A.1's terms on all rows, for the bottleneck Z with every concept intervened on.

    The shortfall is from H(y | c), which is I(y; x | c) where the input fixes the label.
    """
    rows = data[name]
    intervened = predict(model, rows.x, true_concepts(model, rows))
    truth = benign.Truth(rows.c, rows.y, rows.groups)
    kept = benign.sufficiency_left(truth, intervened.representation).values[0]
    by_row = {
        "corrected_leakage": kept,  # I(y; Z | c)
        "sufficiency_shortfall": surprise_by_row(rows.y, truth.c.codes) - kept,
        "corrected_loss": -log_softmax(intervened.logits, 1)[np.arange(len(rows)), rows.y],  # L_int
    }
    return by_group(by_row, rows)


def _rows(data: ConceptData, split: str) -> tuple[Split, benign.Truth]:
    """The same rows for every model."""
    rows, count = data[split], max(ROWS, ROWS_PER_CLASS * len(data.class_names))
    if rows.groups is None:  # patients' rows are kept whole
        rows = rows[np.sort(np.random.default_rng(0).permutation(len(rows))[:count])]
    return rows, benign.Truth(rows.c, rows.y, rows.groups)


def _plain(**estimates: Sample) -> dict[str, Sample]:
    """Without the estimator's own interval, which is for one model and not for a mean of seeds."""
    return {metric: Sample(found.values, found.groups) for metric, found in estimates.items()}
