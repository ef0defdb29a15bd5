"""Whether two heads rank the concepts alike (section 6.2 of the second paper)."""

import numpy as np
from numpy.typing import ArrayLike

from cbmlib.errors import CbmlibError, require_whole
from cbmlib.measures.arrays import as_array


def top_overlap(first: ArrayLike, second: ArrayLike, top: int = 5) -> np.ndarray:
    """Count, for each class, how many of their `top` largest weights two linear heads share.

    Parameters
    ----------
    first, second : array (classes, inputs)
        Such as ``model.head.weight``. Both list the concepts first and in one order, so that
        equal columns mean equal inputs.
    top : int

    Returns
    -------
    ndarray (classes,)

    Examples
    --------
    >>> top_overlap([[3, 2, 1]], [[1, 2, 3]], top=2)
    array([1])
    """
    heads = [as_array("A head's weights", head) for head in (first, second)]
    for head in heads:
        if head.ndim != 2 or head.dtype.kind not in "if" or not np.isfinite(head).all():
            raise CbmlibError("Give finite weights (classes, inputs), such as model.head.weight.")
    if len(heads[0]) != len(heads[1]):
        raise CbmlibError(
            f"Give heads with equal classes, not {len(heads[0])} and {len(heads[1])}."
        )
    require_whole("top", top, 1, min(head.shape[1] for head in heads))
    top_first, top_second = (np.argsort(-head, axis=1, kind="stable")[:, :top] for head in heads)
    return (top_first[:, :, None] == top_second[:, None, :]).sum((1, 2))
