"""The runner, and the real notebooks at the capped paper scale."""

import shutil
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import nbformat
import pandas as pd
import psutil
import pytest
import timm
import torch
from grids import entries, wait_until
from layouts import write_chexpert, write_cub, write_mimic, write_mnist, write_nih
from nbformat.v4 import new_code_cell, new_notebook
from safetensors.torch import save_file

from cbmlib import CbmlibError
from cbmlib.folders import output_folder
from cbmlib.models import load
from cbmlib.options import parse_seeds
from cbmlib.publish import UNPUBLISHED, cleaned, publish
from cbmlib.study import Study

ROOT = Path(__file__).parent.parent
SMALL_STUDY = """
import sys
from cbmlib.report import claims, figures
from cbmlib.study import Study, variant

assert sys.executable == {python!r}
study = Study("01_small", scale=scale, seeds=seeds, device=device, out=out)
data, model = study.read("xor"), variant("cem", epochs=1)
study.run(data, [model])
study.show(figures.panels(1)[0], "blank", data)
accuracy = claims.Quantity("xor", model, "task_accuracy")
study.conclude([claims.Claim("Here", "It learns", 1, accuracy, [claims.above(accuracy, 0)], True)])
"""


CUDA = pytest.param(
    "cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs cuda")
)


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_the_paper_scale_runs_on_generated_folders(device, cli, tmp_path, monkeypatch):
    root, out = tmp_path / "train" / "data", tmp_path / "out"
    for write in (write_mnist, write_cub, write_chexpert, write_mimic, write_nih):
        write(root)
    monkeypatch.setenv("CBMLIB_DATA", str(root))
    options = ["--scale", "paper", "--seeds", "1", "--device", device, "--out", out]
    caps = ["-p", "max_steps=2", "-p", "max_rows=32", "-p", "image_size=32"]
    for parameter, backbone in (("weights", "resnet50"), ("resnet18_weights", "resnet18")):
        weights = tmp_path / f"{backbone}.safetensors"
        save_file(timm.create_model(backbone, num_classes=0).state_dict(), weights)
        caps += ["-p", f"{parameter}={weights}"]
    monkeypatch.setenv("CBMLIB_CACHE", str(tmp_path / "cache"))

    code, printed = cli("reproduce", *options, *caps)

    assert code == 0
    assert f"Outputs: {out}" in printed.out
    metrics, claims = (
        pd.read_csv(out / "results" / f"{name}.csv") for name in ("metrics", "claims")
    )
    assert set(metrics["notebook"]) == {path.stem for path in (ROOT / "notebooks").glob("*.ipynb")}
    assert {"mnist-shift", "cub", "cub-incomplete", "chexpert", "mimic"} <= set(metrics["dataset"])
    assert metrics["value"].notna().all()
    assert set(metrics["device"]) == {device}
    assert claims["ours"].notna().all()  # CheXpert's and MIMIC's rows too
    assert set(claims["verdict"]) == {"not run"}
    assert set(claims["scale"]) == {"capped paper"}
    fine_tuned = load(next((tmp_path / "cache" / "models").glob("cub-incomplete-pcbm-*")))
    assert fine_tuned.spec.settings.backbone.startswith("resnet18")
    shutil.rmtree(tmp_path / "cache")  # gigabytes, which pytest would keep

    def photographs(notebook):
        (cell,) = (cell for cell in notebook.cells if UNPUBLISHED in cell.metadata.get("tags", []))
        return [output for output in cell.outputs if "image/png" in output.get("data", {})]

    executed = nbformat.read(out / "notebooks" / "08_concept_weights.ipynb", as_version=4)
    assert photographs(executed)
    assert not photographs(cleaned(executed))


