"""The runner, on small notebooks of its own."""

import os
import shutil
import signal
import sys
from pathlib import Path

import nbformat
import psutil
import pytest
from clones import commit_all, edit, make_clone, write_notebook
from grids import wait_until
from nbformat.v4 import new_code_cell

from cbmlib import CbmlibError
from cbmlib.environment import output_folder, parse_seeds
from cbmlib.notebook_edits import is_replaceable
from cbmlib.study import Study
from cbmlib.study.records import Record, record_path, write_record

ROOT = Path(__file__).parent.parent
NOTING = """
import pathlib, sys, time
assert sys.executable == {python!r}
print("grid, xor:  50%|#####     | 1/2", file=sys.stderr)
pathlib.Path(out).mkdir(parents=True, exist_ok=True)
pathlib.Path(out, "{name}").write_text(f"{{scale}} {{os.environ['CBMLIB_JOBS']}} {{time.time()}}")
"""
WAITING = """
for _ in range(600):
    if pathlib.Path(out, "{other}").exists():
        break
    time.sleep(0.1)
else:
    raise TimeoutError
"""


@pytest.fixture
def clone(tmp_path, monkeypatch):
    return make_clone(tmp_path, monkeypatch)


def write_noting(clone, name, more="", **metadata):
    """A notebook that notes its scale, its jobs and the time in the file `name`."""
    source = NOTING.format(name=name, python=sys.executable) + more
    write_notebook(clone / "notebooks" / f"{name}.ipynb", source, **metadata)


@pytest.fixture
def started(monkeypatch):
    """The parameters of each notebook that the runner starts, by name. None is really run."""
    parameters = {}

    def note(run):
        parameters[run.path.stem] = run.parameters
        return ""

    monkeypatch.setattr("cbmlib.reproduce.NotebookRun.execute", note)
    return parameters


@pytest.mark.slow
def test_a_failed_notebook_fails_the_command_and_costs_no_other(cli, clone):
    write_notebook(clone / "notebooks" / "01_fails.ipynb", "1 / 0")
    write_notebook(clone / "notebooks" / "02_dies.ipynb", "os._exit(1)")
    write_noting(clone, "03_next")
    code, printed = cli("reproduce", "--scale", "paper", "--jobs", "3")
    assert "01_fails failed. ZeroDivisionError" in code and "The kernel died in 02_dies" in code
    out = output_folder("paper")
    assert "Traceback" in (out / "notebooks" / "01_fails.ipynb").read_text()
    assert (out / "03_next").read_text().startswith("paper 3 ")
    assert "01_fails FAILED" in printed.err and "03_next done in" in printed.err
    assert "50%" in printed.err


@pytest.mark.slow
def test_quick_notebooks_run_side_by_side_and_share_the_jobs(cli, clone, tmp_path):
    """Each waits for the other, so they cannot have run in turn."""
    write_noting(clone, "02_a", WAITING.format(other="03_b"), quick_seconds=10)
    write_noting(clone, "03_b", WAITING.format(other="02_a"), quick_seconds=30)
    out = tmp_path / "{braces}"  # papermill takes a path for a format string
    before = dict(os.environ)
    code, printed = cli("reproduce", "--jobs", "4", "--device", "cpu", "--out", out)
    assert code == 0 and dict(os.environ) == before
    assert (out / "02_a").read_text().startswith("quick 1 ")
    assert (out / "03_b").read_text().startswith("quick 3 ")
    assert "50%" not in printed.err


@pytest.mark.parametrize(("scale", "order"), [("quick", "03_b 02_a"), ("paper", "02_a 03_b")])
def test_only_brief_runs_start_with_the_longest(scale, order, cli, clone, started):
    write_noting(clone, "02_a", quick_seconds=10)
    write_noting(clone, "03_b", quick_seconds=30)
    assert cli("reproduce", "--scale", scale, "--jobs", "1", "--device", "cpu")[0] == 0
    assert list(started) == order.split()


