"""An audit approves nothing that it did not test, and says so in words that its user can act on."""

import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import expit
from scipy.stats import binomtest
from sklearn.metrics import log_loss

import cbmlib
from cbmlib import CbmlibError
from cbmlib.auditing import agreement, auditor
from cbmlib.auditing.answers import is_it_any_good
from cbmlib.auditing.checks import Finding
from cbmlib.auditing.findings import Candidate, listed
from cbmlib.auditing.performance import Skill, performance_of, with_concepts
from cbmlib.auditing.probabilities import by_class
from cbmlib.auditing.unseen import require_unseen
from cbmlib.cli.conclusion import RANKED, Leak, Ranking, conclusion_of
from cbmlib.data import ConceptData, Images, Split, Texts
from cbmlib.measures import Estimate, Sample
from cbmlib.training.anchoring import fit_rule

VERDICTS = ("sufficient", "localized", "follows_concepts", "benign")
READ = {"scanner": Candidate(closes=None, is_read="yes", reason="", rows=400)}


def scored(risk, y):
    return performance_of(np.column_stack([1 - risk, risk]), y.astype(int), ["well", "ill"], None)


def risks_and_labels(rows, offset=0.0, scale=2.0):
    """Each row's true log odds, and a label that is drawn from them."""
    rng = np.random.default_rng(0)
    logits = offset + scale * rng.normal(size=rows)
    return logits, rng.random(rows) < expit(logits)


def dataset(draw, **sizes):
    splits = {name: draw(rows) for name, rows in ({"train": 600, "val": 100} | sizes).items()}
    names = [f"c{column}" for column in range(splits["train"].c.shape[1])]
    return ConceptData("made", splits, names, ["well", "ill"])


def test_a_good_model_of_a_rare_disease_beats_guessing_and_its_recall_is_called_out():
    logits, y = risks_and_labels(1500, offset=-5.5)
    performance = scored(expit(logits), y)
    assert performance.accuracy == pytest.approx(performance.majority_accuracy, abs=0.005)
    assert performance.log_loss == pytest.approx(log_loss(y, expit(logits)))
    assert performance.guessing_log_loss == pytest.approx(log_loss(y, np.full(1500, y.mean())))
    answer = is_it_any_good(performance)
    assert (performance.skill.beats_guessing, answer.tone) == ("yes", "caution")

    recall = performance.class_recall["ill"]
    assert (recall.found, recall.rows) == ((y & (logits > 0)).sum(), y.sum())
    exact = binomtest(recall.found, recall.rows).proportion_ci()
    assert (recall.share.low, recall.share.high) == pytest.approx(exact)
    assert 'misses "ill"' in answer.short and f"{recall.found} of {recall.rows}" in answer.detail


@pytest.mark.parametrize(
    ("offset", "distort", "cause"),
    [
        (0, lambda logits: 30 * logits, "overconfident"),
        (-4, lambda logits: logits + 4, "how common"),
    ],
)
def test_a_useful_model_with_bad_probabilities_is_told_which_it_is(offset, distort, cause):
    logits, y = risks_and_labels(1000, offset)
    answer = is_it_any_good(scored(expit(distort(logits)), y))
    assert answer.tone == "bad" and "does tell the classes apart" in answer.short
    assert cause in answer.detail


def test_one_last_name_is_given_and_not_counted():
    assert listed(list("abc"), most=2) == "a, b and c"
    assert listed(list("abcd"), most=2) == "a, b and 2 more"


def test_a_model_that_knows_nothing_seldom_gets_credit_however_rare_the_class():
    rng = np.random.default_rng(0)
    y = np.arange(60) < 2
    skills = [scored(expit(rng.normal(-3.5, 1, 60)), y).skill for _ in range(60)]
    assert sum(skill.beats_guessing == "yes" or skill.separates_classes for skill in skills) <= 4


def test_few_rows_seldom_condemn_a_model_that_is_right():
    rng = np.random.default_rng(0)
    risks = expit(0.8 * rng.normal(size=(100, 60)))  # an AUC of about 0.7
    answers = [scored(risk, rng.random(60) < risk).skill.beats_guessing for risk in risks]
    assert answers.count("no") <= 3


def test_the_calibration_error_is_held_against_what_chance_gives():
    y = np.arange(1000) < 700
    too_sure = scored(np.full(1000, 0.9), y)
    assert too_sure.calibration_error == pytest.approx(0.2)
    assert too_sure.calibration_noise == pytest.approx(1.96 * np.sqrt(0.09 / 1000), rel=0.2)
    logits, y = risks_and_labels(60)
    calibrated = scored(expit(logits), y)
    assert 0.03 < calibrated.calibration_error < calibrated.calibration_noise


