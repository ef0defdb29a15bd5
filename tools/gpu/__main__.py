"""Run the CUDA tests, time fine-tuning, fine-tune the second paper's models, and write gpu.csv."""

import argparse
import os
import subprocess
import sys
import traceback
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from joblib import Parallel, delayed

from cbmlib import cache
from cbmlib.data import load
from cbmlib.device import choose_device, provenance
from cbmlib.environment import atomic_path, output_folder
from cbmlib.errors import CbmlibError
from tools.gpu import fine_tuned
from tools.gpu.rates import rates

ROOT = Path(__file__).parents[2]
FORMAT_VERSION = 1
COLUMNS = ["case", "metric", "estimate", "low", "high", "trivial", "target", "seeds", "note"]
CUDA_TESTS = ["tests/test_cuda.py", "tests/test_contract.py", "-k", "cuda", "-q"]
REHEARSAL = {"image_size": 32, "max_steps": 2}
REHEARSAL_ROWS = 32
Rows = list[dict[str, Any]]


def main() -> None:
    options = _parse_options()
    device = choose_device("cpu" if options.rehearse else "cuda")
    out = output_folder("gpu")
    os.environ.setdefault("CBMLIB_CACHE", str(out / "cache"))
    os.environ["CBMLIB_REHEARSAL"] = "1" if options.rehearse else ""  # for tests/test_cuda.py
    table_path = out / "rehearsal.csv" if options.rehearse else ROOT / "results" / "gpu.csv"

    data = load("cub-incomplete")
    if options.rehearse:
        data = data.subsample(REHEARSAL_ROWS)
    caps = REHEARSAL if options.rehearse else {}
    experiment = fine_tuned.Experiment(data, options.weights, device, caps)
    about = {
        "device": provenance(device)["device"],
        "torch": torch.__version__,
        "data": data.title,
        "scale": "capped paper" if options.rehearse else "paper",
        "format_version": FORMAT_VERSION,
    }

    steps = {
        "CUDA tests": partial(_run_module, "CUDA tests", ["pytest", *CUDA_TESTS], needs="pytest"),
        "rates": partial(_time_fine_tuning, experiment),
        "notebook 01": partial(_run_notebook, device, out),
    }
    checks: Rows = []
    for name, step in steps.items():
        checks += _run_once(name, step, about)
        _write_table(table_path, checks, about)

    runs: dict[str, dict[int, fine_tuned.Scores]] = defaultdict(dict)
    jobs = options.jobs or (1 if options.rehearse else 4)
    pool = Parallel(jobs, return_as="generator", batch_size=1)
    outcomes = pool(delayed(_attempt)(experiment.scores, *run) for run in experiment.runs)
    for (model, seed), outcome in zip(experiment.runs, outcomes, strict=True):
        case = f"{model}, seed {seed}"
        if isinstance(outcome, str):
            checks.append(_failure(case, outcome))
        else:
            runs[model][seed] = outcome
            print(f"{case}: accuracy {outcome['task_accuracy'].mean():.1%}", flush=True)
        _write_table(table_path, [*checks, *fine_tuned.summary(experiment, runs)], about)
    print(f"Wrote {table_path}")
    if failed := [row["case"] for row in checks if row["estimate"] == 0]:
        raise CbmlibError(f"These failed: {'; '.join(failed)}. Their output is above.")


def _parse_options() -> argparse.Namespace:
    """Return the command line's options, or stop if this host cannot follow them."""
    parser = argparse.ArgumentParser("make gpu-check ARGS=...", description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="all of it, capped, on the CPU")
    parser.add_argument("--jobs", type=int, help="runs that share the card; 4 by default")
    parser.add_argument(
        "--weights", type=Path, metavar="FILE", help="ResNet-18's, in place of the download"
    )
    options = parser.parse_args()
    if not (options.rehearse or torch.cuda.is_available()):
        raise CbmlibError("PyTorch finds no GPU. To rehearse on the CPU, give ARGS=--rehearse.")
    if options.weights and not options.weights.expanduser().is_file():
        raise CbmlibError(f"There is no file {options.weights}. Give --weights a state dict.")
    return options


def _write_table(path: Path, rows: Rows, about: dict[str, Any]) -> None:
    """Replace the CSV file with these rows. Each entry of `about` becomes a constant column."""
    table = pd.DataFrame(rows, columns=COLUMNS).astype({"seeds": "Int64"}).assign(**about)
    with atomic_path(path) as scratch:
        table.to_csv(scratch, index=False, float_format="%.5g")


def _run_once(name: str, step: Callable[[], Rows], about: dict[str, Any]) -> Rows:
    """Return the step's rows. A step that has passed on this code and card is not repeated."""
    path = cache.entry_path("scores", f"gpu-{cache.key_of(name, about, cache.software_key())}")
    if entry := cache.read(path):
        return entry.record["rows"]
    print(f"{name} ...", flush=True)
    outcome = _attempt(step)
    if isinstance(outcome, str):
        return [_failure(name, outcome)]
    if all(row["estimate"] for row in outcome):
        cache.write(path, {}, {"rows": outcome})
    return outcome


def _attempt(call: Callable[..., Any], *arguments: Any) -> Any:
    """Return the call's value, or else the name of its error, so that the other steps go on."""
    try:
        return call(*arguments)
    except Exception as error:
        traceback.print_exc()
        return type(error).__name__


def _failure(case: str, error_name: str) -> dict[str, Any]:
    """Return the table's row for a step or run that raised an error."""
    return {"case": case, "metric": "passed", "estimate": 0, "note": error_name}


def _time_fine_tuning(experiment: fine_tuned.Experiment) -> Rows:
    """Return rows that compare our images a second with those of other ways to feed the card."""
    settings = experiment.settings["hybrid-cbm"]
    rounds = 1 if experiment.caps else 7
    rows = rates(experiment.data, settings, experiment.weights, experiment.device, rounds)
    return [row | {"metric": "rate_ratio", "estimate": row["ratio"]} for row in rows]


def _run_notebook(device: torch.device, out: Path) -> Rows:
    """Run notebook 01 briefly on the device, and return a row that says whether it passed."""
    options = ["--scale", "quick", "--seeds", 1, "-p", "max_steps=20", "--device", device]
    command = ["cbmlib", "reproduce", "01", *options, "--out", out]
    return _run_module("notebook 01", command, needs="papermill")


def _run_module(case: str, command: list[Any], needs: str) -> Rows:
    """Run `python -m command` if the package it needs is here, and return a row on the outcome."""
    row = {"case": case, "metric": "passed"}
    if not find_spec(needs):
        return [row | {"estimate": None, "note": f"not run: {needs} is not installed"}]
    process = subprocess.run([sys.executable, "-m", *map(str, command)], cwd=ROOT)
    return [row | {"estimate": int(process.returncode == 0)}]


if __name__ == "__main__":
    try:
        main()
    except CbmlibError as error:
        raise SystemExit(str(error)) from None
