import numpy as np
import pytest
from scipy.stats import bootstrap
from sklearn.metrics import balanced_accuracy_score, roc_auc_score

from cbmlib import CbmlibError
from cbmlib.measures import Estimate, Sample, clm, conditional_entropy, leakage
from cbmlib.scoring import auc_by_row, balanced_accuracy_by_row, predict_from_concepts


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def entropy(p):
    return -p * np.log(p) - (1 - p) * np.log(1 - p)


def noisy_copy(rng, bits, error):
    return bits ^ (rng.random(len(bits)) < error)


@pytest.mark.slow
def test_the_predictor_finds_a_known_leak_and_no_other(rng):
    y = rng.random(20_000) < 0.5
    c = rng.integers(2, size=(20_000, 2))
    leak = leakage(c, y, noisy_copy(rng, y, 0.1), estimator="predictor")
    assert leak.mean == pytest.approx(np.log(2) - entropy(0.1), abs=0.04)
    c[:, 0] = noisy_copy(rng, y, 0.2)
    assert conditional_entropy(y, c) == pytest.approx(entropy(0.2), abs=0.01)
    assert leakage(c, y, 3 * c + 1, estimator="predictor").mean == pytest.approx(0, abs=1e-3)


@pytest.mark.parametrize("estimator", ["nested", "predictor", "matrix"])
@pytest.mark.slow
def test_clm_is_blind_to_a_leak_in_the_rounded_concepts(rng, estimator):
    y = rng.integers(2, size=3000)
    c = rng.integers(2, size=(3000, 1))
    reported = noisy_copy(rng, y, 0.1)  # the "concept" that it reports follows the label
    embedding = np.array([[0.3, -1], [2, 0.5]])[reported]
    leak = leakage(c, y, embedding, estimator=estimator).mean
    assert leak > 0.1
    assert clm(c, y, embedding, reported, estimator=estimator).mean == pytest.approx(0, abs=1e-3)
    assert clm(c, y, embedding, c, estimator=estimator).mean == pytest.approx(leak, abs=1e-3)


@pytest.mark.slow
def test_by_default_a_function_of_the_concepts_is_no_leak(rng):
    c = rng.integers(2, size=(1500, 16))
    count = c.sum(1)
    y = noisy_copy(rng, count > 8, 0.1)
    assert leakage(c, y, count, estimator="predictor").mean > 0.05  # why it is not the default
    absent = leakage(c, y, count)
    present = leakage(c, y, y)
    for estimate in (absent, clm(c, y, count, concept_probabilities=c)):
        assert estimate.mean == pytest.approx(0, abs=0.005) and estimate.interval[0] <= 0
    low, high = (present - absent).interval
    assert 0.2 < low < high < 0.5  # the label's noise is entropy(0.1) = 0.33 nats


@pytest.mark.parametrize("share", [0.5, 0.25])
def test_eq_17_on_a_copy_of_the_label_has_a_closed_form_that_is_zero_if_balanced(share):
    y = np.arange(600) < 600 * share
    shares = np.array([share, 1 - share])
    expected = np.log((shares**2).sum() * (shares**4).sum() / (shares**3).sum() ** 2)
    estimate = leakage(np.zeros(600), y, y, estimator="matrix", width=0.01)
    assert estimate.mean == pytest.approx(expected, abs=1e-9)


def test_permuting_within_concepts_removes_a_leak_and_nothing_else(rng):
    c = rng.integers(2, size=(1800, 2))
    y = noisy_copy(rng, c[:, 0], 0.3)
    read = noisy_copy(rng, y, 0.1)
    real, permuted = (leakage(c, y, read, estimator=e).mean for e in ("matrix", "matrix-permuted"))
    assert permuted < 0.05 * real
    for estimator in ("matrix", "matrix-permuted"):
        assert leakage(c, y, c, estimator=estimator).mean == pytest.approx(0, abs=1e-9)


