"""What `cbmlib train` and `compare` write, and that `predict` never trusts a mixed folder."""

import base64
import io
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

from cbmlib import CbmlibError, models
from cbmlib.auditing import checks
from cbmlib.data import from_table
from cbmlib.interventions import intervention_curve
from cbmlib.tuning import tune

ROLES = ["rows.tsv", "--label=use", "--concepts=heavy", "--features=grams"]
TRAIN = ["train", *ROLES, "--model=joint-cbm", "--setting=epochs=30", "--setting=hidden=()"]


@pytest.fixture(autouse=True)
def _table(tmp_path, monkeypatch):
    """Whole grams, with a point between the thousands."""
    monkeypatch.chdir(tmp_path)
    grams = np.arange(100, 2100, 20)
    cells = [f"{value:,}".replace(",", ".") for value in grams]
    rows = pd.DataFrame({"use": np.where(grams > 1100, "sell", "keep"), "heavy": grams > 1100})
    rows.assign(grams=cells).to_csv("rows.tsv", sep="\t", index=False)


@pytest.mark.parametrize("told", [True, False])
def test_predict_reads_numbers_as_train_did(cli, told):
    rows = pd.read_csv("rows.tsv", sep="\t", dtype=str)
    rows.assign(grams=rows["grams"].replace("100", "100" if told else "100,5")).to_csv(
        "rows.tsv", sep="\t"
    )
    assert cli(*TRAIN, *["--decimal=,"] * told, "--setting=learning_rate=0.1", "--out=run")[0] == 0
    rows[-20:].to_csv("new.tsv", sep="\t")
    printed = cli("predict", "run", "new.tsv")[1]
    assert set(pd.read_csv(io.StringIO(printed.out))["prediction"]) == {"sell"}
    assert "thousands" in printed.err


def test_an_older_layout_reads_parquets_classes_as_the_numbers_it_was_trained_on(cli):
    folder = Path(__file__).parent / "stored" / "folder-version-2-cp1251"
    rows = pa.Table.from_pandas(pd.read_csv(folder / "rows.csv", encoding="cp1252"))
    sizes = {"size": {"_type": "ClassLabel", "names": ["small", "middling", "large"]}}
    metadata = {"huggingface": json.dumps({"info": {"features": sizes}})}
    parquet.write_table(rows.replace_schema_metadata(metadata), "rows.parquet")
    printed = cli("predict", folder, "rows.parquet", "--set=colour=red")[1].out
    expected = pd.read_csv(folder / "predictions.csv")["probability"]
    assert np.allclose(pd.read_csv(io.StringIO(printed))["probability"], expected, atol=1e-4)


def test_new_rows_are_read_in_the_encoding_of_training_or_as_utf_8():
    rows = pd.read_csv("rows.tsv", sep="\t").assign(site=["север", "юг"] * 50)
    rows.to_csv("cyrillic.csv", encoding="cp1251")
    rows.to_csv("unicode.csv")
    data = from_table("cyrillic.csv", "use", "heavy", features="grams,site", encoding="cp1251")
    for name in ("cyrillic.csv", "unicode.csv"):
        assert data.inputs(name)[:2, 1:].tolist() == [[1, 0], [0, 1]]


def test_files_of_two_runs_or_damaged_ones_are_refused(cli):
    for seed in "01":
        assert cli(*TRAIN, "--setting=epochs=1", "--seed", seed, "--out", seed)[0] == 0
    for name in ("model.safetensors", "layout.json", "metrics.json"):
        shutil.copytree("0", "mixed", dirs_exist_ok=True)
        shutil.copy(f"1/{name}", "mixed")
        assert "different runs" in cli("predict", "mixed", "rows.tsv")[0]
    layout = json.loads(Path("1/layout.json").read_text())
    layout["features"][0]["offset"] += 1
    Path("1/layout.json").write_text(json.dumps(layout))
    assert "edited" in cli("predict", "1", "rows.tsv")[0]

    Path("0/metrics.json").unlink()
    assert cli("predict", "0", "rows.tsv")[0] == 0
    content = Path("0/model.safetensors").read_bytes()
    flipped = content[:-1] + bytes([content[-1] ^ 1])
    for damaged in (
        flipped,
        content.replace(b"sell", b"sold"),
        content.replace(b"checksum", b"checksun"),
    ):
        Path("damaged").write_bytes(damaged)
        with pytest.raises(CbmlibError, match="damaged"):
            models.load("damaged")


