from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from cbmlib import CbmlibError
from cbmlib.data import ConceptData, Split, keep_groups, load
from cbmlib.interventions import Expert, intervention_curve, what_if
from cbmlib.measures import leakage
from cbmlib.models import Settings, predict
from cbmlib.models.settings import PAPERS
from cbmlib.report.claims import Claim, above, judge, result, withheld
from cbmlib.report.setup import lint_weights
from cbmlib.report.verdicts import conclude
from cbmlib.scales import scale_of
from cbmlib.study import Measure, Search, Study, grid, variant
from cbmlib.study.search import lint_search
from cbmlib.training.defaults import completed


@pytest.mark.slow
def test_results_match_scoring_each_model_by_hand(tmp_path):
    scale = scale_of(max_steps=20, max_rows=600)
    study = Study(
        "test", settings=Settings(epochs=9), scale=scale, seeds=[4, 2], out=tmp_path, jobs=1
    )
    data, models = scale.read("dot"), ["hard-cbm", variant("cem", embedding_size=2)]
    results, rows = study.run(data, models), data["test"]
    table = results.table().set_index(["model", "setting", "seed", "metric"])["value"]
    truth = dict(zip(data.concept_names, rows.c.T, strict=True))
    for model, key in zip(models, [("hard-cbm", ""), ("cem", "embedding_size=2")], strict=True):
        for seed, network in zip((4, 2), study.models(data, model), strict=True):
            seen = predict(network, rows.x)
            expected = {
                "task_accuracy": np.mean(seen.labels == rows.y),
                "concept_accuracy": np.mean(seen.concepts == rows.c),
                "concept_auc": roc_auc_score(rows.c, seen.concept_probabilities),
                "intervened_accuracy": np.mean(predict(network, rows.x, truth).labels == rows.y),
            }
            for metric, value in expected.items():
                assert table[*key, seed, metric] == pytest.approx(value, abs=0.005)
    majority = max(rows.y.mean(), 1 - rows.y.mean())
    assert results["dot", "majority", "task_accuracy"].mean == pytest.approx(majority)


@pytest.mark.parametrize(
    ("options", "seeds", "reason"),
    [
        ({"name": "quick"}, 3, "only a smoke run at the quick scale"),
        ({"name": "quick", "quick_is_whole": True}, 3, ""),
        ({"name": "quick", "quick_is_whole": True, "max_rows": 99}, 3, "the run was capped"),
        ({"name": "standard"}, 3, ""),
        ({"name": "standard"}, 2, "fewer than 3 seeds"),
        ({"name": "paper", "image_size": 64}, 3, "the run was capped"),
        ({"name": "paper", "max_steps": 5}, 3, "the run was capped"),
    ],
)
def test_only_a_full_run_earns_a_verdict(options, seeds, reason):
    assert withheld(Study("test", scale=scale_of(**options), seeds=seeds)) == reason


@pytest.mark.slow
def test_the_weight_of_l_int_is_chosen_on_validation_rows_alone():
    search = lint_search([0, 1, 5, 10])
    options = {"settings": Settings(epochs=12, learning_rate=0.02), "seeds": 2, "jobs": 1}
    study, blind = (Study("test", search=[search], **options) for _ in range(2))
    data = keep_groups(study.scale.read("cub"), 2)
    areas = {
        weight: np.mean(
            [
                intervention_curve(network, data, split="val").area.mean
                for network in study.models(data, variant("logit-cbm", lint_weight=weight))
            ]
        )
        for weight in (0, 1, 5, 10)
    }
    best, test = max(areas, key=areas.get), data["test"]
    assert best > 0
    scrambled = replace(data, splits={**data.splits, "test": replace(test, y=test.y[::-1])})
    assert lint_weights(blind, search, scrambled, ["logit-cbm"])["chosen"].tolist() == [str(best)]

    results = study.run(data, ["logit-cbm+lint"], experts=[Expert()])
    trained = study.models(data, "logit-cbm+lint")
    assert {network.spec.settings.lint_weight for network in trained} == {best}
    curves = [[p.mean for p in intervention_curve(network, data).points] for network in trained]
    stored = [point.per_seed for point in results.curve(data.name, "logit-cbm+lint").points]
    assert np.allclose(np.transpose(stored), curves, atol=0.005)
    table = results.table().query("metric == 'intervention_auc'")
    assert set(zip(table["model"], table["setting"], strict=True)) == {("logit-cbm+lint", "")}


