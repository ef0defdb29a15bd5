"""The checks behind a finding, on cases that mislead the estimate."""

import numpy as np
import pytest
from scipy.special import entr, expit

import cbmlib
from cbmlib.auditing.checks import finding_of
from cbmlib.data.hard_leakage import lone_parity_case, striped_case
from cbmlib.data.known_leakage import known_case
from cbmlib.measures import leakage
from cbmlib.measures.benign import Truth
from cbmlib.measures.power import has_stripes
from cbmlib.measures.repeats import copies
from cbmlib.measures.rules import holds_missed_rule
from tools.checks.ablation import GRADES, grades
from tools.checks.draws import Kind, measured

pytestmark = pytest.mark.slow


def finding(c, y, representation):
    truth = Truth(c, y)
    return finding_of(truth, truth.leakage(representation), representation, has_groups=False)


def test_fine_stripes_are_not_called_no_leak():
    case = striped_case(1000, seed=1)
    result = finding(case.concepts, case.labels, case.representation)
    assert (result.name, result.rows_needed) == ("inconclusive", None)
    assert "stripes" in result.reason and case.leakage < result.at_most < np.log(2) + 0.02


def test_stripes_show_in_other_forms_and_not_in_rows_sorted_by_label():
    rng = np.random.default_rng(0)
    c = rng.integers(2, size=(900, 2))
    x = np.sort(rng.normal(size=900))
    y = np.floor(15 * x).astype(int) % 3
    truth = Truth(c, y)
    no_axes = truth.given_c.basis[:, :0]
    for column in (np.exp(x), x + 0.3 * c[:, 0], np.floor(15 * x)):
        assert has_stripes(truth.given_c, column[:, None], no_axes)
    assert not has_stripes(truth.given_c, np.column_stack([c, rng.normal(size=900)]), no_axes)


def test_a_parity_that_no_two_rows_share_is_not_found():
    case = lone_parity_case(600, seed=1)
    result = finding(case.concepts, case.labels, case.representation)
    assert (result.name, result.remedy, result.rows_needed) == ("inconclusive", "twins", None)


@pytest.mark.parametrize(("modulus", "is_rule"), [(2, True), (3, True), (None, False)])
def test_a_count_of_concepts_is_told_from_a_real_leak(modulus, is_rule):
    rng = np.random.default_rng(0)
    c = rng.integers(2, size=(500, 40))
    y = c.sum(1) % modulus == 0 if modulus else rng.random(500) < 0.5
    truth = Truth(c, y)
    axes = truth.leakage(np.column_stack([c, y]) @ rng.normal(size=(41, 41))).axes
    assert holds_missed_rule(truth.given_c, axes) == is_rule


def test_a_count_that_fixes_the_label_measures_no_leak():
    c = np.random.default_rng(0).integers(2, size=(500, 16))
    assert leakage(c, c.sum(1) > 7, c.sum(1)).mean == pytest.approx(0, abs=0.005)


def test_different_examples_with_equal_codes_are_no_repeats():
    rng = np.random.default_rng(0)
    shape = rng.choice(4, size=800, p=[0.7, 0.2, 0.07, 0.03])
    grain = rng.choice(7, size=800, p=[0.5, 0.3, 0.1, 0.04, 0.03, 0.02, 0.01])
    y = grain % 3
    codes = np.hstack([np.eye(4)[shape], np.eye(7)[grain]])
    embedded = np.tanh(codes @ rng.normal(size=(11, 16)))
    assert len(set(copies(np.eye(4)[shape], y, embedded))) == 800
    shares = np.bincount(y) / 800
    result = cbmlib.audit(shape, y, codes)
    assert result.found and result.groups is None
    assert result.leakage.estimate == pytest.approx(-shares @ np.log(shares), abs=0.03)


@pytest.mark.parametrize(("leak", "settled"), [(0, "none"), (0.1, "found")])
def test_the_rows_that_are_asked_for_settle_it(leak, settled):
    case = known_case("centres", leak, classes=4, columns=16)
    arrays = case.concepts, case.labels, case.representation
    unsettled = finding(*(array[:80] for array in arrays))
    assert unsettled.name == "inconclusive" and unsettled.rows_needed <= 2000
    assert finding(*(array[: unsettled.rows_needed] for array in arrays)).name == settled


def test_no_rows_are_asked_for_where_none_could_rule_a_leak_out():
    case = known_case("centres", rows=100, classes=5, columns=400)
    result = finding(case.concepts, case.labels, case.representation)
    assert (result.name, result.remedy, result.rows_needed) == ("inconclusive", "columns", None)


def test_the_ablation_blames_the_one_check_that_a_case_needs():
    by_check = grades(measured(Kind("mostly-blank", 1, rows=300), seed=0))
    assert [name for name, grade in by_check.items() if grade == GRADES["wrong"]] == ["has_blanks"]


def test_a_leak_too_intricate_for_the_audit_is_found_in_the_models_own_predictions():
    rng = np.random.default_rng(0)
    c = rng.integers(2, size=(800, 2))
    side = rng.normal(size=(800, 4))
    chances = expit(2 * c[:, 0] - 1 + 4 * np.sign(np.sin(5 * side.sum(1))))
    y = (rng.random(800) < chances).astype(int)
    result = cbmlib.audit(c, y, np.column_stack([c, side]), probabilities=chances)
    truth = result.ceiling.estimate - entr(np.stack([chances, 1 - chances])).sum(0).mean()
    assert result.found and "in the model's predictions" in " ".join(result.notes)
    assert result.leakage.estimate == pytest.approx(truth, abs=0.05)


def test_predictions_from_the_concepts_alone_are_no_leak():
    rng = np.random.default_rng(1)
    c = rng.integers(2, size=(800, 3))
    chances = expit(3 * (c[:, 0] ^ c[:, 1]) - 2 * c[:, 2])
    y = (rng.random(800) < chances).astype(int)
    assert cbmlib.audit(c, y, c, probabilities=chances).finding == "none"


def test_noise_is_not_called_read_where_patients_are_undeclared():
    rng = np.random.default_rng(0)
    patients = np.arange(600) // 6
    c, y = rng.integers(2, size=(2, 100))[:, patients]
    looks = rng.normal(size=(100, 12))[patients] + rng.normal(0, 0.05, (600, 12))
    noise = {f"noise {i}": rng.normal(size=100)[patients] for i in range(3)}
    result = cbmlib.audit(c, y, looks, candidates=noise)
    assert result.finding == "inconclusive"
    assert [entry.is_read for entry in result.candidates.values()] == ["unknown"] * 3
