"""Which edits to cbmlib itself change a key. Each is really made, in a copy of the package."""

import ast
import inspect
import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from unittest.mock import patch

import pytest
import torch

import cbmlib
from cbmlib import cache
from cbmlib.cache import source
from cbmlib.measures import leakage
from cbmlib.models import RECIPES, Recipe, Settings
from cbmlib.models.heads import chosen_head
from cbmlib.models.modes import last_block
from cbmlib.models.recipes import lineage
from cbmlib.models.settings import PAPERS
from cbmlib.training.checkpoints import Checkpoint
from cbmlib.training.descent import Descent
from cbmlib.training.keys import run_key
from cbmlib.training.stages import train_from

PACKAGE = Path(cbmlib.__file__).parent
MODELS = {"cem", "joint-cbm", "static-cem-bl", "after-cem", "borrower", "any model"}
MEASURES = {"leakage", "imported", "dotted", "lazy", "within"}

# Forks once for each copy of the package, since importing PyTorch is the slow part.
PRINT_KEYS = """
import json, os, sys, traceback
import pandas, scipy.stats, sklearn.linear_model, torch

def keys():
    global cbmlib, leakage
    import cbmlib
    from cbmlib.cache import key_with_code
    from cbmlib.measures import leakage
    from cbmlib.models import RECIPES, Recipe, Settings
    from cbmlib.training.keys import run_key

    assert cbmlib.__file__.startswith(sys.path[0])
    RECIPES["after-cem"] = Recipe("After", RECIPES["joint-cbm"].bottleneck, starts_from="cem")
    RECIPES["borrower"] = Recipe("Borrower", RECIPES["static-cem"].bottleneck)
    models = ["cem", "joint-cbm", "static-cem-bl", "after-cem", "borrower"]
    by_model = {name: run_key(name, "data", Settings(), 0, torch.device("cpu")) for name in RECIPES}
    by_name = {name: by_model[name] for name in models} | {"any model": by_model}
    for measure in (leakage, imported, dotted, lazy, control, within):
        by_name[measure.__name__] = key_with_code(measure)
    return by_name

def imported(model, rows):
    return leakage(rows.c, rows.y, rows.x)

def dotted(model, rows):
    return cbmlib.measures.leakage(rows.c, rows.y, rows.x)

def lazy(model, rows):
    return cbmlib.audit(rows.c, rows.y, rows.x)

def control(model, rows):
    return cbmlib.random_control(rows.x, rows.c, rows.y)

def within(model, rows):
    from cbmlib.measures import leakage as estimate
    return estimate(rows.c, rows.y, rows.x)

for folder in sys.argv[1:]:
    if not os.fork():
        sys.path.insert(0, folder)
        try:
            print(json.dumps(keys()), flush=True)
        except Exception:
            traceback.print_exc()
        os._exit(0)
    os.wait()
"""


def edit_every_file(package, change):
    """Apply `change` to every node of every file's syntax tree."""
    for file in package.rglob("*.py"):
        tree = ast.parse(file.read_bytes())
        for node in list(ast.walk(tree)):
            change(node)
        file.write_text(ast.unparse(tree), "utf-8")


def reword(node):
    """Change looks, titles, docstrings, and the messages of errors and warnings."""
    match node:
        case ast.Call(func=ast.Name("Recipe"), args=[title, *_]):
            title.value += " anew"
            for keyword in node.keywords:
                if keyword.arg in ("colour", "marker"):
                    keyword.value = ast.Constant("other")
        case ast.Expr(value=ast.Constant(value=str())):
            node.value.value += " Reworded"
        case (
            ast.Raise(exc=ast.Call(args=[_, *_]) as call)
            | ast.Expr(value=ast.Call(func=ast.Attribute(attr="warn")) as call)
        ):
            call.args[0] = ast.Constant("reworded")


def changing(definition):
    """Return an edit that adds a statement to a function or class, in whichever file it is."""

    def edit(package):
        file = package / Path(inspect.getfile(inspect.unwrap(definition))).relative_to(PACKAGE)
        tree = ast.parse(file.read_bytes())
        (node,) = [node for node in tree.body if getattr(node, "name", "") == definition.__name__]
        node.body.append(ast.parse("edited = 1").body[0])
        file.write_text(ast.unparse(tree), "utf-8")

    return edit


def replacing(file_name, old, new):
    def edit(package):
        (file,) = package.rglob(file_name)
        assert old in file.read_text("utf-8")
        file.write_text(file.read_text("utf-8").replace(old, new), "utf-8")

    return edit


