"""A shift made from any image dataset: its images under salt-and-pepper noise."""

from dataclasses import replace

import numpy as np

from cbmlib.data import pixels
from cbmlib.data.base import Split
from cbmlib.data.images import Images

NOISE = 0.1  # the share of pixel values that are set to black or white


def noisy(split: Split, size: int, seed: int = 0) -> Split:
    """The noise is added at the `size` that a model reads, since resizing would smooth it away.

    A stand-in has no pixels, and the same share of its features take their extreme values.
    """
    if isinstance(split.x, Images):
        values, low, high = pixels.whole(split.x, size), 0, 255
    else:
        values, low, high = split.x.copy(), split.x.min(), split.x.max()
    rng = np.random.default_rng(seed)
    for row in values:
        draws = rng.random(row.shape, np.float32)
        row[draws < NOISE] = high
        row[draws < NOISE / 2] = low
    return replace(split, x=Images(values) if isinstance(split.x, Images) else values)
