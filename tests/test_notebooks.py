"""Each notebook runs once, in the way that checks most of it.

Caps switch off the assertions that a model has learned, so a notebook runs at the quick scale
unless it is named here. The tests at the end cover the scale that it then misses.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
import timm
import torch
from layouts import write_chexpert, write_cub, write_mimic, write_mnist, write_nih
from safetensors.torch import save_file

from cbmlib.cli.reproduce import find_notebooks
from cbmlib.models import load, predict
from cbmlib.report import paper2, scorecard
from cbmlib.report.tables import read_table
from cbmlib.scales import scale_of
from cbmlib.scorecard import Scorecard
from cbmlib.study import Study
from tools.publish import UNPUBLISHED, cleaned

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parent.parent
INSTALLED = ("02", "03")  # by test_install.py
UNDER_NBVAL = "05"
LONG_TRAINING = "01"  # none of its assertions depends on the number of steps
AT_PAPER_SCALE = {  # with the datasets that each must score
    "04": {"chexpert", "mimic"},
    "08": {"cub-incomplete"},
    "11": {"cub-incomplete-shift", "mnist-shift", "nih-shift"},
}
NUMBERS = {path.name[:2] for path in find_notebooks([])}
CUDA = pytest.param(
    "cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs cuda")
)


def measured(out, number):
    """The metrics and claims of a run, which must have measured whatever it claims."""
    metrics, claims = (read_table(out, name) for name in ("metrics", "claims"))
    (path,) = find_notebooks([number])
    if ".conclude(" in path.read_text("utf-8"):
        assert set(metrics["notebook"]) == {path.stem}
    assert metrics["value"].notna().all() and claims["ours"].notna().all()
    return metrics, claims


@pytest.mark.parametrize("number", sorted(NUMBERS - {*INSTALLED, UNDER_NBVAL, *AT_PAPER_SCALE}))
def test_a_notebook_runs_at_the_quick_scale(number, cli, tmp_path):
    cap = ["-p", "max_steps=20"] if number == LONG_TRAINING else []
    code, printed = cli("reproduce", number, "--seeds", "1", *cap, "--out", tmp_path)
    assert code == 0
    measured(tmp_path, number)
    assert len(printed.out.splitlines()) <= 30


def test_a_notebook_runs_under_nbval(tmp_path):
    """As a copy, so that this project's conftest.py is not needed."""
    notebook = shutil.copy(*find_notebooks([UNDER_NBVAL]), tmp_path)
    command = [sys.executable, "-m", "pytest", "--nbval-lax", "--nbval-current-env", notebook]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout


def test_a_broken_library_fails_a_notebook(tmp_path):
    """Under plain papermill, with the sign of Eq. 14 flipped in a copy of the package."""
    shutil.copytree(ROOT / "cbmlib", tmp_path / "cbmlib")
    source = tmp_path / "cbmlib" / "measures" / "estimators.py"
    right, wrong = "without_r - with_r", "with_r - without_r"
    assert right in source.read_text()
    source.write_text(source.read_text().replace(right, wrong))
    notebook = ROOT / "notebooks" / "01_synthetic_leakage.ipynb"
    command = [sys.executable, "-m", "papermill", notebook, "out.ipynb", "-p", "scale", "quick"]
    variables = os.environ | {"PYTHONPATH": str(tmp_path)}
    run = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert run.returncode != 0
    assert "wrong estimate for" in run.stderr


@pytest.fixture(scope="module")
def generated(tmp_path_factory):
    """Folders in the real datasets' layouts, and the backbones' weights."""
    root = tmp_path_factory.mktemp("generated") / "train" / "data"
    for write in (write_mnist, write_cub, write_chexpert, write_mimic, write_nih):
        write(root)
    for name in ("resnet50", "resnet18"):
        save_file(timm.create_model(name, num_classes=0).state_dict(), root / f"{name}.safetensors")
    yield root
    shutil.rmtree(root)


@pytest.fixture
def real_data(generated, cache, monkeypatch):
    monkeypatch.setenv("CBMLIB_DATA", str(generated))
    yield generated
    shutil.rmtree(cache, ignore_errors=True)  # gigabytes, which pytest would keep


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize("number", AT_PAPER_SCALE)
def test_a_notebook_runs_at_the_paper_scale(number, device, cli, real_data, cache, tmp_path):
    given = ["image_size=32", f"resnet18_weights={real_data}/resnet18.safetensors"]
    if number == "04":
        given = [f"weights={real_data}/resnet50.safetensors"]
    caps = [f"--parameter={cap}" for cap in ("max_steps=2", "max_rows=32", *given)]
    options = ["--scale", "paper", "--seeds", "1", "--device", device, "--out", tmp_path]

    assert cli("reproduce", number, *options, *caps)[0] == 0

    metrics, claims = measured(tmp_path, number)
    assert AT_PAPER_SCALE[number] <= set(metrics["dataset"])
    assert set(metrics["device"]) == {device}
    assert set(metrics["scale"]) == {"capped paper"} and set(claims["verdict"]) <= {"not run"}
    if number == "08":
        fine_tuned = load(next((cache / "models").glob("cub-incomplete-hybrid-cbm-*")))
        assert fine_tuned.spec.settings.backbone.startswith("resnet18")
        executed = nbformat.read(tmp_path / "notebooks" / "08_concept_weights.ipynb", as_version=4)
        assert photographs(executed) and not photographs(cleaned(executed))


def photographs(notebook):
    (cell,) = (cell for cell in notebook.cells if UNPUBLISHED in cell.metadata.get("tags", []))
    return [output for output in cell.outputs if "image/png" in output.get("data", {})]


@pytest.mark.parametrize(("name", "model"), [("mnist", "probcbm"), ("cub", "static-cem-bl")])
def test_the_first_papers_scale_trains_on_a_frozen_resnet_50(name, model, real_data):
    weights = real_data / "resnet50.safetensors"
    scale = scale_of("paper", max_steps=2, max_rows=6, weights=weights)
    study = Study("test", scale=scale, seeds=1)
    data = scale.features(scale.read(name), study.device)
    assert data["test"].x.shape == (6, 2048)
    (trained,) = study.models(data, model)
    assert trained.spec.settings.epochs == 300
    is_right = predict(trained, data["test"].x).labels == data["test"].y
    assert study.run(data, [model])[name, model, "task_accuracy"].mean == is_right.mean()


def test_the_second_papers_scale_fine_tunes_every_model(real_data):
    options = {"max_steps": 1, "image_size": 32, "weights": real_data / "resnet18.safetensors"}
    scale = scale_of("paper", paper=2, **options)
    study = Study("test", scale=scale, seeds=1)
    data = scale.features(scale.read("cub-incomplete"), study.device)
    for model in paper2.ALL_MODELS:
        settings = study.settings(data, model)
        assert settings.backbone.startswith("resnet18") and settings.optimiser == "sgd"
    (built_on_a_black_box,) = study.models(data, "pcbm")
    assert built_on_a_black_box.spec.settings.backbone.startswith("resnet18")


def test_the_quick_scale_has_a_stand_in_for_each_dataset_of_the_scorecard():
    cub, mnist, nih, *_ = scorecard.datasets(Scorecard("test"))
    for data in (cub, mnist, nih):
        assert data.title.startswith("stand-in")
        assert data["shift"].features.shape[1] == data["train"].features.shape[1]