def test_a_concept_that_is_always_or_never_seen_is_poor():
    c = np.column_stack([np.arange(100) < 10, np.arange(100) < 90]).astype(float)
    c[0] = np.nan
    data = dataset(lambda _: Split(np.eye(100), c, np.arange(100) % 2), test=100)
    plain = scored(np.full(100, 0.5), data["test"].y)
    poor = with_concepts(plain, np.tile([0.1, 0.9], (100, 1)), data, "test").poor_concepts
    assert {name: recall.rows for name, recall in poor.items()} == {"c0": 9, "not c1": 10}


@pytest.mark.parametrize(
    ("labels", "given"),
    [
        (["normal", "abnormal"], pd.DataFrame({"p_normal": [0.9, 0.2], "p_abnormal": [0.1, 0.8]})),
        (["normal", "abnormal"], pd.Series([0.1, 0.8], name="Abnormal")),
        (["normal", "abnormal"], [[0.1, 0.9], [0.8, 0.2]]),
        ([11, 1], pd.DataFrame({"p11": [0.9, 0.2], "p1": [0.1, 0.8]})),
        ([0.0, 1.0], pd.Series([0.1, 0.8], name="risk")),
        ([0, 2], [[0.9, 0.1, 0], [0.1, 0.1, 0.8]]),
    ],
)
def test_probabilities_are_matched_to_their_classes(labels, given):
    values, y, _ = by_class(given, np.array(labels))
    assert values[[0, 1], y] == pytest.approx([0.9, 0.8], abs=0.005)


def test_a_probability_that_was_rounded_to_0_is_no_certainty():
    logits, y = risks_and_labels(300)
    risks = expit(logits).round(2)
    risks[y.argmax()] = 0.004
    exact, rounded = (performance_of(*by_class(p, y), None) for p in (risks, risks.round(2)))
    assert rounded.log_loss == pytest.approx(exact.log_loss, abs=0.005)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([[2.0, -1.0], [0.0, 3.0]], "softmax"),
        (pd.DataFrame({"first": [1, 0], "second": [0, 1]}), "p_ill"),
        (pd.Series([0.1, 0.8], name="risk"), "End each"),
    ],
)
def test_unclear_probabilities_are_refused(given, message):
    with pytest.raises(CbmlibError, match=message):
        by_class(given, np.array(["well", "ill"]))


@pytest.mark.parametrize("form", ["numbers", "oversampled", "texts", "images"])
def test_training_rows_are_refused_as_test_rows(form):
    pixels = np.random.default_rng(0).integers(256, size=(500, 2, 2), dtype=np.uint8)
    x = {"texts": Texts(map(str, pixels)), "images": Images(pixels)}.get(form, pixels)
    rows = Split(x, np.ones((500, 1)), np.arange(500) % 2)
    train = rows[np.arange(600) % 300 if form == "oversampled" else np.arange(300)]

    def with_test(test):
        return ConceptData("", {"train": train, "val": rows[300:400], "test": test}, ["c"], [*"ab"])

    assert require_unseen(with_test(rows[400:]), "test") == []
    with pytest.raises(CbmlibError, match="70 of the 100 test rows"):
        require_unseen(with_test(rows[np.r_[:70, 400:430]]), "test")
    (note,) = require_unseen(with_test(rows[300:400]), "test")
    assert note.startswith("100 of the 100 test rows") and "was chosen" in note
    with pytest.raises(CbmlibError, match="split='test'"):
        cbmlib.audit_model(max, with_test(rows[400:]), representation=max, split="train")


@pytest.mark.parametrize("decimals", [1, 3, 5])
def test_rounding_does_not_disguise_training_rows(decimals):
    rng = np.random.default_rng(0)
    data = dataset(
        lambda n: Split(rng.normal(size=(n, 4)), np.ones((n, 1)), np.arange(n) % 2), test=300
    )

    def tested_on(rows):
        rounded = replace(rows, x=rows.x.round(decimals))
        return replace(data, splits=data.splits | {"test": rounded})

    assert require_unseen(tested_on(data["test"]), "test") == []
    with pytest.raises(CbmlibError, match="not trained on"):
        require_unseen(tested_on(data["train"]), "test")


