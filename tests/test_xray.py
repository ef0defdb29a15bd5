from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from layouts import write_chexpert, write_mimic, write_nih

from cbmlib import CbmlibError
from cbmlib.data import load


def assert_labels(data, finding):
    """Odd patients have this one finding and no other; even ones have none."""
    for split in data.splits.values():
        odd = np.array([int(str(patient)[-1]) % 2 for patient in split.groups])
        assert np.array_equal(split.y, 1 - odd)
        assert np.array_equal(split.c[:, data.concept_names.index(finding)], odd)
        assert np.array_equal(split.c.sum(1), odd)


@pytest.mark.parametrize("top", ["CheXpert-v1.0-small", "chexpert", "."])
def test_chexpert(tmp_path, top):
    write_chexpert(tmp_path / "train", top)
    data = load("chexpert", tmp_path / "train")
    assert [len(split) for split in data.splits.values()] == [54, 6, 16]
    assert len(data.concept_names) == 13
    assert not set(data["train"].groups) & set(data["val"].groups)
    assert_labels(data, "Edema")
    assert data.counts == {
        "uncertain labels, read as 0": 38,
        "blank labels, read as 0": 38 * 11 + 38 * 13,
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("top", "suffix"),
    [("mimic-cxr-jpg", ".csv.gz"), ("physionet.org/files/mimic-cxr-jpg/2.1.0", ".csv")],
)
def test_mimic_with_only_p10_takes_chexperts_concept_order(tmp_path, top, suffix):
    write_chexpert(tmp_path)
    write_mimic(tmp_path, top, suffix)
    data = load("chexpert+mimic", tmp_path)
    assert (data.shift_name, len(data["shift"])) == ("mimic", 11)
    assert_labels(data, "Edema")
    assert data.counts["MIMIC-CXR: images in folders that were not downloaded, dropped"] == 4
    assert data.counts["MIMIC-CXR: images whose study has no labels, dropped"] == 1
    assert data.counts["MIMIC-CXR: uncertain labels, read as 0"] == 5


@pytest.mark.slow
def test_blanks_and_minus_signs_may_be_spelt_otherwise(tmp_path):
    path = write_chexpert(tmp_path) / "valid.csv"
    clean = load("chexpert", tmp_path)
    text = pd.read_csv(path).to_csv(index=False, na_rep="NA").replace("-1.0", "\N{MINUS SIGN}1")
    path.write_text(text, "utf-8")
    assert load("chexpert", tmp_path).counts == clean.counts


@pytest.mark.slow
def test_a_missing_mimic_image_is_counted_and_named(tmp_path):
    write_chexpert(tmp_path)
    image = next(write_mimic(tmp_path).glob("files/p10/p10000003/*/*.jpg"))
    image.unlink()
    data = load("chexpert+mimic", tmp_path)
    assert len(data["shift"]) == 10
    assert [count for what, count in data.counts.items() if image.name in what] == [1]


def test_a_missing_chexpert_image_is_named(tmp_path):
    (write_chexpert(tmp_path) / "valid/patient00033/study1/view2_lateral.jpg").unlink()
    with pytest.raises(CbmlibError, match=r"patient00033.study1.view2_lateral"):
        load("chexpert", tmp_path)


def test_nih_keeps_each_patient_out_of_training_or_out_of_testing(tmp_path):
    write_nih(tmp_path)
    data = load("nih", tmp_path)
    assert [len(split) for split in data.splits.values()] == [24, 6, 10, 10]
    assert_labels(data, "Mass")
    for one, other in combinations(data.splits, 2):
        shared = set(data[one].groups) & set(data[other].groups)
        assert bool(shared) == ({one, other} == {"test", "shift"})


def test_nih_reads_its_makers_own_table(tmp_path):
    path = write_nih(tmp_path)
    table = pd.read_csv(path)
    own = {
        "Image Index": table["image"].str.removeprefix("images/"),
        "Finding Labels": np.where(table["Mass"], "Mass", "No Finding"),
        "Patient ID": table["patient_id"],
        "View Position": table["view"],
    }
    pd.DataFrame(own).to_csv(path.with_name("Data_Entry_2017.csv"), index=False)
    path.unlink()
    (path.parent / "images").rename(tmp_path / "elsewhere")
    (path.parent / "images").symlink_to(tmp_path / "elsewhere")
    assert_labels(load("nih", tmp_path), "Mass")


RESAVED = {
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "utf-16 with tabs": lambda text: text.replace(",", "\t").encode("utf-16"),
    "windows lines": lambda text: text.replace("\n", "\r\n").encode(),
    "decimal commas": lambda text: text.replace(",", ";").replace(";1\n", ";1,0\n").encode(),
    "title and gaps": lambda text: ("Röntgen\n\n" + text.replace("\n", "\n,,\n")).encode("cp1252"),
    "spaces and case": lambda text: text.replace(",", " , ").replace("Mass", "MASS").encode(),
    "columns reversed": lambda text: "\n".join(
        ",".join(line.split(",")[::-1]) for line in text.splitlines()
    ).encode(),
}


@pytest.mark.slow
@pytest.mark.parametrize("resave", RESAVED.values(), ids=RESAVED)
def test_a_resaved_table_reads_like_the_clean_one(tmp_path, resave):
    path = write_nih(tmp_path)
    clean = load("nih", tmp_path)
    path.write_bytes(resave(path.read_text()))
    for name, split in load("nih", tmp_path).splits.items():
        assert np.array_equal(split.c, clean[name].c)
        assert np.array_equal(split.groups, clean[name].groups)
        assert split.x.digest() == clean[name].x.digest()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: "", "is empty"),
        (lambda text: text.splitlines()[0], "no rows"),
        (lambda text: text[:-12], "Line 81 .* cells"),
        (lambda text: text.replace("Hernia", "Other"), "Unknown column .*'hernia'"),
        (lambda text: text.replace("PA,1,", "PA,maybe,", 1), "Line 2 .*'maybe' under 'No Finding'"),
        (lambda text: text.replace(",0,PA,", ",,PA,"), "Line 2 .*patient_id"),
    ],
)
def test_a_damaged_table_names_the_cause(tmp_path, damage, message):
    path = write_nih(tmp_path)
    path.write_text(damage(path.read_text()))
    with pytest.raises(CbmlibError, match=message):
        load("nih", tmp_path)
