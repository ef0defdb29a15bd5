import zipfile

import numpy as np
import pytest
from layouts import write_cebab

from cbmlib import CbmlibError
from cbmlib.data import load
from cbmlib.data.synthetic import reviews
from cbmlib.interventions import pairs_of


@pytest.mark.parametrize("unpacked", [False, True])
def test_reviews_aspects_and_blanks(unpacked, tmp_path):
    archive = write_cebab(tmp_path)
    if unpacked:
        with zipfile.ZipFile(archive) as opened:
            opened.extractall(archive.parent)
        archive.unlink()
    data = load("cebab", tmp_path)
    rows = data["val"]
    assert rows.x.items[1] == "Café 1 0 had Negative food." and rows.y[:3].tolist() == [4, 0, 2]
    on = np.array(data.concept_names)[rows.c[1] == 1]
    assert on.tolist() == ["food=bad", "service=bad"] and np.isnan(rows.c[:, 6:]).all()
    assert rows.groups[:4].tolist() == ["000100"] * 3 + ["000101"]
    assert list(data.counts.values()) == [60, 2 * 180] and len(pairs_of(data)[0]) == 20 * 6
    assert list(data.competing) == ["food", "service"]  # the others are blank throughout


@pytest.mark.parametrize(
    ("changes", "words"),
    [({"review_majority": "6"}, "'6' as a review_majority"), ({"description": None}, "Texts")],
)
def test_a_stray_value_is_named(changes, words, tmp_path):
    write_cebab(tmp_path, **changes)
    with pytest.raises(CbmlibError, match=words):
        load("cebab", tmp_path)


def test_a_damaged_or_missing_archive_says_how_to_get_it(tmp_path):
    with pytest.raises(CbmlibError, match="data fetch cebab"):
        load("cebab", tmp_path)
    archive = write_cebab(tmp_path)
    archive.write_bytes(archive.read_bytes()[:-100])
    with pytest.raises(CbmlibError, match="Move that away"):
        load("cebab", tmp_path)


def test_an_edit_of_the_stand_in_changes_its_aspect_and_nothing_else():
    data = reviews()
    rows, (first, second) = data["test"], pairs_of(data)
    changes, moves = (part[second] - part[first] for part in (rows.c, rows.x))
    assert len(first) == 80 * 8 and np.linalg.lstsq(changes, moves)[2] == 8
    assert np.allclose(changes @ np.linalg.lstsq(changes, moves)[0], moves, atol=1e-4)
    assert ((changes @ np.tile([-1, 0, 1], 4)) * (rows.y[second] - rows.y[first]) >= 0).all()
