"""The committed notebooks and results agree with each other, and with the docs' numbers."""

import json
import re
from functools import cache
from itertools import product
from pathlib import Path

import nbformat
import pandas as pd
import pytest
from cbmlib.scales.settings import CHOSEN_FILE, CHOSEN_FILE_2

from cbmlib.models import RECIPES
from cbmlib.report import paper1, paper2, summary, tables
from cbmlib.report.measurements import PUBLISHED_LEAKAGE
from cbmlib.report.trials import share
from cbmlib.study import Study
from cbmlib.study.results import shown_scale
from tools.publish import UNPUBLISHED, pages

ROOT = Path(__file__).parent.parent
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))


@cache
def read(path):
    return nbformat.read(path, as_version=4)


@pytest.fixture(scope="module")
def claims():
    return tables.read_table(ROOT, "claims")


@pytest.fixture(scope="module")
def metrics():
    return tables.read_table(ROOT, "metrics").fillna({"setting": ""})


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_is_committed_clean_with_its_standard_outputs(path):
    notebook = read(path)
    tags = [tag for cell in notebook.cells for tag in cell.metadata.get("tags", [])]
    assert [tag for tag in tags if tag != UNPUBLISHED] == ["parameters", "try-it"]
    (invitation,) = (cell for cell in notebook.cells if "try-it" in cell.metadata.get("tags", []))
    assert invitation.source.startswith("# Try it: ")
    before = notebook.cells[: notebook.cells.index(invitation)]
    assert not any("conclude(study" in cell.source for cell in before)
    assert not any(re.search(r"pd\.(set_option|options)", cell.source) for cell in notebook.cells)
    local = [cell for cell in notebook.cells if UNPUBLISHED in cell.metadata.get("tags", [])]
    assert not any(cell.outputs for cell in local)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in code] == list(range(1, len(code) + 1))
    outputs = [output for cell in code for output in cell.outputs]
    text = "\n".join(
        out.get("text") or out.get("data", {}).get("text/plain", "") for out in outputs
    )
    assert "standard scale" in text or not any("study" in cell.source for cell in code)
    assert not re.search(r"(^|\s|')(/\w+/\w|[A-Z]:\\)", text)
    assert "papermill" not in json.dumps([notebook.metadata, [cell.metadata for cell in code]])
    assert path.stat().st_size < 1e6


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebooks_links_lead_somewhere(path):
    prose = "\n".join(c.source for c in read(path).cells if c.cell_type == "markdown")
    for file, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        text = (path.parent / file).read_bytes() if file else prose.encode()
        titles = re.findall(r"^#+ (.*)", text.decode(errors="replace"), re.MULTILINE)
        anchors = [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
        assert not heading or heading.lower() in anchors


@pytest.mark.parametrize("number", ["01", "02", "07"])
def test_the_source_that_a_notebook_shows_is_todays(number, monkeypatch):
    (path,) = (path for path in NOTEBOOKS if path.name.startswith(number))
    (cell,) = (cell for cell in read(path).cells if "show_source(" in cell.source)
    shown = []
    monkeypatch.setattr("cbmlib.report.outputs.display", shown.append)
    exec(cell.source, {})
    assert [output.data["text/markdown"] for output in cell.outputs] == [shown[0].data]
    assert "```python\ndef " in shown[0].data and "Parameters" not in shown[0].data


def test_the_generated_tables_match_the_results():
    for page, text in pages(ROOT).items():
        assert page.read_text("utf-8") == text
    headline = pd.read_csv(ROOT / "results" / "11_headline.csv", dtype=str)
    assert headline["ChainCBM: intervention AUC"][0] in (ROOT / "docs" / "results.md").read_text(
        "utf-8"
    )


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
    assert any("CUB" in line for line in lines if line.startswith("Data:")) == bool(shown)


def test_every_published_number_has_a_row(claims):
    main = [paper1.TABLES_2_AND_3[name][1:] for name in ("mnist", "chexpert", "cub")]
    shifted = [paper1.TABLES_2_AND_3[name][1:] for name in ("mnist-shift", "mimic")]
    published = {
        "Table 1": ([row for rows in paper1.TABLE_1.values() for row in rows.values()], 30),
        "Table 2": ([row for rows in main for row in rows], 11),
        "Table 3": ([row for rows in shifted for row in rows], 7),
        "Table 4": (paper1.TABLE_4.values(), 8),
        "Table 8": (paper1.TABLE_8.values(), 8),
    }
    for where, (rows, count) in published.items():
        numbers = [number for row in rows for number in row if number is not None]
        assert len(numbers) == count
        assert set(numbers) <= set(claims.loc[claims["where"] == where, "published"])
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
    by_run = metrics.groupby(["notebook", "dataset", "model", "setting", "metric"])
    assert by_run["seed"].nunique().min() >= 3
    means, ours = by_run["value"].mean(), claims.set_index(["where", "claim"])["ours"]
    notebooks = claims.set_index(["where", "claim"])["notebook"]
    first = [*paper1.table_2("cub"), *paper1.table_2("mnist"), *paper1.table_8()]
    for claim in [*first, *paper2.figures_6_and_8(), *paper2.section_6_2()]:
        quantity = claim.quantity
        key = (quantity.dataset, quantity.model.model, quantity.model.setting, quantity.metric)
        measured = shown_scale(quantity.metric) * means[notebooks[claim.where, claim.text], *key]
        assert measured == pytest.approx(ours[claim.where, claim.text], abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("dataset", ["dot", "trig"])
def test_todays_code_gives_the_committed_numbers(dataset, metrics):
    """Another processor changes a run as another seed would, so they need only be as close."""
    study, models = Study("test", scale="standard", seeds=2, jobs=1), ["cem", "static-cem"]
    fresh = study.run(study.scale.read(dataset), models, measures=[PUBLISHED_LEAKAGE]).table()
    committed = metrics.query(f"notebook == '01_synthetic_leakage' and dataset == '{dataset}'")
    for model, metric in product(models, ("task_accuracy", "concept_accuracy", "leakage")):
        rows = f"model == '{model}' and setting == '' and metric == '{metric}'"
        by_seed, now = committed.query(rows)["value"], fresh.query(rows)["value"].mean()
        assert now == pytest.approx(by_seed.mean(), abs=4 * by_seed.std()), rows


def test_the_claims_on_localization_count_the_seeds_behind_them(claims, metrics):
    seeds = metrics.loc[metrics["metric"] == "localized_information", "seed"].nunique()
    assert set(claims.loc[claims["where"] == "Definition 5.1", "seeds"]) == {seeds}


def test_the_chosen_settings_won_equally_long_searches():
    trials, chosen = (
        pd.read_csv(ROOT / "results" / "tuning.csv"),
        json.loads(CHOSEN_FILE.read_text()),
    )
    searches = trials.groupby(["dataset", "model"])
    assert searches.size().nunique() == 1
    for (dataset, model), search in searches:
        best = search[search["validation"] == search["validation"].min()]
        assert chosen[dataset][model] in [json.loads(changes) for changes in best["changes"]]


def test_the_second_papers_rates_won_equally_long_searches():
    trials = pd.read_csv(ROOT / "results" / "tuning_paper2.csv")
    searches = trials[trials["search"] == "rate"].groupby("model")
    chosen = json.loads(CHOSEN_FILE_2.read_text())["models"]
    assert searches.size().nunique() == 1
    for model, search in searches:
        best = search.loc[search["validation_area"].idxmax(), "setting"]
        assert best == f"learning_rate={chosen[model]['learning_rate']}"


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
        assert used[dataset, model][name] == float(value)
