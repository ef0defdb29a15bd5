"""Training and scoring every variant with every seed, in parallel on the CPU."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from joblib import Parallel, cpu_count, delayed
from tqdm import tqdm

from cbmlib.data import ConceptData, Images
from cbmlib.measures import Sample
from cbmlib.models import ConceptModel, Settings
from cbmlib.runs.cache import data_key, trained
from cbmlib.runs.evaluate import Scores
from cbmlib.runs.results import Variant

MAX_WORKERS = 8
MEMORY_FOR_COPIES = 4e9  # bytes; each worker holds the training features once
Scorer = Callable[[ConceptModel, ConceptData], Scores]


def run_grid(
    data: ConceptData,
    grid: dict[Variant, Settings],
    seeds: list[int],
    device: torch.device,
    score: Scorer,
    weights: str | Path | None = None,
) -> dict[tuple[str, Variant, str], Sample]:
    key, samples = data_key(data, weights), {}
    jobs = [
        delayed(_run)(score, variant.recipe, data, key, settings, seed, device, weights)
        for variant, settings in grid.items()
        for seed in seeds
    ]
    finished = iter(in_parallel(jobs, data, device))
    for variant in grid:
        runs = [next(finished) for _ in seeds]
        for (dataset, metric), first in runs[0].items():
            values = np.vstack([run[dataset, metric].values for run in runs])
            samples[dataset, variant, metric] = Sample(values, first.patients)
    return samples


def in_parallel(jobs: list[Any], data: ConceptData, device: torch.device) -> list[Any]:
    """Run joblib's delayed calls in order. An accelerator or a backbone takes one at a time."""
    x, workers = data["train"].x, 1
    if device.type == "cpu" and not isinstance(x, Images):
        workers = max(1, min(cpu_count(), MAX_WORKERS, int(MEMORY_FOR_COPIES // x.nbytes)))
    finished: Iterable[Any] = Parallel(workers, batch_size=1, return_as="generator")(jobs)
    return list(tqdm(finished, f"runs, {data.name}", len(jobs), mininterval=2))


def _run(score: Scorer, model: str, data: ConceptData, *training: Any) -> Scores:
    return score(trained(model, data, *training), data)
