"""WBCAtt's loader, on a tiny folder in the makers' layout, and its stand-in."""

import numpy as np
import pytest
from layouts import write_image
from sklearn.linear_model import LogisticRegression

from cbmlib.data import load, wbcatt
from cbmlib.errors import CbmlibError
from cbmlib.features import extract
from cbmlib.scales import scale_of

HEADER = (
    "img_name,label,cell_size,cell_shape,nucleus_shape,nuclear_cytoplasmic_ratio,chromatin_density,"
    "cytoplasm_vacuole,cytoplasm_texture,cytoplasm_colour,granule_type,granule_colour,granularity,"
    "path"
)
CELLS = {
    "Neutrophil": "big,round,unsegmented-band,low,densely,no,clear,light blue,small,pink,yes",
    "Lymphocyte": "small,irregular,irregular,high,loosely,yes,frosted,purple blue,nil,nil,no",
    "Basophil": "small,round,segmented-bilobed,low,densely,no,clear,blue,coarse,purple,yes",
}


def line_of(split, kind):
    file = f"{kind[:2].upper()}_{split}.jpg"
    return f"{file},{kind},{CELLS[kind]},PBC_dataset_normal_DIB/{kind.lower()}/{file}"


def write_wbcatt(root, size=(36, 37)):
    """Write one cell of each kind for each split. A second annotator calls a basophil big."""
    folder = root / "WBCAtt"
    for split in ("train", "val", "test"):
        lines = [line_of(split, kind) for kind in CELLS]
        for seed, line in enumerate(lines):
            write_image(folder / line.split(",")[-1], seed, "RGB", size)
        (folder / f"pbc_attr_v1_{split}.csv").write_text("\n".join([HEADER, *lines]))
    again = [line_of("test", "Basophil").replace("small", "big"), line_of("train", "Lymphocyte")]
    (folder / "pbc_attr_reannotations.csv").write_text("\n".join([HEADER, *again]))
    return folder


def concepts_on(data, row):
    return {data.concept_names[column] for column in np.flatnonzero(data["test"].c[row] == 1)}


@pytest.mark.parametrize("size", [(360, 363), (160, 160)])
def test_the_makers_files_are_read_and_the_description_gives_their_width(tmp_path, size):
    write_wbcatt(tmp_path, size)
    cells = load("wbcatt", tmp_path)
    assert cells.description == f"WBCAtt, {size[0]} px"
    assert [cells.class_names[label] for label in cells["test"].y] == list(CELLS)
    assert concepts_on(cells, 0) == {
        *("cell_size=big", "nucleus_shape=unsegmented-band", "chromatin_density=densely"),
        *("cytoplasm_colour=light blue", "granule_type=small", "granule_colour=pink"),
        "granularity=yes",
    }
    categories = ["nucleus_shape", "cytoplasm_colour", "granule_type", "granule_colour"]
    assert list(cells.categories) == categories
    attributes = wbcatt.attributes_of(cells["test"])
    assert list(attributes) == HEADER.split(",")[2:-1]
    assert [",".join(states) for states in attributes.to_numpy()] == list(CELLS.values())


def test_images_are_found_where_windows_unpacks_them(tmp_path):
    images = write_wbcatt(tmp_path) / "PBC_dataset_normal_DIB"
    unpacked = images.rename(tmp_path / "unpacked")
    images.mkdir()
    unpacked.rename(images / images.name)
    assert len(load("wbcatt", tmp_path)["val"]) == 3


def test_the_incomplete_version_lacks_only_the_granules(tmp_path):
    write_wbcatt(tmp_path)
    complete = load("wbcatt", tmp_path)
    incomplete = load("wbcatt-incomplete", tmp_path)
    assert incomplete.name == "wbcatt-incomplete"
    assert list(incomplete.concept_groups) == HEADER.split(",")[2:-4]
    for row in range(3):
        expected = {name for name in concepts_on(complete, row) if not name.startswith("granul")}
        assert concepts_on(incomplete, row) == expected
    with pytest.raises(CbmlibError, match="lack some attributes"):
        wbcatt.attributes_of(incomplete["test"])


def test_withholding_an_early_attribute_renumbers_the_later_groups():
    cells = wbcatt.withhold(scale_of("quick").read("wbcatt"), ["nucleus_shape"], "fewer")
    assert "nucleus_shape" not in cells.concept_groups
    for attribute, columns in cells.concept_groups.items():
        assert {cells.concept_names[column].split("=")[0] for column in columns} == {attribute}


def test_second_labels_line_up_with_the_features_of_the_incomplete_version(tmp_path):
    write_wbcatt(tmp_path)
    first = extract(load("wbcatt-incomplete", tmp_path), "pixels", size=4)
    reannotated = load("wbcatt-reannotated", tmp_path)
    second = wbcatt.without_granules(reannotated)
    assert np.isnan(second["test"].c).all(1).tolist() == [True, True, False]
    assert np.isnan(second["train"].c).all(1).tolist() == [True, False, True]
    assert concepts_on(second, 2) == concepts_on(first, 2) | {"cell_size=big"}
    sizes = wbcatt.attributes_of(reannotated["test"])["cell_size"]
    assert sizes.fillna("blank").tolist() == ["blank", "blank", "big"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("coarse", "rough", "Line 4 .* 'rough' under 'granule_type'"),
        (",Basophil,", ",Platelet,", "Line 4 .* 'Platelet' under 'label'"),
        ("BA_val", "LY_val", "Line 4 .* unique"),
        ("BA_val", "BA_gone", "1 of the 3 images .* missing"),
    ],
)
def test_a_damaged_table_is_refused_with_its_line(tmp_path, old, new, message):
    table = write_wbcatt(tmp_path) / "pbc_attr_v1_val.csv"
    table.write_text(table.read_text().replace(old, new))
    with pytest.raises(CbmlibError, match=message):
        load("wbcatt", tmp_path)


def test_missing_files_are_named_with_where_to_get_them(tmp_path):
    with pytest.raises(CbmlibError, match="mendeley"):
        load("wbcatt-incomplete", tmp_path)
    (write_wbcatt(tmp_path) / "pbc_attr_reannotations.csv").unlink()
    assert load("wbcatt", tmp_path)
    with pytest.raises(CbmlibError, match=r"reannotations\.csv is missing.*apple2373"):
        load("wbcatt-reannotated", tmp_path)


def test_the_granules_matter_in_the_stand_in():
    def accuracy_of_the_concepts(name):
        cells = scale_of("quick").read(name)
        assert cells.name == name and cells.description.startswith("stand-in")
        classifier = LogisticRegression().fit(cells["train"].c, cells["train"].y)
        return classifier.score(cells["test"].c, cells["test"].y)

    assert accuracy_of_the_concepts("wbcatt") > 0.95
    assert accuracy_of_the_concepts("wbcatt-incomplete") < 0.7


def test_the_stand_ins_second_labels_line_up_under_a_cap_on_rows():
    scale = scale_of("quick", max_rows=150)
    first = wbcatt.attributes_of(scale.read("wbcatt")["test"])
    second = wbcatt.attributes_of(scale.read("wbcatt-reannotated")["test"]).dropna()
    assert 0.01 < (second != first.loc[second.index]).to_numpy().mean() < 0.1
