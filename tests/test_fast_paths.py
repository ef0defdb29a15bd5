"""Code that is written for speed, against PyTorch's plain way to the same answer."""

from copy import deepcopy
from dataclasses import replace

import pytest
import torch
from scipy import stats
from torch.nn import functional

from cbmlib.models import Settings, Stage, compression, layers
from cbmlib.models.information import cs_qmi, gram
from cbmlib.models.model import Spec
from cbmlib.models.recipes import build
from cbmlib.training.optimisers import Optimiser


def untrained(recipe, concepts=3, **changes):
    torch.manual_seed(0)
    settings = Settings(embedding_size=4, samples=3, **changes)
    model = build(Spec(recipe, 6, [*map(str, range(concepts))], ["x", "y"], settings))
    return model.double().train(), torch.randn(11, 6, dtype=torch.float64)


def assert_same_gradients(one, other, inputs):
    assert torch.allclose(one, other)
    ours, expected = (
        torch.autograd.grad(value.sum(), inputs, retain_graph=True, materialize_grads=True)
        for value in (one, other)
    )
    assert any(gradient.abs().max() > 0 for gradient in expected)
    assert all(torch.allclose(*pair) for pair in zip(ours, expected, strict=True))


@pytest.mark.parametrize(("rows", "alike"), [(2, 0), (3, 0), (37, 0), (37, 33)])
def test_the_information_terms_have_autograds_gradient(rows, alike, monkeypatch):
    monkeypatch.setattr(compression, "CACHED_CELLS", 2 * rows**2)  # in three blocks
    torch.manual_seed(rows)
    x, inputs = torch.randn(5, 3, rows).double(), torch.randn(rows, 9).double()
    x[..., :alike], weights = 1e-4 * x[..., :alike], torch.rand(5)
    x.requires_grad_()
    ours = compression.information(x, compression.source_weights(inputs, 0.7), 0.7)
    assert_same_gradients(weights * ours, weights * cs_qmi(gram(x.mT, 0.7), gram(inputs, 0.7)), [x])


@pytest.mark.parametrize("concepts", [3, 6])  # fewer than m are padded into one batch
def test_both_terms_reach_the_weights(concepts):
    model, x = untrained("static-cem-bl", concepts, beta_cib=0.3, beta_lib=2)
    code, source = model.encode(x), gram(x, 0.5)
    each = cs_qmi(gram(code.residual.transpose(0, 1), 0.5), source)
    whole = cs_qmi(gram(code.predicted[0, ..., 0], 0.5), source)
    assert_same_gradients(code.penalty, 0.3 * each.mean() + 2 * whole, [*model.parameters()])


def test_probcbm_is_its_layers_called_in_turn(monkeypatch):
    model, x = untrained("probcbm")
    own, noise = model.bottleneck, torch.randn(3, 4, 3, 11).double()
    monkeypatch.setattr("cbmlib.models.baselines.normal_noise", lambda *_: noise)
    code = model.encode(x)

    direct, gated, log_variance = (
        own.maps(own.stem(x).relu()[..., None]).view(11, 3, 3, 4).unbind(2)
    )
    normed = functional.layer_norm(direct + gated.sigmoid(), (4,))
    mean = functional.normalize(normed * own.norm_weight + own.norm_bias, dim=2)
    draws = mean + noise.permute(2, 3, 0, 1) * (log_variance / 2).exp()
    off, on = functional.normalize(own.anchors, dim=2)
    p = (own.sharpness * ((draws - off).norm(dim=3) - (draws - on).norm(dim=3))).sigmoid().mean(0)
    divergence = (mean.square() + log_variance.exp() - 1 - log_variance).sum(2).mean() / 2
    assert_same_gradients(code.logits.sigmoid(), p, [*own.parameters()])
    assert_same_gradients(code.penalty / own.KL_WEIGHT, divergence, [*own.parameters()])


@pytest.mark.parametrize("recipe", ["cem", "static-cem", "static-cem-bl", "probcbm", "hybrid-cbm"])
def test_a_correction_is_a_plain_swap(recipe):
    model, x = untrained(recipe)
    code, c, mask = model.encode(x), (torch.rand(11, 3) < 0.5).double(), torch.rand(11, 3) < 0.5
    given = torch.where(c.bool()[..., None], code.on, code.off)
    expected = torch.where(mask[..., None], given, code.predicted)
    assert_same_gradients(code.corrected(c, mask), expected, [*model.parameters()])


@pytest.mark.parametrize("recipe", ["joint-cbm", "cem", "probcbm"])
def test_a_model_is_still_a_plain_module(recipe):
    model, x = untrained(recipe)
    code, nothing = model.eval().encode(x), torch.zeros(11, 3)
    assert code.logits.view(-1).shape == (33,)
    edited = replace(code, predicted=code.predicted + 1)
    assert torch.equal(edited.corrected(nothing, nothing), edited.predicted)
    jacobian = torch.autograd.functional.jacobian(model, x[:2])
    assert torch.allclose(torch.func.jacrev(model)(x[:2]), jacobian)
    model.head = torch.nn.Sequential(model.head, torch.nn.LogSoftmax(2))  # has the sample axis
    assert torch.allclose(model(x).exp().sum(1), torch.ones(1).double())


def test_pooled_draws_are_distributed_like_fresh_ones():
    torch.manual_seed(0)
    dropout, ones = layers.Dropout(0.2), torch.ones(100, 300)
    masks = torch.stack([dropout(ones) for _ in range(200)]).flatten(1)
    assert masks.unique().tolist() == [0, 1.25]
    kept = (masks > 0).double()
    assert kept.mean().item() == pytest.approx(0.8, abs=0.002)
    assert kept.mean(0).var().item() == pytest.approx(0.16 / 200, rel=0.05)  # no cell is favoured
    assert (torch.corrcoef(kept) - torch.eye(200)).abs().max() < 0.04
    assert torch.equal(dropout.eval()(ones), ones)
    assert stats.kstest(layers.normal_noise((20_000,), ones).numpy(), "norm").pvalue > 0.01


@pytest.mark.parametrize("name", ["adamw", "sgd"])
def test_the_optimisers_follow_pytorchs(name):
    torch.manual_seed(0)
    ours, x = torch.nn.ModuleList([torch.nn.Linear(4, 2), torch.nn.Linear(4, 1)]), torch.randn(9, 4)
    theirs, settings = (
        deepcopy(ours),
        Settings(optimiser=name, learning_rate=0.01, weight_decay=0.1),
    )
    optimiser = Optimiser(ours.parameters(), Stage(), settings)
    reference = torch.optim.AdamW(theirs.parameters(), 0.01, weight_decay=0.1)
    if name == "sgd":
        reference = torch.optim.SGD(theirs.parameters(), 0.01, momentum=0.9, weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(reference, factor=0.1, patience=10)
    for epoch in range(30):
        used = slice(2 if epoch % 3 == 2 else 1)  # the second layer is reached now and then
        optimiser.descend(sum(layer(x).square().mean() for layer in ours[used]))
        reference.zero_grad()
        sum(layer(x).square().mean() for layer in theirs[used]).backward()
        reference.step()
        plateau = max(10 - epoch, 7)
        optimiser.end_epoch(torch.tensor(plateau))
        if name == "sgd":
            schedule.step(plateau)
    assert optimiser.rate == pytest.approx(1e-4 if name == "sgd" else 0.01)
    pairs = zip(ours.parameters(), theirs.parameters(), strict=True)
    assert all(torch.allclose(*pair, atol=1e-6) for pair in pairs)