@pytest.mark.parametrize("columns", [2, 7, 9, 11])
def test_coarse_rows_that_coincide_by_chance_are_no_training_rows(columns):
    rng = np.random.default_rng(0)

    def draw(rows):
        x = rng.integers(2, size=(rows, columns))
        return Split(x, x[:, :1], x[:, 1])

    data = dataset(draw, test=400)
    assert require_unseen(data, "test") == []
    with pytest.raises(CbmlibError, match="not trained on"):
        require_unseen(replace(data, splits=data.splits | {"test": data["train"]}), "test")


@pytest.mark.parametrize("idle", [1, 20])
def test_only_a_concept_that_the_label_needs_counts_as_ignored(idle):
    """The label needs c0 to c2, and the model drops c2. c3 repeats c0, and the rest is idle."""
    rng = np.random.default_rng(0)

    def draw(rows):
        c = rng.integers(2, size=(rows, 4 + idle))
        c[:, 3] = c[:, 0]
        return Split(c, c, rng.random(rows) < expit(3 * (c[:, :3] - 0.5).sum(1)))

    def what_if(rows, sets):
        risk = expit(2.4 * (sets[..., :2] - 0.5).sum(2))
        return np.stack([1 - risk, risk], 2)

    data = dataset(draw, test=1000)
    shares = agreement.by_concept(what_if, data["test"], fit_rule(data), data.concept_groups, 0)
    assert list(shares) == ["c1", "c2"]
    assert shares["c1"].low < 0.777 < shares["c1"].high  # exactly, by counting the cases
    assert shares["c2"].high < 0.05


@pytest.mark.slow
@pytest.mark.usefixtures("brief_audits")
@pytest.mark.parametrize(
    ("weight", "fault"),
    [(0, 'It largely ignores "c2"'), (-1, '"c2" moves its answer the wrong way')],
)
def test_an_ignored_or_inverted_concept_is_named(weight, fault):
    rng = np.random.default_rng(0)

    def draw(rows):
        c = rng.integers(2, size=(rows, 3))
        y = rng.random(rows) < expit(4 * (c - 0.5).sum(1))
        return Split(np.abs(c - 0.1 * rng.random((rows, 3))), c, y)

    def model(x, concepts, mask):
        return (torch.where(mask, concepts, x) - 0.5) @ torch.tensor([3.0, 3.0, weight])

    aligned = {0: 0, 1: 1, 2: 2}
    result = cbmlib.audit_model(
        model,
        dataset(draw, test=500),
        representation=lambda x: x,
        aligned=aligned,
        by_concept=False,
    )
    assert result.follows_concepts == "no" and (weight or result.what_if_agreement.low > 0.5)
    stored = json.loads(json.dumps(result.to_dict(), allow_nan=False))
    assert stored["ignored_concepts"] == ["c2"] and fault in stored["answers"][1]["detail"]
    assert stored["performance"]["concept_recall"]["c2"]["share"]["estimate"] == 1
    assert not re.search("--|recipe|cbm\\b", result.advice)  # it is the user's own model


@pytest.mark.slow
@pytest.mark.usefixtures("brief_audits")
def test_a_model_trained_on_noise_is_told_so_first_and_gets_no_yes(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.normal(size=(800, 2)), columns=["x0", "x1"])
    rows["c"] = rng.integers(2, size=800)
    rows["y"] = rows["c"] ^ (rng.random(800) < 0.1)
    rows.to_csv("rows.csv", index=False)
    options = ["rows.csv", "--label=y", "--concepts=c", "--features=x?", "--setting=epochs=3"]
    printed = cli("train", *options, "--model=independent-cbm", "--out=run")[1].out
    assert "no better than guessing" in printed.splitlines()[0] and "Do not use" in printed
    stored = json.loads(Path("run/metrics.json").read_text())
    assert [answer["tone"] for answer in stored["answers"]] == ["bad", "unknown", "unknown"]
    assert "yes" not in [stored["audit"][verdict] for verdict in VERDICTS]
    assert stored["audit"]["sentence"].startswith("The model is no better than guessing.")
    assert 'class="answer bad"' in Path("run/audit.html").read_text("utf-8")


@pytest.fixture(scope="module")
def leaky():
    """A concept, a label, and a representation whose second column adds to the concept."""
    rng = np.random.default_rng(0)
    c = rng.integers(2, size=1200)
    hidden = rng.normal(size=1200)
    y = rng.random(1200) < expit(3 * (c - 0.5) + 2 * hidden)
    return c, y, np.column_stack([c, hidden])


