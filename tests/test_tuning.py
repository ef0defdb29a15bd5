"""`make tune` searches fairly, and the notebooks train with the settings that it chose."""

import json
from types import SimpleNamespace

import pandas as pd
import pytest

from cbmlib.data import load
from cbmlib.models import Settings, predict
from cbmlib.study import Study, variant
from tools import tune
from tools.notebook_cells import settings_in


@pytest.mark.parametrize(("dataset", "number"), tune.NOTEBOOKS.items())
def test_a_notebooks_choices_won_equally_long_searches(dataset, number):
    trials = pd.read_csv(tune.TABLE)
    on_the_page = settings_in(number, scale="standard").TUNED
    assert on_the_page == tune.winners(trials, dataset)

    searches = trials[trials["dataset"] == dataset].groupby("model")
    assert searches.size().nunique() == 1
    for model, search in searches:
        best = search[search["validation"] == search["validation"].min()]
        assert on_the_page[model] in [json.loads(changes) for changes in best["changes"]]


def test_the_ablation_starts_from_the_tuned_model_of_notebook_02():
    mnist = SimpleNamespace(name="mnist")
    tuned, ablated = (
        settings_in(number, scale="standard").settings_of(mnist, "static-cem-bl")
        for number in ("02", "05")
    )
    assert ablated == tuned


def test_the_search_keeps_a_change_that_helps_and_builds_on_it(monkeypatch):
    changes = [{}, {"learning_rate": 0.01}, {"learning_rate": 1e-8}, {"batch_size": 64}]
    monkeypatch.setattr(tune, "_changes_for", lambda model: changes)
    data = load("xor")
    too_slow = Settings(hidden=(32,), epochs=8, learning_rate=1e-7)
    study = Study("tuning", settings=too_slow, seeds=1, jobs=1)

    trials = tune.search(study, data, ["black-box"])

    assert trials["kept"].tolist()[:3] == [True, True, False]
    assert json.loads(trials["changes"].iloc[3]) == {"learning_rate": 0.01, "batch_size": 64}
    (network,) = study.models(data, variant("black-box", learning_rate=0.01))
    error = (predict(network, data["val"].x).labels != data["val"].y).mean()
    assert trials["validation"].iloc[1] == pytest.approx(error, abs=1e-6)
