"""Encoders from Hugging Face's hub or a folder, and the saved model that knows its own."""

import io
import json
import shutil
import sys
from dataclasses import replace
from importlib import metadata

import encoders
import numpy as np
import pandas as pd
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from cbmlib import CbmlibError
from cbmlib.data import ConceptData, Images, Split, Texts, from_table
from cbmlib.data.backbone import Backbone
from cbmlib.features import extract, features_of, frozen, frozen_as_for
from cbmlib.interventions import fit_anchor, intervention_curve
from cbmlib.models import Settings, load, predict, save
from cbmlib.models.storage import packed, unpacked
from cbmlib.study import variant
from cbmlib.study.grid import Grid
from cbmlib.study.workers import Workers
from cbmlib.training import train
from cbmlib.widgets import Corrector

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("cache")]
TEXTS = Texts(["the soup was lovely and cheap and dear", "awful", "tea " * 600, "the tea"])
PIXELS = np.random.default_rng(0).integers(256, size=(4, 64, 64, 3), dtype=np.uint8)
IMAGES = Images(PIXELS)
ONE_STEP = Settings(max_steps=1)
CHANGED = "is not the one that the model was trained on.*--weights"
KINDS = {
    "text": (encoders.bert, TEXTS, False),
    "transformers": (encoders.vit, IMAGES, False),
    "timm": (encoders.timm_network, IMAGES, False),
    "last block": (encoders.timm_network, IMAGES, True),
}


@pytest.fixture(autouse=True)
def float32(monkeypatch):
    monkeypatch.setenv("CBMLIB_PRECISION", "float32")


def dataset(x):
    rows = Split(x, np.arange(len(x))[:, None] % 2, np.arange(len(x)) % 2)
    return ConceptData("own", dict.fromkeys(["train", "val", "test"], rows), ["odd"], ["a", "b"])


def features(x, backbone, size=None, **options):
    return extract(dataset(x), str(backbone), size, **options)["test"].x


def saved_model(path, x, backbone, last_block=False):
    """Train a model on the backbone's features, save it, and return its logits."""
    data = extract(dataset(x), str(backbone), 32, last_block=last_block)
    model = train("cem", data, ONE_STEP.changed(last_block=last_block))
    save(model, path)
    return predict(model, data["test"].x).logits


# A saved model and its encoder


@pytest.mark.parametrize("kind", KINDS)
def test_a_model_finds_its_moved_encoder_and_refuses_another(kind, tmp_path, monkeypatch):
    write_encoder, x, last_block = KINDS[kind]
    write_encoder(tmp_path / "project" / "encoder")
    monkeypatch.chdir(tmp_path / "project")
    logits = saved_model(tmp_path / "model", x, "encoder", last_block)

    def answers_alike(**options):
        return np.allclose(predict(load(tmp_path / "model", **options), x).logits, logits)

    monkeypatch.chdir(tmp_path)
    assert answers_alike()

    shutil.move("project", "moved")
    with pytest.raises(CbmlibError, match=r"which is gone.*--weights"):
        answers_alike()
    assert answers_alike(weights="moved/encoder")
    monkeypatch.chdir("moved")
    assert answers_alike()

    write_encoder(tmp_path / "moved" / "encoder", seed=1)
    with pytest.raises(CbmlibError, match=CHANGED):
        answers_alike()


@pytest.mark.parametrize("kind", ["text", "transformers", "timm"])
def test_a_new_revision_on_the_hub_is_refused(kind, tmp_path, monkeypatch):
    write_encoder, x, _ = KINDS[kind]
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    repository = tmp_path / "models--someone--encoder"
    (repository / "refs").mkdir(parents=True)

    def publish(seed):
        (repository / "refs" / "main").write_text(40 * str(seed))
        return write_encoder(repository / "snapshots" / (40 * str(seed)), seed)

    first_revision = publish(0)
    logits = saved_model(tmp_path / "model", x, "hf-hub:someone/encoder")
    publish(1)
    with pytest.raises(CbmlibError, match=CHANGED):
        predict(load(tmp_path / "model"), x)
    assert np.allclose(predict(load(tmp_path / "model", weights=first_revision), x).logits, logits)


def nudge_one_layer(folder):
    weights = load_file(folder / "model.safetensors")
    layer = weights["encoder.layer.0.output.dense.weight"]
    layer += 0.05 * layer.std() * torch.randn_like(layer)
    save_file(weights, folder / "model.safetensors")


