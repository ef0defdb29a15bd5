"""What only a GPU can show. tests/test_contract.py compares every recipe with the CPU too.

The rehearsal of `make gpu-check` puts the CPU in the card's place, to show that these can run.
"""

import os
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
from batches import batch_of, loss_on
from safetensors.torch import save_file

from cbmlib.backbones.views import cropped, random_boxes
from cbmlib.data import Images
from cbmlib.data.backbone import Backbone
from cbmlib.features import extract
from cbmlib.interventions import Expert, fit_anchor, intervention_curve, what_if
from cbmlib.measures.information import fused_cs_qmi, gram
from cbmlib.models import RECIPES, Settings
from cbmlib.models.base import Batch
from cbmlib.models.reasons import reasons
from cbmlib.training import train
from cbmlib.training.batches import rows_of
from cbmlib.training.descent import Descent

IS_REHEARSAL = bool(os.environ.get("CBMLIB_REHEARSAL"))
pytestmark = pytest.mark.skipif(
    not (IS_REHEARSAL or torch.cuda.is_available()), reason="needs cuda"
)
SETTINGS = Settings(epochs=3, learning_rate=0.02, embedding_size=4, samples=3, lint_weight=1)
CUDA = torch.device("cpu" if IS_REHEARSAL else "cuda")


@contextmanager
def never_waiting():
    set_mode = (lambda _: None) if IS_REHEARSAL else torch.cuda.set_sync_debug_mode
    set_mode("error")
    try:
        yield
    finally:
        set_mode("default")


def assert_no_wait(model, stage, batch):
    descent = Descent(model.train(), stage, batch)
    descent.step(batch)  # the first may set libraries up
    with never_waiting():
        loss = descent.step(batch)
    assert loss.device.type == CUDA.type and loss.isfinite()


@pytest.fixture
def pictures(easy, tmp_path):
    """`easy` with random images for inputs, and a small backbone's weights."""
    rng = np.random.default_rng(0)
    splits = {
        name: replace(
            split, x=Images(rng.integers(256, size=(len(split), 32, 32, 3), dtype=np.uint8))
        )
        for name, split in easy.splits.items()
    }
    save_file(
        timm.create_model("test_resnet", num_classes=0).state_dict(), tmp_path / "w.safetensors"
    )
    return replace(easy, splits=splits), tmp_path / "w.safetensors"


@pytest.fixture(scope="module")
def with_category(easy):
    """`easy`, with its class as a category of four states in place of the first two concepts."""
    splits = {
        name: replace(split, c=np.column_stack([np.eye(4)[split.y], split.c[:, 2]]))
        for name, split in easy.splits.items()
    }
    names = [*(f"kind={state}" for state in "pqrs"), "c"]
    return replace(easy, splits=splits, concept_names=names, concept_groups={"kind": [0, 1, 2, 3]})


@pytest.mark.parametrize("dataset", ["easy", "with_category"])
@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.usefixtures("brief_solvers")
def test_no_step_waits_for_the_gpu(name, dataset, request):
    data = request.getfixturevalue(dataset)
    model = train(name, data, SETTINGS.changed(dropout=0.1, epochs=1), device=CUDA)
    assert bool(model.spec.categories) == (dataset == "with_category")
    for stage in RECIPES[name].gradient_stages:
        assert_no_wait(model, stage, batch_of(data["test"], CUDA))


@pytest.mark.parametrize("name", [name for name in RECIPES if name != "beyond-cbm"])
@pytest.mark.usefixtures("no_anchors", "brief_solvers")
def test_losses_and_curves_agree_with_the_cpu(name, easy):
    here = train(name, easy, SETTINGS, device="cpu")
    there = deepcopy(here).to(CUDA)
    for stage in RECIPES[name].gradient_stages:
        losses = [loss_on(m, stage, easy["test"]).item() for m in (here, there)]
        assert losses[0] == pytest.approx(losses[1], rel=1e-2, abs=1e-4)  # cuDNN takes TF32
    areas = [intervention_curve(m, easy, Expert(error_rate=0.2)).area.mean for m in (here, there)]
    assert areas[0] == pytest.approx(areas[1], abs=0.01)


