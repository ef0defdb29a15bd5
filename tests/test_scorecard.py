"""The scorecard's search and table, and the measures and rules of notebooks 11 and 12."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from cbmlib.data import ConceptData, Images, Split
from cbmlib.data.synthetic import noisy
from cbmlib.interventions import intervention_curve
from cbmlib.measures import Sample
from cbmlib.models import Settings, predict
from cbmlib.report.scorecard import card
from cbmlib.report.setup import tried_settings
from cbmlib.scales import scale_of
from cbmlib.scorecard import Scorecard
from cbmlib.study import Measure, Results, variant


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
    def make(seeds, epochs=4, **options):
        settings = Settings(epochs=epochs) if epochs else None
        return Scorecard(
            "test", settings, scale="standard", seeds=seeds, out=tmp_path, jobs=1, **options
        )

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

    areas = {rate: area(rate) for rate in (0.001, 0.003, 0.01)}
    assert trials.get_group("joint-cbm")["validation"].tolist() == pytest.approx([*areas.values()])
    assert study.settings(data, "joint-cbm").learning_rate == max(areas, key=areas.get)
    with_lint = study.settings(data, "cem+lint")
    assert with_lint.lint_weight and with_lint.changed(lint_weight=0) == study.settings(data, "cem")
    assert with_lint.lint_weight == (1, 10)[trials.get_group("cem+lint")["validation"].argmax()]
    assert study.settings(data, "filtered-black-box") == study.settings(data, "black-box")


@pytest.mark.slow
def test_a_users_table_is_standardised_and_trained_to_the_end(easy, small_study):
    scaled = {name: replace(split, x=15 * split.x + 100) for name, split in easy.splits.items()}
    study = small_study(1, epochs=None, learning_rates=[0.01])
    results = study.compare(replace(easy, splits=scaled), ["independent-cbm"])
    assert results["easy", "independent-cbm", "task_accuracy"].mean > 0.95


def test_a_shift_and_its_unseen_class_are_scored_apart(easy, small_study):
    rows = easy["test"]
    splits = {name: split[split.y < 3] for name, split in easy.splits.items()}
    data = replace(easy, splits=splits | {"shift": rows})
    study = small_study(1, learning_rates=[0.05])
    results = study.compare(data, ["joint-cbm"])
    is_right = predict(study.models(data, "joint-cbm")[0], rows.x).labels == rows.y
    assert results["easy-shift", "joint-cbm", "unseen_class_accuracy"].mean == 0
    seen = results["easy-shift", "joint-cbm", "seen_class_accuracy"]
    assert seen.mean == is_right[rows.y < 3].mean()
    shown = card(results, data, ["joint-cbm"]).loc["Joint CBM"]
    assert shown["accuracy"].startswith(f"{is_right[rows.y < 3].mean():.1%}")
    assert shown["shifted"].startswith(f"{is_right.mean():.1%}")


def defined_in(number, **names):
    """Run the notebook's cells tagged `definitions` among `names`, and return what is defined."""
    (path,) = (Path(__file__).parent.parent / "notebooks").glob(f"{number}_*.ipynb")
    names["__name__"] = "__main__"
    for cell in json.loads(path.read_bytes())["cells"]:
        if "definitions" in cell["metadata"].get("tags", []):
            exec("".join(cell["source"]), names)
    return names


@pytest.fixture(scope="module")
def page():
    return defined_in("11", scale=scale_of("standard"))


@pytest.fixture(scope="module")
def three_bits():
    """The label is two fair bits: a is a concept, b is only in the input, and c is idle."""
    rng = np.random.default_rng(0)
    bits = rng.random((1800, 3)) < 0.5
    x = 2 * bits - 1 + rng.normal(0, 0.1, bits.shape)
    rows = Split(x, bits[:, [2, 0]], bits[:, :2] @ [2, 1])
    splits = {"train": rows[:1000], "val": rows[1000:1200], "test": rows[1200:]}
    return ConceptData("bits", splits, [*"ca"], [*"0123"])