@pytest.mark.parametrize(
    "change",
    [
        nudge_one_layer,
        lambda folder: encoders.bert(folder, words=encoders.WORDS[::-1]),
        lambda folder: encoders.with_sentence_configuration(folder, "cls", 100),
        lambda folder: encoders.with_sentence_configuration(folder, "mean", 20),
    ],
    ids=["one layer", "vocabulary", "pooling", "longest text"],
)
def test_any_change_to_a_text_encoder_is_noticed_by_the_model_and_the_cache(change, tmp_path):
    folder = encoders.with_sentence_configuration(encoders.bert(tmp_path / "bert"), "mean", 100)
    saved_model(tmp_path / "model", TEXTS, folder)
    before = features(TEXTS, folder)
    change(folder)
    with pytest.raises(CbmlibError, match=CHANGED):
        predict(load(tmp_path / "model"), TEXTS)
    assert not np.allclose(features(TEXTS, folder), before)


def test_rounding_a_new_file_format_and_the_callers_modes_raise_no_alarm(tmp_path):
    folder = encoders.timm_network(tmp_path / "encoder")
    logits = saved_model(tmp_path / "model", IMAGES, folder)
    weights = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    rounded = {name: tensor * (1 + 1e-6) for name, tensor in weights.items() if "fc." not in name}
    torch.save(rounded, folder / "pytorch_model.bin")
    assert np.allclose(predict(load(tmp_path / "model"), IMAGES).logits, logits, atol=1e-3)
    with torch.autocast("cpu", torch.bfloat16):
        features_of(IMAGES, load(tmp_path / "model").spec.backbone, "cpu")


def test_the_predict_command_takes_a_moved_folder(cli, tmp_path):
    verdicts = ["lovely", "awful"] * 20
    reviews = [f"{'tea ' * row}was {verdict}" for row, verdict in enumerate(verdicts)]
    table = pd.DataFrame({"review": reviews, "verdict": verdicts, "good": [1, 0] * 20})
    table.to_csv(tmp_path / "rows.csv", index=False)
    roles = ["--label=verdict", "--concepts=good", "--text=review", "--model=joint-cbm"]
    options = ["--backbone", encoders.bert(tmp_path / "bert"), "--setting=epochs=2"]
    assert cli("train", tmp_path / "rows.csv", *roles, *options, "--out", tmp_path / "run")[0] == 0
    command = "predict", tmp_path / "run", tmp_path / "rows.csv"
    before = cli(*command)[1].out
    shutil.move(tmp_path / "bert", tmp_path / "moved")
    assert "--weights" in cli(*command)[0]
    assert cli(*command, "--weights", tmp_path / "moved")[1].out == before
    assert len(pd.read_csv(io.StringIO(before))) == 40


def test_data_is_read_by_the_models_encoder_and_not_by_its_own(tmp_path):
    first, second = (str(encoders.bert(tmp_path / str(seed), seed)) for seed in (0, 1))
    trained_on = extract(dataset(TEXTS), first)
    new_data = replace(dataset(TEXTS), backbone=Backbone(second, reads_text=True))
    for data in (new_data, trained_on):
        ready = frozen_as_for(data, trained_on.backbone, "cpu")
        assert np.array_equal(ready["test"].x, trained_on["test"].x)
    with pytest.raises(CbmlibError, match="not those that the model was trained on"):
        frozen_as_for(frozen(new_data), trained_on.backbone, "cpu")


def test_a_model_is_not_measured_or_anchored_on_another_encoders_features(tmp_path):
    first, second = (str(encoders.bert(tmp_path / str(seed), seed)) for seed in (0, 1))
    model = train("cem", extract(dataset(TEXTS), first), ONE_STEP)
    other = extract(dataset(TEXTS), second)
    for call in (
        lambda: intervention_curve(model, other),
        lambda: fit_anchor(other).joined_to(model),
        lambda: Corrector(model, other),
    ):
        with pytest.raises(CbmlibError, match="not those that the model was trained on"):
            call()


# Texts


def token_vectors(folder, text, longest):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokens = tokenizer(text, return_tensors="pt", truncation=True, max_length=longest)
    return transformers.AutoModel.from_pretrained(folder)(**tokens)[0][0].detach().numpy()


def test_a_sentence_encoder_cuts_pools_and_normalises_as_it_is_configured(tmp_path):
    folder = encoders.with_sentence_configuration(encoders.bert(tmp_path / "bert"), "cls", 6)
    first_tokens = np.array([token_vectors(folder, text, 6)[0] for text in TEXTS.items])
    expected = first_tokens / np.linalg.norm(first_tokens, axis=1, keepdims=True)
    assert np.allclose(features(TEXTS, folder), expected, atol=1e-5)


