"""The audit's finding and verdicts, on cases and models whose answers are known."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import expit

import cbmlib
from cbmlib.auditing import by_concept
from cbmlib.data import ConceptData, Split, Texts
from cbmlib.data.known_leakage import known_case
from cbmlib.measures.bends import is_curved
from cbmlib.measures.benign import Truth
from cbmlib.measures.repeats import copies

pytestmark = pytest.mark.slow
SMALL = {"rows": 1000, "columns": 12}


@pytest.mark.parametrize(
    ("family", "leak", "sizes", "finding", "words"),
    [
        ("twice", 0, SMALL, "none", "planted"),
        ("patients", 0, SMALL, "inconclusive", "groups"),
        ("patients", 0, {"concepts": 40, "columns": 50, "rows": 1000}, "inconclusive", "groups"),
        ("blanks", 0, SMALL, "none", "linear function"),
        ("parity", 0, {"concepts": 25, "rows": 1000}, "inconclusive", "intricate"),
        ("parity", 0, {"concepts": 110, "columns": 120, "classes": 4}, "inconclusive", "intricate"),
        ("beside-network", 0.2, {"concepts": 25, "columns": 30, "rows": 1500}, "found", "bound"),
        ("faint-axis", 0.3, {"rows": 500, "columns": 160}, "found", "what the leak is"),
        ("centres", 0.1, {"rows": 50, "columns": 12}, "inconclusive", "more rows"),
        ("spread", 0.1, {"rows": 600, "classes": 10, "columns": 60}, "inconclusive", "more rows"),
    ],
)
def test_the_finding_and_its_reason(family, leak, sizes, finding, words):
    case = known_case(family, leak, **sizes)
    result = cbmlib.audit(case.concepts, case.labels, case.representation)
    assert result.finding == finding and words in result.sentence + result.advice
    stored = json.loads(json.dumps(result.to_dict(), allow_nan=False))
    assert (stored["finding"], stored["found"]) == (finding, finding == "found")


def test_a_leak_of_the_reported_smallest_size_is_found():
    quiet = known_case("centres", **SMALL)
    smallest = cbmlib.audit(quiet.concepts, quiet.labels, quiet.representation).smallest_leak
    case = known_case("centres", smallest, **SMALL)
    assert smallest <= 0.05 and cbmlib.audit(case.concepts, case.labels, case.representation).found


def test_a_strong_leak_in_few_dimensions_is_not_taken_for_patients():
    x = np.random.default_rng(0).normal(size=(1500, 4))
    assert cbmlib.audit(x[:, 0] > 0, (x[:, 1] > 0) + 2 * (x[:, 2] * x[:, 3] > 0), x).found


def test_a_saturating_unit_is_curved_however_many_concepts_it_reads():
    rng = np.random.default_rng(0)
    c = rng.integers(2, size=(2000, 110))
    y = rng.integers(3, size=2000)
    linear = (c - 0.5) @ rng.normal(size=(110, 20)) / 3 + y[:, None] + rng.normal(size=(2000, 20))
    first = Truth(c, y).given_c
    assert is_curved(first, np.tanh(linear / 2)) and not is_curved(first, linear)


def test_a_rare_label_that_is_given_away_is_found():
    rng = np.random.default_rng(0)
    y = rng.random(3000) < 0.007
    c = rng.integers(2, size=(3000, 2))
    assert cbmlib.audit(c, y, y + rng.normal(0, 0.1, 3000)).found


def test_blanks_in_nearly_every_row_bar_a_finding():
    rng = np.random.default_rng(0)
    c = rng.integers(2, size=(400, 12))
    result = cbmlib.audit(np.where(rng.random(c.shape) < 0.4, np.nan, c), c[:, 0], c)
    assert result.leakage.low > 0 and result.finding == "inconclusive" and "blank" in result.reason


def test_a_hard_models_equal_rows_are_no_copies():
    rng = np.random.default_rng(0)
    c = rng.integers(2, size=(600, 5))
    mixed = rng.normal(size=(5, 20))
    named = c @ 2 ** np.arange(5)
    for y in (rng.integers(2, size=600), named):
        assert len(set(copies(c, y, np.tanh(c @ mixed)))) == 600


def test_a_rare_label_does_not_make_equal_rows_copies():
    rng = np.random.default_rng(0)
    c = rng.integers(2, size=(1500, 6))
    y = (rng.random(1500) < 0.015).astype(int)
    assert len(set(copies(c, y, c.astype(float)))) == 1500


def test_a_patients_rows_do_not_lower_the_ceiling():
    rng = np.random.default_rng(0)
    patient = np.arange(1500) // 15
    c = rng.integers(2, size=(100, 25))[patient]
    y = rng.integers(2, size=100)[patient]
    side = 1.5 * y + rng.normal(size=1500)
    result = cbmlib.audit(c, y, side, groups=patient)
    assert result.found and result.ceiling.estimate == pytest.approx(np.log(2), abs=0.1)
    assert "groups" in cbmlib.audit(c, y, side).advice


def test_a_function_of_soft_concepts_is_no_leak():
    rng = np.random.default_rng(0)
    scores = rng.random((1500, 4))
    rounded = scores > 0.5
    result = cbmlib.audit(scores, rng.random(1500) < expit(3 * (rounded.sum(1) - 2)), rounded)
    assert result.finding == "inconclusive" and "soft" in result.advice


def test_a_class_that_blanks_hide_bars_the_finding_none():
    rng = np.random.default_rng(0)
    c = rng.integers(2, size=(900, 2)).astype(float)
    y = rng.integers(3, size=900)
    c[y == 2, 1] = np.nan
    result = cbmlib.audit(c, y, y == 2)
    assert result.finding == "inconclusive" and "Fill in" in result.advice


def test_a_sample_bounds_the_memory(monkeypatch):
    monkeypatch.setattr("cbmlib.auditing.case.MAX_ROWS_BY_CLASSES", 400)
    y = np.arange(1000) % 2
    result = cbmlib.audit(np.zeros(1000), y, y)
    assert (result.rows, result.rows_used, result.found) == (1000, 200, True)


@pytest.fixture(scope="module")
def fruit():
    """The label's logit is the sum of two concepts' parts and of one hidden number."""
    rng = np.random.default_rng(0)

    def draw(rows):
        c = rng.integers(2, size=(rows, 2))
        hidden = rng.normal(size=rows)
        y = rng.random(rows) < expit(part(c) + 2.5 * hidden)
        return Split(np.column_stack([c, hidden]), c, y)

    splits = {"test": draw(2500), "train": draw(500), "val": draw(100)}
    return ConceptData("fruit", splits, ["ripe", "red"], ["keep", "<sell>"])


def part(c):
    return 2.2 * (2 * c - 1).sum(1)


def set_to(x, c, mask):
    return part(torch.where(mask, c, x[:, :2]))


# Each with the columns of x that its head reads: first the aligned ones, then the residual.
MODELS = {
    "pure": (lambda x, c, mask: 0.55 * set_to(x, c, mask), [0, 1]),
    "benign": (lambda x, c, mask: set_to(x, c, mask) + 2.5 * x[:, 2], [0, 1, 2]),
    "ignoring": (lambda x, c, mask: part(x[:, :2]) + 2.5 * x[:, 2], [0, 1, 0, 1, 2]),
    "insufficient": (lambda x, c, mask: 0.6 * set_to(x, c, mask) + 2 * (x[:, 2] > 1), [0, 1, 3]),
}


@pytest.mark.parametrize(
    ("name", "finding", "verdicts", "agreement", "advice"),
    [
        ("pure", "none", "no yes yes no", 1, "a path to the label"),
        ("benign", "found", "yes yes yes yes", 1, "what the leak is"),
        ("ignoring", "found", "yes no no no", 0, "anchor=fit_anchor(data)"),
        ("insufficient", "found", "no yes yes no", 1, "the model loses that"),
    ],
)
def test_the_verdicts(name, finding, verdicts, agreement, advice, fruit, monkeypatch):
    monkeypatch.setattr(by_concept, "_between_concepts", lambda *_: {})  # slow, and not read here
    monkeypatch.setattr(by_concept, "_field_scores", lambda *_: {})
    model, read = MODELS[name]

    def representation(x):
        return torch.column_stack([x, x[:, 2] > 1])[:, read]

    result = cbmlib.audit_model(
        model,
        fruit,
        representation=representation,
        aligned={0: 0, 1: 1},
        reads_concepts=name != "ignoring",
    )
    answers = result.sufficient, result.localized, result.follows_concepts, result.benign
    assert (result.finding, " ".join(answers)) == (finding, verdicts) and advice in result.advice
    assert result.what_if_agreement.estimate == pytest.approx(agreement, abs=0.15)


def test_no_verdict_rests_on_too_little_power_or_on_undeclared_parts(fruit):
    rng = np.random.default_rng(0)
    rows = fruit["test"][:200]
    wide = np.column_stack([rows.x, rng.normal(size=(200, 300))]) @ rng.normal(size=(303, 303))
    pure = cbmlib.audit(rows.c, rows.y, rows.c, features=wide, aligned={0: 0})
    assert "yes" not in (pure.sufficient, pure.localized)
    assert cbmlib.audit(rows.c, rows.y, rows.x, features=rows.x).sufficient == "unknown"


@pytest.mark.usefixtures("brief_audits")
def test_the_page_leads_with_the_answers_and_shows_the_rows_that_the_leak_decides(fruit, tmp_path):
    rows = fruit["test"][:600]
    texts = Texts(f"<b>{ripe:g} {red:g} {hidden:.3f}" for ripe, red, hidden in rows.x)
    data = replace(fruit, splits=fruit.splits | {"test": replace(rows, x=texts)})

    def numbers(texts):
        return torch.tensor([[*map(float, text[3:].split())] for text in texts])

    def model(texts, c, mask):
        return MODELS["benign"][0](numbers(texts), c, mask)

    result = cbmlib.audit_model(model, data, representation=numbers, examples=True)
    for example in result.examples:  # the hidden number has outvoted the concepts
        assert example.label == fruit.class_names[rows.y[example.row]] != example.from_concepts
        assert (rows.x[example.row, 2] > 0) == rows.y[example.row]
    result = replace(result.placed(pd.DataFrame({"line": np.arange(600) + 2})), notes=["A note."])
    result.save_html(tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text("utf-8")
    first = result.examples[0].row
    shown = texts.items[first].replace("<b>", "&lt;b&gt;")
    order = ["What else", "What should I do", shown, f"line {first + 2}", "Benign: unknown"]
    places = [page.index(text) for text in (*order, "is test_the_page", "Interventions", "A note.")]
    assert places == sorted(places) and "<sell>" not in page


def test_the_measures_by_concept_are_the_same_on_all_cores(monkeypatch):
    case = known_case("soft", 0.2, rows=100, concepts=2)
    arrays = case.concepts, case.labels, case.representation[..., None]
    alone = cbmlib.audit(*arrays, aligned={0: 0, 1: 1})
    monkeypatch.setattr(by_concept, "LARGE_WORK", 0)
    monkeypatch.setenv("CBMLIB_JOBS", "2")
    assert alone.by_concept and alone.between_concepts and alone.localization
    assert cbmlib.audit(*arrays, aligned={0: 0, 1: 1}).to_dict() == alone.to_dict()
