"""The manual's examples run, and what it says of the code is so."""

import ast
import graphlib
import importlib
import inspect
import json
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest
import typer.main
from examples import blocks, commands, run_commands, run_python

from cbmlib.cli import app
from cbmlib.models import RECIPES, settings

ROOT = Path(__file__).parent.parent
DOWNLOADS = ROOT / "data" / "README.md"
FIRST_AUDIT = ROOT / "docs" / "first-audit.md"
PAGES = sorted([*ROOT.glob("*.md"), DOWNLOADS, *(ROOT / "docs").glob("*.md")])


def text_of(name):
    return (ROOT / "docs" / name).read_text("utf-8")


def each_page(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


def first_cells(text):
    """Of the table rows that start with code."""
    return [line.split("|")[1] for line in text.splitlines() if line.startswith("| `")]


@pytest.mark.slow
@each_page([page for page in PAGES if blocks(page, "python")])
def test_the_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(settings, "_DECLARED", dict(settings._DECLARED))  # a page may add options
    run_python(page)


@pytest.mark.slow
@each_page([page for page in PAGES if commands(page) and page not in (DOWNLOADS, FIRST_AUDIT)])
@pytest.mark.usefixtures("brief_audits")
def test_the_commands_run(page, cli, tmp_path, monkeypatch):
    """The commands of data/README.md download, and are left out."""
    monkeypatch.chdir(tmp_path)
    run_commands(page, cli, tmp_path)


@pytest.mark.slow
@pytest.mark.usefixtures("brief_audits")
def test_the_first_audit_names_the_shortcut(cli, tmp_path, monkeypatch):
    """With few apples and a backbone of random weights, which sees the camera but not the spots."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("cbmlib.cli.practice.LABELLED", 600)
    run_commands(FIRST_AUDIT, cli, tmp_path)

    for run in ("first", "second"):
        audit = json.loads(Path(run, "metrics.json").read_text())["audit"]
        assert audit["candidates"]["camera"]["is_read"] == "yes"
        assert audit["candidates"]["orchard"]["is_read"] != "yes"
        assert '"camera"' in audit["answers"][2]["short"]
    assert len(Path("predictions.csv").read_text().splitlines()) == 1 + 5


def public_names():
    """Each name in the reference, with the arguments that it shows, if any."""
    cells = first_cells(text_of("reference.md").split("## Settings")[0])
    return dict(re.findall(r"`([\w.]+)(?:\((.*?)\))?`", "".join(cells)))


def resolve(path):
    return pkgutil.resolve_name(f"cbmlib.{path}")


def test_the_reference_has_each_public_name_with_its_arguments():
    names = public_names()
    for path, arguments in names.items():
        found = resolve(path)
        assert not arguments or arguments.split(", ") == list(inspect.signature(found).parameters)
    for module in ("data", "models", "measures"):
        exported = importlib.import_module(f"cbmlib.{module}").__all__
        assert [name for name in exported if f"{module}.{name}" not in names] == []


def test_each_public_name_has_an_example_in_its_docstring():
    found = {path: resolve(path) for path in public_names()}
    texts = {path: thing.__doc__ or "" for path, thing in found.items() if callable(thing)}
    assert [path for path, text in texts.items() if not re.search(r"Examples\s+-{8}", text)] == []


def test_the_reference_has_each_command_with_its_options():
    def check(name, command):
        (line,) = re.findall(rf"^\| `{name}[ A-Z\[\]]*`.*", text_of("reference.md"), re.MULTILINE)
        line = line.replace("the table's options", shared)
        options = [p for p in command.params if p.param_type_name == "option"]
        real = {(option.secondary_opts or option.opts)[0] for option in options}
        assert set(re.findall(r"`(--[\w-]+)`", line)) == real
        for inner, own in getattr(command, "commands", {}).items():
            check(f"{name} {inner}", own)

    shared = text_of("reference.md").split("The table's options are")[1].splitlines()[0]
    for name, command in typer.main.get_command(app).commands.items():
        check(f"cbmlib {name}", command)


def test_the_guide_names_every_model():
    assert [name for name in RECIPES if f"`{name}`" not in text_of("guide.md")] == []


def test_the_documented_defaults_are_the_real_ones():
    documented = re.findall(r"^\| `([a-z_]+)` \| `(.*?)` \|", text_of("reference.md"), re.MULTILINE)
    # Another test's recipe may have declared options too.
    shipped = set(settings.SHARED).union(*(recipe.options for recipe in RECIPES.values()))
    defaults = settings.PAPERS.as_dict()
    assert dict(documented) == {name: repr(defaults[name]) for name in shipped}


@pytest.fixture(scope="module")
def imports():
    """The modules of cbmlib that each one imports, inside functions too.

    The package's own `__init__` is left out: it only names the version and two lazy shortcuts.
    """
    files = {
        ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): file
        for file in (ROOT / "cbmlib").rglob("*.py")
    }
    del files["cbmlib"], files["cbmlib.__main__"]

    def imported_by(file):
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{file.name} has a relative import"
                for alias in node.names:
                    inner = f"{node.module}.{alias.name}"
                    yield inner if inner in files else node.module

    used = {module: set(imported_by(file)) & set(files) for module, file in files.items()}
    used["cbmlib.data"].remove("cbmlib.tables.dataset")  # `from_table`, on its first use
    return used


def layer(module):
    return module.split(".")[1]


def test_each_layer_imports_only_from_those_above_it(imports):
    rows = first_cells(text_of("extending.md").split("## The layers")[1])
    rank = {name: i for i, row in enumerate(rows) for name in re.findall(r"`(\w+)`", row)}
    assert set(rank) == set(map(layer, imports))
    for module, used in imports.items():
        assert [other for other in used if rank[layer(other)] > rank[layer(module)]] == [], module


def test_the_core_loads_nothing_below_it():
    core = "data, features, interventions, measures, models, scoring, training, tuning"
    program = f"import sys; from cbmlib import {core}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True).split()
    layers = {layer(module) for module in loaded if module.startswith("cbmlib.")}
    assert "training" in layers
    assert layers.isdisjoint({"tables", "auditing", "scales", "study", "report", "cli"})


def test_no_modules_import_each_other_in_a_circle(imports):
    order = graphlib.TopologicalSorter(imports).static_order()  # a CycleError names the circle
    assert set(order) == set(imports)


@each_page(PAGES)
def test_links_lead_somewhere(page):
    for file, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        if heading:
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]
