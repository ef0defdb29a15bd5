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

    first = equal_rows(x)
    distinct, pattern, counts = np.unique(first, return_inverse=True, return_counts=True)
    if len(distinct) == len(x):
        return first
    by_chance = recur_by_chance(x[distinct].reshape(len(distinct), -1), counts)
    return np.where(by_chance[pattern], np.arange(len(x)), first)


def equal_rows(x: np.ndarray) -> np.ndarray:
    """Return, for each row, the first row that equals it."""
    return _first_equal(hash((row + 0.0).tobytes()) for row in x)  # adding 0 turns -0.0 into 0.0


def _first_equal(keys: Iterable[Hashable]) -> np.ndarray:
    first: dict[Hashable, int] = {}
    return np.array([first.setdefault(key, row) for row, key in enumerate(keys)], int)


def linked(units: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return the `units`, merged wherever two have a row with the same entry in `others`."""
    _, first, other = np.unique(others, return_index=True, return_inverse=True)
    return _merged(units, np.column_stack([np.arange(len(units)), first[other]]))


def _merged(units: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """Return the `units`, merged wherever one of the `pairs` of rows joins two of them."""
    from scipy.sparse import coo_array, csgraph  # slow to import

    unit = np.unique(units, return_inverse=True)[1]
    links = coo_array((np.ones(len(pairs)), tuple(unit[pairs].T)), shape=(len(unit), len(unit)))
    return csgraph.connected_components(links, directed=False)[1][unit]
