"""Training the backbone on images, and the random views that training sees."""

from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from scipy.stats import wasserstein_distance
from torchvision.transforms import RandomResizedCrop
from torchvision.transforms import functional as transforms

from cbmlib import CbmlibError
from cbmlib.backbones.views import cropped, random_boxes, random_views
from cbmlib.data import ConceptData, Images, Split
from cbmlib.data.backbone import Backbone
from cbmlib.device import seeded
from cbmlib.interventions import intervention_curve
from cbmlib.models import RECIPES, Settings, load, predict, save
from cbmlib.novelty import fit_novelty
from cbmlib.training import checkpoints, descent, train
from cbmlib.training.batches import rows_of
from cbmlib.training.keys import data_key

pytestmark = pytest.mark.slow
BACKBONE = "test_resnet"  # timm's smallest
SETTINGS = Settings(
    backbone=BACKBONE, image_size=16, optimiser="sgd", learning_rate=0.05, batch_size=16, samples=2
)


@pytest.fixture(scope="module")
def colours():
    """Two concepts, red and green, which any crop shows. The label is both in binary."""
    rng = np.random.default_rng(0)

    def draw(rows):
        c = rng.random((rows, 2)) < 0.5
        x = rng.integers(0, 150, (rows, 20, 24, 3))
        x[..., :2] += 60 * c[:, None, None]
        return Split(Images(x.astype(np.uint8)), c, c @ [2, 1])

    splits = {"train": draw(96), "val": draw(24), "test": draw(70)}
    return ConceptData("colours", splits, ["red", "green"], ["k", "g", "r", "y"])


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    path = tmp_path_factory.mktemp("weights") / "backbone.safetensors"
    torch.manual_seed(0)
    save_file(timm.create_model(BACKBONE, num_classes=0).state_dict(), path)
    return path


def test_the_backbone_learns(colours, weights, tmp_path):
    settings, test = SETTINGS.changed(epochs=12, lint_weight=1), colours["test"]
    model = train("joint-cbm", colours, settings, weights=weights)
    start = load_file(weights)
    # Far more than weight decay would move it: the first layer gets gradients.
    assert (model.backbone.conv1[0].weight.cpu() - start["conv1.0.weight"]).abs().max() > 0.01
    seen = predict(model, test.x)
    assert (seen.labels == test.y).mean() > 0.9
    assert intervention_curve(model, colours).points[0].mean == (seen.labels == test.y).mean()
    save(model, tmp_path / "model")
    assert np.array_equal(predict(load(tmp_path / "model"), test.x).logits, seen.logits)

    novelty = fit_novelty(model, colours)
    blue = np.full((1, 20, 24, 3), [0, 0, 255], np.uint8)
    assert np.mean(novelty.scores(model, test.x) > 1) < 0.2
    assert novelty.scores(model, blue) > 1


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.usefixtures("no_anchors", "brief_solvers")
def test_every_recipe_fine_tunes_repeatably(name, colours, weights):
    settings = SETTINGS.changed(max_steps=2, lint_weight=1, weigh_by_rarity=True)
    one, again = (train(name, colours, settings, weights=weights, device="cpu") for _ in range(2))
    assert not torch.equal(one.backbone.bn1.bias, load_file(weights)["bn1.bias"])
    assert np.array_equal(*(predict(model, colours["val"].x).logits for model in (one, again)))


