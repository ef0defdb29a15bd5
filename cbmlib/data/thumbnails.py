"""Small versions of images, by which a resized or recompressed copy is recognised.

`pixels` holds the thumbnails, of shape (images, pixels, channels), with values from 0 to 255. A
pair is two positions in it, and an array of pairs has the shape (pairs, 2).
"""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pandas as pd

from cbmlib.data.images import BILINEAR, Images
from cbmlib.environment import progress

SIDE = 16  # pixels
MAX_COPIES = 30  # of one image, without those whose pixels are equal
GAP = 3  # every other image is at least this many times as far away as an image's copies are
LUMINANCE = np.array([0.299, 0.587, 0.114])  # of red, green and blue, as JPEG weighs them
# Differences between two thumbnails, in grey levels from 0 to 255:
ROUNDING = 0.3  # the root mean square that rounding alone can cause
MAX_CHANGE = 48  # the most by which a copy differs in any pixel


@dataclass(frozen=True)
class Thumbnails:
    """What is kept of each image to compare it with the others, so that it is read only once."""

    pixels: np.ndarray  # uint8 (rows, SIDE * SIDE, 3)
    originals: np.ndarray  # (rows,): a number that images share if all their full pixels are equal

    @classmethod
    def of(cls, images: Images) -> "Thumbnails":
        """Read every image once, and keep its thumbnail."""
        pixel_range = images.pixel_range
        pixels = np.empty((len(images), SIDE * SIDE, 3), np.uint8)

        def shrink_and_hash(row: int) -> bytes:
            image = images.open(row, pixel_range)
            pixels[row] = np.asarray(image.resize((SIDE, SIDE), BILINEAR)).reshape(-1, 3)
            return hashlib.sha256(image.tobytes()).digest()

        with ThreadPoolExecutor() as pool:
            digests = pool.map(shrink_and_hash, range(len(images)))
            digests = progress(digests, "checking images", total=len(images))
            return cls(pixels, pd.factorize(np.array(list(digests), object))[0])

    def __len__(self) -> int:
        return len(self.pixels)

    def near_copies(self) -> np.ndarray:
        """Return pairs of rows, of shape (pairs, 2), that show one picture in different pixels."""
        rows = np.unique(self.originals, return_index=True)[1]
        pixels = self.pixels[rows]
        pairs = _near_pairs(pixels)
        return rows[np.concatenate([pairs, _grey_copies(pixels, pairs)])]


def _grey_copies(pixels: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """Return the pairs of a colour image and its grey version. `pairs` are the other copies.

    An image is grey if its channels differ by 2 at most in every pixel. All images are turned grey
    and searched for copies again, and a pair counts if exactly one of its two was grey before.
    """
    is_grey = (np.ptp(pixels, axis=2) <= 2).all(1)
    if is_grey.all() or not is_grey.any():
        return pairs[:0]
    alike = _near_pairs((pixels @ LUMINANCE).round().astype(np.uint8)[..., None])
    grey_members = is_grey[alike].sum(1)
    copies = alike[grey_members == 1]
    # Where images differ by their colours alone, a grey one is an image in its own right.
    recoloured = set(map(tuple, alike[grey_members == 0])) - set(map(tuple, pairs))
    return copies if len(copies) > len(recoloured) else pairs[:0]


def _near_pairs(pixels: np.ndarray) -> np.ndarray:
    """Return the pairs of thumbnails that are copies, of shape (pairs, 2).

    The candidates are each thumbnail's nearest neighbours in 32 principal components, which are
    quick to search. `_copies_among` then compares their pixels, for about 100 images at a time to
    bound the memory.
    """
    from sklearn.neighbors import NearestNeighbors  # slow to import

    if len(pixels) < 3:  # a copy is told by being nearer than some third image
        return np.empty((0, 2), int)
    # A tenth of all the images that look the same are a kind of image, and not copies of one.
    count = min(int(np.clip(len(pixels) // 10, 2, MAX_COPIES)) + 1, len(pixels) - 1)
    search = NearestNeighbors(n_neighbors=count).fit(main_components(pixels, 32))
    neighbours = search.kneighbors(return_distance=False)
    blocks = np.array_split(np.arange(len(pixels)), 1 + len(pixels) // 100)
    return np.concatenate([_copies_among(pixels, block, neighbours[block]) for block in blocks])


def main_components(pixels: np.ndarray, count: int) -> np.ndarray:
    """Return the thumbnails' first `count` principal components, of shape (rows, count)."""
    from sklearn.utils.extmath import randomized_svd  # slow to import

    flat = pixels.reshape(len(pixels), -1).astype(np.float32)
    flat -= flat.mean(0)
    sample = flat[:: 1 + len(flat) // 5000]
    axes = randomized_svd(sample, count, random_state=0)[2]
    return flat @ axes.T


def _copies_among(pixels: np.ndarray, rows: np.ndarray, neighbours: np.ndarray) -> np.ndarray:
    """Return the pairs (row, neighbour) in which the neighbour is a copy of the row.

    No fixed distance tells copies apart: two handwritten ones can be nearer than a photograph is
    to its own JPEG. But copies stand apart from all other images, by a gap. Images that change by
    small steps leave no gap, so they are not chained together either.

    `neighbours` has the positions of each row's nearest images, of shape (rows, neighbours). A
    distance is the root mean square of the differences between two thumbnails.
    """
    images = pixels[rows].astype(np.float32)  # (rows, pixels, 3)
    changes = np.abs(pixels[neighbours] - images[:, None])  # (rows, neighbours, pixels, 3)
    distances = np.sqrt(np.square(changes).mean((2, 3)))
    contrast = images.std(1).mean(1, keepdims=True)  # flat images differ by their shade alone
    looks_same = (distances <= contrast / 2) & (changes.max((2, 3)) <= MAX_CHANGE)

    # The copies end at the last gap before the first neighbour that looks different.
    first_different = np.where(looks_same, np.inf, distances).min(1, keepdims=True)
    ascending = np.sort(distances, axis=1)
    nearer = ascending[:, :-1]
    farther = ascending[:, 1:]
    ends_copies = (farther > GAP * np.maximum(nearer, ROUNDING)) & (nearer < first_different)
    reach = np.where(ends_copies, nearer, -1).max(1, keepdims=True)
    row, rank = np.nonzero(distances <= reach)
    return np.column_stack([rows[row], neighbours[row, rank]])
