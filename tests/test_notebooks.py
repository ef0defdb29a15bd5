"""nbval checks every notebook, and each one trains once, with caps.

A notebook with a record must show its committed outputs, and then trains in this process, which
saves starting PyTorch again. The others always train, so their one run is under nbval.
"""

import copy
import linecache
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import matplotlib
import nbformat
import papermill
import pytest
import timm
import torch
from layouts import write_chexpert, write_cub, write_mimic
from safetensors.torch import save_file

from cbmlib import measures
from cbmlib.cli.reproduce import find_notebooks
from cbmlib.models import load
from cbmlib.report.tables import read_table
from cbmlib.study.records import record_path

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parent.parent
NOTEBOOKS = {path.name[:2]: path for path in find_notebooks([])}
RECORDED = [number for number, path in NOTEBOOKS.items() if record_path(path.stem).is_file()]
AT_PAPER_SCALE = ("04", "08")  # one for each paper, on generated files in the datasets' layouts
CAPPED = {"scale": "quick", "seeds": 1, "max_steps": 2, "max_rows": 200}
CUDA = pytest.param(
    "cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs cuda")
)
# IPython runs this as it starts. The kernel's own connections do not pass through Python's sockets.
WITHOUT_NETWORK = """
import sys

def _refuse_the_network(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        raise OSError("A notebook must run without a network.")

sys.addaudithook(_refuse_the_network)
"""


@pytest.fixture
def nbval(tmp_path, cache):
    """Runs nbval with no data, cache or network, in a process of its own that keeps cells in order.

    Returns the numbers of the code cells that failed, and the report.
    """
    startup = tmp_path / "ipython" / "profile_default" / "startup"
    startup.mkdir(parents=True)
    (startup / "without_network.py").write_text(WITHOUT_NETWORK)
    variables = {
        "IPYTHONDIR": str(tmp_path / "ipython"),
        "CBMLIB_OUT": str(tmp_path / "outputs"),
        "CBMLIB_JOBS": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }

    def run(notebook, mode="--nbval"):
        options = ["-p", "nbval.plugin", mode, "--nbval-current-env", "--noconftest", "-rf"]
        command = [sys.executable, "-m", "pytest", *options, "-p", "no:cacheprovider", notebook]
        done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
        assert " passed" in done.stdout, done.stdout + done.stderr
        failed = re.findall(r"^FAILED .*?::Cell (\d+)", done.stdout, re.MULTILINE)
        assert bool(failed) == bool(done.returncode), done.stdout
        return [int(number) for number in failed], done.stdout

    return run


def run_here(number, **parameters):
    """Run a notebook's code in this process, with these parameters."""
    names = {"__name__": "__main__"}
    cells = nbformat.read(NOTEBOOKS[number], as_version=4).cells
    with pytest.MonkeyPatch.context() as patched, matplotlib.rc_context():
        patched.setenv("CBMLIB_JOBS", "1")
        for cell in (cell for cell in cells if cell.cell_type == "code"):
            file = f"<notebook {number}, cell {cell.id}>"
            lines = cell.source.splitlines(keepends=True)
            linecache.cache[file] = len(cell.source), None, lines, file  # as IPython keeps a cell
            exec(compile(cell.source, file, "exec"), names)
            if "parameters" in cell.metadata.get("tags", []):
                assert set(parameters) <= set(names)
                names |= parameters


def measured(out, number):
    """The metrics of a capped run, which must have measured all that it claims, and judged none."""
    metrics, claims = (read_table(out, name) for name in ("metrics", "claims"))
    if "conclude(" in NOTEBOOKS[number].read_text("utf-8"):
        assert set(metrics["notebook"]) == {NOTEBOOKS[number].stem}
    assert metrics["value"].notna().all() and claims["ours"].notna().all()
    assert set(claims["verdict"]) <= {"not run"}
    assert list((out / "figures").glob(f"{number}_*.png"))
    return metrics


@pytest.mark.parametrize("number", RECORDED)
def test_a_recorded_notebook_shows_its_committed_outputs(number, nbval, cache, tmp_path):
    failed, report = nbval(NOTEBOOKS[number])
    assert not failed, report
    assert not list(cache.rglob("*.safetensors"))  # nothing was trained
    shown = read_table(tmp_path / "outputs" / "recorded", "claims")
    committed = read_table(ROOT, "claims").query(f"notebook == '{NOTEBOOKS[number].stem}'")
    assert list(shown["verdict"]) == list(committed["verdict"])
    assert list(shown["ours"]) == pytest.approx(list(committed["ours"]), abs=1e-3, nan_ok=True)


