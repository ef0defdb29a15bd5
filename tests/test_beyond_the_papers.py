"""BenignCEM, MixCEM and the filtered black box, against naive loops and known truth."""

import math
from copy import deepcopy
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch
from batches import batch_of, loss_on

from cbmlib import CbmlibError
from cbmlib.data import ConceptData, Split, load
from cbmlib.models import RECIPES, ConceptModel, Settings, decompose, predict, without_residual
from cbmlib.models.benign_cem import SMOOTHING
from cbmlib.models.reasons import reasons
from cbmlib.training import train

pytestmark = pytest.mark.slow
SETTINGS = Settings(learning_rate=0.02, epochs=30, batch_size=64, embedding_size=3)


@pytest.fixture(scope="module")
def half(easy):
    """The label needs a and b, and b is not among the concepts."""
    splits = {name: replace(split, c=split.c[:, [0, 2]]) for name, split in easy.splits.items()}
    return ConceptData("half", splits, ["a", "c"], easy.class_names)


@pytest.fixture(scope="module")
def benign(half):
    return train("benign-cem", half, SETTINGS, device="cpu")


@pytest.mark.parametrize("interventions", [None, {"a": 0}, {"a": 1, "c": 0}])
def test_a_prediction_is_its_formula_and_splits_exactly(benign, half, interventions):
    x = half["test"].x[:8]
    seen, parts = predict(benign, x, interventions), decompose(benign, x, interventions)
    assert np.allclose(parts.concepts.sum(1) + parts.residual + parts.bias, seen.logits, atol=1e-4)

    state = {name: tensor.numpy() for name, tensor in benign.state_dict().items()}
    logits = benign.encode(torch.tensor(x)).logits.detach().numpy()
    evidence = 0.25 + 0.5 / (1 + np.exp(-logits - state["bottleneck.evidence.offset"]))
    for name, value in (interventions or {}).items():
        evidence[:, half.concept_names.index(name)] = value
    for row, label in product(range(8), range(4)):
        options = [
            [
                math.log(e * t + (1 - e) * (1 - t)) + (prior - parts.bias[label]) / 2
                for e, t in zip(evidence[row], frequencies, strict=True)
            ]
            for frequencies, prior in zip(
                state["head.frequencies"][label], state["head.priors"][label], strict=True
            )
        ]
        assert parts.concepts[row, :, label] == pytest.approx(max(options, key=sum), abs=1e-3)


def test_the_share_and_the_reasons_are_parts_of_the_lead(benign, half):
    x = half["test"].x
    logits, parts, why = predict(benign, x).logits, decompose(benign, x), reasons(benign, x)
    for row in range(20):
        second, best = np.argsort(logits[row])[-2:]
        unnamed = parts.residual[row, best] - parts.residual[row, second]
        bias = parts.bias[best] - parts.bias[second]
        named = logits[row, best] - logits[row, second] - unnamed - bias
        assert parts.residual_share[row] == pytest.approx(
            abs(unnamed) / (abs(unnamed) + abs(named)), abs=1e-3
        )
        assert why.parts[row].sum() == pytest.approx(named, abs=1e-3)
        assert why.rest[row] == pytest.approx(unnamed + bias, abs=1e-3)


def test_idle_concepts_get_no_credit_for_a_common_class():
    x = np.random.default_rng(0).normal(size=(3000, 4))
    rows = Split(x, x[:, :3] > 0, x[:, 3] > 1.3)
    splits = {"train": rows[:2400], "val": rows[2400:2700], "test": rows[2700:]}
    data = ConceptData("rare", splits, [*"abc"], ["no", "yes"])
    model = train("benign-cem", data, SETTINGS.changed(epochs=10, monitor="loss"))
    assert decompose(model, x[2700:]).residual_share.mean() > 0.85
    assert np.abs(reasons(model, x[2700:]).parts.mean(0)).max() < 0.3  # the prior is 2.2


