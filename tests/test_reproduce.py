"""The runner, on small notebooks of its own."""

import os
import shutil
import signal
import sys
from functools import partial
from pathlib import Path

import nbformat
import pandas as pd
import psutil
import pytest
from grids import entries, wait_until
from nbformat.v4 import new_code_cell, new_notebook
from test_install import commit_all, run

from cbmlib import CbmlibError
from cbmlib.cache import scratch_folder
from cbmlib.environment import output_folder, parse_seeds
from cbmlib.notebook_edits import STAMP, is_replaceable
from cbmlib.study import Study
from tools.publish import publish

ROOT = Path(__file__).parent.parent
SMALL_STUDY = """
import sys
from cbmlib.plotting import panels
from cbmlib.report import claims, outputs, verdicts
from cbmlib.study import Study, variant

assert sys.executable == {python!r}
study = Study("01_small", scale=scale, seeds=seeds, device=device, out=out)
data, model = study.scale.read("xor"), variant("cem", epochs=1)
study.run(data, [model])
outputs.show(study, panels(1)[0], "blank", data)
accuracy = claims.Quantity("xor", model, "task_accuracy")
claim = claims.Claim("Here", "It learns", 1, accuracy, [claims.above(accuracy, 0)], True)
verdicts.conclude(study, [claim])
"""


WITHOUT_TORCH = """
import os, sys, time, pathlib
print("grid, xor:  50%|#####     | 1/2 [00:02<00:02,  2.13s/it]\\rBeware", file=sys.stderr)
pathlib.Path(out, "{name}").write_text(f"{{os.environ['CBMLIB_JOBS']}} {{time.time()}}")
"""
WAITING = """
for _ in range(600):
    if pathlib.Path(out, "{other}").exists():
        break
    time.sleep(0.1)
else:
    raise TimeoutError
"""


def write_notebook(path, source, **metadata):
    parameters = new_code_cell('scale = None\nseeds = None\ndevice = "auto"\nout = None')
    parameters.metadata.tags = ["parameters"]
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    metadata = {"kernelspec": kernel, "cbmlib": metadata}
    nbformat.write(new_notebook(cells=[parameters, new_code_cell(source)], metadata=metadata), path)


def marked(*markers):
    return "".join(f"before\n<!-- {name} -->\nstale\n<!-- /{name} -->\nafter\n" for name in markers)


@pytest.fixture
def clone(tmp_path, monkeypatch):
    """A checkout with one small notebook, and a python3 kernel that is not ours."""
    root = tmp_path / "clone"
    for folder in ("notebooks", "docs", "tools"):
        (root / folder).mkdir(parents=True)
    shutil.copy(ROOT / "tools" / "publish.py", root / "tools")
    write_notebook(root / "notebooks" / "01_small.ipynb", SMALL_STUDY.format(python=sys.executable))
    (root / "README.md").write_text(marked("verdicts"))
    (root / "docs" / "results.md").write_text(marked("claims"))
    for module in ("environment", "cli.reproduce"):
        monkeypatch.setattr(f"cbmlib.{module}.checkout", lambda: root)
    monkeypatch.setenv("CBMLIB_OUT", str(tmp_path / "outputs"))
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
def test_only_a_plain_standard_run_is_published(cli, clone, monkeypatch, options, published):
    """The run is a stand-in that leaves a figure, which publishing copies into the clone."""

    def run_notebooks(notebooks, parameters, out, **workers):
        shutil.copytree(clone / "notebooks", out / "notebooks")
        (out / "figures").mkdir()
        (out / "figures" / "01_new.png").touch()
        return {}

    commit_all(clone)
    monkeypatch.chdir(clone.parent)
    monkeypatch.setattr("cbmlib.reproduce.run_notebooks", run_notebooks)
    monkeypatch.setitem(sys.modules, "tools", None)  # another package may have that name
    assert cli("reproduce", *options)[0] == 0
    assert (clone / "figures" / "01_new.png").exists() == published


def test_a_clone_without_its_publishing_tool_says_so_before_the_run(cli, clone):
    commit_all(clone)
    (clone / "tools" / "publish.py").unlink()
    code, printed = cli("reproduce", "--scale", "standard")
    assert "publish.py is missing" in code and "started" not in printed.err


