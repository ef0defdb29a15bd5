"""The experiments on data whose examples people have edited: what-ifs, and the audit's guesses."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from cbmlib.auditing import audit_model
from cbmlib.data import ConceptData, Texts
from cbmlib.features import extract
from cbmlib.interventions import fit_anchor, intervention_curve, pairs_of
from cbmlib.interventions.edits import scores_by_keep
from cbmlib.measures import Sample, benign
from cbmlib.models import RECIPES, ConceptModel
from cbmlib.models.anchor import Anchor
from cbmlib.models.inference import columns
from cbmlib.report.measurements import is_measurable, telling_localization
from cbmlib.scorecard import Scorecard
from cbmlib.scoring import predict_from_concepts, true_concepts
from cbmlib.study import Measure, Models, Results, Search, Study, Variant, measuring, variant
from cbmlib.study.measuring import Metrics
from cbmlib.study.results import as_text

ANCHORED = "anchored_what_if_accuracy"
KEEPS = (0, 0.25, 0.5, 0.75, 1)  # the shares of the residual that a what-if may keep
VERDICTS = {"no": 0.0, "unknown": 0.5, "yes": 1.0}  # as they are stored


def best_encoded(
    study: Study, data: ConceptData, encoders: Sequence[str]
) -> tuple[ConceptData, pd.Series]:
    """Return the features on which the black box does best, and each encoder's accuracy."""
    if not isinstance(data["train"].x, Texts):  # a stand-in
        return data, pd.Series(dtype=str)
    encoded = {name: extract(data, name, device=study.device) for name in encoders}
    black_box = variant("black-box")
    on_validation = Measure(measuring.scores, "val", (False,))
    unsearched = Study(study.name, scale=study.scale)  # the encoder is chosen before any search
    accuracies = {}
    for name, features in encoded.items():
        settings = {black_box: unsearched.settings(features, black_box)}
        measured = study.grid.scores(features, settings, study.seeds, [on_validation])
        accuracies[name] = measured[black_box, on_validation]["task_accuracy"]
    best = max(accuracies, key=lambda name: accuracies[name].mean)
    title = f"{data.title}, frozen {best.rpartition('/')[2]}"
    shown = {name: as_text(accuracy, "task_accuracy") for name, accuracy in accuracies.items()}
    return replace(encoded[best], description=title), pd.Series(shown)


def ask(study: Scorecard, data: ConceptData, models: Models) -> Results:
    """Measure each model's accuracies, and its own and anchored what-ifs on the test pairs."""
    study.compare(data, models, experts=())
    for baseline, accuracy in _trivial_what_ifs(data).items():
        study.results[data.name, baseline, "what_if_accuracy"] = accuracy
    measures = [Measure(_what_ifs, "test", (is_anchored,)) for is_anchored in (False, True)]
    return study.measure(data, models, measures)


def control(study: Study, data: ConceptData) -> Variant:
    """Return the black box with the rate whose anchored what-ifs do best on validation pairs."""
    rates = [{"learning_rate": rate} for rate in study.scale.tried_rates]
    (choice,) = study.choose(Search(rates, _anchored_score, seeds=1), data, ["black-box"])
    return variant("black-box", **choice.best)


def guess(study: Scorecard, data: ConceptData, models: Models) -> None:
    """Take the measures that need no pairs: the curve, and the audit's for the first few seeds."""
    study.compare(data, models)
    if is_measurable(data):
        without_pairs = Measure(_without_pairs, estimator="nested")
        study.measure(data, models, [without_pairs], study.scale.information_seeds)


def audit(study: Study, data: ConceptData, models: Models) -> None:
    """Add the audit's verdicts on Definition 5.1 to the results, for every seed."""
    if is_measurable(data):
        study.measure(data, models, [Measure(_definition_5_1)])


