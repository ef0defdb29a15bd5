"""`cbmlib.audit` and `cbmlib.audit_model`, on cases whose answers are known by construction."""

import base64
import json
import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import digamma

import cbmlib
from cbmlib import CbmlibError
from cbmlib.auditing import by_concept
from cbmlib.data import load
from cbmlib.data.known_benign import benign_case
from cbmlib.measures import benign, field_scores
from cbmlib.models import RECIPES, Settings, predict
from cbmlib.models.inference import columns
from cbmlib.training import train
from cbmlib.widgets import Corrector

HOSTILE = "<script>alert('$x^$')</script> 色"


def planted(rows=1500):
    """Three fair concepts of two columns each. The second holds the label, the third the first."""
    rng = np.random.default_rng(0)
    c = rng.integers(2, size=(rows, 3))
    y = rng.integers(2, size=rows)
    r = np.stack([c, np.column_stack([0 * y, y, c[:, 0]])], 2) + 0.1 * rng.normal(size=(rows, 3, 2))
    return c, y, r


@pytest.fixture(scope="module")
def result():
    c, y, r = planted()
    return cbmlib.audit(pd.DataFrame(c, columns=["clean", HOSTILE, "nosy"]), y, r)


@pytest.mark.slow
def test_a_planted_leak_is_traced_to_its_concept(result):
    assert result.found and result.informative and "tends to be low" in result.sentence
    assert result.leakage.estimate == pytest.approx(np.log(2), abs=0.03)
    assert result.ceiling.estimate == pytest.approx(np.log(2), abs=0.01)
    leaks = [leak.estimate for leak in result.by_concept.values()]
    assert leaks == pytest.approx([0, np.log(2), 0], abs=0.03)
    for source, row in result.between_concepts.items():
        for target, leak in row.items():
            truth = np.log(2) * ((source, target) == ("nosy", "clean"))
            assert leak.estimate == pytest.approx(truth, abs=0.03)
    # One of nine AUCs is 1 where the oracle's is 1/2.
    assert result.scores["ois"] == pytest.approx(2 * 0.5 / 3, abs=0.04)


@pytest.mark.slow
def test_the_page_stands_alone_and_keeps_names_as_text(result, tmp_path):
    result.save_html(tmp_path / "report.html", HOSTILE)
    page = (tmp_path / "report.html").read_text("utf-8")
    plots = [base64.b64decode(data).decode() for data in re.findall(r'xml;base64,([^"]+)"', page)]
    assert "色" in plots[0]
    assert "which-concepts-leak.pdf" not in page and "leakage.pdf" in page  # 色 would be a box
    assert not any("<script" in text for text in (page, *plots))
    assert "&lt;script&gt;" in page and not re.search(r'(src|href)="(?!data:)', page)


@pytest.mark.slow
def test_json_holds_plain_values(result):
    stored = json.loads(json.dumps(result.to_dict(), allow_nan=False))
    assert (stored["rows"], stored["format_version"]) == (1500, 1)
    assert stored["leakage"]["estimate"] == pytest.approx(np.log(2), abs=0.03)
    assert stored["between_concepts"]["nosy"]["clean"]["low"] > 0.5


@pytest.mark.slow
def test_related_concepts_with_many_states_do_not_leak_into_each_other():
    rng = np.random.default_rng(0)
    first = rng.integers(30, size=900)
    c = np.column_stack([first, (7 * first + 3) % 30])
    result = cbmlib.audit(
        c, rng.integers(2, size=900), rng.normal(size=(900, 2)), columns={0: [0, 1]}
    )
    assert abs(result.between_concepts["c0"]["c1"].estimate) < 0.01
    assert not result.scores and "were not measured" in result.notes[-1]


@pytest.mark.parametrize(("sufficient", "localized"), [(True, False), (False, True)])
@pytest.mark.slow
def test_each_side_of_definition_5_1_is_near_its_exact_value(sufficient, localized, monkeypatch):
    monkeypatch.setattr(by_concept, "_between_concepts", lambda *_: {})  # slow, and not read here
    monkeypatch.setattr(by_concept, "_field_scores", lambda *_: {})
    case = benign_case(sufficient, localized, rows=2500)
    bit = 0.36806
    assert case.sufficiency == pytest.approx((bit * sufficient, bit), abs=1e-4)
    assert case.localization["c1"] == pytest.approx((bit * localized, bit), abs=1e-4)
    result = cbmlib.audit(**case.arguments)
    measured = {"": result.sufficiency, **result.localization}
    for name, (left, right) in {"": case.sufficiency, **case.localization}.items():
        sides = measured[name]
        assert (sides.left.estimate, sides.right.estimate) == pytest.approx((left, right), abs=0.05)
        assert sides.difference.low < left - right < sides.difference.high


