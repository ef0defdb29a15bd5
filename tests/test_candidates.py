"""An audit's candidates and its list of doubtful concept labels, in Python and by the commands."""

import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from typer.testing import CliRunner

import cbmlib
from cbmlib.auditing.candidate_cells import candidate_frame
from cbmlib.cli import app
from cbmlib.cli.arrays import read_file
from cbmlib.data import from_table
from cbmlib.data.known_candidates import candidate_case
from cbmlib.errors import CbmlibError
from cbmlib.measures.candidates import as_columns

ROLES = dict.fromkeys(["label", "group", "concepts", "representation", "candidates"])


def run(*arguments):
    result = CliRunner().invoke(app, [str(argument) for argument in arguments])
    assert result.exit_code == 0, result.exception
    return result.stdout


def clinic(rows=600):
    """Return a table in which the scanner gives the label away, and is among the inputs."""
    rng = np.random.default_rng(0)
    fever, ill = rng.integers(2, size=(2, rows))
    scanner, ward = ill ^ (rng.random((2, rows)) < 0.15)
    table = pd.DataFrame({"fever": fever, "ill": ill, "x_scanner": scanner})
    table["x_fever"] = fever + rng.normal(0, 0.1, rows)
    table["ward"] = np.array(["<b>east", "west"])[ward]
    table["weight"] = np.where(np.arange(rows) % 3, "not measured", rng.integers(40, 99, rows))
    return table


def test_the_missing_concept_comes_first_though_a_decoy_closes_more():
    result = cbmlib.audit(**candidate_case("yes-no", seed=3).arguments)
    candidates = result.candidates
    assert next(iter(candidates)) == "missing"
    assert candidates["strong decoy"].closes.estimate > candidates["missing"].closes.estimate
    answers = [candidates[name].is_read for name in ("shortcut", "decoy", "derived", "id")]
    assert answers == ["yes", "no", "unknown", "unknown"]
    assert 'If "missing" is a real sign in the input, annotate it next' in result.advice
    assert '"shortcut"' in result.advice and "decoy" not in result.advice
    assert "or something that goes with" in result.answers[2].short
    stored = json.loads(json.dumps(result.to_dict(), allow_nan=False))["candidates"]["missing"]
    assert stored["closes"]["low"] < stored["closes"]["estimate"] < stored["closes"]["high"]


@pytest.mark.parametrize("seed", [500, 501])
def test_every_interval_holds_the_share_that_a_number_truly_closes(seed):
    case = candidate_case("numbers", seed=seed)
    candidates = cbmlib.audit(**case.arguments).candidates
    for name, share in case.closes.items():
        assert candidates[name].closes.low <= share <= candidates[name].closes.high, name


