"""Notebook 11's machinery: the noise, the search, the information measures and the targets."""

from dataclasses import replace

import numpy as np
import pytest

from cbmlib.data import ConceptData, Images, Split
from cbmlib.data.synthetic import noisy
from cbmlib.interventions import intervention_curve
from cbmlib.measures import Sample
from cbmlib.models import Settings, predict
from cbmlib.report import scorecard, targets
from cbmlib.report.claims import Claim, Quantity, above
from cbmlib.report.measurements import measure_information
from cbmlib.report.setup import lint_weights, tried_settings
from cbmlib.scales import scale_of
from cbmlib.scorecard import Scorecard
from cbmlib.study import Results, variant


def test_noise_sets_a_tenth_of_the_values_to_black_or_white():
    grey = Split(Images(np.full((4, 9, 9), 99, np.uint8)), np.zeros((4, 1)), np.zeros(4, int))
    first, again, other = (noisy(grey, 64, seed).x for seed in (0, 0, 1))
    values = np.stack([np.asarray(first.open(row)) for row in range(4)])
    assert [(values == v).mean() for v in (0, 99, 255)] == pytest.approx(
        [0.05, 0.9, 0.05], abs=0.01
    )
    assert values.shape == (4, 64, 64, 3) and not np.array_equal(values[0], values[1])
    assert first.digest() == again.digest() != other.digest()


@pytest.fixture
def small_study(tmp_path):
    def make(seeds, epochs=4, **changes):
        scale = replace(scale_of("standard", "both"), information_seeds=2, **changes)
        settings = Settings(epochs=epochs) if epochs else None
        return Scorecard("test", settings, scale=scale, seeds=seeds, out=tmp_path, jobs=1)

    return make


@pytest.mark.slow
def test_every_model_gets_the_same_search_on_validation_rows(easy, small_study):
    study, models = small_study(2), ["joint-cbm", "cem+lint", "filtered-black-box"]
    scrambled = replace(easy["test"], y=easy["test"].y[::-1])
    data = replace(easy, splits=easy.splits | {"test": scrambled})
    study.compare(data, models)
    trials = tried_settings(study).groupby("model")
    assert trials.size().to_dict() == {"joint-cbm": 3, "cem": 3, "black-box": 3, "cem+lint": 2}

    def area(rate):
        (model,) = study.models(data, variant("joint-cbm", learning_rate=rate), seeds=1)
        return intervention_curve(model, data, split="val").area.mean

    areas = {rate: area(rate) for rate in study.scale.tried_rates}
    assert trials.get_group("joint-cbm")["validation"].tolist() == pytest.approx([*areas.values()])
    assert study.settings(data, "joint-cbm").learning_rate == max(areas, key=areas.get)
    with_lint = study.settings(data, "cem+lint")
    assert with_lint.lint_weight and with_lint.changed(lint_weight=0) == study.settings(data, "cem")
    (shown,) = lint_weights(study, study.searches[1], data, ["cem"]).to_dict("records")
    assert list(shown) == ["weight 1", "weight 10", "chosen"]
    assert float(shown["chosen"]) == with_lint.lint_weight
    for weight, area in zip((1, 10), trials.get_group("cem+lint")["validation"], strict=True):
        assert shown[f"weight {weight}"].startswith(f"{area:.1%}")
    assert study.settings(data, "filtered-black-box") == study.settings(data, "black-box")


@pytest.mark.slow
def test_a_users_table_is_standardised_and_trained_to_the_end(easy, small_study):
    scaled = {name: replace(split, x=15 * split.x + 100) for name, split in easy.splits.items()}
    study = small_study(1, epochs=None, tried_rates=[0.01])
    results = study.compare(replace(easy, splits=scaled), ["independent-cbm"])
    assert results["easy", "independent-cbm", "task_accuracy"].mean > 0.95


def test_an_unseen_class_is_scored_apart(easy, small_study):
    splits = {name: split[split.y < 3] for name, split in easy.splits.items()}
    data, study = (
        replace(easy, splits=splits | {"shift": easy["test"]}),
        small_study(1),
    )
    results, rows = study.compare(data, ["benign-cem"]), easy["test"]
    right = predict(study.models(data, "benign-cem")[0], rows.x).labels == rows.y
    assert results["easy-shift", "benign-cem", "unseen_class_accuracy"].mean == 0
    assert (
        results["easy-shift", "benign-cem", "seen_class_accuracy"].mean == right[rows.y < 3].mean()
    )


@pytest.mark.slow
def test_information_where_the_truth_is_known(small_study):
    """The label is two fair bits: a is a concept, b is only in the input, and c is idle."""
    rng = np.random.default_rng(0)
    bits = rng.random((1800, 3)) < 0.5
    rows = Split(
        2 * bits - 1 + rng.normal(0, 0.1, bits.shape), bits[:, [2, 0]], bits[:, :2] @ [2, 1]
    )
    splits = {"train": rows[:1000], "val": rows[1000:1200], "test": rows[1200:]}
    data, study = (
        ConceptData("bits", splits, [*"ca"], [*"0123"]),
        small_study(3, 15, tried_rates=[0.05]),
    )
    measure_information(study, data, ["hard-cbm", "small-hybrid-cbm"])
    results, bit = study.results, np.log(2)
    for model, metric, truth in (
        ("concepts-only", "input_information", bit),
        ("concepts-only", "group_information", bit),
        ("hard-cbm", "leakage", 0),
        ("hard-cbm", "corrected_leakage", 0),
        ("hard-cbm", "localized_information", bit),
        ("small-hybrid-cbm", "leakage", bit),
        ("small-hybrid-cbm", "corrected_leakage", bit),
        ("small-hybrid-cbm", "localized_information", 0),  # its side units know a as well
    ):
        assert results["bits", model, metric].mean == pytest.approx(truth, abs=0.05), (
            model,
            metric,
        )
    assert set(results.table().query("model == 'hard-cbm'")["seed"]) == {0, 1}  # none is made up


def results_with(percentages):
    """Each model is right on its share of 1,000 rows; a negative share counts from the end."""
    results = Results([0], descriptions={"d": ""})
    for model, percent in percentages.items():
        is_right = np.arange(1000) < 10 * abs(percent)
        results["d", model, "intervention_auc"] = Sample(is_right[:: int(np.sign(percent))])
    return results


def test_a_target_goes_by_its_mean_and_says_whether_chance_could_undo_it():
    rivals = {"black-box": -60.5, "cem": 60, "filtered-black-box": 90}
    results = results_with({"chain-cbm": 60, **rivals})
    ours, *theirs = (Quantity("d", variant(m), "intervention_auc") for m in ("chain-cbm", *rivals))
    claims = [Claim("Target 1", "", None, ours, (above(ours - rival, -1),)) for rival in theirs]
    verdicts = targets.verdicts(claims, results)
    assert verdicts["verdict"].tolist() == ["met", "met", "missed"]
    assert verdicts["by_interval"].tolist() == ["undecided", "met", "missed"]
    assert set(targets.verdicts(claims, results, "capped")["verdict"]) == {"not run"}


def test_the_best_rival_is_no_control_and_no_point_of_a_sweep():
    swept = variant("cem", lint_weight=100)
    results = results_with({"cem": 60, "cem+lint": 61, "filtered-black-box": 90, swept: 99})
    assert scorecard.best_rival(results, "d") == variant("cem+lint")
