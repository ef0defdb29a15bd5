"""ChainCBM against a sum over every pattern, and on data whose truth is known."""

from copy import deepcopy
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
from batches import batch_of

from cbmlib.data import ConceptData, Split
from cbmlib.interventions import Expert, intervention_curve, what_if
from cbmlib.models import Settings, decompose, load, predict, save, without_residual
from cbmlib.models.reasons import reasons
from cbmlib.training import train
from cbmlib.training.defaults import ON_TABLES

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


def named(data, c):
    return dict(zip(data.concept_names, c.T, strict=True))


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
    """q(c, y | x) as (rows, patterns, classes), and r, straight from the model's equation."""
    prior, features = model.head.prior, model.embed(x)[0]
    each = prior.rates ** PATTERNS[:, None]
    each[..., :2] *= (1 - prior.rates[:, :2]) ** (1 - PATTERNS[:, None, :2])
    offsets = torch.cat([prior.base[:2].logit(), prior.base[2:].log()])
    a, r = model.bottleneck.project(features) - offsets, model.bottleneck.residual(features)
    joint = (each.prod(2) @ prior.shares) * (a @ PATTERNS.T)[..., None].exp()
    return joint, r


def agreeing(c):
    """(rows, patterns, 1): the patterns that fit the concepts that are known."""
    return ((c[:, None] == PATTERNS) | c[:, None].isnan()).all(2, keepdim=True)


def test_an_intervention_is_conditioning(model, mixed):
    x, c, _ = batch_of(mixed["test"])
    without_rule = deepcopy(model)
    prior = without_rule.head.prior
    prior.pattern_weight.fill_(1)
    for buffer in (prior.rule_weights, prior.rule_bias, prior.is_plain):
        buffer.zero_()
    table, r = table_of(model, x)
    for known in (torch.full_like(c, torch.nan), c):
        joint = table * agreeing(known) * r[:, None].exp()
        joint /= joint.sum((1, 2), keepdim=True)
        seen = predict(without_rule, x, named(mixed, known.numpy()))
        assert np.allclose(seen.probabilities, joint.sum(1), atol=1e-4)
        assert np.allclose(seen.representation[:, :5], joint.sum(2) @ PATTERNS, atol=1e-4)


def test_the_logits_add_the_weighted_patterns_the_rule_and_the_residual(model, mixed):
    x, c, _ = batch_of(mixed["test"][~np.isnan(mixed["test"].c).any(1)])
    halved = deepcopy(model)
    prior = halved.head.prior
    prior.pattern_weight.fill_(0.5)
    table, r = table_of(model, x)
    category, first, second = prior.rule_weights
    weights = torch.vstack([first[0] - first[1], second[0] - second[1], category])
    rule = (c - prior.base) @ weights + prior.rule_bias
    logits = 0.5 * (table * agreeing(c)).sum(1).log() + rule + r
    assert torch.allclose(halved(x, c).softmax(1), logits.softmax(1), atol=1e-4)


def test_the_sums_for_quick_curves_give_the_logits(model, mixed):
    x, c, _ = batch_of(mixed["test"])
    code = model.encode(x)
    terms, logits = model.as_sums(code)
    by_sums = logits(terms(c).sum(1, keepdim=True))[:, 0]
    assert torch.allclose(by_sums, model.decode(code, c), atol=1e-4)
    assert without_residual(model).as_sums(code) is None


def test_variables_in_several_blocks_give_the_same_answers(model, mixed, monkeypatch):
    whole = predict(model, mixed["test"].x, {"c0": 1})
    monkeypatch.setattr("cbmlib.models.chain_cbm.BLOCK", 2)
    in_blocks = predict(model, mixed["test"].x, {"c0": 1})
    assert np.allclose(in_blocks.logits, whole.logits, atol=1e-4)
    assert np.allclose(in_blocks.representation, whole.representation, atol=1e-4)


def test_an_intervention_updates_a_related_concept(model, mixed):
    on, off = (predict(model, mixed["test"].x, {"c0": s}).representation[:, 1] for s in (1, 0))
    assert (on - off).mean() > 0.3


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
    settings = BRIEF.changed(epochs=30, monitor="loss")
    trusting, wary = (train("chain-cbm", easy, settings.changed(expert_error=e)) for e in (0, 0.2))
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


