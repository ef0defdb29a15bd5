"""`cbmlib audit`, `train` and `predict`, as a user runs them."""

import io
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import timm
from layouts import write_nih
from safetensors.torch import save_file
from scipy.stats import binomtest

import cbmlib
from cbmlib.cli.training_report import as_share
from cbmlib.measures import Sample
from cbmlib.tables.splitting import SHARES, dealt

ROLES = ["--label", "use", "--concepts", "ripe,colour"]
MODEL = ["--model", "cem"]
BRIEF = ["--setting", "epochs=20", "--setting", "hidden=()", "--no-by-concept"]
TRAIN = ["train", "fruit.csv", *ROLES, *MODEL, "--out", "run"]
AUDIT = ["audit", "fruit.csv", *ROLES, "--representation", "x_l*"]
STORED = Path(__file__).parent / "stored" / "folder-version-1"


def fruit(rows=400):
    """The label is ripe and red, or not. The features differ in scale by nine orders."""
    rng = np.random.default_rng(0)
    ripe, colour = rng.integers(2, size=rows), rng.integers(3, size=rows)
    return pd.DataFrame(
        {
            "use": np.where(ripe & (colour == 2), "=eat", np.where(ripe, "cook", "<b>wait")),
            "ripe": np.where(np.arange(rows) % 10, np.array(["no", "yes"])[ripe], ""),
            "colour": np.array(["green", "yellow", "red"])[colour],
            "x_small": 1e-4 * (ripe + rng.normal(0, 0.1, rows)),
            "x_large": 1e14 + 1e5 * (colour + rng.normal(0, 0.1, rows)),
            "x_noise": 1e3 * rng.normal(size=rows),
            "x_site": rng.choice(["north", "south"], rows),
            "tree": np.arange(rows) // 4,
        }
    )


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fruit().to_csv("fruit.csv", index=False)
    return "fruit.csv"


def output(cli, *arguments):
    code, printed = cli(*arguments)
    assert code == 0
    return printed.out


def predictions(cli, *arguments):
    return pd.read_csv(io.StringIO(output(cli, "predict", *arguments)))


@pytest.mark.slow
@pytest.mark.usefixtures("brief_audits")
def test_a_table_and_an_npz_file_give_the_librarys_audit(cli, table):
    rows = pd.read_csv(table)
    c, r = rows[["ripe", "colour"]], rows[["x_small", "x_large"]]
    expected = cbmlib.audit(c, rows["use"], r, groups=rows["tree"]).to_dict()
    arrays = {"concepts": c.fillna(""), "labels": rows["use"], "groups": rows["tree"]}
    np.savez("a.npz", representation=r, **{n: np.array(a, str) for n, a in arrays.items()})

    options = [*ROLES, "--representation", "X_[sl][ma]*", "--group", "tree", "--html", "r.html"]
    found = json.loads(output(cli, "audit", table, *options, "--json"))
    assert found["ceiling"] == pytest.approx(expected["ceiling"], abs=0.01)
    assert (found["rows"], found["groups"], found["blank_concepts"]) == (400, 100, 40)
    assert "Leakage audit of fruit.csv" in Path("r.html").read_text("utf-8")
    from_npz = json.loads(output(cli, "audit", "a.npz", "--json"))
    assert from_npz == found | {"notes": expected["notes"], "advice": from_npz["advice"]}
    assert "--probabilities" in found["advice"] and "--" not in from_npz["advice"]


@pytest.mark.slow
@pytest.mark.usefixtures("brief_audits")
def test_columns_are_given_to_concepts_by_a_template(cli, table):
    rows = fruit().rename(columns={"x_small": "p ripe", "x_large": "p colour"})
    rows.assign(use=rows["use"].mask(rows.index % 9 == 0, "cook")).to_csv(table)  # leaves room
    options = [*ROLES, "--representation", "p *,x_noise", "--aligned", "p {}", "--json"]
    options += ["--features", "x_noise", "--estimator", "matrix"]
    found = json.loads(output(cli, "audit", table, *options))
    assert list(found["localization"]) == list(found["by_concept"]) == ["ripe", "colour"]
    assert found["localization"]["ripe"]["left"]["estimate"] > 0.3
    assert abs(found["sufficiency"]["left"]["estimate"]) < 0.02


