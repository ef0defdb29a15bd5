"""Run the CUDA tests, time fine-tuning, fine-tune the second paper's models, and write gpu.csv."""

import argparse
import os
import subprocess
import sys
import traceback
from collections import defaultdict
from collections.abc import Callable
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
from cbmlib.training.checkpoints import data_key
from tools.gpu import fine_tuned, pack
from tools.gpu.rates import rates

ROOT = Path(__file__).parents[2]
FORMAT_VERSION = 1
COLUMNS = ["case", "metric", "estimate", "low", "high", "trivial", "target", "seeds", "note"]
REHEARSAL = {"image_size": 32, "max_steps": 2}
REHEARSAL_ROWS = 32
Rows = list[dict[str, Any]]


def main() -> None:
    parser = argparse.ArgumentParser("make gpu-check ARGS=...", description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="all of it, capped, on the CPU")
    parser.add_argument("--jobs", type=int, help="runs that share the card; 4 by default")
    parser.add_argument("--pack", type=Path, default=pack.FOLDER, help="from `make gpu-pack`")
    options = parser.parse_args()
    if not (options.rehearse or torch.cuda.is_available()):
        raise CbmlibError("PyTorch finds no GPU. To rehearse on the CPU, give ARGS=--rehearse.")
    device, out = choose_device("cpu" if options.rehearse else "cuda"), output_folder("gpu")
    os.environ.setdefault("CBMLIB_CACHE", str(out / "cache"))
    os.environ["CBMLIB_REHEARSAL"] = "1" * options.rehearse  # for tests/test_cuda.py
    table = out / "rehearsal.csv" if options.rehearse else ROOT / "results" / "gpu.csv"

    root = pack.unpacked(options.pack)
    data, weights = load("cub-incomplete", root), root and root / pack.WEIGHTS
    data = data.subsample(REHEARSAL_ROWS) if options.rehearse else data
    caps = REHEARSAL if options.rehearse else {}
    experiment = fine_tuned.Experiment(data, data_key(data, weights), weights, device, caps)
    about = {"device": provenance(device)["device"], "torch": torch.__version__, "data": data.title}
    about |= {"scale": "capped paper" if caps else "paper", "format_version": FORMAT_VERSION}

    def write(rows: Rows) -> None:
        with atomic_path(table) as scratch:
            found = pd.DataFrame(rows, columns=COLUMNS).astype({"seeds": "Int64"}).assign(**about)
            found.to_csv(scratch, index=False, float_format="%.5g")

    def timed() -> Rows:
        found = rates(data, experiment.settings("hybrid-cbm"), weights, device, 1 if caps else 7)
        return [row | {"metric": "rate_ratio", "estimate": row["ratio"]} for row in found]

    tests = ["tests/test_cuda.py", "tests/test_contract.py", "-k", "cuda", "-q"]
    notebook = [ROOT / "notebooks" / "01_synthetic_leakage.ipynb", out / "01.ipynb"]
    for name, value in {"device": device, "seeds": 1, "max_steps": 20, "out": out}.items():
        notebook += ["-p", name, value]  # type: ignore[list-item]
    steps: dict[str, Callable[[], Rows]] = {
        "CUDA tests": lambda: _passes("CUDA tests", "pytest", tests),
        "rates": timed,
        "notebook 01": lambda: _passes("notebook 01", "papermill", notebook),
    }
    checks: Rows = []
    for name, step in steps.items():
        checks += _once(name, step, about)
        write(checks)

    runs: dict[str, dict[int, fine_tuned.Scores]] = defaultdict(dict)
    pool = Parallel(options.jobs or (1 if caps else 4), return_as="generator", batch_size=1)
    outcomes = pool(delayed(_attempt)(experiment.scores, *run) for run in fine_tuned.RUNS)
    for (model, _, seed), scores in zip(fine_tuned.RUNS, outcomes, strict=True):
        case = f"{model}, seed {seed}"
        if isinstance(scores, str):
            checks += _failed(case, scores)
        else:
            runs[model][seed] = scores
            print(f"{case}: accuracy {scores['task_accuracy'].mean():.1%}", flush=True)
        write([*checks, *fine_tuned.summary(data, runs)])
    print(f"Wrote {table}")
    if failed := [row["case"] for row in checks if row["estimate"] == 0]:
        raise CbmlibError(f"These failed: {'; '.join(failed)}. Their output is above.")


def _once(name: str, step: Callable[[], Rows], about: dict[str, Any]) -> Rows:
    """A step that has passed on this code and card is not repeated."""
    path = cache.entry_path("scores", f"gpu-{cache.key_of(name, about, cache.software_key())}")
    if entry := cache.read(path):
        return entry.record["rows"]
    print(f"{name} ...", flush=True)
    if isinstance(rows := _attempt(step), str):
        return _failed(name, rows)
    if all(row["estimate"] for row in rows):
        cache.write(path, {}, {"rows": rows})
    return rows


def _attempt(call: Callable[..., Any], *arguments: Any) -> Any:
    """Its value, or else the name of its error. One failure must not cost the card's minutes."""
    try:
        return call(*arguments)
    except Exception as error:
        traceback.print_exc()
        return type(error).__name__


def _failed(case: str, error: str) -> Rows:
    return [{"case": case, "metric": "passed", "estimate": 0, "note": error}]


def _passes(case: str, module: str, arguments: list[Any]) -> Rows:
    row = {"case": case, "metric": "passed"}
    if not find_spec(module):
        return [row | {"estimate": None, "note": f"not run: {module} is not installed"}]
    done = subprocess.run([sys.executable, "-m", module, *map(str, arguments)], cwd=ROOT)
    return [row | {"estimate": int(done.returncode == 0)}]


if __name__ == "__main__":
    try:
        main()
    except CbmlibError as error:
        raise SystemExit(str(error)) from None
