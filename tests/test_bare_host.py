"""A plain checkout, on a host with only the packages that the toolkit needs to train."""

import os
import pkgutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import timm
from layouts import write_cub
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from safetensors.torch import save_file

import cbmlib
from tools.gpu import __main__ as check

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parent.parent
PRESENT = ["torch", "torchvision", "timm", "numpy", "pandas", "scipy", "scikit-learn", "pytest"]
NOT_TOOLKIT = ("report", "study", "scorecard", "reproduce", "publish", "cli")


def with_requirements(names):
    found, waiting = set(), list(names)
    while waiting:
        if (name := canonicalize_name(waiting.pop())) not in found:
            found.add(name)
            needs = map(Requirement, metadata.requires(name) or [])
            waiting += [n.name for n in needs if not n.marker or n.marker.evaluate({"extra": ""})]
    return found


@pytest.fixture
def bare(tmp_path):
    """Runs Python with every other package hidden, in its subprocesses too."""
    kept = with_requirements(PRESENT)
    hidden = [
        module
        for module, owners in metadata.packages_distributions().items()
        if kept.isdisjoint(map(canonicalize_name, owners))
        and module not in {*sys.stdlib_module_names, "cbmlib", "tools", "nvidia"}
    ]
    assert {"matplotlib", "pyarrow", "platformdirs", "IPython", "xgboost"} <= set(hidden)
    hiding = f"import sys; sys.modules.update(dict.fromkeys({hidden}))"
    (tmp_path / "sitecustomize.py").write_text(hiding)
    own = {
        "PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "OMP_NUM_THREADS": "1",
    }
    environment = {k: v for k, v in os.environ.items() if k != "CBMLIB_CACHE"} | own

    def run(*arguments):
        options = {"env": environment | {"CBMLIB_OUT": str(tmp_path)}, "cwd": ROOT, "text": True}
        return subprocess.run(
            [sys.executable, *map(str, arguments)], capture_output=True, **options
        )

    return run


def test_the_toolkit_imports_trains_and_audits(bare):
    modules = [own.name for own in pkgutil.walk_packages(cbmlib.__path__, "cbmlib.")]
    needy = (*NOT_TOOLKIT, "__main__", "widgets", "tables.typed")
    toolkit = [name for name in modules if not name.removeprefix("cbmlib.").startswith(needy)]
    script = f"""
import {", ".join(toolkit)}
dot = cbmlib.data.load("dot").subsample(100)
model = cbmlib.training.train("cem", dot, cbmlib.models.Settings(max_steps=2))
print(cbmlib.audit_model(model, dot, by_concept=False).rows)
"""
    done = bare("-c", script)
    assert (done.returncode, done.stdout) == (0, "100\n"), done.stderr


@pytest.fixture
def weights(tmp_path, monkeypatch):
    """A file of ResNet-18's weights, with a small CUB in the data folder."""
    write_cub(tmp_path / "data")
    monkeypatch.setenv("CBMLIB_DATA", str(tmp_path / "data"))
    save_file(
        timm.create_model("resnet18", num_classes=0).state_dict(), tmp_path / "resnet.safetensors"
    )
    return tmp_path / "resnet.safetensors"


def test_the_gpu_check_passes_its_rehearsal_and_resumes(weights, bare, tmp_path):
    command = "-m", "tools.gpu", "--rehearse", "--weights", weights
    first = bare(*command, "--jobs", 2)
    assert first.returncode == 0, first.stdout + first.stderr
    text = (tmp_path / "gpu" / "rehearsal.csv").read_text()
    table = pd.read_csv(tmp_path / "gpu" / "rehearsal.csv").set_index(["case", "metric"])
    assert set(table["scale"]) == {"capped paper"} and set(table["device"]) == {"cpu"}
    assert table["estimate"]["CUDA tests", "passed"] == 1 and " passed" in first.stdout
    assert table["estimate"]["DataLoader", "rate_ratio"] > 0
    assert table["note"]["notebook 01", "passed"].startswith("not run")
    assert table["seeds"]["hybrid-cbm+lint", "top5_overlap"] == 3
    areas = table["estimate"][:, "intervention_auc"]
    gain = areas["logit-cbm+lint"] - areas["logit-cbm"]
    assert areas["logit-cbm+lint minus without"] == pytest.approx(gain, abs=1e-4)

    stored = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("scores/*")}
    assert bare(*command).returncode == 0 and stored
    assert stored == {path: path.stat().st_mtime_ns for path in tmp_path.rglob("scores/*")}
    assert (tmp_path / "gpu" / "rehearsal.csv").read_text() == text


def test_a_failed_step_or_run_of_the_gpu_check_stops_no_other(
    weights, tmp_path, monkeypatch, cache
):
    def scores(experiment, model, seed):
        if model == "hybrid-cbm":
            raise cbmlib.CbmlibError("It diverged.")
        return {"task_accuracy": np.ones((1, 4)), "head": np.eye(6)}

    monkeypatch.setattr(check.fine_tuned.Experiment, "scores", scores)
    monkeypatch.setattr(check, "rates", lambda *_: 1 / 0)
    monkeypatch.setattr(check, "find_spec", lambda _: None)
    monkeypatch.setattr(sys, "argv", ["gpu-check", "--rehearse", "--weights", str(weights)])
    monkeypatch.setenv("CBMLIB_OUT", str(tmp_path))
    monkeypatch.setenv("CBMLIB_REHEARSAL", "")
    with pytest.raises(cbmlib.CbmlibError, match="These failed: rates; hybrid-cbm, seed 0;"):
        check.main()
    table = pd.read_csv(tmp_path / "gpu" / "rehearsal.csv").set_index(["case", "metric"])
    assert table["note"]["rates", "passed"] == "ZeroDivisionError"
    assert table["seeds"]["logit-cbm", "task_accuracy"] == 3