def test_nbval_notices_another_number_or_verdict(nbval, tmp_path):
    """The cell of verdicts is there twice more, each time with one change to its outputs."""
    notebook = nbformat.read(NOTEBOOKS["03"], as_version=4)
    code_cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    (verdicts,) = (cell for cell in code_cells if "conclude(study" in cell.source)
    for name, pattern, replacement in (
        ("number", r"(\.\d) \[", r"\g<1>1 ["),
        ("verdict", r"(\d+) (not reproduced|inconclusive|reproduced)", r"\1 refuted"),
    ):
        changed = copy.deepcopy(verdicts)
        changed.id = name
        shown = changed.outputs[-1].data
        shown["text/plain"] = re.sub(pattern, replacement, shown["text/plain"], count=1)
        notebook.cells.append(changed)
    nbformat.write(notebook, tmp_path / "changed.ipynb")
    failed, report = nbval(tmp_path / "changed.ipynb")
    assert failed == [len(code_cells), len(code_cells) + 1], report
    assert "Cell outputs differ" in report and "caused an exception" not in report


@pytest.mark.parametrize("number", sorted({*NOTEBOOKS} - {*RECORDED}))
def test_a_notebook_without_a_record_trains_under_nbval(number, nbval, tmp_path):
    capped = tmp_path / NOTEBOOKS[number].name
    parameters = CAPPED | {"out": str(tmp_path)}
    papermill.execute_notebook(NOTEBOOKS[number], capped, parameters, prepare_only=True)
    failed, report = nbval(capped, "--nbval-lax")
    assert not failed, report
    measured(tmp_path, number)


@pytest.mark.parametrize("number", sorted({*RECORDED} - {*AT_PAPER_SCALE}))
def test_a_recorded_notebook_also_trains(number, tmp_path):
    run_here(number, **CAPPED, out=tmp_path)
    assert set(measured(tmp_path, number)["scale"]) == {"capped quick"}


def test_a_broken_library_fails_a_notebook(tmp_path, monkeypatch):
    """With the sign of Eq. 14 flipped, the control of notebook 01 stops it."""
    leakage = measures.leakage

    def flipped(*arguments, **options):
        return measures.Sample(-leakage(*arguments, **options).values)

    monkeypatch.setattr(measures, "leakage", flipped)
    with pytest.raises(AssertionError) as raised:
        run_here("01", scale="quick", out=tmp_path)
    assert "planted_leaks" in [entry.name for entry in raised.traceback]


@pytest.fixture
def data_folder(tmp_path, cache, monkeypatch):
    folder = tmp_path / "train" / "data"
    monkeypatch.setenv("CBMLIB_DATA", str(folder))
    yield folder
    for large in (folder, cache):  # pytest would keep them
        shutil.rmtree(large, ignore_errors=True)


def random_weights(name, folder):
    save_file(timm.create_model(name, num_classes=0).state_dict(), folder / f"{name}.safetensors")
    return folder / f"{name}.safetensors"


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_the_first_papers_scale_trains_on_chexpert(device, data_folder, tmp_path):
    write_chexpert(data_folder)
    write_mimic(data_folder)
    parameters = CAPPED | {"scale": "paper", "max_rows": 32, "device": device, "out": tmp_path}
    run_here("04", **parameters, weights=random_weights("resnet50", data_folder))
    metrics = measured(tmp_path, "04")
    assert {"chexpert", "mimic"} <= set(metrics["dataset"])
    assert set(metrics["device"]) == {device} and set(metrics["scale"]) == {"capped paper"}


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_the_second_papers_scale_fine_tunes(device, data_folder, cache, tmp_path):
    write_cub(data_folder)
    parameters = CAPPED | {"scale": "paper", "max_rows": 32, "device": device, "out": tmp_path}
    weights = random_weights("resnet18", data_folder)
    run_here("08", **parameters, image_size=32, resnet18_weights=weights)
    metrics = measured(tmp_path, "08")
    assert set(metrics["device"]) == {device} and set(metrics["scale"]) == {"capped paper"}
    fine_tuned = load(next((cache / "models").glob("cub-incomplete-hybrid-cbm-*")))
    assert fine_tuned.spec.settings.backbone.startswith("resnet18")
    control = metrics.query("model == 'independent-cbm' and metric == 'top5_overlap'")
    assert len(control) == 2 and (control["value"] < 5).all()  # no seed is compared with itself
