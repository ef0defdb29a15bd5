"""Peak memory, each case in a fresh process. The reference is the limit."""

import multiprocessing
import os
import resource
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from cbmlib.cache import joined
from cbmlib.measures import leakage
from cbmlib.study import Study, variant

from .generated import labelled, normal
from .timing import Row, compared

IMAGES = 223_000
FEATURES = 2048
CHUNK = 1000  # rows
KERNEL_ROWS = 50_000


def peaks() -> Iterator[Row]:
    kernel = f"the matrix estimator on {KERNEL_ROWS:,} rows"
    cases: dict[str, tuple[Callable[[], int], float, str]] = {
        "mapped-epoch-memory": (
            _mapped_epoch,
            2,
            f"one epoch of StaticCEM+BL on {IMAGES:,} generated rows of {FEATURES:,} features, "
            "less the mapped file",
        ),
        "kernel-memory": (partial(_kernel, None), 1.5, kernel),
        "kernel-memory-5-groups": (partial(_kernel, 5), 1.5, f"{kernel}, in five whole groups"),
    }
    for case, (work, limit, note) in cases.items():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            peak = pool.submit(_peak, work).result()
        yield compared(case, np.array([peak]), np.array([limit]), "GB", target=1, note=note)


def _peak(work: Callable[[], int]) -> float:
    """Run `work`, and return the process's peak in GB, less the mapped bytes that it returns."""
    mapped = work()
    unit = 1 if sys.platform == "darwin" else 1024
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit - mapped) / 1e9


def _mapped_epoch() -> int:
    """Join chunks into a mapped file, run a study of one epoch on it, and return its bytes."""

    def chunks() -> Iterator[np.ndarray]:
        return (normal(CHUNK, FEATURES, seed) for seed in range(IMAGES // CHUNK))

    with tempfile.TemporaryDirectory() as folder:
        os.environ["CBMLIB_CACHE"] = folder
        x = joined(chunks, IMAGES, Path(folder, "features.npy"))
        study = Study("memory", scale="standard", seeds=1, device="cpu", out=folder, jobs=1)
        study.run(labelled(x, 13, 2, 5000), [variant("static-cem-bl", epochs=1)])
        return x.nbytes


def _kernel(groups: int | None) -> int:
    """Run the matrix estimator on rows in so many groups, and return 0, as it maps nothing."""
    data = labelled(normal(KERNEL_ROWS, 64), concepts=4, classes=10, held_out=1)["train"]
    row_groups = None if groups is None else np.arange(KERNEL_ROWS) % groups
    leakage(data.c, data.y, data.features, estimator="matrix", groups=row_groups)
    return 0