@pytest.mark.slow
def test_train_then_predict_with_interventions(cli, table):
    options = [*ROLES, "--features", "x_*", "--group", "tree", "--model", "independent-cbm"]
    found = json.loads(output(cli, "train", table, *options, *BRIEF, "--out", "run", "--json"))
    assert found == json.loads(Path("run/metrics.json").read_text())
    assert found["task_accuracy"] > 0.9 > found["baselines"]["majority"]["task_accuracy"]
    assert found["intervened_accuracy"] > 0.9 and found["blank_concepts"] == 40
    assert "Majority answer" in Path("run/audit.html").read_text("utf-8")
    rows, splits = fruit(), pd.read_csv("run/splits.csv")["split"]
    assert (splits.groupby(rows["tree"]).nunique() == 1).all()

    rows.iloc[:, ::-1].drop(columns=["use", "colour"]).to_csv("new.csv", sep=";", decimal=",")
    plain = predictions(cli, "run", "new.csv", "--keep", "tree")
    right = plain["prediction"].str.lstrip("'") == rows["use"]
    assert right[splits == "test"].mean() == pytest.approx(found["task_accuracy"])
    assert "'=eat" in set(plain["prediction"]) and list(plain["tree"]) == list(rows["tree"])
    assert set(plain.loc[rows["use"] == "<b>wait", "reason 1"]) == {"ripe"}
    assert set(plain.loc[rows["use"] == "<b>wait", "state 1"]) == {"no"}
    by_colour = plain["reason 2"] == "colour"
    assert (plain["state 2"] == rows["colour"])[by_colour].mean() > 0.9
    test = rows[splits == "test"]
    assert found["by_concept"]["colour"]["majority"] == test["colour"].value_counts().max() / len(
        test
    )

    fixed = predictions(cli, "run", "new.csv", "--set", "Ripe=YES", "--set", "colour=red")
    assert set(fixed["prediction"]) == {"'=eat"} and set(fixed["concept colour=green"]) == {0}
    printed = cli("predict", "run", "new.csv", "--use-concepts")[1]
    intervened = pd.read_csv(io.StringIO(printed.out))
    changed = (intervened["prediction"] != plain["prediction"]).sum()
    assert f"The interventions changed {changed} of 400" in printed.err
    known = rows["ripe"].map({"yes": 1.0, "no": 0.0})
    assert list(intervened["concept ripe"]) == list(known.fillna(plain["concept ripe"]))


@pytest.mark.slow
def test_images_are_found_from_the_tables_folder(cli, tmp_path):
    path, weights = write_nih(tmp_path), tmp_path / "weights.safetensors"
    save_file(timm.create_model("resnet18", num_classes=0).state_dict(), weights)
    roles = ["--label", "no finding", "--concepts", "Mass,Nodule", "--image", "image"]
    images = ["--image-size", "32", "--weights", weights, "--group", "patient_id"]
    assert "not measured" in output(
        cli, "train", path, *roles, *MODEL, *images, *BRIEF, "--out", tmp_path / "run"
    )

    assert "--weights" in cli("predict", tmp_path / "run", path)[0]
    found = predictions(cli, tmp_path / "run", path, "--weights", weights)
    assert list(found["image"]) == list(pd.read_csv(path)["image"])


@pytest.mark.slow
def test_a_split_column_is_followed_and_a_folder_replaced_only_when_asked(cli, table):
    fruit().assign(part=np.where(np.arange(400) < 360, "Training", "test")).to_csv(table)
    arguments = [*TRAIN, "--features", "*", "--split", "part"]
    Path("run").mkdir()
    Path("run/mine.txt").write_text("keep")
    assert "--overwrite" in cli(*arguments)[0]
    found = json.loads(
        output(cli, *arguments, *BRIEF, "--model", "cem+lint", "--overwrite", "--json")
    )
    assert found["rows"]["test"] == 40 and found["audit"] is None
    assert found["settings"]["lint_weight"] == 5 and Path("run/mine.txt").read_text() == "keep"
    features = json.loads(Path("run/layout.json").read_text())["features"]
    assert [f["name"] for f in features] == ["x_small", "x_large", "x_noise", "x_site"]
    assert "passed over 'tree'" in " ".join(found["notes"])  # it numbers groups of rows


