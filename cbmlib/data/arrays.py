"""Other libraries' arrays and frames, as those of NumPy and pandas."""

import math
from typing import Any

from cbmlib.errors import CbmlibError

MAX_DENSE_CELLS = 500_000_000


def unwrapped(values: Any) -> Any:
    """Return a tensor or a sparse matrix as an array, and a frame of Polars or PyArrow as pandas'.

    Anything else is returned as it is.
    """
    if hasattr(getattr(values, "tensor", None), "detach"):  # as pytorch-concepts wraps one
        values = values.tensor
    if hasattr(values, "detach"):
        tensor = values.detach().cpu().to_dense()
        is_narrow = tensor.is_floating_point() and tensor.element_size() < 4
        return (tensor.float() if is_narrow else tensor).numpy()  # NumPy has no bfloat16
    if hasattr(values, "toarray"):
        if math.prod(values.shape) > MAX_DENSE_CELLS:
            raise CbmlibError(
                f"A sparse matrix of the shape {values.shape} is too large to make dense. Reduce "
                "its columns first, as with sklearn.decomposition.TruncatedSVD."
            )
        return values.toarray()
    if hasattr(values, "__arrow_c_stream__") and hasattr(values, "to_pandas"):
        return values.to_pandas()
    return values
