"""The four hooks, for code that lives in a notebook or in another package."""

import importlib
import os
import sys
import threading
from dataclasses import replace

import numpy as np
import pytest
import torch
from grids import entries
from torch import nn

from cbmlib import CbmlibError
from cbmlib.cache import key_of
from cbmlib.interventions import intervention_curve
from cbmlib.models import Bottleneck, Code, Recipe, Settings, Stage, load, predict, save
from cbmlib.study import Study, run, variant
from cbmlib.training import train

BRIEF = Settings(epochs=8, learning_rate=0.05)
CELL = """
import os

import numpy as np
from torch import nn

from cbmlib.models import RECIPES, Bottleneck, Code, Recipe, Stage

UNITS = 2


def squash(logits, sharpness):
    return (sharpness * logits).sigmoid()  # a comment


class Sharp(Bottleneck):
    def __init__(self, spec):
        super().__init__()
        self.sharpness = spec.settings.sharpness
        self.project = nn.Linear(spec.features, spec.concepts)
        self.extra = nn.Linear(spec.features, UNITS)

    def forward(self, features, inputs, training):
        logits = self.project(features)
        on, off = logits.new_ones(1), logits.new_zeros(1)
        p = squash(logits, self.sharpness)[..., None]
        return Code(logits, p, on, off, side=self.extra(features))


def quiet_side(model, code, batch):
    return model.spec.settings.quiet * code.side.square().mean()


def process(model, rows):
    return np.full(len(rows), os.getpid())


options = {"sharpness": 2.0, "quiet": 0.0}
RECIPES["sharp"] = Recipe("Sharp", Sharp, (Stage(loss=quiet_side),), options=options)
"""


def run_cell(source=CELL):
    namespace = {"__name__": "__main__"}
    exec(source, namespace)
    return namespace


@pytest.fixture
def trainings(monkeypatch):
    """The recipes that this process trains."""
    names, train_from = [], run.train_from
    monkeypatch.setattr(
        run, "train_from", lambda *a, **k: names.append(a[1]) or train_from(*a, **k)
    )
    return names


def test_a_model_has_its_own_setting_loss_and_side_channel(easy, recipes, tmp_path):
    run_cell()
    x = easy["test"].x
    free, quiet = (train("sharp", easy, BRIEF.changed(quiet=w, sharpness=3)) for w in (0, 10))
    seen = predict(free, x)
    assert (seen.labels == easy["test"].y).mean() > 0.9
    logits = free.encode(torch.tensor(x, device=free.device)).logits
    assert np.allclose(
        seen.representation[:, :3], (3 * logits).sigmoid().numpy(force=True), atol=1e-5
    )
    sizes = [np.abs(predict(model, x).representation[:, 3:]).mean() for model in (free, quiet)]
    assert sizes[1] < sizes[0] / 10
    assert intervention_curve(free, easy).points[0].mean == (seen.labels == easy["test"].y).mean()

    save(free, tmp_path / "model")
    run_cell(CELL.replace('"sharpness": 2.0', '"sharpness": 9.0'))
    assert np.array_equal(predict(load(tmp_path / "model"), x).logits, seen.logits)
    del recipes["sharp"]
    with pytest.raises(CbmlibError, match="Run or import the code that registers it"):
        load(tmp_path / "model")


@pytest.mark.parametrize("shape", ["side=self.extra(features)", "side=self.extra(features)[None]"])
def test_a_side_channel_needs_no_declaring(shape, easy, recipes):
    run_cell(CELL.replace("side=self.extra(features)", shape))
    assert train("sharp", easy, Settings(max_steps=1)).head.weight.shape == (4, 3 + 2)


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("Code(logits,", "Code(logits.T,", r"logits must be \(rows, k\)"),
        ("sharpness)[..., None]", "sharpness)", r"predicted must be \(rows, k, m\)"),
        ("new_ones(1)", "new_ones(3)", "on and off must broadcast"),
        ("self.extra(features))", "self.extra(features).T)", r"side must be \(rows, units\)"),
        ("return Code(logits, p, on, off, side=self.extra(features))", "return p", "return a Code"),
        ("quiet_side),)", "quiet_side))", "with its comma"),
        ('"quiet": 0.0', '"epochs": 3', "cannot have an option 'epochs'"),
        ('"quiet": 0.0', '"quiet": [1]', "needs a default that is"),
    ],
)
def test_a_mistake_in_a_model_is_named(right, wrong, message, easy, recipes):
    with pytest.raises(CbmlibError, match=message):
        run_cell(CELL.replace(right, wrong))
        train("sharp", easy, Settings(max_steps=1))


def test_options_are_checked_and_each_recipe_keeps_its_own_default(easy, recipes):
    recipes["warm"] = replace(recipes["static-cem"], title="Warm", options={"temperature": 3.0})
    for name, default in (("warm", 3), ("static-cem", 1)):
        for given, expected in (({}, default), ({"temperature": 1}, 1)):
            model = train(name, easy, Settings(max_steps=1, **given))
            assert model.spec.settings.temperature == expected
    run_cell()
    assert replace(Settings(sharpness=-1), epochs=2).sharpness == -1
    with pytest.raises(CbmlibError, match="sharpness must be a number"):
        variant("sharp", sharpness="high")
    with pytest.raises(CbmlibError, match="Did you mean 'sharpness'"):
        Settings(sharpnes=1)