def test_the_residual_holds_what_the_concepts_lack_and_can_be_switched_off(benign, half):
    test, alone = half["test"], without_residual(benign)
    assert (predict(benign, test.x).labels == test.y).mean() > 0.95  # the original is untouched
    labels, parts = predict(alone, test.x).labels, decompose(alone, test.x)
    assert (labels // 2 == test.y // 2).mean() > 0.95
    assert not parts.residual.any() and not parts.residual_share.any()
    assert np.array_equal(parts.concepts, decompose(benign, test.x).concepts)
    assert len({*predict(alone, test.x, {"a": 1, "c": 0}).labels}) == 1


def test_the_concepts_are_trained_before_the_residual_and_without_it(benign, half, monkeypatch):
    recipe = RECIPES["benign-cem"]
    *before, residual_stage, _ = recipe.stages
    assert "bottleneck.residual" in residual_stage.learns
    monkeypatch.setitem(RECIPES, "benign-cem", replace(recipe, stages=before))
    path = train("benign-cem", half, SETTINGS, device="cpu")
    x = half["test"].x
    assert np.array_equal(predict(path, x).logits, predict(without_residual(benign), x).logits)


@pytest.mark.parametrize(("prototypes", "learns"), [(2, True), (1, False)])
def test_prototypes_let_the_concepts_express_xor(prototypes, learns):
    xor = load("xor").subsample(600)
    alone = without_residual(train("benign-cem", xor, SETTINGS.changed(prototypes=prototypes)))
    truth = dict(zip(xor.concept_names, xor["test"].c.T, strict=True))
    assert (predict(alone, xor["test"].x, truth).labels == xor["test"].y).all() == learns


def test_a_prototype_is_a_count_of_the_filled_cells_and_an_unseen_class_is_never_named():
    c = np.array([[1, 0], [1, 1], [np.nan, 1], [0, 0]])
    rows = Split(np.eye(4), c, np.array([0, 0, 0, 2]))
    data = ConceptData("four", dict.fromkeys(("train", "val", "test"), rows), [*"ab"], [*"xyz"])
    model = train("benign-cem", data, Settings(prototypes=1, epochs=2), device="cpu")
    expected = (np.array([2, 2]) + SMOOTHING) / (np.array([2, 3]) + 2 * SMOOTHING)
    assert np.allclose(model.head.frequencies[0, 0], expected)
    for a, b in product((0, 1), repeat=2):
        assert 1 not in predict(model, rows.x, {"a": a, "b": b}).labels


def test_the_residual_shrinks_on_unfamiliar_input_alone(benign, half):
    always = deepcopy(benign)
    always.bottleneck.familiarity.precisions.zero_()  # so that no row is far from the others
    x = half["test"].x

    def kept(x):
        shrunk, whole = (np.abs(decompose(m, x).residual).sum(1) for m in (benign, always))
        return shrunk / whole

    assert (kept(x) > 0.999).mean() > 0.9
    assert kept(x + np.array([0, 0, 0, 5, 0])).max() < 0.05  # 25 deviations, in an idle column


def test_a_stored_calibration_still_scales_and_shifts_the_concept_logits(benign, half):
    scale = torch.tensor([2.0, 0.5])
    shift = torch.tensor([-1.0, 3.0])
    calibration = {"bottleneck.calibration.scale": scale, "bottleneck.calibration.shift": shift}
    calibrated = deepcopy(benign)
    calibrated.load_state_dict(benign.state_dict() | calibration)
    x = torch.tensor(half["test"].x)
    assert torch.allclose(
        calibrated.encode(x).logits, scale * benign.encode(x).logits + shift, atol=1e-5
    )


def test_a_hybrid_has_no_residual_to_name(easy):
    hybrid = train("small-hybrid-cbm", easy, Settings(max_steps=1))
    for call in (without_residual, lambda model: decompose(model, easy["test"].x)):
        with pytest.raises(CbmlibError, match="Train chain-cbm or benign-cem"):
            call(hybrid)


@pytest.mark.parametrize("head", ["linear", "prototype"])
def test_mixcem_is_its_formula_averaged_over_every_draw(easy, head):
    model = train("mixcem", easy, SETTINGS.changed(epochs=2, head=head, residual_dropout=0.3))
    model, x = model.cpu().requires_grad_(False), torch.tensor(easy["test"].x[:1])
    embeddings = model.bottleneck.embeddings
    platt = model.bottleneck.calibration
    residuals = torch.nn.functional.leaky_relu(embeddings.project(model.embed(x)[0])).reshape(3, 6)
    mean = 0
    for draw in product((0, 1), repeat=3):
        mixed = []
        for i, kept in enumerate(draw):
            constant = embeddings.constants[i, :, 0]
            scorers = embeddings.scorers
            score = scorers.weight[i, :, 0] @ (constant + residuals[i]) + scorers.bias[i]
            p = torch.sigmoid(platt.scale[i] * score + platt.shift[i])
            entropy = -p * p.log2() - (1 - p) * (1 - p).log2()
            on, off = (constant + kept * (1 - entropy) * residuals[i]).chunk(2)
            mixed.append(p * on + (1 - p) * off)
        mean += math.prod(0.7 if kept else 0.3 for kept in draw) * model.head(torch.cat(mixed))
    assert torch.allclose(model(x)[0].softmax(0), mean.softmax(0), atol=1e-5)


def test_mixcem_adds_the_prior_loss_and_calibrates_last_on_the_validation_rows(easy):
    brief = SETTINGS.changed(epochs=5, monitor="last")
    lying = replace(easy, splits=easy.splits | {"val": replace(easy["val"], c=1 - easy["val"].c)})
    model, other = (train("mixcem", data, brief, device="cpu") for data in (easy, lying))
    changed = [n for n, p in model.named_parameters() if not p.equal(other.get_parameter(n))]
    assert changed == ["bottleneck.calibration.scale", "bottleneck.calibration.shift"]

    rows, stage = batch_of(easy["test"]), RECIPES["mixcem"].stages[0]
    on, off = model.bottleneck.embeddings.constants[..., 0].chunk(2, 1)
    logits = model.head(torch.where(rows.c.bool()[..., None], on, off).flatten(1))
    full, plain = (loss_on(model, s, easy["test"]) for s in (stage, replace(stage, loss=None)))
    assert torch.isclose(full - plain, torch.nn.functional.cross_entropy(logits, rows.y), atol=1e-5)


def test_mixcem_intervenes_on_whole_groups_in_training(easy, monkeypatch):
    masks, decode = [], ConceptModel.decode

    def watched(model, code, concepts=None, mask=None):
        if model.training:
            masks.append(tuple(mask.tolist()))
        return decode(model, code, concepts, mask)

    monkeypatch.setattr(ConceptModel, "decode", watched)
    train("mixcem", replace(easy, concept_groups={"ac": [0, 2]}), SETTINGS.changed(epochs=15))
    assert set(masks) == {(a, b, a) for a, b in product((False, True), repeat=2)}


@pytest.mark.parametrize("head", ["linear", "prototype"])
def test_the_filter_is_the_black_box_less_the_contradicted_classes(easy, head):
    settings, x, rows = Settings(max_steps=3, head=head), easy["test"].x, easy["train"]
    black_box, filtered = (train(n, easy, settings) for n in ("black-box", "filtered-black-box"))
    logits = predict(black_box, x).logits
    assert np.allclose(predict(filtered, x).logits, logits, atol=1e-3)
    for column, state in product(range(3), (0, 1)):
        possible = np.isin(range(4), rows.y[rows.c[:, column] == state])
        labels = predict(filtered, x, {easy.concept_names[column]: state}).labels
        assert np.array_equal(labels, np.where(possible, logits, -np.inf).argmax(1))
