"""Running leakage estimators on generated cases with known truth, in parallel and cached.

Leakage is the information, in nats, that a representation has about the label beyond the true
concepts. `known_case` generates a case: concepts, labels and a representation whose leakage is
known. A trial is one such draw. An `Estimate` has the fields `estimate`, `low` and `high`, which
are a mean and its 95% interval.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import torch
from scipy import stats

from cbmlib import cache
from cbmlib.auditing import audit
from cbmlib.data.known_leakage import KnownCase, known_case
from cbmlib.device import provenance
from cbmlib.measures import Estimate, leakage
from cbmlib.study.workers import Task, Workers

Outcome = dict[str, Any]  # of one estimator on one trial: its `row`, and the `seconds` it took


class Trial(NamedTuple):
    """The arguments of `known_case`."""

    family: str
    leakage: float = 0.0
    rows: int = 2000
    classes: int = 2
    concepts: int = 4
    columns: int = 36
    seed: int = 0


def run_trials(trials: Sequence[Trial], estimators: Sequence[str]) -> pd.DataFrame:
    """Return a row for each trial and estimator: the `truth`, and the `estimate` with its interval.

    The matrix estimate is given less its value on permuted rows, so that 0 means no leak. The
    name "audit" stands for the default audit, with its checks, and adds its `finding`.
    """
    paths = {(trial, name): _cache_path(trial, name) for trial in trials for name in estimators}
    outcomes: dict[tuple[Trial, str], Outcome] = {}
    missing = defaultdict(list)
    for (trial, name), path in paths.items():
        if entry := cache.read(path):
            outcomes[trial, name] = entry.record
        else:
            missing[trial].append(name)

    tasks = [Task(repr(trial), partial(_run, trial, names)) for trial, names in missing.items()]
    for trial, by_name in zip(missing, Workers.chosen().finish(tasks, "trials"), strict=True):
        outcomes |= {(trial, name): outcome for name, outcome in by_name.items()}

    for key, path in paths.items():
        cache.note_cost(path, outcomes[key]["seconds"])
    return pd.DataFrame([outcomes[key]["row"] for key in paths])


def share(flags: pd.Series) -> str:
    """Write the share of trials whose flag is true, with its exact 95% interval."""
    low, high = stats.binomtest(int(flags.sum()), len(flags)).proportion_ci()
    return f"{Estimate(flags.mean(), low, high):.0%} of {len(flags)}"


def _cache_path(trial: Trial, estimator: str) -> Path:
    """Return the cache entry of one trial and estimator, whose key covers the code that it runs."""
    code = known_case, _measure_of(estimator)
    return cache.entry_path("trials", cache.key_with_code(trial, estimator, code, cache.versions()))


def _run(trial: Trial, estimators: Sequence[str]) -> dict[str, Outcome]:
    """Draw the trial's case, and return each estimator's outcome. Each is cached at once.

    "truth" is the leakage of the distribution, and "oracle" is what the true probabilities give on
    the rows that were drawn. `provenance` adds the seed, the device and the packages' versions.
    """
    began = time.process_time()  # so the first estimator's time includes the draw
    case = known_case(**trial._asdict())
    truth = {"truth": case.leakage, "oracle": case.leakage_in_rows}
    outcomes = {}
    for estimator in estimators:
        measured = _measure_of(estimator)(case)
        row = trial._asdict() | truth | {"estimator": estimator} | measured
        outcomes[estimator] = {"row": row, "seconds": time.process_time() - began}
        record = outcomes[estimator] | provenance(torch.device("cpu"), trial.seed)
        cache.write(_cache_path(trial, estimator), {}, record)
        began = time.process_time()
    return outcomes


def _measure_of(estimator: str) -> Callable[[KnownCase], dict[str, Any]]:
    """Return the function that measures a case by the estimator of this name."""
    return _audit if estimator == "audit" else partial(_estimate, estimator=estimator)


def _audit(case: KnownCase) -> dict[str, Any]:
    """Return the default audit's `estimate`, `low` and `high`, and its `finding` in one word."""
    result = audit(case.concepts, case.labels, case.representation)
    return asdict(result.leakage) | {"finding": result.finding}


def _estimate(case: KnownCase, estimator: str) -> dict[str, Any]:
    """Return the case's `estimate` with its `low` and `high`.

    "matrix" is above 0 even without a leak, so its value on permuted rows, where there is none, is
    subtracted.
    """
    arrays = case.concepts, case.labels, case.representation
    sample = leakage(*arrays, estimator=estimator)
    if estimator == "matrix":
        sample -= leakage(*arrays, estimator="matrix-permuted")
    return asdict(Estimate.of(sample))
