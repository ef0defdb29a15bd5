"""Joining chunks of rows into one array: in memory if it is small, and else in a mapped file."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from cbmlib.folders import atomic_path

IN_MEMORY = 2**28  # bytes, at most


def joined(chunks: Callable[[], Iterator[np.ndarray]], rows: int, path: Path) -> np.ndarray:
    """`chunks` may be called again. Changing the result never changes the file."""
    rest = chunks()
    first = next(rest)
    parts: Iterator[np.ndarray] = chain([first], rest)
    shape = rows, first.shape[1]
    if rows * first[0].nbytes <= IN_MEMORY:
        return np.concatenate([*parts])
    if path.exists():
        if _holds(path, parts, shape):
            return np.load(path, mmap_mode="c")
        warnings.warn(f"The cache entry {path.name} is damaged, and is joined again.", stacklevel=2)
        parts = chunks()
    for _ in parts:  # the slow pass comes first, so that a kill leaves no huge scratch file
        pass
    # Written, and not mapped: a full disk is then an error, and not a crash.
    with atomic_path(path) as scratch, scratch.open("wb") as file:
        header = {"descr": first.dtype.str, "fortran_order": False, "shape": shape}
        npy.write_array_header_1_0(file, header)
        for part in chunks():
            file.write(part.tobytes())
    return np.load(path, mmap_mode="c")


def _holds(path: Path, parts: Iterable[np.ndarray], shape: tuple[int, int]) -> bool:
    try:
        stored, start = np.load(path, mmap_mode="r"), 0
    except Exception:  # a damaged header is parsed as Python text, which fails in many ways
        return False
    for part in parts:
        if not np.array_equal(stored[start : start + len(part)], part):
            return False
        start += len(part)
    return stored.shape == shape