def test_a_few_groups_that_mix_many_classes_still_fill_every_split():
    rng = np.random.default_rng(0)
    for seed in range(20):
        names = dealt(rng.integers(20, size=1200), np.arange(1200) % 10, SHARES, seed)
        assert 0.1 <= (names == "test").mean() <= 0.3


@pytest.mark.parametrize("folder", sorted(STORED.parent.glob("folder-*")), ids=lambda f: f.name)
def test_a_stored_folder_still_predicts(cli, folder):
    found = predictions(cli, folder, folder / "rows.csv", "--set", "colour=red")
    expected = pd.read_csv(folder / "predictions.csv")
    # The release that stored it listed reasons for and against together.
    answers = expected.filter(regex="^(?!reason|state|contribution)")
    pd.testing.assert_frame_equal(found[answers.columns], answers, atol=1e-4)


def test_a_stored_chain_cbm_gives_its_what_ifs_with_the_changelogs_options(cli):
    folder = STORED.with_name("folder-version-2-chain-cbm")
    options = ["--what-if", "ripe=no", "--own-answer", "--keep-residual", "0.25"]
    found = predictions(cli, folder, folder / "rows.csv", *options)
    expected = pd.read_csv(folder / "what-ifs.csv").filter(regex="what-if|residual")
    pd.testing.assert_frame_equal(found[expected.columns], expected, atol=1e-4)


def test_a_newer_or_damaged_layout_is_named(cli, tmp_path):
    layout = Path(shutil.copytree(STORED, tmp_path / "copy")) / "layout.json"
    layout.write_text(layout.read_text().replace('version": 1', 'version": 99'))
    assert "newer cbmlib" in cli("predict", layout.parent, STORED / "rows.csv")[0]
    layout.write_text("{")
    assert "damaged" in cli("predict", layout.parent, STORED / "rows.csv")[0]