@pytest.mark.slow
@pytest.mark.usefixtures("brief_audits")
def test_benign_comes_with_what_it_does_not_cover(leaky):
    c, y, r = leaky
    result = cbmlib.audit(c, y, r, aligned={0: 0}, features=r)
    assert result.benign == "yes" and result.answers[2].tone == "caution"
    for text in (result.reasons["benign"], result.answers[2].detail):
        assert "shortcuts" in text and "shift" in text
    read = replace(result, localized="no", benign="no", candidates=READ).answers[2]
    assert read.tone == "bad" and "it is a shortcut: " in read.detail
    assert not re.search(r"nats|residual|representation", str(result.answers) + result.advice)


@pytest.mark.slow
@pytest.mark.usefixtures("brief_audits")
def test_nothing_to_test_is_no_yes(leaky):
    c, y, r = leaky
    idle = cbmlib.audit(c, y, c, aligned={0: 0}, features=c)
    assert (idle.sufficient, idle.benign) == ("unknown", "unknown") and not idle.warning
    assert "nothing to test" in idle.reasons["sufficient"] and set(idle.reasons) == set(VERDICTS)
    unmeasured = cbmlib.audit(c, y, r, features=c)  # its leak shows that there is something
    assert unmeasured.found and "could not be measured" in unmeasured.reasons["sufficient"]
    assert idle.finding == "none" and "good" not in [answer.tone for answer in idle.answers]
    scored_too = replace(idle, performance=scored(expit(2 * c - 1), y))
    assert scored_too.answers[2].tone == "good"
    unrelated = cbmlib.audit(c, np.roll(y, 1), c)
    assert "no better than guessing" in repr(unrelated).splitlines()[0]


@pytest.mark.slow
@pytest.mark.usefixtures("brief_audits")
def test_an_inconclusive_audit_shows_no_amount(leaky, monkeypatch, tmp_path):
    unsettled = Finding("inconclusive", "Too few.", "rows", rows_needed=1000, at_most=0.9)
    monkeypatch.setattr(auditor.checks, "finding_of", lambda *_: unsettled)
    c, y, r = (array[:400] for array in leaky)
    result = cbmlib.audit(c, y, r, columns={0: [0, 1]}, features=r)
    result.save_html(tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text("utf-8")
    assert result.leakage.low > 0 and "<img" not in page
    assert f"{result.leakage.estimate:.3f}" not in page + repr(result)
    assert "at most 0.90 nats" in result.sentence and "about 600 more rows" in result.advice
    card = replace(result, candidates=READ).answers[2].detail
    assert "Too few." in card and "shortcut" in card and "No leak" not in card
    # The 400 rows are a fifth of this table, and so are the test rows among any that are added.
    assert "3,000 more rows to your table" in result.asked_through("train", 2000).advice


def test_a_comparison_lets_no_guesser_lead_and_names_no_winner_by_luck():
    right = np.arange(200) < 150
    scores = {"A": Sample(right), "B": Sample(np.roll(right, 60) & (np.arange(200) != 99))}
    scores["C"] = Sample(np.arange(200) < 160)
    gain = Estimate(0, 0, 0)
    skills = {"A": Skill("yes", gain, True), "B": Skill("yes", gain, True)}
    skills["C"] = Skill("no", gain, False)
    unsettled = Leak(["inconclusive", "none"], None, at_most=0.5, more_rows=4000, reason="Why.")
    rankings = {"task_accuracy": Ranking.of(scores, ["A", "B"])}
    assert [*map(str, conclusion_of(skills, rankings, {}, {"B": unsettled}))][:3] == [
        "[Problem] C is no better than guessing.",
        "A has the highest accuracy (75.0%), but is not clearly ahead of B.",
        "[Cannot tell] These rows do not settle whether B leaks. Why. Add about 4,000 rows to "
        "your table.",
    ]


@pytest.mark.parametrize(("correction", "is_flat"), [(0, True), (0.05, False)])
def test_a_comparison_warns_of_a_leader_that_needs_no_concepts(correction, is_flat):
    right = {"A": 170, "From true concepts": 146, "Majority answer": 100}
    ranking = Ranking.of({title: Sample(np.arange(200) < right[title]) for title in right}, ["A"])
    skills = {"A": Skill("yes", Estimate(1, 1, 1), True)}
    corrections = {"A": Estimate.around(correction, 0.005)}
    lead, warning, *rest = conclusion_of(skills, dict.fromkeys(RANKED, ranking), corrections, {})
    assert warning.tone == "caution" and "true concepts by 12.0 points" in warning.sentence
    assert ("expert corrects" not in lead.sentence) == is_flat
    assert ("less than a point" in rest[0].sentence) == is_flat
