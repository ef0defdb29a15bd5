"""What a study measures of a model on data with pairs: its what-ifs, and the audit's guesses."""

import numpy as np

from cbmlib.auditing import audit_model
from cbmlib.data import ConceptData
from cbmlib.interventions import fit_anchor, intervention_curve, pairs_of
from cbmlib.interventions.edits import scores_by_keep
from cbmlib.measures import Sample, benign
from cbmlib.models import RECIPES, ConceptModel
from cbmlib.models.anchor import Anchor
from cbmlib.models.inference import columns
from cbmlib.runs.evaluate import telling_group
from cbmlib.scoring import predict_from_concepts, true_concepts

ANCHORED = "anchored_what_if_accuracy"
KEEPS = (0, 0.25, 0.5, 0.75, 1)
VERDICTS = {"no": 0.0, "unknown": 0.5, "yes": 1.0}  # as they are stored


def best_keep(model: ConceptModel, data: ConceptData, anchor: Anchor | None) -> float:
    """By the accuracy on the validation pairs. Most models' own answers do not depend on it."""
    if anchor is None and not model.has_own_what_if:
        return 1
    scores = scores_by_keep(model, data, "val", anchor, KEEPS)
    return KEEPS[np.argmax([own["what_if_accuracy"].mean for own in scores])]


def what_ifs(
    model: ConceptModel, data: ConceptData, split: str, anchored: bool
) -> dict[str, Sample]:
    anchor = fit_anchor(data, device="cpu").joined_to(model) if anchored else None
    keep = best_keep(model, data, anchor)
    (scores,) = scores_by_keep(model, data, split, anchor, [keep])
    scores["what_if_keep"] = Sample(np.array(keep))
    return {"anchored_" * anchored + metric: sample for metric, sample in scores.items()}


def search_score(model: ConceptModel, data: ConceptData, split: str) -> dict[str, Sample]:
    """The mean of the intervention AUC and the what-if accuracy, or a black box's accuracy."""
    curve = intervention_curve(model, data, split=split)
    if not (RECIPES[model.spec.recipe].learns_concepts or model.spec.settings.lint_weight):
        return {"search_score": curve.points[0]}
    accuracy = what_ifs(model, data, split, anchored=False)["what_if_accuracy"]
    return {"search_score": Sample(np.array((curve.area.mean + accuracy.mean) / 2))}


def trivial_what_ifs(data: ConceptData) -> dict[str, Sample]:
    """The what-if accuracy of a constant answer, and of a lookup of the new concepts."""
    train, rows = data["train"], data["test"][pairs_of(data)[1]]
    guesses = {
        "majority": np.bincount(rows.y).argmax(),
        "concepts-only": predict_from_concepts(train.states, train.y, rows.states),
    }
    return {name: Sample(guess == rows.y, rows.units) for name, guess in guesses.items()}


def cheap_measures(model: ConceptModel, data: ConceptData, split: str) -> dict[str, Sample]:
    """What a user without pairs could measure, as the audit does. Each is one number a model.

    Localization is the left side less the right, for the telling group alone.
    """
    found, rows = audit_model(model, data, split=split, by_concept=False), data[split]
    rows = rows[~np.isnan(rows.c).any(1)]
    truth = benign.Truth(rows.c, rows.y, rows.groups)
    group = data.all_concept_groups[telling_group(data)]
    residual = columns(model, rows.x, true_concepts(model, rows))[2]
    left = benign.localization_left(
        truth, rows.c[:, group], residual, [np.delete(rows.c, group, 1)]
    )
    right = benign.localization_right(truth, [truth.c.names[i] for i in group])
    numbers = {
        "leakage": found.leakage.estimate,
        "localization_gap": left.mean - right.mean,
        "what_if_agreement": found.what_if_agreement.estimate
        if found.what_if_agreement
        else np.nan,
        "follows_concepts": VERDICTS[found.follows_concepts],
    }
    return {metric: Sample(np.array(value)) for metric, value in numbers.items()}


def definition_5_1(model: ConceptModel, data: ConceptData, split: str) -> dict[str, Sample]:
    """The audit's own verdicts, with the numbers behind them."""
    found = audit_model(model, data, split=split)
    numbers = {name: VERDICTS[getattr(found, name)] for name in ("sufficient", "localized")}
    if found.sufficiency:
        numbers["sufficiency_gap"] = found.sufficiency.difference.estimate
    if gaps := [sides.difference.estimate for sides in found.localization.values()]:
        numbers["lowest_localization_gap"] = min(gaps)
    numbers["audited_rows"] = found.rows_used
    return {metric: Sample(np.array(value)) for metric, value in numbers.items()}
