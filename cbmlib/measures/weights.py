"""Comparing two linear heads by the inputs that each class weighs most."""

import numpy as np
from numpy.typing import ArrayLike

from cbmlib.errors import CbmlibError


def top_overlap(first: ArrayLike, second: ArrayLike, top: int = 5) -> np.ndarray:
    """Per class, how many of the `top` largest weights two heads (classes, inputs) share.

    Both list the concepts first and in one order. The wider head's further inputs match nothing.
    """
    heads = [np.asarray(head, dtype=float) for head in (first, second)]
    if any(head.ndim != 2 or head.shape[1] < top for head in heads) or len(heads[0]) != len(
        heads[1]
    ):
        raise CbmlibError(
            f"Give two arrays (classes, inputs) with equal classes and {top} inputs or more, "
            f"not {heads[0].shape} and {heads[1].shape}."
        )
    one, other = (np.argsort(-head, axis=1, kind="stable")[:, :top] for head in heads)
    return (one[:, :, None] == other[:, None, :]).sum((1, 2))
