"""Saved models keep opening. tests/stored holds files as each format version wrote them."""

import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from cbmlib import CbmlibError
from cbmlib.interventions import what_if
from cbmlib.models import RECIPES, load, predict
from cbmlib.report.tables import read_table

STORED = Path(__file__).parent / "stored" / "version-1"
EXPECTED = {
    folder: json.loads((folder / "expected.json").read_text())
    for folder in STORED.parent.glob("version-*")
}
MODELS = sorted(STORED.parent.glob("version-*/*.safetensors"))


@pytest.mark.parametrize("path", MODELS, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_a_stored_model_gives_the_predictions_it_gave(path):
    model, x = load(path, "cpu"), EXPECTED[path.parent]["x"]
    plain, intervened = EXPECTED[path.parent]["logits"][path.stem]
    assert np.allclose(predict(model, x).logits, plain, atol=1e-3)
    assert np.allclose(predict(model, x, {"a": 0}).logits, intervened, atol=0.05)


@pytest.mark.parametrize("name", ["cem", "black-box"])
def test_a_stored_anchor_gives_the_what_ifs_it_gave(name):
    folder = STORED.with_name("version-5")
    answers = what_if(load(folder / f"{name}.safetensors", "cpu"), EXPECTED[folder]["x"], {"a": 0})
    assert np.allclose(answers, EXPECTED[folder]["what_if"][name], atol=1e-3)


def test_the_anchor_file_of_an_older_folder_still_opens_as_a_classifier_of_the_concepts():
    anchor = load(STORED.with_name("folder-version-2-anchor") / "anchor.safetensors", "cpu")
    unripe_and_red, ripe_and_red = [0, 0, 1], [1, 0, 1]
    labels = predict(anchor, [unripe_and_red, ripe_and_red]).labels
    assert [anchor.spec.class_names[label] for label in labels] == ["wait", "eat"]


def test_every_recipe_has_a_stored_model():
    assert {path.stem for path in MODELS} == set(RECIPES)


@pytest.mark.parametrize("name", ["metrics", "claims"])
@pytest.mark.parametrize("release", ["version-1", "version-4"])  # tables of versions 1 and 2
def test_a_stored_table_opens_whole(release, name):
    folder = STORED.with_name(release)
    path = folder / "results" / f"{name}.csv"
    written = pd.read_csv(path).drop(columns="format_version")
    assert read_table(folder, name)[written.columns].to_csv() == written.to_csv()


def test_a_newer_format_asks_for_an_upgrade(tmp_path):
    with safe_open(STORED / "cem.safetensors", "pt") as file:
        header = {**file.metadata(), "format_version": "99"}
    save_file(load_file(STORED / "cem.safetensors"), tmp_path / "newer", header)
    with pytest.raises(CbmlibError, match=r"format version 99.*Upgrade"):
        load(tmp_path / "newer")


@pytest.mark.parametrize(
    "content",
    [b"", pickle.dumps({"a": 1}), (STORED / "cem.safetensors").read_bytes()[:-4]],
    ids=["empty", "pickle", "cut"],
)
def test_another_file_is_refused(tmp_path, content):
    (tmp_path / "model").write_bytes(content)
    with pytest.raises(CbmlibError, match="damaged or was not written by"):
        load(tmp_path / "model")
