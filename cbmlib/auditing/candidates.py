"""What an audit finds of each candidate, and the order in which to look at them.

A *candidate* is a column that is not a concept, and that might explain the model's leak. The
`truth` holds the audited rows' concepts and labels, and the `gain` is the leak as the audit
estimated it: what a second model, which reads the representation's `axes`, adds to `given_c`.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from cbmlib.auditing.findings import Candidate
from cbmlib.measures import Estimate
from cbmlib.measures.benign import Truth
from cbmlib.measures.candidates import Leak, as_columns, repeats_label
from cbmlib.measures.closing import Closer
from cbmlib.measures.nested import Gain
from cbmlib.measures.reading import Reader, as_scores

FALSE_ALARMS = 0.04  # the chance of any false `yes`; under 5%, since the test is approximate
FEWEST_ROWS = 30
FEWEST_UNITS = 10
MOST_ROWS = 5000  # more would only cost time
TESTED_AXES = 32
FIT_ERROR = 0.04  # by which imperfect fits may bias a share, as seen where the truth is known

# Why a candidate cannot be tested, and what would mend that.
FEW_GROUPS = "too few groups have it; fill it in for more of them"
ONE_VALUE = "it has only one value; if a blank means no, write 0 there"
IS_LABEL = "it matches the labels one to one; add rows in which the two differ"
IS_GROUP = (
    "too few groups share each of its values; give a trait that more of them share, or smaller "
    "groups, such as patients"
)
IS_COUNTER = "it seems only to number the rows; if it is a measurement, round it to fewer values"
RARE_WORDS = (
    "most of its values are rare words; merge them, or write plain numbers or dates such as "
    "2024-01-31"
)
UNTESTABLE = (FEW_GROUPS, ONE_VALUE, IS_LABEL, IS_GROUP, IS_COUNTER, RARE_WORDS)


def measure_candidates(
    cells: pd.DataFrame, truth: Truth, gain: Gain, found: bool, probabilities: np.ndarray | None
) -> dict[str, Candidate]:
    """Measure each column of `cells`, and return them with the likeliest explanation first.

    `found` says whether there is a leak. `probabilities` (rows, classes) are the model's own, if
    they are known. They can show that it reads a candidate which causes no leak.

    Candidates that the model does not read come last. The others are ordered by how much of the
    leak they predict, and not by how much they close, since a proxy of the label closes it too.
    """
    leak = Leak.of(truth.given_c, gain.second_log_p)
    scores = [] if probabilities is None else [as_scores(probabilities)]
    if found or not gain.axes.numel():  # with no axes, it is certain that nothing else is read
        scores.append(as_scores(np.exp(leak.with_leak)) - as_scores(np.exp(leak.without)))
    axes = gain.axes[:, :TESTED_AXES].numpy()

    candidates: dict[str, Candidate] = {}
    overlaps = dict.fromkeys(cells, -np.inf)
    for rows, names in _by_filled_rows(cells, truth.folds.seed):
        filled = int(cells[names[0]].count())
        if len(rows) < FEWEST_ROWS or len(set(leak.units[rows])) < FEWEST_UNITS:
            few_rows = f"only {filled} of the audited rows have it"
            reason = few_rows if len(rows) < FEWEST_ROWS else FEW_GROUPS
            candidates |= dict.fromkeys(names, Candidate(None, "unknown", reason, filled))
            continue
        reader = Reader(leak[rows], [table[rows] for table in scores], axes[rows])
        has_classes = len(set(reader.leak.y)) > 1  # or these rows have no doubt to settle
        closer = Closer(reader.leak, reader.axes) if found and has_classes else None
        for name in names:
            columns = as_columns(cells[name].iloc[rows], reader.leak.units)
            if not columns.size or repeats_label(cells[name], leak.y):
                reason = IS_LABEL if columns.size else _why_no_columns(cells[name].iloc[rows])
                candidates[name] = Candidate(None, "unknown", reason, filled)
                continue
            reading = reader.reading(columns, FALSE_ALARMS / len(cells.columns))
            closes = None
            if closer:
                share, overlaps[name] = closer.closing(columns)
                closes = _allowing_for_bias(share, gain)
            candidates[name] = Candidate(closes, reading.answer, reading.reason, filled)

    def place(name: str) -> tuple[bool, float, bool]:
        is_read = candidates[name].is_read
        return is_read == "no", -overlaps[name], is_read != "yes"

    return {name: candidates[name] for name in sorted(cells, key=place)}


def was_tested(candidate: Candidate) -> bool:
    """Say whether a candidate had rows and values enough to be measured at all."""
    return candidate.rows >= FEWEST_ROWS and candidate.reason not in UNTESTABLE


def _why_no_columns(cells: pd.Series) -> str:
    """Return why a candidate's filled `cells` give nothing to test."""
    if cells.nunique() == 1:
        return ONE_VALUE
    if as_columns(cells, np.arange(len(cells))).size:  # they would, if no rows were grouped
        return IS_GROUP
    return IS_COUNTER if cells.dtype.kind == "f" else RARE_WORDS


def _by_filled_rows(cells: pd.DataFrame, seed: int) -> Iterator[tuple[np.ndarray, list[str]]]:
    """Yield row numbers, and the names of the candidates that are filled in on just those."""
    names_by_mask = defaultdict(list)
    for name in cells:
        names_by_mask[cells[name].notna().to_numpy().tobytes()].append(name)
    for mask, names in names_by_mask.items():
        rows = np.flatnonzero(np.frombuffer(mask, bool))
        yield np.sort(np.random.default_rng(seed).permutation(rows)[:MOST_ROWS]), names


def _allowing_for_bias(share: Estimate, gain: Gain) -> Estimate:
    """Widen an interval that covers only the sampling of rows, to cover the fits' errors too.

    The second model learns the main source of a leak best, so that source seems to close too much.
    The low end therefore lets the part of the leak that was not learned stay open.
    """
    learned = min(gain.held_out / gain.mean, 1.0)
    low = min(share.low, share.low * learned)
    return replace(share, low=max(low - FIT_ERROR, -1.0), high=min(share.high + FIT_ERROR, 1.0))