# Each edit, and the keys that it must change. It must keep all others.
EDITS = {
    "looks and wording": (lambda package: edit_every_file(package, reword), set()),
    "another model": (changing(RECIPES["mixcem"].bottleneck), {"any model"}),
    "a model and one that starts from it": (
        changing(RECIPES["cem"].bottleneck),
        {"cem", "after-cem", "any model"},
    ),
    "a library's function in place of another": (
        replacing("cem.py", "from torch.nn import functional", "import torch as functional"),
        {"cem", "after-cem", "any model"},
    ),
    "an option's default": (
        replacing("static_cem.py", '"temperature": Option(', '"temperature": Option(1 + '),
        {"static-cem-bl", "borrower", "any model"},
    ),
    "a constant that a loss and the measures share": (
        replacing("information.py", "EXPONENT_FLOOR = ", "EXPONENT_FLOOR = 1 + "),
        {"static-cem-bl", "any model", *MEASURES},
    ),
    "the head": (changing(chosen_head), MODELS),
    "a module that is passed around": (changing(last_block.embed), MODELS),
    "the descent": (changing(Descent), MODELS),
    "the trainer": (changing(train_from), MODELS),
    "a measure": (changing(leakage), MEASURES),
    "the audit": (changing(cbmlib.audit), {"lazy"}),
    "the control": (changing(cbmlib.random_control), {"control"}),
    "an import for type checkers": (
        replacing("plotting.py", "if TYPE_CHECKING:", "if TYPE_CHECKING:\n    import this"),
        set(),
    ),
}


@pytest.fixture(scope="module")
def changed_keys(tmp_path_factory):
    """The names of the keys that each edit changes."""
    folders = [tmp_path_factory.mktemp("edit") for _ in EDITS]
    for folder, (edit, _) in zip(folders, EDITS.values(), strict=True):
        shutil.copytree(PACKAGE, folder / "cbmlib")
        edit(folder / "cbmlib")
    command = [sys.executable, "-c", PRINT_KEYS, PACKAGE.parent, *folders]
    process = subprocess.run(command, capture_output=True, text=True)
    assert "Traceback" not in process.stderr, process.stderr
    before, *afterwards = map(json.loads, process.stdout.splitlines())
    return {
        edit: {name for name in before if after[name] != before[name]}
        for edit, after in zip(EDITS, afterwards, strict=True)
    }


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_changes_the_keys_of_what_it_can_change(edit, changed_keys):
    assert changed_keys[edit] == EDITS[edit][1]


def key(model):
    return run_key(model, "data", Settings(), 0, torch.device("cpu"))


def definitions_left_out(call, make_key, monkeypatch):
    """The functions and classes of cbmlib that run during the call, and that the key lacks."""
    modules = {str(file): source._module_name(file) for file in PACKAGE.rglob("*.py")}
    executed, in_key, reach = set(), set(), source.reach

    def note(frame, event, _):
        outermost_name = frame.f_code.co_qualname.partition(".")[0]
        if frame.f_code.co_filename in modules and not outermost_name.startswith("<"):
            executed.add((modules[frame.f_code.co_filename], outermost_name))

    monkeypatch.setattr(
        source, "reach", lambda roots: in_key.update(reach(roots).places) or reach(roots)
    )
    make_key()
    tracer = sys.gettrace()
    sys.settrace(note)
    try:
        call()
    finally:
        sys.settrace(tracer)
    assert executed
    return executed - in_key


@pytest.mark.parametrize("model", list(RECIPES))
@pytest.mark.usefixtures("brief_solvers")
def test_a_runs_key_holds_all_the_code_that_its_training_runs(model, easy, monkeypatch):
    settings = PAPERS.changed(max_steps=1, lint_weight=1)
    options = {"seed": 0, "device": torch.device("cpu"), "weights": None}
    recipes = lineage(model)
    checkpoint = Checkpoint(None)

    def call():  # as a study does before it caches the model, which has no anchor yet
        network = None
        for name in recipes:
            network = train_from(network, name, easy, settings, checkpoint=checkpoint, **options)

    assert not definitions_left_out(call, lambda: key(model), monkeypatch)


@pytest.mark.usefixtures("brief_audits")
def test_a_measures_key_holds_all_the_code_that_it_runs(easy, monkeypatch):
    audit = cbmlib.audit

    def measure():
        rows = easy["test"]
        return audit(rows.c, rows.y, rows.x)

    assert not definitions_left_out(measure, lambda: cache.key_with_code(measure), monkeypatch)


