"""Refuses an audit whose "concepts" are a model's scores, and not true values.

Leakage is what a representation says about the label beyond the true concepts. Nothing is left
beyond the representation itself, so with its own scores as the truth every model would pass.

Only a concept with many values can give this away. Scores that were rounded to 0 and 1 look just
like true concepts that a model predicts perfectly, and those must be audited.
"""

from typing import Any

import numpy as np
import pandas as pd

from cbmlib.auditing.weighted_sums import linear_in, summed_before_rounding
from cbmlib.data.spellings import MAX_STATES
from cbmlib.errors import CbmlibError
from cbmlib.measures import arrays

FEW_VALUES = 20  # a grade, or the share of a few raters who said yes, has no more
FEWEST_HUNDREDTHS = 8  # values that a narrow score, such as a cosine, keeps at two decimals
SAME_ORDER = 0.99999  # a rank correlation that a copy reaches, and a good prediction does not
# The share of a score's variance that may be left, if it is to count as a linear function:
LEFT_BY_FEATURES = 1e-3
LEFT_BY_REPRESENTATION = 1e-8  # only rounding, since a model should predict its concepts well
BACKBONE_WIDTH = 64  # narrower features may be measurements, of which a true concept is one
MOST_ROWS = 2500  # that are compared


def require_true_concepts(
    concepts: Any, representation: np.ndarray, features: np.ndarray | None
) -> None:
    """Raise if a concept can be read off the representation, or is computed from wide features."""
    scores = _continuous_concepts(concepts, len(representation))
    if scores.empty:
        return
    rows = np.random.default_rng(0).permutation(len(scores))[:MOST_ROWS]
    scores = scores.iloc[rows]
    columns = representation[rows]
    copied = _copied_from(columns, scores) or _summed_from(columns, scores, LEFT_BY_REPRESENTATION)
    if copied:
        raise CbmlibError(
            f"The concepts {copied[:5]} are the model's own scores: each is a column of the "
            "representation, or a weighted sum of its columns, on some scale. Leakage is "
            "what the representation says beyond the true concepts, so against its own scores no "
            "model would ever leak. "
            "Give concepts that people annotated or measured. With none, cbmlib.random_control "
            "tests whether the scores beat random directions."
        )
    if features is None or features.shape[1] < BACKBONE_WIDTH:
        return
    if projected := _summed_from(features[rows], scores, LEFT_BY_FEATURES):
        raise CbmlibError(
            f"The concepts {projected[:5]} are linear functions of the features, as a "
            "vision-language model's scores are. Leakage is measured against true concepts, which "
            "people annotated or measured. With none, test whether the scores beat random "
            "directions: `cbmlib control`, or random_control in Python."
        )


def _summed_from(columns: np.ndarray, scores: pd.DataFrame, most_left: float) -> list[str]:
    """Return the names of some scores that are weighted sums of the columns, on any scale."""
    return linear_in(columns, scores, most_left) or summed_before_rounding(columns, scores)


def _continuous_concepts(concepts: Any, rows: int) -> pd.DataFrame:
    """Return the concepts that could be scores or their ranks, with NaN for a blank.

    Whole numbers, such as ages, count only if they are too many to be a concept's states.
    """
    columns = arrays.as_array("concepts", concepts, rows).reshape(rows, -1).T
    names = arrays.column_names(concepts, "c", len(columns))
    continuous = {}
    for name, cells in zip(names, columns, strict=False):
        values = pd.to_numeric(pd.Series(cells), errors="coerce").to_numpy(float, na_value=np.nan)
        distinct = np.unique(values[np.isfinite(values)])
        are_whole = (distinct == distinct.round()).all()
        could_be_scores = len(distinct) > MAX_STATES if are_whole else _is_finely_graded(distinct)
        if could_be_scores:
            continuous[name] = np.where(np.isfinite(values), values, np.nan)
    return pd.DataFrame(continuous)


def _is_finely_graded(values: np.ndarray) -> bool:
    """Say whether the values are many, or else lie a hundredth apart, as no grades do."""
    steps = np.diff(np.unique(values))
    if len(steps) >= FEW_VALUES:
        return True
    return len(steps) + 1 >= FEWEST_HUNDREDTHS and bool(np.median(steps) < 0.011)


def _copied_from(representation: np.ndarray, scores: pd.DataFrame) -> list[str]:
    """Return the names of the scores that put the rows in the order of some column."""
    columns = pd.DataFrame(representation)
    copied = _ordered_alike(columns, scores)
    is_softmax = (scores > 0).all(axis=None) and np.allclose(scores.sum(axis=1), 1, atol=1e-3)
    if not copied and is_softmax:
        # A softmax gives each row a shift of its own, which the row's mean takes out again.
        logs = scores.apply(np.log)
        copied = _ordered_alike(
            columns.sub(columns.mean(axis=1), axis=0), logs.sub(logs.mean(axis=1), axis=0)
        )
    return copied


def _ordered_alike(columns: pd.DataFrame, scores: pd.DataFrame) -> list[str]:
    """Return the names of the scores that rise, or fall, with the column most like them."""
    columns = columns.loc[:, [_is_finely_graded(column) for column in columns.to_numpy().T]]
    if columns.empty:
        return []
    correlations = _unit_ranks(scores).T @ _unit_ranks(columns)  # (scores, columns)
    alike = []
    for name, with_columns in zip(scores, correlations, strict=True):
        nearest = np.abs(with_columns).argmax()
        column = np.sign(with_columns[nearest]) * columns.iloc[:, nearest].to_numpy()
        pairs = pd.DataFrame({"score": scores[name].to_numpy(), "column": column}).dropna()
        # Rounding and saturation tie rows, which lowers the correlation but swaps no two of them.
        never_falls = pairs.sort_values(["score", "column"])["column"].is_monotonic_increasing
        if never_falls or abs(with_columns[nearest]) > SAME_ORDER:
            alike.append(name)
    return alike


def _unit_ranks(frame: pd.DataFrame) -> np.ndarray:
    """Return each column's centred ranks at a length of 1, so that a product is a correlation."""
    ranks = frame.rank()
    centred = (ranks - ranks.mean()).fillna(0).to_numpy()
    return centred / np.linalg.norm(centred, axis=0).clip(min=1e-12)