def test_a_proxy_alone_is_not_advised_and_its_name_stays_text(tmp_path):
    table = clinic()
    candidates = {"<b>ward": table["ward"], "empty": [None] * len(table)}
    result = cbmlib.audit(table["fever"], table["ill"], table["x_scanner"], candidates=candidates)
    assert 'Do not add "<b>ward" as a concept' in result.advice
    assert "annotate it" not in result.advice and 'To settle "empty", fill in' in result.advice
    assert (result.candidates["empty"].closes, result.candidates["empty"].rows) == (None, 0)
    result.save_html(tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text("utf-8")
    assert "&lt;b&gt;ward" in page and "<b>ward" not in page


def test_a_nuisance_can_be_read_where_nothing_leaks():
    rng = np.random.default_rng(1)
    c, y, site, other = rng.integers(2, size=(4, 600))
    representation = np.column_stack([c, site]) + rng.normal(0, 0.3, (600, 2))
    candidates = pd.DataFrame({"other": other, "site": site})
    result = cbmlib.audit(c, y, representation, candidates=candidates)
    assert not result.found and result.candidates["site"].closes is None
    assert [entry.is_read for entry in result.candidates.values()] == ["yes", "unknown"]
    unsettled = replace(result, finding="inconclusive", reason="Too few rows.").answers[2]
    assert '"site"' in unsettled.short and unsettled.detail.endswith("Too few rows.")
    assert "No leak was found" not in unsettled.detail
    # The model's own answers show that its head ignores the site.
    chances = expit(representation[:, 0] - 0.5)
    result = cbmlib.audit(c, y, representation, candidates=candidates, probabilities=chances)
    assert result.candidates["site"].is_read == "no"


@pytest.mark.parametrize(
    ("candidates", "message"),
    [
        (np.zeros(99), "has 99 rows, but 100 are audited"),
        ({"a": np.zeros(100), "b": pd.Series(np.zeros(40))}, r"'b' has 40 rows.*pilot\.reindex"),
        ({"a": pd.Series(range(100)), "b": pd.Series(range(100))[::-1]}, "different orders"),
        (["site"], "not their names"),
        ({"c0": np.zeros(100)}, "is a concept already"),
        ({"size": [*range(99), "1O"]}, "'1O' among its numbers, in row 99"),
        ({"size": [np.inf] * 100}, "infinite"),
        (np.zeros((100, 2, 2)), "must be a data frame"),
    ],
)
def test_bad_candidates_are_refused(candidates, message):
    c, y = np.random.default_rng(0).integers(2, size=(2, 100))
    with pytest.raises(CbmlibError, match=message):
        cbmlib.audit(c, y, c, candidates=candidates)


def test_series_are_paired_by_position_and_must_share_the_others_order():
    table = clinic(100).sample(frac=1, random_state=0)
    series = {"scanner": table["x_scanner"], "ward": table["ward"].reset_index(drop=True)}
    assert candidate_frame(series, 100, [])["scanner"].tolist() == table["x_scanner"].tolist()
    arrays = table["fever"], table["ill"], table["x_scanner"]
    with pytest.raises(CbmlibError, match="different orders"):
        cbmlib.audit(*arrays, candidates={"ward": table["ward"].sort_index()})
    with pytest.raises(CbmlibError, match="one to one"):
        cbmlib.audit(*arrays, candidates={"outcome": table["ill"].map({0: "well", 1: "ill"})})


def test_audit_model_refuses_shuffled_candidates_and_the_label():
    data = from_table(clinic(), "ill", "fever", features="x_*")
    frame = pd.DataFrame({"outcome": data["test"].y})
    for candidates, message in [(frame[::-1], "shuffled"), (frame, "one to one")]:
        with pytest.raises(CbmlibError, match=message):
            cbmlib.audit_model(np.sum, data, representation=np.array, candidates=candidates)


def read_both_ways(cells, folder):
    """Return a candidate as Python reads it, and as a command reads it from a table."""
    clinic(len(cells)).assign(it=cells).to_csv(folder / "rows.csv", index=False)
    roles = ROLES | {"label": "ill", "concepts": "fever", "candidates": "it"}
    in_table = read_file(folder / "rows.csv", roles, ["label"], {}).arrays["candidates"]
    return [candidate_frame(given, len(cells), [])["it"] for given in ({"it": cells}, in_table)]


@pytest.mark.parametrize(
    ("cells", "kept"),
    [
        (["+", "++", "-", "unknown"], [True, True, True, False]),
        (["x", "-", ""], [True, True, False]),
        (["yes", "no", "-", "Not_Available", "N/A"], [True, True, False, False, False]),
        (["mild", "none", "unknown"], [True, True, False]),
    ],
)
def test_python_and_the_commands_agree_on_blanks(cells, kept, tmp_path):
    for column in read_both_ways(cells * 10, tmp_path):
        assert column.notna().tolist() == kept * 10


@pytest.mark.parametrize(
    "form", ["%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y %H:%M", "%d %b %Y", "%Y-%m-%d", "%H:%M", "percent"]
)
def test_dates_times_and_percentages_are_tested_in_their_order(form, tmp_path):
    order = np.random.default_rng(0).permutation(100)
    times = pd.Timestamp("2023-05-01") + pd.to_timedelta(order * (3 * 24 * 60 + 11), "min")
    cells = [f"{1.5 * rank}%" for rank in order] if form == "percent" else times.strftime(form)
    for column in read_both_ways([*cells, "unknown"], tmp_path):
        assert column.rank().tolist()[:100] == list(order + 1) and np.isnan(column[100])
        assert as_columns(column.dropna(), np.arange(100)).size


def test_an_untested_candidate_is_named_with_its_cause():
    table = clinic()
    rows = np.arange(len(table))
    candidates = {
        "tick": np.where(table["x_scanner"], "x", ""),
        "site": [f"site {row // 20}" for row in rows],
        "day": [f"{row % 12 + 1}/{row // 12 % 12 + 1}/{2000 + row // 144}" for row in rows],
        "pilot": table["ward"].where(rows < 20),
    }
    arrays = table["fever"], table["ill"], table["x_scanner"]
    result = cbmlib.audit(*arrays, groups=rows // 20, candidates=candidates)
    assert result.found and not any(entry.closes for entry in result.candidates.values())
    for name, remedy in [("tick", "write 0"), ("site", "smaller groups"), ("day", "2024-01-31")]:
        assert any(f'"{name}"' in step and remedy in step for step in result.steps)
    assert "candidates=" not in result.advice
    unsettled = replace(result, finding="inconclusive").asked_through("train", table_rows=3000)
    assert '"pilot", fill in more of the test rows (splits.csv' in unsettled.advice


def test_a_wildcard_skips_the_models_own_columns_unless_they_are_named(tmp_path):
    clinic(60).assign(p_1=0.5).to_csv(tmp_path / "rows.csv", index=False)
    roles = ROLES | {"label": "ill", "concepts": "fever", "representation": "x_*"}
    roles |= {"probabilities": "p_1", "candidates": "*,x_scanner"}
    arrays = read_file(tmp_path / "rows.csv", roles, ["label"], {}).arrays
    assert set(arrays["candidates"]) == {"ward", "weight", "x_scanner"}


def test_a_shortcut_that_goes_with_a_concept_blames_no_label():
    rng = np.random.default_rng(4)
    c = rng.integers(2, size=(600, 2))
    scanner = c[:, 0] ^ (rng.random(600) < 0.2)
    y = rng.random(600) < expit(4 * scanner - 2)
    result = cbmlib.audit(c, y, np.column_stack([rng.normal(6 * c - 3, 0.3), scanner]))
    assert result.found and result.label_errors is None


def test_wrong_concept_labels_are_named_with_their_lines(tmp_path):
    rng = np.random.default_rng(2)
    truth = rng.integers(2, size=(800, 3))
    is_wrong = rng.random(truth.shape) < 0.08
    table = pd.DataFrame(np.where(truth ^ is_wrong, "yes", "no"), columns=["c_a", "c_b", "c_c"])
    table[["p0", "p1", "p2"]] = expit(8 * truth - 4 + rng.normal(size=truth.shape))
    table["y"] = truth.sum(1) >= 2
    table.to_csv(tmp_path / "rows.csv", index=False)
    options = "--label", "y", "--concepts", "c_*", "--representation", "p?", "--json"
    result = json.loads(run("audit", tmp_path / "rows.csv", *options))
    rows = result["label_errors"]["rows"]
    assert {row["place"] for row in rows} == {f"line {i + 2}" for i in is_wrong.nonzero()[0]}
    assert "errors in the concept labels" in result["advice"]
    assert rows[0]["place"] in result["advice"] and "--candidates" in result["advice"]


def test_a_leak_in_how_sure_the_model_is_blames_no_label():
    rng = np.random.default_rng(3)
    c = rng.integers(2, size=(800, 2))
    y = rng.integers(2, size=800)
    chances = expit(6 * c - 3 + 2 * (y[:, None] - 0.5) + rng.normal(size=c.shape))
    result = cbmlib.audit(c, y, chances)
    assert result.found and ((chances > 0.5) != c).any()
    assert result.label_errors is None


def test_naming_candidates_changes_neither_the_inputs_nor_the_split():
    options = {"label": "ill", "concepts": "fever", "features": "x_*"}
    plain = from_table(clinic(), **options)
    with pytest.warns(UserWarning, match="among the model's inputs"):
        data = from_table(clinic(), **options, candidates="x_scanner,ward,weight")
    assert data.layout == plain.layout and data.lines.equals(plain.lines)
    cells = data.candidates["test"]
    assert np.array_equal(cells["x_scanner"], data["test"].x[:, 0])
    assert cells["weight"].dtype == float and 0 < cells["weight"].count() < len(cells)
    with pytest.raises(CbmlibError, match="two roles"):
        from_table(clinic(), **options, candidates="ill")


def test_a_tables_dates_and_spaced_numbers_keep_their_order():
    days = np.random.default_rng(0).permutation(600)
    table = clinic().assign(cost=[f"{1000 + day:,}.5".replace(",", " ") for day in days])
    table["day"] = (np.datetime64("2024-01-01") + days).astype(str)
    cells = from_table(table, "ill", "fever", features="x_*", candidates="cost,day").candidates
    frame = candidate_frame(cells["test"], len(cells["test"]), concepts=[])
    assert frame["cost"].min() > 1000 and frame["cost"].rank().equals(frame["day"].rank())


def test_train_names_a_shortcut_and_saves_nothing_of_a_candidate(tmp_path):
    table = clinic(1500)
    table.to_csv(tmp_path / "rows.csv", index=False)
    columns = "--label", "ill", "--concepts", "fever", "--features", "x_*"
    model = "--model", "hybrid-cbm", "--setting", "epochs=10", "--setting", "concept_weight=1"
    options = "--candidates", "ward,x_scanner", "--no-by-concept", "--json", "--out", tmp_path / "m"
    audit = json.loads(run("train", tmp_path / "rows.csv", *columns, *model, *options))["audit"]
    assert next(iter(audit["candidates"])) == "x_scanner"
    assert audit["candidates"]["ward"]["is_read"] != "yes"
    assert audit["advice"].startswith('If "x_scanner"') and "has a shortcut" in audit["advice"]
    assert "Take it out of --features" in audit["advice"]
    assert "ward" not in (tmp_path / "m" / "layout.json").read_text("utf-8")


def test_an_npz_file_may_hold_candidates(tmp_path):
    table = clinic()
    arrays = {"concepts": table[["fever"]], "labels": table["ill"]}
    arrays["representation"] = table[["x_scanner", "x_fever"]]
    arrays["candidates"] = table[["ward", "x_scanner"]].to_numpy(str)
    np.savez(tmp_path / "a.npz", **arrays, candidate_names=["ward", "scanner"])
    assert 'It reads "scanner"' in " ".join(run("audit", tmp_path / "a.npz").split())
    np.savez(tmp_path / "b.npz", **arrays, candidate_names=["ward"])
    with pytest.raises(CbmlibError, match="a column for each"):
        read_file(tmp_path / "b.npz", ROLES, ["label", "concepts", "representation"], {})


def test_the_manual_repeats_the_measured_rates():
    root = Path(__file__).parent.parent
    page = (root / "docs" / "candidates.md").read_text("utf-8")
    shown = {line for line in page.splitlines() if re.search(r"\d \[\d+, \d+\] \|$", line)}
    measured = set()
    for question, rates in pd.read_csv(root / "results" / "candidates.csv").groupby("question"):
        percents = 100 * rates[["share", "low", "high"]].to_numpy()
        cells = [f"{share:.0f} [{low:.0f}, {high:.0f}]" for share, low, high in percents]
        measured.add(f"| {question.capitalize()} | {' | '.join(cells)} |")
    assert shown and shown <= measured
