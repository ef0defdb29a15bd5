"""A wildcard passes over counters, ids and names, and a model's folder lists no people."""

import io
import uuid
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from cbmlib import CbmlibError
from cbmlib.data import from_table

pytestmark = pytest.mark.filterwarnings("ignore::cbmlib.errors.Note")
ROWS = 400
ROW = np.arange(ROWS)
RNG = np.random.default_rng(0)
SURNAMES = ["Okoro", "Lindqvist", "Tanabe", "Moreau", "Varga", "Quispe", "Haddad", "O'Neill"]
USUAL = [f"{a} {b}" for a, b in product(["Anna", "José", "Priya", "Ngozi", "Tom"], SURNAMES)]
UNUSUAL = [f"{a} {b}" for a, b in product(["Yeva", "Tiril", "Oyelaran", "Zdenko", "Bao"], SURNAMES)]


def cycled(values):
    return np.resize(values, ROWS)


def table(**columns):
    x = np.random.default_rng(1).normal(size=(ROWS, 2)).round(3)
    ripe = x[:, 0] > 0
    use = np.where(ripe, "eat", "wait")
    return pd.DataFrame({"x0": x[:, 0], "x1": x[:, 1], "ripe": ripe, "use": use, **columns})


def features_of(rows, pattern="*"):
    data = from_table(rows, "use", "ripe", features=pattern, no_group=True)
    return [column.name for column in data.layout.features], " ".join(data.notes)


