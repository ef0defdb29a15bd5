"""Verdicts from made-up measurements, and the tables that keep them."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from cbmlib import CbmlibError
from cbmlib.measures import Sample
from cbmlib.report import summary, tables
from cbmlib.report.claims import Claim, above, below, judge, result, within
from cbmlib.study import Results

ANY = result("mnist", "cem", "task_accuracy")
RIVAL = result("mnist", "probcbm", "task_accuracy")
MATCHES = Claim("Table 2", "CEM matches", 89.67, ANY, (above(ANY - RIVAL, -1, "its lead"),))


@pytest.mark.parametrize(
    ("rule", "interval", "verdict"),
    [
        (above(ANY, -1), (-0.9, 4), "reproduced"),
        (above(ANY, -1), (-1.1, 4), "inconclusive"),
        (above(ANY, -1), (-3, -1.1), "not reproduced"),
        (above(ANY, 0), (0, 0), "not reproduced"),
        (above(ANY, 0), (0, 1), "inconclusive"),
        (above(ANY, 0), (np.nan, np.nan), "inconclusive"),
        (below(ANY, 0.05), (-0.1, 0.04), "reproduced"),
        (below(ANY, 0.05), (0.06, 0.2), "not reproduced"),
        (within(ANY, 3, 80), (78, 82), "reproduced"),
        (within(ANY, 3, 80), (76, 84), "inconclusive"),
        (within(ANY, 3, 80), (84, 90), "not reproduced"),
    ],
)
def test_a_verdict_needs_the_whole_interval(rule, interval, verdict):
    assert rule.verdict(*interval) == verdict


def results_with(accuracies):
    results = Results([0, 1, 2], descriptions={"mnist": "made up"})
    for model, accuracy in {"majority": 0.5, **accuracies}.items():
        results["mnist", model, "task_accuracy"] = Sample(np.full((3, 10), accuracy))
    return results


@pytest.mark.parametrize(("rival", "verdict"), [(0.705, "reproduced"), (0.72, "not reproduced")])
def test_a_comparison_is_judged_in_points_and_not_by_the_published_digits(rival, verdict):
    row = judge(MATCHES, results_with({"cem": 0.7, "probcbm": rival}))
    assert (row["published"], row["ours"], row["trivial"]) == (89.67, 70, 50)
    assert row["tested_value"] == pytest.approx(70 - 100 * rival)
    assert row["verdict"] == verdict


def test_a_claim_counts_the_seeds_that_were_measured():
    results = results_with({"cem": 0.7, "probcbm": 0.7})
    results.seeds = [0, 1, 2, 3, 4]
    assert judge(MATCHES, results)["seeds"] == 3


@pytest.mark.parametrize(
    ("any_rule", "rivals", "expected"),
    [
        (False, (0.8, 0.95), ("not reproduced", -5)),
        (False, (0.8, 0.85), ("reproduced", 5)),
        (True, (0.8, 0.95), ("reproduced", 10)),
        (True, (0.92, 0.95), ("not reproduced", -2)),
    ],
)
def test_the_worst_of_several_rules_decides_or_with_any_rule_the_best(any_rule, rivals, expected):
    accuracies = dict(zip(("probcbm", "hard-cbm"), rivals, strict=True))
    rules = tuple(above(ANY - result("mnist", rival, "task_accuracy"), 0) for rival in accuracies)
    claim = Claim("Table 8", "CEM leads", None, ANY, rules, any_rule=any_rule)
    row = judge(claim, results_with({"cem": 0.9, **accuracies}))
    assert (row["verdict"], row["tested_value"]) == expected


def test_a_difference_of_differences_keeps_its_brackets():
    results = results_with({"cem": 0.7, "probcbm": 0.1, "hard-cbm": 0.8, "joint-cbm": 0.3})
    hard, joint = (result("mnist", model, "task_accuracy") for model in ("hard-cbm", "joint-cbm"))
    assert ((ANY - RIVAL) - (hard - joint)).measure(results).mean == pytest.approx(0.1)


def test_withheld_and_absent_runs_get_no_verdict():
    withheld = judge(MATCHES, results_with({"cem": 0.9, "probcbm": 0.5}), why_withheld="capped")
    assert (withheld["verdict"], withheld["ours"]) == ("not run", 90)
    absent = judge(MATCHES, Results([0, 1, 2]))
    assert absent["verdict"] == "not run"
    assert "ours" not in absent


@pytest.mark.parametrize(
    ("rule", "sentence"),
    [
        (within(ANY, 3, 72.5), "Ours must be within 3 of 72.5."),
        (below(ANY - RIVAL, 2), "The tested value must be below 2. It is 10.0 [10.0, 10.0]."),
        (
            above(ANY - RIVAL, -1, "the lead above ProbCBM"),
            "The lead above ProbCBM must be above -1. It is 10.0 [10.0, 10.0].",
        ),
    ],
)
def test_a_rule_reads_as_a_sentence(rule, sentence):
    claim = Claim("Table 2", "CEM", None, ANY, (rule,))
    row = judge(claim, results_with({"cem": 0.7, "probcbm": 0.6}))
    assert summary.readable(pd.DataFrame([row]))["Rule"].item() == sentence


def test_a_glance_counts_each_places_verdicts_and_hides_no_failure():
    claims = pd.DataFrame(
        [
            ("Theorem 1", True, "not reproduced"),
            ("Table 1", False, "not reproduced"),
            ("Theorem 1", True, "reproduced"),
            ("Table 1", True, "not run"),
            ("Theorem 1", True, "reproduced"),
        ],
        columns=["where", "headline", "verdict"],
    )
    assert summary.at_a_glance(claims).splitlines()[2:] == [
        "| Theorem 1 | ✅ 2 reproduced, ❌ 1 not reproduced |  |",
        "| Table 1 | ⚪ 1 with no verdict | ❌ 1 not reproduced |",
    ]


def test_a_notebook_replaces_only_its_own_rows(tmp_path):
    for notebook, value in (("02", 1), ("01_a", 2), ("02", 3)):
        tables.update_table(tmp_path, "metrics", notebook, pd.DataFrame({"value": [value]}))
    assert tables.read_table(tmp_path, "metrics")["value"].tolist() == [2, 3]
    tables.update_table(tmp_path, "metrics", "02", pd.DataFrame())
    assert tables.read_table(tmp_path, "metrics")["value"].tolist() == [2]


def test_version_1_of_the_metrics_learns_which_estimator_measured_each_leakage():
    folder = Path(__file__).parent / "stored" / "two-estimators"
    old, new = pd.read_csv(folder / "results" / "metrics.csv"), tables.read_table(folder, "metrics")
    leaks = new[new["metric"] == "leakage"]
    assert set(zip(leaks["notebook"].str[:2], leaks["estimator"], strict=True)) == {
        ("01", "predictor"),
        ("05", "predictor"),
        ("11", "nested"),
    }
    assert new["estimator"].count() == len(leaks) and set(new["format_version"]) == {2}
    kept = old.columns.drop("format_version")
    assert new[kept].to_csv() == old[kept].to_csv()


def test_released_claims_open_whole_with_blank_recipes_and_causes():
    folder = Path(__file__).parent / "stored" / "version-1"
    old, new = pd.read_csv(folder / "results" / "claims.csv"), tables.read_table(folder, "claims")
    kept = old.columns.drop("format_version")
    assert len(old) and new[kept].to_csv() == old[kept].to_csv()
    assert new[list(tables.ADDED_TO_CLAIMS)].isna().all(axis=None)
    assert set(old["format_version"]) == {1} and set(new["format_version"]) == {2}


@pytest.mark.parametrize(
    ("content", "message"), [("a,b\n1,2\n", "not a cbmlib table"), ("format_version\n3\n", "newer")]
)
def test_a_table_that_is_not_ours_is_left_alone(tmp_path, content, message):
    path = tmp_path / "results" / "metrics.csv"
    path.parent.mkdir()
    path.write_text(content)
    with pytest.raises(CbmlibError, match=message):
        tables.update_table(tmp_path, "metrics", "01", pd.DataFrame({"value": [1]}))
    assert path.read_text() == content


@pytest.mark.parametrize(
    ("metric", "unit", "ours", "trivial"),
    [
        ("margin", "", "0.700", ""),
        ("top_2_accuracy", "%", "70.0", ""),
        ("after_3_groups_accuracy", "%", "70.0", "50"),
        ("wrong_0.1_intervention_auc", "%", "70.0", "50"),
        ("rounded_concept_auc", "%", "70.0", "50"),
        ("corrected_leakage", "nats", "0.700", "0"),
    ],
)
def test_a_claim_may_be_on_any_metric(metric, unit, ours, trivial):
    results = results_with({})
    results["mnist", "majority", "concept_auc"] = Sample(np.full(10, 0.5))
    results["mnist", "cem", metric] = Sample(np.full((3, 10), 0.7))
    quantity = result("mnist", "cem", metric)
    row = judge(Claim("Mine", "It is high", None, quantity, (above(quantity, 0.1),)), results)
    assert (row["verdict"], row["unit"]) == ("reproduced", unit)
    (shown,) = summary.readable(pd.DataFrame([row])).to_dict("records")
    assert (shown["Ours [95%]"].split()[0], shown["Trivial"]) == (ours, trivial)


def test_a_summary_puts_a_users_own_model_and_metric_first(tmp_path):
    def metrics(values):
        rows = [
            {"model": model, "metric": metric, "seed": seed, "value": value}
            for (model, metric), by_seed in values.items()
            for seed, value in enumerate(by_seed)
        ]
        return pd.DataFrame(rows).assign(dataset="xor", data="XOR", scale="quick")

    committed = {
        ("majority", "task_accuracy"): (0.5, 0.5),
        ("cem", "task_accuracy"): (0.8, 0.9),
        ("cem", "leakage"): (0.1, 0.3),
    }
    added = {("mine", "task_accuracy"): (0.6, 0.7), ("mine", "margin"): (1, 2)}
    tables.update_table(tmp_path / "shipped", "metrics", "01", metrics(committed))
    tables.update_table(tmp_path / "out", "metrics", "01", metrics(committed | added))
    lines = summary.closing_lines(tmp_path / "out", tmp_path / "shipped", ["01"], ["01"], ending=[])
    assert [line.split() for line in lines if line.startswith("  ")] == [
        ["dataset", "model", "task_accuracy", "margin", "leakage"],
        ["xor", "mine", "65.0", "(50.0)", "1.500"],
        ["xor", "cem", "85.0", "(50.0)", "0.200"],
    ]