def test_a_notebook_gets_only_the_parameters_that_it_declares(cli, clone, started):
    write_noting(clone, "02_a")
    write_noting(clone, "03_b")
    edit(clone / "notebooks" / "03_b.ipynb", "max_steps = None", "")
    assert cli("reproduce", "-p", "max_steps=2")[0] == 0
    assert started["02_a"]["max_steps"] == "2" and "max_steps" not in started["03_b"]


def test_the_recorded_scale_passes_over_notebooks_without_a_record(cli, clone, started):
    write_noting(clone, "00_lesson")
    write_noting(clone, "03_birds", data=["cub"])
    write_record(Record(), record_path("03_birds"))
    code, printed = cli("reproduce", "--scale", "recorded")
    assert code == 0 and list(started) == ["03_birds"]
    assert "no record: 00_lesson." in printed.err
    assert "No run of 00_lesson is recorded" in cli("reproduce", "00", "--scale", "recorded")[0]


@pytest.mark.parametrize(
    ("options", "missing"),
    [
        (["--scale", "standard"], {"nih"}),
        (["--scale", "paper"], {"chexpert", "mimic"}),
        (["--scale", "paper", "-p", "source=nih"], {"nih"}),
        (["--scale", "standard", "-p", "source=chexpert"], {"chexpert", "mimic"}),
    ],
)
def test_the_x_rays_that_are_missing_depend_on_the_scale(cli, tmp_path, options, missing):
    code, _ = cli("reproduce", "04", "--out", tmp_path, *options)
    assert {line.split(":")[0].strip() for line in code.splitlines()[1:-1]} == missing


@pytest.mark.slow
def test_only_an_unedited_notebook_is_replaced(cli, clone, tmp_path):
    write_notebook(clone / "notebooks" / "02_sum.ipynb", "40 + 2")
    copy = tmp_path / "notebooks" / "02_sum.ipynb"
    arguments = ("reproduce", "02", "--out", tmp_path)
    assert cli("notebooks", copy.parent)[0] == 0
    assert "that it reads" in cli("reproduce", copy, "--out", tmp_path)[0]
    for _ in ("the copy", "the run's own output"):
        unedited = copy.read_text()
        edit(copy, "40 + 2", "40 + 3")
        code, printed = cli(*arguments)
        assert "was edited" in code and "started" not in printed.err
        assert cli("notebooks", copy.parent)[0] == 0 and "40 + 3" in copy.read_text()
        copy.write_text(unedited)
        assert cli(*arguments)[0] == 0


def test_an_earlier_releases_output_is_replaced_unless_it_was_edited(clone, tmp_path):
    source, output = clone / "notebooks" / "02_sum.ipynb", tmp_path / "02_sum.ipynb"
    write_notebook(source, "40 + 2")
    commit_all(clone)
    notebook = nbformat.read(source, as_version=4)
    notebook.cells.insert(2, new_code_cell("seeds = 3", metadata={"tags": ["injected-parameters"]}))
    nbformat.write(notebook, output)
    write_notebook(source, "'a later release'")
    commit_all(clone)
    assert is_replaceable(output, source)
    edit(output, "40 + 2", "40 + 3")
    assert not is_replaceable(output, source)


@pytest.mark.slow
def test_an_output_notebook_that_is_edited_during_the_run_is_kept(cli, clone, tmp_path):
    output = tmp_path / "notebooks" / "02_long.ipynb"
    output.parent.mkdir()
    meanwhile = f"open({str(output)!r}, 'w').write('mine'); print(6 * 7)"
    write_notebook(clone / "notebooks" / output.name, meanwhile)
    code, _ = cli("reproduce", "02", "--out", tmp_path)
    (beside,) = output.parent.glob("02_long-*.ipynb")
    assert str(beside) in code and output.read_text() == "mine" and "42" in beside.read_text()


