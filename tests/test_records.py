"""A record shows again what a standard run measured, and never anything else."""

import json
import zipfile
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest

from cbmlib import CbmlibError
from cbmlib.data import keep_groups, load
from cbmlib.interventions import Expert
from cbmlib.measures import Sample
from cbmlib.models import Settings, predict
from cbmlib.scales import scale_of
from cbmlib.study import Study, grid, records, variant
from cbmlib.study.records import Entry, Record, read_record, write_record
from cbmlib.study.search import lint_search
from cbmlib.study.signatures import signature
from cbmlib.study.sources import NotRecorded
from cbmlib.study.workers import RunsFailed
from tools.notebook_cells import settings_in

BRIEF = Settings(epochs=2, learning_rate=0.05)
STUDIES = []  # the last one stands for a notebook's global `study`


def round_trip(tmp_path, **samples):
    write_record(Record({"key": Entry(samples)}), tmp_path / "record.zip")
    return read_record(tmp_path / "record.zip").entries["key"].samples


def test_values_of_a_few_kinds_come_back_exactly_and_group_ids_stay_out(tmp_path):
    rng = np.random.default_rng(0)
    patients = np.char.add("Jane Roe ", rng.integers(40, size=300).astype(str))
    right = Sample(rng.random((5, 300)) < 0.7, patients)
    shares = Sample(rng.integers(113, size=(3, 50)) / 112)
    stored = round_trip(tmp_path, right=right, shares=shares)
    assert np.array_equal(stored["right"].values, right.values)
    assert np.array_equal(stored["shares"].values, shares.values)
    assert stored["right"].interval == right.interval != Sample(right.values).interval
    with zipfile.ZipFile(tmp_path / "record.zip") as archive:
        content = b"".join(map(archive.read, archive.namelist()))
    assert b"Jane" not in content and "Jane".encode("utf-32-le") not in content


@pytest.mark.parametrize("seed", range(3))
def test_other_values_keep_their_mean_and_a_tight_paired_interval(seed, tmp_path):
    rng = np.random.default_rng(seed)
    first = Sample(rng.standard_t(5, (5, 2000)))
    second = Sample(first.values + rng.normal(0.01, 0.2, (5, 2000)))
    stored = round_trip(tmp_path, first=first, second=second)
    assert stored["first"].per_seed == pytest.approx(first.per_seed, abs=1e-12)
    low, high = (second - first).interval
    interval = (stored["second"] - stored["first"]).interval
    assert interval == pytest.approx((low, high), abs=0.1 * (high - low))


def test_a_damaged_or_newer_record_is_refused_by_name(tmp_path):
    path = tmp_path / "record.zip"
    write_record(Record({"key": Entry({"right": Sample(np.arange(99) % 2)})}), path)
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(CbmlibError, match=r"record\.zip is damaged"):
        read_record(path)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("index.json", json.dumps({"format_version": 2}))
    with pytest.raises(CbmlibError, match="newer cbmlib"):
        read_record(path)


def some_of_trig():
    return load("trig").subsample(200)


def confidence(model, rows):
    return predict(model, rows.x).probabilities.max(1)


def biases(data):
    network = STUDIES[-1].models(data, "joint-cbm")[0]
    return pd.DataFrame({"bias": network.head.linear.bias.tolist()}, index=data.class_names)


def experiment(scale, out, seeds=2):
    """What a notebook does: datasets, a search, curves, a measure, a table and a failed run."""
    search = [lint_search([1, 10], seeds=1)]
    study = Study("01_test", settings=BRIEF, search=search, scale=scale, seeds=seeds, out=out)
    data = study.data(keep_groups, study.data(some_of_trig), 2)
    study.run(data, ["joint-cbm", "joint-cbm+lint"], experts=[Expert()], measures=[confidence])
    with pytest.raises(RunsFailed, match="diverged"):
        study.run(data, [variant("cem", learning_rate=1e30)])
    STUDIES.append(study)
    return study, data, study.table(biases, data)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patched:
        patched.setenv("CBMLIB_JOBS", "1")
        study, _, table = experiment("standard", tmp_path_factory.mktemp("standard"))
    study.save_record()
    return study, table


@pytest.fixture
def replayed(trained, monkeypatch, tmp_path):
    """The same experiment from its record, with no way to train or to make data."""
    monkeypatch.setattr(records, "shipped_folder", lambda: trained[0].out)
    monkeypatch.delattr(grid.Grid, "scores")
    monkeypatch.delattr(grid.Grid, "models")
    monkeypatch.delitem(globals(), "load")
    return experiment("recorded", tmp_path)


def test_the_recorded_scale_gives_the_standard_runs_results(trained, replayed):
    (standard, table), (recorded, data, recorded_table) = trained, replayed
    pd.testing.assert_frame_equal(recorded_table, table)
    pd.testing.assert_frame_equal(recorded.results.table(), standard.results.table(), atol=1e-9)
    assert recorded.runs == standard.runs
    for model in ("joint-cbm", "majority"):
        gains = [
            study.results[data.name, "joint-cbm+lint", "task_accuracy"]
            - study.results[data.name, model, "task_accuracy"]
            for study in (standard, recorded)
        ]
        assert gains[0].interval == gains[1].interval


def test_fewer_seeds_are_taken_from_the_record(trained, replayed, tmp_path):
    data = replayed[1]
    study = Study("01_test", settings=BRIEF, scale="recorded", seeds=[1], out=tmp_path)
    results = study.run(data, ["joint-cbm"], experts=[Expert()])
    both = trained[0].results[data.name, "joint-cbm", "intervention_auc"].per_seed
    assert results[data.name, "joint-cbm", "intervention_auc"].mean == both[1] != both[0]


