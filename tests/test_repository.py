"""The committed notebooks and results agree with each other, and with the docs' numbers."""

import json
import re
from functools import cache
from pathlib import Path

import nbformat
import numpy as np
import pandas as pd
import pytest

from cbmlib.models import RECIPES
from cbmlib.report import summary, tables
from cbmlib.report.trials import share
from cbmlib.study.records import record_path
from tools.publish import HEADLINE_FILES, LESSONS, pages

ROOT = Path(__file__).parent.parent
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))


@cache
def read(path):
    return nbformat.read(path, as_version=4)


def tagged(notebook, tag):
    return [cell for cell in notebook.cells if tag in cell.metadata.get("tags", [])]


@pytest.fixture(scope="module")
def claims():
    return tables.read_table(ROOT, "claims")


@pytest.fixture(scope="module")
def metrics():
    return tables.read_table(ROOT, "metrics").fillna({"setting": ""})


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_is_committed_as_its_default_run_leaves_it(path):
    notebook = read(path)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in code] == list(range(1, len(code) + 1))
    assert not tagged(notebook, "injected-parameters")
    assert "papermill" not in json.dumps([notebook.metadata, [cell.metadata for cell in code]])
    assert notebook.metadata.kernelspec.display_name == "Python 3 (ipykernel)"  # as JupyterLab's

    outputs = [output for cell in code for output in cell.outputs]
    texts = [output.get("text") or output.data.get("text/plain", "") for output in outputs]
    assert not re.search(r"(^|\s|')(/\w+/\w|[A-Z]:\\)", "\n".join(texts))
    is_recorded = record_path(path.stem).is_file()
    (parameters,) = tagged(notebook, "parameters")
    default = "recorded" if is_recorded else "quick"
    assert f'os.environ.get("CBMLIB_SCALE", "{default}")' in parameters.source
    assert ("recorded results" if is_recorded else "new run") in texts[0]
    assert path.stat().st_size < 1e6


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_invites_a_change_before_it_concludes(path):
    notebook = read(path)
    (invitation,) = tagged(notebook, "try-it")
    assert "# Try it: " in invitation.source
    before = notebook.cells[: notebook.cells.index(invitation)]
    assert not any("conclude(study" in cell.source for cell in before)