def test_without_a_search_l_int_has_the_weight_that_train_gives_it(easy):
    for data, settings in ((easy, None), (easy, Settings(epochs=1)), (load("xor"), None)):
        study = Study("test", settings=settings)
        assert study.settings(data, "cem+lint") == study.settings(data, "cem").changed(
            lint_weight=5
        )


def test_a_search_passes_over_a_model_that_states_its_setting(easy):
    rates = Search([{"learning_rate": 1e-7}, {"learning_rate": 0.05}])
    study = Study("test", settings=Settings(epochs=5), search=[rates], seeds=1, jobs=1)
    assert study.settings(easy, variant("cem", learning_rate=1e-7)).learning_rate == 1e-7
    assert not study.choices
    assert study.settings(easy, "cem").learning_rate == 0.05


def test_a_model_run_with_one_seed_is_reported_with_one(easy):
    study = Study("test", settings=Settings(epochs=1), search=[lint_search([2])], seeds=3, jobs=1)
    results = study.run(easy, ["joint-cbm+lint"], seeds=1)
    seeds = results.table().groupby(["model", "metric"])["seed"].agg(list)
    assert seeds["joint-cbm+lint", "task_accuracy"] == [0]
    assert seeds["joint-cbm+lint", "lint_weight"] == seeds["majority", "task_accuracy"] == [0, 1, 2]
    accuracy = result(easy.name, "joint-cbm+lint", "task_accuracy")
    claim = Claim("Here", "It learns", None, accuracy, rules=(above(accuracy, 50),))
    assert judge(claim, results)["seeds"] == 1


def test_a_weight_of_l_int_names_the_variant():
    assert variant("cem", lint_weight=5) == variant("cem+lint", lint_weight=5.0)
    assert variant("cem", lint_weight=5).model == "cem+lint"
    assert variant("cem+lint", lint_weight=0) == variant("cem")
    for name in ("cme+lint", "majority+lint"):
        with pytest.raises(CbmlibError, match="Unknown model"):
            variant(name)


def test_mistakes_are_named_before_training(easy, monkeypatch):
    monkeypatch.delattr(grid.Grid, "scores")
    study = Study("test")
    for message, call in {
        "models must be a list": lambda: study.run(easy, "cem"),
        "experts must be a list": lambda: study.run(easy, ["cem"], experts=Expert()),
        "measures must be a list": lambda: study.run(easy, ["cem"], measures=len),
        "settings must be like": lambda: Study("test", settings={"epochs": 1}),
        "Give data.name": lambda: study.results.curve(easy, "cem"),
    }.items():
        with pytest.raises(CbmlibError, match=message):
            call()


def test_settings_follow_the_data_and_never_its_name_or_the_scale(easy):
    quick, standard = (Study("test", scale=name) for name in ("quick", "standard"))
    of_easy = quick.settings(easy, "cem")
    assert of_easy == completed(None, easy) == standard.settings(easy, "cem")
    for name in ("trig", "mnist", "cub"):
        assert quick.settings(replace(easy, name=name), "cem") == of_easy


def test_a_function_gives_each_dataset_and_recipe_its_settings(easy):
    epochs = {("easy", "cem"): 3, ("easy", "hard-cbm"): 4, ("xor", "cem"): 5}
    study = Study("test", settings=lambda data, recipe: Settings(epochs=epochs[data.name, recipe]))
    assert study.settings(easy, "cem+lint").epochs == 3
    assert study.settings(easy, "hard-cbm").epochs == 4
    assert study.settings(load("xor"), "cem").epochs == 5