@pytest.mark.slow
def test_publishing(cli, clone):
    write_notebook(clone / "notebooks" / "00_lesson.ipynb", "print('no metrics')")
    commit_all(clone)
    assert cli("reproduce", "--scale", "standard", "--jobs", "1")[0] == 0
    assert "no metrics\\n" in (clone / "notebooks" / "00_lesson.ipynb").read_text()
    published = nbformat.read(clone / "notebooks" / "01_small.ipynb", as_version=4)
    assert [cell.execution_count for cell in published.cells] == [1, 2]
    assert "papermill" not in str(published) and STAMP not in str(published)
    assert "stderr" not in str(published)
    assert published.metadata.kernelspec.name == "python3"
    assert {path.name for path in (clone / "figures").iterdir()} == {"01_blank.png", "01_blank.pdf"}
    for page, row in (
        ("README.md", "| StaticCEM and Benign Leakage | 1 | 0 | 0 |"),
        ("docs/results.md", "| Here | It learns | 1.00 |"),
    ):
        text = (clone / page).read_text()
        assert row in text and "stale" not in text
        assert text.startswith("before\n") and text.endswith("\nafter\n")

    notebook, out = clone / "notebooks" / "01_small.ipynb", output_folder("standard")
    metrics = out / "results" / "metrics.csv"
    for changed, old, new in ((notebook, "blank", "edited"), (metrics, "standard", "capped")):
        original = changed.read_text()
        changed.write_text(original.replace(old, new))
        commit_all(clone)
        before = contents(clone)
        assert publish([notebook], out, clone) == []
        assert contents(clone) == before
        changed.write_text(original)


DRAWING = """
import pathlib, time
figure = pathlib.Path(out, "figures", "02_plot.png")
figure.parent.mkdir(parents=True, exist_ok=True)
figure.write_text(str(time.time()))
"""
STANDARD = ("reproduce", "02", "--scale", "standard", "--jobs", "1")


@pytest.fixture
def drawn(clone):
    """A committed clone, whose notebook 02 draws another figure in each run."""
    write_notebook(clone / "notebooks" / "02_draws.ipynb", DRAWING)
    (clone / "figures").mkdir()
    (clone / "figures" / "02_plot.png").write_text("committed")
    commit_all(clone)
    return clone


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize("staged", [False, True])
@pytest.mark.parametrize(
    ("name", "old"),
    [
        ("figures/02_plot.png", "committed"),
        ("notebooks/02_draws.ipynb", "time()"),
        ("README.md", "stale"),
        ("docs/results.md", "stale"),
    ],
)
def test_uncommitted_work_stops_a_standard_run_before_it_starts(cli, drawn, name, old, staged):
    edit(drawn / name, old, "mine")
    if staged:
        run("git", "add", name, cwd=drawn)
    code, printed = cli(*STANDARD)
    assert f"uncommitted work in {name}." in code and "started" not in printed.err
    assert "mine" in (drawn / name).read_text()


@pytest.mark.slow
def test_a_clone_is_published_to_again_and_its_other_work_is_kept(cli, drawn):
    edit(drawn / "README.md", "before", "my prose")
    for name in ("02_mine.png", "01_other.png"):
        (drawn / "figures" / name).write_text("mine")
    figures = {"committed"}
    for _ in range(2):  # the second run meets the first one's uncommitted output
        assert cli(*STANDARD)[0] == 0
        figures.add((drawn / "figures" / "02_plot.png").read_text())
    assert len(figures) == 3 and (drawn / "figures" / "02_mine.png").read_text() == "mine"
    assert (drawn / "README.md").read_text().startswith("my prose")

    (drawn / "figures" / "02_plot.png").write_text("retouched")
    assert "uncommitted work in figures/02_plot.png." in cli(*STANDARD)[0]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["02_plot.png", "02_untracked.png"])
def test_work_done_during_a_run_is_kept_and_so_are_the_results(cli, drawn, name):
    mine = drawn / "figures" / name
    meanwhile = f"pathlib.Path({str(mine)!r}).write_text('mine')"
    source = DRAWING.replace("02_plot.png", name) + meanwhile
    write_notebook(drawn / "notebooks" / "02_draws.ipynb", source)
    commit_all(drawn)
    code, _ = cli(*STANDARD)
    assert f"uncommitted work in figures/{name}." in code and mine.read_text() == "mine"
    assert (output_folder("standard") / "figures" / name).exists()


@pytest.mark.slow
def test_a_copy_without_git_is_not_published_to(cli, drawn):
    shutil.rmtree(drawn / ".git")
    before = contents(drawn)
    assert cli(*STANDARD)[0] == 0 and contents(drawn) == before


@pytest.mark.slow
def test_only_an_unedited_notebook_is_replaced(cli, drawn, tmp_path):
    copy = tmp_path / "notebooks" / "02_draws.ipynb"
    arguments = ("reproduce", "02", "--out", tmp_path)
    assert cli("notebooks", copy.parent)[0] == 0
    assert "that it reads" in cli("reproduce", copy, "--out", tmp_path)[0]
    for _ in ("the copy", "the run's own output"):
        unedited = copy.read_text()
        edit(copy, "time()", "time() + 1")
        code, printed = cli(*arguments)
        assert "was edited" in code and "started" not in printed.err
        assert cli("notebooks", copy.parent)[0] == 0 and "time() + 1" in copy.read_text()
        copy.write_text(unedited)
        assert cli(*arguments)[0] == 0


