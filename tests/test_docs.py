"""The manual's examples run, and what it says of the code is so."""

import ast
import importlib
import inspect
import re
from dataclasses import asdict
from pathlib import Path

import pytest
import typer.main
from examples import blocks, commands, run_commands, run_python

from cbmlib.cli import app
from cbmlib.models import RECIPES, Settings

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
NEEDS_SLURM = "hardware.md"


def text_of(name):
    return (ROOT / "docs" / name).read_text("utf-8")


def each_page(wanted):
    return pytest.mark.parametrize("page", list(filter(wanted, PAGES)), ids=lambda page: page.name)


@each_page(lambda page: blocks(page, "python") and page.name != NEEDS_SLURM)
def test_the_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_python(page)


@each_page(commands)
def test_the_commands_run(page, cli, cache, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_commands(page, cli, tmp_path)


def test_the_reference_has_each_public_name_with_its_arguments():
    python = text_of("reference.md").split("## Commands")[0]
    cells = "".join(line.split("|")[1] for line in python.splitlines() if line.startswith("| `"))
    for path, arguments in re.findall(r"`([\w.]+)(?:\((.*?)\))?`", cells):
        module, _, name = f"cbmlib.{path}".rpartition(".")
        found = getattr(importlib.import_module(module), name)
        assert not arguments or arguments.split(", ") == list(inspect.signature(found).parameters)
    for module in ("data", "models", "measures"):
        for name in importlib.import_module(f"cbmlib.{module}").__all__:
            assert f"`{module}.{name}" in python


def test_the_reference_has_each_command_with_its_options():
    def check(name, command):
        (line,) = re.findall(rf"^\| `{name}[ A-Z\[\]]*`.*", text_of("reference.md"), re.MULTILINE)
        options = [p for p in command.params if p.param_type_name == "option"]
        real = {(option.secondary_opts or option.opts)[0] for option in options}
        assert set(re.findall(r"`(--[\w-]+)`", line)) == real
        for inner, own in getattr(command, "commands", {}).items():
            check(f"{name} {inner}", own)

    for name, command in typer.main.get_command(app).commands.items():
        check(f"cbmlib {name}", command)


def test_the_guide_names_every_model():
    assert [name for name in RECIPES if f"`{name}`" not in text_of("choosing.md")] == []


def test_the_documented_defaults_are_the_real_ones():
    for name, value in asdict(Settings()).items():
        assert f"| `{name}` | `{value!r}` |" in text_of("library.md")


def test_each_layer_imports_only_from_those_above_it():
    table = text_of("architecture.md").split("## ")[0]
    rows = [line.split("|")[1] for line in table.splitlines() if line.startswith("| `")]
    rank = {name: i for i, row in enumerate(rows) for name in re.findall(r"`(\w+)`", row)}
    for file in (ROOT / "cbmlib").rglob("*.py"):
        layer = file.relative_to(ROOT / "cbmlib").parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and not layer.startswith("__"):
                for alias in node.names:
                    package, used, *_ = f"{node.module}.{alias.name}".split(".")
                    if package == "cbmlib" and not used.startswith("__"):
                        assert rank[used] <= rank[layer], (file.name, used)


@each_page(bool)
def test_links_lead_somewhere(page):
    for file, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        if heading:
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]
