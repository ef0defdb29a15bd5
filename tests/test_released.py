"""Programs that were written against a release keep working.

Each folder of tests/released holds what one release documented: the examples of each page, word
for word, and every name that its reference and notebooks use. Add a folder; never edit one.
"""

import inspect
import json
import pkgutil
from pathlib import Path

import nbformat
import pytest
import typer.main
from examples import blocks, commands, run_commands, run_python

from cbmlib.cli import app
from cbmlib.interventions import Expert
from cbmlib.models import RECIPES, Settings
from cbmlib.runs.results import Results
from cbmlib.study import Study, variant

ROOT = Path(__file__).parent.parent
RELEASES = sorted((ROOT / "tests" / "released").iterdir())
PAGES = [page for folder in RELEASES for page in sorted(folder.glob("*.txt"))]
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


def each_page(wanted):
    pages = list(filter(wanted, PAGES))
    return pytest.mark.parametrize("page", pages, ids=lambda p: f"{p.parent.name}-{p.stem}")


def surface(release, part):
    return json.loads((release / "surface.json").read_text())[part]


@pytest.mark.slow
@each_page(lambda page: blocks(page, "python"))
def test_the_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_python(page)


@pytest.mark.slow
@each_page(commands)
def test_the_commands_run(page, cli, cache, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_commands(page, cli, tmp_path)


def assert_takes(function, released):
    """Whatever call the `released` signature allowed, with the same defaults."""
    old = inspect.signature(eval(f"lambda {released}: 0")).parameters
    new = inspect.signature(function).parameters
    positional = [name for name, p in old.items() if p.kind is not p.KEYWORD_ONLY]
    assert [n for n, p in new.items() if p.kind is not p.KEYWORD_ONLY][: len(positional)] == (
        positional
    ), function
    inspect.signature(function).bind(**dict.fromkeys(old))
    for name, parameter in old.items():
        if parameter.default is ...:  # no plain value
            assert new[name].default is not parameter.empty, (function, name)
        elif parameter.default is not parameter.empty:
            assert new[name].default == parameter.default, (function, name)


@each_release
def test_each_name_takes_the_arguments_that_it_took(release):
    for line in (release / "names.txt").read_text().splitlines():
        name, _, arguments = line.partition("(")
        found = pkgutil.resolve_name(name)
        if arguments:
            assert_takes(found, arguments.removesuffix(")"))


@each_release
def test_models_and_settings_keep_their_names_and_defaults(release):
    assert set(surface(release, "models")) <= set(RECIPES)
    for name, default in surface(release, "settings").items():
        assert json.dumps(getattr(Settings(), name)) == json.dumps(default)
        assert Settings(**{name: default}) == Settings().changed(**{name: default}) == Settings()


@each_release
def test_commands_keep_their_options(release):
    for words, options in surface(release, "options").items():
        command = typer.main.get_command(app)
        for word in words.split():
            command = command.commands[word]
        assert set(options) <= {o for p in command.params for o in (*p.opts, *p.secondary_opts)}


@each_release
def test_notebooks_keep_their_parameters(release):
    for name, parameters in surface(release, "notebook_parameters").items():
        cells, declared = nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", 4).cells, {}
        (cell,) = (cell for cell in cells if "parameters" in cell.metadata.get("tags", []))
        exec(cell.source, {}, declared)
        assert set(parameters) <= set(declared)


def test_what_the_notebooks_of_47d664d_read_off_a_study(easy):
    for method, arguments in {
        "curve": "dataset, model, expert=None",
        "summary": "dataset, metrics, models=None",
        "differences": "dataset, metrics, pairs",
        "gains": "dataset, models",
        "cell": "dataset, model, metric",
    }.items():
        assert_takes(getattr(Results, method), f"self, {arguments}")
    study = Study("test", seeds=1, device="cpu", jobs=1, max_steps=1)
    assert (study.seeds, study.device.type, study.out.name) == ([0], "cpu", "quick")
    for sweep in ("betas", "concept_weights", "embedding_sizes", "group_counts", "lint_weights"):
        assert len(getattr(study.scale, sweep)) > 1
    model = variant("static-cem-bl", head="prototype", lint_weight=1)
    assert (model.recipe, model.model) == ("static-cem-bl", "static-cem-bl+lint")
    assert model.title.startswith("StaticCEM+BL + L_int")
    curve = study.run(easy, [model], experts=[Expert()]).curve("easy", model)
    assert len(curve.points) == 4 and 0 <= curve.area.mean <= 1
    (network,), (linear,) = study.models(easy, model), study.models(easy, "hybrid-cbm")
    assert (network.spec.settings.kernel_width, network.head.prototypes.shape) == (0.5, (4, 3))
    assert linear.head.weight.shape == (4, 503)
