"""Publishing, in a small clone whose notebooks copy files where real ones would train."""

import shutil
import sys
from pathlib import Path

import nbformat
import pytest
from clones import commit_all, edit, make_clone, run, write_notebook
from nbformat.v4 import new_code_cell, new_notebook, new_output

from cbmlib import CbmlibError
from cbmlib.environment import output_folder
from cbmlib.report import tables
from cbmlib.study.records import Entry, Record, record_path, write_record
from tools import publish

ROOT = Path(__file__).parent.parent
STANDARD = ("reproduce", "02", "--scale", "standard")
COPYING = """
import pathlib, shutil, time
shutil.copytree({prepared!r}, out, dirs_exist_ok=True)
pathlib.Path(out, "figures").mkdir(exist_ok=True)
pathlib.Path(out, "figures", "{number}_plot.png").write_text(f"{{scale}} {{time.time()}}")
print("shown at", scale)
"""


def marked(*markers):
    return "".join(f"before\n<!-- {name} -->\nstale\n<!-- /{name} -->\nafter\n" for name in markers)


def add_notebook(clone, name, more="", scale="standard", seconds=None):
    """A notebook whose run leaves a figure, a record, and one claim and one metric."""
    prepared = clone.parent / "prepared" / name
    claims = tables.read_table(ROOT, "claims").query("headline and verdict == 'reproduced'")
    claim = claims.head(1).assign(claim=f"The claim of {name}")
    tables.update_table(prepared, "claims", name, claim)
    metric = claim[["dataset", "data"]].assign(model="cem", seed=0, metric="task_accuracy")
    tables.update_table(prepared, "metrics", name, metric.assign(value=1, scale=scale))
    record = Record({"entry": Entry(seconds=seconds or {"own": 120})}, {"commit": "abc1234"})
    write_record(record, record_path(name, prepared))
    source = COPYING.format(prepared=str(prepared), number=name[:2]) + more
    write_notebook(clone / "notebooks" / f"{name}.ipynb", source)
    return record


@pytest.fixture
def clone(tmp_path, monkeypatch):
    """A committed clone, whose notebook 02 draws another figure in each run."""
    root = make_clone(tmp_path, monkeypatch)
    for folder in ("docs", "tools", "figures"):
        (root / folder).mkdir()
    shutil.copy(ROOT / "tools" / "publish.py", root / "tools")
    shutil.copy(ROOT / ".gitignore", root)
    (root / "README.md").write_text(marked("verdicts"))
    (root / "docs" / "results.md").write_text(marked("claims"))
    (root / "docs" / "running.md").write_text(marked("times"))
    add_notebook(root, "02_draws")
    for name in ("02_plot.png", "02_stale.png"):
        (root / "figures" / name).write_text("committed")
    commit_all(root)
    return root


@pytest.fixture
def tool(monkeypatch):
    """Run `python -m tools.publish` in this process."""

    def run_tool(*arguments):
        monkeypatch.setattr(sys, "argv", ["publish", *arguments])
        publish.main()

    return run_tool


def changed(clone):
    status = run("git", "status", "--porcelain", "--untracked-files=all", cwd=clone)
    return {line[3:] for line in status.splitlines()}