def refusal(cli, *arguments):
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    code, printed = cli(*arguments)
    assert isinstance(code, str) and "\n" not in code and not printed.out
    assert {path: path.read_bytes() for path in Path().rglob("*")} == before
    return code


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda rows: rows[:20], "20 rows are too few"),
        (lambda rows: rows.assign(use="eat"), "single class"),
        (lambda rows: rows.assign(use=rows["x_noise"]), "regression is out of scope"),
        (lambda rows: rows.assign(x_large=np.inf), "finite number"),
        (
            lambda rows: rows.assign(
                x_large=rows["x_large"].astype(str).mask(rows.index == 7, "?!")
            ),
            "Line 9",
        ),
        (lambda rows: rows.assign(ripe=""), "blank in every row"),
        (lambda rows: rows.assign(colour=rows.index), "too many for categories"),
        (lambda rows: rows.drop(columns="use"), "Unknown column 'use'"),
    ],
)
def test_a_bad_table_gets_one_line_and_leaves_nothing(cli, table, change, message):
    change(fruit()).to_csv(table, index=False)
    assert message in refusal(
        cli, "audit", table, *ROLES, "--representation", "x_l*", "--html", "r.html"
    )
    assert message in refusal(
        cli, "train", table, *ROLES, *MODEL, "--features", "x_l*", "--out", "new/run"
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"labels": np.arange(99) % 2}, "there are 99 labels"),
        ({"labels": np.array([{}, *range(99)])}, "object"),
        ({"labels": np.array(1)}, "single class"),
        ({"labels": np.array(["a", "b", np.nan, "a"] * 25)}, "NaN"),
        ({"representation": np.full(100, np.nan)}, "NaN"),
        ({"concepts": np.full(100, np.inf)}, "infinite"),
        ({"concepts": np.zeros((100, 0))}, "shape"),
        ({"concepts": None}, "no array named 'concepts'"),
        ({"group": np.arange(100)}, "'group', which the command does not know"),
    ],
)
def test_a_bad_npz_file_likewise(cli, table, change, message):
    arrays = dict.fromkeys(("concepts", "labels", "representation"), np.arange(100) % 2) | change
    np.savez("a.npz", **{name: array for name, array in arrays.items() if array is not None})
    assert message in refusal(cli, "audit", "a.npz", "--json", "--html", "r.html")
    Path("a.npz").write_bytes(Path("a.npz").read_bytes()[:-30])
    assert "cut short" in refusal(cli, "audit", "a.npz")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (TRAIN, "either --features"),
        ([*TRAIN, "--features", "x_*", "--image-size", "32"], "need --image"),
        ([*TRAIN, "--image", "x_site", "--image-size", "0"], "from 8 to 2048"),
        ([*TRAIN, "--features", "use"], "two roles"),
        ([*TRAIN, "--features", "r*"], "both take the column 'ripe'"),
        ([*TRAIN, "--features", "x_*", "--model", "cemm"], "Did you mean 'cem'"),
        ([*TRAIN, "--features", "x_*", "--setting", "epoch=1"], "Did you mean 'epochs'"),
        ([*TRAIN, "--features", "x_*", "--split", "tree"], "train, val or test"),
        ([*TRAIN, "--image", "x_site"], "Line 2 .* an image file"),
        (["train", STORED / "layout.json", *TRAIN[2:-1], STORED, "--overwrite"], "is the input"),
        (["audit", "fruit.csv"], "give --label"),
        (["audit", "absent.npz"], "no file"),
        (["audit", "absent.npz", "--sheet", "one"], "--sheet is for tables"),
        ([*AUDIT, "--html", "fruit.csv", "--overwrite"], "is the input"),
        ([*AUDIT, "--columns", "size=x_large"], "names no concept"),
        (["predict", ".", "fruit.csv"], "no layout.json"),
        (["predict", STORED, "fruit.csv", "--set", "colour=blue"], "one of"),
        (["predict", STORED, "fruit.csv", "--set", "size=1"], "one of the concepts"),
    ],
)
def test_a_mistaken_option_likewise(cli, table, arguments, message):
    assert re.search(message, refusal(cli, *arguments))


@pytest.mark.slow
@pytest.mark.parametrize("model", ["benign-cem", "chain-cbm", "mixcem", "filtered-black-box"])
@pytest.mark.usefixtures("brief_audits")
def test_the_scorecards_models_train_and_predict(cli, table, model):
    options = [*ROLES, "--features", "x_*", "--model", model, *BRIEF, "--out", "run", "--json"]
    scores = json.loads(output(cli, "train", table, *options))
    assert scores["task_accuracy"] > 0.9 and scores["audit"]
    assert set(predictions(cli, "run", table, "--set", "ripe=no")["prediction"]) >= {"<b>wait"}
    if model not in ("benign-cem", "chain-cbm"):
        assert "no named residual" in cli("predict", "run", table, "--no-residual")[0]
        return
    assert scores["residual_off_balanced_accuracy"] > 0.9
    found = predictions(cli, "run", table)
    found = found[found["doubt"].isna()]
    named = found.filter(regex=r"contribution \d").sum(axis=1)
    residual = found["contribution of the residual"]
    assert np.allclose(
        found["residual share"], residual.abs() / (residual.abs() + named.abs()), atol=1e-3
    )
    second, best = np.sort(found.filter(like="class "), 1)[:, -2:].T
    total = named + residual + found["contribution of the rest"]
    shown = second > 1e-30  # the others underflow
    assert shown.any() and np.allclose(total[shown], np.log(best[shown] / second[shown]), atol=0.02)
    alone = predictions(
        cli, "run", table, "--no-residual", "--set", "ripe=yes", "--set", "colour=red"
    )
    assert set(alone["prediction"]) == {"'=eat"} and not alone["residual share"].any()


