"""`from_table` on the layouts and codings that published datasets have."""

import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from cbmlib import CbmlibError
from cbmlib.data import ConceptData, Images, Split, from_table
from cbmlib.errors import Note

pytestmark = pytest.mark.filterwarnings("ignore::cbmlib.errors.Note")
ROLES = {"label": "use", "concepts": "ripe,soft", "features": "f?"}
ROWS = 60


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def fruit():
    """f0 is different in every row, which is found again by it."""
    row = np.arange(ROWS)
    flags = {"ripe": row % 2, "soft": row // 2 % 2}
    return pd.DataFrame({"use": np.array([*"abc"])[row % 3], **flags, "f0": 4 * row, "f1": row / 8})


def together(data):
    """x, c and the classes of all splits, in the order of the table's rows."""
    order = np.concatenate([np.flatnonzero(data.lines["split"] == name) for name in data.splits])
    splits = data.splits.values()
    c, y = (np.concatenate([getattr(s, part) for s in splits])[order.argsort()] for part in "cy")
    if isinstance(data["train"].x, Images):
        x = np.array([s.x.open(row).getpixel((0, 0))[0] for s in splits for row in range(len(s))])
    else:
        x = np.concatenate([split.x for split in splits])
    return x[order.argsort()], c, np.array(data.class_names)[y]


def assert_is_fruit(data, rows=None):
    (x, c, y), clean = together(data), fruit() if rows is None else rows
    assert np.array_equal(x, clean[["f0", "f1"]] if x.ndim == 2 else clean["f0"])
    assert np.array_equal(c, clean[["ripe", "soft"]]) and list(y) == list(clean["use"])


def picture(shade):
    Image.new("L", (4, 4), int(shade)).save(buffer := io.BytesIO(), "png")
    return buffer.getvalue()


def write_pictures(paths):
    for row, path in enumerate(map(Path, paths)):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(picture(4 * row))


def spaced(rows, header):
    lines = ("  ".join(map(str, row)) + " " for row in rows.itertuples())
    return "\n".join([header, *lines])


FORMS = {
    "JSON Lines": lambda rows: rows.to_json(orient="records", lines=True),
    "a JSON list": lambda rows: rows.to_json(orient="records", indent=1),
    "JSON with mixed types": lambda rows: "\r\n\r\n".join(
        json.dumps(row | {"ripe": bool(row["ripe"]) if row["soft"] else str(row["ripe"])})
        for row in rows.to_dict("records")
    ),
    "spaces": lambda rows: rows.to_csv(sep=" ", index=False),
    "aligned": lambda rows: rows.to_string(index=False),
    "a count and row names": lambda rows: spaced(rows, "60\nuse ripe soft f0 f1 "),
    "R's tabs": lambda rows: rows.to_csv(sep="\t", index_label=False),
    "R's commas": lambda rows: rows.rename(index=str).to_csv(index_label=False, quoting=2),
    "-1 for no": lambda rows: rows.assign(ripe=2 * rows["ripe"] - 1).to_csv(),
    "a minus sign": lambda rows: rows.assign(
        ripe=rows["ripe"].replace(0, "\N{MINUS SIGN}1")
    ).to_csv(),
    "a full stop": lambda rows: rows.to_csv().replace("0,a,", "0,a.,", 1),
    "ticks": lambda rows: rows.assign(ripe=rows["ripe"].map({1: "x"})).to_csv(),
    "present": lambda rows: rows.assign(ripe=rows["ripe"].map({1: "Present"})).to_csv(),
    "1s and blanks": lambda rows: rows.assign(ripe=rows["ripe"].replace(0, np.nan)).to_csv(),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_reads_like_the_clean_table(form):
    Path("table").write_text(FORMS[form](fruit()), "utf-8")
    assert_is_fruit(from_table("table", **ROLES))


def test_a_data_frame_and_lists_of_names_do_too():
    rows = fruit().rename(columns={"ripe": 'ripe, "very"', "f0": 0}).astype({"use": "category"})
    data = from_table(rows, "use", ['ripe, "very"', "soft"], features=[0, "f1"])
    assert_is_fruit(data)
    assert np.array_equal(data.inputs(rows.iloc[:2, ::-1]), [[0, 0], [4, 0.125]])


def test_a_decimal_comma_in_every_row_is_not_taken_for_row_names():
    Path("table").write_text(fruit().to_csv(index=False).replace(".", ","))
    with pytest.raises(CbmlibError, match="bare commas"):
        from_table("table", **ROLES)


@pytest.mark.parametrize(
    "names",
    [
        ["a_train.csv", "a_val.csv", "a_test.csv"],
        ["train/rows.csv", "validation/rows.csv", "test/rows.csv"],
        ["TrainSet.csv", "dev.csv", "latest-test-0.csv"],
    ],
)
def test_a_file_for_each_split(names):
    parts = [fruit()[:40], fruit()[40:50].iloc[:, ::-1], fruit()[50:].assign(more=1)]
    for name, part in zip(names, parts, strict=True):
        Path(name).parent.mkdir(exist_ok=True)
        part.to_csv(name, index=False)
    sources = [names[::-1], dict(zip(["train", "val", "test"], parts, strict=True))]
    for source in sources + ["."] * ("/" not in names[0]):
        data = from_table(source, **ROLES)
        assert [s.x[:, 0].tolist() for s in data.splits.values()] == [[*p["f0"]] for p in parts]
    parts[1].assign(f1="1.x").to_csv(names[1], index=False)
    with pytest.raises(CbmlibError, match=f"Line 2 of {names[1]} .*10 lines fail alike"):
        from_table(names, **ROLES)


def test_a_split_in_numbers_is_read_only_where_it_is_plain():
    rows = fruit().assign(part=np.repeat([0, 1, 2], [40, 8, 12]), fold=np.arange(ROWS) % 3)
    assert [*map(len, from_table(rows, **ROLES, split="part").splits.values())] == [40, 8, 12]
    with pytest.raises(CbmlibError, match=r"train, val or test\. Every line fails alike"):
        from_table(rows, **ROLES, split="fold")


def test_labels_in_a_second_table():
    rows = fruit().assign(photo=[f"img/p{row}.jpg" for row in range(ROWS)])
    labels = pd.DataFrame({"id": [f"P{row}" for row in range(ROWS)], "use": rows["use"]})
    labels[:4:-1].to_csv("labels.csv")  # with row numbers that must not pair the rows
    rows.drop(columns="use").to_csv("rows.csv")
    for on in (None, "photo=id"):
        data = from_table("rows.csv", **ROLES, join="labels.csv", on=on)
        assert_is_fruit(data, fruit()[5:])
        assert "5 of 60 rows have no partner" in data.notes[0]

    labels.assign(use=labels["use"].mask(labels.index == 57))[::-1].to_csv("labels.csv")
    with pytest.raises(CbmlibError, match=r"Line 4 of labels\.csv has a blank"):
        from_table("rows.csv", **ROLES, join="labels.csv")
    with pytest.raises(CbmlibError, match="unlike every other line"):
        from_table("rows.csv", **ROLES, join=labels.assign(id="p1"), on="photo=id")
    with pytest.raises(CbmlibError, match="--on"):  # a running number pairs more rows than the id
        from_table(
            rows.drop(columns="use").assign(X=range(ROWS)),
            **ROLES,
            join=labels[:0:-1].assign(X=range(ROWS - 1)),
        )
    with pytest.raises(CbmlibError, match="--on"):
        from_table("rows.csv", **ROLES, join=labels.assign(id=range(ROWS)))


@pytest.mark.parametrize("named", [True, False])
def test_a_folder_for_each_class_with_a_matrix(named):
    classes = ["001.Red_Fox", "002.Green_Frog", "003.Bee"]
    write_pictures(f"set/photos/{classes[row % 3]}/{row}.PNG" for row in range(ROWS))
    Path("set/photos/003.Bee/._0.PNG").write_text("not an image")
    if named:
        Path("set/m.txt").write_text("class,red,green\nbee,1,1\nred fox,1,0\ngreen frog,0,1\n")
    else:
        Path("set/m.txt").write_text("1 1\n1 0\n0 1\n")
        Path("set/classes.txt").write_text("  1\tbee\n  2\tred+fox\n  3\tgreen+frog\n")
        Path("set/predicates.txt").write_text("red\ngreen\n")
    data = from_table("set", class_concepts="set/m.txt")
    shades, c, y = together(data)
    shades //= 4
    assert data.concept_names == ["red", "green"] and sorted(shades) == list(range(ROWS))
    assert list(y) == [classes[shade % 3] for shade in shades]
    assert c.tolist() == [[[1, 0], [0, 1], [1, 1]][shade % 3] for shade in shades]
    write_pictures(["set/photos/owl/1.png"])
    with pytest.raises(CbmlibError, match=r"'owl'.*a class of"):
        from_table("set", class_concepts="set/m.txt")


def test_images_inside_parquet():
    images = [{"bytes": picture(4 * row), "path": "a.png"} for row in range(ROWS)]
    fruit().assign(photo=images).to_parquet("rows.parquet")
    assert_is_fruit(from_table("rows.parquet", "use", "ripe,soft", image="photo"))


@pytest.mark.parametrize(
    ("file", "cell", "root"),
    [
        ("meta/{}.png", "{}.png", None),
        ("images/a/{}.png", "a/{}.png", "images"),
        ("meta/part{1}/v1.{0}.png", "v1.{0}", None),
        ("meta/{:04}.png", "{}", None),
        ("meta/img/{}.png", "/srv/other/img/{}.png", None),
        ("meta/Img/{}.png", "D:\\data\\img\\{}.PNG", None),
        ("copy/{}.png", "Set-v1.0/train/{}.png", "copy"),
        ("meta/{1}/{2}.png", "elsewhere/{1}/{2}", None),
    ],
)
def test_images_are_found_wherever_the_table_was_written(file, cell, root):
    names = [(row, row % 2, row // 2) for row in range(ROWS)]
    write_pictures(file.format(*numbers) for numbers in names)
    Path("meta").mkdir(exist_ok=True)
    fruit().assign(photo=[cell.format(*numbers) for numbers in names]).to_csv("meta/rows.csv")
    assert_is_fruit(from_table("meta/rows.csv", "use", "ripe,soft", image="photo", image_root=root))


@pytest.mark.parametrize(
    ("files", "cell", "message"),
    [
        (["other/{}.png"], "gone/{}.png", "Every line fails alike.*--image-root"),
        (["a/{}.png", "b/{}.png"], "{}", "one image file"),
        (["{2}.png"], "{1}/{2}.png", "a file of its own"),
    ],
)
def test_no_image_is_guessed(files, cell, message):
    names = [(row, row % 2, row // 2) for row in range(ROWS)]
    write_pictures(file.format(*numbers) for numbers in names for file in files)
    with pytest.raises(CbmlibError, match=message):
        rows = fruit().assign(photo=[cell.format(*numbers) for numbers in names])
        from_table(rows, "use", "ripe", image="photo")


def test_a_first_column_without_a_name_can_hold_the_images():
    write_pictures(names := [f"{row:03}.png" for row in range(ROWS)])
    Path("list.txt").write_text(spaced(fruit().set_axis(names), "60\nuse ripe soft f0 f1"))
    for image in (None, "row names"):
        assert_is_fruit(data := from_table("list.txt", "use", "ripe,soft", image=image))
    assert [path.name for path in data.inputs("list.txt").paths] == names


def test_what_a_blank_and_an_uncertain_value_mean_is_the_users_to_say():
    written = np.array([1, 0, -1, np.nan])[np.arange(ROWS) % 4]
    ticks = fruit()["soft"].replace(0, np.nan)
    rows = fruit().assign(ripe=written, soft=ticks, use=ticks)
    with pytest.raises(CbmlibError, match="--blank no reads them as no"):
        from_table(rows, **ROLES)
    with pytest.raises(CbmlibError, match=r"only 1s and blanks.*--blank"):
        from_table(rows.assign(use=fruit()["use"]), **ROLES)
    _, c, y = together(from_table(rows, **ROLES, blank="no", uncertain="yes"))
    assert c[:4].tolist() == [[1, 0], [0, 0], [1, 1], [0, 1]] and list(y[:4]) == [*"0011"]

    rows["use"] = fruit()["use"].mask(rows.index > 55)
    _, c, _ = together(from_table(rows, **ROLES, blank="unknown", uncertain="unknown"))
    assert len(c) == 56 and np.isnan(c[2:4, 0]).all() and not np.isnan(c[:, 1]).any()
    assert len(from_table(rows, **ROLES, blank="unknown").concept_names) == 4  # 1, 0 and -1
    with pytest.raises(CbmlibError, match="-1 may mean no or uncertain"):
        from_table(fruit().assign(ripe=[1, -1, None] * 20), **ROLES)


@pytest.mark.parametrize(
    "cells",
    [
        ["No Finding", "Edema", "Mass", "Mass|edema"],
        ["", "Edema", "Mass", "Edema; Mass"],
        ["none", "Edema", "Mass", "Edema, Mass"],
        ["[]", "['Edema']", "['Mass']", "['Mass', 'Edema']"],
        ["[]", "['Edema']", "['Mass']", "['Mass' 'Edema']"],
        ["none", "Edema", "Mass", 'c("Edema", "Mass")'],
        [[], ["Edema"], ["Mass"], ["Edema", "Mass"]],
        ["{}", "{Edema}", "{Mass}", "{Edema,Mass}"],
        ["()", "('Edema',)", "('Mass',)", "('Edema', 'Mass')"],
        ["", "Edema", "Mass", "Edema & Mass"],
        ["", "Edema", "Mass", "Mass+Edema"],
        ["", "Edema", "Mass", "Edema and Mass"],
        ["", "Edema", "Mass", "Edema\r\nMass"],
        ["", "Edema", "Mass", '{"choices": ["Edema", "M\\u0061ss"]}'],
        [None, "Edema", "Mass", {"choices": ["Edema", "Mass"]}],
        ["{}", '{"Edema": true}', '{"Edema": false, "Mass": true}', '{"Edema":true,"Mass":true}'],
    ],
)
def test_a_list_of_findings_is_several_concepts(cells):
    data = from_table(fruit().assign(found=cells * 15), "use", "found", features="f?")
    assert [name.title() for name in data.concept_groups] == ["Edema", "Mass"]
    assert_is_fruit(data)


@pytest.mark.parametrize("form", ["to_csv", "to_parquet"])
def test_lists_of_numbers_become_columns_around_a_blank(form):
    rows = fruit().assign(
        c=fruit()[["ripe", "soft"]].to_numpy().tolist(), ids=[[], [7], [9], [7, 9]] * 15
    )
    getattr(rows.assign(c=rows["c"].mask(rows.index == 1, None)), form)("rows")
    c = together(from_table("rows", "use", "c_*", features="f?"))[1]
    assert np.isnan(c[1]).all() and np.array_equal(c[2:], rows[["ripe", "soft"]][2:])
    if form == "to_parquet":
        assert_is_fruit(from_table("rows", "use", "ids", features="f?"))


def test_one_hot_labels_and_banded_features():
    rows = pd.get_dummies(fruit(), columns=["use"], prefix="", prefix_sep="", dtype=float)
    assert_is_fruit(from_table(rows, "a,b,c", "ripe,soft", features="*"))
    banded = from_table(fruit().assign(f2=["30-39", "40-49", "50+"] * 20), **ROLES)
    assert np.array_equal(together(banded)[0][:3, 2:], np.eye(3))


@pytest.mark.parametrize(
    ("change", "note"),
    [
        ({"use": [1, 0, -1] * 20}, "--uncertain"),
        ({"use": np.arange(ROWS) % 15 + 30}, "regression"),
        ({"ripe": np.linspace(0.2, 0.3, ROWS)}, "never cross 0.5"),
        ({"f0": [0, 1] * 30, "f1": 1}, "only 2 different"),
    ],
)
def test_a_doubtful_reading_gets_a_note(change, note):
    assert note in " ".join(from_table(fruit().assign(**change), **ROLES).notes)


def test_a_comma_in_a_categorys_name_parts_nothing():
    rows = fruit().assign(ripe=["ripe", "ripe, but firm", "raw"] * 20)
    assert list(from_table(rows, **ROLES).categories) == ["ripe"]


def test_soft_concepts_keep_their_scores():
    scores = np.linspace(0, 1, ROWS)
    fruit().assign(ripe=scores).to_csv("rows.csv", sep=";", decimal=",")
    assert np.allclose(together(from_table("rows.csv", **ROLES, decimal=","))[1][:, 0], scores)


def test_a_blank_feature_or_an_unseen_category_costs_no_row():
    rows = fruit().assign(f2=["north", "south", None] * 20)
    rows.loc[[3, 4], "f1"] = np.nan
    with pytest.warns(Note, match="2 under 'f1'"):
        data = from_table(rows, **ROLES)
    x, middle = together(data)[0], rows["f1"][data.lines["split"] == "train"].median()
    assert x[3].tolist() == [12, middle, 1, 0] and x[2, 2:].tolist() == [0, 0]
    with pytest.warns(Note, match="'east'"):
        assert data.inputs(rows[4:5].assign(f2="east")).tolist() == [[16, middle, 0, 0]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"label": "f1", "features": "f0"}, "regression is out of scope"),
        ({"label": "ripe,soft"}, "multi-label targets are out of scope"),
        ({"label": ["ripe", "soft"]}, "multi-label targets are out of scope"),
        ({"label": "both"}, "multi-label targets are out of scope"),
        ({"concepts": "votes"}, "several votes"),
        ({"concepts": "nested"}, "a word or a number"),
        ({"concepts": "lone"}, "one value and blanks"),
        ({"concepts": "empty"}, "blank in every row"),
        ({"blank": "maybe"}, "no, yes or unknown"),
        ({"text": "use"}, "either --features"),
    ],
)
def test_what_is_out_of_scope_is_refused_by_name(change, message):
    with pytest.raises(CbmlibError, match=message):
        more = {
            "votes": ["0;1", "1;1", "0;0"],
            "nested": [[[1]], [], [[2]]],
            "lone": ["a", "a", None],
        }
        more |= {"both": ["a", "b", "a|b"], "empty": [None] * 3}
        from_table(
            fruit().assign(**{name: cells * 20 for name, cells in more.items()}), **ROLES | change
        )


def test_arrays_are_refused_alike():
    x, c, y = np.zeros((4, 1)), np.ones((4, 1)), np.arange(4)
    for labels, message in ((y / 3, "regression"), (np.eye(4, dtype=int), "Multi-label")):
        with pytest.raises(CbmlibError, match=message):
            Split(x, c, labels)
    splits = dict.fromkeys(["train", "val", "test"], Split(x, c * np.nan, y))
    with pytest.raises(CbmlibError, match="all blank"):
        ConceptData("blank", splits, ["a"], [*"abcd"])


@pytest.mark.parametrize("kind", ["features", "image", "text"])
def test_a_repeat_is_never_in_two_splits(kind):
    rows = pd.concat([fruit()] * 3, ignore_index=True)
    for row, shade in enumerate(rows["f0"]):  # the same pixels under other names and types
        Image.new("L", (4, 4), shade).save(f"{row}.{'bmp' if row < ROWS else 'png'}")
    rows["text"] = [f"Fruit {n}" if row < ROWS else f"fruit  {n}" for row, n in rows["f0"].items()]
    rows["image"], rows["tree"] = rows.index, rows.index // 2
    roles = {"label": "use", "concepts": "ripe", kind: "f?" if kind == "features" else kind}
    data = from_table(rows, **roles, group="tree")
    for unit in ("f0", "tree"):
        assert data.lines["split"].groupby(rows[unit]).nunique().max() == 1
    assert set(np.bincount(data["test"].groups)) <= {0, 6}

    rows["part"] = np.where(rows.index < 20, "test", "train")
    data = from_table(rows, **roles, split="part")
    assert len(data["test"]) == 20 and len(data["train"]) + len(data["val"]) == 120


def test_hold_out_keeps_repeats_together_but_not_coarse_rows():
    rng = np.random.default_rng(0)
    x, c, y = rng.normal(size=(40, 3)).repeat(5, 0), np.ones((200, 1)), np.zeros(200, int)
    rest, held = Split(x, c, y).hold_out(0.25)
    assert len(held) == 50 and not set(rest.x[:, 0]) & set(held.x[:, 0])
    rest, held = Split(rng.integers(2, size=(100, 7)).repeat(2, 0), c, y).hold_out(0.25)
    assert not {*map(tuple, rest.x)} & {*map(tuple, held.x)}
    rest, held = Split(rng.integers(2, size=(200, 2)), c, y).hold_out(0.25)
    assert len(np.unique(rest.x, axis=0)) == len(np.unique(held.x, axis=0)) == 4
