"""Comparing two linear heads by the inputs that each class weighs most."""

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from cbmlib.errors import CbmlibError, require_whole


def top_overlap(first: ArrayLike, second: ArrayLike, top: int = 5) -> np.ndarray:
    """Per class, how many of the `top` largest weights two heads (classes, inputs) share.

    Both list the concepts first and in one order, so that equal columns mean equal inputs.
    """
    heads = [_weights(first), _weights(second)]
    if len(heads[0]) != len(heads[1]):
        raise CbmlibError(
            f"Give heads with equal classes, not {len(heads[0])} and {len(heads[1])}."
        )
    require_whole("top", top, 1, min(head.shape[1] for head in heads))
    one, other = (np.argsort(-head, axis=1, kind="stable")[:, :top] for head in heads)
    return (one[:, :, None] == other[:, None, :]).sum((1, 2))


def _weights(head: ArrayLike) -> np.ndarray:
    array = np.asarray(head.detach().cpu() if isinstance(head, Tensor) else head)
    if array.ndim != 2 or array.dtype.kind not in "if" or not np.isfinite(array).all():
        raise CbmlibError("Give finite weights (classes, inputs), such as model.head.weight.")
    return array
