"""Four digits in a 2 by 2 grid (Table 7). The digits are the concepts; the label counts evens."""

import gzip
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from cbmlib.data.base import ConceptData, Split, random_share
from cbmlib.data.images import Images
from cbmlib.errors import CbmlibError

ORIGINAL = [(0, 1, 2, 3), (4, 5, 6, 7), (8, 1, 3, 5), (0, 2, 4, 6), (1, 3, 5, 7), (2, 5, 6, 9)]
SHIFTED = [(0, 2, 5, 9), (3, 6, 7, 8), (1, 2, 4, 7), (0, 3, 6, 8), (1, 4, 5, 8), (2, 4, 7, 9)]
SHARES = {"train": 0.72, "val": 0.08, "test": 0.2, "shift": 1.0}
GZIP_START = b"\x1f\x8b"
REFETCH = "Delete the MNIST folder and run `cbmlib data fetch mnist`."

Digits = tuple[np.ndarray, np.ndarray]  # images (rows, side, side) and their values


def find_mnist(root: Path) -> Path | None:
    """Return the folder of the four files, gzipped or not, if it has them all."""
    folder = root / "MNIST" / "raw"
    return folder if len({file.stem for file in folder.glob("t*-idx?-ubyte*")}) >= 4 else None


def read_mnist(folder: Path) -> ConceptData:
    train = _read_digits(folder, "train")
    test = _read_digits(folder, "t10k")
    return four_digits(train, test, per_combination=2000, description="four-digit MNIST")


def _read_digits(folder: Path, part: str) -> Digits:
    """Return the images and values in the two files whose names start with `part`.

    `part` is "train", or "t10k" for MNIST's 10,000 test digits.
    """
    from torchvision.datasets.mnist import read_image_file, read_label_file  # slow to import

    images = _read_file(folder / f"{part}-images-idx3-ubyte", read_image_file)
    values = _read_file(folder / f"{part}-labels-idx1-ubyte", read_label_file)
    if len(images) != len(values):
        raise CbmlibError(f"The images and labels in {folder} differ in number. {REFETCH}")
    return images, values


def _read_file(path: Path, reader: Callable[[Path], Any]) -> np.ndarray:
    """Return what one of torchvision's readers makes of the file, or of its .gz version."""
    if not path.is_file():
        path = path.with_suffix(".gz")
    try:
        content = path.read_bytes()
        if content.startswith(GZIP_START):
            content = gzip.decompress(content)
        # torchvision reads only unpacked files, and the data folder may be read-only.
        with tempfile.TemporaryDirectory() as scratch:
            unpacked = Path(scratch, path.stem)
            unpacked.write_bytes(content)
            return reader(unpacked).numpy()
    except Exception as error:  # a damaged file fails in gzip or in torchvision, in many ways
        raise CbmlibError(
            f"{path} is missing, cut short or not MNIST ({error}). {REFETCH}"
        ) from error


def four_digits(train: Digits, test: Digits, per_combination: int, description: str) -> ConceptData:
    """Compose every split. No single digit appears in two of train, val and test."""
    images, values = train
    is_val = random_share(np.arange(len(values)), 0.1)
    pools = {
        "train": (images[~is_val], values[~is_val]),
        "val": (images[is_val], values[is_val]),
        "test": test,
        "shift": test,
    }
    rng = np.random.default_rng(0)
    splits = {}
    for name, share in SHARES.items():
        combinations = SHIFTED if name == "shift" else ORIGINAL
        digits = np.repeat(combinations, round(share * per_combination), axis=0)
        splits[name] = _compose(pools[name], digits, rng)
    return ConceptData(
        "mnist",
        splits,
        concept_names=[f"digit {digit}" for digit in range(10)],
        class_names=[f"{count} even" for count in range(5)],
        description=description,
        shift_name="mnist-shift",
    )


def _compose(pool: Digits, digits: np.ndarray, rng: np.random.Generator) -> Split:
    """Return a 2 by 2 grid of images from the pool for each row of `digits` (rows, 4).

    The rows are shuffled, and so are the four places in each. The ten concepts say which digits a
    grid shows, and its label is the number of even ones.
    """
    images, values = pool
    digits = rng.permuted(rng.permutation(digits), axis=1)
    chosen = np.empty_like(digits)
    for digit in np.unique(digits):
        candidates = np.flatnonzero(values == digit)
        if not len(candidates):
            raise CbmlibError(f"The MNIST files hold too few images of a {digit}. {REFETCH}")
        chosen[digits == digit] = rng.choice(candidates, (digits == digit).sum())
    side = images.shape[1]
    # The axes become (rows, grid row, pixel row, grid column, pixel column).
    grids = images[chosen].reshape(-1, 2, 2, side, side).swapaxes(2, 3)
    c = (digits[:, :, None] == np.arange(10)).any(axis=1)
    y = (digits % 2 == 0).sum(1)
    return Split(Images(grids.reshape(-1, 2 * side, 2 * side)), c, y)
