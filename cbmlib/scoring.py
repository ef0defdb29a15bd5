"""A trained model and a split in, accuracies out.

A score is spread over the rows: one value a row, whose mean is the score. Where it is not a plain
mean, a row's value is the score plus that row's influence on it, so that resampling rows gives the
usual first-order (for AUC, DeLong) interval.
"""

import numpy as np

from cbmlib.data import ConceptData, Split
from cbmlib.errors import CbmlibError
from cbmlib.measures import Sample
from cbmlib.measures.estimators import surprise_by_row
from cbmlib.models import ConceptModel, predict, without_residual
from cbmlib.models.inference import decided
from cbmlib.models.inputs import Interventions, by_name
from cbmlib.models.residual import residual_and_share

NEIGHBOURS = 15  # whose labels stand in for a lookup of soft concepts
LOOKUPS_AT_ONCE = 256  # rows, which bounds the memory for their distances

METRIC_NAMES = {
    "task_accuracy": "task accuracy",
    "balanced_accuracy": "balanced accuracy",
    "task_auc": "task AUC",
    "concept_accuracy": "concept accuracy",
    "concept_auc": "concept AUC",
    "rounded_concept_auc": "rounded concept AUC",
    "intervened_accuracy": "accuracy after interventions",
    "intervention_auc": "intervention AUC",
    "what_if_accuracy": "what-if accuracy",
    "what_if_effect": "what-if effect",
    "what_if_agreement": "what-if agreement",
    "top5_overlap": "top-5 overlap",
    "residual_off_accuracy": "accuracy with the residual off",
    "residual_off_balanced_accuracy": "the same, balanced",
    "residual_share": "the residual's share",
    "localized_information": "localization's left side",
    "group_information": "localization's right side",
    "leakage": "leakage",
    "sufficiency_shortfall": "shortfall",
    "clm_predictor": "predictor CLM",
    "clm_matrix": "matrix CLM",
    "cs_qmi": "CS-QMI",
    "prototype_distance_drop": "fall in distance to the prototype",
}


def trivial_metric(metric: str) -> str:
    """Return the metric of a trivial baseline that stands beside a model's `metric`.

    The baselines take no interventions, so their task accuracy stands beside intervened ones.
    """
    if metric.endswith(("intervention_auc", "_groups_accuracy", "residual_off_accuracy")):
        return "task_accuracy"
    metric = metric.removeprefix("residual_off_").removeprefix("anchored_")
    return metric.replace("intervened", "task")


def accuracies(
    model: ConceptModel, data: ConceptData, name: str, with_concepts: bool
) -> dict[str, Sample]:
    """Return the task's scores on the split `name`.

    `with_concepts` adds the concepts' scores, and the accuracy after intervening on all of them.
    """
    split = data[name]
    prediction = predict(model, split.x)
    if not np.isfinite(prediction.logits).all():  # argmax would still name a class
        raise CbmlibError(
            f"{model.spec.recipe} overflows on the scored rows. Check them for huge values."
        )
    one_hot = split.y[:, None] == np.arange(model.spec.classes)
    by_row = {
        "task_accuracy": prediction.labels == split.y,
        "balanced_accuracy": balanced_accuracy_by_row(split.y, prediction.labels),
        "task_auc": auc_by_row(one_hot, prediction.probabilities),
    }
    if with_concepts:
        intervened = predict(model, split.x, true_concepts(model, split)).labels
        by_row |= {
            "concept_accuracy": concept_accuracy_by_row(split.c, prediction.concepts),
            "concept_auc": auc_by_row(yes_or_no(split.c), prediction.concept_probabilities),
            "intervened_accuracy": intervened == split.y,
            "intervened_balanced_accuracy": balanced_accuracy_by_row(split.y, intervened),
        }
    return by_group(by_row, split)


def accuracy_by_concept(
    model: ConceptModel, data: ConceptData, name: str
) -> dict[str, dict[str, Sample]]:
    """Return the `accuracy` and the `majority` rate of each category, and of each other concept."""
    split = data[name]
    categories = list(data.categories.values())
    all_true = decided(split.states, categories)
    all_predicted = decided(predict(model, split.x).concept_probabilities, categories)
    scores = {}
    for variable, columns in data.variables.items():
        is_known = ~np.isnan(split.c[:, columns]).any(1)
        if not is_known.any():
            continue
        true = all_true[is_known][:, columns]
        predicted = all_predicted[is_known][:, columns]
        states, counts = np.unique(true, axis=0, return_counts=True)
        groups = None if split.groups is None else split.groups[is_known]
        scores[variable] = {
            "accuracy": Sample((true == predicted).all(1), groups),
            "majority": Sample((true == states[counts.argmax()]).all(1), groups),
        }
    return scores


def residual_use(model: ConceptModel, data: ConceptData, name: str) -> dict[str, Sample]:
    """Return the residual's share of the lead on the split `name`, and the accuracy without it."""
    split = data[name]
    _, share = residual_and_share(model, split.x)
    by_row = {
        "residual_share": share,
        "residual_off_accuracy": predict(without_residual(model), split.x).labels == split.y,
    }
    return by_group(by_row, split)


