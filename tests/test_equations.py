"""The papers' equations, against loops that follow their text."""

import math
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch

from cbmlib.measures import information
from cbmlib.measures.estimators import conditional_cs
from cbmlib.measures.information import cs_qmi, gram, in_kernel_units, kernel
from cbmlib.models import Settings
from cbmlib.models.base import Spec
from cbmlib.models.recipes import build

N = 7


def naive_gram(x, width, trimmed=True):
    squared = np.array([[((a - b) ** 2).sum() for b in x] for a in x])
    neighbours = sorted(squared[row, row - 1] for row in range(len(x)))
    typical = np.mean(neighbours[len(x) // 4 : -(len(x) // 4)]) if trimmed else squared.mean()
    return np.exp(-squared / (2 * width**2 * typical))


def naive_eq_22(k, q):
    rows = range(len(k))
    joint = sum(k[i, j] * q[i, j] for i, j in product(rows, repeat=2)) / len(k) ** 2
    marginals = sum(k[i, j] * q[a, b] for i, j, a, b in product(rows, repeat=4)) / len(k) ** 4
    cross = sum(k[i, j] * q[i, a] for i, j, a in product(rows, repeat=3)) / len(k) ** 3
    return math.log(joint) + math.log(marginals) - 2 * math.log(cross)


def untrained(recipe, **changes):
    torch.manual_seed(0)
    model = build(
        Spec(recipe, 5, ["a", "b"], ["0", "1", "2"], Settings(embedding_size=3, **changes))
    )
    return model.double(), torch.randn(N, 5, dtype=torch.float64)


@pytest.mark.parametrize("trimmed", [False, True])
@pytest.mark.parametrize("seed", range(5))
def test_eq_22(seed, trimmed):
    rng = np.random.default_rng(seed)
    x, y, width = rng.normal(size=(2, N, 3)), rng.normal(size=(N, 4)), rng.uniform(0.2, 2)
    scaled = [in_kernel_units(torch.tensor(rows), width, trimmed) for rows in (x, y)]
    ours = cs_qmi(*(kernel(rows, rows) for rows in scaled))
    expected = [
        naive_eq_22(naive_gram(one, width, trimmed), naive_gram(y, width, trimmed)) for one in x
    ]
    assert ours.numpy() == pytest.approx(expected, rel=1e-4)


def test_neither_shrinking_nor_one_huge_row_hides_a_copy():
    x = torch.randn(256, 4, generator=torch.Generator().manual_seed(0))
    inflated = torch.cat([100 * x[:1], x[1:]])
    plain = cs_qmi(gram(x, 0.5), gram(x, 0.5)).item()
    for disguised in (x / 1000, inflated):
        assert cs_qmi(gram(disguised, 0.5), gram(x, 0.5)).item() == pytest.approx(plain, rel=0.1)


def test_eq_22_is_zero_under_independence_and_keeps_a_gradient_on_wide_features():
    grid = torch.cartesian_prod(torch.arange(4.0), torch.arange(3.0)).double()
    assert cs_qmi(gram(grid[:, :1], 0.5), gram(grid[:, 1:], 0.5)).abs() < 1e-12
    torch.manual_seed(0)
    wide = 10 * torch.randn(32, 2048)
    z = wide[:, :4].clone().requires_grad_()
    cs_qmi(gram(z, 0.5), gram(wide, 0.5)).backward()
    assert z.grad.abs().max() > 1e-6


@pytest.mark.parametrize("seed", range(5))
def test_eq_17(seed):
    rng = np.random.default_rng(seed)
    k, el, m = (naive_gram(rng.normal(size=(N, d)), 0.7) for d in (3, 1, 2))
    first = second = third = 0
    for j in range(N):
        z = xz = yz = xyz = 0
        for i in range(N):
            z += m[j, i]
            xz += k[j, i] * m[j, i]
            yz += el[j, i] * m[j, i]
            xyz += k[j, i] * el[j, i] * m[j, i]
        first += z * xz * yz
        second += xyz * z**2
        third += xz**2 * yz**2 / xyz
    expected = -2 * math.log(first) + math.log(second) + math.log(third)
    assert conditional_cs([(k, el, m)]) == pytest.approx(expected)


@pytest.mark.parametrize("recipe", ["static-cem", "static-cem-bl"])
def test_eq_1_to_10(recipe):
    model, x = untrained(recipe, temperature=0.5)
    code, (off, on) = model.eval().encode(x), model.bottleneck.codebook
    for row, i in product(range(N), range(2)):
        z = model.bottleneck.project(x[row])[3 * i : 3 * i + 3]
        d_off, d_on = ((z - off[i]) ** 2).sum(), ((z - on[i]) ** 2).sum()
        probability = (torch.stack([-d_off, -d_on]) / 0.5).softmax(0)[1]
        static = on[i] if d_on <= d_off else off[i]
        assert torch.allclose(code.logits[row, i].sigmoid(), probability)
        assert torch.allclose(
            code.predicted[0, row, i], static if recipe == "static-cem" else static @ z
        )


def test_gumbel_noise_turns_a_concept_on_as_often_as_the_softmax_says():
    model, x = untrained("static-cem")
    expected = model.eval().encode(x[:1]).logits.sigmoid()
    drawn = model.train().encode(x[:1].expand(20_000, -1)).logits >= 0
    assert torch.allclose(drawn.double().mean(0), expected, atol=0.015)


@pytest.mark.parametrize("straight_through", [False, True])
def test_only_straight_through_lets_the_task_gradient_reach_the_choice(straight_through):
    model, x = untrained("static-cem", straight_through=straight_through)
    code = model.train().encode(x)
    assert len(code.predicted[0, :, 0].unique(dim=0)) <= 2  # the forward pass stays hard
    model.decode(code).sum().backward()
    assert (model.bottleneck.project.weight.grad is not None) == straight_through


@pytest.mark.parametrize(("cib", "lib"), [(0.3, 0), (0, 2), (0.3, 2)])
def test_eq_12_and_13(cib, lib):
    model, x = untrained("static-cem-bl", beta_cib=cib, beta_lib=lib)
    code = model.train().encode(x)

    def eq_22(values):
        return naive_eq_22(naive_gram(values.detach().numpy(), 0.5), naive_gram(x.numpy(), 0.5))

    each = [eq_22(z) for z in model.bottleneck.project(x).split(3, dim=1)]
    expected = cib * np.mean(each) + lib * eq_22(code.predicted[0, ..., 0])
    assert code.penalty.item() == pytest.approx(expected, rel=1e-4)


def test_the_prototype_logit_is_minus_the_squared_distance():
    model, x = untrained("static-cem-bl", head="prototype")
    injected = model.eval().encode(x).predicted[0, ..., 0]
    assert torch.allclose(model(x), -(torch.cdist(injected, model.head.prototypes) ** 2))


def test_cem_mixes_its_two_embeddings_by_one_shared_scorer():
    model, x = untrained("cem")
    code = model.eval().encode(x)
    for row, i in product(range(N), range(2)):
        on, off = code.on[row, i], code.off[row, i]
        p = model.bottleneck.score(torch.cat([on, off])).sigmoid()
        assert torch.allclose(code.predicted[0, row, i], p * on + (1 - p) * off)


def test_probcbm_averages_probabilities_over_its_draws():
    model, x = untrained("probcbm", samples=6)
    code = model.train().encode(x)
    gap = (code.predicted - code.off).norm(dim=3) - (code.predicted - code.on).norm(dim=3)
    assert len(gap) == 6
    assert torch.allclose(code.logits.sigmoid(), (5 * gap).sigmoid().mean(0))
    by_draw = [model.head(draw.flatten(1)).softmax(1) for draw in code.predicted]
    assert torch.allclose(model.decode(code).softmax(1), torch.stack(by_draw).mean(0))
    assert torch.allclose(model.eval().encode(x).predicted.norm(dim=3), torch.ones(1).double())


def assert_same_gradients(one, other, inputs):
    assert torch.allclose(one, other)
    ours, expected = (
        torch.autograd.grad(value.sum(), inputs, retain_graph=True, materialize_grads=True)
        for value in (one, other)
    )
    assert any(gradient.abs().max() > 0 for gradient in expected)
    assert all(torch.allclose(*pair) for pair in zip(ours, expected, strict=True))


@pytest.mark.parametrize(("rows", "alike"), [(2, 0), (3, 0), (37, 0), (37, 33)])
def test_the_fused_cs_qmi_is_the_plain_one_with_its_gradient(rows, alike, monkeypatch):
    monkeypatch.setattr(information, "CACHED_CELLS", 2 * rows**2)  # in three blocks
    torch.manual_seed(rows)
    x, q = torch.randn(5, rows, 3).double(), gram(torch.randn(rows, 9).double(), 0.7)
    x[:, :alike], weights = 1e-4 * x[:, :alike], torch.rand(5)
    fused, plain = information.fused_cs_qmi(x.requires_grad_(), q, 0.7), cs_qmi(gram(x, 0.7), q)
    assert_same_gradients(weights * fused, weights * plain, [x])


def test_both_compression_terms_reach_the_weights():
    model, x = untrained("static-cem-bl", beta_cib=0.3, beta_lib=2)
    code, source = model.encode(x), gram(x, 0.5)
    each = cs_qmi(gram(code.residual.transpose(0, 1), 0.5), source)
    whole = cs_qmi(gram(code.predicted[0, ..., 0], 0.5), source)
    assert_same_gradients(code.penalty, 0.3 * each.mean() + 2 * whole, [*model.parameters()])


def test_probcbm_draws_from_the_gaussian_that_its_penalty_judges():
    model, x = untrained("probcbm", samples=20_000)
    code = model.encode(x)
    drawn = torch.distributions.Normal(code.predicted.mean(0), code.predicted.std(0))
    divergence = torch.distributions.kl_divergence(drawn, torch.distributions.Normal(0, 1))
    assert code.penalty.item() == pytest.approx(5e-5 * divergence.sum(2).mean().item(), rel=0.02)


@pytest.mark.parametrize("recipe", ["cem", "static-cem", "static-cem-bl", "probcbm", "hybrid-cbm"])
def test_an_intervention_swaps_in_one_state_and_leaves_a_blank_alone(recipe):
    model, x = untrained(recipe)
    code, c, mask = model.encode(x), (torch.rand(N, 2) < 0.5).double(), torch.rand(N, 2) < 0.5
    c[0], mask[0] = torch.nan, True
    intervened = code.intervened(c, mask)
    for row, i in product(range(N), range(2)):
        state = (
            code.predicted if row == 0 or not mask[row, i] else (code.off, code.on)[int(c[row, i])]
        )
        assert torch.equal(intervened[:, row, i], state.expand_as(intervened)[:, row, i])


@pytest.mark.parametrize("recipe", ["joint-cbm", "cem", "probcbm"])
def test_a_model_is_still_a_plain_module(recipe):
    model, x = untrained(recipe)
    code, nothing = model.eval().encode(x), torch.zeros(N, 2)
    assert code.logits.view(-1).shape == (2 * N,)
    edited = replace(code, predicted=code.predicted + 1)
    assert torch.equal(edited.intervened(nothing, nothing), edited.predicted)
    jacobian = torch.autograd.functional.jacobian(model, x[:2])
    assert torch.allclose(torch.func.jacrev(model)(x[:2]), jacobian)
    model.head = torch.nn.Sequential(model.head, torch.nn.LogSoftmax(2))  # has the sample axis
    assert torch.allclose(model(x).exp().sum(1), torch.ones(1).double())
