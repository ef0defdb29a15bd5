"""Soft and categorical concepts, in training, in interventions and in the audit."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import cbmlib
from cbmlib import CbmlibError
from cbmlib.data import ConceptData, Split
from cbmlib.interventions import Expert, intervention_curve
from cbmlib.models import RECIPES, Bottleneck, Settings, effects, predict
from cbmlib.scoring import accuracy_by_concept, trivial_accuracies
from cbmlib.training import train

SIZES = [f"size={state}" for state in "abcdef"]
BRIEF = Settings(max_steps=2, embedding_size=2, samples=2)


def dataset(x, c, y, names, groups=None):
    rows, count = Split(x, c, y), len(y) // 4
    splits = {"train": rows[2 * count :], "val": rows[count : 2 * count], "test": rows[:count]}
    return ConceptData("own", splits, names, list(map(str, range(y.max() + 1))), groups or {})


@pytest.fixture(scope="module")
def sizes():
    """Six states along one line, so that no threshold parts a middle one from the rest."""
    rng = np.random.default_rng(0)
    state, soft = rng.integers(6, size=800), rng.random(800)
    x = np.column_stack([state + rng.normal(0, 0.2, 800), soft])
    c = np.column_stack([np.eye(6)[state], soft])
    return dataset(x, c, state, [*SIZES, "soft"], {"size": [*range(6)]})


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.usefixtures("brief_solvers")
def test_every_model_gives_a_category_one_state_and_takes_soft_values(recipe, sizes):
    model, x = (
        train(recipe, sizes.subsample(60), BRIEF.changed(use_randint=True)),
        sizes["test"].x[:9],
    )
    seen = predict(model, x)
    assert (seen.concepts[:, :6].sum(1) == 1).all()
    assert np.allclose(seen.concept_probabilities[:, :6].sum(1), 1, atol=1e-5)
    if recipe != "beyond-cbm":  # which edits, and does not swap
        off, part, on = (predict(model, x, {"soft": v}).representation for v in (0, 0.25, 1))
        if recipe == "chain-cbm":  # whose other columns follow by conditioning
            assert (np.diff([off[:, 6], part[:, 6], on[:, 6]], axis=0) > 0).all()
            return
        assert np.allclose(part, 0.75 * off + 0.25 * on, atol=1e-4) and (on != off).any()


def test_states_compete_as_in_a_softmax():
    bottleneck, logits = Bottleneck(), 30 * torch.randn(50, 5)
    bottleneck.categories = [[0, 2, 3]]
    found = bottleneck.competing(logits)
    assert torch.allclose(found[:, [0, 2, 3]].sigmoid(), logits[:, [0, 2, 3]].softmax(1), atol=1e-6)
    assert torch.equal(found[:, [1, 4]], logits[:, [1, 4]])
    assert (bottleneck.decided(0 * logits)[:, [0, 2, 3]] >= 0).sum(1).eq(1).all()


@pytest.mark.slow
def test_a_hard_model_reads_one_state_and_is_scored_on_it(sizes):
    model, test = train("hard-cbm", sizes, Settings(learning_rate=0.2, epochs=40)), sizes["test"]
    read = predict(model, test.x).representation[:, :6]
    assert (read.sum(1) == 1).all()
    found = accuracy_by_concept(model, sizes, "test")
    assert found["size"]["accuracy"].mean == (read.argmax(1) == test.y).mean() > 0.9
    assert found["size"]["majority"].mean == np.bincount(test.y).max() / len(test)
    assert list(found) == ["size", "soft"] and found["soft"]["accuracy"].mean > 0.9


def test_an_intervention_leaves_a_category_one_state(sizes):
    model, x = train("joint-cbm", sizes, BRIEF), sizes["test"].x[:2]

    def read(given):
        return predict(model, x, given).representation[:, :6]

    own = read(None)
    assert read({"size": "b"}).tolist() == read({"size=b": 1}).tolist() == [[0, 1, 0, 0, 0, 0]] * 2
    assert np.array_equal(read({"size": ["f", None]}), [np.eye(6)[5], own[1]])
    first, second = np.argsort(-own[0])[:2]
    assert read({SIZES[first]: 0})[0].tolist() == np.eye(6)[second].tolist()
    on, off = (predict(model, x, {"size=a": value}).probabilities for value in (1, 0))
    assert np.allclose(effects(model, x)[:, 0], on - off, atol=1e-6)
    for wrong in ({"size=a": 1, "size=b": 1}, dict.fromkeys(SIZES, 0), {"size": "g"}, {"soft": 2}):
        with pytest.raises(CbmlibError, match=r"exactly one state|must be"):
            read(wrong)


def test_a_careless_expert_names_another_state(sizes):
    sums = []

    def reads_the_state(x, concepts, mask):
        sums.extend(concepts[mask[:, 0], :6].sum(1).tolist())
        return concepts[:, :6]

    curve = intervention_curve(reads_the_state, sizes, Expert(error_rate=0.3))
    assert set(sums) == {1} and curve.points[-1].mean == pytest.approx(0.7, abs=0.05)


def test_the_papers_datasets_keep_their_concepts_apart(sizes):
    assert train("cem", replace(sizes, states_compete=False), BRIEF).spec.categories == {}


def soft_scores(rows=2000):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, 3))
    scores = 1 / (1 + np.exp(-2 * x[:, :2]))
    return x, scores, (rng.random(rows) < scores[:, 0]).astype(int)


@pytest.mark.slow
def test_a_model_learns_the_scores_and_not_their_rounding():
    data = dataset(*soft_scores(), ["a", "b"])
    found = predict(train("independent-cbm", data), data["test"].x).concept_probabilities
    assert np.abs(found - data["test"].c).max() < 0.05
    lookup = trivial_accuracies(data["train"], data["test"])["concepts-only"]["task_accuracy"]
    assert lookup.mean > np.maximum(data["test"].c, 1 - data["test"].c)[:, 0].mean() - 0.04


@pytest.mark.slow
def test_the_audit_conditions_on_the_scores():
    x, scores, y = soft_scores()
    x = x + np.random.default_rng(1).normal(0, 0.05, x.shape)  # an exact copy would be refused
    assert cbmlib.audit(scores > 0.5, y, x).found  # what rounding loses does read as a leak
    pure = cbmlib.audit(scores, y, x)
    assert not pure.found and abs(pure.leakage.estimate) < 0.01
    leaky = cbmlib.audit(scores, y, np.column_stack([x, y]))
    assert leaky.leakage.estimate == pytest.approx(pure.ceiling.estimate, abs=0.03)
