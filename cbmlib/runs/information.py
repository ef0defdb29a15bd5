"""The rows, the group and the columns of a model on which Definition 5.1 is measured."""

import numpy as np
from scipy.special import log_softmax

from cbmlib.data import ConceptData, Split
from cbmlib.measures import Sample, benign, conditional_entropy
from cbmlib.measures.estimators import surprise_by_row
from cbmlib.measures.learners import MIN_GROUPS, MIN_ROWS
from cbmlib.models import ConceptModel, predict
from cbmlib.models.inference import columns
from cbmlib.scoring import by_patient, true_concepts

ROWS, ROWS_PER_CLASS = 2000, 30  # whichever is more


def is_measurable(data: ConceptData) -> bool:
    rows = data["test"]
    return len(rows) >= MIN_ROWS and (rows.patients is None or len({*rows.patients}) >= MIN_GROUPS)


def telling_group(data: ConceptData) -> str:
    """The group whose loss costs the true concepts most, by counting on the training rows."""
    rows, groups = data["train"], data.all_groups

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
    (rows, truth), group = _rows(data, split), data.all_groups[telling_group(data)]
    _, aligned, residual = columns(model, rows.x)
    own, others = (
        part.reshape(len(rows), -1) for part in (aligned[:, group], np.delete(aligned, group, 1))
    )
    return _plain(localized_information=benign.localization_left(truth, own, residual, [others]))


def right_sides(data: ConceptData, split: str) -> dict[str, Sample]:
    """Both right sides, which depend on no model."""
    (rows, truth), group = _rows(data, split), data.all_groups[telling_group(data)]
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
    truth = benign.Truth(rows.c, rows.y, rows.patients)
    kept = benign.sufficiency_left(truth, intervened.representation).values[0]
    by_row = {
        "corrected_leakage": kept,  # I(y; Z | c)
        "sufficiency_shortfall": surprise_by_row(rows.y, truth.c.codes) - kept,
        "corrected_loss": -log_softmax(intervened.logits, 1)[np.arange(len(rows)), rows.y],  # L_int
    }
    return by_patient(by_row, rows)


def _rows(data: ConceptData, split: str) -> tuple[Split, benign.Truth]:
    """The same rows for every model."""
    rows, count = data[split], max(ROWS, ROWS_PER_CLASS * len(data.class_names))
    if rows.patients is None:  # patients' rows are kept whole
        rows = rows[np.sort(np.random.default_rng(0).permutation(len(rows))[:count])]
    return rows, benign.Truth(rows.c, rows.y, rows.patients)


def _plain(**estimates: Sample) -> dict[str, Sample]:
    """Without the estimator's own interval, which is for one model and not for a mean of seeds."""
    return {metric: Sample(found.values, found.patients) for metric, found in estimates.items()}