IDENTIFIERS = [
    ("X", ROW + 1),
    ("X", ROW + 1.0),
    ("X", ROW[::-1]),
    ("X", RNG.permutation(ROWS) + 5000),
    ("X", np.sort(RNG.choice(3 * ROWS, ROWS, replace=False))),
    ("X", np.r_[0:300, 0:100]),
    ("X", 10**9 + np.cumsum(RNG.integers(1, 1000, ROWS))),
    ("X", ["NA", *map(str, ROW[1:])]),
    ("X", np.sort(np.r_[ROW[:-3], 5, 9, 11]) * 2),
    ("X", ROW // 4 + 1),
    ("X", RNG.permutation(ROW // 4)),
    ("policy_number", RNG.choice(10**8, ROWS, replace=False)),
    ("tag", [f"{a}-{b}-{a + b}" for a, b in RNG.integers(100, 999, (ROWS, 2))]),
    ("person", cycled([a + b for a, b in product("王李张刘", "伟芳娜敏")])),
    ("record", RNG.choice(10**8, ROWS, replace=False)),
    ("patient_id", ROW % 6),
    ("PatientID", RNG.choice(10**8, ROWS, replace=False)),
    ("subject_id", cycled(RNG.choice(10**6, 50))),
    ("Sample code number", RNG.choice(10**7, ROWS)),
    ("patient", cycled([f"P{n}" for n in range(40)])),
    ("tag", [f"AB-{n}" for n in RNG.choice(10**6, ROWS)]),
    ("tag", [f"{n:09}" for n in RNG.choice(10**6, ROWS)]),
    ("tag", [str(uuid.UUID(bytes=RNG.bytes(16))) for _ in ROW]),
    ("tag", cycled(USUAL)),
    ("tag", cycled([name.lower() for name in USUAL[::4]])),
    ("tag", cycled([", ".join(name.split()[::-1]) for name in USUAL])),
    ("tag", cycled(UNUSUAL)),
    ("tag", cycled([name.upper().replace(" ", "^") for name in UNUSUAL])),
    ("tag", cycled([f"Dr. {name}" for name in SURNAMES])),
    ("tag", cycled([f"{name}@example.org" for name in SURNAMES])),
    ("Last name", cycled(SURNAMES)),
    ("seen_by", cycled(UNUSUAL[:6])),
]
MEASUREMENTS = [
    ("income", RNG.choice(np.arange(20_000, 90_000), ROWS, replace=False)),
    ("income", np.sort(RNG.choice(np.arange(20_000, 90_000), ROWS, replace=False))),
    ("grams", RNG.choice(np.arange(2500, 4000), ROWS, replace=False)),
    ("dose", np.linspace(0, 1, ROWS)),
    ("age", np.sort(RNG.integers(18, 90, ROWS))),
    ("sample", RNG.integers(1, 200, ROWS)),
    ("hour", ROW % 24),
    ("lipid", RNG.integers(100, 300, ROWS)),
    ("body_mass_index", RNG.integers(15, 45, ROWS)),
    ("patient_age", RNG.integers(18, 90, ROWS)),
    ("visit_number", RNG.integers(1, 15, ROWS)),
    ("pipe_id", RNG.random(ROWS)),
    ("site_id", RNG.integers(4, size=ROWS)),
    ("diagnosis", cycled([f"E{n}" for n in range(100, 130)])),
    ("drug_name", cycled([f"{letter}amycin".title() for letter in "abcdefghijklmno"])),
    ("subject", cycled([f"{letter}ology" for letter in "abcdefghijklmno"])),
    ("city", cycled(["San Diego", "San Jose", "Santa Clara", "St Paul", "New York"])),
    ("shade", cycled([f"{a} {b}" for a, b in product(["Light", "Dark"], ["Red", "Blue", "Tan"])])),
    ("year", 1600 + ROW),
    ("weight_kg", RNG.permutation(ROWS) + 300),
    ("timestamp", 10**9 + np.cumsum(RNG.integers(1, 1000, ROWS))),
    ("X", RNG.integers(1, 80, ROWS)),
    ("breed", cycled(UNUSUAL)),
    ("tag", cycled([f"{name} Hospital" for name in UNUSUAL])),
    ("owner", cycled([f"{n} Owner" for n in ("First", "Second", "Third", "Fourth", "Fifth")])),
    ("owner", cycled(["private", "company", "state"])),
]


@pytest.mark.parametrize(("name", "cells"), IDENTIFIERS)
def test_a_wildcard_passes_over_an_identifier(name, cells):
    rows = table(**{name: cells})
    for pattern in ("*", f"x?,{name[:-1]}*"):
        names, notes = features_of(rows, pattern)
        assert names == ["x0", "x1"] and f"passed over {name!r}" in notes


@pytest.mark.parametrize(("name", "cells"), MEASUREMENTS)
def test_a_wildcard_takes_a_measurement_or_a_category(name, cells):
    assert features_of(table(**{name: cells}))[0] == ["x0", "x1", name]


def test_shuffled_numbers_with_gaps_are_ids_if_they_were_dealt_out_by_class():
    rows = table()
    places = rows["use"].rank(method="first").astype(int) - 1
    numbers = 1000 + np.cumsum(RNG.integers(1, 6, ROWS))
    assert features_of(rows.assign(X=numbers[places]))[0] == ["x0", "x1"]
    turnover = (1e7 * rows["x0"] + ROW).astype(
        int
    )  # it decides the class, but has no reason to tie
    assert features_of(rows.assign(X=turnover))[0] == ["x0", "x1", "X"]


def test_naming_a_column_takes_it():
    rows = table(row=ROW, patient_id=3 * ROW)
    for pattern in ("*,row", "x*,ROW", ["x0", "x1", "row"]):
        assert features_of(rows, pattern)[0] == ["x0", "x1", "row"]
    with pytest.raises(CbmlibError, match=r"No column is left.*'patient_id'.*name it"):
        features_of(rows, "pat*")


def test_a_counter_may_start_again_in_each_file(tmp_path):
    for split, rows in (("train", slice(40)), ("val", slice(40, 50)), ("test", slice(50, 60))):
        part = table()[rows]
        part.assign(n=range(len(part))).to_csv(tmp_path / f"{split}.csv", index=False)
    assert features_of(tmp_path)[0] == ["x0", "x1"]


def test_a_wildcard_for_concepts_passes_over_names_and_not_over_findings():
    signs = ["Edema", "Mass", "Nodule", "Hernia", "Fibrosis"]
    listed = [", ".join(np.compress(row, signs)) for row in RNG.integers(2, size=(ROWS, 5))]
    rows = table(doctor=cycled(USUAL), signs=listed)[:200]
    data = from_table(rows, "use", "*", features="x?", no_group=True)
    assert data.concept_names == ["ripe", *sorted(signs)]


@pytest.mark.parametrize("names", [USUAL, [name.lower() for name in UNUSUAL]])
def test_a_named_column_of_people_is_still_read_row_by_row(names):
    rows = table(tag=cycled(names))
    data = from_table(rows, "use", "ripe", features="x0,tag", no_group=True)
    marks = data.inputs(rows.assign(tag=rows["tag"].str.upper()))[:, 1:]
    assert np.array_equal(
        marks @ marks.T, rows["tag"].to_numpy()[:, None] == rows["tag"].to_numpy()
    )
    assert not data.inputs(rows[:1].assign(tag="Someone Else"))[0, 1:].any()
    assert "okoro" not in str(data.layout).lower()


def test_a_few_names_that_pass_for_a_category_are_not_kept_either():
    rows = table(gp=cycled(SURNAMES))
    data = from_table(rows, "use", "ripe", features="*")
    assert not [name for name in SURNAMES if name in str([data.layout, data.notes])]
    assert np.array_equal(data.inputs(rows)[:, 2:], pd.get_dummies(rows["gp"]))


@pytest.mark.slow
@pytest.mark.parametrize(
    "roles",
    [
        ["--concepts=ripe", "--features=*", "--no-group"],
        ["--concepts=ripe", "--features=x?,person,mail", "--no-group"],
        ["--concepts=ripe,person", "--features=x?", "--no-group"],
        ["--concepts=ripe", "--features=x?", "--group=person"],
    ],
    ids=["a wildcard", "features", "a concept", "the group"],
)
@pytest.mark.usefixtures("brief_audits")
def test_a_models_folder_lists_no_people(cli, roles, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = table(person=cycled(USUAL), mail=cycled([f"{name}@example.org" for name in SURNAMES]))
    rows.loc[0, "person"] = USUAL[0].upper()  # a slip, which a note tells of
    rows.to_csv("rows.csv", index=False)
    brief = ["--model=joint-cbm", "--setting=epochs=1", "--no-by-concept"]
    assert cli("train", "rows.csv", "--label=use", *roles, *brief, "--out=run")[0] == 0
    for path in Path("run").iterdir():
        content = path.read_bytes().lower()
        assert not [name for name in SURNAMES if name.lower().encode() in content], path
    if "--concepts=ripe,person" in roles:
        printed = cli("predict", "run", "rows.csv", f"--set=person={USUAL[3]}")[1]
        states = pd.read_csv(io.StringIO(printed.out)).filter(like="concept person=")
        assert sorted(states.mean()) == [0] * 39 + [1]