def both_models(c, y, noise, groups=None):
    """ChainCBM and the Independent CBM with the defaults, on inputs that are c plus noise."""
    data = dataset(c + np.random.default_rng(1).normal(0, noise, c.shape), c, y, groups)
    settings = Settings(patterns=8)
    names = "chain-cbm", "independent-cbm"
    return data, *(train(name, data, settings, device="cpu") for name in names)


@pytest.mark.parametrize("is_category", [False, True])
@pytest.mark.usefixtures("no_anchors")
def test_an_input_can_show_a_pattern_that_training_lacks(is_category):
    """The first and the last concept are never on together."""
    rng = np.random.default_rng(0)
    c = np.column_stack([np.eye(3)[rng.integers(3, size=1200)], rng.integers(2, size=1200)])
    c = c[c[:, 0] * c[:, 3] == 0]
    y = (c[:, 0] + c[:, 3]).astype(int)
    _, chain, independent = both_models(c, y, 0.2, {"kind": [0, 1, 2]} if is_category else None)
    x = rng.normal([1, 0, 0, 1], 0.2, (1000, 4))
    ours, theirs = (predict(m, x).concepts[:, [0, 3]].all(1).mean() for m in (chain, independent))
    assert ours > max(0.7, theirs - 0.03)


@pytest.mark.usefixtures("no_anchors")
def test_the_other_concepts_outvote_one_wrong_intervention():
    rng = np.random.default_rng(0)
    y = rng.integers(8, size=1600)
    data, chain, independent = both_models(rng.integers(2, size=(8, 12))[y], y, 0.6)
    rows = data["test"]
    is_wrong = np.arange(12) == rng.integers(12, size=(len(rows), 1))
    wrong = named(data, np.where(is_wrong, 1 - rows.c, np.nan))
    ours, theirs = (
        (predict(m, rows.x, wrong).labels == rows.y).mean() for m in (chain, independent)
    )
    assert ours > max(0.6, theirs - 0.03)
    assert (predict(chain, rows.x, named(data, rows.c)).labels == rows.y).mean() > 0.99


RULES = {
    "at least 6 of 12": lambda c: c.sum(1) >= 6,
    "parity of 3": lambda c: c[:, :3].sum(1) % 2 == 1,
}


@pytest.mark.parametrize(("name", "k"), [("at least 6 of 12", 12), ("parity of 3", 4)])
def test_it_learns_a_rule_and_its_what_ifs_follow_it(name, k):
    rule = RULES[name]
    rng = np.random.default_rng(0)
    c = rng.integers(2, size=(1500, k))
    data = dataset(c + rng.normal(0, 0.15, c.shape), c, rule(c).astype(int))
    model, rows = train("chain-cbm", data, Settings(epochs=15).filled_from(ON_TABLES)), data["test"]
    assert (predict(model, rows.x, named(data, rows.c)).labels == rows.y).mean() > 0.99
    changed = np.column_stack([1 - rows.c[:, 0], rows.c[:, 1:]])
    flips = rule(changed) != rows.y
    for answer in ("own", "anchored"):
        chances = what_if(model, rows.x[flips], {"c0": changed[flips, 0]}, answer=answer)
        assert (chances.argmax(1) != rows.y[flips]).mean() > 0.95


def test_a_model_of_format_4_keeps_its_concepts_reasons_and_what_ifs():
    """The numbers are those of the code that had no rule."""
    model = load(Path(__file__).parent / "stored" / "version-4" / "chain-cbm.safetensors", "cpu")
    x = [[0.13, -0.13, 0.64]]
    assert np.allclose(
        predict(model, x).concept_probabilities, [[0.53846, 0.57135, 0.42865]], atol=1e-4
    )
    assert np.allclose(reasons(model, x, {"a": 0}).parts, [[-0.70676, 0.00365]], atol=1e-4)
    assert np.allclose(
        what_if(model, x, {"k": "low"}, answer="own"), [[0.67389, 0.32611]], atol=1e-4
    )