def search_score(model: ConceptModel, data: ConceptData) -> Sample:
    """Return the mean of the intervention AUC and the what-if accuracy on the validation rows.

    A plain black box takes no interventions, and is scored by its accuracy.
    """
    curve = intervention_curve(model, data, split="val")
    if not (RECIPES[model.spec.recipe].learns_concepts or model.spec.settings.lint_weight):
        return curve.points[0]
    accuracy = _what_ifs(model, data, "val", is_anchored=False)["what_if_accuracy"]
    return Sample(np.array((curve.area.mean + accuracy.mean) / 2))


def _anchored_score(model: ConceptModel, data: ConceptData) -> Sample:
    """Return the accuracy of the model's anchored what-ifs on the validation pairs."""
    return _what_ifs(model, data, "val", is_anchored=True)[ANCHORED]


def _what_ifs(model: ConceptModel, data: ConceptData, split: str, is_anchored: bool) -> Metrics:
    """Score the model's own or anchored what-ifs on the split's pairs of an example and its edit.

    They keep the share of the residual that does best on the validation pairs.
    """
    anchor = fit_anchor(data, device="cpu").joined_to(model) if is_anchored else None
    keep = _best_keep(model, data, anchor)
    (scores,) = scores_by_keep(model, data, split, anchor, [keep])
    scores["what_if_keep"] = Sample(np.array(keep))
    prefix = "anchored_" if is_anchored else ""
    return {prefix + metric: sample for metric, sample in scores.items()}


def _best_keep(model: ConceptModel, data: ConceptData, anchor: Anchor | None) -> float:
    """Return the share of the residual with which the validation pairs are answered best."""
    if anchor is None and not model.has_own_what_if:  # the answer does not depend on it
        return 1
    by_keep = scores_by_keep(model, data, "val", anchor, KEEPS)
    return KEEPS[np.argmax([scores["what_if_accuracy"].mean for scores in by_keep])]


def _trivial_what_ifs(data: ConceptData) -> dict[str, Sample]:
    """Return the what-if accuracy of a constant answer, and of the edited concepts' usual label."""
    train = data["train"]
    _, second_of_pair = pairs_of(data)
    edited = data["test"][second_of_pair]
    answers = {
        "majority": np.bincount(edited.y).argmax(),
        "concepts-only": predict_from_concepts(train.states, train.y, edited.states),
    }
    return {name: Sample(answer == edited.y, edited.units) for name, answer in answers.items()}


def _without_pairs(model: ConceptModel, data: ConceptData, split: str) -> Metrics:
    """Measure what an audit can tell a user who has no edited pairs. Each is one number a model.

    The localization gap is the left side less the right. It is measured only for the concept group
    that says most of the label.
    """
    report = audit_model(model, data, split=split, by_concept=False)
    rows = data[split][~np.isnan(data[split].c).any(1)]
    truth = benign.Truth(rows.c, rows.y, rows.groups)
    parts = columns(model, rows.x, true_concepts(model, rows))
    sides = telling_localization(parts, data, truth, concepts="true")
    agreement = report.what_if_agreement
    numbers = {
        "leakage": report.leakage.estimate,
        "localization_gap": sides.left.mean - sides.right.mean,
        "what_if_agreement": agreement.estimate if agreement else np.nan,
        "follows_concepts": VERDICTS[report.follows_concepts],
    }
    return {metric: Sample(np.array(value)) for metric, value in numbers.items()}


def _definition_5_1(model: ConceptModel, data: ConceptData, split: str) -> Metrics:
    """Measure the audit's verdicts on sufficiency and localization, and the gaps behind them."""
    report = audit_model(model, data, split=split)
    numbers = {"sufficient": VERDICTS[report.sufficient], "localized": VERDICTS[report.localized]}
    if report.sufficiency:
        numbers["sufficiency_gap"] = report.sufficiency.difference.estimate
    if gaps := [sides.difference.estimate for sides in report.localization.values()]:
        numbers["lowest_localization_gap"] = min(gaps)
    numbers["audited_rows"] = report.rows_used
    return {metric: Sample(np.array(value)) for metric, value in numbers.items()}
