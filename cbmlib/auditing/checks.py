"""The checks that turn an audit's estimate into a finding.

The *finding* says whether there is a leak. A first model, `truth.given_c`, predicts the label from
the true concepts, and the `gain` is how many nats a second one adds by reading the representation
too. `truth.leakage(columns)` estimates such a gain, with its 95% `interval`.

- `first.basis` (rows, terms) spans the concepts and a few functions of them. `gain.axes` are the
  principal components of what a linear fit to it leaves of the representation, and `gain.reads_all`
  is False if some had to be dropped.
- The mean of `gain.entropy` is the *ceiling* H(y | c), the most that could leak.
- A *unit* is a set of rows that belong together, as one patient's do, or else one row.
  `folds.margin` is half the width of the 95% interval of a mean over rows.
"""

from dataclasses import dataclass, replace

import numpy as np

from cbmlib.measures import bends, power
from cbmlib.measures.benign import Truth
from cbmlib.measures.columns import principal_axes
from cbmlib.measures.nested import Gain
from cbmlib.measures.repeats import has_near_repeats

NO_ROOM = 0.05  # a ceiling below this share of H(y) leaves nothing to find
MATTERS = 0.1  # nats: `none` must rule out a leak of this size, or of half the ceiling
UNITS_PER_TERM = 3  # of the linear fit; with fewer, nothing is left in which to see a bend


@dataclass(frozen=True)
class Finding:
    """Whether there is a leak, with the reason for that answer and what to do about it."""

    name: str  # "found", "none", "inconclusive" or "uninformative"
    reason: str = ""
    remedy: str = ""  # for an inconclusive one
    smallest_leak: float | None = None
    rows_needed: int | None = None  # about how many audited rows in all would settle it
    at_most: float | None = None  # nats: a sound upper bound on an unsettled leak
    bars_verdicts: bool = False  # its cause would mislead them too


NEAR_REPEATS = Finding(
    "inconclusive",
    "Many rows have close neighbours with the same label, as one patient's rows do. A model that "
    "recognises them looks leaky, whether it is or not.",
    "groups",
    bars_verdicts=True,
)
BLANKS = Finding(
    "inconclusive",
    "Too few rows have all their concepts, and a model that knows a blank concept looks leaky.",
    "blanks",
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
    "rows",
)
SOFT = "soft"
MORE_ROWS = "rows"


def finding_of(truth: Truth, gain: Gain, representation: np.ndarray, has_groups: bool) -> Finding:
    """Decide whether the `gain` of the `representation` shows a leak, or that there is none."""
    is_above_zero = gain.interval[0] > 0
    if is_above_zero and truth.c.blank.any():
        return BLANKS
    if gain.entropy.mean() < NO_ROOM * truth.label_entropy:
        # One patient's rows share their concepts and their label, which then seem to go together.
        labels = truth.folds.one_hot.float()
        if not has_groups and has_near_repeats(truth.folds, labels - labels.mean(0), gain.axes):
            return NEAR_REPEATS
        return Finding("uninformative")
    if is_above_zero:
        return finding_of_gain(truth, gain, representation, has_groups)
    return _finding_without_gain(truth, gain)


def finding_of_gain(truth: Truth, gain: Gain, columns: np.ndarray, has_groups: bool) -> Finding:
    """Decide whether a `gain` of the `columns`, whose interval lies above 0, is really a leak."""
    if not has_groups and has_near_repeats(truth.folds, truth.given_c.errors, gain.axes):
        return NEAR_REPEATS
    if _is_beyond_concepts(truth, gain, columns):
        return Finding("found")
    return replace(INTRICATE, remedy=SOFT) if truth.c.soft else INTRICATE


def _is_beyond_concepts(truth: Truth, gain: Gain, columns: np.ndarray) -> bool:
    """Return whether no function of the concepts, however intricate, would explain the gain.

    That is so if the columns tell labels apart among rows with the very same concepts, or if
    columns that depend on the concepts only linearly show a gain.

    A column is *curved* if it goes with the square or cube of its linear fit to the concepts and
    the label. It is *bent* if, beyond that fit, it is alike in rows of like concepts. It is
    *straight* if it is neither.
    """
    first = truth.given_c
    # For each row, this is how much likelier its label is with its own columns than with those of
    # another row that has the same concepts.
    if gain.among_twins.mean() > truth.folds.margin(gain.among_twins):
        return True
    if truth.folds.unit_count <= UNITS_PER_TERM * (first.basis.shape[1] + truth.folds.classes):
        return False
    if not bends.is_curved(first, columns) and not bends.is_bent(first, gain.axes):
        return True
    is_straight = bends.straight_columns(first, columns)
    # If no column can be dropped, the check that has just failed would only be repeated.
    if is_straight.all() or not is_straight.any():
        return False
    straight = columns[:, is_straight]
    if bends.is_bent(first, principal_axes(straight, first.basis)):
        return False
    return truth.leakage(straight).interval[0] > 0


def _finding_without_gain(truth: Truth, gain: Gain) -> Finding:
    """Answer `none` if a leak of a size that matters would have shown, and else `inconclusive`.

    `power.smallest_leak` plants linear leaks of several sizes in nats, as extra columns of noise
    that each class shifts, and returns the smallest whose gain is clearly above 0.
    `power.hints_at_more` is a more sensitive test, for any dependence of the first model's errors
    on the axes. `power.would_hint` says whether that test would notice a leak of the given size 19
    times in 20.
    """
    first = truth.given_c
    # With no axes, the linear fit has left nothing. That counts only with over two rows a term,
    # since a fit with too many terms would leave nothing of any representation.
    if not gain.axes.numel() and len(truth.y) > 2 * first.basis.shape[1]:
        reason = "The representation is a linear function of the concepts."
        return Finding("none", reason, smallest_leak=0.0)

    size = min(MATTERS, float(gain.entropy.mean()) / 2)
    smallest = power.smallest_leak(first, gain.axes) if gain.axes.numel() else None
    planted = f"A planted linear leak was found from {smallest} nats on"
    if smallest is None:
        reason = "There are too few rows to find even a planted leak."
    elif smallest > size or gain.interval[1] > size:
        reason = f"{planted}, and one of {size:.2f} nats is not ruled out."
    elif not gain.reads_all or not power.would_hint(first, gain.axes, size):
        reason = f"{planted}, but in so many columns and classes a subtler one could hide."
    elif power.hints_at_more(first, gain.axes):
        reason = "The representation differs between the classes, but by too little to measure."
    else:
        return Finding("none", f"{planted}.", smallest_leak=smallest)
    return Finding("inconclusive", reason, remedy=MORE_ROWS, smallest_leak=smallest)


def despite_blanks(finding: Finding, blank: np.ndarray, lost_a_class: bool) -> Finding:
    """Return the finding for all rows, given that of the complete ones. `blank` is (rows, k)."""
    if finding.name == "none" and blank.any() and lost_a_class:
        return LOST_CLASS
    if finding.remedy == MORE_ROWS and blank.any(axis=1).mean() > 0.5:
        return replace(finding, remedy=BLANKS.remedy)
    return finding
