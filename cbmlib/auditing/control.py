"""A control for models without concept labels: do their scores beat random directions?

A *score* is what a vision-language model says of a named concept in a row. A *random direction* is
a random weighted sum of the backbone's features, which has no name. A head reads either kind, with
the same number of them for each class, its *NEC*. This is a control, and measures no leakage.
"""

import math
import textwrap
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import scipy

from cbmlib import __version__
from cbmlib.auditing.sparse_heads import sparse_heads
from cbmlib.device import small_fits
from cbmlib.errors import CbmlibError, require_whole
from cbmlib.measures import Estimate, arrays
from cbmlib.measures.folds import Folds, require_rows_for_classes

FORMAT_VERSION = 1
NECS = (5, 10, 20)  # VLG-CBM's headline figure is at 5
DRAWS = 10  # of as many random directions as there are scores
MARGIN = 0.02  # of accuracy: a gain that is surely smaller is "not better"
MAX_SCORES = 2000
MAX_WORK = 10**8  # rows times classes times the sum of the NECs
ANSWERS = {
    "better": "The scores are better than random directions",
    "not better": "The scores are not better than random directions, or by under "
    f"{100 * MARGIN:.0f} points",
    "cannot tell": "These rows cannot tell whether the scores are better than random directions",
}
CAVEAT = (
    "This is a control, and not a measure of leakage, which needs true concepts. Beating it does "
    "not show that the scores mean their names, so do not use them as candidates to name a leak."
)


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """The accuracies of two heads that read `nec` columns for each class, with 95% intervals."""

    nec: int
    scores: Estimate
    random: Estimate  # the mean of the draws, with an interval for any one draw
    difference: Estimate  # paired: the scores' accuracy minus that of a draw
    outcome: str  # one of `ANSWERS`


