"""Kills, full disks, damaged entries, failing runs and shared caches change no table."""

import errno
import json
import os
import resource
import signal
import subprocess
import sys
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path

import grids
import numpy as np
import pandas as pd
import pytest
import torch
from grids import entries, wait_until

from cbmlib import CbmlibError
from cbmlib.cache import read, scratch_folder, write
from cbmlib.models import Settings, load, save
from cbmlib.report.verdicts import conclude
from cbmlib.study import Study, variant
from cbmlib.study.run import Run
from cbmlib.study.workers import Task, Workers
from cbmlib.training.stages import train_from

pytestmark = pytest.mark.slow


@pytest.fixture
def trainings(monkeypatch):
    """The recipes that this process trains."""
    recipes = []

    def noting(start, recipe, *arguments, **options):
        recipes.append(recipe)
        return train_from(start, recipe, *arguments, **options)

    monkeypatch.setattr("cbmlib.study.run.train_from", noting)
    return recipes


def start(jobs, **options):
    command, pipe = [sys.executable, grids.__file__, str(jobs)], subprocess.PIPE
    return subprocess.Popen(command, stdout=pipe, stderr=pipe, text=True, **options)


@pytest.mark.parametrize(("how", "jobs"), [(signal.SIGKILL, 2), (signal.SIGINT, 1)])
def test_a_stopped_grid_continues(how, jobs, cache, serial_table, trainings):
    # A shell's background job ignores Ctrl-C, and its children would inherit that.
    listen = partial(signal.signal, signal.SIGINT, signal.default_int_handler)
    process = start(jobs, preexec_fn=listen)
    wait_until(lambda: len(entries(cache)) >= 2)
    process.send_signal(how)
    process.communicate(timeout=60)  # the pipes stay open while any of its workers lives
    finished = len(entries(cache))
    assert process.returncode != 0 and finished < grids.TRAININGS

    assert grids.table(jobs=1) == serial_table
    assert len(trainings) == grids.TRAININGS - finished

    assert bool(list(cache.glob("scratch/*/data"))) == (how == signal.SIGKILL)
    with scratch_folder():  # as the next grid with workers would make one
        assert not list(cache.glob("scratch/*/data"))


def test_two_processes_share_a_cache(cache, serial_table, trainings):
    other = start(1)
    wait_until(lambda: entries(cache))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*damaged")
        assert grids.table(jobs=1) == serial_table
    its_table, its_errors = other.communicate()
    assert its_table == serial_table and "damaged" not in its_errors
    assert trainings  # so this process did not come too late to share the work


def test_a_write_that_is_cut_short_leaves_nothing(cache, serial_table):
    """A limit on the size of files makes the system itself refuse the write halfway."""
    process = start(
        1, preexec_fn=partial(resource.setrlimit, resource.RLIMIT_FSIZE, (3 * 10**5,) * 2)
    )
    assert "File too large" in process.communicate()[1]
    assert 0 < len(entries(cache)) < grids.TRAININGS
    assert not list(cache.rglob(".*"))
    assert grids.table(jobs=1) == serial_table


def test_a_full_disk_stops_the_grid_at_once(cache, serial_table, trainings, monkeypatch):
    write_bytes = Path.write_bytes

    def until_full(path, content):
        if len(trainings) < 3:
            return write_bytes(path, content)
        write_bytes(path, content[:100])
        raise OSError(errno.ENOSPC, "No space left on device")

    with (
        monkeypatch.context() as patched,
        pytest.raises(OSError, match=r"No space.*models. Free.*CBMLIB_CACHE"),
    ):
        patched.setattr(Path, "write_bytes", until_full)
        grids.table(jobs=1)
    assert len(trainings) == 3 and not list(cache.rglob(".*"))
    assert grids.table(jobs=1) == serial_table
    assert len(trainings) == grids.TRAININGS + 1  # only the model that did not fit is trained again


def flipped(content, place):
    return content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :]


@pytest.mark.parametrize("jobs", [1, 2])
def test_damaged_entries_are_computed_again(jobs, cache, serial_table):
    grids.table(jobs=1)
    model = entries(cache)[-1]
    model.write_bytes(flipped(model.read_bytes(), -9))  # still a well-formed file
    scores = [path for path in entries(cache, "scores") if "static-cem-bl" in path.name]
    for path in scores:
        path.write_bytes(path.read_bytes()[:-8])
    with pytest.warns(UserWarning, match="damaged") as warned:
        assert grids.table(jobs=jobs) == serial_table
    assert all(any(path.name in str(w.message) for w in warned) for path in [model, *scores])
    assert not list(cache.glob("scratch/*"))


@pytest.mark.filterwarnings("ignore:The cache entry")
def test_no_flipped_bit_or_cut_goes_unnoticed(tmp_path):
    path, arrays = tmp_path / "entry", {"a": np.arange(3.0), "count": np.array(7)}
    write(path, arrays, {"seed": 3})
    whole = path.read_bytes()
    assert read(path).record == {"seed": 3}
    for place in range(len(whole)):
        for damaged in (whole[:place], flipped(whole, place)):
            path.write_bytes(damaged)
            assert read(path) is None