@pytest.fixture
def clone(tmp_path, monkeypatch):
    """A checkout with one small notebook, and a python3 kernel that is not ours."""
    root = tmp_path / "clone"
    (root / "notebooks").mkdir(parents=True)
    parameters = new_code_cell('scale = None\nseeds = None\ndevice = "auto"\nout = None')
    parameters.metadata.tags = ["parameters"]
    body = new_code_cell(SMALL_STUDY.format(python=sys.executable))
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    notebook = new_notebook(cells=[parameters, body], metadata={"kernelspec": kernel})
    nbformat.write(notebook, root / "notebooks" / "01_small.ipynb")
    (root / "README.md").write_text("before\n<!-- claims -->\nstale\n<!-- /claims -->\nafter\n")
    for module in ("cli.reproduce", "shipped"):
        monkeypatch.setattr(f"cbmlib.{module}.checkout", lambda: root)
    other = tmp_path / "jupyter" / "kernels" / "python3" / "kernel.json"
    other.parent.mkdir(parents=True)
    other.write_text('{"argv": ["false"], "display_name": "other", "language": "python"}')
    monkeypatch.setenv("JUPYTER_PATH", str(tmp_path / "jupyter"))
    return root


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("options", "published"),
    [
        (["--scale", "standard"], True),
        ([], False),
        (["--scale", "paper"], False),
        (["--scale", "standard", "--seeds", "3"], False),
        (["--scale", "standard", "--out", "elsewhere"], False),
        (["--scale", "standard", "-p", "max_steps=3"], False),
    ],
)
def test_only_a_plain_standard_run_is_published(cli, monkeypatch, options, published):
    calls = []
    monkeypatch.setattr("cbmlib.reproduce.run_notebooks", lambda *arguments: {})
    monkeypatch.setattr("cbmlib.publish.publish", lambda *arguments: calls.append(arguments))
    assert cli("reproduce", *options)[0] == 0
    assert bool(calls) == published


def test_publishing(cli, clone):
    assert cli("reproduce", "--scale", "standard")[0] == 0
    published = nbformat.read(clone / "notebooks" / "01_small.ipynb", as_version=4)
    assert [cell.execution_count for cell in published.cells] == [1, 2]
    assert "papermill" not in str(published)
    assert "stderr" not in str(published)
    assert published.metadata.kernelspec.name == "python3"
    assert {path.name for path in (clone / "figures").iterdir()} == {"01_blank.png", "01_blank.pdf"}
    readme = (clone / "README.md").read_text()
    assert "| Here | It learns | 1.00 |" in readme
    assert "stale" not in readme
    assert readme.startswith("before\n") and readme.endswith("\nafter\n")

    notebook, out = clone / "notebooks" / "01_small.ipynb", output_folder("standard")
    metrics = out / "results" / "metrics.csv"
    for changed, old, new in ((notebook, "blank", "edited"), (metrics, "standard", "capped")):
        original = changed.read_text()
        changed.write_text(original.replace(old, new))
        before = contents(clone)
        assert publish([notebook], out, clone) == []
        assert contents(clone) == before
        changed.write_text(original)


