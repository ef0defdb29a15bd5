"""ChainCBM against a sum over every pattern, and on data whose truth is known."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch
from batches import batch_of

from cbmlib.data import ConceptData, Split
from cbmlib.interventions import Expert, intervention_curve
from cbmlib.models import Settings, decompose, load, predict, save, without_residual
from cbmlib.models.chain_cbm import concepts_given_label
from cbmlib.training import train

pytestmark = pytest.mark.slow
BRIEF = Settings(learning_rate=0.03, epochs=8, patterns=16)
# Two free concepts, and a category of three.
PATTERNS = torch.tensor(
    [[a, b, *state] for a, b, state in product((0, 1), (0, 1), np.eye(3))]
).float()


def dataset(x, c, y, groups=None):
    rows, (val, test) = Split(x, c, y), (len(y) * np.array([0.6, 0.75])).astype(int)
    splits = {"train": rows[:val], "val": rows[val:test], "test": rows[test:]}
    names = [f"c{i}" for i in range(c.shape[1])], [*map(str, range(int(y.max()) + 1))]
    return ConceptData("made", splits, *names, groups or {})


@pytest.fixture(scope="module")
def mixed():
    """c1 mostly copies c0, a fifth of the values are blank, and the label has a hidden part."""
    rng = np.random.default_rng(0)
    a, state, hidden = rng.random(1500) < 0.5, rng.integers(3, size=1500), rng.normal(size=1500)
    c = np.column_stack([a, a ^ (rng.random(1500) < 0.1), np.eye(3)[state]])
    x = np.column_stack([c + rng.normal(0, 0.8, c.shape), hidden])
    c[(rng.random((1500, 3)) < 0.2)[:, [0, 1, 2, 2, 2]]] = np.nan
    return dataset(x, c, (a + state + hidden).round().clip(0, 3).astype(int), {"kind": [2, 3, 4]})


@pytest.fixture(scope="module")
def model(mixed):
    return train("chain-cbm", mixed, BRIEF, device="cpu").requires_grad_(False)


def table_of(model, x):
    """p(c, y | x) as (rows, patterns, classes), straight from the model's equation."""
    prior, features = model.head.prior, model.embed(x)[0]
    each = prior.rates ** PATTERNS[:, None]
    each[..., :2] *= (1 - prior.rates[:, :2]) ** (1 - PATTERNS[:, None, :2])
    offsets = torch.cat([prior.base[:2].logit(), prior.base[2:].log()])
    a, r = model.bottleneck.project(features) - offsets, model.bottleneck.residual(features)
    joint = (each.prod(2) @ prior.shares) * ((a @ PATTERNS.T)[..., None] + r[:, None]).exp()
    return joint / joint.sum((1, 2), keepdim=True)


def agreeing(c):
    """(rows, patterns, 1): the patterns that fit the concepts that are known."""
    return ((c[:, None] == PATTERNS) | c[:, None].isnan()).all(2, keepdim=True)


def test_an_intervention_is_conditioning(model, mixed):
    x, c, _ = batch_of(mixed["test"])
    for known in (torch.full_like(c, torch.nan), c):
        joint = table_of(model, x) * agreeing(known)
        joint /= joint.sum((1, 2), keepdim=True)
        seen = predict(model, x, dict(zip(mixed.concept_names, known.T.numpy(), strict=True)))
        assert np.allclose(model(x, known).softmax(1), joint.sum(1), atol=1e-4)
        assert np.allclose(seen.probabilities, joint.sum(1), atol=1e-4)
        assert np.allclose(seen.representation[:, :5], joint.sum(2) @ PATTERNS, atol=1e-4)


def test_the_loss_completes_the_likelihood_of_the_true_pair(model, mixed):
    batch = batch_of(mixed["test"])
    joint = table_of(model, batch.x)[torch.arange(len(batch.y)), :, batch.y]
    expected = -((joint * agreeing(batch.c)[..., 0]).sum(1) / joint.sum(1)).log().mean()
    loss = concepts_given_label(model, model.encode(batch.x), batch)
    assert loss.item() == pytest.approx(expected.item(), abs=1e-3)


def test_an_intervention_updates_a_related_concept(model, mixed):
    on, off = (predict(model, mixed["test"].x, {"c0": s}).representation[:, 1] for s in (1, 0))
    assert (on - off).mean() > 0.5


