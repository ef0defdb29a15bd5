"""Four digits in a 2 by 2 grid (Table 7). The digits are the concepts; the label counts evens."""

import gzip
import zlib
from pathlib import Path

import numpy as np

from cbmlib.data.base import ConceptData, Split, random_share
from cbmlib.data.images import Images
from cbmlib.errors import CbmlibError

ORIGINAL = [(0, 1, 2, 3), (4, 5, 6, 7), (8, 1, 3, 5), (0, 2, 4, 6), (1, 3, 5, 7), (2, 5, 6, 9)]
SHIFTED = [(0, 2, 5, 9), (3, 6, 7, 8), (1, 2, 4, 7), (0, 3, 6, 8), (1, 4, 5, 8), (2, 4, 7, 9)]
SHARES = {"train": 0.72, "val": 0.08, "test": 0.2, "shift": 1.0}

Digits = tuple[np.ndarray, np.ndarray]  # images (rows, side, side) and their values


def load_mnist(root: Path, per_combination: int = 2000) -> ConceptData:
    raw = root / "MNIST" / "raw"
    train, test = (
        (_read_idx(raw / f"{part}-images-idx3-ubyte"), _read_idx(raw / f"{part}-labels-idx1-ubyte"))
        for part in ("train", "t10k")
    )
    if any(len(images) != len(values) for images, values in (train, test)):
        raise CbmlibError(f"The images and labels in {raw} differ in number. {_REFETCH}")
    return four_digits(train, test, per_combination, "four-digit MNIST")


def four_digits(train: Digits, test: Digits, per_combination: int, description: str) -> ConceptData:
    """Compose every split. No single digit appears in two of train, val and test."""
    held = random_share(np.arange(len(train[1])), 0.1)
    pools = {
        "train": (train[0][~held], train[1][~held]),
        "val": (train[0][held], train[1][held]),
        "test": test,
        "shift": test,
    }
    rng = np.random.default_rng(0)
    splits = {
        name: _compose(
            pools[name],
            SHIFTED if name == "shift" else ORIGINAL,
            round(share * per_combination),
            rng,
        )
        for name, share in SHARES.items()
    }
    return ConceptData(
        "mnist",
        splits,
        concept_names=[f"digit {digit}" for digit in range(10)],
        class_names=[f"{count} even" for count in range(5)],
        description=description,
        shift_name="mnist-shift",
        origin="mnist",
    )


def _compose(
    pool: Digits, combinations: list[tuple[int, int, int, int]], each: int, rng: np.random.Generator
) -> Split:
    images, values = pool
    digits = rng.permuted(rng.permutation(np.repeat(combinations, each, axis=0)), axis=1)
    chosen = np.empty_like(digits)
    for digit in np.unique(digits):
        candidates = np.flatnonzero(values == digit)
        if not len(candidates):
            raise CbmlibError(f"The MNIST files hold too few images of a {digit}. {_REFETCH}")
        chosen[digits == digit] = rng.choice(candidates, (digits == digit).sum())
    side = images.shape[1]
    grid = images[chosen].reshape(-1, 2, 2, side, side).swapaxes(2, 3)
    concepts = (digits[:, :, None] == np.arange(10)).any(axis=1)
    return Split(Images(grid.reshape(-1, 2 * side, 2 * side)), concepts, (digits % 2 == 0).sum(1))


_REFETCH = "Delete the MNIST folder and run `cbmlib data fetch mnist`."


def _read_idx(unpacked: Path) -> np.ndarray:
    packed = unpacked.with_name(unpacked.name + ".gz")
    path = unpacked if unpacked.is_file() else packed
    try:
        raw = path.read_bytes()
        raw = gzip.decompress(raw) if raw[:2] == b"\x1f\x8b" else raw
        if raw[:3] != b"\0\0\x08":
            raise ValueError("not an IDX file of bytes")
        shape = np.frombuffer(raw, ">u4", count=raw[3], offset=4)
        return np.frombuffer(raw, np.uint8, offset=4 + 4 * raw[3]).reshape(shape)
    except (OSError, EOFError, ValueError, IndexError, zlib.error) as error:
        raise CbmlibError(f"{path} is missing, cut short or not MNIST. {_REFETCH}") from error
