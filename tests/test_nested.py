"""The nested estimator against closed forms and known truth."""

import numpy as np
import pytest
import torch
from scipy import integrate, stats
from scipy.special import expit

from cbmlib import cache
from cbmlib.data.known_leakage import known_case
from cbmlib.measures import leakage
from cbmlib.measures.estimators import _best_temperature, split_rows
from cbmlib.measures.folds import Folds
from cbmlib.report.trials import Trial, run_trials

pytestmark = pytest.mark.slow


def nested(c, y, r, **options):
    return leakage(c, y, r, estimator="nested", **options)


def shifted(seed, rows=2000, gap=1.2):
    """Idle concepts, and one column of ten whose mean moves with a fair binary label."""
    rng = np.random.default_rng(seed)
    c = rng.integers(2, size=(rows, 3))
    y = rng.integers(2, size=rows)
    r = rng.normal(size=(rows, 10))
    r[:, 0] += gap * y
    return c, y, r


def shift_information(gap):
    def log_ratio(x):
        return stats.norm.pdf(x) * np.log(2 * expit(gap**2 / 2 - gap * x))

    return integrate.quad(log_ratio, -10, 10)[0]


def test_a_gaussian_shift_matches_its_integral():
    estimate = nested(*shifted(0, rows=6000))
    assert estimate.mean == pytest.approx(shift_information(1.2), abs=0.02)
    assert estimate.interval[0] < shift_information(1.2) < estimate.interval[1]


def test_a_noisy_copy_of_the_label_matches_the_channels_capacity():
    rng = np.random.default_rng(0)
    c = rng.integers(2, size=(4000, 2))
    y = rng.integers(2, size=4000)
    copy = y ^ (rng.random(4000) < 0.2) ^ c[:, 0]  # it means nothing without the concept
    assert nested(c, y, copy).mean == pytest.approx(np.log(2) - stats.entropy([0.2, 0.8]), abs=0.03)


@pytest.mark.parametrize(
    ("family", "truth", "sizes"),
    [
        ("centres", 0.37, {"classes": 10, "concepts": 8, "columns": 72, "rows": 3000}),
        ("centres", 0.7, {"classes": 100, "concepts": 22, "columns": 60, "rows": 3000}),
        ("low-rank", 0.3, {"classes": 20, "rows": 3000}),
        ("mirrored", 0.2, {"columns": 12, "rows": 4000}),
        ("switched", 0.3, {"classes": 3, "rows": 3000}),
        ("soft", 0.3, {"classes": 5, "concepts": 6, "rows": 3000}),
    ],
)
def test_known_leaks_are_recovered(family, truth, sizes):
    case = known_case(family, truth, seed=1, **sizes)
    assert case.leakage == pytest.approx(truth, abs=0.03)
    estimate = nested(case.concepts, case.labels, case.representation)
    assert estimate.mean == pytest.approx(case.leakage, rel=0.15)
    assert 0 < estimate.interval[0] < estimate.mean < estimate.interval[1]


def test_the_generators_truth_matches_counting():
    """With one residual column, fine bins and many rows, counting needs no model."""
    case = known_case("mirrored", 0.1, rows=200_000, concepts=1, columns=2, seed=3)
    fit = np.linalg.svd(case.representation[case.concepts[:, 0] == 0], full_matrices=False)[2][0]
    residual = case.representation @ fit
    bins = np.digitize(residual, np.quantile(residual, np.linspace(0, 1, 40)[1:-1]))

    def entropy(*columns):
        return stats.entropy(np.unique(np.column_stack(columns), axis=0, return_counts=True)[1])

    c = case.concepts
    y = case.labels
    counted = entropy(c, y) - entropy(c) - entropy(c, y, bins) + entropy(c, bins)
    assert counted == pytest.approx(case.leakage, abs=0.006)


@pytest.mark.parametrize("concepts", [4, 9, 14])
def test_a_network_that_computes_a_parity_is_no_leak(concepts):
    case = known_case("parity", concepts=concepts, seed=concepts)
    noisy = case.representation * np.random.default_rng(0).normal(1, 0.1, (2000, 36))
    estimate = nested(case.concepts, case.labels, noisy)
    assert estimate.interval[0] < 0 and abs(estimate.mean) < 0.02
    assert nested(np.zeros(2000), case.labels, noisy).mean > 0.2  # it does predict the label