def test_training_leaves_the_prior_as_the_true_concepts_made_it(model, mixed):
    idle = train("chain-cbm", mixed, BRIEF.changed(max_steps=1), device="cpu")
    assert torch.equal(idle.head.prior(PATTERNS), model.head.prior(PATTERNS))
    rows = mixed["train"]
    has_pattern = (rows.c == PATTERNS[0].numpy()).all(1)
    counted = np.bincount(rows.y[has_pattern], minlength=4) / has_pattern.sum()
    assert np.allclose(model.head.prior(PATTERNS[:1]).exp(), counted, atol=0.1)


def test_the_residual_is_centred_on_the_true_concepts(model, mixed):
    rows = mixed["train"][~np.isnan(mixed["train"].c).any(1)]
    known = dict(zip(mixed.concept_names, rows.c.T, strict=True))
    u = predict(model, rows.x, known).representation[:, 5:]
    assert np.abs(np.corrcoef(rows.c.T, u.T)[:5, 5:]).max() < 0.1 < u.std()


def test_its_parts_add_up_and_the_residual_switches_off(model, mixed, tmp_path):
    x, known = mixed["test"].x, {"c0": 1, "c1": 1, "c2": 1}
    save(without_residual(model), tmp_path / "alone")
    alone = load(tmp_path / "alone", "cpu")
    for interventions in (None, known):
        parts = decompose(model, x, interventions)
        named = parts.concepts.sum(1) + parts.bias
        assert np.allclose(named, predict(alone, x, interventions).logits, atol=1e-3)
        assert np.allclose(
            named + parts.residual, predict(model, x, interventions).logits, atol=1e-3
        )
    assert np.ptp(predict(alone, x, known).logits, axis=0).max() < 1e-4 < parts.residual.std()
    by_curve = intervention_curve(alone, mixed).points[0].mean
    assert by_curve == (predict(alone, x).labels == mixed["test"].y).mean()


def test_training_with_the_residual_off_is_switching_it_off_afterwards(mixed):
    settings, x = BRIEF.changed(monitor="last"), mixed["test"].x
    on, off = (train("chain-cbm", mixed, settings.changed(use_residual=u)) for u in (True, False))
    assert np.allclose(predict(without_residual(on), x).logits, predict(off, x).logits, atol=1e-4)


def test_it_can_doubt_a_careless_expert(easy):
    careless = Expert(error_rate=0.2)
    trusting, wary = (train("chain-cbm", easy, BRIEF.changed(expert_error=e)) for e in (0, 0.2))
    assert intervention_curve(trusting, easy, careless).points[-1].mean < 0.8
    assert intervention_curve(wary, easy, careless).points[-1].mean > 0.95


def test_soft_concepts_are_learned_as_probabilities():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1500, 2))
    c = 1 / (1 + np.exp(-2 * x))
    data = dataset(x, c, (rng.random(1500) < c[:, 0]).astype(int))
    model, rows = train("chain-cbm", data, BRIEF.changed(epochs=30, monitor="loss")), data["test"]
    assert np.abs(predict(model, rows.x).concept_probabilities - rows.c).mean() < 0.05
    low, high = (predict(model, rows.x, {"c0": s}).probabilities[:, 1].mean() for s in (0.1, 0.9))
    assert high - low > 0.15


def test_forty_free_concepts_whose_test_patterns_are_all_new():
    rng = np.random.default_rng(0)
    c = rng.integers(2, size=(3000, 40))
    data = dataset(rng.normal(size=(3000, 2)), c, (c[:, :5].sum(1) > 2).astype(int))
    curve = intervention_curve(train("chain-cbm", data, BRIEF.changed(epochs=2)), data)
    assert curve.points[0].mean < 0.6 and curve.points[-1].mean > 0.85


def test_an_unseen_pattern_is_read_as_the_nearest_known_one(easy):
    """In training the idle third concept is always off."""
    splits = {name: rows[rows.c[:, 2] == 0] for name, rows in easy.splits.items()}
    model = train("chain-cbm", replace(easy, splits=splits), BRIEF)
    rows = easy["test"][easy["test"].c[:, 2] == 1]
    seen = predict(model, rows.x, dict(zip("abc", rows.c.T, strict=True)))
    assert (seen.labels == rows.y).mean() > 0.9