@pytest.mark.parametrize("optimiser", ["sgd", "adamw"])
@pytest.mark.parametrize("stopped_after", [2, 6])  # in the first stage, and in the second
def test_fine_tuning_resumes_exactly(
    optimiser, stopped_after, colours, weights, cache, monkeypatch
):
    settings = SETTINGS.changed(epochs=4, dropout=0.2, optimiser=optimiser, monitor="loss")
    epochs, validate, stop = [], descent.validate, [None]

    def counted(*arguments):
        if len(epochs) == stop[0]:
            raise KeyboardInterrupt
        epochs.append(validate(*arguments))
        return epochs[-1]

    def fine_tuned(stop_after=None):
        stop[0] = stop_after
        epochs.clear()
        return train(
            "sequential-cbm", colours, settings, weights=weights, device="cpu"
        ).state_dict()

    monkeypatch.setattr(descent, "validate", counted)
    monkeypatch.setattr(checkpoints, "SECONDS_BETWEEN", 0)
    whole, scores = fine_tuned(), epochs.copy()
    with pytest.raises(KeyboardInterrupt):
        fine_tuned(stopped_after)
    resumed = fine_tuned()
    assert epochs == scores[stopped_after:]
    assert all(torch.equal(whole[name], resumed[name]) for name in whole)
    assert not list((cache / "checkpoints").iterdir())


@pytest.mark.filterwarnings("ignore:Cannot read the cache entry")
def test_fine_tuning_needs_no_cache(colours, weights, cache, monkeypatch):
    cache.touch()  # a file, where the folder should be
    monkeypatch.setattr(checkpoints, "SECONDS_BETWEEN", 0)
    with pytest.warns(UserWarning, match="without a checkpoint"):
        train("cem", colours, SETTINGS.changed(epochs=2), weights=weights)


@pytest.mark.parametrize("room", [0, 10**6], ids=["mapped", "in memory"])
def test_each_image_stays_with_its_label(room, colours, weights, tmp_path, monkeypatch):
    monkeypatch.setattr("cbmlib.training.batches.HOST_BYTES", room)
    monkeypatch.setattr("cbmlib.training.batches.DECODED_AT_ONCE", 40)
    shades = Images(np.arange(96, dtype=np.uint8).repeat(64).reshape(96, 8, 8))
    rows = rows_of(
        Split(shades, np.zeros((96, 1)), np.arange(96)),
        Backbone("pixels", size=4),
        torch.device("cpu"),
    )
    order = torch.randperm(96)
    for batches, expected in (
        (rows.for_training(order, 12, 9), order[:72]),
        (rows.in_order(), range(96)),
    ):
        x, _, y = map(torch.cat, zip(*batches, strict=True))
        assert x[:, 0, 0, 0].float().round().tolist() == y.tolist() == list(expected)

    (tmp_path / "empty.png").touch()
    broken = replace(colours["train"], x=Images([tmp_path / "empty.png"] * 96))
    with pytest.raises(CbmlibError, match=r"^The image .*empty\.png is missing or corrupt"):
        train(
            "cem",
            replace(colours, splits={**colours.splits, "train": broken}),
            SETTINGS,
            weights=weights,
        )


def test_crops_are_distributed_like_torchvisions():
    image = Image.new("L", (1000, 1000))
    with seeded(0, torch.device("cpu")):
        left, top, width, height = 1000 * random_boxes(3000, torch.device("cpu")).T
        theirs = [
            RandomResizedCrop.get_params(image, (0.08, 1), (3 / 4, 4 / 3)) for _ in range(3000)
        ]
    for ours, expected in zip((top, left, height, width), np.transpose(theirs), strict=True):
        assert wasserstein_distance(ours, expected) < 12


@pytest.mark.parametrize("mirrored", [False, True])
def test_a_crop_has_torchvisions_pixels(mirrored):
    """But for its rim, where torchvision repeats the crop's edge and we read the image beyond."""
    pixels = torch.randint(256, (2, 40, 40, 3), dtype=torch.uint8)
    boxes = torch.tensor([[4, 10, 24, 20], [0, 0, 40, 40]])
    crops = cropped(pixels, boxes / 40, torch.tensor([mirrored] * 2))
    for image, (left, top, width, height), ours in zip(pixels, boxes, crops, strict=True):
        theirs = transforms.resized_crop(
            image.permute(2, 0, 1).float(), top, left, height, width, [40, 40]
        )
        theirs = (transforms.hflip(theirs) if mirrored else theirs).permute(1, 2, 0)
        assert torch.allclose(ours[1:-1, 1:-1], theirs[1:-1, 1:-1], atol=0.01)