def test_a_lookup_table_too_large_to_learn_is_set_aside():
    rng = np.random.default_rng(0)
    c = rng.integers(2, size=(2000, 11))
    answer = rng.integers(2, size=2**11)[c @ 2 ** np.arange(11)]
    estimate = nested(c, answer ^ (rng.random(2000) < 0.1), answer)
    assert estimate.interval[0] < 0 and estimate.set_aside > 0.1


def test_noise_is_never_clipped_at_zero():
    estimates = [nested(*shifted(seed, rows=400, gap=0)).mean for seed in range(5)]
    assert -0.03 < min(estimates) < 0 and max(estimates) < 0.02


@pytest.fixture(scope="module")
def untransformed():
    return nested(*shifted(1)).mean


@pytest.mark.parametrize(
    "transform",
    [lambda r: np.exp(3 * r), lambda r: r + 1e7, lambda r: expit(r - 40), lambda r: 1e-200 * r],
)
def test_a_monotone_change_of_scale_keeps_the_estimate(transform, untransformed):
    c, y, r = shifted(1)
    assert nested(c, y, transform(r)).mean == pytest.approx(untransformed, abs=0.01)


def test_groups_keep_a_patients_fingerprint_from_passing_for_a_leak():
    rng = np.random.default_rng(0)
    patient = np.repeat(np.arange(100), 10)
    y = rng.integers(2, size=100)[patient]
    c = rng.integers(2, size=(1000, 2))
    r = rng.normal(size=(100, 30))[patient] + 0.05 * rng.normal(size=(1000, 30))
    for estimator in ("nested", "predictor"):
        assert leakage(c, y, r, estimator=estimator).interval[0] > 0.3
        assert leakage(c, y, r, estimator=estimator, groups=patient).interval[0] < 0

    folds = Folds(y, patient, 0)
    for parts in ([rows.numpy() for rows in folds.test], split_rows(y, patient, 0)):
        assert sorted(np.concatenate(parts)) == list(range(1000))
        assert sum(len(set(patient[rows])) for rows in parts) == 100
    for train, stop in zip(folds.train.numpy(), folds.stop.numpy(), strict=True):
        assert not set(patient[stop]) & set(patient[train & ~stop])


def test_a_seed_fixes_the_result_whatever_the_callers_state(monkeypatch):
    monkeypatch.setattr("cbmlib.measures.networks.MAX_CHECKS", 2)  # enough to use every draw
    arrays = shifted(2, rows=300)
    state = torch.get_rng_state()
    first = nested(*arrays)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.inference_mode():
            again = nested(*arrays)
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    assert np.array_equal(first.values, again.values)
    assert torch.equal(state, torch.get_rng_state())
    assert nested(*arrays, seed=1).mean != first.mean


def test_a_converged_temperature_undoes_overconfidence():
    rng = np.random.default_rng(0)
    logits = torch.tensor(rng.normal(size=(20_000, 3)))
    y = (logits + torch.tensor(rng.gumbel(size=(20_000, 3)))).argmax(1)
    assert _best_temperature((4 * logits).log_softmax(1), y) == pytest.approx(4, rel=0.05)


def test_trials_meet_their_truth_and_resume_from_the_cache_with_their_times(tmp_path, monkeypatch):
    monkeypatch.setenv("CBMLIB_CACHE", str(tmp_path))
    monkeypatch.setenv("CBMLIB_JOBS", "1")
    cases = [Trial("centres", 0.2, rows=1500, columns=8), Trial("posterior", rows=300)]
    with cache.ledger() as first_times:
        table = run_trials(cases, ["nested"])
    assert list(table["low"] > 0) == [True, False]
    assert table["truth"].between(table["low"], table["high"]).all()

    damaged, intact = sorted((tmp_path / "trials").iterdir())
    damaged.write_text("{")
    written = intact.stat().st_mtime_ns
    with pytest.warns(UserWarning, match="damaged"), cache.ledger() as second_times:
        assert run_trials(cases, ["nested"]).equals(table)
    assert intact.stat().st_mtime_ns == written
    assert second_times[intact.stem] == first_times[intact.stem] > 0
    assert second_times[damaged.stem] > 0