@pytest.mark.slow
def test_a_standard_run_is_published_from_its_record(cli, clone):
    edit(clone / "README.md", "before", "my prose")
    for name in ("02_mine.png", "01_other.png"):
        (clone / "figures" / name).write_text("mine")
    figures = set()
    for _ in range(2):  # the second run meets the first one's uncommitted output
        assert cli(*STANDARD)[0] == 0
        figures.add((clone / "figures" / "02_plot.png").read_text())
    assert [figure.split()[0] for figure in figures] == ["recorded", "recorded"]
    kept = {path.name for path in (clone / "figures").iterdir()}
    assert kept == {"02_plot.png", "02_mine.png", "01_other.png"}
    assert record_path("02_draws", clone).is_file()

    notebook = nbformat.read(clone / "notebooks" / "02_draws.ipynb", as_version=4)
    opening, parameters, last = notebook.cells
    assert "1 reproduced |\n\n<!-- /verdicts -->" in opening.source
    assert (parameters.execution_count, last.execution_count) == (1, 2)
    assert last.outputs[0].text == "shown at recorded\n"
    assert set(notebook.metadata) == {"cbmlib", "kernelspec", "language_info"}
    assert notebook.metadata.kernelspec.display_name == "Python 3 (ipykernel)"
    assert (opening.metadata, parameters.metadata) == ({}, {"tags": ["parameters"]})
    for page, start, row in (
        ("README.md", "my prose", "| StaticCEM and Benign Leakage | 1 | 0 | 0 |"),
        ("docs/results.md", "before", "| The claim of 02_draws |"),
        ("docs/running.md", "before", "| 2 | `abc1234` |"),
    ):
        text = (clone / page).read_text()
        assert row in text and "stale" not in text
        assert text.startswith(start) and text.endswith("\nafter\n")

    (clone / "figures" / "02_plot.png").write_text("retouched")
    assert "uncommitted work in figures/02_plot.png." in cli(*STANDARD)[0]


@pytest.mark.slow
def test_the_order_of_publishing_does_not_matter(clone, tool):
    seconds = {"02_draws": {"shared": 600, "own": 60}, "03_more": {"shared": 600, "other": 180}}
    for name in seconds:
        write_record(add_notebook(clone, name, seconds=seconds[name]), record_path(name, clone))
    commit_all(clone)
    outcomes = []
    for order in (["02", "03"], ["03", "02"]):
        run("git", "stash", "--include-untracked", cwd=clone)
        tool(*order)
        texts = [name for name in changed(clone) if not name.startswith("figures")]
        outcomes.append({name: (clone / name).read_text() for name in texts})
    assert outcomes[0] == outcomes[1] and "results/metrics.csv" in outcomes[0]
    rows = [line.split("|") for line in outcomes[0]["docs/running.md"].splitlines()]
    assert [row[2].strip() for row in rows if len(row) > 1][2:] == ["11", "3", "14"]


@pytest.mark.slow
def test_edited_cells_are_published_and_stay_uncommitted_work(cli, clone, tool):
    write_record(add_notebook(clone, "02_draws"), record_path("02_draws", clone))
    commit_all(clone)
    notebook = clone / "notebooks" / "02_draws.ipynb"
    edit(notebook, "shown at", "edited for")
    tool("02")
    assert "edited for recorded" in notebook.read_text()
    assert "uncommitted work in notebooks/02_draws.ipynb." in cli(*STANDARD)[0]

    (clone / "figures" / "02_plot.png").write_text("retouched")
    with pytest.raises(CbmlibError, match=r"uncommitted work in figures/02_plot\.png\."):
        tool("02")
    assert (clone / "figures" / "02_plot.png").read_text() == "retouched"


@pytest.mark.slow
def test_without_a_record_a_notebook_shows_the_quick_scale(cli, clone, tool, monkeypatch):
    monkeypatch.setenv("CBMLIB_SCALE", "paper")
    add_notebook(clone, "00_lesson")
    tool("--pages")
    commit_all(clone)
    tool("02")
    assert changed(clone) == {"notebooks/02_draws.ipynb"}
    assert "shown at quick" in (clone / "notebooks" / "02_draws.ipynb").read_text()

    commit_all(clone)
    assert cli("reproduce", "00", "--scale", "standard")[0] == 0
    assert changed(clone) == {"notebooks/00_lesson.ipynb", "figures/00_plot.png"}


@pytest.mark.slow
def test_a_notebook_that_is_edited_while_it_is_published_is_kept(clone, tool):
    notebook = clone / "notebooks" / "02_draws.ipynb"
    meanwhile = f"""
notebook = pathlib.Path({str(notebook)!r})
notebook.write_text(notebook.read_text().replace("Question", "My question", 1))
"""
    add_notebook(clone, "02_draws", meanwhile)
    with pytest.raises(CbmlibError, match="edited while it ran"):
        tool("02")
    assert "# My question" in notebook.read_text()


