from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from cbmlib import CbmlibError
from cbmlib.data import keep_groups
from cbmlib.interventions import Expert, intervention_curve
from cbmlib.measures import clm
from cbmlib.models import predict
from cbmlib.report import paper1, paper2
from cbmlib.runs import grid
from cbmlib.study import Study, variant


def test_results_match_scoring_each_model_by_hand(tmp_path):
    study = Study("test", seeds=[4, 2], max_steps=20, max_rows=600, out=tmp_path, jobs=2)
    data, models = study.read("dot"), ["hard-cbm", variant("cem", embedding_size=2)]
    results, rows = study.run(data, models, leakage=True), data["test"]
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
                "clm_predictor": clm(rows.c, rows.y, seen.representation, seen.concepts).mean,
            }
            for metric, value in expected.items():
                assert table[*key, seed, metric] == pytest.approx(value, abs=0.005)
    majority = max(rows.y.mean(), 1 - rows.y.mean())
    assert results["dot", "majority", "task_accuracy"].mean == pytest.approx(majority)


@pytest.mark.parametrize(
    ("options", "claim", "reason"),
    [
        ({}, paper1.theorem_1("dot")[0], ""),
        ({}, paper1.table_2("mnist")[0], "smoke run"),
        ({}, paper1.table_2("chexpert")[0], "smoke run"),
        ({}, paper1.section_2_2("dot", (0, 1))[0], "smoke run"),
        ({"seeds": 2}, paper1.theorem_1("dot")[0], "fewer than 3 seeds"),
        ({"paper": 2}, paper2.figure_5()[0], "smoke run"),
        ({"paper": 2, "scale": "paper", "image_size": 64}, paper2.figure_5()[0], "capped"),
        ({"paper": 2, "scale": "standard"}, paper2.figure_5()[0], ""),
        ({"scale": "standard"}, paper1.table_2("mnist")[0], ""),
        ({"scale": "paper", "max_steps": 5}, paper1.table_2("mnist")[0], "capped"),
    ],
)
def test_only_a_full_run_earns_a_verdict(options, claim, reason):
    withheld = Study("test", **options)._withheld(claim)
    assert reason in withheld if reason else not withheld


def test_the_weight_of_l_int_is_chosen_on_validation_rows_alone(tmp_path):
    study = Study("test", seeds=2, paper=2, out=tmp_path)
    data = keep_groups(study.read("cub"), 2)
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
    assert study.lint_weights(scrambled, ["logit-cbm"])["chosen"].tolist() == [str(best)]

    results = study.run(data, ["logit-cbm+lint"], experts=[Expert()])
    trained = study.models(data, "logit-cbm+lint")
    assert {network.spec.settings.lint_weight for network in trained} == {best}
    curves = [[p.mean for p in intervention_curve(network, data).points] for network in trained]
    stored = [point.per_seed for point in results.curve(data.name, "logit-cbm+lint").points]
    assert np.allclose(np.transpose(stored), curves, atol=0.005)
    table = results.table().query("metric == 'intervention_auc'")
    assert set(zip(table["model"], table["setting"], strict=True)) == {("logit-cbm+lint", "")}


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
        "a list of models": lambda: study.run(easy, "cem"),
        "experts must be a list": lambda: study.run(easy, ["cem"], experts=Expert()),
        "Give data.name": lambda: study.results.curve(easy, "cem"),
    }.items():
        with pytest.raises(CbmlibError, match=message):
            call()