def trivial_accuracies(train: Split, split: Split) -> dict[str, dict[str, Sample]]:
    """Return the scores on `split` of each baseline that needs no model, by baseline and metric.

    The majority is the scored split's own, so no constant answer does better.
    """
    majority = np.full(len(split), np.bincount(split.y).argmax())
    from_concepts = predict_from_concepts(train.states, train.y, split.states)
    rounded_states = (2 * split.states).round() / 2  # off, blank or on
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
            "label_entropy": surprise_by_row(split.y, rounded_states),  # H(y | c)
        },
    }
    return {baseline: by_group(scores, split) for baseline, scores in by_row.items()}


def true_concepts(model: ConceptModel, split: Split) -> Interventions:
    """Return the intervention on every concept, as `predict` takes it."""
    return by_name(model.spec, split.c)


def by_group(by_row: dict[str, np.ndarray], split: Split) -> dict[str, Sample]:
    """Return each score as a `Sample` with the split's groups. One that is NaN is left out."""
    return {
        metric: Sample(values, split.groups)
        for metric, values in by_row.items()
        if not np.isnan(values).any()
    }


def predict_from_concepts(known_c: np.ndarray, known_y: np.ndarray, c: np.ndarray) -> np.ndarray:
    """Return the commonest known label of each row's concepts, or of the nearest known ones."""
    if not np.isin(known_c, (0, 0.5, 1)).all():
        # Soft scores seldom repeat, and the label of one neighbour would be noise.
        from sklearn.neighbors import KNeighborsClassifier  # slow to import

        count = min(NEIGHBOURS, 1 + len(known_y) // (4 * len(set(known_y))))
        return KNeighborsClassifier(count).fit(known_c, known_y).predict(c)
    patterns, pattern_of = np.unique(known_c, axis=0, return_inverse=True)
    votes = np.zeros((len(patterns), known_y.max() + 1), int)
    np.add.at(votes, (pattern_of.ravel(), known_y), 1)
    squared_lengths = np.square(patterns).sum(1)
    nearest = [  # by the squared distance, less the row's own squared length
        (squared_lengths - 2 * c[start : start + LOOKUPS_AT_ONCE] @ patterns.T).argmin(1)
        for start in range(0, len(c), LOOKUPS_AT_ONCE)
    ]
    return votes.argmax(1)[np.concatenate(nearest)]


def auc_by_row(truth: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Return the mean ROC AUC over the columns of `truth` (rows, k) that hold both values, or NaN.

    A cell where `truth` is NaN is left out.
    """
    aucs = []
    for column, score in zip(truth.T, scores.T, strict=True):
        if (column == 0).any() and (column == 1).any():
            is_known = ~np.isnan(column)
            values = np.full(len(column), np.nan)
            values[is_known] = _binary_auc_by_row(column[is_known] == 1, score[is_known])
            aucs.append(_known_mean_by_row(values[:, None]))
    return np.mean(aucs, axis=0) if aucs else np.full(len(truth), np.nan)


def concept_accuracy_by_row(truth: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """Return the share of the cells of `truth` (rows, k) that are predicted, but for the blanks."""
    return _known_mean_by_row(np.where(np.isnan(truth), np.nan, yes_or_no(truth) == predicted))


def balanced_accuracy_by_row(labels: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """Return the mean recall over the classes that occur in `labels`."""
    is_right = labels == predicted
    _, class_of, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    recalls = np.bincount(class_of, weights=is_right) / sizes
    influence = (is_right - recalls[class_of]) * len(labels) / (sizes[class_of] * len(sizes))
    return recalls.mean() + influence


def yes_or_no(concepts: np.ndarray) -> np.ndarray:
    """Return 1 for a concept's value of 0.5 or more, and 0 for a lower one. NaN stays NaN."""
    return np.floor(concepts + 0.5)


def _known_mean_by_row(cells: np.ndarray) -> np.ndarray:
    """Return the mean of the cells (rows, k) that are not NaN, plus each row's influence on it.

    The result is (rows,). A row's influence is the sum of its known cells' differences from the
    mean, over the average number of known cells in a row. With no known cell, all rows get NaN.
    """
    is_known = ~np.isnan(cells)
    if is_known.all() or not is_known.any():
        return cells.mean(1)
    mean = np.nanmean(cells)
    return mean + np.nansum(cells - mean, 1) / is_known.sum(1).mean()


def _binary_auc_by_row(is_positive: np.ndarray, score: np.ndarray) -> np.ndarray:
    """Return the ROC AUC plus each row's influence on it, as in DeLong's method.

    The AUC is the share of the pairs of a positive and a negative row in which the positive scores
    higher. A tie counts as half.

    Both arguments and the result are (rows,). If any score is NaN, so is every value.
    """
    order = np.argsort(score)
    positives = order[is_positive[order]]  # row numbers, by rising score
    negatives = order[~is_positive[order]]
    values = np.empty(len(score))
    for rows, rivals, sign in ((positives, negatives, 1), (negatives, positives, -1)):
        below = score[rivals].searchsorted(score[rows])
        below_or_tied = score[rivals].searchsorted(score[rows], "right")
        share_beaten = (below + below_or_tied) / 2 / len(rivals)
        # A positive row should beat its rivals, and a negative one should not: hence the sign.
        row_aucs = 0.5 + sign * (share_beaten - 0.5)  # over each row's own pairs
        values[rows] = row_aucs.mean() + (row_aucs - row_aucs.mean()) * len(score) / len(rows)
    return np.where(np.isnan(score).any(), np.nan, values)
