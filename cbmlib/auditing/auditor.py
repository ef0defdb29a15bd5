"""An audit's measurements, which share one set of rows and folds, and one model of y from c.

An audit asks what a model's representation says about the label y beyond the true concepts c. Its
own *nested* estimator fits a first model of y from c, and a second that also reads the
representation. Both are scored on rows that they were not fitted on.

- `case` holds all that the user gave, and `rows` numbers those of its rows that are audited.
- `truth` holds those rows' concepts `c`, their classes `y` from 0, their `folds` for
  cross-validation, and the first model, `given_c`. `truth.leakage(columns)` runs the estimator.
- A `Gain` is its answer in nats. `values` (1, rows) is the second model's gain on each row, and
  `entropy` (rows,) is the first one's loss, whose mean is the *ceiling* H(y | c) on any leak. The
  columns are read as principal `axes`, and `reads_all` is False if some had to be dropped.
- `folds.margin(values)` is half the width of the 95% interval of a mean over rows.
- The *aligned* part of a representation is what an intervention overwrites, and the *residual* is
  the rest. A *soft* concept has scores between 0 and 1 in place of states.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from cbmlib.auditing import agreement, checks, verdict
from cbmlib.auditing.by_concept import with_measures_by_concept
from cbmlib.auditing.candidates import measure_candidates
from cbmlib.auditing.case import Case, Parts, Subject
from cbmlib.auditing.findings import Candidate, Example, Situation
from cbmlib.auditing.label_errors import suspect_labels
from cbmlib.auditing.performance import guessing_losses
from cbmlib.auditing.result import Audit
from cbmlib.device import small_fits
from cbmlib.errors import require_known, require_whole
from cbmlib.measures import Estimate, leakage
from cbmlib.measures.benign import Sides, Truth, paired_sides
from cbmlib.measures.nested import Gain
from cbmlib.measures.reading import as_scores

ESTIMATORS = ("nested", "predictor", "matrix")
ROWS_PER_CLASS = 30  # the fewest at which the estimator's accuracy was measured
EXAMPLES = 8
IN_PREDICTIONS = (
    "The leak was found and measured in the model's predictions. In the representation it was too "
    "faint or too intricate to show, or else that is not all that the model's head reads."
)


def run_audit(
    case: Case, parts: Parts, subject: Subject, *, estimator: str, seed: int, **measured: Any
) -> Audit:
    """Measure the leakage, decide the finding, add what else can be measured, and judge it all.

    `measured` holds the result's fields that the caller has measured, such as its `performance`.
    """
    require_known("estimator", estimator, ESTIMATORS)
    require_whole("seed", seed, 0, 2**32 - 1)
    notes: list[str] = []
    rows, truth = case.usable(int(seed), notes)
    representation = case.representation[rows]
    parts = parts[rows]
    probabilities = subject.probabilities
    if probabilities is not None:
        probabilities = probabilities[rows][:, np.unique(case.y[rows])]

    with small_fits():
        gain, finding = _gain_and_finding(case, truth, representation, probabilities, notes)
        result = _result_of(
            case, parts, subject, truth, gain, finding, estimator=estimator, **measured
        )
        result = replace(result, notes=notes + _caveats(truth, gain, finding.name))
        if result.found:
            examples = _examples(gain, case, rows, subject.class_names)
            label_errors = suspect_labels(truth, gain, rows, representation, parts)
            result = replace(result, examples=examples, label_errors=label_errors)
        if case.candidates is not None:
            cells = case.candidates.iloc[rows]
            candidates = measure_candidates(cells, truth, gain, result.found, probabilities)
            result = replace(result, candidates=_unless_misleading(candidates, finding))
        if estimator != "nested":
            result = _with_published_amount(result, truth, representation)
        if case.features is not None:
            # With no aligned part, all of the representation is residual.
            left = gain if parts.residual is None else truth.leakage(parts.residual)
            sufficiency = _sufficiency(truth, left, case.features[rows], case.groups is not None)
            result = replace(result, sufficiency=sufficiency)
        if result.informative:
            result = with_measures_by_concept(result, truth, parts)

    # This runs the user's model, which needs the caller's threads and default type.
    if subject.what_if:
        overall = agreement.overall(subject.what_if, case, rows, truth)
        result = replace(result, what_if_agreement=overall)
    return verdict.with_verdicts(result, finding, parts)


def _gain_and_finding(
    case: Case,
    truth: Truth,
    representation: np.ndarray,
    probabilities: np.ndarray | None,
    notes: list[str],
) -> tuple[Gain, checks.Finding]:
    """Measure the leakage and decide the finding. If only the predictions show it, add a note."""
    has_groups = case.groups is not None
    gain = truth.leakage(representation)
    finding = checks.finding_of(truth, gain, representation, has_groups)
    if in_predictions := _missed_leak(truth, finding, probabilities, has_groups):
        gain = in_predictions
        finding = checks.Finding("found")
        notes.append(IN_PREDICTIONS)
    lost_a_class = truth.folds.classes < case.y.max() + 1
    return gain, checks.despite_blanks(finding, case.states.blank, lost_a_class)


def _result_of(
    case: Case,
    parts: Parts,
    subject: Subject,
    truth: Truth,
    gain: Gain,
    finding: checks.Finding,
    **fields: Any,
) -> Audit:
    """Return the result as far as the leakage and its finding fill it, with any other `fields`."""
    folds = truth.folds
    ceiling = Estimate.around(gain.entropy.mean(), folds.margin(gain.entropy))
    return Audit(
        rows=len(case.y),
        rows_used=len(truth.y),
        classes=folds.classes,
        concepts=len(truth.c.names),
        groups=None if folds.groups is None else folds.unit_count,
        blank_concepts=int(case.states.blank.sum()),
        seed=folds.seed,
        model=subject.name,
        layer=subject.layer,
        lint_weight=subject.lint_weight,
        finding=finding.name,
        reason=finding.reason,
        smallest_leak=finding.smallest_leak,
        rows_needed=finding.rows_needed,
        leakage_at_most=finding.at_most,
        leakage=Estimate.of(gain),
        held_out=gain.held_out,
        ceiling=replace(ceiling, low=max(ceiling.low, 0.0)),
        label_entropy=truth.label_entropy,
        predictable=gain.interval[0] > 0 or _concepts_predict_label(truth),
        lone_rows=float((truth.given_c.twins == 0).mean()),
        situation=Situation(
            remedy=finding.remedy,
            has_residual=parts.residual is None or parts.residual.size > 0,
            knows_aligned=len(parts.aligned) == len(truth.c.names),
            input_names=subject.input_names,
        ),
        **fields,
    )


def _unless_misleading(
    candidates: dict[str, Candidate], finding: checks.Finding
) -> dict[str, Candidate]:
    """Return the candidates, with no word on which are read if the finding bars verdicts."""
    if not finding.bars_verdicts:
        return candidates
    return {
        name: replace(candidate, is_read="unknown", reason=verdict.WOULD_MISLEAD)
        for name, candidate in candidates.items()
    }


def _missed_leak(
    truth: Truth, finding: checks.Finding, probabilities: np.ndarray | None, has_groups: bool
) -> Gain | None:
    """Return the gain of the model's own predictions, if they show a leak that `finding` missed.

    The predictions are computed from the representation, so a leak in them is a leak in it. They
    can show one that the audit's own fit lacks the rows to learn, since the model had more.
    """
    is_open = finding.name in ("none", "inconclusive") and not finding.bars_verdicts
    if probabilities is None or not is_open:
        return None
    scores = as_scores(probabilities)
    gain = truth.leakage(scores)
    if gain.interval[0] <= 0:
        return None
    return gain if checks.finding_of(truth, gain, scores, has_groups).name == "found" else None


def _concepts_predict_label(truth: Truth) -> bool:
    """Say whether the first model clearly beats the class frequencies on rows it has not seen."""
    gains = guessing_losses(truth.y) - truth.folds.losses(truth.given_c.log_p.unseen)
    return bool(gains.mean() > truth.folds.margin(gains))


def _with_published_amount(result: Audit, truth: Truth, representation: np.ndarray) -> Audit:
    """Replace the result's amount of leakage by that of the published estimator which it names.

    That is "predictor", which compares two classifiers' log losses, or "matrix", a kernel measure
    of dependence. The latter is not 0 without a leak, so the result also gets its excess over rows
    that are shuffled to remove any leak. The finding stays that of the nested estimator.
    """
    # The indicators are the concepts as columns of numbers, 0/1 unless a concept is soft.
    arrays = truth.c.indicators(), truth.y, representation
    measure = partial(leakage, *arrays, groups=truth.folds.groups, seed=result.seed)
    amount = measure(estimator=result.estimator)
    if result.estimator == "matrix":
        excess = amount - measure(estimator="matrix-permuted")
        result = replace(result, above_permuted=Estimate.of(excess))
    return replace(result, leakage=Estimate.of(amount))


def _sufficiency(truth: Truth, left: Gain, x: np.ndarray, has_groups: bool) -> Sides:
    """Compare the residual's leakage, `left`, with that of the input `x`.

    The residual is *sufficient* if it keeps what the input says about the label beyond the
    concepts. The result holds both sides and their difference, left minus right, which is a
    *shortfall* if it is below 0. `has_groups` says whether the user told which rows belong
    together, as one patient's do.

    The input's estimate can err either way, so the difference's interval is widened at both ends.
    """
    right = truth.leakage(x)
    sides = paired_sides(left, right, truth.folds)
    # The input may hold more than was learned of it, and up to the ceiling if axes were dropped.
    most_in_input = right.interval[1] if right.reads_all else right.entropy.mean()
    low = min(sides.difference.low, float(left.mean - most_in_input))
    # Or its gain may be false. A shortfall is sure only if that gain passes a leak's checks.
    high = sides.difference.high
    if high < 0 and checks.finding_of_gain(truth, right, x, has_groups).name != "found":
        high = 0.0
    return replace(sides, difference=replace(sides.difference, low=low, high=high))


def _examples(
    gain: Gain, case: Case, rows: np.ndarray, class_names: Sequence[str]
) -> list[Example]:
    """Return the `rows` whose label the concepts miss and the leak gives, the clearest first.

    `case.labels` are the labels as the user gave them. If there are `class_names`, they index
    those.
    """
    # The classes are numbered anew among these rows, as they are in the `gain`'s answers.
    _, one_of_each_class, y = np.unique(case.y[rows], return_index=True, return_inverse=True)
    labels = case.labels[rows[one_of_each_class]]
    names = [class_names[label] if class_names else str(label) for label in labels]
    # The first answers are from the concepts alone, and the second from the representation too.
    mended = np.flatnonzero((gain.second_answers == y) & (gain.first_answers != y))
    mended = mended[np.argsort(-gain.values[0, mended], stable=True)]
    # Each class's best row comes before any class's second best, so that all classes show.
    rank_in_class = pd.Series(mended).groupby(y[mended]).cumcount().to_numpy()
    return [
        Example(int(rows[row]), label=names[y[row]], from_concepts=names[gain.first_answers[row]])
        for row in mended[np.argsort(rank_in_class, stable=True)][:EXAMPLES]
    ]


def _caveats(truth: Truth, gain: Gain, finding: str) -> list[str]:
    """Return a note for each way in which the rows of `truth` limit the leakage estimate `gain`."""
    notes = []
    rows = len(truth.y)
    if truth.c.soft:
        notes.append(
            f"The concepts {list(truth.c.soft)[:5]} are soft, so a leak is what goes beyond their "
            "scores. They must be the true scores, and not the model's own. Leakage between "
            "concepts is not measured."
        )
    if rows < max(1000, ROWS_PER_CLASS * truth.folds.classes):
        notes.append(
            f"With {rows:,} test rows in {truth.folds.classes} classes, the leak's estimate may be "
            f"far too low. Aim for 1,500 test rows, and {ROWS_PER_CLASS} a class."
        )
    if not gain.reads_all:
        notes.append(
            f"The estimator read the first {gain.axes.shape[1]} principal axes. A leak along "
            "the others is missed."
        )
    if gain.set_aside and finding != "inconclusive":
        notes.append(
            f"A gain of {gain.set_aside:.3f} nats was set aside, and counts only in the "
            "interval's upper end. It shows in rows whose concepts no other row has, so it may "
            "be a function of the concepts that was too intricate to learn."
        )
    return notes