def test_an_earlier_releases_output_is_replaced_unless_it_was_edited(drawn, tmp_path):
    source, output = drawn / "notebooks" / "02_draws.ipynb", tmp_path / "02_draws.ipynb"
    notebook = nbformat.read(source, as_version=4)
    notebook.cells.insert(1, new_code_cell("seeds = 3", metadata={"tags": ["injected-parameters"]}))
    nbformat.write(notebook, output)
    write_notebook(source, "'a later release'")
    commit_all(drawn)
    assert is_replaceable(output, source)
    edit(output, "time()", "time() + 1")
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


@pytest.mark.slow
def test_a_failed_run_fails_the_command_and_costs_no_other_notebook(cli, clone):
    small = clone / "notebooks" / "01_small.ipynb"
    small.write_text(small.read_text().replace("epochs=1", "learning_rate=1e30"))
    write_notebook(clone / "notebooks" / "02_dies.ipynb", "import os; os._exit(1)")
    write_notebook(clone / "notebooks" / "03_next.ipynb", WITHOUT_TORCH.format(name="next"))
    commit_all(clone)
    code, _ = cli("reproduce", "--scale", "standard", "--jobs", "1")
    assert "01_small failed" in code and "cem (learning_rate=1e+30) on xor, seed 4" in code
    assert "The kernel died in 02_dies" in code
    out = output_folder("standard")
    assert "Traceback" in (out / "notebooks" / small.name).read_text()
    assert (out / "next").exists() and not (out / "results").exists()
    assert not (clone / "results").exists()


@pytest.mark.slow
def test_quick_notebooks_run_side_by_side_and_share_the_jobs(cli, clone, tmp_path):
    """Each waits for the other, so they cannot have run in turn."""
    for name, other, seconds in (("02_a", "03_b", 10), ("03_b", "02_a", 30)):
        source = WITHOUT_TORCH.format(name=name) + WAITING.format(other=other)
        write_notebook(clone / "notebooks" / f"{name}.ipynb", source, quick_seconds=seconds)
    before = dict(os.environ)
    code, printed = cli(
        "reproduce", "02", "03", "--jobs", "4", "--device", "cpu", "--out", tmp_path
    )
    assert code == 0 and dict(os.environ) == before
    assert [(tmp_path / name).read_text().split()[0] for name in ("02_a", "03_b")] == ["1", "3"]
    assert "[2/2]" in printed.err and "Beware" in printed.err and "50%" not in printed.err


@pytest.mark.slow
@pytest.mark.parametrize(("scale", "order"), [("quick", "03_b 02_a"), ("paper", "02_a 03_b")])
def test_only_the_quick_scale_starts_with_the_longest(scale, order, cli, clone, tmp_path):
    for name, seconds in (("02_a", 10), ("03_b", 30)):
        source = WITHOUT_TORCH.format(name=name)
        write_notebook(clone / "notebooks" / f"{name}.ipynb", source, quick_seconds=seconds)
    options = ["--scale", scale, "--jobs", "1", "--device", "cpu", "--out", tmp_path]
    assert cli("reproduce", "02", "03", *options)[0] == 0
    first, second = (float((tmp_path / name).read_text().split()[1]) for name in order.split())
    assert first < second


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


@pytest.mark.slow
def test_a_stopped_command_leaves_no_process_and_continues(cli, clone, cache, tmp_path):
    notebook = clone / "notebooks" / "01_small.ipynb"
    notebook.write_text(notebook.read_text().replace("epochs=1", "epochs=5"))
    arguments = ["reproduce", notebook, "--seeds", "20", "--out", tmp_path / "out"]
    # A shell's background job ignores Ctrl-C, and its children would inherit that.
    listen = partial(signal.signal, signal.SIGINT, signal.default_int_handler)

    def stop(how):
        """Once another run has finished. Returns what the command printed."""
        before, errors = len(entries(cache)), tmp_path / "errors"
        words = [sys.executable, "-m", "cbmlib", *arguments, "--jobs", "2"]
        command = psutil.Popen(words, preexec_fn=listen, stderr=errors.open("w"))
        wait_until(lambda: len(entries(cache)) > before)
        family = command.children(recursive=True)
        command.send_signal(how)
        assert command.wait() != 0
        wait_until(lambda: not any(map(is_alive, family)), seconds=60)
        assert len(entries(cache)) < 20, "it was not stopped in time"
        return errors.read_text()

    printed = stop(signal.SIGINT)
    assert "Stopped." in printed and "CellExecutionError" not in printed
    stop(signal.SIGKILL)
    assert list((cache / "scratch").glob("*/data"))

    done = {path: path.stat().st_mtime_ns for path in entries(cache)}
    assert cli(*arguments, "--jobs", "1")[0] == 0
    assert all(path.stat().st_mtime_ns == written for path, written in done.items())
    assert set(pd.read_csv(tmp_path / "out/results/metrics.csv")["seed"]) == set(range(20))
    with scratch_folder():  # as the next grid with workers would make one
        assert not list((cache / "scratch").glob("*/data"))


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
