import shutil
from dataclasses import replace
from unittest.mock import DEFAULT, Mock

import numpy as np
import pytest
import timm
import torch
from layouts import write_cub, write_image
from PIL import Image
from safetensors.torch import save_file
from torchvision.transforms import functional

from cbmlib import CbmlibError, cache, features
from cbmlib.backbones import resized
from cbmlib.data import Images, Split, load
from cbmlib.features.images import ImageEncoder
from cbmlib.training.batches import rows_of

pytestmark = pytest.mark.slow
BACKBONE = "test_resnet"  # timm's smallest


def random_backbone(seed):
    torch.manual_seed(seed)
    network = timm.create_model(BACKBONE, num_classes=0, zero_init_last=False)
    network(torch.randn(4, 3, 32, 32))  # so that batch norm has statistics to fold in
    return network.eval()


@pytest.fixture
def extract(tmp_path, monkeypatch):
    """Returns the training features, and how many images went through the backbone."""
    monkeypatch.setenv("CBMLIB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("CBMLIB_PRECISION", "float32")
    write_cub(tmp_path / "data", pickles=True)
    computed, compute = [], ImageEncoder.features

    def counted(encoder, images, *others):
        computed.append(len(images))
        return compute(encoder, images, *others)

    monkeypatch.setattr(ImageEncoder, "features", counted)

    def run(root="data", seed=0, size=32):
        weights = tmp_path / "weights.safetensors"
        save_file(random_backbone(seed).state_dict(), weights)
        computed.clear()
        data = features.extract(load("cub", tmp_path / root), BACKBONE, size, weights=weights)
        return data["train"].x, sum(computed)

    return run


def test_features_match_a_plain_loop(extract, tmp_path):
    images, backbone = load("cub", tmp_path / "data")["train"].x, random_backbone(0)
    for row, ours in enumerate(extract()[0]):
        x = functional.to_tensor(
            images.open(row).resize(
                (32, 32), Image.Resampling[backbone.pretrained_cfg["interpolation"].upper()]
            )
        )
        x = functional.normalize(x, *(backbone.pretrained_cfg[key] for key in ("mean", "std")))
        assert np.allclose(ours, backbone(x[None])[0].detach(), atol=1e-3)


def test_the_key_covers_images_weights_and_preprocessing(extract, tmp_path):
    first, computed = extract()
    assert computed == 24
    shutil.copytree(tmp_path / "data", tmp_path / "moved")
    again, computed = extract("moved")
    assert computed == 0
    assert np.array_equal(first, again)

    assert extract(seed=1)[1] == 24
    assert extract(size=40)[1] == 24
    write_image(tmp_path / "data/CUB_200_2011/images/001.Bird_1/Bird_1.jpg", seed=99)
    edited, computed = extract()
    assert computed == 12  # the training split alone
    assert not np.array_equal(edited[0], first[0])


def test_the_key_covers_the_kind_of_device_and_torchs_version(extract, monkeypatch):
    extract()
    monkeypatch.setitem(cache.versions(), "torch", "another")
    assert extract()[1] == 24
    monkeypatch.setattr("cbmlib.features.extraction.choose_device", lambda _: torch.device("mps"))
    monkeypatch.setattr(ImageEncoder, "_in_batches", lambda _, x: [np.zeros((len(x), 1), "f")])
    assert extract()[1] == 24


def test_a_damaged_entry_is_recomputed(extract, tmp_path):
    first, _ = extract()
    for entry in (tmp_path / "cache").rglob("*.safetensors"):
        entry.write_bytes(entry.read_bytes()[:200])
    with pytest.warns(UserWarning, match="damaged"):
        assert np.array_equal(extract()[0], first)


def test_an_interrupted_extraction_resumes(extract, monkeypatch):
    monkeypatch.setattr("cbmlib.features.caching.CHUNK", 4)
    reads = Mock(wraps=resized, side_effect=[DEFAULT, DEFAULT, KeyboardInterrupt])
    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr("cbmlib.features.images.resized", reads)
        extract()
    assert extract()[1] == 24 - 2 * 4


def test_large_features_are_mapped_and_never_copied_for_training(extract, tmp_path, monkeypatch):
    monkeypatch.setattr("cbmlib.features.caching.CHUNK", 5)
    in_memory, _ = extract()
    monkeypatch.setattr("cbmlib.cache.arrays.IN_MEMORY", in_memory.nbytes - 1)
    x, _ = extract()
    assert isinstance(x.base, np.memmap) and np.array_equal(x, in_memory)
    split = Split(x, np.zeros((12, 1)), np.zeros(12, int))
    rows = rows_of(split, None, torch.device("cpu")).only(np.arange(12) < 6)
    assert rows.x.data_ptr() == x.ctypes.data

    x[:] = 0  # in this process only
    assert np.array_equal(extract()[0], in_memory)
    (file,) = (tmp_path / "cache").rglob("*.npy")
    whole = file.read_bytes()
    for damaged in (whole[:-1] + b"\x7f", whole[:200], b""):
        file.unlink()
        file.write_bytes(damaged)
        with pytest.warns(UserWarning, match="damaged"):
            again, computed = extract()
        assert np.array_equal(again, in_memory) and computed == 0


def test_bfloat16_features_are_close_and_cached_apart(extract, monkeypatch):
    exact, _ = extract()
    monkeypatch.setenv("CBMLIB_PRECISION", "bfloat16")
    halved, computed = extract()
    assert (computed, halved.dtype) == (24, np.float32)
    assert 0 < np.linalg.norm(halved - exact) < 0.03 * np.linalg.norm(exact)
    monkeypatch.setenv("CBMLIB_PRECISION", "half")
    with pytest.raises(CbmlibError, match="Unknown CBMLIB_PRECISION"):
        extract()


@pytest.mark.parametrize("kept_bytes", [0, 400])
def test_a_corrupt_image_is_named(extract, tmp_path, kept_bytes):
    path = tmp_path / "data/CUB_200_2011/images/009.Bird_9/Bird_23.jpg"
    path.write_bytes(path.read_bytes()[:kept_bytes])
    with pytest.raises(CbmlibError, match=r"Bird_23\.jpg is missing or corrupt"):
        extract()


@pytest.mark.parametrize(
    ("image", "expected"),
    [
        (Image.new("L", (4, 4), 90), (90, 90, 90)),
        (Image.new("I;16", (4, 4), 90 * 257), (90, 90, 90)),
        (Image.new("RGBA", (4, 4), (1, 2, 3, 255)), (1, 2, 3)),
        (Image.new("RGBA", (4, 4), (1, 2, 3, 0)), (255, 255, 255)),
    ],
)
def test_every_mode_becomes_rgb(tmp_path, image, expected):
    image.save(tmp_path / "image.png")
    assert Images([tmp_path / "image.png"]).open(0).getpixel((0, 0)) == expected


def test_weights_that_do_not_fit_are_refused(tmp_path, easy):
    split = replace(easy["val"], x=Images(np.zeros((80, 8, 8), np.uint8)))
    data = replace(easy, splits=dict.fromkeys(easy.splits, split))
    torch.save({"other": torch.zeros(1)}, tmp_path / "other.pth")
    torch.save(random_backbone(0), tmp_path / "whole-module.pth")  # loading this would run code
    for name in ("other.pth", "whole-module.pth", "absent.safetensors"):
        with pytest.raises(CbmlibError, match=name):
            features.extract(data, BACKBONE, weights=tmp_path / name)
