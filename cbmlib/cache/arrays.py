"""Arrays that may be too large for memory, joined from chunks into a file that is mapped."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from cbmlib.environment import atomic_path

IN_MEMORY = 2**28  # bytes of one array, at most
SIGNATURE = b"a cbmlib cache entry"  # ends an npy file, where NumPy ignores it


def joined(make_chunks: Callable[[], Iterator[np.ndarray]], rows: int, path: Path) -> np.ndarray:
    """Return the chunks as one array: in memory if it is small, and else mapped from `path`.

    `make_chunks` may be called again. Changing the result never changes the file.
    """
    later_chunks = make_chunks()
    first_chunk = next(later_chunks)
    chunks: Iterator[np.ndarray] = chain([first_chunk], later_chunks)
    shape = rows, first_chunk.shape[1]
    if rows * first_chunk[0].nbytes <= IN_MEMORY:
        return np.concatenate(list(chunks))
    if path.exists():
        if _file_holds(path, chunks, shape):
            return np.load(path, mmap_mode="c")
        warnings.warn(f"The cache entry {path.name} is damaged, and is joined again.", stacklevel=2)
        chunks = make_chunks()
    for _ in chunks:  # the slow pass comes first, so that a kill leaves no huge scratch file
        pass
    # Written, and not mapped: a full disk is then an error, and not a crash.
    with atomic_path(path) as scratch, scratch.open("wb") as file:
        header = {"descr": first_chunk.dtype.str, "fortran_order": False, "shape": shape}
        npy.write_array_header_1_0(file, header)
        for chunk in make_chunks():
            file.write(chunk.tobytes())
        file.write(SIGNATURE)
    return np.load(path, mmap_mode="c")


def is_signed(path: Path) -> bool:
    """Return whether the file ends with the signature that `joined` writes."""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - len(SIGNATURE)))
        return file.read() == SIGNATURE


def _file_holds(path: Path, chunks: Iterable[np.ndarray], shape: tuple[int, int]) -> bool:
    """Return whether the file is a whole array of this shape, whose rows are the chunks'."""
    if not is_signed(path):
        return False
    try:
        stored = np.load(path, mmap_mode="r")
    except Exception:  # a damaged header is parsed as Python text, which fails in many ways
        return False
    start = 0
    for chunk in chunks:
        if not np.array_equal(stored[start : start + len(chunk)], chunk):
            return False
        start += len(chunk)
    return stored.shape == shape
