"""Estimators on cases with known leakage: one row of a table for each case and estimator."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from cbmlib import cache
from cbmlib.auditing import audit
from cbmlib.data.known_leakage import KnownCase, known_case
from cbmlib.device import provenance
from cbmlib.measures import Estimate, leakage
from cbmlib.study.workers import Task, Workers

ESTIMATORS = ("nested", "predictor", "predictor-converged", "matrix")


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
    """Return a row for each trial and estimator, with the estimate and how it meets the truth.

    The matrix estimate is given less its value on permuted rows, so that 0 means no leak. The
    name "audit" stands for the default audit, with its checks, and adds its `finding`.
    """
    rows = {(trial, name): _stored_row(trial, name) for trial in trials for name in estimators}
    missing = defaultdict(list)
    for (trial, name), row in rows.items():
        if row is None:
            missing[trial].append(name)
    tasks = [Task(repr(trial), partial(_run, trial, names)) for trial, names in missing.items()]
    for trial, new_rows in zip(missing, Workers.chosen().finish(tasks, "trials"), strict=True):
        rows |= {(trial, row["estimator"]): row for row in new_rows}

    table = pd.DataFrame([rows[trial, name] for trial in trials for name in estimators])
    truth = table["truth"]
    error = table["estimate"] - truth
    tolerance = np.maximum(0.02, 0.15 * truth)
    return table.assign(
        error=error,
        found=table["low"] > 0,
        covered=(table["low"] <= truth) & (truth <= table["high"]),
        close=error.abs() <= tolerance,
        oracle_close=(table["oracle"] - truth).abs() <= tolerance,
    )


def _stored_row(trial: Trial, estimator: str) -> dict[str, Any] | None:
    """Return the estimator's row for this trial from the cache, or None if it has not been run."""
    entry = cache.read(_cache_path(trial, estimator))
    return entry.record["row"] if entry else None


def _cache_path(trial: Trial, estimator: str) -> Path:
    """Return the cache entry of one trial and estimator. Its key covers the code of `_run`."""
    return cache.entry_path("trials", cache.key_with_code(trial, estimator, _run, cache.versions()))


def _run(trial: Trial, estimators: Sequence[str]) -> list[dict[str, Any]]:
    """Draw the trial's case, and return each estimator's row. Each row is cached at once."""
    case = known_case(**asdict(trial))
    truth = {"truth": case.leakage, "oracle": case.leakage_in_rows}
    rows = []
    for estimator in estimators:
        row = asdict(trial) | truth | {"estimator": estimator} | _estimate(case, estimator)
        record = {"row": row} | provenance(torch.device("cpu"), trial.seed)
        cache.write(_cache_path(trial, estimator), {}, record)
        rows.append(row)
    return rows


def _estimate(case: KnownCase, estimator: str) -> dict[str, Any]:
    """Return the case's `estimate` with its `low` and `high`, and an audit's `finding`."""
    arrays = case.concepts, case.labels, case.representation
    if estimator == "audit":
        result = audit(*arrays)
        return asdict(result.leakage) | {"finding": result.finding}
    sample = leakage(*arrays, estimator=estimator)
    if estimator == "matrix":
        sample -= leakage(*arrays, estimator="matrix-permuted")
    return asdict(Estimate.of(sample))
