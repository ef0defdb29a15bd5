from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib.colors import rgb_to_hsv, to_rgb

from cbmlib import CbmlibError
from cbmlib.measures import Sample
from cbmlib.models import RECIPES
from cbmlib.plotting import panels
from cbmlib.report import figures, paper1, paper2, summary, tables
from cbmlib.report.claims import Claim, Quantity, above, below, judge, within
from cbmlib.report.verdicts import conclude
from cbmlib.study import Results, Study, variant

ANY = Quantity("mnist", paper1.BL, "task_accuracy")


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


@pytest.mark.parametrize(("baseline", "verdict"), [(0.705, "reproduced"), (0.72, "not reproduced")])
def test_table_2_judges_the_comparison_in_points(baseline, verdict):
    row = judge(paper1.table_2("mnist")[0], results_with({paper1.BL: 0.7, "probcbm": baseline}))
    assert (row["published"], row["ours"], row["trivial"]) == (89.67, 70, 50)
    assert row["tested_value"] == pytest.approx(70 - 100 * baseline)
    assert row["verdict"] == verdict


def test_a_claim_counts_the_seeds_that_were_measured():
    results, claim = results_with({paper1.BL: 0.7, "probcbm": 0.7}), paper1.table_2("mnist")[0]
    results.seeds = [0, 1, 2, 3, 4]
    assert judge(claim, results)["seeds"] == 3


def test_both_bottlenecks_must_beat_every_other_setting():
    claim = next(claim for claim in paper1.table_8() if claim.headline)
    accuracies = dict(zip(paper1.TABLE_8, (0.8, 0.95, 0.8, 0.9), strict=True))
    row = judge(claim, results_with(accuracies))
    assert (row["verdict"], row["tested_value"]) == ("not reproduced", -5)
    accuracies[variant(paper1.BL, beta_cib=0)] = 0.85
    assert judge(claim, results_with(accuracies))["verdict"] == "reproduced"


def judged(claim, values):
    """`values` is by dataset, model and metric."""
    results = Results([0, 1, 2], descriptions={key[0]: "made up" for key in values})
    for key, value in values.items():
        results[key] = Sample(np.full((3, 10), value))
    results[claim.quantity.dataset, "majority", "task_accuracy"] = Sample(np.zeros(10))
    row = judge(claim, results)
    return row["verdict"], row["tested_value"]


def test_figure_3_compares_two_losses():
    accuracies = {"independent-cbm": (0.7, 0.1), "joint-cbm": (0.8, 0.3)}
    values = {
        (dataset, model, "task_accuracy"): value
        for model, pair in accuracies.items()
        for dataset, value in zip(("cub", "few"), pair, strict=True)
    }
    assert judged(paper2.figure_3("few")[0], values) == ("reproduced", 10)


def test_l_int_must_beat_both_conventions_of_intervention():
    areas = {"logit-cbm+lint": 0.6, "logit-cbm": 0.4, paper2.fixed("logit-cbm"): 0.65}
    values = {("cub-incomplete", model, "intervention_auc"): area for model, area in areas.items()}
    assert judged(paper2.figures_6_and_8()[0], values) == ("not reproduced", -5)


@pytest.mark.parametrize(
    ("task", "auc", "expected"),
    [
        (0.85, 0.9, ("reproduced", 5)),
        (0.9, 0.87, ("reproduced", 3)),
        (0.89, 0.9, ("not reproduced", 1)),
    ],
)
def test_one_fall_is_enough_for_randint_to_cost_fidelity(task, auc, expected):
    values = {}
    for metric, value in (("task_accuracy", task), ("concept_auc", auc)):
        values["cub-incomplete", "hybrid-cbm", metric] = 0.9
        values["cub-incomplete", paper2.HYBRID_RANDINT, metric] = value
    assert judged(paper2.section_6_1()[-1], values) == expected


def test_withheld_and_absent_runs_get_no_verdict():
    results = results_with({paper1.BL: 0.9, "probcbm": 0.5})
    withheld = judge(paper1.table_2("mnist")[0], results, why_withheld="capped")
    assert (withheld["verdict"], withheld["ours"]) == ("not run", 90)
    absent = judge(paper1.table_2("chexpert")[0], results)
    assert absent["verdict"] == "not run"
    assert "ours" not in absent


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
        ("corrected_leakage", "nats", "0.700", "0"),
    ],
)
def test_a_claim_may_be_on_any_metric(metric, unit, ours, trivial):
    results, quantity = results_with({}), Quantity("mnist", paper1.BL, metric)
    results["mnist", paper1.BL, metric] = Sample(np.full((3, 10), 0.7))
    row = judge(Claim("Mine", "It is high", None, quantity, (above(quantity, 0.1),)), results)
    assert (row["verdict"], row["unit"]) == ("reproduced", unit) and metric in row["tested"]
    (shown,) = summary.readable(pd.DataFrame([row])).to_dict("records")
    assert (shown["Ours [95%]"].split()[0], shown["Trivial"]) == (ours, trivial)
    _, ax = panels(1)
    figures.compare(ax, results, "mnist", [paper1.BL], metric)
    assert ax.get_xlabel() == (f"{metric} ({unit})" if unit else metric)


def test_a_long_rule_is_shown_whole_and_the_options_of_pandas_stay(tmp_path):
    study = Study("01_mine", seeds=3, out=tmp_path)
    study.results = results_with({paper1.BL: 0.7})
    wording = "-".join(["long"] * 30)
    claim = Claim("Mine", "It is high", None, ANY, rules=(above(ANY, 1, wording),))
    with pd.option_context("display.max_colwidth", 50):
        shown = conclude(study, [claim])
        assert wording in repr(shown) and wording in shown._repr_html_()
        assert pd.options.display.max_colwidth == 50
    assert shown.loc[("Mine", "It is high"), "Verdict"] == "reproduced"


def test_a_model_needs_no_colour(monkeypatch):
    for name, colour in (("mine", None), ("yours", None), ("red", "#ff0000")):
        monkeypatch.setitem(RECIPES, name, replace(RECIPES["cem"], colour=colour, marker="x"))
    mine, yours, red = (figures.colour_of(variant(name)) for name in ("mine", "yours", "red"))
    assert mine == figures.colour_of(variant("mine+lint")) != yours
    assert rgb_to_hsv(to_rgb(mine))[1] > 0.5  # far from the baselines' grey
    assert (red, figures.marker_of(variant("red"))) == ("#ff0000", "x")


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
