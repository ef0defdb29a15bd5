"""Intervention curves against a naive loop and closed forms, and withholding groups."""

from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
from layouts import write_cub

from cbmlib import CbmlibError
from cbmlib.data import ConceptData, Split, keep_groups, load, synthetic
from cbmlib.interventions import Expert, curves, intervention_curve
from cbmlib.models import RECIPES, ConceptModel, Settings, predict
from cbmlib.training import train

SETTINGS = Settings(learning_rate=0.05, epochs=20)


@pytest.fixture(scope="module")
def blurred():
    """Four concepts in three groups, hard to see. The label is all of them in binary."""
    rng = np.random.default_rng(0)

    def draw(rows):
        c = rng.random((rows, 4)) < 0.5
        return Split(c + rng.normal(0, 0.6, c.shape), c, c @ [8, 4, 2, 1])

    splits = {"train": draw(600), "val": draw(100), "test": draw(600)}
    groups = {"pair": [0, 2], "b": [1], "d": [3]}
    return ConceptData("blurred", splits, list("abcd"), [*map(str, range(16))], groups)


@pytest.fixture(scope="module")
def hard(blurred):
    return train("independent-cbm", blurred, SETTINGS.changed(epochs=100), device="cpu")


def right_with(model, data, is_set):
    """`is_set` is (rows, groups), or one such row for all."""
    test, is_set = data["test"], np.atleast_2d(is_set)
    interventions = {
        data.concept_names[column]: np.where(is_set[:, index], test.c[:, column], np.nan)
        for index, group in enumerate(data.concept_groups.values())
        for column in group
    }
    return predict(model, test.x, interventions).labels == test.y


@pytest.mark.parametrize("name", ["logit-cbm", "cem", "hybrid-cbm"])
def test_a_random_curve_is_the_mean_over_all_subsets(name, blurred):
    model = train(name, blurred, SETTINGS, device="cpu")
    curve = intervention_curve(model, blurred, Expert(repeats=60))
    exact = [
        np.mean(
            [right_with(model, blurred, np.isin(range(3), s)) for s in combinations(range(3), n)]
        )
        for n in range(4)
    ]
    assert [point.mean for point in curve.points] == pytest.approx(exact, abs=0.006)
    assert curve.area.mean == pytest.approx(np.mean(exact), abs=0.003)


@pytest.mark.parametrize("head", ["linear", "prototype"])
@pytest.mark.parametrize(
    "name",
    [
        n
        for n in RECIPES
        if n not in ("beyond-cbm", "benign-cem", "filtered-black-box", "chain-cbm")
    ],
)
@pytest.mark.usefixtures("no_anchors", "brief_solvers")
def test_summed_moves_give_the_curve_that_decoding_gives(name, head, blurred, monkeypatch):
    model = train(name, blurred, SETTINGS.changed(epochs=3, head=head, samples=2), device="cpu")
    c = np.where(np.random.default_rng(0).random((600, 4)) < 0.1, np.nan, blurred["test"].c)
    data = replace(
        blurred,
        splits={**blurred.splits, "test": replace(blurred["test"], c=c)},
        concept_groups={"pair": [0, 2], "overlap": [2, 3], "b": [1], "again": [1]},
    )

    def points():
        experts = Expert(), Expert(error_rate=0.3), Expert(order="uncertain")
        return [[p.values for p in intervention_curve(model, data, e).points] for e in experts]

    with monkeypatch.context() as patched:
        patched.setattr(curves, "_labels_by_decoding", lambda *_, **__: pytest.fail("it decoded"))
        summed = points()
        patched.setattr(curves, "MANY_GROUPS", 0)
        by_running_totals = points()
    monkeypatch.setattr(ConceptModel, "interventions_add_up", False)
    decoded = points()
    assert np.mean(np.not_equal(summed, decoded)) < 0.001  # rounding may break a tie
    assert np.mean(np.not_equal(by_running_totals, decoded)) < 0.001


def test_the_uncertain_order_matches_a_naive_loop(hard, blurred):
    p = predict(hard, blurred["test"].x).concept_probabilities
    doubt = np.column_stack(
        [(1 / abs(p[:, g] - 0.5)).max(1) for g in blurred.concept_groups.values()]
    )
    is_set = np.zeros_like(doubt, bool)
    for point in intervention_curve(hard, blurred, Expert(order="uncertain")).points:
        assert np.array_equal(point.values[0], right_with(hard, blurred, is_set))
        is_set[np.arange(len(p)), np.where(is_set, -1, doubt).argmax(1)] = True


