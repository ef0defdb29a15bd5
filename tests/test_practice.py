"""`cbmlib data example`. test_docs.py trains on its folder."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image


@pytest.fixture(autouse=True)
def few_apples(monkeypatch):
    monkeypatch.setattr("cbmlib.cli.practice.LABELLED", 40)


def test_the_pictures_show_what_the_table_says_and_are_called_drawn(cli, tmp_path):
    code, printed = cli("data", "example", tmp_path)
    assert code == 0 and "not real" in printed.out
    assert "drawn" in (tmp_path / "README.txt").read_text()

    table = pd.read_csv(tmp_path / "labels.csv")
    pixels = np.stack([Image.open(tmp_path / name) for name in table["photo"]]).astype(int)
    red, _, blue = pixels[:, 0, 0].T
    assert list(blue > red) == list(table["camera"] == "B")
    middles = pixels[:, 36:60, 36:60]
    has_white = (middles.min(axis=3) > 200).any(axis=(1, 2))
    assert list(has_white) == list(table["spots"] == "yes")


@pytest.mark.parametrize("target", [".", "labels.csv"])
def test_it_writes_nothing_among_a_users_files(cli, tmp_path, target):
    (tmp_path / "labels.csv").write_text("mine")
    assert "Name a new folder" in cli("data", "example", tmp_path / target)[0]
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
