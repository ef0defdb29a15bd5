"""Scoring one model, or the trivial baselines, on a dataset."""

from collections.abc import Sequence

import numpy as np
from scipy.special import log_softmax

from cbmlib.data import ConceptData, Split
from cbmlib.interventions import Expert, intervention_curve
from cbmlib.measures import Sample, leakage
from cbmlib.measures.scores import auc_by_row, balanced_accuracy_by_row, concept_accuracy_by_row
from cbmlib.measures.trivial import predict_from_concepts, surprise_by_row
from cbmlib.models import RECIPES, ConceptModel, predict
from cbmlib.runs.results import VALIDATION_AREA, area_metric, point_metric

Scores = dict[tuple[str, str], Sample]  # by dataset and metric


def scored_splits(data: ConceptData) -> dict[str, str]:
    """Each split's name in result tables, and in `data`."""
    shifted = {data.shift_name or f"{data.name}-shift": "shift"} if "shift" in data.splits else {}
    return {data.name: "test", **shifted}


def held_out_scores(
    model: ConceptModel,
    data: ConceptData,
    with_leakage: bool,
    with_sufficiency: bool,
    experts: Sequence[Expert],
) -> Scores:
    learns_concepts, scores = RECIPES[model.spec.recipe].learns_concepts, {}
    for name, split in scored_splits(data).items():
        # A curve treats a black box's first k units as concepts, so those are scored too.
        scores[name] = accuracies(model, data[split], learns_concepts or bool(experts))
        for expert in experts:
            curve = intervention_curve(model, data, expert, split=split)
            scores[name][area_metric(expert)] = curve.area
            scores[name] |= {point_metric(expert, n): point for n, point in enumerate(curve.points)}
    if with_leakage and learns_concepts:
        scores[data.name] |= leakages(model, data["test"])
    if with_sufficiency:
        scores[data.name] |= sufficiency(model, data["test"])
    return {(name, metric): s for name, found in scores.items() for metric, s in found.items()}


def validation_area(model: ConceptModel, data: ConceptData) -> Scores:
    return {(data.name, VALIDATION_AREA): intervention_curve(model, data, split="val").area}


def accuracies(model: ConceptModel, split: Split, with_concepts: bool) -> dict[str, Sample]:
    prediction = predict(model, split.x)
    one_hot = split.y[:, None] == np.arange(model.spec.classes)
    by_row = {
        "task_accuracy": prediction.labels == split.y,
        "balanced_accuracy": balanced_accuracy_by_row(split.y, prediction.labels),
        "task_auc": auc_by_row(one_hot, prediction.probabilities),
    }
    if with_concepts:
        truth = dict(zip(model.spec.concept_names, split.c.T, strict=True))
        corrected = predict(model, split.x, truth).labels
        by_row |= {
            "concept_accuracy": concept_accuracy_by_row(split.c, prediction.concepts),
            "concept_auc": auc_by_row(split.c, prediction.concept_probabilities),
            "intervened_accuracy": corrected == split.y,
            "intervened_balanced_accuracy": balanced_accuracy_by_row(split.y, corrected),
        }
    return _samples(by_row, split)


def leakages(model: ConceptModel, split: Split) -> dict[str, Sample]:
    """Every seed's model is measured on the same rows, so that the estimates can be paired."""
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


def sufficiency(model: ConceptModel, split: Split) -> dict[str, Sample]:
    """Theorem A.1's terms, for the bottleneck Z with every concept corrected.

    The shortfall is from H(y | c), which is I(y; x | c) where the input fixes the label.
    """
    corrected = predict(model, split.x, dict(zip(model.spec.concept_names, split.c.T, strict=True)))
    c, read = np.nan_to_num(split.c, nan=2), corrected.representation
    kept = leakage(c, split.y, read, estimator="nested", groups=split.patients).values[0]
    by_row = {
        "corrected_leakage": kept,  # I(y; Z | c)
        "sufficiency_shortfall": surprise_by_row(split.y, c) - kept,
        "corrected_loss": -log_softmax(corrected.logits, 1)[
            np.arange(len(split)), split.y
        ],  # L_int
    }
    return _samples(by_row, split)


def trivial_accuracies(train: Split, split: Split) -> dict[str, dict[str, Sample]]:
    """The majority is the scored split's own, so no constant answer does better."""
    majority = np.full(len(split), np.bincount(split.y).argmax())
    from_concepts = predict_from_concepts(train.states, train.y, split.states)
    by_row = {
        "majority": {
            "task_accuracy": majority == split.y,
            "balanced_accuracy": balanced_accuracy_by_row(split.y, majority),
            "task_auc": np.full(len(split), 0.5),
            "concept_accuracy": concept_accuracy_by_row(split.c, split.states.mean(0) > 0.5),
            "concept_auc": np.full(len(split), 0.5),
        },
        "no-concept": {
            "concept_accuracy": concept_accuracy_by_row(split.c, np.zeros_like(split.c))
        },
        "concepts-only": {
            "task_accuracy": from_concepts == split.y,
            "balanced_accuracy": balanced_accuracy_by_row(split.y, from_concepts),
            "label_entropy": surprise_by_row(split.y, split.states),  # H(y | c)
        },
    }
    return {model: _samples(scores, split) for model, scores in by_row.items()}


def _samples(by_row: dict[str, np.ndarray], split: Split) -> dict[str, Sample]:
    # An AUC is undefined where a split holds one class. It is then left out, not stored as NaN.
    return {
        metric: Sample(values, split.patients)
        for metric, values in by_row.items()
        if not np.isnan(values).any()
    }
