"""The checks that turn an audit's estimate into a finding.

The *finding* says whether there is a leak. A first model, `truth.given_c`, predicts the label from
the true concepts, and the `gain` is how many nats a second one adds by reading the representation
too. A gain may only be a function of the concepts that the first model missed, and no gain may only
mean too few rows. `python -m tools.checks` shows what goes wrong without each check.

- `first.basis` (rows, terms) spans the concepts and a few functions of them. `gain.axes` are the
  principal components of what a linear fit to it leaves of the representation, and `gain.reads_all`
  is False if some had to be dropped.
- A row's *twins* are the training rows with the very same concepts.
- The mean of `gain.entropy` is the *ceiling* H(y | c), the most that could leak.
- A *unit* is a set of rows that belong together, as one patient's do, or else one row.
  `folds.margin` is half the width of the 95% interval of a mean over rows.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from cbmlib.measures import bends, power, repeats, rules
from cbmlib.measures.benign import Truth
from cbmlib.measures.columns import principal_axes
from cbmlib.measures.nested import Gain
from cbmlib.measures.reading import UNITS_PER_TERM

NO_ROOM = 0.05  # a ceiling below this share of H(y) leaves nothing to find
MATTERS = 0.1  # nats: `none` must rule out a leak of this size, or of half the ceiling
FEW_LONE = 0.05  # the share of rows without twins at which the concepts' part is known well enough
ROUND_ROWS = (200, 500, 1000, 2000, 5000, 10_000, 20_000, 50_000, 100_000)


@dataclass(frozen=True)
class Finding:
    """Whether there is a leak, with the reason for that answer and what to do about it."""

    name: str  # "found", "none", "inconclusive" or "uninformative"
    reason: str = ""
    remedy: str = ""  # for an inconclusive one: a key, which the advice puts into words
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
    "The model tells labels apart better than our own fit to the concepts does. But it depends on "
    "the concepts in an intricate way, and few rows share the same ones, so it may only be making "
    "better use of them.",
    "twins",
)
TOO_WEAK = Finding(
    "inconclusive", "No leak showed, but one that matters could hide in these rows.", "columns"
)
HINTED = Finding(
    "inconclusive",
    "The model seems to hold something beyond the concepts, but too little to measure.",
    "unmeasured",
)
STRIPES = Finding(
    "inconclusive",
    "The label changes back and forth along one of the model's numbers, in stripes too fine to "
    "measure. That is likely a leak.",
    "unmeasured",
)


def finding_of(truth: Truth, gain: Gain, representation: np.ndarray, has_groups: bool) -> Finding:
    """Decide whether the `gain` of the `representation` shows a leak, or that there is none."""
    is_above_zero = gain.interval[0] > 0
    if is_above_zero and has_blanks(truth):
        return BLANKS
    if gain.entropy.mean() < NO_ROOM * truth.label_entropy:
        # One patient's rows share their concepts and their label, which then seem to go together.
        labels = truth.folds.one_hot.float()
        centred = labels - labels.mean(0)
        if not has_groups and repeats.has_near_repeats(truth.folds, centred, gain.axes):
            return NEAR_REPEATS
        return Finding("uninformative")
    if is_above_zero:
        finding = finding_of_gain(truth, gain, representation, has_groups)
    else:
        finding = _finding_without_gain(truth, gain, representation)
    if finding.name != "inconclusive" or finding.bars_verdicts:
        return finding
    # The gain's own upper end is no bound, since it omits whatever the fits cannot learn.
    return replace(finding, at_most=float(gain.entropy.mean() + truth.folds.margin(gain.entropy)))


def finding_of_gain(truth: Truth, gain: Gain, columns: np.ndarray, has_groups: bool) -> Finding:
    """Decide whether a `gain` of the `columns`, whose interval lies above 0, is really a leak."""
    first = truth.given_c
    if not has_groups and repeats.has_near_repeats(truth.folds, first.errors, gain.axes):
        return NEAR_REPEATS
    if shows_among_twins(truth, gain):
        return Finding("found")
    if has_units_to_spare(truth) and not rules.holds_missed_rule(first, gain.axes):
        is_straight = not bends.is_curved(first, columns) and not bends.is_bent(first, gain.axes)
        if is_straight or shows_in_straight_columns(truth, columns):
            return Finding("found")
    if truth.c.soft:
        return replace(INTRICATE, remedy="soft")
    # If all patterns of concepts are equally likely, the share of lone rows falls exponentially.
    lone = (first.twins == 0).mean()
    return _with_rows_needed(
        INTRICATE, truth, lambda rows: lone ** (rows / len(truth.y)) < FEW_LONE
    )


def has_blanks(truth: Truth) -> bool:
    """Return whether rows with blank concepts had to be kept, for want of complete ones."""
    return bool(truth.c.blank.any())


def shows_among_twins(truth: Truth, gain: Gain) -> bool:
    """Return whether a row's label is likelier with its own columns than with a twin's."""
    return bool(gain.among_twins.mean() > truth.folds.margin(gain.among_twins))


def has_units_to_spare(truth: Truth) -> bool:
    """Return whether a linear fit to the concepts and the label leaves enough to test."""
    terms = truth.given_c.basis.shape[1] + truth.folds.classes
    return truth.folds.unit_count > UNITS_PER_TERM * terms


def shows_in_straight_columns(truth: Truth, columns: np.ndarray) -> bool:
    """Return whether the columns that depend on the concepts only linearly show a gain alone."""
    first = truth.given_c
    straight = columns[:, bends.straight_columns(first, columns)]
    if not straight.size or bends.is_bent(first, principal_axes(straight, first.basis)):
        return False
    return truth.leakage(straight).interval[0] > 0


def _finding_without_gain(truth: Truth, gain: Gain, columns: np.ndarray) -> Finding:
    """Answer `none` if a leak of a size that matters would have shown, and else `inconclusive`."""
    first = truth.given_c
    rows_now = len(truth.y)
    # With no axes, the linear fit has left nothing. That counts only with over two rows a term,
    # since a fit with too many terms would leave nothing of any representation.
    if not gain.axes.numel() and rows_now > 2 * first.basis.shape[1]:
        reason = "The representation is a linear function of the concepts."
        return Finding("none", reason, smallest_leak=0.0)

    size = min(MATTERS, float(gain.entropy.mean()) / 2)
    has_all_axes = gain.reads_all and gain.axes.numel() > 0
    width = gain.axes.shape[1] if has_all_axes else columns.shape[1]

    def would_show(rows: int) -> bool:
        upper_end = gain.interval[1] * (rows_now / rows) ** 0.5
        return upper_end <= size and power.would_hint(first, size, rows, width)

    if not has_all_axes or not would_show(rows_now):
        return _with_rows_needed(TOO_WEAK, truth, would_show)
    if power.hints_at_more(first, gain.axes):
        # Four times the rows halve the interval.
        return _with_rows_needed(HINTED, truth, lambda rows: rows >= 4 * rows_now)
    if power.has_stripes(first, columns, gain.axes):
        return STRIPES
    smallest = power.smallest_leak(first, gain.axes)
    reason = f"A leak of {size:.2f} nats would have shown."
    if smallest is not None:
        reason += f" A planted linear one was measured from {smallest} nats on."
    return Finding("none", reason, smallest_leak=smallest)


def _with_rows_needed(finding: Finding, truth: Truth, is_enough: Callable[[int], bool]) -> Finding:
    """Ask for the fewest of `ROUND_ROWS` that are enough, and at least twice the present rows.

    If none are, the `finding` keeps its own remedy.
    """
    for rows in ROUND_ROWS:
        if rows >= 2 * len(truth.y) and is_enough(rows):
            return replace(finding, remedy="rows", rows_needed=rows)
    return finding


def despite_blanks(finding: Finding, blank: np.ndarray, lost_a_class: bool) -> Finding:
    """Return the finding for all rows, given that of the complete ones. `blank` is (rows, k)."""
    if blank.any() and lost_a_class and finding.name in ("none", "inconclusive"):
        return finding if finding.bars_verdicts else LOST_CLASS
    if finding.remedy == "rows" and blank.any(axis=1).mean() > 0.5:
        return replace(finding, remedy="blanks", rows_needed=None)
    return finding