def test_a_notebooks_model_is_cached_until_its_code_changes(easy, cache, recipes, trainings):
    def trains(source, **changes):
        run_cell(source)
        trainings.clear()
        study = Study("test", seeds=1, jobs=1, settings=Settings(max_steps=1))
        study.run(easy, [variant("sharp", **changes)])
        return bool(trainings)

    assert trains(CELL)
    for same in (
        CELL,
        "\n\n" + CELL.replace("a comment", "another"),
        CELL.replace('"Sharp"', '"S"'),
    ):
        assert not trains(same)
    assert not trains(CELL, sharpness=2)
    assert trains(CELL, sharpness=3)
    for old, new in {
        "UNITS = 2": "UNITS = 3",  # a constant that the class reads
        ".sigmoid()": ".tanh()",  # a function that it calls
        "new_zeros(1)": "new_zeros(1) - 1",  # the class itself
        ".square()": ".abs()",  # the loss
        '"sharpness": 2.0': '"sharpness": 4.0',  # a default
    }.items():
        assert trains(CELL.replace(old, new)), new


@pytest.mark.slow
@pytest.mark.filterwarnings("error:The workers cannot")
def test_the_workers_take_a_notebooks_model_and_measure(easy, cache, recipes, trainings):
    process, model = run_cell()["process"], variant("sharp", quiet=1)
    study = Study("test", seeds=2, jobs=2, settings=BRIEF)
    results = study.run(easy, [model], measures=[process])
    assert os.getpid() not in results["easy", model, "process"].per_seed
    assert results["easy", model, "task_accuracy"].mean > 0.9
    assert study.models(easy, model)[0].spec.settings.quiet == 1
    assert not trainings and len(entries(cache)) == 2


@pytest.mark.slow
def test_a_package_that_the_workers_lack_or_see_otherwise_runs_here(
    easy, cache, recipes, trainings, tmp_path, monkeypatch
):
    (tmp_path / "my_models.py").write_text(CELL)
    monkeypatch.syspath_prepend(tmp_path)
    importlib.import_module("my_models")
    (tmp_path / "my_models.py").write_text(CELL.replace("UNITS = 2", "UNITS = 30"))
    study = Study("test", seeds=1, jobs=2, settings=Settings(max_steps=1))
    try:
        with pytest.warns(UserWarning, match="The workers cannot get your code"):
            (model,) = study.models(easy, "sharp")
    finally:
        del sys.modules["my_models"]
    assert model.bottleneck.side == 2 and trainings == ["sharp"]


@pytest.mark.slow
def test_a_model_that_cannot_be_pickled_runs_here(easy, cache, recipes, trainings):
    lock = threading.Lock()

    class Locked(Bottleneck):
        def __init__(self, spec):
            super().__init__()
            self.project = nn.Linear(spec.features, spec.concepts)

        def forward(self, features, inputs, training):
            with lock:
                logits = self.project(features)
            return Code(logits, logits[..., None], logits.new_ones(1), logits.new_zeros(1))

    recipes["locked"] = Recipe("Locked", Locked, (Stage(),))
    study = Study("test", seeds=1, jobs=2, settings=Settings(max_steps=1))
    with pytest.warns(UserWarning, match="The workers cannot get your code"):
        study.run(easy, ["locked"])
    study.models(easy, "locked")
    assert trainings == ["locked"]


def test_a_measure_is_scored_by_row_and_cached_by_its_code(easy, cache):
    data = replace(easy, splits=easy.splits | {"shift": easy["val"]})
    study = Study("test", seeds=2, jobs=1, settings=Settings(max_steps=2))

    def sureness(power):
        return lambda model, rows: {
            "sureness": predict(model, rows.x).probabilities.max(1) ** power
        }

    for power in (1, 2):
        results = study.run(data, ["cem"], measures=[sureness(power)])
        for name, split in (("easy", "test"), ("easy-shift", "shift")):
            expected = [sureness(power)(m, data[split]) for m in study.models(data, "cem")]
            found = results[name, "cem", "sureness"].values
            assert np.allclose(found, [own["sureness"] for own in expected])

    for message, measures in {
        "cannot be called '<lambda>'": [lambda model, rows: rows.y],
        "cannot be called 'leakage'": [lambda model, rows: {"leakage": rows.y}],
        "one value for each of the 120 rows": [lambda model, rows: {"size": 3.0}],
        "Two measures give the metric sureness": [sureness(1), sureness(2)],
    }.items():
        with pytest.raises(CbmlibError, match=message):
            study.run(data, ["cem"], measures=measures)


def test_a_key_follows_values_and_a_users_modules():
    def key(body, value):
        helper = type(sys)("my_helper")
        exec(f"def inner(x):\n    return {body}", vars(helper))
        namespace = {"helper": helper, "value": value}
        exec("def outer():\n    return helper.inner(value)", namespace)
        return key_of(namespace["outer"])

    values = [
        1,
        1.5,
        "1",
        np.zeros(3),
        np.ones(3),
        np.zeros((3, 1)),
        torch.ones(2),
        {"a"},
        {"a": 1},
    ]
    keys = [key(body, value) for body in ("x", "-x") for value in values]
    assert len(set(keys)) == len(keys)
    assert key("x", torch.ones(2)) == key("x", torch.ones(2))
