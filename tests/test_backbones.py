"""Deep pixels, each backbone's own inputs, and saved models that read new images and texts."""

import io
import os
import struct
import subprocess
import sys
import zlib

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file

from cbmlib import CbmlibError, models
from cbmlib.backbones.timm_networks import pretrained
from cbmlib.data import ConceptData, Images, Split, Texts, from_table
from cbmlib.data.images import whole
from cbmlib.features import extract
from cbmlib.training import train

GREYS = np.random.default_rng(0).integers(256, size=(6, 8, 8)) // np.arange(1, 7)[:, None, None]
BRIEF = models.Settings(epochs=30, learning_rate=0.01)


def saved(pixels, form):
    Image.fromarray(pixels).save(buffer := io.BytesIO(), form)
    return buffer.getvalue()


def colour_png(pixels):
    """Pillow cannot write 16 bits in colour."""

    def chunk(kind, content):
        return (
            struct.pack(">I", len(content))
            + kind
            + content
            + struct.pack(">I", zlib.crc32(kind + content))
        )

    lines = b"".join(b"\0" + line.repeat(3).astype(">u2").tobytes() for line in pixels)
    header = struct.pack(">IIBBBBB", 8, 8, 16, 2, 0, 0, 0)
    chunks = (b"IHDR", header), (b"IDAT", zlib.compress(lines)), (b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunk(kind, content) for kind, content in chunks)


DEEP = {
    "8 bits in 16": lambda grey: saved(grey.astype(np.uint16), "png"),
    "12 bits": lambda grey: saved(np.ceil(grey * 4095 / 255).astype(np.uint16), "png"),
    "16 bits": lambda grey: saved((grey * 257).astype(np.uint16), "tiff"),
    "integer TIFF": lambda grey: saved(grey.astype(np.int32), "tiff"),
    "floats to 1": lambda grey: saved((grey / 255).astype(np.float32), "tiff"),
    "floats to 255": lambda grey: saved(grey.astype(np.float32), "tiff"),
    "PGM": lambda grey: b"P5 8 8 1020\n" + (4 * grey).astype(">u2").tobytes(),
    "12 bits in colour": lambda grey: colour_png(np.ceil(grey * 4095 / 255)),
}


@pytest.mark.parametrize("form", DEEP)
def test_deep_pixels_read_like_8_bits_even_in_a_dark_image(form):
    assert np.array_equal(whole(Images([*map(DEEP[form], GREYS)]), 8)[..., 1], GREYS)


@pytest.mark.parametrize(("scale", "shift"), [(8, -1000), (1, 30_000), (1e-6, 0), (1e6, 0)])
def test_any_other_range_is_stretched(scale, shift):
    images = Images([saved((scale * grey + shift).astype(np.float32), "tiff") for grey in GREYS])
    assert np.abs(whole(images, 8)[..., 0] - 255 * GREYS / GREYS.max()).max() < 1.01


def test_a_hot_pixel_and_a_single_channel_do_no_harm():
    pixels = np.linspace(0, 4000, 10_000).astype(np.uint16).reshape(100, 100)
    pixels[0, 0] = 65535
    assert Images([saved(pixels, "png")]).pixel_range == (0, 4095)
    assert np.array_equal(whole(Images(GREYS.astype(np.uint8)[..., None]), 8)[..., 0], GREYS)


def dataset(x):
    rows = Split(x, np.arange(len(x))[:, None] % 2, np.arange(len(x)) % 2)
    return ConceptData("own", dict.fromkeys(["train", "val", "test"], rows), ["odd"], ["a", "b"])


def weights_of(name, folder, **options):
    torch.manual_seed(0)
    network = timm.create_model(name, **options).eval()
    save_file(network.state_dict(), folder / "weights.safetensors")
    return network, folder / "weights.safetensors"


@pytest.mark.slow
def test_a_backbone_gets_the_inputs_that_timm_would_give_it(tmp_path, monkeypatch):
    monkeypatch.setenv("CBMLIB_PRECISION", "float32")
    network, weights = weights_of("test_vit", tmp_path, num_classes=0)
    config = timm.data.resolve_data_config(model=network) | {"crop_pct": 1.0}
    assert (
        config["mean"][0] == 0.5 and config["interpolation"] == "bicubic"
    )  # and not the usual ones
    images, transform = Images(GREYS.astype(np.uint8)), timm.data.create_transform(**config)
    expected = network(torch.stack([transform(images.open(row)) for row in range(len(images))]))
    features = extract(dataset(images), "test_vit", 160, weights=weights)["test"].x
    assert np.allclose(features, expected.detach(), atol=1e-4)


@pytest.mark.slow
def test_a_deeper_networks_weights_are_refused_and_a_classifier_is_not(tmp_path):
    pretrained("resnet18", weights_of("resnet18", tmp_path, num_classes=7)[1])
    with pytest.raises(CbmlibError, match="another network's"):
        pretrained("resnet18", weights_of("resnet34", tmp_path)[1])


