"""What every recipe must do."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch
from batches import batch_of, loss_on

from cbmlib import CbmlibError
from cbmlib.models import RECIPES, Settings, contributions, effects, load, predict, save
from cbmlib.models.recipes import build
from cbmlib.training import train

SETTINGS = Settings(
    concept_weight=5, learning_rate=0.02, epochs=40, batch_size=64, embedding_size=4, samples=5
)
PURE = ("hard-cbm", "static-cem", "independent-cbm", "independent-logit-cbm")
CASES = [(name, "linear") for name in RECIPES] + [("static-cem-bl", "prototype")]
pytestmark = pytest.mark.slow
ACCELERATORS = [
    pytest.param(name, marks=pytest.mark.skipif(not present, reason=f"needs {name}"))
    for name, present in (("cuda", torch.cuda.is_available()), ("mps", torch.mps.is_available()))
]


@pytest.fixture(scope="module", params=CASES, ids="-".join)
def model(request, easy):
    name, head = request.param
    return train(name, easy, SETTINGS.changed(head=head), device="cpu")


def test_an_easy_task_is_learned(model, easy):
    prediction = predict(model, easy["test"].x)
    assert (prediction.labels == easy["test"].y).mean() > 0.95
    if RECIPES[model.spec.recipe].learns_concepts:
        assert (prediction.concepts == easy["test"].c)[:, :2].mean() > 0.95


def test_an_empty_mask_changes_nothing(model, easy):
    x, c, _ = batch_of(easy["test"])
    assert torch.equal(model(x, 1 - c, torch.zeros_like(c)), model(x))


@pytest.mark.parametrize("state", [0, 1])
def test_a_masked_concept_takes_its_on_or_off_representation(model, easy, state):
    code, m = model.encode(torch.tensor(easy["test"].x)), model.bottleneck.size
    read = torch.tensor(predict(model, easy["test"].x, {"b": state}).representation)
    if m == 0:  # interventions edit the features, until the probe reads them
        assert ((model.bottleneck.probe(read)[:, 1] > 0) == state).float().mean() > 0.9
        return
    if model.spec.recipe == "chain-cbm":  # conditioning updates the other concepts too
        assert np.allclose(read[:, 1], state, atol=1e-4)
        return
    expected = code.predicted.clone()
    expected[:, :, 1] = (code.on if state else code.off).expand_as(expected)[:, :, 1]
    assert torch.equal(read[:, : 3 * m], expected[0].flatten(1))


def test_rows_are_predicted_independently(model, easy):
    x, half = easy["test"].x, np.where(np.arange(120) % 2, 1, np.nan)
    together = predict(model, x, {"a": half}).probabilities
    assert np.allclose(together[0], predict(model, x[:1]).probabilities, atol=1e-4)
    assert np.allclose(together[1], predict(model, x[1:2], {"a": 1}).probabilities, atol=1e-3)


@pytest.mark.usefixtures("brief_solvers")
def test_a_seed_fixes_the_result_and_leaves_the_global_one_alone(model, easy):
    def logits(seed):
        settings = model.spec.settings.changed(max_steps=3)
        return predict(train(model.spec.recipe, easy, settings, seed=seed, device="cpu"), x).logits

    x, before = easy["test"].x, torch.get_rng_state()
    first, again, other = map(logits, (1, 1, 2))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)
    assert torch.equal(torch.get_rng_state(), before)


def test_saving_and_loading_keeps_the_predictions(model, easy, tmp_path):
    save(model, tmp_path / "model.safetensors")
    loaded = load(tmp_path / "model.safetensors", "cpu")
    assert loaded.spec == model.spec
    for interventions in (None, {"a": 1}):
        before, after = (predict(m, easy["test"].x, interventions) for m in (model, loaded))
        assert np.array_equal(before.logits, after.logits)


def test_contributions_add_up_to_the_logits(model, easy):
    x = easy["test"].x
    if not hasattr(model.head, "terms"):
        with pytest.raises(CbmlibError, match="effects"):
            contributions(model, x)
        return
    if model.spec.recipe == "chain-cbm":
        pytest.skip("an intervention moves all its terms, and test_chain_cbm.py adds them up")
    terms, terms_after = contributions(model, x), contributions(model, x, {"a": 1})
    rest = predict(model, x).logits - terms.sum(1)
    assert np.allclose(predict(model, x, {"a": 1}).logits, terms_after.sum(1) + rest, atol=1e-3)
    assert np.array_equal(terms[:, 1:], terms_after[:, 1:])
    assert model.bottleneck.side or np.allclose(rest, rest[0], atol=1e-3)  # only a bias is left


def test_an_effect_is_on_minus_off(model, easy):
    x = easy["test"].x[:10]
    on, off = (predict(model, x, {"b": state}).probabilities for state in (1, 0))
    assert np.allclose(effects(model, x)[:, 1], on - off, atol=1e-6)


@pytest.mark.parametrize("name", PURE)
def test_a_pure_bottleneck_follows_its_interventions(name, easy):
    model = train(name, easy, SETTINGS)
    for a, b, c in product((0, 1), repeat=3):
        assert (predict(model, easy["test"].x, {"a": a, "b": b, "c": c}).labels == 2 * a + b).all()


@pytest.mark.parametrize(
    "option", [{"lint_weight": 5}, {"use_randint": True, "randint": 0.6}], ids=str
)
@pytest.mark.parametrize(
    "name", [name for name in RECIPES if not name.startswith(("independent", "filtered"))]
)
@pytest.mark.usefixtures("no_anchors", "brief_solvers")
def test_l_int_and_randint_reach_every_model(name, option, easy):
    """An independent head sees the true concepts as it is, and the filter is not trained.

    The control has the option at no strength. It draws the same random numbers and intervenes with
    the same states, so only the option's gradient can tell the two apart.
    """

    def head(**changes):
        model = train(name, easy, SETTINGS.changed(max_steps=4, **changes), device="cpu")
        part = model.bottleneck.residual if name == "chain-cbm" else model.head  # that is frozen
        return torch.cat([parameter.flatten() for parameter in part.parameters()])

    idle = {"lint_weight": 1e-30} if "lint_weight" in option else option | {"randint": 0}
    assert not torch.allclose(head(**option), head(**idle), rtol=0, atol=1e-6)


@pytest.mark.usefixtures("brief_solvers")
def test_no_tensor_is_made_on_the_cpu(model, easy):
    """The meta device stands in for a GPU: mixing it with the CPU is an error too.

    So is reading a value, which is what makes a GPU wait.
    """
    settings = model.spec.settings.changed(lint_weight=1, use_randint=True)
    elsewhere = build(replace(model.spec, settings=settings)).to("meta").train()
    for stage in RECIPES[model.spec.recipe].gradient_stages:
        loss = loss_on(elsewhere, stage, easy["test"])
        loss.backward()
        assert loss.is_meta


@pytest.mark.parametrize("device", ACCELERATORS)
def test_an_accelerator_agrees_with_the_cpu(model, easy, device, tmp_path):
    x, y = easy["test"].x, easy["test"].y
    trained = train(model.spec.recipe, easy, model.spec.settings, device=device)
    assert (predict(trained, x).labels == y).mean() > 0.95
    save(trained, tmp_path / "model")
    there, here = (predict(m, x, {"a": 1}) for m in (trained, load(tmp_path / "model", "cpu")))
    assert np.allclose(there.probabilities, here.probabilities, atol=0.02)