@pytest.mark.slow
def test_a_hard_choice_that_the_residual_fixes_is_not_localized():
    rng = np.random.default_rng(0)
    residual = rng.normal(size=(2000, 16))
    c = residual @ rng.normal(size=(16, 2)) > 0
    y = np.where(rng.random(2000) < 0.1, rng.integers(4, size=2000), c @ [2, 1])
    truth = benign.Truth(c, y)
    aligned = {"c0": c[:, :1] * 1.0, "c1": c[:, 1:] * 1.0}
    test = benign.localization(
        truth, ["c0"], aligned, residual, concepts="predicted", only_shortfall=False
    )
    assert abs(test.left.mean) < 0.04 and test.right.mean > 0.4 and test.verdict == "no"


@pytest.mark.slow
def test_a_residual_that_knows_no_concept_overshoots_by_the_chain_rule():
    """With y = c xor r, the concept says nothing alone, and ln 2 nats once r is known."""
    c, residual = np.random.default_rng(0).integers(2, size=(2, 400, 1))
    truth = benign.Truth(c, c ^ residual)
    useless = {"c0": np.zeros((400, 1))}
    test = benign.localization(
        truth, ["c0"], useless, residual * 1.0, concepts="true", only_shortfall=True
    )
    assert (test.left.mean, test.right.mean) == pytest.approx((np.log(2), 0), abs=0.02)
    assert test.verdict == "yes" and test.sides.verdict(only_shortfall=False) == "no"


@pytest.mark.slow
def test_complete_concepts_make_the_test_uninformative():
    c, _, r = planted(400)
    result = cbmlib.audit(c, c[:, 0] ^ c[:, 1], r)
    assert result.finding == "uninformative" and not result.by_concept
    assert result.ceiling.estimate < 0.01 and not result.found
    assert not result.informative and "uninformative" in result.sentence


@pytest.mark.slow
@pytest.mark.usefixtures("brief_audits")
def test_every_kind_of_input_gives_the_same_audit():
    c, y, r = planted(300)
    r = r.reshape(300, -1).astype(np.float32)
    plain = cbmlib.audit(c, y, r).leakage
    text = pd.DataFrame(np.array(["no", "Yes ", "yes"])[c * (1 + np.arange(300) % 2)[:, None]])
    for inputs in (
        (torch.tensor(c).bool(), torch.tensor(y), torch.tensor(r, requires_grad=True)),
        (text, pd.DataFrame({"y": np.array(["a", "b"])[y]}), pd.DataFrame(r)),
        (pd.DataFrame(c).astype("Int64"), pd.Series(y, dtype="category"), r.tolist()),
    ):
        assert cbmlib.audit(*inputs).leakage == plain


def test_a_blank_is_a_state_of_its_own_if_no_other_rows_are_left():
    _, y, _ = planted(300)
    telling = np.where(y == 1, np.nan, 0)  # were a blank read as 0, this would say nothing
    result = cbmlib.audit(telling, y, y)
    assert result.blank_concepts == y.sum() and result.ceiling.estimate < 0.01


@pytest.mark.parametrize(("estimator", "unit"), [("predictor", "nats"), ("matrix", "divergence")])
@pytest.mark.slow
@pytest.mark.usefixtures("brief_audits")
def test_the_published_estimators_stay_selectable(estimator, unit):
    c, y, r = planted(300)
    result = cbmlib.audit(c, y, r[:, 1], estimator=estimator)
    assert (
        result.leakage.estimate == cbmlib.measures.leakage(c, y, r[:, 1], estimator=estimator).mean
    )
    assert result.unit == unit and json.dumps(result.to_dict(), allow_nan=False)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"labels": np.zeros(100)}, "single class"),
        ({"labels": np.arange(99) % 2}, "there are 99 labels"),
        ({"labels": np.arange(100)}, "too few for 100 classes"),
        ({"labels": [None, *"ab" * 49, "a"]}, "NaN"),
        ({"concepts": np.full(100, 1.3)}, "no score from 0 to 1"),
        ({"representation": np.full(100, np.inf)}, "NaN or infinite"),
        ({"representation": ["a"] * 100}, "array of numbers"),
        ({"groups": np.arange(100) % 3}, "3 groups are too few"),
        ({"columns": {"c9": [0]}}, "Unknown concept 'c9'"),
        ({"aligned": {0: [2]}}, "no column 2"),
        ({"estimator": "nestled"}, "Did you mean 'nested'"),
        (
            {
                "concepts": pd.Series(np.arange(100) % 2),
                "labels": pd.Series(np.arange(100) % 2)[::-1],
            },
            "different orders",
        ),
    ],
)
def test_bad_input_names_its_cause(change, message):
    c, y, r = planted(100)
    with pytest.raises(CbmlibError, match=message):
        cbmlib.audit(**{"concepts": c, "labels": y, "representation": r[:, 0], **change})


