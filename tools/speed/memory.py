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
from cbmlib.cli.predictions import explained
from cbmlib.data.base import MAX_CLASSES
from cbmlib.device import small_fits
from cbmlib.measures import leakage
from cbmlib.models import Settings
from cbmlib.study import Study, variant
from cbmlib.training import train

from .generated import labelled, normal
from .timing import Row, compared

IMAGES = 223_000
FEATURES = 2048
CHUNK = 1000  # rows
KERNEL_ROWS = 50_000
EXPLAINED_ROWS = 32


def peaks() -> Iterator[Row]:
    kernel = f"the matrix estimator on {KERNEL_ROWS:,} rows"
    chain = f"one epoch of ChainCBM, and {EXPLAINED_ROWS} explained predictions"
    cases: dict[str, tuple[Callable[[], int], float, str]] = {
        "mapped-epoch-memory": (
            _mapped_epoch,
            2,
            f"one epoch of StaticCEM+BL on {IMAGES:,} generated rows of {FEATURES:,} features, "
            "less the mapped file",
        ),
        "kernel-memory": (partial(_kernel, None), 1.5, kernel),
        "kernel-memory-5-groups": (partial(_kernel, 5), 1.5, f"{kernel}, in five whole groups"),
        "most-classes-memory": (
            partial(_chain_cbm, rows=MAX_CLASSES, concepts=10, classes=MAX_CLASSES),
            3,
            f"{chain}: {MAX_CLASSES:,} classes and rows, and 10 concepts",
        ),
        "concepts-by-classes-memory": (
            partial(_chain_cbm, rows=128, concepts=500, classes=1000),
            3,
            f"{chain}: 1,000 classes, the 500 concepts that they allow, and 128 rows",
        ),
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


@small_fits()
def _chain_cbm(rows: int, concepts: int, classes: int) -> int:
    """Train ChainCBM on so many rows, explain some as `cbmlib predict` does, and return 0."""
    data = labelled(normal(rows, concepts), concepts, classes, held_out=EXPLAINED_ROWS)
    model = train("chain-cbm", data, Settings(epochs=1, hidden=()), device="cpu")
    explained(model, data["test"].x, interventions=np.full_like(data["test"].c, np.nan))
    return 0


def _kernel(groups: int | None) -> int:
    """Run the matrix estimator on rows in so many groups, and return 0, as it maps nothing."""
    data = labelled(normal(KERNEL_ROWS, 64), concepts=4, classes=10, held_out=1)["train"]
    row_groups = None if groups is None else np.arange(KERNEL_ROWS) % groups
    leakage(data.c, data.y, data.features, estimator="matrix", groups=row_groups)
    return 0
