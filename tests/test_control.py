"""Models without concept labels: their audit is refused, and the control tells the truth."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, softmax
from scipy.stats import norm, rankdata, zscore
from sklearn.linear_model import LogisticRegression

import cbmlib
from cbmlib import CbmlibError, random_control
from cbmlib.auditing.case import Case
from cbmlib.auditing.sparse_heads import sparse_heads
from cbmlib.data import from_table
from cbmlib.data.known_leakage import FAMILIES, known_case

ROWS = 300
LOGITS, NOISE = np.random.default_rng(0).normal(size=(2, ROWS, 4))
LABELS = (LOGITS[:, 0] + NOISE[:, 0] > 0).astype(int)
SCORES = expit(LOGITS)


def world(seed, rows=ROWS, width=40):
    """Features, twelve scores of which the first three cause the label, and the labels."""
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(rows, width))
    scores = features @ rng.normal(size=(width, 12))
    return features, scores, scores[:, :3].argmax(1)


def case_of(concepts, representation, features=None):
    return Case(concepts, LABELS, representation, groups=None, features=features)


OWN_SCORES = {
    "equal": (SCORES, SCORES),
    "raw": (LOGITS, LOGITS),
    "rescaled": ((LOGITS - LOGITS.min(0)) / np.ptp(LOGITS, axis=0), LOGITS),
    "reversed": (1 - SCORES, LOGITS),
    "saturated": (expit(50 * LOGITS).astype(np.float32), LOGITS),
    "rounded": (SCORES.round(2), LOGITS),
    "from a second pass": (expit(LOGITS + 1e-3 * NOISE), LOGITS),
    "ranked": (rankdata(LOGITS, axis=0), LOGITS),
    "softmax": (softmax(3 * LOGITS, axis=1), LOGITS),
    "some, reordered": (SCORES[:, [2, 0]], np.hstack([NOISE, LOGITS])),
    "a linear layer later": (SCORES, (SCORES @ NOISE[:4] + 1).astype(np.float32)),
    "logits, a linear layer later": (SCORES, LOGITS @ NOISE[:6].T),
    "with blanks": (np.where(NOISE > 1, np.nan, SCORES), LOGITS),
    "beside text": (pd.DataFrame({"kind": ["a", "b"] * 150, "red": SCORES[:, 0]}), LOGITS),
}
TRUE_CONCEPTS = {
    "copied flags": (LOGITS > 0, LOGITS > 0),
    "flags, predicted perfectly": (LOGITS > 0, SCORES),
    "copied ages": ((80 * SCORES).round(), (80 * SCORES).round()),
    "shares of ten raters": (SCORES.round(1), SCORES.round(1) + 0.001 * NOISE),
    "soft, predicted well": (SCORES, SCORES + 0.005 * NOISE),
    "soft, predicted well and mixed": (SCORES, (SCORES + 0.001 * NOISE) @ NOISE[:4]),
    "soft, with a hard model": (SCORES, SCORES > 0.5),
    "soft, with a constant model": (SCORES, np.ones((ROWS, 3))),
    "soft, with an exact flag": (SCORES, np.hstack([SCORES + 0.01 * NOISE, SCORES > 0.5])),
    "in hundredths, predicted well": (SCORES.round(2), (SCORES + 0.01 * NOISE).round(2)),
    "in hundredths, and mixed": (SCORES.round(2), ((SCORES + 0.01 * NOISE) @ NOISE[:4]).round(2)),
    "shares of 25 raters": (
        (25 * SCORES).round() / 25,
        np.hstack([(25 * SCORES).round() / 25 + 0.015 * NOISE, world(0, width=100)[0]]),
    ),
    "shares of one vote": (softmax(LOGITS, axis=1).round(2), LOGITS + 0.1 * NOISE),
}
BENDS = {
    "cosine": lambda logits: 0.25 + logits / 40,
    "sigmoid": lambda logits: expit(3 * logits),
    "softmax": lambda logits: softmax(2 * logits, axis=1),
    "z-score of a sigmoid": lambda logits: zscore(expit(logits)),
    "percentile": lambda logits: rankdata(logits, axis=0) / ROWS,
    "probit": norm.cdf,
}
STORES = {
    "float32": lambda values: values.astype(np.float32),
    "float16": lambda values: values.astype(np.float16),
    "4 decimals": lambda values: values.round(4),
    "2 decimals": lambda values: values.round(2),
}


@pytest.mark.parametrize("kind", OWN_SCORES)
def test_a_models_own_scores_are_refused_as_concepts(kind):
    concepts, representation = OWN_SCORES[kind]
    with pytest.raises(CbmlibError, match=r"own scores.*true concepts.*cbmlib\.random_control"):
        cbmlib.audit(concepts, LABELS, representation)


@pytest.mark.parametrize("store", STORES)
@pytest.mark.parametrize("bend", BENDS)
def test_bent_and_rounded_scores_are_refused_beside_any_neighbouring_layer(bend, store):
    hidden, logits, _ = world(0, width=16)
    logits = logits[:, :4] / 4
    scores = BENDS[bend](logits)
    for layer in (hidden, logits, logits @ NOISE[:8].T, scores, scores @ NOISE[:8].T):
        for representation in (layer, STORES[store](layer)):
            with pytest.raises(CbmlibError, match="own scores"):
                case_of(STORES[store](scores), representation)


@pytest.mark.parametrize("kind", TRUE_CONCEPTS)
def test_true_concepts_are_accepted(kind):
    assert case_of(*TRUE_CONCEPTS[kind]).concepts.shape == (ROWS, 4)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_generated_families_are_accepted(family):
    case = known_case(family, rows=ROWS)
    assert case_of(case.concepts, case.representation).concepts.shape == (ROWS, 4)


def test_projections_of_a_backbone_are_refused_but_ratings_that_it_predicts_are_not():
    features, scores, _ = world(0, width=64)
    logits = scores[:, :4] / 8
    rounded = [bend(logits).round(2) for bend in BENDS.values()]
    for concepts in (expit(logits), 0.5 + logits / 10, *rounded):
        with pytest.raises(CbmlibError, match="linear functions of the features"):
            case_of(concepts, NOISE, features)
    ratings = expit(logits + 0.1 * NOISE)
    for concepts in (ratings, ratings.round(2)):
        assert len(case_of(concepts, NOISE, features).states.soft) == 4


def test_raw_scores_are_offered_the_control_wherever_they_are_given(cli, tmp_path):
    with pytest.raises(CbmlibError, match=r"not true concepts.*cbmlib\.random_control"):
        cbmlib.audit(LOGITS, LABELS, NOISE)
    rows = pd.DataFrame({"y": LABELS, "s": LOGITS[:, 0], "x": NOISE[:, 0]})
    with pytest.raises(CbmlibError, match=r"not true concepts.*cbmlib control"):
        from_table(rows, "y", "s", features="x")
    rows.to_csv(tmp_path / "rows.csv", index=False)
    np.savez(tmp_path / "own.npz", concepts=SCORES, labels=LABELS, representation=SCORES)
    table = [tmp_path / "rows.csv", "--label", "y", "--concepts", "s", "--representation"]
    for arguments in ([tmp_path / "own.npz"], [*table, "x"], [*table, "s"]):
        message, _ = cli("audit", *arguments)
        assert "true concepts" in message and "`cbmlib control`" in message


def test_each_class_reads_the_stated_number_of_scores_and_its_cause_first():
    _, scores, labels = world(0)
    heads = sparse_heads(scores, labels, [1, 3, 12])
    counts = [np.count_nonzero(head.weights, axis=1).tolist() for head in heads]
    assert counts == [[1] * 3, [3] * 3, [12] * 3]
    assert np.abs(heads[0].weights).argmax(1).tolist() == [0, 1, 2]


def test_a_head_that_reads_every_column_is_scikit_learns_logistic_regression():
    centred = NOISE - NOISE.mean(0)
    white = np.linalg.qr(centred)[0] * ROWS**0.5
    labels = (NOISE + LOGITS)[:, :3].argmax(1)
    (head,) = sparse_heads(white, labels, [4])
    assert np.allclose(head.weights, LogisticRegression().fit(white, labels).coef_, atol=0.02)


def test_the_causes_of_the_label_win_on_any_scale():
    features, scores, labels = world(0)
    result = random_control(0.3 + scores / 1000, labels, features, nec=[50, 2])
    assert [comparison.nec for comparison in result.comparisons] == [2, 12]
    assert result.outcome == "better" and result.comparisons[0].scores.low > 0.85
    assert result.majority.estimate == np.bincount(labels).max() / ROWS


def test_scores_that_miss_the_causes_are_not_better():
    features = np.random.default_rng(0).normal(size=(ROWS, 6))
    result = random_control(np.tile(features[:, 1:], 3), features[:, 0] > 0, features, nec=5)
    assert result.outcome == "not better"


def test_heads_that_only_guess_settle_nothing():
    features, scores, _ = world(0, rows=1000)
    assert random_control(scores, np.arange(1000) < 20, features, nec=1).outcome == "cannot tell"
    # Constant scores give the commonest class, and so beat a head that overfits.
    features, _, _ = world(0, rows=200, width=60)
    result = random_control(np.zeros((200, 60)), np.arange(200) < 30, features, nec=60)
    assert result.comparisons[0].difference.low > 0 and result.outcome == "cannot tell"


@pytest.mark.slow
def test_random_directions_are_seldom_called_better():
    outcomes = []
    for seed in range(30):
        features, scores, labels = world(seed, rows=400, width=12)
        outcomes.append(random_control(scores[:, 3:6], labels, features, nec=1, seed=seed).outcome)
    assert outcomes.count("better") <= 2


def test_a_groups_rows_are_never_split():
    """Each patient's label is a coin, so only a head that has seen the patient can know it."""
    features, scores, _ = world(0, rows=20)
    patients = np.arange(200) // 10
    arrays = scores[patients], patients % 2, features[patients]
    assert random_control(*arrays, nec=12).comparisons[0].scores.estimate > 0.85
    assert random_control(*arrays, nec=12, groups=patients).comparisons[0].scores.estimate < 0.75


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"nec": 0}, "nec must be a whole number"),
        ({"nec": []}, "nec is empty"),
        ({"scores": LOGITS[1:]}, "one row per label"),
        ({"features": np.ones(ROWS)}, "same in every row"),
        ({"scores": np.zeros((ROWS, 2001))}, "2,000 at most"),
        (dict.fromkeys(("scores", "labels", "features"), np.arange(60_000) // 30), "too many for"),
    ],
)
def test_bad_input_is_refused_with_its_cause(change, message):
    with pytest.raises(CbmlibError, match=message):
        random_control(**{"scores": LOGITS, "labels": LABELS, "features": NOISE} | change)


def test_a_table_and_an_npz_file_give_the_librarys_control(cli, tmp_path):
    features, scores, labels = world(0, rows=100, width=5)
    np.savez(tmp_path / "a.npz", scores=scores, labels=labels, features=features)
    columns = [pd.DataFrame(scores).add_prefix("s_"), pd.DataFrame(features).add_prefix("f_")]
    pd.concat(columns, axis=1).assign(y=labels).to_csv(tmp_path / "a.csv", index=False)
    expected = random_control(scores, labels, features, nec=2)

    _, printed = cli("control", tmp_path / "a.npz", "--nec", 2, "--json")
    assert json.loads(printed.out) == expected.to_dict()
    roles = ["--label", "y", "--scores", "s_*", "--features", "f_*"]
    _, printed = cli("control", tmp_path / "a.csv", *roles, "--nec", 2)
    assert printed.out.strip() == str(expected) and "not a measure of leakage" in printed.out