def test_another_clone_is_no_output_folder(cli, tmp_path):
    for name in ("notebooks", "cbmlib/cli"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "pyproject.toml").touch()
    assert "overwrite the committed results" in cli("reproduce", "00", "--out", tmp_path)[0]


def test_among_many_notebooks_the_edited_ones_show_their_numbers(cli, clone, monkeypatch):
    for name in ("02_kept", "03_rerun", "04_edited"):
        write_notebook(clone / "notebooks" / f"{name}.ipynb", "pass")
    commit_all(clone)
    write_notebook(clone / "notebooks" / "03_rerun.ipynb", "pass", only_metadata=True)
    write_notebook(clone / "notebooks" / "04_edited.ipynb", "1")
    write_notebook(clone / "notebooks" / "05_new.ipynb", "pass")
    monkeypatch.setattr("cbmlib.reproduce.run_notebooks", lambda *arguments, **workers: {})
    monkeypatch.setattr(
        "cbmlib.report.summary.closing_lines", lambda out, shipped, finished, shown, ending: shown
    )
    assert cli("reproduce")[1].out.split() == ["04_edited", "05_new"]
    assert cli("reproduce", "02")[1].out.split() == ["02_kept"]


SIGNALLING = """
import pathlib, time
pathlib.Path({note!r}).write_text(str(os.getpid()))
os.kill(os.getppid(), {number})
time.sleep(600)
"""


def has_ended(note):
    """Whether the kernel that wrote its process id to the file `note` is gone."""
    try:
        return psutil.Process(int(note.read_text())).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.slow
def test_ctrl_c_ends_the_kernel_and_starts_no_other(cli, clone, tmp_path):
    source = SIGNALLING.format(note=str(tmp_path / "kernel"), number=int(signal.SIGINT))
    write_notebook(clone / "notebooks" / "01_long.ipynb", source)
    write_noting(clone, "02_next")
    # A shell's background job ignores Ctrl-C.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        code, printed = cli("reproduce", "--scale", "paper")
    finally:
        signal.signal(signal.SIGINT, handler)
    assert code != 0 and has_ended(tmp_path / "kernel")
    assert "Stopped." in printed.err
    assert "02_next" not in printed.err and "FAILED" not in printed.err


@pytest.mark.slow
def test_a_killed_command_leaves_no_kernel(tmp_path):
    source = SIGNALLING.format(note=str(tmp_path / "kernel"), number=int(signal.SIGKILL))
    write_notebook(tmp_path / "long.ipynb", source)
    arguments = ["reproduce", tmp_path / "long.ipynb", "--out", tmp_path / "out"]
    assert psutil.Popen([sys.executable, "-m", "cbmlib", *arguments]).wait() == -signal.SIGKILL
    wait_until(lambda: has_ended(tmp_path / "kernel"), seconds=60)


def test_a_copied_or_damaged_notebook_is_refused(cli, clone):
    write_notebook(clone / "notebooks" / "01_small.ipynb", 'Study("01_small")')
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
        (["--device", "cuda:99"], "auto or cpu"),
        (["--scale", "standard", "--seeds", "5"], "cbmlib data fetch cub"),
        (["--scale", "standard", "--seeds", "5"], "01 09 10."),
    ],
)
def test_a_mistake_fails_before_any_notebook_runs(cli, arguments, message):
    code, printed = cli("reproduce", *arguments)
    assert message in code
    assert "started" not in printed.err


def test_a_cache_that_cannot_be_written_is_named_before_any_work(cli, cache):
    cache.touch()
    code, printed = cli("reproduce", "01")
    assert "set CBMLIB_CACHE to another folder" in code and "started" not in printed.err
    assert "is a file" in cli("cache", "clear")[0]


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
    assert Study("01_any").scale.name == "standard"
    with pytest.raises(CbmlibError, match="cbmlib data fetch cub"):  # never a silent stand-in
        Study("01_any").scale.read("cub")
