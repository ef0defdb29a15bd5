"""From an audit's numbers to its answers: the finding, Definition 5.1's verdicts, and advice."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch.nn import functional

from cbmlib.auditing.case import Parts
from cbmlib.auditing.findings import Findings
from cbmlib.measures import evidence
from cbmlib.measures.benign import Sides, Truth
from cbmlib.measures.learners import principal_axes
from cbmlib.measures.nested import Gain

NO_ROOM = 0.05  # a ceiling below this share of H(y) leaves nothing to find
MATTERS = 0.1  # nats: `none` must rule out a leak of this size, or of half the ceiling
SHORTFALL, SHORTFALL_SHARE = 0.05, 0.2  # nats, or this share of the right side if that is more
FOLLOWS = 0.5  # of the change that the concepts call for
UNITS_PER_TERM = 3


@dataclass(frozen=True)
class Finding:
    finding: str  # "found", "none", "inconclusive" or "uninformative"
    reason: str = ""
    remedy: str = ""  # for an inconclusive one
    smallest_leak: float | None = None
    bars_verdicts: bool = False  # its cause would mislead them too


NEAR_REPEATS = Finding(
    "inconclusive",
    "Many rows have close neighbours with the same label, as one patient's rows do. A model that "
    "recognises them looks leaky, whether it is or not.",
    "Say which rows belong together, with groups.",
    bars_verdicts=True,
)
BLANKS = Finding(
    "inconclusive",
    "Too few rows have all their concepts, and a model that knows a blank concept looks leaky.",
    "Fill in the concepts of more rows, or leave out those that are mostly blank.",
    bars_verdicts=True,
)
LOST_CLASS = replace(
    BLANKS, reason="Some class has no row with all its concepts, so it was left out."
)
INTRICATE = Finding(
    "inconclusive",
    "The representation tells labels apart better than our model of the concepts does. But it "
    "depends on the concepts in an intricate way, and few rows share the same ones, so a better "
    "model of the concepts might do as well.",
    "Audit more rows, so that more of them share their concepts.",
)
SOFT = "No two rows share soft concepts. Audit the residual alone, or give 0/1 concepts if you can."
MORE_ROWS = "Audit more rows, or a narrower layer."


def finding_of(
    truth: Truth, gain: Gain, representation: np.ndarray, label_entropy: float, has_groups: bool
) -> Finding:
    """Whether the `gain` of the `representation` shows a leak, or its lack shows that none is."""
    condition, ceiling = truth.given_c, float(gain.entropy.mean())
    if truth.c.blank.any() and gain.interval[0] > 0:
        return BLANKS
    if ceiling < NO_ROOM * label_entropy:
        # One patient's rows share their concepts and their label, which then seem to go together.
        labels = functional.one_hot(truth.folds.y).float()
        recalled = not has_groups and evidence.has_near_repeats(
            truth.folds, labels - labels.mean(0), gain.axes
        )
        return NEAR_REPEATS if recalled else Finding("uninformative")
    if gain.interval[0] > 0:
        return judged_gain(truth, gain, representation, has_groups)
    if not gain.axes.numel() and len(truth.y) > 2 * condition.basis.shape[1]:
        return Finding("none", "The representation is a linear function of the concepts.", "", 0.0)

    size = min(MATTERS, ceiling / 2)
    smallest = evidence.smallest_leak(condition, gain.axes) if gain.axes.numel() else None
    unsure = Finding("inconclusive", remedy=MORE_ROWS, smallest_leak=smallest)
    planted = f"A planted linear leak was found from {smallest} nats on"
    if smallest is None:
        return replace(unsure, reason="There are too few rows to find even a planted leak.")
    if smallest > size or gain.interval[1] > size:
        return replace(unsure, reason=f"{planted}, and one of {size:.2f} nats is not ruled out.")
    if not gain.reads_all or not evidence.would_hint(condition, gain.axes, size):
        reason = f"{planted}, but in so many columns and classes a subtler one could hide."
        return replace(unsure, reason=reason)
    if evidence.hints_at_more(condition, gain.axes):
        reason = "The representation differs between the classes, but by too little to measure."
        return replace(unsure, reason=reason)
    return Finding("none", f"{planted}.", "", smallest)


def judged_gain(truth: Truth, gain: Gain, columns: np.ndarray, has_groups: bool) -> Finding:
    """For a gain whose interval lies above 0."""
    if not has_groups and evidence.has_near_repeats(truth.folds, truth.given_c.errors, gain.axes):
        return NEAR_REPEATS
    if _is_beyond_concepts(truth, gain, columns):
        return Finding("found")
    return replace(INTRICATE, remedy=SOFT) if truth.c.soft else INTRICATE


def despite_blanks(finding: Finding, blank: np.ndarray, lost_a_class: bool) -> Finding:
    """The finding for all rows, given that of the complete ones. `blank` marks the others."""
    if finding.finding == "none" and blank.any() and lost_a_class:
        return LOST_CLASS
    if finding.remedy == MORE_ROWS and blank.mean() > 0.5:
        return replace(finding, remedy=BLANKS.remedy)
    return finding


def _is_beyond_concepts(truth: Truth, gain: Gain, representation: np.ndarray) -> bool:
    """Whether no function of the concepts, however intricate, would explain the gain."""
    condition = truth.given_c
    if evidence.differs_among_twins(gain, truth.folds):
        return True
    if truth.folds.units.max() < UNITS_PER_TERM * (condition.basis.shape[1] + truth.folds.classes):
        return False  # nothing would be left in which to see a bend
    if not (
        evidence.is_curved(condition, representation) or evidence.is_bent(condition, gain.axes)
    ):
        return True
    straight = evidence.straight_columns(condition, representation)
    if straight.all() or not straight.any():
        return False
    rest = representation[:, straight]
    if evidence.is_bent(condition, principal_axes(rest, condition.basis)):
        return False
    return truth.leakage(rest).interval[0] > 0


def judged(found: Findings, finding: Finding, parts: Parts) -> dict[str, Any]:
    """The verdicts and the advice, by their fields' names."""
    sufficient = localized = follows = "unknown"
    if not finding.bars_verdicts:
        if found.sufficiency:
            sufficient = _holds(found.sufficiency)
            if parts.residual is None and sufficient == "yes":  # an intervention may erase it all
                sufficient = "unknown"
        each = set(map(_holds, found.localization.values()))
        # Where each concept is implied by the others, the condition would hold of any model.
        is_tested = any(sides.right.estimate > SHORTFALL for sides in found.localization.values())
        is_tested &= len(parts.aligned) == found.concepts
        localized = "no" if "no" in each else "yes" if each == {"yes"} and is_tested else "unknown"
    if agreement := found.what_if_agreement:
        follows = _compared(agreement.low, agreement.high, FOLLOWS)
    both = "yes" if sufficient == localized == "yes" else "unknown"
    verdicts = {"sufficient": sufficient, "localized": localized, "follows_concepts": follows}
    verdicts["benign"] = "no" if "no" in verdicts.values() else both
    return verdicts | {"advice": " ".join(_advice(found, verdicts, finding.remedy, parts))}


