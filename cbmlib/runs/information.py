"""The scorecard's measures in nats, all by the nested estimator and on the same test rows."""

import numpy as np

from cbmlib.data import ConceptData, Split
from cbmlib.device import small_fits
from cbmlib.measures import Sample, arrays, conditional_entropy, localization
from cbmlib.measures.nested import Condition, Folds, gain
from cbmlib.measures.nested.folds import MIN_GROUPS, MIN_ROWS
from cbmlib.models import ConceptModel, predict
from cbmlib.models.inference import columns
from cbmlib.scoring import true_concepts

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
    """I(y; Z | c) for what the head reads: as predicted, and with every concept corrected."""
    rows, folds, states = _prepared(data, split)
    condition = Condition(states.indicators(), folds)
    truth = true_concepts(model, rows)
    return {
        metric: _plain(gain(condition, predict(model, rows.x, given).representation.astype(float)))
        for metric, given in (("leakage", None), ("corrected_leakage", truth))
    }


def localized(model: ConceptModel, data: ConceptData, split: str) -> dict[str, Sample]:
    rows, folds, _ = _prepared(data, split)
    (_, aligned, residual), group = columns(model, rows.x), data.all_groups[telling_group(data)]
    own, others = (
        part.reshape(len(rows), -1) for part in (aligned[:, group], np.delete(aligned, group, 1))
    )
    found = localization.in_model(own, np.hstack([residual, others]), folds)
    return {"localized_information": _plain(found)}


@small_fits()
def right_sides(data: ConceptData, split: str) -> dict[str, Sample]:
    """What Definition 5.1 asks for: I(y; x | c), and I(y; the group | the other concepts)."""
    rows, folds, states = _prepared(data, split)
    own = [states.names[i] for i in data.all_groups[telling_group(data)]]
    others = states.indicators([name for name in states.names if name not in own])
    inputs = gain(Condition(states.indicators(), folds), rows.features.astype(float))
    return {
        "input_information": _plain(inputs),
        "group_information": _plain(localization.in_truth(states.indicators(own), others, folds)),
    }


def _prepared(data: ConceptData, split: str) -> tuple[Split, Folds, arrays.ConceptStates]:
    rows, count = data[split], max(ROWS, ROWS_PER_CLASS * len(data.class_names))
    if rows.patients is None:  # patients' rows are kept whole
        rows = rows[np.sort(np.random.default_rng(0).permutation(len(rows))[:count])]
    folds = Folds(arrays.class_indices(rows.y), arrays.group_indices(rows.patients, len(rows)), 0)
    return rows, folds, arrays.ConceptStates.of(rows.c, len(rows))


def _plain(estimate: Sample) -> Sample:
    """Without the estimator's own interval, which is for one model and not for a mean of seeds."""
    return Sample(estimate.values, estimate.patients)
