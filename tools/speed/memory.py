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
from .timing import Row

IMAGES, FEATURES, CHUNK, KERNEL_ROWS = 223_000, 2048, 1000, 50_000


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
        row = {"case": case, "ours": peak, "reference": limit, "ratio": limit / peak}
        yield row | {
            "low": None,
            "high": None,
            "unit": "GB",
            "target": 1,
            "met": peak < limit,
            "rounds": 1,
            "note": note,
        }


def _peak(work: Callable[[], int]) -> float:
    """In GB, with the interpreter and PyTorch. `work` returns the bytes that it mapped."""
    mapped = work()
    unit = 1 if sys.platform == "darwin" else 1024
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit - mapped) / 1e9


def _mapped_epoch() -> int:
    """From chunks to the mapped file, and through a study's keys, training and scores."""

    def chunks() -> Iterator[np.ndarray]:
        return (normal(CHUNK, FEATURES, seed) for seed in range(IMAGES // CHUNK))

    with tempfile.TemporaryDirectory() as folder:
        os.environ["CBMLIB_CACHE"] = folder
        x = joined(chunks, IMAGES, Path(folder, "features.npy"))
        study = Study("memory", scale="standard", seeds=1, device="cpu", out=folder, jobs=1)
        study.run(labelled(x, 13, 2, 5000), [variant("static-cem-bl", epochs=1)])
        return x.nbytes


def _kernel(groups: int | None) -> int:
    data = labelled(normal(KERNEL_ROWS, 64), 4, 10, 1)["train"]
    units = None if groups is None else np.arange(KERNEL_ROWS) % groups
    leakage(data.c, data.y, data.features, estimator="matrix", groups=units)
    return 0
