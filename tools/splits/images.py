"""How many copies of images are found, and how many different images are joined.

The baseline is the usual perceptual hash: ImageHash's pHash, with up to 4 of its 64 bits changed.
"""

import gzip
from collections.abc import Callable

import imagehash
import numpy as np
import pandas as pd
from PIL import Image
from scipy.sparse import csgraph
from sklearn.neighbors import radius_neighbors_graph

from cbmlib.data import Images
from cbmlib.data.copies import repeats_of
from cbmlib.data.thumbnails import Thumbnails
from cbmlib.environment import data_folder

from .pictures import CHANGES, encoded, shape

COPIES = 200  # for each change


def files(pattern: str) -> list[bytes]:
    """Return the content of each file in the datasets' folder that matches the pattern."""
    paths = sorted(data_folder().glob(pattern))
    if not paths:
        raise SystemExit(f"No file matches {pattern} in {data_folder()}. Set CBMLIB_DATA.")
    return [path.read_bytes() for path in paths]


def digits() -> list[bytes]:
    """Return MNIST's test images as PNG files."""
    (packed,) = files("MNIST/raw/t10k-images-idx3-ubyte.gz")
    pixels = np.frombuffer(gzip.decompress(packed), np.uint8, offset=16).reshape(-1, 28, 28)
    return [encoded(Image.fromarray(digit)) for digit in pixels]


def shapes() -> list[bytes]:
    rng = np.random.default_rng(0)
    return [encoded(shape(rng)) for _ in range(3000)]


COLLECTIONS: dict[str, Callable[[], list[bytes]]] = {
    "cub": lambda: files("CUB_200_2011/images/*/*.jpg"),
    "nih": lambda: files("nih-cxr14/images/*"),
    "wbcatt": lambda: files("WBCAtt/PBC_dataset_normal_DIB/*/*.jpg"),
    "mnist": digits,
    "shapes": shapes,
}


def by_phash(images: Images) -> np.ndarray:
    """Return a number for each image, which those with nearly the same pHash share."""
    bits = np.stack([imagehash.phash(images.open(row)).hash.ravel() for row in range(len(images))])
    near = radius_neighbors_graph(bits.astype(np.float32), np.sqrt(4.5))
    return csgraph.connected_components(near)[1]


def rates() -> pd.DataFrame:
    """Return, for each dataset and method, the originals that it joins and the copies it finds."""
    results = []
    for dataset, read in COLLECTIONS.items():
        contents = read()
        different = np.unique(Thumbnails.of(Images(contents)).originals, return_index=True)[1]
        contents = [contents[row] for row in different]
        originals = Images(contents)
        sources = np.random.default_rng(0).choice(len(contents), (len(CHANGES), COPIES), False)
        copies = [
            change(originals.open(row))
            for change, rows in zip(CHANGES.values(), sources, strict=True)
            for row in rows
        ]
        for method, find in {"cbmlib": repeats_of, "phash": by_phash}.items():
            of_originals, of_copies = np.split(find(Images(contents + copies)), [len(contents)])
            joined = pd.Series(of_originals).duplicated(keep=False).sum()
            caught = (of_copies.reshape(sources.shape) == of_originals[sources]).sum(1)
            counts = [("originals joined to another", joined, len(contents))]
            counts += [(name, count, COPIES) for name, count in zip(CHANGES, caught, strict=True)]
            results += [(dataset, method, *row) for row in counts]
    return pd.DataFrame(results, columns=["dataset", "method", "case", "count", "of"])