@pytest.mark.slow
@pytest.mark.usefixtures("brief_audits")
def test_an_anchor_makes_a_black_box_follow_a_what_if(cli, table):
    output(
        cli,
        "train",
        table,
        *ROLES,
        "--features",
        "x_*",
        "--model",
        "black-box",
        *BRIEF,
        "--out",
        "run",
    )
    asked = ["run", table, "--what-if", "ripe=yes", "--what-if", "colour=red"]
    anchored, own = (predictions(cli, *asked, *more) for more in ([], ["--own-answer"]))
    assert (own["what-if prediction"] == own["prediction"]).mean() > 0.9
    assert (anchored["what-if prediction"] == "'=eat").mean() > 0.9
    assert (own["prediction"] == "'=eat").mean() < 0.3
    assert (*set(anchored["what-if answer"]), *set(own["what-if answer"])) == ("anchored", "own")
    assert np.allclose(anchored.filter(like="what-if class").sum(axis=1), 1, atol=1e-3)
    assert predictions(cli, *asked, "--anchored").equals(anchored)
    assert "needs a question" in cli("predict", "run", table, "--anchored")[0]


def test_an_older_folder_with_a_residual_stops_a_what_if_and_says_how_to_fit_an_anchor(cli):
    folder = STORED.with_name("folder-version-2-anchor")
    asked = [folder, folder / "rows.csv", "--what-if", "colour=red"]
    assert re.search("Train again.*fit_anchor", cli("predict", *asked)[0])
    assert set(predictions(cli, *asked, "--own-answer")["what-if answer"]) == {"own"}


@pytest.mark.slow
@pytest.mark.usefixtures("brief_audits")
def test_chain_cbm_updates_other_concepts_and_keeps_a_share(cli, table):
    rows = fruit().assign(
        soft=lambda rows: rows["ripe"], x_small=0.0
    )  # only one tells of the other
    rows.to_csv(table, index=False)
    roles = ["--label", "use", "--concepts", "ripe,soft,colour", "--features", "x_large,x_noise"]
    output(cli, "train", table, *roles, "--model", "chain-cbm", *BRIEF, "--out", "run")
    assert predictions(cli, "run", table)["concept soft"].between(0.1, 0.9).mean() > 0.9
    assert (predictions(cli, "run", table, "--set", "ripe=yes")["concept soft"] > 0.8).all()

    asked = ["run", table, "--what-if", "ripe=yes", "--what-if", "soft=yes"]
    asked += ["--what-if", "colour=red", "--set", "colour=green", "--own-answer"]
    asked += ["--keep-residual"]
    none, whole = (predictions(cli, *asked, share)["what-if probability"] for share in "01")
    assert none.nunique() == 1 < whole.nunique()  # with every concept set, only the residual varies
    assert "needs a question" in cli("predict", "run", table, "--keep-residual", "1")[0]


@pytest.mark.slow
@pytest.mark.usefixtures("brief_audits")
def test_a_rare_class_does_not_push_an_interval_past_100_percent(cli, table):
    rows = fruit()
    rows["part"] = np.repeat(["train", "val", "test"], [240, 60, 100])
    rare = rows.index[(rows["part"] == "test") & (rows["use"] == "=eat")]
    rows.loc[rare[0], "x_small"] = 0  # it looks unripe, and is the one mistake
    rows.drop(rare[4:]).to_csv(table, index=False)
    options = [*ROLES, "--features", "x_[sl][ma]*", "--split", "part", "--model", "hard-cbm"]
    printed = output(cli, "train", table, *options, *BRIEF, "--out", "run")
    found = json.loads(Path("run/metrics.json").read_text())
    assert found["balanced_accuracy"] < found["intervals"]["balanced_accuracy"][1] == 1
    assert max(map(float, re.findall(r"([\d.]+)%\]", printed))) == 100


@pytest.mark.parametrize(("groups", "units"), [(None, 8), (np.arange(8) // 2, 4)])
def test_a_perfect_score_on_a_few_rows_is_not_certain(groups, units):
    share = as_share(Sample(np.ones((2, 8)), groups))
    assert (share.low, share.high) == pytest.approx(binomtest(units, units).proportion_ci())
