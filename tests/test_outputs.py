"""What a notebook shows: its first notice, its tables and its verdicts."""

from io import StringIO
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest

from cbmlib import CbmlibError
from cbmlib.measures import Sample
from cbmlib.plotting import panels
from cbmlib.report import markup, tables
from cbmlib.report.causes import Trial
from cbmlib.report.claims import Claim, above, result
from cbmlib.report.outputs import announce, show, show_table
from cbmlib.report.setup import overview
from cbmlib.report.verdicts import conclude
from cbmlib.scales import scale_of
from cbmlib.study import Outline, Study, records

ACCURACY = result("made-up", "cem", "task_accuracy")


@pytest.fixture
def study_at(tmp_path, monkeypatch):
    """Makes a study in which CEM is right 70% of the time. Only "01_shipped" has a record."""
    monkeypatch.setattr(records, "shipped_folder", lambda: tmp_path / "shipped")
    record = records.Record(about={"device": "cuda"})
    records.write_record(record, records.record_path("01_shipped"))

    def make(scale, name="01_shipped", **options):
        study = Study(name, scale=scale_of(scale, **options), device="cpu", out=tmp_path / "out")
        study.results.descriptions["made-up"] = "Made up"
        study.results["made-up", "cem", "task_accuracy"] = Sample(np.full((5, 10), 0.7))
        return study

    return make


def claim_above(bound, headline=False):
    rules = (above(ACCURACY, bound),)
    return Claim("Table 0", f"Over {bound}", None, ACCURACY, rules, headline=headline)


def test_a_recorded_run_says_so_with_the_device_that_trained_it(study_at, capsys):
    announce(study_at("recorded"))
    notice = capsys.readouterr().out
    assert notice.startswith("These are recorded results.")
    assert "5 seeds, on a GPU" in notice and 'scale = "standard"' in notice


@pytest.mark.parametrize(
    ("scale", "options", "expected"),
    [
        ("quick", {}, {"stand-ins", "no verdict", "Saving"}),
        ("quick", {"quick_is_whole": True}, {"Saving"}),
        ("quick", {"name": "02_unrecorded"}, {"stand-ins", "no verdict"}),
        ("standard", {}, {"Saving"}),
        ("paper", {"max_steps": 2}, {"max_steps = 2", "no verdict", "Saving"}),
    ],
)
def test_a_new_run_gives_only_the_warnings_that_apply(scale, options, expected, study_at, capsys):
    announce(study_at(scale, **options))
    notice = capsys.readouterr().out
    assert f"new run at the {scale} scale" in notice
    warnings = {"stand-ins", "max_steps = 2", "no verdict", "Saving"}
    assert {words for words in warnings if words in notice} == expected


@pytest.mark.parametrize(("scale", "start"), [("recorded", "Recorded"), ("quick", "Quick scale")])
def test_a_figure_says_which_run_it_shows(scale, start, study_at):
    figure, _ = panels(1)
    show(study_at(scale), figure, "empty")
    assert figure.get_supxlabel().startswith(start)


def test_a_table_is_whole_and_escaped_whatever_the_options_of_pandas():
    texts = [f"<b>{row} & {'long ' * 40}</b>" for row in range(100)]
    with pd.option_context("display.max_colwidth", 10, "display.max_rows", 4, "display.width", 20):
        shown = markup.table(pd.DataFrame({"<i>": texts}))
    page = ElementTree.parse(StringIO(shown.html))
    assert [cell.text for cell in page.iter("th")] == ["<i>"]
    assert [cell.text for cell in page.iter("td")] == texts
    assert shown.text.splitlines() == ["<i>", *texts]


def test_a_table_writes_each_kind_of_value_for_a_reader(capsys):
    frame = pd.DataFrame(
        {
            "data": ["Dot", "Dot", "Trig"],
            "model": ["CEM", "PCBM", "PCBM"],
            "task_accuracy": [71.25, 80.0, np.nan],
            "gap": [1 / 3, -1e-9, 2],
            "rows": [12000, 5, 0],
            "leaks": [True, False, True],
        }
    )
    show_table(frame.set_index(["data", "model"]).rename_axis(columns="A caption"))
    show_table(frame.loc[[1], ["model", "gap"]], digits=1)
    assert capsys.readouterr().out.splitlines() == [
        "A caption",
        "data | model | task accuracy | gap | rows | leaks",
        "Dot | CEM | 71.25 | 0.3333 | 12,000 | yes",
        " | PCBM | 80.00 | 0.0000 | 5 | no",
        "Trig | PCBM |  | 2.0000 | 0 | yes",
        "model | gap",
        "PCBM | 0.0",
    ]


def test_an_overview_needs_no_rows(easy, capsys):
    sizes = overview(Outline.of(easy))
    assert sizes.loc["rows"].to_dict() == {"train": 400, "val": 80, "test": 120}
    assert "3 concepts, 4 classes" in capsys.readouterr().out


def test_headlines_are_marked_and_the_other_claims_are_counted_and_folded(study_at, monkeypatch):
    displayed = []
    monkeypatch.setattr("cbmlib.report.verdicts.display", displayed.append)
    claims = [claim_above(60, headline=True), claim_above(80, headline=True), claim_above(90)]
    trial = Trial("Table 0", "Over 80", "more epochs", 70, moves=True, shortfall=0)
    conclude(study_at("recorded"), claims, [trial])
    page = ElementTree.fromstring(f"<div>{displayed[0].html}</div>")
    header, held, failed = ([cell.text for cell in row] for row in page.findall("table/*/tr"))
    assert (held[2], failed[2]) == ("✅ reproduced", "❌ not reproduced")
    assert (header[-1], held[-1], failed[-1]) == ("Changes with", None, "more epochs")
    assert "❌ 1 not reproduced" in page.findtext("details/summary")
    assert "Over 90" in page.find("details/table").itertext()


@pytest.mark.parametrize(
    ("scale", "options", "verdict", "recipe", "writes_a_record"),
    [
        ("standard", {}, "reproduced", "the author's", True),
        ("standard", {"max_rows": 9}, "not run", "the author's", False),
        ("recorded", {}, "reproduced", "the author's", False),
        ("paper", {}, "reproduced", "the author's", False),
        ("quick", {}, "not run", "not a paper's", False),
        ("quick", {"quick_is_whole": True}, "reproduced", "the author's", False),
    ],
)
def test_the_scale_decides_what_is_concluded(
    scale, options, verdict, recipe, writes_a_record, study_at, easy
):
    study = study_at(scale, **options)
    study.datasets["made-up"] = easy
    conclude(study, [claim_above(60)], recipe="the author's")
    (row,) = tables.read_table(study.out, "claims").itertuples()
    assert (row.verdict, row.recipe) == (verdict, recipe)
    assert records.record_path(study.name, study.out).is_file() == writes_a_record


def test_a_lesson_that_only_made_a_table_is_concluded_in_silence(tmp_path, capsys):
    study = Study("00_lesson", scale="standard", out=tmp_path)
    with pytest.raises(CbmlibError, match="nothing to conclude"):
        conclude(study)
    study.table(lambda: pd.DataFrame({"answer": [42]}))
    conclude(study)
    (entry,) = records.read_record(records.record_path(study.name, tmp_path)).entries.values()
    assert entry.table["answer"].item() == 42
    assert capsys.readouterr().out == ""
