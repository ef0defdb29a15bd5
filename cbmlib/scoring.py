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
from cbmlib.models import ConceptModel, decompose, predict, without_residual
from cbmlib.models.inference import decided

NEIGHBOURS = 15  # whose labels stand in for a lookup of soft concepts

# Some of these names are part of the `claim` texts of claims.csv, which are keys.
METRIC_NAMES = {
    "task_accuracy": "task accuracy",
    "balanced_accuracy": "balanced accuracy",
    "task_auc": "task AUC",
    "concept_accuracy": "concept accuracy",
    "concept_auc": "concept AUC",
    "intervened_accuracy": "corrected accuracy",
    "intervention_auc": "area under the curve",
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
    "error_leakage": "leakage through errors",
    "sufficiency_shortfall": "shortfall",
    "corrected_loss": "L_int on test rows",
    "clm_predictor": "predictor CLM",
    "clm_matrix": "matrix CLM",
    "cs_qmi": "CS-QMI",
    "prototype_distance_drop": "fall in distance to the prototype",
}


def trivial_metric(metric: str) -> str:
    """The baselines take no interventions, so their task accuracy stands beside intervened ones."""
    if metric.endswith(("intervention_auc", "_groups_accuracy", "residual_off_accuracy")):
        return "task_accuracy"
    return (
        metric.removeprefix("residual_off_").removeprefix("anchored_").replace("intervened", "task")
    )


def accuracies(
    model: ConceptModel, data: ConceptData, name: str, with_concepts: bool
) -> dict[str, Sample]:
    """The task's scores on the split `name`; `with_concepts` adds theirs and the intervened."""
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
            "concept_auc": auc_by_row(_yes_or_no(split.c), prediction.concept_probabilities),
            "intervened_accuracy": intervened == split.y,
            "intervened_balanced_accuracy": balanced_accuracy_by_row(split.y, intervened),
        }
    return by_group(by_row, split)


def accuracy_by_concept(
    model: ConceptModel, data: ConceptData, name: str
) -> dict[str, dict[str, Sample]]:
    """The `accuracy` and the `majority` rate of each category, and of each other concept."""
    split, categories = data[name], data.categories
    truth, seen = (
        decided(values, list(categories.values()))
        for values in (split.states, predict(model, split.x).concept_probabilities)
    )
    found = {}
    for concept, columns in data.variables.items():
        if (known := ~np.isnan(split.c[:, columns]).any(1)).any():
            own = truth[known][:, columns]
            states, counts = np.unique(own, axis=0, return_counts=True)
            guesses = {"accuracy": seen[known][:, columns], "majority": states[counts.argmax()]}
            groups = None if split.groups is None else split.groups[known]
            found[concept] = {
                k: Sample((own == guess).all(1), groups) for k, guess in guesses.items()
            }
    return found


def residual_use(model: ConceptModel, data: ConceptData, name: str) -> dict[str, Sample]:
    """The residual's share of the logits on the split `name`, and the accuracy without it."""
    split, alone = data[name], without_residual(model)
    by_row = {
        "residual_share": decompose(model, split.x).residual_share,
        "residual_off_accuracy": predict(alone, split.x).labels == split.y,
    }
    return by_group(by_row, split)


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
            "label_entropy": surprise_by_row(split.y, (2 * split.states).round() / 2),  # H(y | c)
        },
    }
    return {model: by_group(scores, split) for model, scores in by_row.items()}


def true_concepts(model: ConceptModel, split: Split) -> dict[str, np.ndarray]:
    """The intervention on every concept, as `predict` takes it."""
    return dict(zip(model.spec.concept_names, split.c.T, strict=True))


def by_group(by_row: dict[str, np.ndarray], split: Split) -> dict[str, Sample]:
    """Samples that resample a patient's rows together. An undefined score (NaN) is left out."""
    return {
        metric: Sample(values, split.groups)
        for metric, values in by_row.items()
        if not np.isnan(values).any()
    }


def predict_from_concepts(known_c: np.ndarray, known_y: np.ndarray, c: np.ndarray) -> np.ndarray:
    """The commonest known label of each row's concept vector, or of the nearest known vector."""
    if (2 * known_c % 1).any():  # soft scores seldom repeat, and one neighbour would be noise
        from sklearn.neighbors import KNeighborsClassifier  # slow to import

        count = min(NEIGHBOURS, 1 + len(known_y) // (4 * len(set(known_y))))
        return KNeighborsClassifier(count).fit(known_c, known_y).predict(c)
    patterns, pattern = np.unique(known_c, axis=0, return_inverse=True)
    votes = np.zeros((len(patterns), known_y.max() + 1), int)
    np.add.at(votes, (pattern.ravel(), known_y), 1)
    lengths = np.square(patterns).sum(1)
    nearest = [  # by squared distance, less a term per row
        (lengths - 2 * c[start : start + 256] @ patterns.T).argmin(1)
        for start in range(0, len(c), 256)
    ]
    return votes.argmax(1)[np.concatenate(nearest)]


def auc_by_row(truth: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """The mean ROC AUC over the columns of `truth` (rows, k) that hold both values, or NaN.

    A cell where `truth` is NaN is left out.
    """
    columns = []
    for column, score in zip(truth.T, scores.T, strict=True):
        if (column == 0).any() and (column == 1).any():
            known, values = ~np.isnan(column), np.full(len(column), np.nan)
            values[known] = _binary_auc_by_row(column[known] == 1, score[known])
            columns.append(_known_mean_by_row(values[:, None]))
    return np.mean(columns, axis=0) if columns else np.full(len(truth), np.nan)


def concept_accuracy_by_row(truth: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """The share of the cells of `truth` (rows, k) that are predicted, but for those with NaN."""
    return _known_mean_by_row(np.where(np.isnan(truth), np.nan, _yes_or_no(truth) == predicted))


def _yes_or_no(concepts: np.ndarray) -> np.ndarray:
    """A soft score counts as yes from 0.5 on. A blank stays NaN."""
    return np.floor(concepts + 0.5)


def _known_mean_by_row(cells: np.ndarray) -> np.ndarray:
    known = ~np.isnan(cells)
    if known.all() or not known.any():
        return cells.mean(1)
    mean = np.nanmean(cells)
    return mean + np.nansum(cells - mean, 1) / known.sum(1).mean()


def _binary_auc_by_row(positive: np.ndarray, score: np.ndarray) -> np.ndarray:
    order, values = np.argsort(score), np.empty(len(score))
    sides = order[positive[order]], order[~positive[order]]  # each by rising score
    for own, other, sign in ((*sides, 1), (*sides[::-1], -1)):
        ours, theirs = score[own], score[other]
        beaten = (theirs.searchsorted(ours) + theirs.searchsorted(ours, "right")) / 2  # ties halved
        wins = 0.5 + sign * (beaten / len(other) - 0.5)  # of the positive, in this row's pairs
        values[own] = wins.mean() + (wins - wins.mean()) * len(score) / len(own)
    return np.where(np.isnan(score).any(), np.nan, values)


def balanced_accuracy_by_row(labels: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """The mean recall over the classes that occur in `labels`."""
    right = labels == predicted
    _, group, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    means = np.bincount(group, weights=right) / sizes
    return means.mean() + (right - means[group]) * len(right) / (sizes[group] * len(sizes))
