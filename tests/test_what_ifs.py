"""What-ifs and their scores, on edits whose outcomes are known exactly."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.special import log_softmax, softmax

from cbmlib import CbmlibError
from cbmlib.data import ConceptData, Split
from cbmlib.data.synthetic import reviews
from cbmlib.interventions import fit_anchor, pairs_of, what_if, what_if_scores
from cbmlib.measures import Sample
from cbmlib.models import Settings, predict
from cbmlib.report import what_ifs
from cbmlib.runs.results import Results
from cbmlib.training import train
from cbmlib.widgets import Corrector

BRIEF = Settings(learning_rate=0.02, epochs=10, patterns=32)


@pytest.fixture(scope="module")
def counts():
    """The class counts two concepts and a hidden bit. An example comes with all four patterns."""
    example, c = np.repeat(np.arange(60), 4), np.tile([[0, 0], [0, 1], [1, 0], [1, 1]], (60, 1))
    x = np.column_stack([c, example % 2])
    rows = Split(x, c, x.sum(1), example)
    return ConceptData("counts", dict.fromkeys(["train", "val", "test"], rows), [*"ab"], [*"0123"])


def naming(number):
    return -50 * (number[:, None] - torch.arange(4)).abs()


@pytest.mark.parametrize(
    ("count", "accuracy", "effect", "signed"),
    [
        (lambda x, c: c.sum(1) + x[:, 2], 1, 1, 1),
        (lambda x, c: x.sum(1), 0, 0, 0),
        (lambda x, c: c[:, 0] + x[:, 1:].sum(1), 0.5, 0.5, 0.5),
        (lambda x, c: 2 - c.sum(1) + x[:, 2], 0.5, 1, -1),
    ],
    ids=["following", "ignoring", "half", "contrary"],
)
def test_the_scores_of_constructed_models(count, accuracy, effect, signed, counts):
    found = what_if_scores(lambda x, c, mask: naming(count(x, c)), counts)
    assert [own.mean for own in found.values()] == pytest.approx([accuracy, effect, signed])
    assert all(len(set(own.patients)) == 60 for own in found.values())


def test_pairs_are_those_of_a_naive_search():
    rng, data = np.random.default_rng(0), reviews()
    rows = data["test"][:100]
    rows = replace(rows, c=np.where((rng.random((100, 4)) < 0.1).repeat(3, 1), np.nan, rows.c))
    said = np.where(np.isnan(rows.c[:, ::3]), -1, rows.c.reshape(100, 4, 3).argmax(2))
    expected = [
        (i, j)
        for i in range(100)
        for j in range(100)
        if rows.patients[i] == rows.patients[j]
        and (changed := said[i] != said[j]).sum() == 1
        and min(*said[i, changed], *said[j, changed]) >= 0
    ]
    found = pairs_of(replace(data, splits=data.splits | {"test": rows}))
    assert expected and list(zip(*found, strict=True)) == expected


@pytest.fixture(scope="module")
def anchor(counts):
    return fit_anchor(counts, device="cpu")


@pytest.mark.slow
def test_the_anchored_answer_is_its_formula_and_serves_any_model(counts, anchor):
    rows, weights = counts["test"][:8], torch.arange(12.0).view(3, 4).sin()
    known = dict(zip("ab", rows.c.T, strict=True))
    found = what_if(
        lambda x, *_: x @ weights, rows.x, {"a": 1}, known=known, anchor=anchor, keep=0.4
    )
    own = log_softmax(rows.x @ weights.numpy(), 1)
    before, after = (
        np.log(predict(anchor, c).probabilities) for c in (rows.c, rows.c.clip([1, 0]))
    )
    expected = np.where(rows.c[:, :1] == 1, own, after + 0.4 * (own - before))  # no change at all
    assert np.allclose(found, softmax(expected, 1), atol=1e-4)


@pytest.fixture(scope="module")
def trained():
    return {
        name: train(name, reviews(), BRIEF, device="cpu") for name in ("hybrid-cbm", "chain-cbm")
    }


@pytest.mark.slow
def test_chain_cbm_and_an_anchored_model_follow_edits_that_a_hybrid_ignores(trained):
    data = reviews()
    hybrid, chain = (what_if_scores(model, data, keep=1) for model in trained.values())
    anchored = what_if_scores(trained["hybrid-cbm"], data, anchor=fit_anchor(data))
    assert hybrid["what_if_effect"].mean < 0.3
    for found in (chain, anchored):
        assert found["what_if_effect"].mean == pytest.approx(1, abs=0.3)
        assert (found["what_if_accuracy"] - hybrid["what_if_accuracy"]).interval[0] > 0.1


@pytest.mark.slow
def test_a_what_if_is_an_intervention_except_in_chain_cbm(trained):
    x, change = reviews()["test"].x, {"food": "bad"}
    hybrid, chain = trained.values()
    assert np.allclose(what_if(hybrid, x, change), predict(hybrid, x, change).probabilities)
    assert np.allclose(what_if(chain, x, {}), predict(chain, x).probabilities, atol=1e-5)
    assert not np.allclose(
        what_if(chain, x, change), predict(chain, x, change).probabilities, atol=0.1
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["hybrid-cbm", "chain-cbm"])
@pytest.mark.parametrize("anchored", [False, True])
def test_a_what_if_that_changes_nothing_is_the_corrected_prediction(name, anchored, trained):
    data, model = reviews(), trained[name]
    x, soft = data["test"].x[:50], np.random.default_rng(0).dirichlet([1, 1, 1], 50)
    known = dict(zip(data.concept_names, soft.T, strict=False)) | {"service": "bad"}
    found = what_if(model, x, known, known=known, anchor=fit_anchor(data) if anchored else None)
    assert np.allclose(found, predict(model, x, known).probabilities, atol=1e-4)


@pytest.mark.slow
def test_the_widget_asks_what_ifs(trained):
    data, chain = reviews(), trained["chain-cbm"]
    anchor, x = fit_anchor(data), data["test"].x[:1]
    widget = Corrector(chain, data, anchor=anchor, keep=0.7)
    widget.controls["food"].value = "bad"
    for question, given in (("what if", None), ("what if, anchored", anchor)):
        widget.question.value = question
        expected = what_if(chain, x, {"food": "bad"}, anchor=given, keep=0.7)[0]
        assert np.allclose(widget.probabilities, expected)


@pytest.mark.slow
def test_bad_questions_name_their_fix(counts, anchor, trained, easy):
    box, x = train("black-box", counts, Settings(max_steps=1)), counts["test"].x
    for call, words in (
        (lambda: what_if(box, x, {"a": 1}, anchor=anchor), "`known`"),
        (lambda: what_if(box, x, {"a": 1}, anchor=box), "fit_anchor"),
        (lambda: what_if(box, x, {"a": 1}, keep=2), "keep must be"),
        (lambda: what_if(box, x, {"a": 1}, known=counts["test"].c), "by name"),
        (lambda: what_if(box, x, [1, 0]), "by name"),
        (lambda: what_if(box, x, {"z": 1}), "Unknown concept"),
        (lambda: what_if(lambda x, c, mask: x, x, {"a": 1}), "needs an anchor"),
        (lambda: what_if_scores(trained["chain-cbm"], reviews(), anchor=anchor), "other concepts"),
        (lambda: what_if_scores(lambda x, c, mask: x[:, :4], easy), "no pairs"),
    ):
        with pytest.raises(CbmlibError, match=words):
            call()


def test_a_model_follows_if_it_is_nearer_to_the_independent_cbm_than_to_the_black_box():
    results = Results([0])
    shares = {"black-box": 30, "independent-cbm": 50, "cem": 35, "mixcem": 40, "chain-cbm": 45}
    for model, percent in shares.items():
        results["cebab", model, "what_if_accuracy"] = Sample(np.arange(1000) < 10 * percent)
    said = [what_ifs.follows(results, model) for model in ("cem", "mixcem", "chain-cbm")]
    assert said == ["no", "unknown", "yes"]