def test_a_model_of_version_4_keeps_its_mean_of_tokens_even_if_saved_again(tmp_path):
    folder = encoders.with_sentence_configuration(encoders.bert(tmp_path / "bert"))
    record = {"name": str(folder), "reads_text": True, "own_inputs": True, "is_cut": False}
    record |= dict.fromkeys(["size", "pixel_range", "weights", "file"])
    old = Backbone.from_record(record)
    expected = [token_vectors(folder, text, 512).mean(0) for text in TEXTS.items]
    for backbone in (old, Backbone.from_record(json.loads(json.dumps(old.as_record())))):
        assert np.allclose(features_of(TEXTS, backbone, "cpu"), expected, atol=1e-5)
    with pytest.raises(CbmlibError, match="not those that the model was trained on"):
        frozen_as_for(extract(dataset(TEXTS), str(folder)), old, "cpu")


def test_an_encoder_without_a_pooler_finds_its_cached_features(tmp_path, monkeypatch):
    folder = encoders.roberta(tmp_path / "roberta")
    expected = [token_vectors(folder, text, 64).mean(0) for text in TEXTS.items]
    assert np.allclose(features(TEXTS, folder), expected, atol=1e-5)
    monkeypatch.setattr("cbmlib.features.texts.TextEncoder.features", None)
    torch.manual_seed(1)
    assert np.allclose(features(TEXTS, folder), expected, atol=1e-5)


def test_clip_reads_images_and_texts_and_never_opens_a_text(tmp_path):
    import transformers

    folder = encoders.clip(tmp_path / "clip")
    Image.fromarray(PIXELS[0]).save(tmp_path / "photo.png")
    texts = ["lovely soup", str(tmp_path / "photo.png"), "tea " * 600]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokens = tokenizer(texts, return_tensors="pt", padding=True, truncation=True, max_length=77)
    network = transformers.CLIPModel.from_pretrained(folder)
    expected = network.text_projection(network.text_model(**tokens).pooler_output).detach()
    assert np.allclose(features(Texts(texts), folder), expected, atol=1e-5)
    assert features(IMAGES, folder, 48).shape == (4, 32)


def test_an_encoder_of_the_wrong_kind_or_without_words_is_refused(tmp_path):
    with pytest.raises(CbmlibError, match="cannot read texts"):
        features(TEXTS, encoders.vit(tmp_path / "vit"))
    with pytest.raises(CbmlibError, match="not an encoder of images"):
        features(IMAGES, encoders.bert(tmp_path / "bert"))
    (tmp_path / "bert" / "vocab.txt").unlink()
    with pytest.raises(CbmlibError, match="no vocabulary"):
        features(TEXTS, tmp_path / "bert")


