"""Which concept to check next: against naive loops, and in a world whose answers are known."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch
from scipy.stats import entropy

from cbmlib import CbmlibError
from cbmlib.data import ConceptData, Split
from cbmlib.interventions import (
    Expert,
    best_fixed_order,
    choosing,
    curves,
    intervention_curve,
    next_concept,
    sums,
)
from cbmlib.models import Settings, predict
from cbmlib.training import train
from cbmlib.widgets import Corrector

NAMES = ["a", "b", "d", "size=s", "size=m", "size=l"]
GROUPS = {"pair": [0, 1], "size": [3, 4, 5], "overlap": [1, 2], "d": [2]}
RECIPES = ["hard-cbm", "cem", "hybrid-cbm", "probcbm", "benign-cem", "chain-cbm"]


@pytest.fixture(scope="module")
def mixed():
    """Three yes/no concepts and a category, all hard to see. b mostly repeats a."""
    rng = np.random.default_rng(0)

    def draw(rows):
        a, flips, d = rng.random((3, rows)) < [[0.5], [0.2], [0.5]]
        size = rng.integers(3, size=rows)
        c = np.column_stack([a, a ^ flips, d, np.eye(3)[size]])
        return Split(c + rng.normal(0, 0.7, c.shape), c, np.where(d, size, a))

    splits = {"train": draw(400), "val": draw(100), "test": draw(40)}
    splits["test"].c[::7, 2] = np.nan
    return ConceptData("mixed", splits, NAMES, ["0", "1", "2"], GROUPS)


@pytest.fixture(scope="module", params=RECIPES)
def model(request, mixed):
    with pytest.MonkeyPatch.context() as patched:
        patched.setattr("cbmlib.training.trainer.anchor_for", lambda *_: None)
        settings = Settings(learning_rate=0.05, epochs=6, samples=2)
        return train(request.param, mixed, settings, device="cpu")


def answer(model, x, known):
    return predict(model, x, dict(zip(NAMES, known.T, strict=True))).probabilities


def naive_gains(model, x, known):
    """Try every value of every group, by `predict`."""
    with torch.no_grad():
        updated = model.concepts_after(model.encode(torch.tensor(x)), torch.tensor(known))
    p = predict(model, x).concept_probabilities if updated is None else updated.numpy()
    p = np.where(np.isnan(known), p, known)
    gains = []
    for name, columns in GROUPS.items():
        values = np.eye(3) if name == "size" else product([0, 1], repeat=len(columns))
        mixture = expected_entropy = 0
        for value in map(np.array, values):
            if name == "size":
                chance = p[:, columns] @ value
            else:
                chance = np.where(value, p[:, columns], 1 - p[:, columns]).prod(1)
            trial = known.copy()
            trial[:, columns] = np.where(np.isnan(known[:, columns]), value, known[:, columns])
            after = answer(model, x, trial)
            mixture += chance[:, None] * after
            expected_entropy += chance * entropy(after, axis=1)
        gains.append(entropy(mixture, axis=1) - expected_entropy)
    return np.column_stack(gains)


def test_the_gains_match_a_naive_loop(model, mixed, monkeypatch):
    monkeypatch.setattr(sums, "CELLS", 40_000)  # several batches
    test = mixed["test"]
    known = np.full_like(test.c, np.nan)
    known[::2, 1] = test.c[::2, 1]
    known[::3, 3:] = test.c[::3, 3:]
    advice = next_concept(model, test.x, dict(zip(NAMES, known.T, strict=True)), data=mixed)
    expected = naive_gains(model, test.x, known)
    expected[::3, 1] = np.nan
    assert advice.gains.to_numpy() == pytest.approx(expected, abs=1e-5, nan_ok=True)
    assert advice.gain == pytest.approx(np.nanmax(expected, 1), abs=1e-5)
    assert list(advice.names) == list(advice.gains.idxmax(axis=1))
    assert advice.gain.max() > 1e-3


def test_the_informative_curve_matches_a_naive_loop(model, mixed):
    test = mixed["test"]
    known = np.full_like(test.c, np.nan)
    was_asked = np.zeros((len(test), len(GROUPS)), bool)
    is_clear = np.ones(len(test), bool)  # whether no choice so far was a tie
    for point in intervention_curve(model, mixed, Expert(order="informative")).points[:-1]:
        is_right = answer(model, test.x, known).argmax(1) == test.y
        assert np.array_equal(point.values[0][is_clear], is_right[is_clear])
        gains = np.where(was_asked, -1, naive_gains(model, test.x, known))
        is_clear &= np.diff(np.sort(gains))[:, -1] > 1e-5
        for row, group in enumerate(gains.argmax(1)):
            columns = list(GROUPS.values())[group]
            known[row, columns] = test.c[row, columns]
            was_asked[row, group] = True
    assert is_clear.any()


def test_the_best_fixed_order_matches_a_naive_loop(model, mixed):
    def with_groups(rows, names):
        is_set = np.isin(range(6), [column for name in names for column in GROUPS[name]])
        return answer(model, rows.x, np.where(is_set, rows.c, np.nan))

    val, test = mixed["val"], mixed["test"]
    order = best_fixed_order(model, mixed)
    curve = intervention_curve(model, mixed, Expert(order="best-fixed"))
    assert sorted(order) == sorted(GROUPS)
    for count in range(len(order)):
        trials = [with_groups(val, [*order[:count], name]) for name in order[count:]]
        assert np.argmax([(trial.argmax(1) == val.y).sum() for trial in trials]) == 0
        is_right = with_groups(test, order[:count]).argmax(1) == test.y
        assert np.array_equal(curve.points[count].values[0], is_right)


def test_running_totals_give_the_curve_that_decoding_gives(model, mixed, monkeypatch):
    def points():
        return [p.values for p in intervention_curve(model, mixed, Expert(error_rate=0.3)).points]

    monkeypatch.setattr(curves, "MANY_GROUPS", 0)
    summed = points()
    monkeypatch.setattr(curves, "_labels_between", curves._labels_by_decoding)
    assert np.array_equal(summed, points())


# In this world the label is the concept a or b, as a plain third input says. Neither can be seen,
# and the concept "noise" is the most uncertain of all.
CHANCES = [0.3, 0.3, 0.5]


@pytest.fixture(scope="module")
def switch():
    rng = np.random.default_rng(0)

    def draw(rows):
        c = rng.random((rows, 3)) < CHANCES
        takes_a = rng.random(rows) < 0.3
        return Split(takes_a[:, None], c, np.where(takes_a, c[:, 0], c[:, 1]))

    splits = {"train": draw(10), "val": draw(300), "test": draw(300)}
    return ConceptData("switch", splits, ["a", "b", "noise"], ["no", "yes"])


def chances(x):
    return torch.tensor(CHANCES).expand(len(x), -1)


def exact_model(x, concepts, mask):
    a, b, _ = concepts.where(mask, chances(x)).T
    yes = a.where(x[:, 0] == 1, b)
    return torch.stack([1 - yes, yes], 1)


def test_a_users_model_asks_for_the_concept_that_decides_each_row(switch):
    advice = next_concept(exact_model, [[1], [0]], data=switch, concept_probabilities=chances)
    assert list(advice.names) == ["a", "b"]
    assert advice.gains.to_numpy() == pytest.approx(entropy([0.3, 0.7]) * np.eye(2, 3), abs=1e-5)

    def after_one_check(order):
        expert = Expert(order=order)
        curve = intervention_curve(exact_model, switch, expert, concept_probabilities=chances)
        return curve.points[1].mean

    test = switch["test"]
    assert best_fixed_order(exact_model, switch) == ["b", "a", "noise"]
    assert after_one_check("informative") == 1
    assert after_one_check("best-fixed") == pytest.approx(1 - np.mean(test.x[:, 0] * test.y))
    assert after_one_check("uncertain") == pytest.approx(1 - test.y.mean())


def test_a_row_with_every_concept_known_needs_no_check(switch):
    known = {"a": 1, "b": [0, np.nan], "noise": 1}
    advice = next_concept(
        exact_model, [[0], [0]], known, data=switch, concept_probabilities=chances
    )
    assert list(advice.names) == ["", "b"]
    assert advice.gain[0] == 0


def test_a_second_annotators_labels_replace_the_splits(switch):
    rows = switch["test"][:50]
    second = replace(switch, splits={**switch.splits, "test": replace(rows, c=1 - rows.c)})
    expert = Expert(order="informative")
    curve = intervention_curve(exact_model, second, expert, concept_probabilities=chances)
    assert [point.mean for point in curve.points[1:]] == [0, 0, 0]


def test_mistakes_and_limits_are_named(switch, easy, monkeypatch, no_anchors):
    black_box = train("black-box", easy, Settings(max_steps=1), device="cpu")
    informative = Expert(order="informative")
    monkeypatch.setattr(choosing, "MOST_GROUPS", 2)
    mistakes = {
        "Give as `data`": lambda: next_concept(exact_model, [[1]]),
        "Give concept_probabilities": lambda: next_concept(exact_model, [[1]], data=switch),
        "Apply a sigmoid": lambda: next_concept(
            exact_model, [[1]], data=switch, concept_probabilities=lambda x: chances(x).logit()
        ),
        "predicts no concepts": lambda: next_concept(black_box, easy["test"].x),
        "'informative' takes at most 2": lambda: intervention_curve(black_box, easy, informative),
        "fixed order takes at most 2": lambda: best_fixed_order(black_box, easy),
        "this kind of model": lambda: next_concept(
            exact_model, [[1]], data=switch, concept_probabilities=chances
        ),
    }
    for message, call in mistakes.items():
        with pytest.raises(CbmlibError, match=message):
            call()


def test_the_widget_advises_after_the_readers_interventions(mixed, no_anchors):
    data = replace(mixed, concept_groups={"a": [0], "b": [1], "d": [2], "size": [3, 4, 5]})
    model = train("independent-cbm", data, Settings(learning_rate=0.05, epochs=6), device="cpu")
    x = data["test"].x[1:2]
    widget = Corrector(model, data)
    widget.row.value = 1
    assert widget.check_next == next_concept(model, x).names[0]
    widget.controls["size"].value = "l"
    widget.controls["d"].value = "yes"
    assert widget.check_next == next_concept(model, x, {"size": "l", "d": 1}).names[0]
    assert widget.check_next in ("a", "b")
    widget.truth.click()
    assert widget.check_next == ""
