"""Estimators on cases with known leakage: one row of a table for each case and estimator."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from joblib import Parallel, cpu_count, delayed
from tqdm import tqdm

from cbmlib.data.known_leakage import KnownCase, known_case
from cbmlib.folders import atomic_path, cache_folder
from cbmlib.measures import leakage
from cbmlib.runs.cache import code_key
from cbmlib.runs.grid import MAX_WORKERS

ESTIMATORS = ("nested", "predictor", "predictor-converged", "matrix")
CODE = ("measures/**/*.py", "models/information.py", "data/known_leakage.py", "runs/trials.py")


@dataclass(frozen=True)
class Trial:
    """The arguments of `known_case`."""

    family: str
    leakage: float = 0.0
    rows: int = 2000
    classes: int = 2
    concepts: int = 4
    columns: int = 36
    seed: int = 0


def run_trials(trials: Sequence[Trial], estimators: Sequence[str] = ESTIMATORS) -> pd.DataFrame:
    """The matrix estimate is given less its value on permuted rows, so that 0 means no leak."""
    code = code_key(*CODE, but=("between_concepts.py", "field_scores.py", "probes.py"))
    jobs = [delayed(_rows)(trial, estimators, code) for trial in trials]
    finished = Parallel(min(cpu_count(), MAX_WORKERS), batch_size=1, return_as="generator")(jobs)
    table = pd.DataFrame(
        [row for rows in tqdm(finished, "trials", len(jobs), mininterval=2) for row in rows]
    )
    truth, error = table["truth"], table["estimate"] - table["truth"]
    tolerance = np.maximum(0.02, 0.15 * truth)
    return table.assign(
        error=error,
        found=table["low"] > 0,
        covered=(table["low"] <= truth) & (truth <= table["high"]),
        close=error.abs() <= tolerance,
        oracle_close=(table["oracle"] - truth).abs() <= tolerance,
    )


def _rows(trial: Trial, estimators: Sequence[str], code: str) -> list[dict[str, Any]]:
    rows, case = [], None
    for estimator in estimators:
        path = _path(trial, estimator, code)
        try:
            row = json.loads(path.read_bytes())
        except (OSError, ValueError):  # not there yet, or damaged
            case = case or known_case(**asdict(trial))
            row = asdict(trial) | _measured(case, estimator)
            with atomic_path(path) as scratch:
                scratch.write_text(json.dumps(row))
        rows.append(row)
    return rows


def _path(trial: Trial, estimator: str, code: str) -> Path:
    key = hashlib.sha256(repr((trial, estimator, code, str(torch.__version__))).encode())
    return cache_folder() / "trials" / f"{key.hexdigest()[:24]}.json"


def _measured(case: KnownCase, estimator: str) -> dict[str, Any]:
    arrays = case.concepts, case.labels, case.representation
    sample = leakage(*arrays, estimator=estimator)
    if estimator == "matrix":
        sample -= leakage(*arrays, estimator="matrix-permuted")
    low, high = sample.interval
    truth = {"truth": case.leakage, "oracle": case.leakage_in_rows}
    return truth | {"estimator": estimator, "estimate": sample.mean, "low": low, "high": high}