def test_a_repeat_computes_nothing(cache, serial_table, monkeypatch):
    grids.table(jobs=1)
    monkeypatch.delattr(Run, "model")
    assert grids.table(jobs=1) == serial_table


def test_scores_follow_the_scored_rows_and_groups(easy, cache, trainings):
    def area(data):
        results = Study("test", seeds=1, jobs=1).run(data, [model], experts=[grids.Expert()])
        return results["easy", model, "intervention_auc"].mean

    model, test = variant("joint-cbm", epochs=20, learning_rate=0.05), easy["test"]
    blurred = replace(easy, splits={**easy.splits, "test": replace(test, x=test.x[::-1])})
    areas = {area(easy), area(blurred)}
    assert len(areas) == 2 and trainings == ["joint-cbm"]
    assert area(replace(blurred, concept_groups={"ab": [0, 1]})) not in areas
    assert (
        trainings == ["joint-cbm"] * 2
    )  # training may intervene on whole groups, so it reads them


@pytest.mark.parametrize("jobs", [1, 2])
def test_a_diverged_run_is_named_and_costs_no_other(jobs, easy, cache, trainings):
    study = Study("test", settings=Settings(epochs=2), seeds=[5, 6], jobs=jobs)
    wild = variant("cem", learning_rate=1e30)
    with pytest.raises(CbmlibError, match="2 of 4 runs failed") as raised:
        study.run(easy, [wild, "joint-cbm"])
    assert "cem (learning_rate=1e+30) on easy, seed 6: Training cem diverged" in str(raised.value)
    assert "cem" not in set(study.results.table()["model"])
    trainings.clear()
    Study("test", settings=Settings(epochs=2), seeds=[5, 6], jobs=1).run(easy, ["joint-cbm"])
    assert not trainings


def test_overflow_on_the_test_rows_is_no_score(easy, cache):
    huge = replace(easy["test"], x=np.full_like(easy["test"].x, 3e38))
    with pytest.raises(CbmlibError, match="logit-cbm on easy, seed 0: logit-cbm overflows"):
        Study("test", settings=Settings(epochs=1), seeds=1).run(
            replace(easy, splits={**easy.splits, "test": huge}), ["logit-cbm"]
        )


def test_a_task_that_kills_its_process_costs_no_other(cache, tmp_path):
    names = ["a", "b", "fatal", "c", "d"]
    tasks = [Task(name, partial(grids.note_or_die, tmp_path / name)) for name in names]
    with pytest.raises(CbmlibError, match=r"(?s)1 of 5 runs failed.*fatal: Its process died"):
        Workers(jobs=2).finish(tasks, "test")
    assert all((tmp_path / name).exists() for name in "abcd")


def test_local_workers_divide_the_cores(cache, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "64")
    monkeypatch.setattr("cbmlib.study.workers.cpu_count", lambda: 3)
    answers = Workers(jobs=2).finish([Task("", grids.process_and_threads)] * 4, "test")
    assert all(process != os.getpid() and threads == 1 for process, threads in answers)


def test_results_record_how_they_were_made(easy, cache, tmp_path):
    study, model = (
        Study("07_test", seeds=[4], device="cpu", out=tmp_path),
        variant("cem", epochs=1, dropout=0.3),
    )
    study.run(easy, [model])
    conclude(study, [])
    (row,) = pd.read_csv(tmp_path / "results" / "07_runs.csv").to_dict("records")
    assert (row["seed"], row["device"], row["numpy"]) == (4, "cpu", np.__version__)
    assert json.loads(row["settings"])["dropout"] == 0.3

    save(study.models(easy, model)[0], tmp_path / "model")
    scores = read(entries(cache, "scores")[0]).record
    for made in (load(tmp_path / "model").provenance, scores["provenance"]):
        assert (made["seed"], made["device"]) == (4, "cpu")
        assert torch.__version__.startswith(made["versions"]["torch"])
    assert scores["settings"]["dropout"] == 0.3


def test_the_cache_is_shown_and_cleared(cli, easy, cache):
    Study("test", settings=Settings(epochs=1), seeds=2, jobs=1).run(easy, ["cem"])
    abandoned = cache / "scratch" / f"cbmlib-{'a' * 32}"
    abandoned.mkdir(parents=True)
    (abandoned / "data").touch()

    def counts():
        lines = [line.split() for line in cli("cache")[1].out.splitlines()[2:]]
        return {kind: int(count) for kind, count, *_ in lines if count != "0"}

    assert counts() == {"models": 2, "scores": 2, "scratch": 1}
    assert "Did you mean 'models'" in cli("cache", "clear", "scores", "model")[0]
    assert cli("cache", "clear", "models")[0] == 0
    assert counts() == {"scores": 2, "scratch": 1}
    assert cli("cache", "clear")[0] == 0
    assert counts() == {}
