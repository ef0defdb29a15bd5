"""What the papers' notebooks measure of a model, beyond its accuracies and its curves."""

from typing import Literal

import numpy as np

from cbmlib.data import ConceptData, Split
from cbmlib.measures import Sample, benign, conditional_entropy, leakage
from cbmlib.measures.estimators import surprise_by_row
from cbmlib.measures.folds import MIN_GROUPS, MIN_ROWS
from cbmlib.models import RECIPES, ConceptModel, predict
from cbmlib.models.inference import Columns, columns
from cbmlib.scoring import auc_by_row, by_group, true_concepts
from cbmlib.study import Measure, Models, Study
from cbmlib.study.measuring import Metrics

ROWS = 2000  # that Definition 5.1 is measured on, unless the classes need more
ROWS_PER_CLASS = 30


def _published_leakage(model: ConceptModel, data: ConceptData, split: str) -> Metrics:
    """Measure a concept model's leakage in each of the first paper's ways.

    Every seed's model is measured on the same rows, so that the estimates can be paired.
    """
    if not RECIPES[model.spec.recipe].learns_concepts:
        return {}
    rows = data[split]
    prediction = predict(model, rows.x)
    c = np.nan_to_num(rows.c, nan=2)  # a blank is a state of its own

    def leakage_by(estimator: str, representation: np.ndarray) -> Sample:
        return leakage(c, rows.y, representation, estimator=estimator, groups=rows.groups)

    predictor = leakage_by("predictor", prediction.representation)
    matrix = leakage_by("matrix", prediction.representation)
    with_predicted_concepts = surprise_by_row(rows.y, np.hstack([c, prediction.concepts]))
    return {
        "leakage": predictor,
        "leakage_matrix": matrix,
        "leakage_matrix_permuted": leakage_by("matrix-permuted", prediction.representation),
        # Eq. 8, as in measures.clm, without fitting the expensive side a second time.
        "clm_predictor": predictor - leakage_by("predictor", prediction.concepts),
        "clm_matrix": matrix - leakage_by("matrix", prediction.concepts),
        "error_leakage": Sample(surprise_by_row(rows.y, c) - with_predicted_concepts, rows.groups),
    }


def _rounded_concept_auc(model: ConceptModel, data: ConceptData, split: str) -> Metrics:
    """Measure the ROC AUC of the 0/1 concept predictions, the second paper's "concept AUC".

    It equals the concepts' mean balanced accuracy, so any constant answer scores 50%.
    """
    rows = data[split]
    truth = np.floor(rows.c + 0.5)  # a soft score counts as its nearer state, and a blank stays NaN
    by_row = auc_by_row(truth, predict(model, rows.x).concepts)
    return by_group({"rounded_concept_auc": by_row}, rows)


PUBLISHED_LEAKAGE = Measure(_published_leakage, estimator="predictor")
ROUNDED_CONCEPT_AUC = Measure(_rounded_concept_auc)


# Definition 5.1, by the nested estimator


def measure_information(
    study: Study, data: ConceptData, models: Models, *, with_leakage: bool = True
) -> None:
    """Add localization to the results, and with the leakage sufficiency too, for a few seeds."""
    if not models:
        return
    if not is_measurable(data):
        print(f"{data.title}: too few test rows to estimate information.")
        return
    measures = [Measure(_leakage_and_sufficiency, estimator="nested")] if with_leakage else []
    measures.append(Measure(_localization))
    results = study.measure(data, models, measures, study.scale.information_seeds)
    if not results.get(data.name, "concepts-only", "input_information"):
        for metric, sample in _right_sides(data, "test").items():
            results[data.name, "concepts-only", metric] = sample


def is_measurable(data: ConceptData) -> bool:
    """Say whether the test split has the rows, and any groups, that the estimator needs."""
    rows = data["test"]
    return len(rows) >= MIN_ROWS and (rows.groups is None or len(set(rows.groups)) >= MIN_GROUPS)


def telling_group(data: ConceptData) -> str:
    """Name the concept group without which the training rows' concepts say least of the label."""
    rows = data["train"]

    def doubt_without(name: str) -> float:
        states = rows.states
        states[:, data.all_concept_groups[name]] = 0
        return conditional_entropy(rows.y, states)

    return max(data.all_concept_groups, key=doubt_without)


def _telling_concepts(data: ConceptData, truth: benign.Truth) -> list[str]:
    """Return the names that `truth` has for the concepts of the telling group."""
    return [truth.c.names[column] for column in data.all_concept_groups[telling_group(data)]]


def _leakage_and_sufficiency(model: ConceptModel, data: ConceptData, split: str) -> Metrics:
    """Measure I(y; Z | c) for what the head reads, and with every concept intervened on.

    The second is I(y; R | c), the left side of sufficiency.
    """
    rows, truth = _sampled(data, split)
    intervened = predict(model, rows.x, true_concepts(model, rows))
    return _for_pooling(
        leakage=truth.leakage(predict(model, rows.x).representation),
        corrected_leakage=truth.leakage(intervened.representation),
    )


def _localization(model: ConceptModel, data: ConceptData, split: str) -> Metrics:
    """Measure localization's left side, on the predicted concepts of the `telling_group`."""
    rows, truth = _sampled(data, split)
    sides = telling_localization(columns(model, rows.x), data, truth, concepts="predicted")
    return _for_pooling(localized_information=sides.left)


def telling_localization(
    parts: Columns, data: ConceptData, truth: benign.Truth, concepts: Literal["true", "predicted"]
) -> benign.Localization:
    """Return localization for the `telling_group`, from a model's aligned part and residual."""
    aligned = dict(zip(truth.c.names, parts.aligned.swapaxes(0, 1), strict=True))
    names = _telling_concepts(data, truth)
    return benign.localization(
        truth, names, aligned, parts.residual, concepts=concepts, only_shortfall=concepts == "true"
    )


def _right_sides(data: ConceptData, split: str) -> Metrics:
    """Measure the right sides of sufficiency and of localization, which depend on no model."""
    rows, truth = _sampled(data, split)
    return _for_pooling(
        input_information=truth.leakage(rows.features),
        group_information=benign.localization_right(truth, _telling_concepts(data, truth)),
    )


def _sampled(data: ConceptData, split: str) -> tuple[Split, benign.Truth]:
    """Return a fixed sample of the split's rows, and their true concepts and labels in folds."""
    rows = data[split]
    if rows.groups is None:  # rows in groups are all kept
        count = max(ROWS, ROWS_PER_CLASS * len(data.class_names))
        rows = rows[np.sort(np.random.default_rng(0).permutation(len(rows))[:count])]
    return rows, benign.Truth(rows.c, rows.y, rows.groups)


def _for_pooling(**estimates: Sample) -> Metrics:
    """Return the nested estimates as plain samples, by metric, so that seeds can be pooled.

    That drops each one's own interval, which is for one model and not for a mean over seeds.
    """
    return {metric: Sample(sample.values, sample.groups) for metric, sample in estimates.items()}
