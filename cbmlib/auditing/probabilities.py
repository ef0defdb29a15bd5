"""A user's class probabilities, checked, and matched to the classes of their labels."""

import re
from typing import Any

import numpy as np

from cbmlib.errors import CbmlibError
from cbmlib.measures import arrays

ROUNDING = 0.01  # of one probability, so that a row's sum may miss 1
ZERO_AND_ONE = (["0", "1"], ["False", "True"], ["no", "yes"])


def by_class(probabilities: Any, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """Return the probabilities (rows, classes), each row's true column, and the columns' classes.

    A column whose name ends in a class, as p_sick does, is that class's. Unnamed columns go by the
    sorted labels, or by the labels' values if those are column numbers. Of two classes, one
    column is enough. If it has no name, or the labels are 0 and 1, it is by default the second's.
    """
    values = arrays.numbers("probabilities", probabilities, len(labels))
    y = arrays.class_indices(labels)
    classes = [_as_text(label) for label in labels[np.unique(y, return_index=True)[1]]]
    columns = arrays.column_names(probabilities, "", values.shape[1])
    is_unnamed = columns == [str(position) for position in range(len(columns))]

    names = [_class_named(column, classes) for column in columns]
    if is_unnamed:
        names = classes if len(columns) == len(classes) else columns
    if len(columns) == 1 and len(classes) == 2:
        if is_unnamed or (names[0] not in classes and classes in ZERO_AND_ONE):
            names = classes[1:]
        names = names + [name for name in classes if name not in names][:1]
        values = np.hstack([values, 1 - values])

    if unmatched := [name for name in classes if names.count(name) != 1]:
        raise CbmlibError(
            f"probabilities need one column for each of the {len(classes)} classes, and it is not "
            f"clear which is that of {unmatched[0]!r}. End each column's name in its class, as in "
            f"'p_{unmatched[0]}', or give an array whose columns follow the sorted labels."
        )
    if values.min() < 0 or np.abs(values.sum(1) - 1).max() > ROUNDING * np.sqrt(len(names)):
        raise CbmlibError(
            "probabilities must lie from 0 to 1, and add up to 1 in each row. If they are logits, "
            "apply a softmax first."
        )
    values = _without_rounded_zeros(values)
    column_of_class = np.array([names.index(name) for name in classes])
    return values / values.sum(1, keepdims=True), column_of_class[y], names


def _without_rounded_zeros(values: np.ndarray) -> np.ndarray:
    """Raise each 0 that rounding has made to a quarter of the last decimal's step.

    One such 0 for a true class could outweigh hundreds of good rows in the log loss. If all values
    are 0 or 1, the model is certain and not rounded, and they stay.
    """
    if np.isin(values, (0, 1)).all():
        return values
    for decimals in range(2, 7):
        if np.allclose(values, values.round(decimals), rtol=0, atol=1e-7):
            return np.where(values == 0, 10.0**-decimals / 4, values)
    return values


def _as_text(label: Any) -> str:
    """Return a label as a column's name would hold it: 1.0 as "1"."""
    return str(int(label)) if isinstance(label, np.floating) else str(label)


def _class_named(column: str, classes: list[str]) -> str:
    """Return the longest class in which the column's name ends, or else that name.

    The class must start a word, so that "abnormal" does not name the class "normal".
    """
    starts = [word.start() for word in re.finditer(r"[^\W\d_]+|\d+|.", column)]
    endings = [column[start:].casefold() for start in starts]
    named = [name for name in classes if name.casefold() in endings]
    # Of classes that differ only in letter case, the exact spelling wins.
    return max(named, key=lambda name: (len(name), column.endswith(name)), default=column)