def test_ctl_and_icl_follow_their_formulas():
    rng = np.random.default_rng(0)
    c = rng.integers(2, size=(400, 2))
    y = rng.integers(2, size=400)
    scores = c + 3 * y[:, None] + rng.normal(size=(400, 2))

    def entropy(*columns):
        shares = np.unique(np.column_stack(columns), axis=0, return_counts=True)[1] / 400
        return -(shares * np.log(shares)).sum()

    def counted(a, b):
        return entropy(a) + entropy(b) - entropy(a, b)

    def with_label(a):
        gaps = abs(a[:, None] - a)
        third = np.sort(np.where(y[:, None] == y, gaps, np.inf))[:, [3]]
        terms = digamma(np.bincount(y)[y]) + digamma((gaps < third).sum(1))
        return digamma(400) + digamma(3) - terms.mean()

    def between(a, b):
        gaps = [abs(x[:, None] - x) / x.std() for x in (a, b)]
        third = np.sort(np.maximum(*gaps))[:, [3]]
        return digamma(400) + digamma(3) - sum(digamma((g < third).sum(1)) for g in gaps).mean()

    ctl = np.mean([with_label(scores[:, i]) - counted(c[:, i], y) for i in range(2)]) / entropy(y)
    assert field_scores.ctl(scores, c, y, 0) == pytest.approx(ctl, abs=0.002)
    a, b = scores.T
    icl = between(a, b) / between(a, a + rng.normal(0, 1e-9, 400)) - counted(*c.T) / np.sqrt(
        entropy(c[:, 0]) * entropy(c[:, 1])
    )
    assert field_scores.icl(scores, c, 0) == pytest.approx(icl, abs=0.003)


@pytest.mark.slow
def test_nis_is_at_chance_for_pure_concepts_and_high_for_a_copy_outside_the_niche():
    c = np.random.default_rng(0).integers(2, size=(4000, 3))
    test = np.arange(4000) < 3000
    pure = [c[:, [i]] * 1.0 for i in range(3)]
    assert field_scores.nis(pure, c * 1.0, c, test=test, seed=0) == pytest.approx(0.475, abs=0.02)
    assert field_scores.ois(pure, c, test, 0) < 0.1
    assert field_scores.nis([c * 1.0] * 3, c * 1.0, c, test=test, seed=0) > 0.8


@pytest.mark.slow
@pytest.mark.usefixtures("brief_audits")
def test_a_cbmlib_model_is_audited_in_one_call(easy):
    splits = {n: replace(s, y=s.y + 4 * (s.x[:, 4] > 0)) for n, s in easy.splits.items()}
    splits["test"] = replace(splits["train"], x=splits["train"].x * 1.01)  # for its size
    data = replace(easy, splits=splits, concept_groups={"pair": [0, 1]}, class_names=[*"stuvwxyz"])
    model = train("cem", data, Settings(epochs=20, learning_rate=0.02, embedding_size=2))
    result = cbmlib.audit_model(model, data)
    assert list(result.localization) == list(result.by_concept) == ["pair", "c (alone)"]
    assert result.localization["pair"].right.estimate == pytest.approx(np.log(4), abs=0.15)
    assert result.localized == "no" and "0 by construction" in " ".join(result.notes)
    right = predict(model, data["test"].x).labels == data["test"].y
    assert len(result.curve) == 3 and result.curve[0].estimate == right.mean()
    assert (result.model, result.lint_weight) == ("CEM", 0) and set(result.scores) > {"ctl", "nis"}


@pytest.mark.slow
@pytest.mark.usefixtures("brief_audits")
def test_without_the_measures_by_concept_a_model_still_gets_its_curve():
    data = load("xor")
    model = train("hard-cbm", data, Settings(max_steps=1))
    result = cbmlib.audit_model(model, data, by_concept=False)
    assert len(result.curve) == 3 and not (result.by_concept or result.localization)
    assert "With every concept intervened on" in repr(result)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.usefixtures("no_anchors", "brief_solvers")
def test_an_intervention_leaves_nothing_but_the_residual(recipe, easy):
    """Without a residual, rows with equal concepts must look alike once intervened on."""
    model = train(recipe, easy, Settings(max_steps=1, embedding_size=2, samples=2))
    _, aligned, residual = columns(model, easy["test"].x)
    intervened = predict(model, easy["test"].x, dict.fromkeys("abc", 1)).representation
    assert aligned.shape[:2] == (120, 3) and aligned.size
    assert bool(residual.size) == bool(np.ptp(intervened, axis=0).max() > 1e-6)


def test_the_widget_shows_the_prediction_after_an_intervention(easy):
    named = replace(easy, class_names=[HOSTILE, "01", "10", "11"])
    model = train("independent-cbm", named, Settings(epochs=10, learning_rate=0.02))
    widget = Corrector(model, named)
    x = easy["test"].x
    widget.row.value = 7
    widget.controls["a"].value = "yes"
    widget.controls["b"].value = "no"
    assert np.array_equal(
        widget.probabilities, predict(model, x[7:8], {"a": 1, "b": 0}).probabilities[0]
    )
    widget.truth.click()
    assert widget.probabilities.argmax() == easy["test"].y[7]
    widget.reset.click()
    assert np.array_equal(widget.probabilities, predict(model, x[7:8]).probabilities[0])
    assert "&lt;script" in widget.children[-1].value


def test_the_command_line_starts_without_pytorch():
    code = "import sys, cbmlib.cli; assert not {'torch', 'pandas'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