def _holds(sides: Sides) -> str:
    """Only a shortfall counts. A left side may well exceed the right."""
    margin = max(SHORTFALL, SHORTFALL_SHARE * sides.right.estimate)
    return _compared(sides.difference.low, sides.difference.high, -margin)


def _compared(low: float, high: float, bound: float) -> str:
    return "yes" if low > bound else "no" if high < bound else "unknown"


def _advice(found: Findings, verdicts: dict[str, str], remedy: str, parts: Parts) -> list[str]:
    advice, has_residual = [remedy] * bool(remedy), parts.residual is None or parts.residual.size
    if verdicts["follows_concepts"] == "no":
        lint = "" if found.lint_weight else " L_int may help the model's own a little."
        advice.append(
            "Do not trust this model's own answers to what-if questions. Those of what_if and of "
            f"predict --what-if are anchored by default, and so follow the concepts.{lint}"
        )
    if verdicts["sufficient"] == "no":
        other = ", or try another model with a residual, such as cem" * (not has_residual)
        advice.append(f"Interventions lose what the input adds to the concepts. Name more{other}.")
    if verdicts["localized"] == "no":
        advice.append(
            "The residual repeats the concepts, and L_int does not change that. Try another model "
            "with a narrower residual."
            if has_residual
            else "Some concepts' columns say less than their true values. Raise the concept weight."
        )
    if found.finding == "uninformative":
        advice.append("Judge the model by its intervention curve, or audit it with fewer concepts.")
        if found.groups is None:
            advice.append("If rows share a patient, give groups: the concepts may only name those.")
    elif found.finding == "found" and verdicts["sufficient"] != "no":
        advice.append(
            "To shrink the leak, name more concepts: the rows that it decides may show which."
        )
    if verdicts["benign"] == "unknown" and found.finding != "uninformative":
        wanted = ["the model's input features"] * (not found.sufficiency)
        wanted += ["every concept's aligned columns"] * (len(parts.aligned) < found.concepts)
        if wanted:
            advice.append(f"A verdict needs an audit by concept, with {' and '.join(wanted)}.")
        elif not remedy:
            advice.append("A verdict needs more rows, or concepts that matter one by one.")
    return advice or ["Nothing needs to change."]
