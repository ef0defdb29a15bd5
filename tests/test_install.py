"""cbmlib installed outside the checkout, from a built wheel and from a git URL."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pandas as pd
import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parent.parent
OFFLINE = ("--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir", "--quiet")


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def copy_of_the_project(folder):
    for name in ("cbmlib", "notebooks", "results"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    return folder


def wheel(project):
    run(sys.executable, "-m", "pip", "wheel", *OFFLINE, "--wheel-dir", project / "dist", project)
    return next((project / "dist").glob("*.whl"))


def commit_all(folder):
    options = ["user.name=test", "user.email=test@example.org", "commit.gpgsign=false"]
    author = [word for option in options for word in ("-c", option)]
    for command in (
        ["init"],
        ["add", "."],
        [*author, "commit", "--allow-empty", "--message", "Test"],
    ):
        run("git", *command, cwd=folder)


def git_url(project):
    commit_all(project)
    return f"git+{project.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_an_installed_cbmlib_reproduces_and_hands_out_its_notebooks(source, tmp_path):
    project, home, work = (
        copy_of_the_project(tmp_path / "project"),
        tmp_path / "env",
        tmp_path / "work",
    )
    venv.create(home, symlinks=True)
    # It borrows the dependencies. The checkout's own link is not followed through such a file.
    (next(home.rglob("site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    run(
        home / "bin/python", "-m", "pip", "install", *OFFLINE, "--ignore-installed", source(project)
    )
    shutil.rmtree(project)
    work.mkdir()
    environment = {k: v for k, v in os.environ.items() if k not in ("CBMLIB_OUT", "PYTHONPATH")}

    def installed(program, *arguments):
        return run(home / "bin" / program, *arguments, cwd=work, env=environment)

    assert str(home) in installed("python", "-c", "import cbmlib; print(cbmlib.__file__)")
    installed("cbmlib", "notebooks", "mine")
    for notebook in (ROOT / "notebooks").glob("*.ipynb"):
        assert (work / "mine" / notebook.name).read_bytes() == notebook.read_bytes()
    edited = work / "mine" / "01_synthetic_leakage.ipynb"
    edited.write_text("my edits")
    assert edited.name in installed("cbmlib", "notebooks", "mine").split("left alone:")[1]
    assert edited.read_text() == "my edits"

    if source is wheel:  # these are the only runs of notebooks 02 and 03, so they have no caps
        printed = installed("cbmlib", "reproduce", "03", "--seeds", "1")
        table, first = "Table 2", ["cub", "black-box"]
    else:
        edited = work / "mine" / "02_static_cem_mnist.ipynb"
        models = '\\"static-cem\\", \\"static-cem-bl\\"'
        edited.write_text(edited.read_text().replace(models, f'{models}, \\"mixcem\\"'))
        printed = installed("cbmlib", "reproduce", edited, "--seeds", "1")
        table, first = "Table 3", ["mnist", "mixcem"]
    claims = pd.read_csv(work / "outputs/quick/results/claims.csv")
    assert table in set(claims["where"]) and claims["ours"].notna().all()
    committed = pd.read_csv(ROOT / "results" / "claims.csv").merge(claims[["where", "claim"]])
    assert f"standard run has {(committed['verdict'] == 'reproduced').sum()} reproduced" in printed
    below_header = printed.split("task_accuracy")[1].splitlines()[1]
    assert below_header.split()[:2] == first