def test_a_variants_settings_replace_the_studys(easy):
    mine, trig = Settings(epochs=7, max_steps=3, temperature=2), load("trig")
    study = Study("test", settings=mine)
    complete = mine.filled_from(PAPERS)
    assert study.settings(trig, "static-cem") == study.settings(easy, "cem") == complete
    assert study.settings(trig, variant("cem", epochs=2)) == complete.changed(epochs=2)


def test_two_datasets_of_one_name_both_keep_their_results(easy, tmp_path):
    settings = Settings(epochs=10, learning_rate=0.05)
    study = Study("test", seeds=1, jobs=1, out=tmp_path, settings=settings)
    results, test = study.run(easy, ["joint-cbm", "hard-cbm"]), easy["test"]
    first = results["easy", "joint-cbm", "task_accuracy"].mean
    study.run(replace(easy, splits=dict(easy.splits)), ["joint-cbm"])  # the same rows again
    assert list(results.descriptions) == ["easy"]

    other = replace(easy, splits=easy.splits | {"test": replace(test, y=test.y[::-1])})
    with pytest.warns(UserWarning, match=r"now under 'easy \(1\)'"):
        study.run(other, ["joint-cbm"])
    assert results["easy (1)", "joint-cbm", "task_accuracy"].mean == first > 0.9
    assert results["easy", "joint-cbm", "task_accuracy"].mean < 0.5
    assert not results.cell("easy", "hard-cbm", "task_accuracy")  # it never saw the second
    conclude(study, [])
    for table in ("metrics", "test_runs"):
        assert set(pd.read_csv(tmp_path / f"results/{table}.csv")["dataset"]) == {
            "easy",
            "easy (1)",
        }


def leakage_by_predictor(model, data, split):
    rows = data[split]
    read = predict(model, rows.x).representation
    return {"leakage": leakage(rows.c, rows.y, read, estimator="predictor", groups=rows.groups)}


@pytest.mark.slow
def test_leakage_keeps_patients_whole_and_names_its_estimator():
    """Each patient has one random label and eight equal rows, so the input leaks nothing."""
    rng, patients = np.random.default_rng(0), np.arange(1600) // 8
    x, y = rng.normal(size=(200, 6))[patients], rng.integers(2, size=200)[patients]
    rows = Split(x, x[:, :1] > 0, y, np.char.add("patient ", patients.astype(str)))
    splits = {"train": rows[:320], "val": rows[320:400], "test": rows[400:]}
    data, test = ConceptData("ward", splits, ["a"], ["0", "1"]), splits["test"]

    for _ in ("computed", "read from the cache"):
        study = Study("test", settings=Settings(epochs=1), seeds=1, jobs=1)
        measure = Measure(leakage_by_predictor, estimator="predictor")
        results = study.run(data, ["cem"], measures=[measure])
        read = predict(study.models(data, "cem")[0], test.x).representation
        ungrouped = leakage(test.c, test.y, read, estimator="predictor")
        assert ungrouped.mean > 0.3  # a classifier recognises the patients
        ours = results["ward", "cem", "leakage"]
        expected = leakage(test.c, test.y, read, estimator="predictor", groups=test.groups)
        assert ours.mean < 0.05 and ours.interval == pytest.approx(expected.interval)
        assert len(set(results["ward", "cem", "task_accuracy"].groups)) == 150

    table = results.table().query("metric == 'leakage'").set_index("estimator")["value"]
    assert table.to_dict() == {"predictor": ours.mean}
    with pytest.raises(CbmlibError, match="has leakage by the predictor estimator"):
        results.add(("ward", "cem", "leakage"), ours, "nested")


@pytest.mark.slow
def test_a_studys_models_answer_what_ifs_without_options(easy, cache):
    rows = easy["test"]
    for _ in ("trained", "read from the cache"):
        study = Study("test", seeds=1, jobs=1)
        (model,) = study.models(easy, variant("hybrid-cbm", epochs=30, learning_rate=0.02))
        answers = what_if(model, rows.x, {"a": 1}).argmax(1)
        assert np.mean(answers == 2 + rows.c[:, 1]) > 0.9  # the label is a and b in binary