@pytest.mark.parametrize("rate", [0, 0.1, 0.5, 1])
def test_a_pure_model_is_right_when_all_four_answers_are(hard, blurred, rate):
    curve = intervention_curve(hard, blurred, Expert(error_rate=rate, repeats=20))
    assert curve.points[-1].mean == pytest.approx((1 - rate) ** 4, abs=0.015)


def test_models_share_their_orders_and_need_one_pass_of_the_encoder(hard, blurred, monkeypatch):
    other = train("cem", blurred, SETTINGS.changed(epochs=1), device="cpu")
    monkeypatch.setattr(ConceptModel, "interventions_add_up", False)  # so that masks are seen
    encode, decode, rows, masks = ConceptModel.encode, ConceptModel.decode, [], []
    monkeypatch.setattr(ConceptModel, "encode", lambda m, x: rows.append(len(x)) or encode(m, x))
    monkeypatch.setattr(ConceptModel, "decode", lambda *a: masks.extend(a[3:]) or decode(*a))

    def seen(model, expert=None, seed=0):
        rows.clear(), masks.clear()
        intervention_curve(model, blurred, expert, seed=seed)
        assert sum(rows) == len(blurred["test"])
        return [mask.tolist() for mask in masks if not mask.all()]

    assert seen(hard) == seen(other) == seen(hard, Expert(error_rate=0.3)) != seen(hard, seed=1)
    assert all((mask[:, 0] == mask[:, 2]).all() for mask in masks)


def test_a_concept_in_no_group_is_set_on_its_own(hard, blurred):
    partly = replace(blurred, concept_groups={"pair": [0, 2]})
    assert intervention_curve(hard, partly).area.mean == intervention_curve(hard, blurred).area.mean
    assert keep_groups(partly, 2).concept_names == keep_groups(blurred, 2).concept_names


def test_mistakes_are_named(hard, blurred, easy):
    mistakes = {
        "Did you mean 'uncertain'": lambda: Expert(order="uncertainty"),
        "from 0 to 1": lambda: Expert(error_rate=10),
        "repeats must be": lambda: Expert(repeats=0),
        "not those of easy": lambda: intervention_curve(hard, easy),
        "Unknown split": lambda: intervention_curve(hard, blurred, split="validation"),
        "from 0 to 3": lambda: intervention_curve(
            hard, replace(blurred, concept_groups={"g": [4]})
        ),
        "from 1 to 3, not 0": lambda: keep_groups(blurred, 0),
        "seed must be": lambda: keep_groups(blurred, 1, seed=None),
        "whole ConceptData": lambda: intervention_curve(hard, blurred["test"]),
        "one Expert": lambda: intervention_curve(hard, blurred, "uncertain"),
        "from 1 to 3, not 1.5": lambda: keep_groups(blurred, 1.5),
    }
    for message, call in mistakes.items():
        with pytest.raises(CbmlibError, match=message):
            call()


def test_cub_incomplete_is_the_known_draw(tmp_path):
    write_cub(tmp_path)
    complete, data = load("cub", tmp_path), load("cub-incomplete", tmp_path)
    assert [list(complete.concept_groups).index(name) for name in data.concept_groups] == [
        0,
        8,
        9,
        12,
        17,
        21,
        25,
    ]
    assert (data.name, len(data.concept_names)) == ("cub-incomplete", 22)


@pytest.mark.parametrize("seed", [0, 1, 42])
def test_fewer_groups_are_a_subset_with_the_same_columns(seed):
    birds, smaller, names = synthetic.birds(), set(), set()
    for count in range(1, 29):
        data = keep_groups(birds, count, seed)
        assert len(data.concept_groups) == count
        assert smaller < set(data.concept_groups)
        for group, columns in data.concept_groups.items():
            assert np.array_equal(
                data["val"].c[:, columns], birds["val"].c[:, birds.concept_groups[group]]
            )
            assert all(data.concept_names[column].startswith(group) for column in columns)
        smaller, names = set(data.concept_groups), names | {data.name}
    assert len(names) == 28
    assert ("cub-incomplete" in names) == (seed == 42)
