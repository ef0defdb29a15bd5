"""Small notebooks that start no PyTorch, and a git clone to hold them."""

import subprocess

import nbformat
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

PARAMETERS = """\
import os

scale = os.environ.get("CBMLIB_SCALE", "its own")  # or "quick"
seeds = None
device = "auto"
out = None
max_steps = None"""


def write_notebook(path, source, **metadata):
    """A notebook of three cells: prose with a place for verdicts, parameters, and `source`."""
    cells = [
        new_markdown_cell("# Question\n\n<!-- verdicts -->\n<!-- /verdicts -->"),
        new_code_cell(PARAMETERS, metadata={"tags": ["parameters"]}),
        new_code_cell(source),
    ]
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    metadata = {"kernelspec": kernel, "cbmlib": metadata}
    nbformat.write(new_notebook(cells=cells, metadata=metadata), path)


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def commit_all(folder):
    options = ["user.name=test", "user.email=test@example.org", "commit.gpgsign=false"]
    author = [word for option in options for word in ("-c", option)]
    run("git", "init", cwd=folder)
    run("git", "add", ".", cwd=folder)
    run("git", *author, "commit", "--allow-empty", "--message", "Test", cwd=folder)


def make_clone(folder, monkeypatch):
    """An empty checkout that cbmlib takes for its own, and a python3 kernel that is not ours."""
    root = folder / "clone"
    (root / "notebooks").mkdir(parents=True)
    for module in ("environment", "cli.reproduce"):
        monkeypatch.setattr(f"cbmlib.{module}.checkout", lambda: root)
    monkeypatch.setenv("CBMLIB_OUT", str(folder / "outputs"))
    other = folder / "jupyter" / "kernels" / "python3" / "kernel.json"
    other.parent.mkdir(parents=True)
    other.write_text('{"argv": ["false"], "display_name": "other", "language": "python"}')
    monkeypatch.setenv("JUPYTER_PATH", str(folder / "jupyter"))
    return root
