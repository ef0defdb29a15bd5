import os
import pickle

import numpy as np
import pytest
from layouts import SPECIES, bird_concepts, write_cub

from cbmlib import CbmlibError
from cbmlib.data import load
from cbmlib.data.cub import CONCEPTS


@pytest.fixture
def root(tmp_path):
    return tmp_path / "train" / "images" / "test data"


@pytest.mark.parametrize("pickles", [False, True])
def test_both_layouts_give_the_same_birds(root, pickles):
    write_cub(root, pickles)
    data = load("cub", root)
    assert {name: len(s) for name, s in data.splits.items()} == {"train": 12, "val": 3, "test": 9}
    assert data.class_names == ["001.Bird_1", "004.Bird_4", "009.Bird_9"]
    assert (len(data.concept_names), len(data.concept_groups)) == (112, 28)
    assert data.description == "CUB, 3 species"
    for split in data.splits.values():
        assert np.array_equal(split.c, [bird_concepts(SPECIES[y]) for y in split.y])
        assert {split.x.open(row).mode for row in range(len(split))} == {"RGB"}


@pytest.mark.parametrize(
    ("present_and_certainty", "expected", "skipped"),
    [
        ([(0, 1), (0, 1), (0, 1), (1, 4), (1, 4)], 1, True),  # "not visible" is no vote against
        ([(0, 2), (0, 3), (0, 4), (0, 4), (1, 4)], 0, False),
        ([(0, 1)] * 5, 1, True),  # a tie gives 1
    ],
)
def test_the_class_vote(root, present_and_certainty, expected, skipped):
    path = write_cub(root) / "attributes" / "image_attribute_labels.txt"
    attribute = (root / "attributes.txt").read_text().split().index(CONCEPTS[0]) // 2 + 1
    lines = {tuple(map(int, line.split()[:2])): line for line in path.read_text().splitlines()}
    test_images = [(1 - expected, 4)] * 3  # which have no say
    for image, (present, certainty) in enumerate(present_and_certainty + test_images, start=1):
        lines[image, attribute] = f"{image} {attribute} {present} {certainty} 1.0"
    path.write_text("\n".join(lines.values()))
    data = load("cub", root)
    assert (data["test"].c[data["test"].y == 0, 0] == expected).all()
    assert (sum(data.counts.values()) > 0) == skipped


def test_attribute_names_may_lie_inside_the_folder(root):
    folder = write_cub(root)
    expected = load("cub", root)["test"].c
    (root / "attributes.txt").rename(folder / "attributes" / "attributes.txt")
    assert np.array_equal(load("cub", root)["test"].c, expected)


@pytest.mark.parametrize("file", ["attributes/image_attribute_labels.txt", "train_test_split.txt"])
def test_a_cut_table_is_named(root, file):
    path = write_cub(root) / file
    path.write_text("\n".join(path.read_text().splitlines()[:10]))
    with pytest.raises(CbmlibError, match=path.name):
        load("cub", root)


@pytest.mark.parametrize("pickles", [False, True])
def test_a_missing_image_is_named(root, pickles):
    (write_cub(root, pickles) / "images" / "004.Bird_4" / "Bird_10.jpg").unlink()
    with pytest.raises(CbmlibError, match=r"missing: .*Bird_10\.jpg"):
        load("cub", root)


def rewrite_pickles(root, change, dumps=pickle.dumps):
    for path in (root / "class_attr_data_10").iterdir():
        path.write_bytes(
            dumps([record | change(record) for record in pickle.loads(path.read_bytes())])
        )


@pytest.mark.parametrize(
    ("protocol", "module"), [(2, b"numpy.core"), (3, b"numpy.core"), (5, b"numpy._core")]
)
def test_kohs_numpy_scalars_are_read(root, protocol, module):
    write_cub(root, pickles=True)
    expected = load("cub", root)["test"].c
    rewrite_pickles(
        root,
        lambda record: {"attribute_label": list(np.array(record["attribute_label"]))},
        lambda records: pickle.dumps(records, protocol).replace(b"numpy._core", module),
    )
    assert np.array_equal(load("cub", root)["test"].c, expected)


def test_renumbered_pickles_in_kohs_own_folder_keep_their_species(root):
    write_cub(root, pickles=True)
    rewrite_pickles(root, lambda record: {"class_label": SPECIES.index(record["class_label"] + 1)})
    (root / "CUB_processed").mkdir()
    (root / "class_attr_data_10").rename(root / "CUB_processed" / "class_attr_data_10")
    data = load("cub", root)
    assert data.class_names == ["001.Bird_1", "004.Bird_4", "009.Bird_9"]
    assert data.counts == {"images listed in Koh's pickles": 24}


def test_a_pickle_cannot_run_code(root):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(root / "made"),)

    write_cub(root, pickles=True)
    (root / "class_attr_data_10" / "val.pkl").write_bytes(pickle.dumps([MakesFolder()]))
    with pytest.raises(CbmlibError, match=r"val\.pkl.*could run code"):
        load("cub", root)
    assert not (root / "made").exists()


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"<html>",
        pickle.dumps({"not": "records"}),
        pickle.dumps([np.array([object])]),
        pickle.dumps([np.str_("text")]),
        pickle.dumps([{"img_path": "a/b.jpg", "class_label": 0, "attribute_label": [0.9] * 112}]),
        pickle.dumps([{"img_path": "a/b.jpg", "class_label": 0, "attribute_label": [0] * 312}]),
    ],
)
def test_a_wrong_pickle_is_named(root, content):
    write_cub(root, pickles=True)
    (root / "class_attr_data_10" / "test.pkl").write_bytes(content)
    with pytest.raises(CbmlibError, match=r"test\.pkl(:| is not| must| holds)"):
        load("cub", root)
