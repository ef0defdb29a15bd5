"""Rows whose inputs are copies of one another, and so belong in one split."""

import numpy as np

from cbmlib.data.images import Images
from cbmlib.data.texts import Texts

COARSE = 20, 64  # at most, the values of a column and the different rows of a coarse table


def repeats_of(x: np.ndarray | Images | Texts) -> np.ndarray:
    """A number for each row, which equal inputs share.

    In a table of a few coarse columns, different examples are bound to look the same. Those rows
    are no repeats, and holding them out together would leave a model nothing to learn from.
    """
    keys = (
        x.fingerprints()
        if isinstance(x, Images | Texts)
        else (hash((row + 0.0).tobytes()) for row in x)
    )
    first: dict[object, int] = {}
    found = np.array([first.setdefault(key, row) for row, key in enumerate(keys)], int)
    if len(first) < len(x) and isinstance(x, np.ndarray):
        counts = [len(np.unique(column)) for column in x.reshape(len(x), -1).T]
        is_coarse = max(counts, default=0) <= COARSE[0] and len(first) <= COARSE[1]
        if is_coarse and np.log(counts).sum() <= np.log(len(x)):
            return np.arange(len(x))
    return found


def linked(units: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The `units`, merged wherever two have a row with the same entry in `others`."""
    from scipy.sparse import coo_array, csgraph  # slow to import

    own = np.unique(units, return_inverse=True)[1]
    _, first, other = np.unique(others, return_index=True, return_inverse=True)
    links = coo_array((np.ones(len(own)), (own, own[first][other])), shape=(len(own), len(own)))
    return csgraph.connected_components(links, directed=False)[1][own]
