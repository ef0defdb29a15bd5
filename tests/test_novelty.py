"""Marking inputs that are unlike the training rows, and what `predict` adds for an expert."""

import io
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist

from cbmlib import CbmlibError, novelty
from cbmlib.cli.model_folder import save_folder
from cbmlib.data import ConceptData, Split, from_table
from cbmlib.interventions import next_concept
from cbmlib.models import Settings
from cbmlib.novelty import fit_novelty, load_novelty, save_novelty
from cbmlib.training import train

pytestmark = [
    pytest.mark.usefixtures("no_anchors"),
    pytest.mark.filterwarnings("ignore::cbmlib.errors.Note"),
]
STORED = Path(__file__).parent / "stored"


def clusters(rows, width=20, seed=0):
    """Three classes, which lie far apart in the first two of many features."""
    rng = np.random.default_rng(seed)
    y = rng.integers(3, size=rows)
    x = rng.normal(size=(rows, width))
    x[:, :2] += 12 * np.eye(3, 2)[y]
    return Split(x, np.eye(3, 2)[y], y)


def fitted(training, validation):
    splits = {"train": training, "val": validation, "test": validation}
    data = ConceptData("clusters", splits, ["a", "b"], [*"01234"])
    model = train("joint-cbm", data, Settings(max_steps=1), device="cpu")
    return model, fit_novelty(model, data)


def test_the_distances_are_mahalanobis_distances(monkeypatch):
    monkeypatch.setattr(novelty, "RIDGE", 1e-9)
    monkeypatch.setattr(novelty, "CROWD", 1)
    rows = clusters(300, width=6)
    new = clusters(20, width=6, seed=1).x
    means = np.array([rows.x[rows.y == label].mean(0) for label in range(3)])

    def squared(centres, residuals):
        precision = np.linalg.inv(np.cov(residuals.T, bias=True))
        return cdist(new, centres, "mahalanobis", VI=precision).min(1) ** 2

    overall = squared([rows.x.mean(0)], rows.x)
    relative = squared(means, rows.x - means[rows.y]) - overall
    distances = novelty._fitted(rows.x, rows.y, rows.units).distances(new)
    assert distances == pytest.approx(np.column_stack([overall, relative]), abs=1e-3)


def test_a_wild_input_and_one_between_the_classes_are_marked(tmp_path):
    model, learned = fitted(clusters(600), clusters(400, seed=1))
    ordinary = clusters(4000, seed=2).x
    wild = ordinary[:100] + 12 * np.eye(20)[7]
    between = ordinary[:100].copy()
    between[:, :2] = 4  # the mean of all rows
    assert np.mean(learned.scores(model, ordinary) > 1) == pytest.approx(0.05, abs=0.025)
    assert (learned.scores(model, wild) > 1).all()
    assert (learned.scores(model, between) > 1).all()

    save_novelty(learned, tmp_path / "novelty")
    loaded = load_novelty(tmp_path / "novelty")
    assert loaded.scores(model, wild) == pytest.approx(learned.scores(model, wild))


@pytest.mark.parametrize("rows", [19, 39, 199])
def test_few_validation_rows_mark_no_more_ordinary_rows(rows):
    draws = np.random.default_rng(0).random((2000, rows, 2))
    # Of uniform distances, the share that passes neither threshold is their product.
    marked = [1 - novelty._thresholds(draw).clip(max=1).prod() for draw in draws]
    assert 0.04 < np.mean(marked) < 0.052


def test_too_few_rows_or_groups_are_refused():
    with pytest.raises(CbmlibError, match="19 validation rows"):
        fitted(clusters(100), clusters(18))
    with pytest.raises(CbmlibError, match="10 training rows or groups"):
        fitted(replace(clusters(100), groups=np.arange(100) % 9), clusters(30))