def test_the_information_terms_agree_with_the_cpu():
    x = torch.randn(20, 64, 4)
    inputs = torch.randn(64, 9)
    by_device = []
    for device in ("cpu", CUDA):
        z = x.to(device).detach().requires_grad_()
        values = fused_cs_qmi(z, gram(inputs.to(device), 0.5), 0.5)
        by_device.append([values.cpu(), torch.autograd.grad(values.sum(), z)[0].cpu()])
    assert all(torch.allclose(*pair, atol=1e-4) for pair in zip(*by_device, strict=True))


def test_features_agree_with_the_cpu(pictures, cache, monkeypatch):
    data, weights = pictures
    there = extract(data, "test_resnet", 32, weights=weights, device=CUDA)["test"].x
    monkeypatch.setenv("CBMLIB_PRECISION", "float32")
    monkeypatch.setenv("CBMLIB_CACHE", str(cache / "other"))
    here = extract(data, "test_resnet", 32, weights=weights, device="cpu")["test"].x
    assert np.linalg.norm(there - here) < 0.03 * np.linalg.norm(here)


def test_images_stay_on_the_card_and_are_cropped_there_without_a_wait(pictures):
    rows = rows_of(pictures[0]["train"], Backbone("pixels", size=32), CUDA)
    batches = rows.for_training(torch.randperm(len(rows.y)), 4, 4)
    next(batches)  # the first copies the order over
    with never_waiting():
        batch = next(batches)
    assert rows.x.device.type == batch.x.device.type == CUDA.type and rows.x.dtype == torch.uint8
    given = rows.x[:8], random_boxes(8, CUDA), torch.arange(8, device=CUDA) < 4
    assert torch.allclose(cropped(*given).cpu(), cropped(*(own.cpu() for own in given)), atol=0.1)


def test_fine_tuning_uses_bfloat16_and_does_not_wait(pictures, cache, monkeypatch):
    monkeypatch.setenv("CBMLIB_PRECISION", "bfloat16")
    data, weights = pictures
    settings = SETTINGS.changed(backbone="test_resnet", image_size=32, optimiser="sgd")
    model, types = train("cem", data, settings, device=CUDA, weights=weights), []
    model.backbone.layer1[0].conv1.register_forward_hook(lambda *a: types.append(a[2].dtype))
    x = torch.zeros(8, 32, 32, 3, dtype=torch.uint8, device=CUDA)
    batch = Batch(x, torch.ones(8, 3, device=CUDA), torch.ones(8, dtype=torch.long, device=CUDA))
    assert_no_wait(model, RECIPES["cem"].stages[0], batch)
    assert set(types) == {torch.float32 if IS_REHEARSAL else torch.bfloat16}


def test_fine_tuning_twice_gives_the_same_weights(pictures, cache):
    data, weights = pictures
    settings = SETTINGS.changed(backbone="test_resnet", image_size=32, optimiser="sgd")
    first, second = (
        train("cem", data, settings, device=CUDA, weights=weights).state_dict() for _ in range(2)
    )
    assert [name for name in first if not torch.equal(first[name], second[name])] == []


def test_the_optimiser_for_users_data_does_not_wait(easy):
    model = train("cem", easy, SETTINGS.changed(optimiser="scaled-adamw"), device=CUDA)
    assert_no_wait(model, RECIPES["cem"].stages[0], batch_of(easy["test"], CUDA))


@pytest.mark.parametrize("name", ["black-box", "cem", "chain-cbm"])
def test_what_ifs_and_reasons_agree_with_the_cpu(name, with_category):
    there, x = train(name, with_category, SETTINGS, device=CUDA), with_category["test"].x
    here = deepcopy(there).cpu()
    for options in ({}, {"answer": "own"}, {"anchor": fit_anchor(with_category, device=CUDA)}):
        answers = [what_if(model, x, {"kind": "p"}, **options) for model in (here, there)]
        assert np.allclose(*answers, atol=0.01)
    assert np.allclose(reasons(here, x).parts, reasons(there, x).parts, atol=0.01)
