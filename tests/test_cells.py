"""Spellings, lists, ticks and words for a blank, beside the ordinary cells that resemble them."""

import json
from functools import partial
from itertools import permutations

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

from cbmlib import CbmlibError
from cbmlib.data import from_table
from cbmlib.measures.arrays import ConceptStates

pytestmark = pytest.mark.filterwarnings("ignore::cbmlib.errors.Note")
ROWS = 96
ROLES = {"label": "use", "concepts": "ripe", "features": "f?", "no_group": True}
SIGNS = ["dented", "split", "waxy"]


def table(**columns):
    cells = {"use": [*"ab"], "ripe": [0, 0, 1, 1], **columns}
    rows = {
        name: [values[row % len(values)] for row in range(ROWS)] for name, values in cells.items()
    }
    return pd.DataFrame({"f0": np.arange(ROWS) / 8, **rows})


def in_order(data):
    """Return x, c and the classes of all rows, in the table's order, which f0 tells."""
    x, c, y = (np.concatenate([getattr(s, part) for s in data.splits.values()]) for part in "xcy")
    order = x[:, 0].argsort()
    return x[order], c[order], list(np.array(data.class_names)[y[order]])


@pytest.mark.parametrize("column", ["use", "ripe", "f1"])
def test_common_spellings_that_differ_in_case_are_the_users_to_judge(column):
    rows = table(**{column: ["AA", "Aa", "aa", "BB", "AA ", "Aa."]})
    with pytest.raises(CbmlibError, match=r"'AA' and 'Aa' and 'aa'.*--letter-case keep"):
        from_table(rows, **ROLES)
    for letter_case, states in (("keep", [0, 1, 2, 3, 0, 1]), ("ignore", [0, 0, 0, 1, 0, 0])):
        x, c, y = in_order(from_table(rows, **ROLES, letter_case=letter_case))
        read = {"use": np.array(y), "ripe": c.argmax(1), "f1": (x @ [0, *range(1, x.shape[1])])}
        assert list(pd.factorize(read[column])[0]) == states * (ROWS // 6)


def test_the_measures_keep_common_spellings_apart_too():
    concepts = table(gene=["AA", "Aa", "aa"], ripe=["yes", "Yes", "no"], colour=["red", "green"])
    concepts.loc[0, "colour"] = "Red"
    codes = ConceptStates.of(concepts[["gene", "ripe", "colour"]], ROWS).codes
    assert list(codes.max(0) + 1) == [3, 2, 2]


def test_a_rare_spelling_and_any_yes_or_no_still_merge():
    rows = table(use=["red", "green"], ripe=["yes", "Yes", "no", "NO"], f1=["true", "True", "no"])
    rows.loc[[0, 2, 4], "use"] = "Red"
    data = from_table(rows, **ROLES)
    assert data.class_names == ["green", "red"] and data.concept_names == ["ripe"]
    assert "'Red' and 'red'" in " ".join(data.notes)


def test_parquets_class_names_are_used(tmp_path):
    def classes(*names):
        return {"_type": "ClassLabel", "names": names}

    features = {"use": classes("wait", "eat"), "ripe": classes("yes", "no")}
    features["signs"] = {"_type": "List", "feature": classes(*SIGNS)}
    rows = table(use=[0, 1], ripe=[0, 1, -1], signs=[[0], [2], [1]])
    rows["signs"] = [[0, 2], [], [1]] * (ROWS // 3)
    stored = pa.Table.from_pandas(rows).replace_schema_metadata(
        {"huggingface": json.dumps({"info": {"features": features}})}
    )
    parquet.write_table(stored, tmp_path / "rows.parquet")
    for source in (tmp_path / "rows.parquet", stored):
        data = from_table(source, **ROLES | {"concepts": "ripe,signs"})
        _, c, y = in_order(data)
        assert y[:2] == ["wait", "eat"] and data.concept_names == ["ripe", *SIGNS]
        assert np.array_equal(c[:3], [[1, 1, 0, 1], [0, 0, 0, 0], [np.nan, 0, 1, 0]], True)


@pytest.mark.parametrize("mark", ["&", " + ", " and ", "/", "-", "_", " ", ":"])
@pytest.mark.parametrize("in_any_order", [False, True])
def test_findings_are_parted_whatever_joins_them(mark, in_any_order):
    lists = [signs for count in (1, 2, 3) for signs in permutations(SIGNS, count)]
    lists = [signs for signs in lists if in_any_order or list(signs) == sorted(signs)]
    data = from_table(table(ripe=[*map(mark.join, lists)]), **ROLES)
    assert data.concept_names == SIGNS
    expected = [[sign in signs for sign in SIGNS] for signs in lists]
    assert np.array_equal(in_order(data)[1][: len(lists)], expected)


def test_a_list_of_findings_may_be_unknown_and_has_one_separator():
    rows = table(ripe=["dented", "waxy", "dented&waxy", "not assessed", "-"])
    expected = [[1, 0], [0, 1], [1, 1], [np.nan] * 2, [0, 0]]
    assert np.array_equal(in_order(from_table(rows, **ROLES))[1][:5], expected, equal_nan=True)
    with pytest.raises(CbmlibError, match="both by ',' and by ' and '"):
        from_table(table(ripe=[*SIGNS, "dented and waxy", "waxy, dented"]), **ROLES)


@pytest.mark.parametrize(
    "states",
    [
        ["low", "low-medium", "medium", "medium-high", "high"],
        ["blue", "green", "blue-green", "red"],
        ["blue", "light blue", "dark blue", "red", "light red", "dark red"],
        ["smoker", "non-smoker", "ex-smoker"],
        [f"{a}-{b}" for a in ("left", "right") for b in ("upper", "middle", "lower")],
        ["head & neck", "chest", "head"],
        ["A+", "A-", "B+", "AB+"],
        ["3", "4", "3+4", "4+3"],
        ["available", "not available"],
        ["good", "bad", "unknown"],
        ["x", "-"],
        ["(0, 10]", "(10, 20]", "(20, 30]"],
    ],
    ids="/".join,
)
def test_a_categorys_name_is_not_taken_apart_or_for_a_blank(states):
    data = from_table(table(ripe=states), **ROLES)
    assert sorted(data.concept_names) == sorted(f"ripe={state}" for state in states)


@pytest.mark.parametrize("word", ["not applicable", "[Not Available]", "Unknown", "n.a.", "-", "."])
def test_words_for_a_blank_among_numbers_or_yes_and_no(word):
    rows = table(ripe=["yes", "no", word], grade=[1, 2, 3, word], f1=[5, 5, 5, word, 9])
    data = from_table(rows, **ROLES | {"concepts": "ripe,grade"}, blank="no")
    x, c, _ = in_order(data)
    assert data.concept_names == ["ripe", "grade=1", "grade=2", "grade=3"]
    assert np.array_equal(np.isnan(c[:, :2]), rows[["ripe", "grade"]] == word)
    assert list(x[:5, 1]) == [5, 5, 5, 5, 9]


@pytest.mark.parametrize("word", ["unknown", "-"])
def test_a_word_for_a_blank_is_no_class_beside_yes_and_no(word):
    rows = table(use=["yes", "no", word])
    with pytest.raises(CbmlibError, match=f"'{word}'.*--blank unknown"):
        from_table(rows, **ROLES)
    data = from_table(rows, **ROLES, blank="unknown")
    assert in_order(data)[2] == ["yes", "no"] * (ROWS // 3)
    assert word in from_table(table(use=["eat", "wait", word]), **ROLES).class_names


@pytest.mark.parametrize(
    "record",
    [
        lambda signs: {"choices": signs},
        lambda signs: [{"id": "k7", "type": "choices", "value": {"choices": signs}}],
        lambda signs: [{"start": 0, "text": "a private remark", "labels": [s]} for s in signs],
        lambda signs: {sign: int(sign in signs) for sign in SIGNS},
    ],
    ids=["choices", "a result", "spans", "flags"],
)
def test_json_gives_its_answers_and_nothing_else(record):
    cells = [json.dumps(record(signs)) for signs in (SIGNS[:2], SIGNS[2:])]
    data = from_table(table(ripe=cells), **ROLES)
    assert data.concept_names == SIGNS
    assert np.array_equal(in_order(data)[1][:2], [[1, 1, 0], [0, 0, 1]])


def test_a_word_that_may_be_a_value_is_no_blank():
    with pytest.raises(CbmlibError, match=r"'trace'.*empty the unknown"):
        from_table(table(f1=[5, 7, "trace"]), **ROLES)


@pytest.mark.parametrize(
    ("tick", "no_tick"), [("X", None), ("yes", "no"), ("☑", ""), ("x", "0"), ("x", "-"), (1, -1)]
)
def test_a_class_may_be_a_tick_in_one_of_several_columns(tick, no_tick):
    ticks = {name: [tick if name == ticked else no_tick for ticked in "ABC"] for name in "ABC"}
    rows, roles = table(**ticks), ROLES | {"label": "A,B,C"}
    assert in_order(from_table(rows, **roles))[2] == [*"ABC"] * (ROWS // 3)
    rows.loc[3, "A"] = no_tick
    with pytest.raises(CbmlibError, match=r"Line 4 .*--blank unknown"):
        from_table(rows, **roles)
    assert len(from_table(rows, **roles, blank="unknown").lines) == ROWS - 1
    rows.loc[4, "A"] = tick
    with pytest.raises(CbmlibError, match="Line 5 ticks several"):
        from_table(rows, **roles)


def test_a_class_that_only_training_has_gets_a_note():
    parts = {"train": table(use=["a", "b", "undecided"])[:60], "val": table()[60:80]}
    notes = from_table(parts | {"test": table()[80:]}, **ROLES).notes
    assert "['undecided'] are only in training" in " ".join(notes)
    assert not from_table(table(), **ROLES).notes


@pytest.mark.parametrize("use", [[0, 1], ["a", "b"]])
@pytest.mark.parametrize("columns", [("2", "3", "1"), ("use", "ripe", "f0"), ("0", "1", "*")])
def test_a_file_without_a_header_says_so(use, columns, tmp_path):
    table(use=use)[1:].to_csv(tmp_path / "rows.data", header=False, index=False)
    with pytest.raises(CbmlibError, match="has no header"):
        from_table(tmp_path / "rows.data", *columns[:2], features=columns[2])


def test_aligned_columns_get_a_header_by_the_line_that_their_refusal_gives(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table().to_string("rows", header=False, index=False, col_space=8)
    with pytest.raises(CbmlibError, match="no header") as refusal:
        from_table("rows", "2", "3", features="1")
    exec(str(refusal.value).split("in Python: ")[1], {"pandas": pd, "path": "rows"})
    assert np.array_equal(pd.read_csv("table.csv"), table())


def test_numbers_may_be_a_headers_names(tmp_path):
    table(use=[0, 1]).set_axis(range(3), axis=1).to_csv(tmp_path / "rows.csv")
    assert len(from_table(tmp_path / "rows.csv", "1", "2", features="0").lines) == ROWS


@pytest.mark.parametrize("on", ["item", None])
def test_a_table_in_long_form_is_pivoted_by_the_line_that_its_refusal_gives(
    on, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    items = table().assign(item=range(ROWS))
    wide = table(dented=[0, 1, 1], split=[1, 0])[["dented", "split"]].assign(item=range(ROWS))
    wide.melt("item", var_name="sign", value_name="is_present").to_csv("long.csv", index=False)
    with pytest.raises(CbmlibError, match="Pivot it") as refusal:
        from_table(items, "use", "is_present", features="f0", join="long.csv", on=on)
    exec(str(refusal.value).split("in Python: ")[1], {"pandas": pd, "path": "long.csv"})
    data = from_table(items, "use", "dented,split", features="f0", join="wide.csv", on="item")
    assert np.array_equal(in_order(data)[1], wide[["dented", "split"]])


def write_arff(rows, path):
    header = "% fruit\n@RELATION fruit\n@attribute f0 numeric\n@attribute use {a,b}\n"
    body = rows.to_csv(header=False, index=False)
    path.write_text(f"{header}@attribute ripe {{0,1}}\n@data\n{body}")


@pytest.mark.parametrize(
    ("write", "name", "kind"),
    [
        (write_arff, "rows.arff", "ARFF"),
        (pd.DataFrame.to_stata, "rows.dta", "Stata"),
        (pd.DataFrame.to_feather, "rows.feather", "Feather"),
        (pd.DataFrame.to_csv, "rows.csv.xz", "xz"),
        (pd.DataFrame.to_csv, "rows.csv.zip", "zip"),
        (lambda rows, path: rows.to_xml(path, parser="etree"), "rows.xml", "XML"),
        *(
            (partial(pd.DataFrame.to_json, orient=orient, indent=indent), "rows.json", "one JSON")
            for orient, indent in (("columns", 0), ("index", 2), ("split", 0), ("table", 2))
        ),
    ],
)
def test_a_foreign_table_is_converted_by_the_line_that_its_refusal_gives(
    write, name, kind, tmp_path, monkeypatch
):
    import scipy.io.arff

    monkeypatch.chdir(tmp_path)
    write(table(), tmp_path / name)
    with pytest.raises(CbmlibError, match=kind) as refusal:
        from_table(name, **ROLES)
    exec(str(refusal.value).split("in Python: ")[1], {"pandas": pd, "scipy": scipy, "path": name})
    assert in_order(from_table("table.csv", **ROLES))[2] == list(table()["use"])


def test_an_arrow_table_keeps_its_names_and_values():
    data = from_table(pa.Table.from_pandas(table()), **ROLES)
    _, c, y = in_order(data)
    assert data.concept_names == ["ripe"]
    assert list(c[:, 0]) == list(table()["ripe"]) and y == list(table()["use"])


@pytest.mark.parametrize("thousand", ["1,000", "1.000"])
def test_a_thousand_is_not_merged_with_one(thousand):
    rows = pd.DataFrame({"x": range(60), "c": [0, 1] * 30, "dose": ["1", "10", thousand] * 20})
    with pytest.raises(CbmlibError, match="as 1 or as 1000"):
        from_table(rows, "dose", "c", features="x")
    rows["dose"] = ["0.000", "2.000", thousand] * 20
    assert from_table(rows, "dose", "c", features="x").class_names == ["0", "1", "2"]


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ('{"a": 1}\n[{"a": 2}, {"a": 3}]\n{"a": 4}', "Line 2 .* is no JSON object"),
        ('{"a": 1}\n\n{"a": }', "Line 3 .* is not JSON"),
        ('[\n{"a": 1},\n{"a": 2},\n{"a": }\n]', "Line 4 .* is not JSON"),
    ],
)
def test_a_faulty_line_of_json_is_named(text, fault, tmp_path):
    (tmp_path / "rows.json").write_text(text)
    with pytest.raises(CbmlibError, match=fault):
        from_table(tmp_path / "rows.json", **ROLES)
