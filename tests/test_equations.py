"""The paper's equations, against loops that follow its text."""

import math
from itertools import product

import numpy as np
import pytest
import torch

from cbmlib.measures.estimators import conditional_cs
from cbmlib.models import Settings
from cbmlib.models.information import cs_qmi, gram
from cbmlib.models.model import Spec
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
    ours = cs_qmi(gram(torch.tensor(x), width, trimmed), gram(torch.tensor(y), width, trimmed))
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

    def information(values):
        return naive_eq_22(naive_gram(values.detach().numpy(), 0.5), naive_gram(x.numpy(), 0.5))

    each = [information(z) for z in model.bottleneck.project(x).split(3, dim=1)]
    expected = cib * np.mean(each) + lib * information(code.predicted[0, ..., 0])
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