@pytest.mark.slow
def test_notebook_11_measures_information_where_the_truth_is_known(page, three_bits, small_study):
    bit = np.log(2)
    assert page["right_sides"](three_bits).mean().tolist() == pytest.approx([bit, bit], abs=0.05)

    truths = {
        ("hard-cbm", "corrected_leakage"): 0,
        ("hard-cbm", "localized_information"): bit,
        ("small-hybrid-cbm", "corrected_leakage"): bit,
        ("small-hybrid-cbm", "localized_information"): 0,  # its side units know a as well
    }
    study = small_study(1, 15, learning_rates=[0.05])
    measures = [Measure(page["sufficiency"]), Measure(page["localization"])]
    results = study.measure(three_bits, ["hard-cbm", "small-hybrid-cbm"], measures)
    estimates = {key: results["bits", *key].mean for key in truths}
    assert estimates == pytest.approx(truths, abs=0.05)


@pytest.mark.slow
def test_notebook_11_keeps_the_audits_verdicts_and_gaps(page, three_bits, small_study):
    """A Hybrid's side units keep the bit b, and repeat the concept a."""
    study = small_study(1, 15, learning_rates=[0.05])
    audit = Measure(page["audit_results"], options=(True,))
    results = study.measure(three_bits, ["small-hybrid-cbm"], [audit])

    def kept(name):
        return results["bits", "small-hybrid-cbm", f"audit_{name}"].mean

    verdicts = {"sufficient": "yes", "localized": "no", "benign": "no", "two_sided": "no"}
    assert {name: page["WORDS"][round(kept(name))] for name in verdicts} == verdicts
    gaps = [kept(f"{name}_gap_estimate") for name in ("sufficiency", "lowest", "highest")]
    assert gaps == pytest.approx([0, -np.log(2), 0], abs=0.05)


def test_notebook_11_counts_the_identitys_terms_as_on_paper(page):
    """In bits, a sum of two fair bits has the entropy 1.5, so it says 0.5 of either one."""
    in_bits = page["terms_of_the_identity"]()[["left", "right", "tie", "repeat"]] / np.log(2)
    assert in_bits.to_numpy() == pytest.approx(np.array([[1, 0.5, 0.5, 0], [0, 0.5, 0.5, 1]]))


def test_in_notebook_11_a_doubt_is_neither_a_yes_nor_a_no(page):
    assert page["all_of"](["yes", "yes"]) == "yes"
    assert page["all_of"](["yes", "unknown", "no"]) == "no"
    assert page["all_of"](["yes", "unknown"]) == page["all_of"]([]) == "unknown"
    assert page["agreed"](["yes"] * 4 + ["no"]) == "yes"
    assert page["agreed"](["no"] * 4 + ["yes"]) == "no"
    assert page["agreed"](["yes"] * 3 + ["unknown"] * 2) == "unknown"
    assert page["agreed"](["no"] + ["unknown"] * 4) == "unknown"


def test_notebook_11_gives_both_annotators_the_same_rows(page, three_bits):
    test = three_bits["test"]
    second_labels = np.full_like(test.c, np.nan)
    second_labels[[3, 7]] = 1 - test.c[[3, 7]]
    data = page["with_both_opinions"](three_bits, second_labels)
    first = data["first_opinion"]
    second = data["second_opinion"]
    for rows in (first, second):
        assert np.array_equal(rows.x, test.x[[3, 7]]) and np.array_equal(rows.y, test.y[[3, 7]])
    assert np.array_equal(first.c, test.c[[3, 7]]) and np.array_equal(second.c, 1 - first.c)
    assert np.array_equal(data["test"].c, test.c)


def test_in_notebook_12_a_model_follows_if_it_is_nearer_to_the_independent_cbm():
    results = Results([0])
    shares = {"black-box": 30, "independent-cbm": 50, "cem": 35, "mixcem": 40, "chain-cbm": 45}
    for model, percent in shares.items():
        results["cebab", model, "what_if_accuracy"] = Sample(np.arange(1000) < 10 * percent)
    follows = defined_in("12", results=results)["follows"]
    assert [follows(model) for model in ("cem", "mixcem", "chain-cbm")] == ["no", "unknown", "yes"]