def test_the_records_are_small_and_each_has_its_notebook():
    records = list((ROOT / "results" / "records").iterdir())
    experiments = {path.stem for path in NOTEBOOKS if not path.name.startswith(LESSONS)}
    assert {path.stem for path in records} <= experiments
    assert sum(path.stat().st_size for path in records) < 16e6


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebooks_links_lead_somewhere(path):
    prose = "\n".join(c.source for c in read(path).cells if c.cell_type == "markdown")
    for file, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        text = (path.parent / file).read_bytes() if file else prose.encode()
        titles = re.findall(r"^#+ (.*)", text.decode(errors="replace"), re.MULTILINE)
        anchors = [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
        assert not heading or heading.lower() in anchors


def test_the_generated_tables_match_the_results():
    """Those of the README, of the docs, and of each notebook's first cell."""
    stale = [path.name for path, text in pages(ROOT).items() if path.read_text("utf-8") != text]
    assert not stale, "Run `make publish ARGS=--pages`."


def test_each_generated_table_has_its_place(claims):
    """Publishing passes over a page that has lost its markers."""
    markers_by_page = {
        "README.md": ["verdicts"],
        "docs/results.md": ["claims", *HEADLINE_FILES],
        "docs/running.md": ["times"],
    }
    for page, markers in markers_by_page.items():
        text = (ROOT / page).read_text("utf-8")
        assert re.findall(r"<!-- ([\w-]+) -->\n.*?\| .*?<!-- /\1 -->", text, re.DOTALL) == markers
    for name, rows in claims.groupby("notebook"):
        opening = read(ROOT / "notebooks" / f"{name}.ipynb").cells[0].source
        block = re.search("<!-- verdicts -->(.*)<!-- /verdicts -->", opening, re.DOTALL)[1]
        failed = sum(map(int, re.findall(r"(\d+) not reproduced", block)))
        assert failed == (rows["verdict"] == "not reproduced").sum()


@pytest.mark.slow
@pytest.mark.parametrize("shown", [[], ["11_when_leakage_is_benign"]])
def test_the_summary_of_the_standard_run_fits_a_screen(shown, claims, metrics, monkeypatch):
    stored = {"claims": claims, "metrics": metrics}
    monkeypatch.setattr(summary, "read_table", lambda _, name: stored[name])
    lines = summary.closing_lines(
        ROOT, ROOT, [path.stem for path in NOTEBOOKS], shown, ending=["End"]
    )
    counts = claims["verdict"].value_counts()
    assert len(lines) <= summary.MAX_LINES and lines[-1] == "End"
    assert f"{counts['reproduced']} reproduced, {counts['inconclusive']} inconclusive" in lines[0]
    assert lines[2].split()[:2] == ["not", "reproduced"]
    assert f"Claims with no verdict: {counts['not run']} (need real data)." in lines
    assert ("Data: Dot." in lines) == bool(shown)  # only Dot's rows fit


def test_every_published_number_has_a_row(claims):
    counts = claims[claims["paper"] == 1].groupby("where")["published"].count()
    # Table 1 has 30 numbers, and six differences between them.
    in_the_paper = {"Table 1": 36, "Table 2": 11, "Table 3": 9, "Table 4": 8, "Table 8": 8}
    assert in_the_paper.items() <= counts.to_dict().items()
    assert set(claims.loc[claims["verdict"] == "not run", "dataset"]) <= {"chexpert", "mimic"}
    assert not claims.duplicated(["where", "claim"]).any()


def test_every_figure_and_number_of_the_second_paper_has_a_verdict(claims):
    judged = claims[(claims["paper"] == 2) & (claims["verdict"] != "not run")]
    places = {
        *(f"Figure {number}" for number in range(3, 9)),
        "Section 6.1",
        "Section 6.2",
        "Definition 5.1",
        "Theorem A.1",
    }
    assert set(judged["where"]) == places
    assert set(judged["published"].dropna()) == {80.79, 93.65, 93.9, 73.31, 47.61, 4.31, 4.45, 2.01}


def test_every_verdict_names_its_recipe_and_every_failure_its_cause(claims):
    assert claims.loc[claims["verdict"] != "not run", "recipe"].notna().all()
    assert claims.loc[claims["verdict"] == "not reproduced", "cause"].notna().all()


def test_each_weight_of_l_int_won_on_validation_data(metrics):
    trials = metrics[metrics["metric"] == "validation_intervention_auc"]
    chosen = metrics[metrics["metric"] == "lint_weight"].drop_duplicates(["notebook", "model"])
    assert len(chosen) >= 7
    for row in chosen.itertuples():
        names = (row.model, row.model.removesuffix("+lint"))
        own = trials[(trials["notebook"] == row.notebook) & trials["model"].isin(names)]
        areas = own.groupby("setting")["value"].mean()
        assert len(areas) == 4
        assert areas.idxmax() == (f"lint_weight={row.value:g}" if row.value else "")


def test_the_claims_rest_on_the_metrics(claims, metrics):
    assert set(metrics["scale"]) == set(claims["scale"]) == {"standard"}
    of_tests = metrics[~metrics["metric"].str.startswith("validation_")]
    by_run = of_tests.groupby(["notebook", "dataset", "model", "setting", "metric"])
    assert by_run["seed"].nunique().min() >= 3
    means = by_run["value"].mean()
    in_tables = claims[claims["where"].isin(["Table 2", "Table 3", "Table 8", "Section 6.2"])]
    for claim in in_tables.dropna(subset=["published", "ours"]).itertuples():
        measured = means[claim.notebook, claim.dataset] * (100 if claim.unit == "%" else 1)
        assert np.isclose(measured, claim.ours, rtol=0, atol=1e-3).any(), claim.claim


def test_the_claims_on_localization_count_the_seeds_behind_them(claims, metrics):
    seeds = metrics.loc[metrics["metric"] == "localized_information", "seed"].nunique()
    assert set(claims.loc[claims["where"] == "Definition 5.1", "seeds"]) == {seeds}


def test_the_docs_repeat_the_benchmark():
    page = (ROOT / "docs" / "running.md").read_text("utf-8")
    shown = dict(re.findall(r"^\| `([\w-]+)` \|.*\| ([\d.]+)[^|]*\|$", page, re.MULTILINE))
    rows = pd.read_csv(ROOT / "results" / "benchmark.csv")
    measured = {row.case: f"{row.ratio:.2f}" for row in rows.itertuples()}
    assert shown.items() <= measured.items()
    assert all(case in shown for case in measured if case.startswith("cem-step"))


@pytest.mark.slow
def test_every_committed_run_is_on_record(metrics):
    trained = metrics[metrics["model"].str.removesuffix("+lint").isin(RECIPES)]
    columns = ["model", "setting", "seed"]
    for notebook, rows in trained.groupby("notebook"):
        runs = pd.read_csv(ROOT / "results" / f"{notebook[:2]}_runs.csv", keep_default_na=False)
        assert runs[["device", "torch", "settings"]].ne("").all(axis=None)
        assert set(rows[columns].itertuples(False)) <= set(runs[columns].itertuples(False))


def test_the_docs_repeat_the_estimators_trials():
    trials = pd.read_csv(ROOT / "results" / "09_trials.csv")
    page = (ROOT / "docs" / "audit.md").read_text("utf-8")
    assert set(trials["scale"]) == {"standard"}
    for rows, column in (
        ("experiment == 'leak-free'", "found"),
        ("experiment == 'hard' and family == 'parity'", "found"),
        ("experiment == 'faint' and family == 'centres'", "found"),
        ("experiment == 'fresh' and family == 'centres'", "close"),
        ("experiment == 'fresh' and family == 'mirrored'", "close"),
        ("experiment == 'sweeps' and family == 'spread'", "close"),
    ):
        shown = trials.query(f"{rows} and estimator in ('nested', 'predictor')")
        shares = shown.groupby("estimator")[column].agg(share)
        assert len(shares) and f"| {' | '.join(shares)} |" in page


def test_the_docs_repeat_the_audits_rates():
    trials = pd.read_csv(ROOT / "results" / "09_findings.csv")
    page = (ROOT / "docs" / "audit.md").read_text("utf-8")
    for rows, finding in (
        ("case == 'no leak' and family == 'parity'", "found"),
        ("case == 'no leak' and family != 'parity'", "found"),
        ("case == 'no leak'", "none"),
        ("case == '0.1 nats'", "none"),
        ("case == '0.1 nats'", "found"),
        ("family == 'by-two'", "found"),
        ("leakage == 0.06", "found"),
        ("leakage == 0.15 and concepts == 25", "found"),
        ("leakage == 0.15 and concepts == 50", "found"),
    ):
        assert f"| {share(trials.query(rows)['finding'] == finding)} |" in page
    without = trials.query("case == 'no leak'")
    assert f"`inconclusive` | {share(without['low'] > 0)} |" in page
    assert set(without.query("low > 0")["finding"]) == {"inconclusive"}
    misleading = pd.read_csv(ROOT / "results" / "09_misleading.csv").set_index("kind")["finding"]
    assert f"one column | {share(misleading['fine stripes'] == 'none')} |" in page
    assert f"rows share | {share(misleading['lone parity'] == 'found')} |" in page


@pytest.mark.slow
def test_the_scorecards_searches_were_equal_and_its_runs_took_their_winners():
    trials, runs = (pd.read_csv(ROOT / "results" / f"11_{n}.csv") for n in ("tuning", "runs"))
    runs = runs[runs["setting"].isna()].drop_duplicates(["dataset", "model"])
    used = runs.set_index(["dataset", "model"])["settings"].map(json.loads)
    for (dataset, model), search in trials.groupby(["dataset", "model"]):
        assert len(search) == (2 if model.endswith("+lint") else 3)
        (best,) = search[search["chosen"]].itertuples()
        name, value = best.setting.split("=")
        assert best.validation == search["validation"].max()
        trained = model if (dataset, model) in used else f"{model}+lint"  # which takes its rate
        assert used[dataset, trained][name] == float(value)
