"""Fine-tuning a ResNet's last block alone, from the cached activations before it."""

import io

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from cbmlib import CbmlibError, models
from cbmlib.backbones import LastBlock, before_last_block
from cbmlib.data import Images, from_table
from cbmlib.features import extract, frozen
from cbmlib.study import Study, variant
from cbmlib.training import train

pytestmark = pytest.mark.slow
BACKBONE, SIZE = "test_resnet", 32  # timm's smallest
SETTINGS = models.Settings(last_block=True, epochs=20, learning_rate=0.01, batch_size=16)


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    """For a table of pictures that are red, green, both or neither."""
    folder, rng = tmp_path_factory.mktemp("colours"), np.random.default_rng(0)
    c = rng.random((160, 2)) < 0.5
    for row, concepts in enumerate(c):
        pixels = rng.integers(0, 100, (8, 8, 3)) + 120 * np.append(concepts, 0)
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{row}.png")
    table = pd.DataFrame(c, columns=["red", "green"]).assign(colour=c @ [2, 1])
    table.assign(photo=[f"{row}.png" for row in table.index]).to_csv(folder / "rows.csv")
    torch.manual_seed(0)
    weights = folder / "backbone.safetensors"
    save_file(timm.create_model(BACKBONE, num_classes=0).state_dict(), weights)
    return {"image": "photo", "backbone": BACKBONE, "image_size": SIZE, "weights": weights}


@pytest.fixture(scope="module")
def colours(options):
    table = options["weights"].with_name("rows.csv")
    return from_table(table, "colour", ["red", "green"], **options)


@pytest.mark.parametrize(("name", "size"), [("resnet18", 64), ("resnet18", 75), (BACKBONE, 40)])
def test_the_two_parts_make_the_whole_network(name, size):
    network, pixels = timm.create_model(name, num_classes=0).eval(), torch.randn(2, 3, size, size)
    whole, block = network(pixels), LastBlock(network, size)
    assert torch.allclose(block(before_last_block(network)(pixels)), whole, atol=1e-5)


@pytest.mark.parametrize("name", ["cem", "independent-cbm"])
def test_the_block_learns_and_is_saved(name, colours, options, tmp_path):
    model, test = train(name, colours, SETTINGS), colours["test"]
    start = load_file(options["weights"])["layer4.0.conv1.weight"]
    assert (model.backbone.block.conv1.weight.cpu() - start).abs().max() > 0.01
    seen = models.predict(model, test.x)
    assert (seen.labels == test.y).mean() > 0.9

    models.save(model, tmp_path / "model")
    loaded = models.load(tmp_path / "model", weights=options["weights"])
    activations = frozen(colours, last_block=True)["test"].x
    for x in (test.x, activations):
        assert np.allclose(models.predict(loaded, x).logits, seen.logits, atol=1e-4)


@pytest.mark.parametrize("name", models.RECIPES)
@pytest.mark.usefixtures("brief_solvers")
def test_every_recipe_trains_with_it(name, colours):
    settings = SETTINGS.changed(max_steps=2, lint_weight=1, samples=2)
    model = train(name, colours, settings, device="cpu")
    assert isinstance(model.backbone, LastBlock)
    assert np.isfinite(models.predict(model, colours["val"].x).logits).all()


def test_one_run_of_a_study_compares_it_with_the_frozen_backbone(colours):
    settings = SETTINGS.changed(last_block=False, max_steps=2)
    both = ["joint-cbm", variant("joint-cbm", last_block=True)]
    study = Study("test", settings=settings, seeds=1, jobs=1, device="cpu")
    results = study.run(colours, both)
    test = colours["test"]
    for model in both:
        (network,) = study.models(colours, model)
        accuracy = np.mean(models.predict(network, test.x).labels == test.y)
        assert results[colours.name, model, "task_accuracy"].mean == pytest.approx(accuracy)


def test_the_commands_take_it(options, cli, tmp_path):
    table = options["weights"].with_name("rows.csv")
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    flags += ["--label=colour", "--concepts=red,green", "--setting=last_block=true"]
    assert cli("train", table, *flags, "--model=cem", "--out", tmp_path / "run")[0] == 0
    printed = cli("predict", tmp_path / "run", table, "--weights", options["weights"])[1].out
    results = pd.read_csv(io.StringIO(printed))
    assert (results["prediction"] == pd.read_csv(table)["colour"]).mean() > 0.9
    assert (results["unlike training"] == "no").mean() > 0.85


def test_it_needs_a_resnets_activations(colours, easy, options):
    with pytest.raises(CbmlibError, match="table of images"):
        train("cem", easy, SETTINGS)
    with pytest.raises(CbmlibError, match="Leave one out"):
        train("cem", colours, SETTINGS.changed(backbone=BACKBONE))
    cut = extract(colours, BACKBONE, SIZE, weights=options["weights"], last_block=True)
    assert not isinstance(cut["train"].x, Images)
    with pytest.raises(CbmlibError, match="Give both"):
        train("cem", cut, SETTINGS.changed(last_block=False))
    with pytest.raises(CbmlibError, match="needs a ResNet"):
        LastBlock(timm.create_model("test_vit"), SIZE)
