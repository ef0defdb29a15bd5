"""Estimators on cases with known leakage: one row of a table for each case and estimator."""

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
from cbmlib.measures import leakage
from cbmlib.study.workers import Task, Workers

ESTIMATORS = ("nested", "predictor", "predictor-converged", "matrix")
CODE = (
    "measures/*.py",
    "auditing/*.py",
    "data/known_leakage.py",
    "data/base.py",
    "data/copies.py",
    "data/coincidences.py",
    "report/trials.py",
)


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
    """The matrix estimate is given less its value on permuted rows, so that 0 means no leak.

    The name "audit" stands for the default audit, with its checks, and adds its `finding`.
    """
    rows = {(trial, name): _stored(trial, name) for trial in trials for name in estimators}
    missing = {trial: [n for n in estimators if not rows[trial, n]] for trial in trials}
    waiting = {trial: names for trial, names in missing.items() if names}
    tasks = [Task(repr(trial), partial(_rows, trial, names)) for trial, names in waiting.items()]
    for trial, found in zip(waiting, Workers.chosen().finish(tasks, "trials"), strict=True):
        rows |= {(trial, row["estimator"]): row for row in found}
    table = pd.DataFrame([rows[trial, name] for trial in trials for name in estimators])
    truth, error = table["truth"], table["estimate"] - table["truth"]
    tolerance = np.maximum(0.02, 0.15 * truth)
    return table.assign(
        error=error,
        found=table["low"] > 0,
        covered=(table["low"] <= truth) & (truth <= table["high"]),
        close=error.abs() <= tolerance,
        oracle_close=(table["oracle"] - truth).abs() <= tolerance,
    )


def _stored(trial: Trial, estimator: str) -> dict[str, Any] | None:
    entry = cache.read(_path(trial, estimator))
    return entry.record["row"] if entry else None


def _rows(trial: Trial, estimators: Sequence[str]) -> list[dict[str, Any]]:
    case, rows = known_case(**asdict(trial)), []
    for estimator in estimators:
        rows.append(asdict(trial) | _measured(case, estimator))
        record = {"row": rows[-1]} | provenance(torch.device("cpu"), trial.seed)
        cache.write(_path(trial, estimator), {}, record)
    return rows


def _path(trial: Trial, estimator: str) -> Path:
    code = cache.code_key(*CODE)
    return cache.entry_path("trials", cache.key_of(trial, estimator, code, cache.versions()))


def _measured(case: KnownCase, estimator: str) -> dict[str, Any]:
    arrays = case.concepts, case.labels, case.representation
    truth = {"truth": case.leakage, "oracle": case.leakage_in_rows, "estimator": estimator}
    if estimator == "audit":
        found = audit(*arrays)
        return truth | vars(found.leakage) | {"finding": found.finding}
    sample = leakage(*arrays, estimator=estimator)
    if estimator == "matrix":
        sample -= leakage(*arrays, estimator="matrix-permuted")
    low, high = sample.interval
    return truth | {"estimate": sample.mean, "low": low, "high": high}