@pytest.mark.slow
@pytest.mark.usefixtures("brief_audits")
def test_compare_gives_pythons_numbers_and_tells_a_leaky_model_from_a_pure_one(cli):
    x = np.random.default_rng(0).normal(size=(1500, 2))
    rows = pd.DataFrame({"<i>ripe": x[:, 0] > 0, "f0": x[:, 0], "f1": x[:, 1], "use": x.sum(1) > 0})
    rows.to_csv("rows.csv")
    roles = {"label": "use", "concepts": "<i>ripe", "features": "f?"}
    options = ["--models=hard-cbm,small-hybrid-cbm+lint", "--seeds=2", "--setting=epochs=8"]
    code, printed = cli("compare", "rows.csv", *(f"--{k}={v}" for k, v in roles.items()), *options)
    assert code == 0 and "Majority answer" in printed.out and "scoring hard-cbm" in printed.err

    found = pd.read_csv("comparison/comparison.csv").set_index(["model", "metric"])
    data = from_table(rows, **roles)
    areas = [intervention_curve(own, data).area.mean for own in tune("hard-cbm", data, 2, epochs=8)]
    assert found.loc[("hard-cbm", "intervention_auc"), "estimate"] == pytest.approx(
        np.mean(areas), 1e-5
    )
    leaks = found.xs("leakage", level="metric")
    assert leaks.loc["hard-cbm", "estimate"] < 0.1 < leaks.loc["small-hybrid-cbm+lint", "low"]
    assert found.loc[("majority", "task_accuracy"), "high"] < 0.65
    page = Path("comparison/comparison.html").read_text("utf-8")
    assert "Intervention AUC" in page and "<i>" not in page
    assert page.index("Conclusion") < page.index("Paired differences") < page.index("<h2>Accuracy")
    assert re.match(r"- .*Hybrid.* has the highest accuracy \(", printed.out)
    assert "beats the true concepts" in printed.out and '<li class="caution">' in page
    accuracy = found.xs("task_accuracy", level="metric")["estimate"]
    assert f"{100 * (accuracy['hard-cbm'] - accuracy['small-hybrid-cbm+lint']):+.1f} <" in page
    pdfs = re.findall(r'download="[\w-]+\.pdf" href="data:application/pdf;base64,([^"]+)', page)
    assert [base64.b64decode(pdf)[:5] for pdf in pdfs] == 4 * [b"%PDF-"]


@pytest.mark.slow
def test_compare_resumes_from_the_cache_and_says_why_it_measured_no_leakage(
    cli, cache, monkeypatch
):
    x = np.random.default_rng(0).normal(size=(100, 2))
    pd.DataFrame({"ripe": x[:, 0] > 0, "f": x[:, 0], "use": x.sum(1) > 0}).to_csv("rows.csv")
    options = [
        "rows.csv",
        "--label=use",
        "--concepts=ripe",
        "--features=f",
        "--seeds=2",
        "--setting=epochs=2",
    ]
    monkeypatch.setenv("CBMLIB_JOBS", "1")
    code, first = cli("compare", *options, "--models=hard-cbm,cem", "--out=first")
    assert code == 0 and "Leakage was not measured on the test rows" in first.out

    monkeypatch.delattr("cbmlib.study.run.train_from")  # so that any training would fail
    code, again = cli("compare", *options, "--models=hard-cbm,cem", "--out=again")
    assert code == 0 and again.out == first.out.replace("in first", "in again")
    assert Path("again/comparison.csv").read_text() == Path("first/comparison.csv").read_text()


@pytest.mark.slow
@pytest.mark.usefixtures("brief_audits")
def test_compare_says_why_an_audit_was_inconclusive_without_repeating_it(cli, cache, monkeypatch):
    x = np.random.default_rng(0).normal(size=(400, 2))
    pd.DataFrame({"ripe": x[:, 0] > 0, "f": x[:, 0], "use": x.sum(1) > 0}).to_csv("rows.csv")
    audits = []
    monkeypatch.setenv("CBMLIB_JOBS", "1")
    monkeypatch.setattr(checks, "finding_of", lambda *_: audits.append(1) or checks.BLANKS)
    roles = ["--label=use", "--concepts=ripe", "--features=f"]
    options = ["--models=hard-cbm", "--seeds=1", "--setting=epochs=8"]
    code, printed = cli("compare", "rows.csv", *roles, *options)
    assert code == 0 and checks.BLANKS.reason in " ".join(printed.out.split())
    assert len(audits) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("listed", "weights"),
    [("cem,cem+lint", {"cem": 0, "cem+lint": 2}), ("cem", {"cem+lint": 2})],
)
def test_compare_gives_a_stated_weight_only_to_models_named_for_l_int(
    cli, cache, monkeypatch, listed, weights
):
    monkeypatch.setenv("CBMLIB_JOBS", "1")
    settings = ["--setting=epochs=1", "--setting=lint_weight=2"]
    assert (
        cli("compare", *ROLES, "--decimal=,", f"--models={listed}", "--seeds=1", *settings)[0] == 0
    )
    used = pd.read_csv("comparison/comparison.csv").groupby("model")["settings"].first().dropna()
    stated = used.str.extract(r"lint_weight=([\d.]+)")[0].astype(float).fillna(0)
    assert stated.to_dict() == weights