@pytest.mark.usefixtures("no_anchors")
def test_each_image_is_decoded_once_for_all_stages_and_epochs(colours, weights, monkeypatch):
    opened, open_image = [], Images.open
    monkeypatch.setattr(
        Images, "open", lambda *arguments: opened.append(1) or open_image(*arguments)
    )
    monkeypatch.setattr("cbmlib.training.trainer.faults_of", lambda *_: [])  # it predicts
    train("hard-cbm", colours, SETTINGS.changed(epochs=2), weights=weights)
    assert len(opened) == len(colours["train"]) + len(colours["val"])


def test_other_architectures(colours, tmp_path):
    def fine_tuned(backbone):
        save_file(
            timm.create_model(backbone, num_classes=0).state_dict(), tmp_path / "w.safetensors"
        )
        settings = SETTINGS.changed(backbone=backbone, image_size=32, max_steps=1)
        return train("cem", colours, settings, weights=tmp_path / "w.safetensors", device="cpu")

    # The first has buffers that are not stored, and the second was made for 160 pixels.
    for backbone in ("resnetblur18", "test_vit2"):
        model, x = fine_tuned(backbone), colours["val"].x
        save(model, tmp_path / "model")
        loaded = load(tmp_path / "model", "cpu")
        assert np.array_equal(predict(loaded, x).logits, predict(model, x).logits)


@pytest.mark.usefixtures("brief_solvers")
def test_a_frozen_backbone_keeps_its_weights_and_statistics(colours, weights):
    black_box, pcbm = (
        train(name, colours, SETTINGS.changed(epochs=2), weights=weights, device="cpu")
        for name in ("black-box", "pcbm")
    )
    before, after = black_box.backbone.state_dict(), pcbm.backbone.state_dict()
    assert all(torch.equal(before[name], after[name]) for name in before)


def test_views_are_cropped_and_half_of_them_mirrored():
    ramp = np.broadcast_to(np.arange(0, 256, 4, dtype=np.uint8), (200, 64, 64))
    with seeded(0, torch.device("cpu")):
        views = random_views(torch.tensor(ramp)[..., None]).numpy()
    span = views[:, 0, -1, 0] - views[:, 0, 0, 0]
    assert 0.4 < (span < 0).mean() < 0.6
    assert abs(span).min() < 100 < 180 < abs(span).max()


def test_the_cache_key_covers_images_and_weights(colours, weights, tmp_path):
    rows, other = colours["train"], tmp_path / "other"
    other.write_bytes(weights.read_bytes()[:-1])
    splits = {**colours.splits, "train": Split(rows.x[::-1], rows.c, rows.y)}
    shuffled = ConceptData("colours", splits, colours.concept_names, colours.class_names)
    keys = [
        data_key(colours),
        data_key(shuffled),
        data_key(colours, weights),
        data_key(colours, other),
    ]
    assert len(set(keys)) == 4


def test_images_and_features_are_not_mixed_up(colours, easy, weights):
    on_images = train("cem", colours, SETTINGS.changed(max_steps=1), weights=weights)
    on_features = train("cem", easy, Settings(max_steps=1))
    mistakes = {
        "holds features": lambda: train("cem", easy, SETTINGS),
        "name a backbone": lambda: train("cem", colours),
        "weights are a backbone's": lambda: train("cem", easy, weights=weights),
        "Unknown backbone": lambda: train("cem", colours, Settings(backbone="resnet19")),
        "a file's path": lambda: train("cem", colours, SETTINGS, weights=load_file(weights)),
        "reads images": lambda: predict(on_images, easy["test"].x),
        "reads features": lambda: predict(on_features, colours["test"].x),
    }
    for message, call in mistakes.items():
        with pytest.raises(CbmlibError, match=message):
            call()
