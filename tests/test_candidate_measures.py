"""The two measures of a candidate, on leaks whose true probabilities are known."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.special import log_softmax
from scipy.stats import entropy

from cbmlib.data.known_candidates import candidate_case
from cbmlib.measures.candidates import Leak, as_columns
from cbmlib.measures.closing import Closer
from cbmlib.measures.columns import basis_of
from cbmlib.measures.reading import Reader


def exact_leak(rng, rows=1500, concepts=2, per_patient=1):
    """Return a leak through a bit that matches a fair label 4 times in 5, concepts and the bit."""
    units = np.arange(rows) // per_patient
    c = rng.integers(2, size=(rows, concepts))[units]
    y = rng.integers(2, size=rows)[units]
    hidden = (y ^ (rng.random(rows) < 0.2))[units * per_patient]
    patterns = np.unique(c, axis=0, return_inverse=True)[1].ravel()
    leak = Leak(
        y=y,
        without=np.full((rows, 2), np.log(0.5)),
        with_leak=np.log(np.where(hidden[:, None] == [0, 1], 0.8, 0.2)),
        terms=basis_of(c).flip(1).numpy() * rows**0.5,
        patterns=patterns,
        units=units,
        folds=units % 5,
    )
    return leak, c, hidden


def columns_of(cells, leak):
    return as_columns(pd.Series(cells, dtype=float), leak.units)


def closer_of(leak):
    return Closer(leak, axes=leak.with_leak - leak.with_leak.mean(0))


def answer(leak, cells, level=0.05, score=None):
    score = leak.with_leak if score is None else score
    reader = Reader(leak, [score - score.mean(1, keepdims=True)], axes=score)
    return reader.reading(columns_of(cells, leak), level).answer


def test_closing_matches_the_counted_share():
    rng = np.random.default_rng(0)
    leak, _, hidden = exact_leak(rng, rows=4000)
    proxy = leak.y ^ (rng.random(4000) < 0.1)
    # Given the proxy, the hidden bit differs from it 0.9 * 0.2 + 0.1 * 0.8 of the time.
    left = entropy([0.26, 0.74]) - entropy([0.2, 0.8])
    truth = 1 - left / (np.log(2) - entropy([0.2, 0.8]))
    for cells, share in [(hidden, 1), (proxy, truth), (rng.normal(size=4000), 0)]:
        measured = closer_of(leak).closing(columns_of(cells, leak)).share
        assert measured.estimate == pytest.approx(share, abs=0.05)
        assert measured.low - 0.01 <= share <= measured.high + 0.01


def test_a_noisy_view_of_the_candidate_does_not_hide_what_stays_open():
    rng = np.random.default_rng(0)
    leak, _, _ = exact_leak(rng, rows=20_000)
    sign = 2.0 * leak.y - 1
    candidate, other = rng.normal([[1.0], [0.4]] * sign)
    view = rng.normal(candidate, 1.0)

    def with_evidence(log_odds):
        return log_softmax(np.column_stack([0 * log_odds, log_odds]), 1)

    def loss(log_odds):
        return -with_evidence(log_odds)[np.arange(len(sign)), leak.y].mean()

    # A Gaussian of the mean ±m and the variance v has the log odds 2 m x / v.
    seen = view + 0.8 * other
    left_open = loss(2 * candidate) - loss(2 * candidate + 0.8 * other)
    truth = 1 - left_open / (np.log(2) - loss(seen))
    leak = replace(leak, with_leak=with_evidence(seen))
    closer = Closer(leak, axes=np.column_stack([view, other]))
    assert closer.closing(columns_of(candidate, leak)).share.estimate == pytest.approx(
        truth, abs=0.025
    )


def test_the_label_itself_closes_the_leak_but_overlaps_less_than_its_source():
    leak, _, hidden = exact_leak(np.random.default_rng(1))
    label = closer_of(leak).closing(columns_of(leak.y, leak))
    assert label.share.estimate > 0.95
    assert label.overlap == pytest.approx(0.6**2, abs=0.06)
    assert closer_of(leak).closing(columns_of(hidden, leak)).overlap > 0.95
    assert answer(leak, leak.y) == "unknown"


def test_a_concept_may_reverse_what_a_candidate_means():
    leak, c, hidden = exact_leak(np.random.default_rng(2))
    assert closer_of(leak).closing(columns_of(hidden ^ c[:, 0], leak)).share.estimate > 0.95
    assert answer(leak, hidden ^ c[:, 0]) == "yes"


@pytest.mark.parametrize("world", [{}, {"per_patient": 10}, {"concepts": 20}, {"rows": 100}])
def test_a_proxy_of_the_label_is_seldom_called_read(world):
    rng = np.random.default_rng(3)
    leak, _, hidden = exact_leak(rng, **{"rows": 600} | world)
    proxies = [2.0 * leak.y + rng.normal(size=600)[leak.units] > 1 for _ in range(100)]
    assert sum(answer(leak, proxy) == "yes" for proxy in proxies) <= 10
    assert answer(leak, hidden) == "yes"


@pytest.mark.parametrize("concepts", [3, 20])
def test_a_function_of_the_concepts_is_not_read_though_the_scores_hold_it_too(concepts):
    leak, c, _ = exact_leak(np.random.default_rng(4), concepts=concepts)
    both = c[:, 0] ^ c[:, 1]
    score = log_softmax(leak.with_leak + 2 * np.outer(both, [0, 1]), 1)
    assert answer(leak, both, score=score) == "unknown"


def test_no_needs_enough_rows():
    rng = np.random.default_rng(5)
    leak, _, _ = exact_leak(rng)
    noise = rng.normal(size=1500)
    assert answer(leak, noise, level=0.001) == "no"
    assert answer(leak[np.arange(32)], noise[:32], level=0.001) == "unknown"
    assert answer(leak, np.arange(1500) < 6, level=0.001) == "unknown"


def test_ids_and_constants_give_no_columns_and_measurements_do():
    rng = np.random.default_rng(6)
    units = np.arange(200)
    counter = np.sort(rng.choice(1000, 200, replace=False)).astype(float)
    for cells in [counter, rng.permutation(counter), [f"p{i}" for i in units], np.ones(200)]:
        assert not as_columns(pd.Series(cells), units).size
    assert as_columns(pd.Series(rng.integers(10**6, size=200), dtype=float), units).size


def test_the_generated_shortcut_is_worth_a_tenth_of_a_nat():
    case = candidate_case("yes-no", rows=20_000)
    assert case.worth["shortcut"] == pytest.approx(0.1, abs=0.005)
    # Counted on the rows, the attribute itself says slightly more than its noisy view.
    rows = pd.DataFrame(case.arguments["concepts"]).assign(y=case.arguments["labels"])
    rows["a"] = case.arguments["candidates"]["shortcut"]

    def joint(*names):
        return entropy(rows.value_counts([0, 1, 2, 3, *names]))

    assert 0.095 < joint("y") + joint("a") - joint("y", "a") - joint() < 0.125