def test_a_negative_estimate_is_not_clipped(rng):
    c = rng.integers(2, size=(600, 1))
    y = noisy_copy(rng, c[:, 0], 0.2)
    noise = rng.normal(size=(600, 20))
    assert leakage(c, y, noise, estimator="predictor").mean < 0


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.slow
def test_xgboost_takes_gaps_text_and_a_class_of_one(seed):
    rng = np.random.default_rng(seed)
    y = np.append(rng.choice([3, 10, 200], 600), 77)
    c = rng.integers(2, size=(601, 2))
    for labels in (y, y.astype(str)):
        leak = leakage(c, labels, y, estimator="predictor", seed=seed)
        assert leak.mean == pytest.approx(np.log(3), abs=0.1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"labels": np.zeros(100)}, "single class"),
        ({"labels": np.arange(100)}, "too few"),
        ({"labels": np.arange(99) % 2}, "99 labels"),
        ({"representation": np.full(100, np.inf)}, "infinite"),
        ({"representation": ["text"] * 100}, "numbers"),
        ({"concepts": np.linspace(0, 1, 100)}, "not probabilities"),
        ({"estimator": "matrx"}, "Did you mean 'matrix'"),
    ],
)
def test_bad_input_is_refused(change, message):
    bits = np.arange(100) % 2
    with pytest.raises(CbmlibError, match=message):
        leakage(**{"concepts": bits, "labels": bits, "representation": bits, **change})


def test_auc_and_its_interval_match_scikit_learn_and_a_full_bootstrap(rng):
    truth = rng.random((400, 3)) < [0.2, 0.6, 0]  # the last column has no AUC
    scores = (truth + rng.normal(size=truth.shape)).round(1)  # with ties
    ours = Sample(auc_by_row(truth, scores))
    assert ours.mean == pytest.approx(roc_auc_score(truth[:, :2], scores[:, :2]))

    def by_pairs(rows):
        columns = zip(truth[rows, :2].T, scores[rows, :2].T, strict=True)
        return np.mean([np.sign(s[on, None] - s[~on]).mean() + 1 for on, s in columns]) / 2

    full = bootstrap(
        [np.arange(400)], by_pairs, n_resamples=500, method="percentile", random_state=rng
    )
    assert ours.interval == pytest.approx(full.confidence_interval, abs=0.007)


def test_balanced_accuracy_matches_scikit_learn(rng):
    labels = rng.choice(3, 300, p=[0.7, 0.2, 0.1])
    predicted = rng.integers(3, size=300)
    expected = balanced_accuracy_score(labels, predicted)
    assert balanced_accuracy_by_row(labels, predicted).mean() == pytest.approx(expected)


def test_the_interval_resamples_rows_seeds_and_patients(rng):
    def width(sample):
        return sample.interval[1] - sample.interval[0]

    values = rng.normal(size=400)
    assert width(Sample(values)) == pytest.approx(2 * 1.96 * values.std() / 20, rel=0.1)
    assert Sample(values).interval == Sample(values).interval
    repeated = Sample(np.repeat(values, 4), groups=np.repeat(np.arange(400), 4))
    assert width(repeated) == pytest.approx(width(Sample(values)))
    by_seed = Sample(np.tile(values[:, None], 5))
    assert width(by_seed) == pytest.approx(width(Sample(values)), rel=0.1)


def test_a_difference_is_paired(rng):
    values = rng.normal(size=(3, 50))
    assert (Sample(values + 1) - Sample(values)).interval == pytest.approx((1, 1))
    with pytest.raises(CbmlibError, match="same seeds on the same rows"):
        Sample(values) - Sample(values[:2])


@pytest.mark.parametrize(
    ("low", "high", "answer"),
    [(-0.5, 0.5, "yes"), (0.5, 1.5, "unknown"), (-2, 2, "unknown"), (2, 3, "no"), (-3, -2, "no")],
)
def test_a_verdict_needs_the_whole_interval_on_one_side(low, high, answer):
    assert Estimate((low + high) / 2, low, high).lies_within(-1, 1) == answer


def test_a_single_row_has_no_interval():
    assert f"{Sample([0.25]):.0%}" == "25% [no interval]"


def test_the_label_is_looked_up_from_the_nearest_known_concepts():
    known = np.array([[0, 0, 0]] * 3 + [[1, 1, 1]])
    labels = np.array([2, 2, 0, 1])
    assert predict_from_concepts(known, labels, np.array([[0, 0, 0], [1, 1, 0]])).tolist() == [2, 1]


def test_the_matrix_estimate_is_the_same_in_strips(monkeypatch):
    rng = np.random.default_rng(0)
    c = rng.integers(2, size=(1300, 2))
    y = rng.integers(3, size=1300)
    groups = np.arange(1300) % 2
    read = rng.normal(size=(1300, 4)) + y[:, None]
    whole = leakage(c, y, read, estimator="matrix", groups=groups).values
    monkeypatch.setattr("cbmlib.measures.estimators.CELLS", 10_000)
    assert leakage(c, y, read, estimator="matrix", groups=groups).values == pytest.approx(whole)
