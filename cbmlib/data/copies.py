"""Rows whose inputs are copies of one another, and so belong in one split."""

from collections.abc import Hashable, Iterable

import numpy as np

from cbmlib.data.coincidences import recur_by_chance
from cbmlib.data.images import Images
from cbmlib.data.texts import Texts
from cbmlib.data.thumbnails import Thumbnails


def repeats_of(x: np.ndarray | Images | Thumbnails | Texts) -> np.ndarray:
    """Return a number for each row, which copies of one input share.

    An image's copy may be resized or recompressed. Rows of features that are equal by chance are
    no copies: holding them out together would leave a model little to learn from.
    """
    if isinstance(x, Texts):
        return _first_equal(x.fingerprints())
    if isinstance(x, Images):
        x = Thumbnails.of(x)
    if isinstance(x, Thumbnails):
        return _merged(x.originals, x.near_copies())

    originals = equal_rows(x)
    distinct, pattern, counts = np.unique(originals, return_inverse=True, return_counts=True)
    if len(distinct) == len(x):
        return originals
    by_chance = recur_by_chance(x[distinct].reshape(len(distinct), -1), counts)
    return np.where(by_chance[pattern], np.arange(len(x)), originals)


def equal_rows(x: np.ndarray) -> np.ndarray:
    """Return, for each row, the first row that equals it."""
    return _first_equal(hash((row + 0.0).tobytes()) for row in x)  # adding 0 turns -0.0 into 0.0


def _first_equal(keys: Iterable[Hashable]) -> np.ndarray:
    """Return, for each key, the position of the first key that equals it."""
    first_rows: dict[Hashable, int] = {}
    return np.array([first_rows.setdefault(key, row) for row, key in enumerate(keys)], int)


def linked(groups: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return the `groups`, merged wherever two have a row with the same entry in `others`."""
    _, first_rows, other = np.unique(others, return_index=True, return_inverse=True)
    return _merged(groups, np.column_stack([np.arange(len(groups)), first_rows[other]]))


def _merged(groups: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """Return the `groups`, merged wherever one of the `pairs` of rows joins two of them.

    `groups` has an entry for each row, and `pairs` holds row numbers, of shape (pairs, 2). The
    groups are the nodes of a graph and the pairs its edges. Each row gets the number of its
    connected component.
    """
    from scipy.sparse import coo_array, csgraph  # slow to import

    numbers = np.unique(groups, return_inverse=True)[1]
    rows = len(groups)
    links = coo_array((np.ones(len(pairs)), tuple(numbers[pairs].T)), shape=(rows, rows))
    return csgraph.connected_components(links, directed=False)[1][numbers]