@dataclass(frozen=True, kw_only=True)
class Control:
    """The result of `random_control`. Its `outcome` is that at the smallest NEC."""

    rows: int
    classes: int
    scores: int
    groups: int | None
    draws: int
    seed: int
    majority: Estimate  # the accuracy of always giving the commonest class
    comparisons: list[Comparison]  # by rising NEC
    notes: list[str] = field(default_factory=list)

    @property
    def outcome(self) -> str:
        """One of "better", "not better" and "cannot tell"."""
        return self.comparisons[0].outcome

    @property
    def sentence(self) -> str:
        """The outcome in words, with its figures."""
        first = self.comparisons[0]
        return (
            f"{ANSWERS[self.outcome]}. With {first.nec} for each class, a head is right on "
            f"{first.scores.estimate:.1%} of the rows from the scores, and on "
            f"{first.random.estimate:.1%} from random directions. The commonest class alone gives "
            f"{self.majority:.1%}."
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the result as plain values, for JSON."""
        return {
            "format_version": FORMAT_VERSION,
            "cbmlib": __version__,
            "outcome": self.outcome,
            "sentence": self.sentence,
            "caveat": CAVEAT,
            **asdict(self),
        }

    def __str__(self) -> str:
        table = pd.DataFrame(
            {
                "For each class": comparison.nec,
                "Scores": f"{comparison.scores:.1%}",
                "Random directions": f"{comparison.random:.1%}",
                "Gain in points": f"{comparison.difference.scaled(100):+.1f}",
                "Outcome": comparison.outcome,
            }
            for comparison in self.comparisons
        )
        reading = f"Brackets are 95% intervals over the rows and {self.draws} draws of directions."
        remarks = [textwrap.fill(text, 100) for text in (reading, CAVEAT, *self.notes)]
        sentence = textwrap.fill(self.sentence, 100)
        return "\n\n".join([sentence, table.to_string(index=False), *remarks])


def random_control(
    scores: Any,
    labels: Any,
    features: Any,
    *,
    groups: Any = None,
    nec: int | Sequence[int] = NECS,
    seed: int = 0,
) -> Control:
    """Compare a sparse head on concept scores with one on as many random directions.

    It is a control for models without concept labels, and not a measure of leakage. Use rows that
    the scores and the backbone were not trained on. Every head is scored on rows that it did not
    see, in five folds.

    Parameters
    ----------
    scores : array (rows, k)
        A model's score for each concept, on any scale.
    labels : array (rows,)
        Class numbers or names.
    features : array (rows, d)
        The backbone's features, from which the scores were computed.
    groups : array (rows,), optional
        A patient or the like. A group is never split over folds.
    nec : int or list of int
        The numbers of concepts for each class. One above k or d is lowered to that. The smallest
        decides the outcome, so choose it before you look.
    seed : int
        Fixes the folds and the directions.

    Returns
    -------
    Control

    Examples
    --------
    >>> features = np.random.default_rng(0).normal(size=(200, 40))
    >>> scores = features[:, :6]
    >>> random_control(scores, scores[:, 0] > 0, features, nec=2).outcome
    'better'
    """
    require_whole("seed", seed, 0, 2**32 - 1)
    arrays.require_one_order(scores, labels, features, groups)
    y = arrays.class_indices(labels)
    require_rows_for_classes(y)
    scores = arrays.numbers("scores", scores, len(y))
    features = arrays.numbers("features", features, len(y))
    if not np.ptp(features, axis=0).any():
        raise CbmlibError("features are the same in every row. Give the backbone's output.")
    count = scores.shape[1]
    width = features.shape[1]
    necs = _possible_necs(nec, most=min(count, width))
    _require_within_limits(y, count, necs)
    folds = Folds(y, arrays.group_indices(groups, len(y)), int(seed))

    # The stream differs from default_rng(seed), with which a user may have drawn the scores.
    (rng,) = np.random.default_rng(folds.seed).spawn(1)
    with small_fits():
        by_scores = _hits(scores, folds, necs)
        projections = (features @ rng.normal(size=(width, count)) for _ in range(DRAWS))
        by_draws = np.stack([_hits(directions, folds, necs) for directions in projections], axis=1)
    by_majority = (y == np.bincount(y).argmax()).astype(float)
    return Control(
        rows=len(y),
        classes=folds.classes,
        scores=count,
        groups=None if groups is None else folds.unit_count,
        draws=DRAWS,
        seed=folds.seed,
        majority=_accuracy(by_majority[None], folds),
        comparisons=[
            _compare(size, by_scores[index], by_draws[index], by_majority, folds)
            for index, size in enumerate(necs)
        ],
    )


def _possible_necs(nec: Any, most: int) -> list[int]:
    """Return the numbers of concepts for each class in rising order, with none over `most`."""
    necs = np.ravel(nec).tolist()
    if not necs:
        raise CbmlibError("nec is empty. Give a number of concepts for each class, such as 5.")
    for size in necs:
        require_whole("nec", size, 1)
    return sorted({min(size, most) for size in necs})


def _require_within_limits(y: np.ndarray, scores: int, necs: list[int]) -> None:
    """Raise if the control would take hours, or gigabytes."""
    if scores > MAX_SCORES:
        raise CbmlibError(f"{scores:,} scores are too many. Give {MAX_SCORES:,} at most.")
    classes = int(y.max()) + 1
    if len(y) * classes * sum(necs) > MAX_WORK:
        raise CbmlibError(
            f"{len(y):,} rows in {classes:,} classes are too many for an nec of {necs}. Rows times "
            f"classes times the sum of those may be {MAX_WORK:,} at most. Lower one of the three."
        )


def _hits(columns: np.ndarray, folds: Folds, necs: list[int]) -> np.ndarray:
    """Return 1 where a head that did not see the row gets it right, and else 0: (NECs, rows)."""
    y = folds.y.numpy()
    hits = np.empty((len(necs), len(y)))
    for train in folds.train.numpy():
        heads = sparse_heads(columns[train], y[train], necs)
        hits[:, ~train] = [head.predict(columns[~train]) == y[~train] for head in heads]
    return hits


def _compare(
    nec: int, by_scores: np.ndarray, by_draws: np.ndarray, by_majority: np.ndarray, folds: Folds
) -> Comparison:
    """Compare the hits of the scores (rows,) with those of random directions (draws, rows)."""
    difference = _over_rows_and_draws(by_scores - by_draws, folds)
    # Between two heads that do no better than the commonest class, nothing is settled.
    scores_predict = _over_rows_and_draws(by_scores[None] - by_majority, folds).low > 0
    draws_predict = _over_rows_and_draws(by_draws - by_majority, folds).low > 0
    if difference.low > 0 and scores_predict:
        outcome = "better"
    elif difference.high < MARGIN and (scores_predict or draws_predict):
        outcome = "not better"
    else:
        outcome = "cannot tell"
    return Comparison(
        nec=nec,
        scores=_accuracy(by_scores[None], folds),
        random=_accuracy(by_draws, folds),
        difference=difference,
        outcome=outcome,
    )


def _over_rows_and_draws(values: np.ndarray, folds: Folds) -> Estimate:
    """Return the mean of `values` (draws, rows), with an interval for one further draw.

    Scores that were random directions would be one such draw. An interval for the draws' mean would
    call every lucky one better.
    """
    draws = len(values)
    row_margin = folds.margin(values.mean(0))
    if draws == 1:
        return Estimate.around(values.mean(), row_margin)
    spread = values.mean(1).std(ddof=1) * math.sqrt(1 + 1 / draws)
    draw_margin = scipy.stats.t.ppf(0.975, draws - 1) * spread
    return Estimate.around(values.mean(), math.hypot(row_margin, draw_margin))


def _accuracy(hits: np.ndarray, folds: Folds) -> Estimate:
    """Return the share of `hits` (draws, rows), with its interval cut to 0 and 1."""
    share = _over_rows_and_draws(hits, folds)
    return Estimate(share.estimate, max(share.low, 0.0), min(share.high, 1.0))