def test_a_users_model_and_its_options_leave_the_others_keys_alone(recipes):
    before = key("cem")
    recipes["mine"] = Recipe("Mine", recipes["cem"].bottleneck, options={"weight": 2.0})
    assert key("cem") == before
    recipes["cem"] = replace(recipes["cem"], stages=recipes["cem"].stages * 2)
    assert key("cem") != before


def test_a_users_docstring_does_not_count_but_a_sentence_in_their_code_does():
    def key_of_function(docstring, prompt):
        namespace = {}
        exec(f"def measure():\n    {docstring!r}\n    return {prompt!r}", namespace)
        return cache.key_with_code(namespace["measure"])

    assert key_of_function("Old.", "A red bird.") == key_of_function("New.", "A red bird.")
    assert key_of_function("Old.", "A red bird.") != key_of_function("Old.", "A blue bird.")


def key_of_measure(code, **notebook):
    """The key of the `measure` that the code defines, among a notebook's globals."""
    exec(code, notebook)
    return cache.key_with_code(notebook["measure"])


@pytest.mark.parametrize(
    "code",
    [
        "def measure(rows): return rows.scale",
        "def measure(rows): return [row.scale() for row in rows]",
        "def measure(rows): rows.scale = 3",
    ],
)
def test_a_global_that_only_shares_an_attributes_name_does_not_count(code):
    assert key_of_measure(code, scale=1) == key_of_measure(code, scale=2) == key_of_measure(code)


@pytest.mark.parametrize(
    "code",
    [
        "def measure(rows): return rows.scale * scale",
        "def measure(rows): return [lambda: scale for row in rows]",
        "def measure(rows):\n    class Inner:\n        factor = scale",
        "def measure(rows):\n    global scale\n    scale += 1",
    ],
)
def test_a_global_that_is_read_counts(code):
    assert key_of_measure(code, scale=1) != key_of_measure(code, scale=2)


@pytest.mark.parametrize(
    "body",
    [
        "return helpers.scale",
        "return helpers.inner.scale",
        "return rows.helpers.scale",
    ],
)
def test_an_attribute_of_a_users_module_counts(body):
    def key_with(scale):
        helpers = ModuleType("helpers")
        helpers.inner = ModuleType("helpers.inner")
        owner = helpers.inner if "inner" in body else helpers
        owner.scale = scale
        return key_of_measure(f"def measure(rows): {body}", helpers=helpers)

    assert key_with(1) == key_with(1) != key_with(2)


@pytest.mark.parametrize(
    "body",
    [
        "import helpers; return helpers.scale",
        "import helpers.inner as inner; return inner.scale",
        "from helpers import scale; return scale",
        "from .inner import scale; return scale",
        "from . import scale; return scale",
    ],
)
def test_a_users_module_counts_if_a_function_imports_it_for_itself(body, tmp_path, monkeypatch):
    def key_with(scale):
        folder = tmp_path / str(scale) / "helpers"
        folder.mkdir(parents=True, exist_ok=True)
        for name in ("__init__.py", "inner.py"):
            (folder / name).write_text(f"scale = {scale}")
        with monkeypatch.context() as patched, patch.dict(sys.modules):
            patched.syspath_prepend(folder.parent)
            return key_of_measure(f"def measure(rows): {body}", __package__="helpers")

    assert key_with(1) == key_with(1) != key_with(2)


@pytest.mark.parametrize("link", ["table", "{lambda: table, lambda: [table]}"])
def test_a_dict_that_leads_back_to_itself_counts_by_its_content(link):
    code = f"table = dict(scale=scale); table['link'] = {link}\ndef measure(): return table"
    first, again, other = (key_of_measure(code, scale=scale) for scale in (1, 1, 2))
    assert first == again != other


def test_every_import_is_absolute_as_keys_expect():
    for module, text in source.SOURCES.items():
        assert not re.search(rb"^\s*from \.", text, re.MULTILINE), module


def test_no_module_changes_another_on_import_but_to_register_a_recipe():
    """A key follows names, so it would miss such a change if nothing named the module."""
    for module, text in source.SOURCES.items():
        body = ast.parse(text).body
        imported = {
            alias.asname or alias.name
            for statement in body
            if isinstance(statement, ast.ImportFrom) and statement.module.startswith("cbmlib")
            for alias in statement.names
        }
        for statement in body:
            match statement:
                case (
                    ast.Assign(targets=[ast.Subscript(value=owner) | ast.Attribute(value=owner)])
                    | ast.Expr(value=ast.Call(func=ast.Attribute(value=owner)))
                ):
                    assert ast.unparse(owner) not in imported - {"RECIPES"}, module
