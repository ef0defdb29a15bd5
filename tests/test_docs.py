"""The manual's examples run, and what it says of the code is so."""

import ast
import importlib
import inspect
import re
import shlex
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import timm
import typer.main
from layouts import write_nih
from safetensors.torch import save_file

from cbmlib.cli import app
from cbmlib.models import RECIPES, Settings

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
NEEDS_SLURM = "hardware.md"


def text_of(name):
    return (ROOT / "docs" / name).read_text("utf-8")


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("cbmlib ")]


def each_page(wanted):
    return pytest.mark.parametrize("page", list(filter(wanted, PAGES)), ids=lambda page: page.name)


@each_page(lambda page: blocks(page, "python") and page.name != NEEDS_SLURM)
def test_the_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = "\n".join(blocks(page, "python"))
    assert "assert" in code
    try:
        exec(code, {})
    finally:
        RECIPES.pop("signed-cbm", None)


@pytest.fixture
def users_files(tmp_path, monkeypatch):
    """What the examples name, in the current folder."""
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    ripe, bruised, red = rng.integers(2, size=(3, 150))
    rows = pd.DataFrame(
        {"ripe": ripe, "bruised": bruised, "colour": np.array(["green", "red"])[red]}
    )
    for name, truth in (("ripe", ripe), ("bruised", bruised), ("red", red)):
        for prefix in ("sensor", "p", "side", "z"):
            rows[f"{prefix}_{name}"] = truth + rng.normal(0, 0.2, 150)
    rows = rows.drop(columns="p_red").assign(true_ripe=ripe, patient=np.arange(150) // 2)
    rows["use"] = rows["diagnosis"] = np.where(ripe & red, "eat", "wait")
    for name in ("fruit", "new", "rows"):
        rows.to_csv(f"{name}.csv", index=False)
    rows.to_excel("rows.xlsx", index=False)
    np.savez("arrays.npz", concepts=ripe[:, None], labels=red, representation=rows[["z_red"]])
    write_nih(tmp_path).parent.rename("scans")
    save_file(timm.create_model("resnet18", num_classes=0).state_dict(), "resnet18.safetensors")


@each_page(commands)
def test_the_commands_run(page, users_files, cli, cache, monkeypatch):
    """But for the notebooks, which nbval runs, and with little training and no download."""
    monkeypatch.setattr("cbmlib.reproduce.run_notebooks", lambda *arguments: {})
    monkeypatch.setattr("cbmlib.publish.publish", lambda *arguments: [])
    for words in commands(page):
        if words[0] == "train":
            words += ["--setting", "max_steps=5", "--no-by-concept"]
        if "--image" in words:
            words += ["--weights", "resnet18.safetensors", "--image-size", "32"]
        assert cli(*words)[0] == 0, words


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