@pytest.mark.parametrize("copies", [1, 8])
def test_a_lone_persons_class_or_category_stores_nothing_of_their_record(copies):
    rows = clusters(300)
    rows.x[:, -1] = 0
    rows.x[:copies, -1] = 1  # their own category
    rows.y[:copies] = 4  # their own class
    units = np.arange(300).clip(min=copies - 1)
    learned = novelty._fitted(rows.x, rows.y, units)
    covariance = learned.axes.T * learned.variances[:-1] @ learned.axes
    assert len(learned.class_means) == 3
    assert covariance[-1, :-1] == pytest.approx(0, abs=1e-5)


def test_the_file_is_small_and_spans_few_of_the_rows(tmp_path):
    x = np.random.default_rng(0).normal(size=(1400, 2048)).astype(np.float32)
    numbers = np.arange(1400)
    save_novelty(novelty._fitted(x, numbers % 200, numbers), tmp_path / "novelty")
    assert (tmp_path / "novelty").stat().st_size < 3.5e6
    assert len(novelty._fitted(x[:50], numbers[:50] % 2, numbers[:50]).axes) == 10


def table_of(rows, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, 2))
    table = pd.DataFrame(x + rng.normal(0, 0.5, x.shape), columns=["x_a", "x_b"])
    sites = rng.choice(["north", "south"], rows)
    return table.assign(x_site=sites, a=x[:, 0] > 0, b=x[:, 1] > 0, use=(x > 0).all(1))


def saved(folder, rows):
    data = from_table(table_of(rows), "use", "a,b", features="x_*")
    model = train("independent-cbm", data, Settings(epochs=20, learning_rate=0.2), device="cpu")
    folder.mkdir()
    save_folder(folder, model, data)
    return model, data


@pytest.fixture
def predicted(cli, tmp_path, monkeypatch):
    """Return the table and the notes of `cbmlib predict`."""
    monkeypatch.chdir(tmp_path)

    def run(folder, table, *options):
        table.to_csv("new.csv", index=False)
        code, printed = cli("predict", folder, "new.csv", *options)
        assert code == 0
        return pd.read_csv(io.StringIO(printed.out)), printed.err

    return run


def test_predict_marks_a_wrong_unit_and_an_unseen_category_but_no_blank(predicted):
    saved(Path("run"), 600)
    new = pd.DataFrame(
        {"x_a": [1, 100, 1, np.nan], "x_b": 1, "x_site": ["north", "north", "west", "south"]}
    )
    results, notes = predicted("run", new)
    assert list(results["unlike training"]) == ["no", "yes", "yes", "no"]
    assert "2 of 4 inputs are marked" in notes
    assert "check next" not in results


def test_predict_names_the_concept_to_check_after_those_that_are_given(predicted):
    model, data = saved(Path("run"), 600)
    new = table_of(30, seed=1)
    results, _ = predicted("run", new, "--check-next")
    advice = next_concept(model, data.inputs(new))
    assert list(results["check next"]) == list(advice.names)
    assert set(advice.names) == {"a", "b"}
    assert results["check gain"].to_numpy() == pytest.approx(advice.gain, abs=1e-5)

    partly = new.assign(b=new["b"].where(new.index < 10))
    results, _ = predicted("run", partly, "--check-next", "--use-concepts", "--set=a=yes")
    assert list(results["check next"].fillna("")) == [""] * 10 + ["b"] * 20


def test_a_folder_that_cannot_mark_says_why_and_a_mixed_one_is_refused(predicted, cli):
    saved(Path("run"), 600)
    saved(Path("small"), 60)
    shutil.copytree("run", "partial", ignore=shutil.ignore_patterns("novelty*"))
    older = STORED / "folder-version-2"
    cases = {
        "too few rows": ("small", table_of(3)),
        "is missing": ("partial", table_of(3)),
        "earlier release": (older, pd.read_csv(older / "rows.csv")),
    }
    for cause, arguments in cases.items():
        results, notes = predicted(*arguments)
        assert "cannot mark" in notes and cause in notes
        assert "novelty" not in results
    shutil.copy("small/novelty.safetensors", "run")
    table_of(3).to_csv("new.csv")
    assert "different runs" in cli("predict", "run", "new.csv")[0]