@pytest.mark.slow
def test_a_saved_model_reads_new_images_as_it_read_its_own(cli, tmp_path):
    """The one new image is so dark that, alone, it would pass for 8 bits."""
    weights, shades = weights_of("test_resnet", tmp_path)[1], np.arange(40) * 100
    for shade in shades:
        (tmp_path / f"{shade}.png").write_bytes(saved(np.full((8, 8), shade, np.uint16), "png"))
    rows = pd.DataFrame({"photo": shades, "use": shades > 2000, "bright": shades > 2000})
    rows.to_csv(tmp_path / "rows.csv")
    options = {"image": "photo", "backbone": "test_resnet", "image_size": 32, "weights": weights}
    data = from_table(tmp_path / "rows.csv", "use", "bright", **options)
    model = train("cem", data, BRIEF)
    expected = models.predict(model, Images([tmp_path / "200.png", tmp_path / "3900.png"])).logits

    models.save(model, tmp_path / "model")
    with pytest.raises(CbmlibError, match="file of weights"):
        models.predict(models.load(tmp_path / "model"), [tmp_path / "200.png"])
    loaded = models.load(tmp_path / "model", weights=weights)
    assert np.allclose(
        models.predict(loaded, [tmp_path / "200.png"]).logits, expected[0], atol=1e-4
    )

    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    roles = ["--label=use", "--concepts=bright", "--model=cem", "--setting=epochs=5"]
    assert cli("train", tmp_path / "rows.csv", *flags, *roles, "--out", tmp_path / "run")[0] == 0
    by_table, by_folder = (
        pd.read_csv(io.StringIO(cli("predict", tmp_path / "run", new, "--weights", weights)[1].out))
        for new in (tmp_path / "rows.csv", tmp_path)
    )
    by_folder = by_folder.set_index("photo").loc[[f"{shade}.png" for shade in shades]]
    assert np.allclose(by_folder["probability"], by_table["probability"], atol=1e-4)


def reviews():
    rows = [
        (
            f"the {dish} was {'lovely' if good else 'awful'} and {'cheap' if cheap else 'dear'}",
            good,
            cheap,
        )
        for dish in ("soup", "fish", "tea", "rice", "pie", "cake", "stew", "salad", "wine", "bread")
        for good in (0, 1)
        for cheap in (0, 1)
    ]
    return pd.DataFrame(rows, columns=["review", "good", "cheap"]).eval("stars = 1 + 4 * good")


@pytest.fixture
def encoder(tmp_path):
    """A tiny untrained one in a folder."""
    import transformers

    words = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        *sorted({*" ".join(reviews()["review"]).split()}),
    ]
    (tmp_path / "vocab.txt").write_text("\n".join(words))
    sizes = {"hidden_size": 32, "intermediate_size": 8, "num_attention_heads": 1}
    torch.manual_seed(0)
    config = transformers.BertConfig(vocab_size=len(words), num_hidden_layers=1, **sizes)
    transformers.BertModel(config).save_pretrained(tmp_path)
    return str(tmp_path)


@pytest.mark.slow
def test_text_features_are_each_texts_mean_token_and_are_cached(encoder, cache, monkeypatch):
    import transformers

    monkeypatch.setenv("CBMLIB_PRECISION", "float32")
    texts = ["the soup was lovely and cheap", "", "tea " * 600, "awful"]
    features = extract(dataset(Texts(texts)), encoder)["test"].x
    tokenizer = transformers.AutoTokenizer.from_pretrained(encoder)
    network = transformers.AutoModel.from_pretrained(encoder)
    for text, ours in zip(texts, features, strict=True):
        tokens = tokenizer(text, return_tensors="pt", truncation=True, max_length=512)
        assert np.allclose(ours, network(**tokens)[0][0].mean(0).detach(), atol=1e-5)
    monkeypatch.setattr("cbmlib.features.texts.TextEncoder.features", None)
    assert np.array_equal(extract(dataset(Texts(texts)), encoder)["test"].x, features)


@pytest.mark.slow
def test_the_commands_take_text(encoder, cli, tmp_path):
    reviews().to_json(table := tmp_path / "rows.jsonl", orient="records", lines=True)
    roles = ["--label=stars", "--concepts=good,cheap", "--text=review", "--backbone", encoder]
    assert cli("train", table, *roles, "--model=joint-cbm", "--out", tmp_path / "run")[0] == 0
    answers = pd.read_csv(io.StringIO(cli("predict", tmp_path / "run", table)[1].out))
    assert (answers["prediction"] == reviews()["stars"]).mean() > 0.9


NEW_WORDS = """
import sys
from cbmlib import data, models, training

reviews = data.from_table(sys.argv[1], "stars", "good,cheap", text="review")
models.save(training.train("cem", reviews), "model")
texts = ["the pasta was wonderful and cheap", "the pasta was horrible and cheap"]
print(models.predict(models.load("model"), texts).labels)
"""


@pytest.mark.slow
def test_the_default_encoder_knows_words_that_training_lacked(tmp_path):
    """It downloads all-MiniLM-L6-v2, which only a process of its own may."""
    reviews().to_csv(tmp_path / "rows.csv")
    online = {name: value for name, value in os.environ.items() if name != "HF_HUB_OFFLINE"}
    command = [sys.executable, "-c", NEW_WORDS, "rows.csv"]
    run = subprocess.run(command, cwd=tmp_path, env=online, capture_output=True, text=True)
    if "Cannot get the text encoder" in run.stderr:
        pytest.skip("needs Hugging Face's hub")
    assert run.stdout.strip() == "[1 0]", run.stderr
