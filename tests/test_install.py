"""cbmlib installed outside the checkout, from a built wheel and from a git URL."""

import os
import shutil
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from clones import commit_all, run

from cbmlib.report.tables import read_table

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parent.parent
OFFLINE = ("--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir", "--quiet")


@pytest.fixture
def project(tmp_path):
    """A copy of what an installation is built from."""
    folder = tmp_path / "project"
    for name in ("cbmlib", "notebooks", "results"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    return folder


def install(source, project):
    """Install into a new environment, and return a function that runs its programs elsewhere."""
    home, work = project.parent / "env", project.parent / "work"
    venv.create(home, symlinks=True)
    # It borrows the dependencies. The checkout's own link is not followed through such a file.
    (next(home.rglob("site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    options = [*OFFLINE, "--ignore-installed", "--no-compile"]
    run(home / "bin/python", "-m", "pip", "install", *options, source)
    shutil.rmtree(project)
    work.mkdir()
    environment = {k: v for k, v in os.environ.items() if k not in ("CBMLIB_OUT", "PYTHONPATH")}

    def installed(program, *arguments):
        return run(home / "bin" / program, *arguments, cwd=work, env=environment)

    assert str(home) in installed("python", "-c", "import cbmlib; print(cbmlib.__file__)")
    return installed


def test_a_wheel_shows_the_committed_verdicts_from_its_record(project, tmp_path):
    run(sys.executable, "-m", "pip", "wheel", *OFFLINE, "--wheel-dir", project / "dist", project)
    installed = install(next((project / "dist").glob("*.whl")), project)
    printed = installed("cbmlib", "reproduce", "03", "--scale", "recorded")

    committed = read_table(ROOT, "claims").query("notebook == '03_static_cem_cub'")
    shown = read_table(tmp_path / "work" / "outputs" / "recorded", "claims")
    assert list(shown["verdict"]) == list(committed["verdict"]) != []
    assert list(shown["ours"]) == pytest.approx(list(committed["ours"]), abs=1e-3)
    assert f"{(committed['verdict'] == 'reproduced').sum()} reproduced" in printed


def test_an_install_from_git_has_the_records_and_hands_out_its_notebooks(project, tmp_path):
    commit_all(project)
    installed = install(f"git+{project.as_uri()}", project)
    shipped = {path.name for path in (tmp_path / "env").rglob("cbmlib/results/records/*.zip")}
    assert shipped == {path.name for path in (ROOT / "results" / "records").iterdir()}

    installed("cbmlib", "notebooks", "mine")
    mine = tmp_path / "work" / "mine"
    for notebook in (ROOT / "notebooks").glob("*.ipynb"):
        assert (mine / notebook.name).read_bytes() == notebook.read_bytes()
    edited = mine / "01_synthetic_leakage.ipynb"
    edited.write_text("my edits")
    assert edited.name in installed("cbmlib", "notebooks", "mine").split("left alone:")[1]
    assert edited.read_text() == "my edits"