@pytest.fixture
def finish_at_once(clone, monkeypatch):
    """In place of a run, copy the prepared files. Returns the notebooks that are then shown."""
    shown = []

    def run_notebooks(notebooks, parameters, out, **workers):
        shutil.copytree(clone.parent / "prepared" / "02_draws", out, dirs_exist_ok=True)
        return {}

    monkeypatch.chdir(clone.parent)
    monkeypatch.setattr("cbmlib.reproduce.run_notebooks", run_notebooks)
    monkeypatch.setattr("cbmlib.cli.reproduce._publishing_tool", lambda clone: publish)
    monkeypatch.setattr(publish, "publish_notebook", lambda path, root: shown.append(path.stem))
    return shown


@pytest.mark.parametrize(
    ("options", "is_published"),
    [
        (["--scale", "standard"], True),
        ([], False),
        (["--scale", "paper"], False),
        (["--scale", "standard", "--seeds", "3"], False),
        (["--scale", "standard", "--out", "elsewhere"], False),
        (["--scale", "standard", "-p", "max_steps=3"], False),
    ],
)
def test_only_a_plain_standard_run_is_published(cli, clone, finish_at_once, options, is_published):
    assert cli("reproduce", *options)[0] == 0
    assert finish_at_once == (["02_draws"] if is_published else [])
    assert record_path("02_draws", clone).exists() == is_published


def test_a_notebook_that_caps_itself_is_not_published(cli, clone, finish_at_once):
    add_notebook(clone, "02_draws", scale="capped standard")
    commit_all(clone)
    assert "no full standard-scale results" in cli(*STANDARD)[1].out
    assert not finish_at_once and not record_path("02_draws", clone).exists()


def test_a_copy_without_git_is_not_published_to(cli, clone, finish_at_once, tool):
    shutil.rmtree(clone / ".git")
    assert cli(*STANDARD)[0] == 0 and not finish_at_once
    with pytest.raises(CbmlibError, match="no git clone"):
        tool("02")


def test_a_failed_run_is_not_published(cli, clone, finish_at_once, monkeypatch):
    failures = {clone / "notebooks" / "02_draws.ipynb": "It failed."}
    monkeypatch.setattr("cbmlib.reproduce.run_notebooks", lambda *arguments, **workers: failures)
    assert "It failed." in cli(*STANDARD)[0] and not finish_at_once and not changed(clone)


def test_a_clone_without_its_publishing_tool_says_so_before_the_run(cli, clone):
    (clone / "tools" / "publish.py").unlink()
    code, printed = cli(*STANDARD)
    assert "publish.py is missing" in code and "started" not in printed.err


@pytest.mark.parametrize("is_staged", [False, True])
@pytest.mark.parametrize(
    ("name", "old"),
    [
        ("figures/02_plot.png", "committed"),
        ("notebooks/02_draws.ipynb", "time()"),
        ("README.md", "stale"),
        ("docs/results.md", "stale"),
    ],
)
def test_uncommitted_work_stops_a_standard_run_before_it_starts(cli, clone, name, old, is_staged):
    edit(clone / name, old, "mine")
    if is_staged:
        run("git", "add", name, cwd=clone)
    code, printed = cli(*STANDARD)
    assert f"uncommitted work in {name}." in code and "started" not in printed.err
    assert "mine" in (clone / name).read_text()


@pytest.mark.slow
def test_work_done_during_a_run_is_kept_and_so_are_the_results(cli, clone):
    mine = clone / "figures" / "02_plot.png"
    add_notebook(clone, "02_draws", f"pathlib.Path({str(mine)!r}).write_text('mine')")
    commit_all(clone)
    code, _ = cli(*STANDARD)
    assert "uncommitted work in figures/02_plot.png." in code and mine.read_text() == "mine"
    assert (output_folder("standard") / "figures" / mine.name).exists()


def test_printed_text_is_kept_in_one_piece_and_without_warnings():
    pieces = [("stdout", "one\n"), ("stderr", "/home/me: Beware\n"), ("stdout", "two\n")]
    outputs = [new_output("stream", name=name, text=text) for name, text in pieces]
    (cell,) = publish.cleaned(new_notebook(cells=[new_code_cell(outputs=outputs)])).cells
    assert [output.text for output in cell.outputs] == ["one\ntwo\n"]