@pytest.mark.parametrize("place", ["text network", "text module", "image network"])
def test_an_encoders_own_code_is_never_run(place, tmp_path):
    reads_text = place.startswith("text")
    folder = (encoders.bert if reads_text else encoders.vit)(tmp_path / "encoder")
    (folder / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    if place == "text module":
        module = {"idx": 0, "name": "0", "path": "", "type": "custom.Module"}
        (folder / "modules.json").write_text(json.dumps([module]))
    else:
        classes = {"AutoConfig": "custom.Config", "AutoModel": "custom.Model"}
        config = {"model_type": "custom", "auto_map": classes, "image_size": 32}
        (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(CbmlibError, match="brings its own code"):
        features(TEXTS if reads_text else IMAGES, folder)
    assert not (tmp_path / "ran").exists()


# Images


def test_a_vit_of_transformers_gives_its_class_token_at_another_size(tmp_path):
    import transformers

    folder = encoders.vit(tmp_path / "vit")
    processor = transformers.AutoImageProcessor.from_pretrained(folder)
    inputs = processor(list(PIXELS), do_resize=False, return_tensors="pt")
    network = transformers.AutoModel.from_pretrained(folder)
    expected = network(**inputs, interpolate_pos_encoding=True).last_hidden_state[:, 0].detach()
    assert np.allclose(features(IMAGES, folder, 64), expected, atol=1e-4)


def test_a_checkpoint_that_lacks_a_layer_is_refused(tmp_path):
    file = encoders.vit(tmp_path / "vit") / "model.safetensors"
    save_file({k: v for k, v in load_file(file).items() if "cls_token" not in k}, file)
    with pytest.raises(CbmlibError, match=r"no weights for.*cls_token"):
        features(IMAGES, tmp_path / "vit")


@pytest.mark.parametrize("name", ["test_vit2", "timm/test_vit2.r160_in1k", "folder"])
def test_a_vit_of_timm_resamples_its_positions(name, tmp_path):
    folder = encoders.timm_network(tmp_path / "vit", name="test_vit2")
    file = folder / "model.safetensors"
    network = timm.create_model("test_vit2", dynamic_img_size=True).eval()
    network.load_state_dict(load_file(file))
    inputs = torch.tensor(PIXELS).permute(0, 3, 1, 2) / 127.5 - 1
    expected = network.forward_head(network.forward_features(inputs), pre_logits=True).detach()
    source = {"backbone": folder} if name == "folder" else {"backbone": name, "weights": file}
    assert np.allclose(features(IMAGES, size=64, **source), expected, atol=1e-4)


@pytest.mark.parametrize("size", [8, 45])
@pytest.mark.parametrize("name", ["test_vit", "test_vit2", "transformers"])
def test_a_vit_sees_an_images_last_pixels_at_any_size(name, size, tmp_path):
    """timm builds the first for any whole number of patches, and the second for one size."""
    if name == "transformers":
        folder = encoders.vit(tmp_path / "vit")
    else:
        folder = encoders.timm_network(tmp_path / "vit", name=name)
    pixels = np.zeros((2, size, size, 3), np.uint8)
    pixels[1, -1, -1] = 255
    assert not np.allclose(*features(Images(pixels), folder, size), rtol=0, atol=1e-7)


@pytest.mark.parametrize("write_encoder", [encoders.vit, encoders.timm_network])
def test_a_fine_tuned_model_no_longer_needs_its_encoders_folder(write_encoder, tmp_path):
    folder = write_encoder(tmp_path / "encoder")
    settings = ONE_STEP.changed(backbone=str(folder), image_size=44, learning_rate=1e-6)
    model = train("cem", dataset(IMAGES), settings)
    pretrained = max(load_file(folder / "model.safetensors").values(), key=torch.numel)
    alike = [t.cpu() for t in model.backbone.parameters() if t.shape == pretrained.shape]
    assert any(torch.allclose(tensor, pretrained, atol=1e-4) for tensor in alike)
    save(model, tmp_path / "model")
    shutil.rmtree(folder)
    loaded = load(tmp_path / "model")
    assert np.array_equal(predict(loaded, IMAGES).logits, predict(model, IMAGES).logits)


def test_a_fine_tuned_model_names_the_transformers_that_knows_its_tensors(tmp_path):
    settings = ONE_STEP.changed(backbone=str(encoders.vit(tmp_path / "vit")), image_size=32)
    weights, header = packed(train("cem", dataset(IMAGES), settings))
    renamed = {name.replace("embeddings", "tables"): tensor for name, tensor in weights.items()}
    with pytest.raises(CbmlibError, match=f"transformers=={metadata.version('transformers')}"):
        unpacked(renamed, header)


def test_a_plain_install_is_told_what_to_install(tmp_path, monkeypatch):
    folders = encoders.vit(tmp_path / "vit"), encoders.bert(tmp_path / "bert")
    monkeypatch.setitem(sys.modules, "transformers", None)
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    for x, folder in zip((IMAGES, TEXTS), folders, strict=True):
        with pytest.raises(CbmlibError, match="extra `text`"):
            features(x, folder)
    assert len(features(IMAGES, encoders.timm_network(tmp_path / "timm"), 16)) == 4


def test_extract_takes_the_backbone_and_size_of_the_table(tmp_path):
    for row in range(40):
        pixels = np.random.default_rng(row).integers(256, size=(16, 16), dtype=np.uint8)
        Image.fromarray(pixels).save(tmp_path / f"{row}.png")
    photos = [f"{row}.png" for row in range(40)]
    table = pd.DataFrame({"photo": photos, "use": ["a", "b"] * 20, "ripe": [0, 1] * 20})
    weights = encoders.timm_network(tmp_path / "encoder") / "model.safetensors"
    options = {"backbone": "test_resnet", "image_size": 24, "weights": weights}
    data = from_table(table, "use", "ripe", image="photo", image_root=tmp_path, **options)
    expected = features(data["test"].x, "test_resnet", 24, weights=weights)
    assert np.array_equal(extract(data)["test"].x, expected)
    assert extract(data, size=40).backbone.size == 40
    assert extract(data, "pixels")["test"].x.shape[1] == 24 * 24


def test_a_grid_extracts_features_on_its_own_device(tmp_path, monkeypatch):
    asked_for = []

    def choose_device(name):
        asked_for.append(str(name))
        return torch.device("cpu")

    monkeypatch.setattr("cbmlib.features.extraction.choose_device", choose_device)
    backbone = Backbone(str(encoders.timm_network(tmp_path / "encoder")), size=16)
    data = replace(dataset(IMAGES), backbone=backbone)
    Grid(Workers.chosen(1), "cpu").models(data, variant("cem"), ONE_STEP, [0])
    assert asked_for == ["cpu"]
