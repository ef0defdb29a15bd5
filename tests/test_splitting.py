"""Rows that belong together lie in one split, and rows that only look alike are left alone."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from cbmlib.data import Images, Split, from_table
from cbmlib.data.copies import repeats_of
from cbmlib.errors import CbmlibError
from cbmlib.tables import hidden_groups
from tools.splits import pictures, worlds
from tools.splits.groups import stops

pytestmark = pytest.mark.filterwarnings("ignore::cbmlib.errors.Note")
ROLES = {"label": "y", "concepts": "c", "features": "x*"}


def cloud(rng):
    """Draw smooth random colours, which stand in for a photograph."""
    return pictures.resized(Image.fromarray(rng.integers(256, size=(6, 6, 3), dtype=np.uint8)), 16)


@pytest.fixture
def rng():
    return np.random.default_rng(1000)  # the committed rates use other seeds


def sizes(data):
    return [len(split) for split in data.splits.values()]


def is_parted(data, groups):
    return data.lines["split"].groupby(np.asarray(groups)).nunique().max() > 1


# Groups that nobody named


@pytest.mark.parametrize("name", worlds.GROUPS)
def test_an_unused_column_of_patients_stops_the_split(name, rng):
    assert stops(worlds.GROUPS[name](rng))


@pytest.mark.parametrize("name", worlds.NO_GROUPS)
def test_ages_sites_and_finer_classes_do_not(name, rng):
    assert not stops(worlds.NO_GROUPS[name](rng))


def test_either_answer_goes_on_but_not_both(rng):
    rows = worlds.patients(rng)
    assert not is_parted(from_table(rows, **ROLES, group="code"), rows["code"])
    assert is_parted(from_table(rows, **ROLES, no_group=True), rows["code"])
    with pytest.raises(CbmlibError, match="contradict"):
        from_table(rows, **ROLES, group="code", no_group=True)


def test_rows_without_a_group_are_each_their_own(rng):
    rows = worlds.patients_with_blanks(rng)
    data = from_table(rows, **ROLES, group="code")
    units = np.concatenate([split.groups for split in data.splits.values()])
    assert len(set(units)) == rows["code"].nunique() + rows["code"].isna().sum()


def test_letter_case_does_not_part_a_group(rng):
    rows = worlds.patients(rng, count=30, each=8)
    spelt = rows.assign(code=rng.choice(["p", "P"], len(rows)) + rows["code"].astype(str))
    assert stops(spelt)
    assert not is_parted(from_table(spelt, **ROLES, group="code"), rows["code"])


def test_an_id_that_a_wildcard_passes_over_is_unused(rng):
    rows = worlds.patients(rng).rename(columns={"code": "lesion_id"})
    with pytest.raises(CbmlibError, match="--group 'lesion_id'"):
        from_table(rows, "y", "c", features="*")


def test_the_patient_is_named_rather_than_their_visit_or_their_age(rng):
    rows = worlds.patients(rng, count=60, each=8)
    rows["visit"] = 2 * rows["code"] + rows.groupby("code").cumcount() // 4
    rows["age"] = rng.integers(20, 80, 60)[rows["code"]]
    assert stops(rows)


def test_a_few_patients_are_told_from_a_few_sites_by_name(rng):
    rows = worlds.patients(rng, count=10, each=30)
    from_table(rows.rename(columns={"code": "site"}), **ROLES)
    with pytest.raises(CbmlibError, match="--group 'Patient ID'"):
        from_table(rows.rename(columns={"code": "Patient ID"}), **ROLES)
    from_table(rows.assign(patient_id=rng.permutation(rows.pop("code"))), **ROLES)


@pytest.mark.parametrize(
    "name", ["subject", "mouse", "ID", "MRN", "user_id", "case", "PatientName", "slide_id", "video"]
)
@pytest.mark.parametrize("features", ["x*", "*"])
def test_a_few_numbered_individuals_stop_it(name, features, rng):
    rows = worlds.patients(rng, count=12, each=20).rename(columns={"code": name})
    with pytest.raises(CbmlibError, match=f"--group '{name}'"):
        from_table(rows, "y", "c", features=features)


def test_patients_in_a_frames_index_stop_it_and_stacked_row_numbers_do_not(rng):
    rows = worlds.patients(rng, count=60, each=5)
    with pytest.raises(CbmlibError, match="--group 'row names'"):
        from_table(rows.set_index("code").rename_axis(None), **ROLES)
    shuffled = rows.drop(columns="code").sample(frac=1, random_state=0)
    from_table(shuffled.set_axis(np.arange(300) % 100), **ROLES)


def test_a_few_subjects_in_words_are_topics(rng):
    rows = worlds.patients(rng, count=8, each=30)
    from_table(rows.assign(subject=[f"{'abcdefgh'[n]}ology" for n in rows.pop("code")]), **ROLES)


@pytest.mark.parametrize("name", ["site", "Ward", "hospital_id", "visit_date"])
def test_many_small_sites_or_days_stop_it_only_if_they_give_the_label_away(name, rng):
    rows = worlds.patients(rng, count=60, each=5).rename(columns={"code": name})
    from_table(rows.assign(y=rng.integers(2, size=len(rows))), **ROLES)
    with pytest.raises(CbmlibError, match=f"--group '{name}'"):
        from_table(rows, **ROLES)


def test_a_column_that_was_computed_from_coarse_features_is_no_group(rng):
    height, mass = rng.integers(150, 200, 2000), rng.integers(50, 110, 2000)
    assert not stops(worlds.table(np.c_[height, mass], rng.random(2000) < 0.5, mass / height**2))


def test_a_users_splits_stop_it_only_if_they_part_the_groups(rng):
    rows = worlds.patients(rng, count=60, each=8)
    rows["age"] = rng.integers(20, 80, 60)[rows["code"]]
    from_table(
        rows.assign(part=np.where(rows["code"] < 45, "train", "test")), **ROLES, split="part"
    )
    rows["part"] = np.where(rows.index < 360, "train", "test")
    with pytest.raises(CbmlibError, match="drop your splits and give --group 'code'"):
        from_table(rows, **ROLES, split="part")
    with pytest.raises(CbmlibError, match="Move each group into one split"):
        from_table(rows, **ROLES, split="part", group="code")


def test_a_group_of_exact_copies_needs_no_question(rng):
    rows = worlds.patients(rng, noise=0)
    assert not is_parted(from_table(rows, **ROLES), rows["code"])


def test_a_sample_of_a_large_table_shows_its_groups(rng, monkeypatch):
    monkeypatch.setattr(hidden_groups, "MAX_ROWS", 1000)
    assert stops(worlds.patients(rng, count=2500, each=2))


def test_texts_of_one_source_stop_it_and_their_topic_does_not(rng):
    source = np.arange(400) // 4
    words = rng.integers(2000, size=(100, 12))[source]
    words = np.where(rng.random(words.shape) < 0.25, rng.integers(2000, size=words.shape), words)
    texts = [f"topic{n % 5} w" + " w".join(map(str, words[row])) for row, n in enumerate(source)]
    rows = pd.DataFrame({"text": texts, "y": source % 2, "c": source % 3 == 0, "topic": source % 5})
    from_table(rows, "y", "c", text="text")
    with pytest.raises(CbmlibError, match="--group 'source'"):
        from_table(rows.assign(source=source), "y", "c", text="text")


def test_images_of_one_source_stop_it_and_their_view_or_attributes_do_not(rng, tmp_path):
    source = np.arange(180) // 3
    rows = pd.DataFrame({"y": source % 2, "c": source % 3 == 0})
    rows["view"], rows["tint"] = rng.integers(2, size=180), rng.integers(3, size=180)
    rows["image"] = [str(tmp_path / f"{row}.png") for row in rows.index]
    pixels = rng.normal(0, 30, (60, 8, 8, 3))[source] + rng.normal(100, 15, (180, 8, 8, 3))
    pixels[rows["view"] == 1, :4] += 40
    pixels[rows.index, :, :, rows["tint"]] += 30
    for path, image in zip(rows["image"], pixels.clip(0, 255).astype(np.uint8), strict=True):
        Image.fromarray(image).save(path)
    from_table(rows, "y", "c", image="image")
    with pytest.raises(CbmlibError, match="--group 'source'"):
        from_table(rows.assign(source=source), "y", "c", image="image")


# Copies of images


@pytest.mark.parametrize("draw", [cloud, pictures.shape])
def test_resized_and_recompressed_copies_are_found_and_nothing_else(draw, rng):
    originals = [draw(rng) for _ in range(40)]
    changes = [pictures.encoded, *pictures.CHANGES.values()]
    repeats = repeats_of(Images([change(image) for image in originals for change in changes]))
    assert np.array_equal(pd.factorize(repeats)[0], np.arange(40).repeat(len(changes)))


def test_a_grey_version_is_a_copy(rng):
    originals = [cloud(rng) for _ in range(40)]
    images = [*originals, *(image.convert("L") for image in originals[:10])]
    repeats = repeats_of(Images([*map(pictures.encoded, images)]))
    assert list(pd.factorize(repeats)[0]) == [*range(40), *range(10)]


def test_near_copies_stay_in_one_split_or_leave_the_training_rows(rng, tmp_path):
    source = np.arange(90) // 3
    rows = pd.DataFrame({"y": source % 2, "c": source % 3 == 0})
    rows["image"] = [str(tmp_path / f"{row}.jpg") for row in rows.index]
    originals = [cloud(rng) for _ in range(30)]
    for row, path in enumerate(rows["image"]):
        pictures.resized(originals[row // 3], 1 - row % 3 / 5).save(path, quality=40 + row % 50)
    data = from_table(rows, "y", "c", image="image")
    assert not is_parted(data, source)

    rows["part"] = np.where((source < 10) & (rows.index % 3 == 0), "test", "train")
    data = from_table(rows, "y", "c", image="image", split="part")
    assert set(source[data.lines["split"].isin(["train", "val"])]) == set(range(10, 30))

    images = Split(Images(rows["image"].to_numpy(object)), np.ones((90, 1)), source)
    rest, held = images.hold_out(0.3)
    assert set(rest.y).isdisjoint(held.y)


def lookalikes(kind, rng):
    if kind == "flat":
        return rng.permutation(256)[:100, None, None] * np.ones((8, 8))
    if kind == "tiny":
        return rng.integers(256, size=(100, 4, 4))
    if kind == "only the colour differs":
        colours = 51 * np.stack(np.unravel_index(np.arange(100), (5, 5, 4)), axis=1)
        return np.pad(np.ones((8, 8)), 8)[:, :, None] * colours[:, None, None]
    if kind == "a slow fade":
        first, last = (np.asarray(cloud(rng), float) for _ in range(2))
        return np.linspace(first, last, 100)
    if kind == "a small mark on one background":
        images = np.tile(np.asarray(cloud(rng)), (100, 1, 1, 1))
        for row, image in enumerate(images):
            top, left = 9 * (row // 10), 9 * (row % 10)
            image[top : top + 4, left : left + 4] = 0
        return images
    two_kinds = np.stack([np.asarray(cloud(rng)) for _ in range(2)]).repeat(20, axis=0)
    return (two_kinds + rng.normal(0, 10, two_kinds.shape)).clip(0, 255)


@pytest.mark.parametrize(
    "kind",
    [
        "flat",
        "tiny",
        "only the colour differs",
        "a slow fade",
        "a small mark on one background",
        "two pictures under noise",
    ],
)
def test_images_that_merely_look_alike_are_not_joined(kind, rng):
    images = Images(lookalikes(kind, rng).astype(np.uint8))
    assert len(set(repeats_of(images))) == len(images)


@pytest.mark.parametrize("count", [1, 2, 3])
def test_a_few_images_can_be_compared(count, rng):
    images = Images([pictures.encoded(cloud(rng)) for _ in range(count)])
    assert len(set(repeats_of(images))) == count


# Equal rows of features


def grades(rng, rows=1000, columns=4, noise=0.7):
    """Grades from 1 to 5, which all follow one hidden severity."""
    severity = rng.normal(3, 1, (rows, 1))
    return (severity + rng.normal(0, noise, (rows, columns))).round().clip(1, 5)


def one_hot(codes):
    return pd.get_dummies(pd.DataFrame(codes).astype(str)).to_numpy(float)


COARSE = {
    "grades": grades,
    "grades that nearly agree": lambda rng: grades(rng, columns=5, noise=0.25),
    "grades and an age": lambda rng: np.c_[grades(rng), rng.normal(55, 14, 1000).round()],
    "grades and their total": lambda rng: grades(rng) @ np.c_[np.eye(4), np.ones(4)],
    "standardised grades": lambda rng: (grades(rng) - 3.1) / 1.2,
    "grades with blanks": lambda rng: np.where(rng.random((1000, 4)) < 0.1, np.nan, grades(rng)),
    "categories": lambda rng: one_hot(grades(rng, columns=5)),
    "rare symptoms": lambda rng: (rng.random((1000, 15)) < 0.08).astype(float),
    "one age": lambda rng: rng.integers(18, 90, (1000, 1)).astype(float),
    "one rounded measurement": lambda rng: rng.normal(size=(1000, 1)).round(1),
    "one grade in two units": lambda rng: grades(rng, columns=1) * [1, 2.5],
    "a full design, three times": lambda rng: np.indices((4, 4, 4, 3)).reshape(4, -1).T[:, :3],
    "no variation": lambda rng: np.ones((100, 3)),
    "one flag": lambda rng: rng.integers(2, size=(1000, 1)).astype(float),
}
RICH = {
    "measurements": lambda rng: rng.normal(size=(300, 4)),
    "one measurement and two flags": lambda rng: np.c_[rng.random(300), rng.random((300, 2)) < 0.5],
    "thirty flags": lambda rng: rng.integers(2, size=(300, 30)).astype(float),
    "twelve grades": lambda rng: rng.integers(5, size=(300, 12)).astype(float),
    "twelve categories": lambda rng: one_hot(rng.integers(5, size=(300, 12))),
    "four whole numbers": lambda rng: rng.integers(100, size=(300, 4)).astype(float),
}


@pytest.mark.parametrize("kind", COARSE)
def test_rows_that_are_equal_by_chance_are_no_copies(kind, rng):
    x = COARSE[kind](rng)
    assert len(pd.DataFrame(x).drop_duplicates()) < 0.95 * len(x)
    assert len(set(repeats_of(x))) == len(x)


@pytest.mark.parametrize("kind", RICH)
@pytest.mark.parametrize("added", [3, 3000])
def test_copies_of_rich_rows_are_found_however_many_there_are(kind, added, rng):
    source = np.r_[np.arange(300), rng.integers(300, size=added)]
    assert np.array_equal(pd.factorize(repeats_of(RICH[kind](rng)[source]))[0], source)


def test_a_coarse_table_that_was_stacked_on_itself_holds_copies(rng):
    x = np.tile(grades(rng, rows=100, columns=5), (2, 1))
    repeats = repeats_of(x)
    assert np.array_equal(repeats[:100], repeats[100:])


def test_equal_grades_cost_no_training_rows(rng):
    x = grades(rng, rows=1300)
    rows = worlds.table(x, x.sum(1) + rng.normal(size=1300) > 12, np.arange(1300))
    data = from_table({"train": rows[:1000], "test": rows[1000:]}, **ROLES, group="code")
    assert sizes(data) == [800, 200, 300]


# Splits that are given as codes


def with_split(rng, name, codes, counts):
    rows = worlds.unrelated(rng, sum(counts), 2)
    return rows.assign(**{name: rng.permutation(np.repeat(codes, counts))})


@pytest.mark.parametrize(
    ("name", "codes", "counts", "expected"),
    [
        ("split", [0, 1, 2], [41, 10, 49], [41, 10, 49]),
        ("partition", [0.0, 1.0, 2.0], [20, 10, 70], [20, 10, 70]),
        ("set", [1, 2, 3], [60, 20, 20], [60, 20, 20]),
        ("is_training_image", [1, 0], [40, 60], [32, 8, 60]),
        ("isTest", [False, True], [40, 60], [32, 8, 60]),
        ("is_valid", ["no", "yes"], [80, 20], [64, 16, 20]),
    ],
)
def test_codes_for_splits_are_read_where_they_are_plain(name, codes, counts, expected, rng):
    data = from_table(with_split(rng, name, codes, counts), **ROLES, split=name)
    assert sizes(data) == pytest.approx(expected, abs=1)
    assert len(data["test"]) == expected[2]


@pytest.mark.parametrize(
    ("name", "codes", "counts"),
    [
        ("split", [0, 1, 2], [34, 33, 33]),
        ("fold", [0, 1, 2], [45, 25, 30]),
        ("split", [0, 1, 2], [10, 20, 70]),
        ("split", [1, 2, 3], [70, 20, 10]),
        ("split", [0, 1], [80, 20]),
        ("train_test", [0, 1], [80, 20]),
        ("not_train", [0, 1], [80, 20]),
    ],
)
def test_codes_in_doubt_get_a_line_that_converts_them(name, codes, counts, rng):
    with pytest.raises(CbmlibError, match=r"train, val or test.*\.replace\("):
        from_table(with_split(rng, name, codes, counts), **ROLES, split=name)


def test_a_blank_among_codes_is_the_line_to_mend(rng):
    rows = with_split(rng, "split", [0, 1, 2, np.nan], [40, 10, 49, 1])
    with pytest.raises(CbmlibError, match=r"has a blank under 'split'.*remove that line"):
        from_table(rows, **ROLES, split="split")