def test_whatever_was_not_recorded_is_refused_with_the_scale_that_trains_it(replayed, tmp_path):
    study, data, _ = replayed
    more_seeds = Study("01_test", settings=BRIEF, scale="recorded", seeds=3, out=tmp_path)
    curve = [Expert()]
    for call in (
        lambda: study.run(data, ["hard-cbm"], experts=curve),
        lambda: study.run(data, [variant("joint-cbm", epochs=3)], experts=curve),
        lambda: study.run(data, ["joint-cbm"], experts=[Expert(error_rate=0.1)]),
        lambda: more_seeds.run(data, ["joint-cbm"], experts=curve),
        lambda: study.data(keep_groups, data, 1),
        lambda: study.table(pd.DataFrame),
        lambda: study.models(data, "joint-cbm"),
    ):
        with pytest.raises(NotRecorded, match="scale = 'standard'"):
            call()
    with pytest.raises(CbmlibError, match="does not hold the rows"):
        data["test"]
    with pytest.raises(CbmlibError, match="No run of other is recorded"):
        Study("other", scale="recorded")
    with pytest.raises(CbmlibError, match="takes no max_steps"):
        scale_of("recorded", max_steps=2)


def test_a_readers_edit_never_gets_the_old_results(replayed, easy, recipes, tmp_path):
    study, data, _ = replayed
    for other_data in (replace(easy, name=data.name), replace(data, concept_groups={})):
        with pytest.raises(NotRecorded, match="did not make"):
            study.run(other_data, ["joint-cbm"], experts=[Expert()])

    assert len(study.table(biases, data))
    for name, value in {"starting_settings": BRIEF.changed(epochs=3), "searches": []}.items():
        with patch.object(study, name, value), pytest.raises(NotRecorded, match="`biases`"):
            study.table(biases, data)
    with patch.object(study, "starting_settings", Settings()), pytest.raises(NotRecorded):
        study.settings(data, "joint-cbm")
    with pytest.raises(CbmlibError, match="cannot tell one object from another"):
        study.table(biases, [object()])

    recipes["joint-cbm"] = replace(recipes["cem"], title="My own")
    with pytest.raises(NotRecorded, match="My own, as this notebook defines it"):
        study.run(data, ["joint-cbm"], experts=[Expert()])


def test_a_record_keeps_the_time_of_cached_work(trained, tmp_path, monkeypatch):
    monkeypatch.setenv("CBMLIB_JOBS", "1")
    again, _, _ = experiment("standard", tmp_path)
    costs = [
        [entry.seconds for entry in study.source.record.entries.values() if "runs" in entry.facts]
        for study in (trained[0], again)
    ]
    assert costs[0] == costs[1] and all(min(seconds.values()) > 0 for seconds in costs[0])


def test_a_signature_follows_what_a_notebooks_function_computes(tmp_path):
    def signed(text):
        path = tmp_path / f"cell_{len(list(tmp_path.iterdir()))}.py"
        path.write_text(text)
        cell = {"__name__": "__main__"}
        exec(compile(text, path, "exec"), cell)
        return signature(cell["measure"])

    text = (
        "LIMIT = 1\n"
        "def bound(): return [LIMIT for _ in 'ab']\n"
        "def measure(rows): return rows.size > bound()\n"
    )
    for alike in (text, "size = 3\n\n" + text, text.replace("\n", "  \n")):
        assert signed(alike) == signed(text)
    for old, new in (
        ("LIMIT = 1", "LIMIT = 2"),
        ("'ab'", "'abc'"),
        (" > ", " < "),
        ("= 1", "= {1}"),
    ):
        assert signed(text.replace(old, new)) != signed(text)
    for holder in ("pandas.DataFrame", "pandas.Series", "torch.tensor", "numpy.array"):
        held = "import numpy, pandas, torch\n" + text.replace("= 1", f"= {holder}([1])")
        assert signed(held) == signed(held) != signed(held.replace("[1]", "[2]"))


@pytest.mark.slow
@pytest.mark.parametrize("dataset", ["dot", "trig"])
def test_training_today_gives_what_notebook_01_recorded(dataset, tmp_path):
    """Another processor changes a run as another seed would, so they need only be as close."""
    page = settings_in("01", scale="standard")
    options = {"settings": page.settings_of, "out": tmp_path, "jobs": 1}
    recorded = Study("01_synthetic_leakage", scale="recorded", **options)
    today = Study("01_synthetic_leakage", scale="standard", seeds=[5], **options)
    models = ["hard-cbm", "cem", "static-cem"]
    cut_short = variant("cem", max_steps=3)  # the control, which must not pass for the record
    recorded.run(recorded.data(page.scale.read, dataset), models)
    today.run(today.data(page.scale.read, dataset), [*models, cut_short])

    def is_within_spread(model, metric):
        by_seed = recorded.results[dataset, variant(model).recipe, metric].per_seed
        distance = abs(today.results[dataset, model, metric].mean - by_seed.mean())
        # Five seeds can agree exactly, and a sixth still differ by a point.
        return distance <= 4 * by_seed.std(ddof=1) + 0.015

    for metric in ("task_accuracy", "concept_accuracy", "intervened_accuracy"):
        assert all(is_within_spread(model, metric) for model in models), metric
        assert not is_within_spread(cut_short, metric)
