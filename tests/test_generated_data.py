import gzip
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from layouts import write_mnist

from cbmlib import CbmlibError
from cbmlib.data import ConceptData, Split, keep_groups, load
from cbmlib.data.synthetic import STAND_INS
from cbmlib.measures import conditional_entropy


def test_xor_follows_its_definition():
    rows = load("xor")["train"]
    assert np.array_equal(rows.c, rows.x > 0.5)
    assert np.array_equal(rows.y, rows.c[:, 0] != rows.c[:, 1])


def test_dot_follows_its_definition():
    rows = load("dot")["train"]
    a, b = (rows.x[:, :2] + rows.x[:, 2:]) / 2, (rows.x[:, :2] - rows.x[:, 2:]) / 2
    assert np.array_equal(rows.c, np.column_stack([a.sum(1) > 0, b.sum(1) < 0]))
    assert np.array_equal(rows.y, (a * b).sum(1) > 0)


def test_trig_follows_its_definition():
    rows = load("trig")["train"]
    grid = np.linspace(-12, 12, 200_001)
    u = np.interp(rows.x[:, 0:6:2], np.sin(grid) + grid, grid)  # sin(u) + u is increasing
    assert np.allclose(rows.x[:, 1:6:2], np.cos(u) + u, atol=0.02)
    assert np.allclose(rows.x[:, 6], (u**2).sum(1), atol=0.2)
    assert np.array_equal(rows.c, u > 0)
    assert np.array_equal(rows.y, u.sum(1) > 1)


def test_dot_leaves_the_entropy_of_a_three_to_one_coin():
    rows = load("dot")["test"]
    exact = -0.75 * np.log(0.75) - 0.25 * np.log(0.25)
    assert conditional_entropy(rows.y, rows.c) == pytest.approx(exact, abs=0.02)


@pytest.mark.slow
def test_mnist_holds_table_7_and_keeps_test_digits_apart(tmp_path):
    write_mnist(tmp_path)
    data, seen = load("mnist", tmp_path), {"original": Counter(), "shift": Counter()}
    for name, split in data.splits.items():
        corners = np.array([np.asarray(split.x.open(i))[::28, ::28, 0] for i in range(len(split))])
        digits, from_test_files = np.divmod(corners.reshape(-1, 4), 20)
        assert (from_test_files == (name in ("test", "shift"))).all()
        assert np.array_equal(np.sort(digits), np.nonzero(split.c)[1].reshape(-1, 4))
        assert np.array_equal((digits % 2 == 0).sum(1), split.y)
        assert len(np.unique(digits, axis=0)) == 6 * 24 or name == "val"  # in every order
        counts = Counter("".join(map(str, sorted(row))) for row in digits.tolist())
        seen["shift" if name == "shift" else "original"] += counts
    assert seen["original"] == dict.fromkeys(["0123", "4567", "1358", "0246", "1357", "2569"], 2000)
    assert seen["shift"] == dict.fromkeys(["0259", "3678", "1247", "0368", "1458", "2479"], 2000)


def test_a_cut_mnist_file_is_named(tmp_path):
    file = write_mnist(tmp_path) / "t10k-images-idx3-ubyte.gz"
    file.write_bytes(file.read_bytes()[:100])
    with pytest.raises(CbmlibError, match=r"t10k-images.*cut short"):
        load("mnist", tmp_path)


@pytest.mark.parametrize(
    "content", [b"", b"<html>", gzip.compress(b"\0\0\x08\x03" + bytes(5), mtime=0)]
)
def test_a_file_that_is_not_mnist_is_named(content, tmp_path):
    (write_mnist(tmp_path) / "train-images-idx3-ubyte.gz").write_bytes(content)
    with pytest.raises(CbmlibError, match=r"train-images.*not MNIST"):
        load("mnist", tmp_path)


def test_mnist_reads_the_same_unpacked_and_its_folder_is_left_alone(tmp_path):
    folder = write_mnist(tmp_path)
    packed = load("mnist", tmp_path)
    for file in list(folder.glob("train-*.gz")):
        file.with_suffix("").write_bytes(gzip.decompress(file.read_bytes()))
        file.unlink()
    last_change = folder.stat().st_mtime_ns
    assert load("mnist", tmp_path)["val"].x.digest() == packed["val"].x.digest()
    assert folder.stat().st_mtime_ns == last_change


@pytest.mark.parametrize("name", ["mnist", "cub", "nih", "chexpert"])
def test_missing_data_says_how_to_get_it(name, tmp_path):
    with pytest.raises(
        CbmlibError, match=rf"{name} dataset is not in .*(fetch|unpack).*CBMLIB_DATA"
    ):
        load(name, tmp_path)


@pytest.mark.parametrize(
    ("x", "c", "y", "message"),
    [
        ([[0], [1]], [[0]], [0, 1], "one row per example"),
        ([[np.nan], [1]], [[0], [1]], [0, 1], "NaN"),
        ([[0], [1]], [[0], [-1]], [0, 1], "from 0 to 1"),
        ([[0], [1]], [[0], [1]], ["cat", "dog"], "class indices"),
        ([0, 1], [[0], [1]], [0, 1], "rows, features"),
    ],
)
def test_bad_arrays_are_refused(x, c, y, message):
    with pytest.raises(CbmlibError, match=message):
        Split(x, c, y)


def test_names_must_fit_the_arrays(easy):
    with pytest.raises(CbmlibError, match="2 concept names"):
        ConceptData("bad", easy.splits, ["a", "b"], easy.class_names)
    with pytest.raises(CbmlibError, match="share a name"):
        ConceptData("bad", easy.splits, ["a", "a", "b"], easy.class_names)
    with pytest.raises(CbmlibError, match="only 2 class names"):
        ConceptData("bad", easy.splits, easy.concept_names, ["a", "b"])


def test_a_users_data_is_never_taken_for_cub():
    birds = STAND_INS["cub"]()
    own = ConceptData(
        "cub", birds.splits, birds.concept_names, birds.class_names, birds.concept_groups
    )
    assert keep_groups(birds, 7).name == "cub-incomplete"
    assert keep_groups(own, 7).name == "cub-7-groups"
    assert keep_groups(replace(birds, name="mine"), 7).name == "mine-incomplete"