def test_a_failed_run_fails_the_command_and_costs_no_other_notebook(cli, clone, monkeypatch):
    monkeypatch.setenv("CBMLIB_OUT", str(clone / "outputs"))
    small = clone / "notebooks" / "01_small.ipynb"
    (clone / "notebooks" / "02_next.ipynb").write_text(
        small.read_text().replace("01_small", "02_next")
    )
    small.write_text(small.read_text().replace("epochs=1", "learning_rate=1e30"))
    code, _ = cli("reproduce", "--scale", "standard", "--jobs", "1")
    assert "01_small failed" in code and "cem (learning_rate=1e+30) on xor, seed 4" in code
    assert set(pd.read_csv(clone / "outputs/standard/results/metrics.csv")["notebook"]) == {
        "02_next"
    }
    assert not (clone / "results").exists()


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_command_leaves_no_process_and_continues(how, cli, clone, cache, tmp_path):
    notebook = clone / "notebooks" / "01_small.ipynb"
    notebook.write_text(notebook.read_text().replace("epochs=1", "epochs=5"))
    arguments = ["reproduce", notebook, "--seeds", "6", "--jobs", "2", "--out", tmp_path / "out"]
    errors = tmp_path / "errors"
    # A shell's background job ignores Ctrl-C, and its children would inherit that.
    listen = partial(signal.signal, signal.SIGINT, signal.default_int_handler)
    command = psutil.Popen(
        [sys.executable, "-m", "cbmlib", *arguments], preexec_fn=listen, stderr=errors.open("w")
    )
    wait_until(lambda: entries(cache))
    family = command.children(recursive=True)
    command.send_signal(how)
    assert command.wait() != 0
    wait_until(lambda: not any(map(is_alive, family)), seconds=60)
    if how == signal.SIGINT:
        assert "Stopped." in errors.read_text() and "CellExecutionError" not in errors.read_text()
    done = {path: path.stat().st_mtime_ns for path in entries(cache)}

    assert cli(*arguments)[0] == 0
    assert all(path.stat().st_mtime_ns == written for path, written in done.items())
    assert set(pd.read_csv(tmp_path / "out/results/metrics.csv")["seed"]) == set(range(6))
    assert not list((cache / "scratch").glob("*/data")) or len(done) == 6


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_copied_or_damaged_notebook_is_refused(cli, clone):
    copy = Path(shutil.copy(clone / "notebooks/01_small.ipynb", clone / "notebooks/06_mine.ipynb"))
    assert "Change the name in Study(...) to '06_mine'" in cli("reproduce")[0]
    copy.write_text("<<<<<<< HEAD")
    assert "06_mine.ipynb is not a valid notebook" in cli("reproduce")[0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["99"], "Unknown notebook '99'"),
        (["--scale", "standrad"], "Did you mean 'standard'"),
        (["--seeds", "many"], "seeds must be"),
        (["--device", "tpu"], "Unknown device"),
        (["-p", "max_step=2"], "Did you mean 'max_steps'"),
        (["01", "-p", "source=chexpert"], "Unknown parameter 'source'"),
        (["--out", ROOT], "overwrite the committed results"),
        (["-p", "weights=absent.pth"], "no file absent.pth"),
        (["-p", "resnet18_weights=absent.pth"], "no file absent.pth"),
        (["-p", "image_size=large"], "image_size must be"),
        (["--jobs", "0"], "jobs must be a whole number"),
        (["--jobs", "2", "--scheduler", "unused"], "not both"),
        (["--device", "cuda:99"], "finds no device 'cuda:99'"),
        (["--scale", "standard"], "cbmlib data fetch cub"),
        (["--scale", "standard"], "can run now: 01 09 10."),
    ],
)
def test_a_mistake_fails_before_any_notebook_runs(cli, arguments, message):
    code, printed = cli("reproduce", *arguments)
    assert message in code
    assert "[1/" not in printed.err


def test_a_cache_that_cannot_be_written_is_named_before_any_work(cli, cache):
    cache.touch()
    code, printed = cli("reproduce", "01")
    assert "set CBMLIB_CACHE to another folder" in code and "[1/" not in printed.err
    assert "is a file" in cli("cache", "clear")[0]


def test_a_broken_library_fails_a_notebook(tmp_path):
    """Under plain papermill, with the sign of Eq. 14 flipped in a copy of the package."""
    shutil.copytree(ROOT / "cbmlib", tmp_path / "cbmlib")
    predictor = tmp_path / "cbmlib" / "measures" / "predictor.py"
    predictor.write_text(predictor.read_text().replace("return functional.", "return -functional."))
    notebook = ROOT / "notebooks" / "01_synthetic_leakage.ipynb"
    command = [sys.executable, "-m", "papermill", notebook, "out.ipynb", "-p", "scale", "quick"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode != 0
    assert "wrong estimate for" in run.stderr


@pytest.mark.parametrize(
    ("given", "seeds"),
    [(2, [0, 1]), ("2", [0, 1]), ("7,3", [7, 3]), ("[4, 5]", [4, 5]), ([4], [4]), ("4,", [4])],
)
def test_seeds_arrive_in_many_forms(given, seeds):
    assert parse_seeds(given) == seeds


@pytest.mark.parametrize("given", [0, -1, 1.5, True, "1,1", "", []])
def test_bad_seeds_are_refused(given):
    with pytest.raises(CbmlibError, match="seeds must be"):
        parse_seeds(given)


def test_the_default_scale_comes_from_the_environment(monkeypatch):
    monkeypatch.setenv("CBMLIB_SCALE", "standard")
    assert Study("01_any").scale_name == "standard"
    with pytest.raises(CbmlibError, match="cbmlib data fetch cub"):  # never a silent stand-in
        Study("01_any").read("cub")
