"""What-ifs and their scores, on edits whose outcomes are known exactly."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from worlds import NAMES, RULES, world

from cbmlib import CbmlibError, ConceptClassifier
from cbmlib.data import ConceptData, Images, Split, Texts
from cbmlib.data.synthetic import reviews
from cbmlib.interventions import fit_anchor, pairs_of, what_if, what_if_scores
from cbmlib.models import RECIPES, Settings, load, predict, save, without_residual
from cbmlib.models.anchor import moved
from cbmlib.models.residual import reads_a_residual
from cbmlib.training import train
from cbmlib.training.anchoring import fit_rule
from cbmlib.widgets import Corrector

BRIEF = Settings(learning_rate=0.02, epochs=10, patterns=32)


@pytest.fixture(scope="module")
def counts():
    """The class counts two concepts and a hidden bit. An example comes with all four patterns."""
    example, c = np.repeat(np.arange(60), 4), np.tile([[0, 0], [0, 1], [1, 0], [1, 1]], (60, 1))
    x = np.column_stack([c, example % 2])
    rows = Split(x, c, x.sum(1), example)
    return ConceptData("counts", dict.fromkeys(["train", "val", "test"], rows), [*"ab"], [*"0123"])


def naming(number):
    return -50 * (number[:, None] - torch.arange(4)).abs()


@pytest.mark.parametrize(
    ("count", "accuracy", "effect", "signed"),
    [
        (lambda x, c: c.sum(1) + x[:, 2], 1, 1, 1),
        (lambda x, c: x.sum(1), 0, 0, 0),
        (lambda x, c: c[:, 0] + x[:, 1:].sum(1), 0.5, 0.5, 0.5),
        (lambda x, c: 2 - c.sum(1) + x[:, 2], 0.5, 1, -1),
    ],
    ids=["following", "ignoring", "half", "contrary"],
)
def test_the_scores_of_constructed_models(count, accuracy, effect, signed, counts):
    scores = what_if_scores(
        lambda x, c, mask: naming(count(x, c)), counts, answer="own", reads_concepts=False
    )
    assert [score.mean for score in scores.values()] == pytest.approx([accuracy, effect, signed])
    assert all(len(set(score.groups)) == 60 for score in scores.values())


def test_pairs_are_those_of_a_naive_search():
    rng, data = np.random.default_rng(0), reviews()
    rows = data["test"][:100]
    rows = replace(rows, c=np.where((rng.random((100, 4)) < 0.1).repeat(3, 1), np.nan, rows.c))
    said = np.where(np.isnan(rows.c[:, ::3]), -1, rows.c.reshape(100, 4, 3).argmax(2))
    expected = [
        (i, j)
        for i in range(100)
        for j in range(100)
        if rows.groups[i] == rows.groups[j]
        and (changed := said[i] != said[j]).sum() == 1
        and min(*said[i, changed], *said[j, changed]) >= 0
    ]
    pairs = pairs_of(replace(data, splits=data.splits | {"test": rows}))
    assert expected and list(zip(*pairs, strict=True)) == expected


QUESTIONS = [{"a": 1}, {"a": 0}, {"b": 1}, {"size": "large"}, {"a": 1, "c": 0}]
LEARNING = Settings(
    hidden=(32,), concept_weight=5, monitor="loss", learning_rate=0.005, epochs=15, batch_size=256
)


def mean_error(ask, made):
    """Return the mean over the questions, rows and classes of the error in probability."""
    return np.mean([np.abs(ask(changes) - made.truth(changes)).mean() for changes in QUESTIONS])


def assert_right(ask, made):
    unchanged = ask({})
    assert mean_error(ask, made) < 0.06 and mean_error(lambda _: unchanged, made) > 0.09
    assert (ask({"idle": 1}).argmax(1) != unchanged.argmax(1)).mean() < 0.03


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "rule"),
    [
        *(("cem", rule) for rule in RULES),
        ("black-box", "classes"),
        *(("chain-cbm", rule) for rule in ("parity", "category")),
        ("hybrid-cbm", "and"),
    ],
)
def test_what_ifs_are_right_by_default_where_the_truth_is_known(name, rule):
    """The rows are many, since a what-if is no better than the model's own probabilities."""
    made = world(rule, seed=1, rows=10_000)
    slowly = LEARNING.changed(learning_rate=0.002, epochs=40)
    settings = slowly if name == "black-box" else LEARNING
    model, x = train(name, made.data, settings, device="cpu"), made.data["test"].x
    assert_right(lambda changes: what_if(model, x, changes), made)


@pytest.mark.parametrize("rule", RULES)
def test_your_own_model_is_as_right_with_fit_anchor(rule):
    """The model is the world's true rule, and ignores interventions. Its input is a row number."""
    made = world(rule, seed=2)
    start, splits = 0, {}
    for name, rows in made.data.splits.items():
        splits[name] = replace(rows, x=np.arange(start, start + len(rows))[:, None])
        start += len(rows)
    numbered, logits = replace(made.data, splits=splits), torch.tensor(made.chances).log()
    test = numbered["test"]
    options = {
        "known": dict(zip(numbered.concept_names, test.c.T, strict=True)),
        "anchor": fit_anchor(numbered),
    }

    def oracle(x, concepts, mask):
        return logits[x[:, 0].long()].float()

    assert_right(lambda changes: what_if(oracle, test.x, changes, **options), made)


@pytest.mark.parametrize("squash", [torch.sigmoid, torch.clone], ids=["probability", "logit"])
def test_one_rows_output_between_0_and_1_is_read_as_the_models_other_outputs_are(squash):
    data = world("sum").data
    row = np.zeros((1, data["val"].x.shape[1]))

    def own_model(x, concepts, mask):
        return squash(x[:, 0] + 0.4)

    unchanged = what_if(own_model, row, {}, anchor=fit_anchor(data))
    assert unchanged[0, 1] == pytest.approx(1 / (1 + np.exp(-0.4)), abs=1e-5)


def test_your_own_model_needs_the_concepts_that_interact_with_a_changed_one():
    data = world("xor").data
    anchor, x = fit_anchor(data), data["test"].x[:1]

    def own_model(x, concepts, mask):
        return 3 * x[:, 0]

    assert what_if(own_model, x, {"c": 1}, known={"c": 0}, anchor=anchor).answer == "anchored"
    with pytest.raises(CbmlibError, match="lacks 'b'"):
        what_if(own_model, x, {"a": 1}, known={"a": 0}, anchor=anchor)


@pytest.mark.parametrize("kind", ["numbers", "texts", "images"])
def test_your_own_model_gets_new_rows_in_the_form_of_its_data(kind):
    """The input shows the hidden bit, and the class is that bit plus the concept."""
    concept, bit = np.random.default_rng(0).integers(2, size=(2, 300))
    shown = (concept + bit).astype(np.uint8)
    plain, form, read = {
        "numbers": (shown[:, None].tolist(), np.array, lambda x: x[:, 0]),
        "texts": ([*map(str, shown)], Texts, lambda x: torch.tensor([*map(int, x)])),
        "images": (np.tile(shown[:, None, None], (4, 4)), Images, lambda x: x[:, 9, 9, 2].int()),
    }[kind]
    rows = Split(form(plain), concept[:, None], shown)
    data = ConceptData(kind, dict.fromkeys(["train", "val", "test"], rows), ["a"], [*"012"])

    def own_model(x, concepts, mask):
        return -3.0 * (read(x)[:, None] - torch.arange(3)) ** 2

    anchor = fit_anchor(data)
    predicted = torch.tensor(concept[:20], dtype=torch.float, requires_grad=True)
    for known in ({"a": predicted}, pd.DataFrame({"a": concept[:20]})):
        chances = what_if(own_model, plain[:20], {"a": 1}, known=known, anchor=anchor)
        assert chances.argmax(1).tolist() == (1 + bit[:20]).tolist()
    with pytest.raises(CbmlibError, match="one or more"):
        what_if(own_model, plain[:0], {"a": 1}, known={"a": 0}, anchor=anchor)


def test_the_rule_takes_the_products_that_the_label_needs_and_no_others():
    def products(rule):
        return [row.nonzero().flatten().tolist() for row in fit_rule(world(rule).data).products]

    assert (products("sum"), products("xor"), products("parity")) == ([], [[0, 1]], [[0, 1, 2]])


@pytest.mark.parametrize("rule", ["sum", "xor", "classes", "threshold"])
def test_the_rule_gives_an_idle_concept_no_weight_and_keeps_one_that_matters(rule):
    weights = fit_rule(world(rule, rows=1500).data).weights[1:]
    assert not weights[NAMES.index("idle")].any() and weights[NAMES.index("c")].any()


def test_the_rule_keeps_the_joint_effect_of_many_copies_of_a_concept():
    """No single copy's weight would stand out from chance."""
    rng = np.random.default_rng(0)
    state = rng.integers(2, size=2000)
    labels = rng.random(2000) < np.where(state, 0.7, 0.3)
    rows = Split(np.zeros((2000, 1)), np.tile(state[:, None], 20), labels.astype(int))
    splits = {"train": rows[:1500], "val": rows[1500:], "test": rows}
    rule = fit_rule(ConceptData("copies", splits, [f"c{i}" for i in range(20)], ["no", "yes"]))
    assert rule(torch.ones(1, 20)).softmax(1)[0, 1] == pytest.approx(0.7, abs=0.05)


def test_a_step_moves_probabilities_as_worked_by_hand():
    start, end = torch.tensor([[0.8, 0.1, 0.1]]), torch.tensor([[0.2, 0.5, 0.3]])
    assert torch.allclose(moved(start, start, end), end)
    # Three quarters of 0.4 are lost, and go two to one to the others.
    other = torch.tensor([[0.4, 0.6, 0.0]])
    assert torch.allclose(moved(other, start, end), torch.tensor([[0.1, 0.8, 0.1]]))
    assert torch.allclose(moved(other, start, start), other)


@pytest.fixture(scope="module")
def trained():
    return {
        name: train(name, reviews(), BRIEF, device="cpu") for name in ("hybrid-cbm", "chain-cbm")
    }


@pytest.mark.slow
def test_chain_cbm_and_an_anchored_model_follow_edits_that_a_hybrid_ignores(trained):
    data = reviews()
    hybrid, chain = (what_if_scores(model, data, answer="own") for model in trained.values())
    anchored = what_if_scores(trained["hybrid-cbm"], data)
    assert hybrid["what_if_effect"].mean < 0.3
    assert (hybrid.answer, anchored.answer) == ("own", "anchored") and "own" in repr(hybrid)
    for scores in (chain, anchored):
        assert scores["what_if_effect"].mean == pytest.approx(1, abs=0.3)
        assert (scores["what_if_accuracy"] - hybrid["what_if_accuracy"]).interval[0] > 0.1


@pytest.mark.slow
@pytest.mark.parametrize("answer", ["anchored", "own"])
def test_our_model_behind_a_function_gets_the_same_scores(answer, trained):
    data, model = reviews(), trained["hybrid-cbm"]
    ours = what_if_scores(model, data, answer=answer)
    wrapped = what_if_scores(model.forward, data, answer=answer)
    for metric, score in ours.items():
        assert wrapped[metric].mean == pytest.approx(score.mean, abs=0.002)


@pytest.mark.slow
def test_a_category_that_is_partly_set_is_completed_for_your_own_model_too(trained):
    data, model = reviews(), trained["hybrid-cbm"]
    rows, anchor = data["test"][:40], fit_anchor(data)
    known = dict(zip(data.concept_names, rows.c.T, strict=True))
    by_state = what_if(model.forward, rows.x, {"food=bad": 1}, known=known, anchor=anchor)
    assert np.allclose(by_state, what_if(model, rows.x, {"food": "bad"}, known=known), atol=1e-3)


@pytest.mark.slow
def test_the_own_answer_is_an_intervention_except_in_chain_cbm(trained):
    x, change = reviews()["test"].x, {"food": "bad"}
    for name, model in trained.items():
        gap = what_if(model, x, change, answer="own") - predict(model, x, change).probabilities
        assert np.abs(gap).max() > 0.1 if name == "chain-cbm" else np.abs(gap).max() < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("name", ["hybrid-cbm", "chain-cbm"])
@pytest.mark.parametrize("answer", ["anchored", "own"])
def test_changing_nothing_gives_the_prediction(name, answer, trained):
    data, model = reviews(), trained[name]
    x, soft = data["test"].x[:50], np.random.default_rng(0).dirichlet([1, 1, 1], 50)
    unchanged = what_if(model, x, {}, answer=answer, keep=0.5)
    assert np.allclose(unchanged, predict(model, x).probabilities, atol=1e-5)
    assert unchanged.answer == answer and answer in repr(unchanged).lower()
    assert type(unchanged - unchanged) is np.ndarray and type(unchanged.mean()) is np.float32
    known = dict(zip(data.concept_names, soft.T, strict=False)) | {"service": "bad"}
    intervened = what_if(model, x, known, known=known, answer=answer, keep=0.5)
    assert np.allclose(intervened, predict(model, x, known).probabilities, atol=1e-4)


def test_a_what_if_that_keeps_no_residual_gives_the_labels_rate_at_the_new_concepts():
    """The log odds are 4 c - 2 + 3 z. At c = 1, the rate is 88% where z = 0, and 72% overall."""
    rng = np.random.default_rng(0)
    c, z = rng.integers(2, size=20_000), rng.normal(size=20_000)
    y = rng.logistic(size=20_000) < 4 * c - 2 + 3 * z
    rows = Split(np.column_stack([c, z]), c[:, None], y.astype(int))
    splits = {"train": rows[:10_000], "val": rows[10_000:], "test": rows[c == 0][:20]}
    data = ConceptData("hidden", splits, ["c"], ["no", "yes"])

    def true_logits(x, concepts, mask):
        return (4 * x[:, :1] - 2 + 3 * x[:, 1:]) * torch.tensor([0, 1])

    x, anchor = data["test"].x, fit_anchor(data, device="cpu")
    with_its_own_z = 1 / (1 + np.exp(-2 - 3 * x[:, 1]))
    for keep in (0, 0.5, 1):
        answer = what_if(true_logits, x, {"c": 1}, known={"c": 0}, anchor=anchor, keep=keep)
        expected = keep * with_its_own_z + (1 - keep) * y[c == 1].mean()
        assert np.allclose(answer[:, 1], expected, atol=0.03)


@pytest.mark.slow
def test_known_concepts_are_not_taken_for_a_residual():
    """This model reads the writer's mood through its concepts' scores, which `known` replaces."""
    data = reviews()
    model = train("logit-cbm", data, BRIEF, device="cpu")
    carried = what_if_scores(model, data)
    with_no_residual = what_if_scores(model, data, keep=0)
    assert carried["what_if_accuracy"].mean > with_no_residual["what_if_accuracy"].mean
    model.anchor = None  # as within a study's measure
    refitted = what_if_scores(model, data)
    assert refitted.answer == carried.answer == "anchored"
    assert refitted["what_if_accuracy"].mean == carried["what_if_accuracy"].mean


@pytest.mark.slow
def test_rows_that_share_a_group_do_not_lower_the_share_that_is_kept(trained):
    model, x, change = trained["hybrid-cbm"], reviews()["test"].x, {"food": "bad"}
    by_default = what_if(model, x, change)
    assert np.array_equal(by_default, what_if(model, x, change, keep=1))
    assert np.abs(by_default - what_if(model, x, change, keep=0)).max() > 0.1


@pytest.mark.slow
def test_a_saved_model_carries_its_anchor_and_fit_anchor_gives_the_same(trained, tmp_path):
    data, change = reviews(), {"food": "bad"}
    box = train("black-box", data, BRIEF, device="cpu")
    for model in (trained["chain-cbm"], box):
        save(model, tmp_path / "model")
        loaded, expected = load(tmp_path / "model", "cpu"), what_if(model, data["test"].x, change)
        assert np.allclose(what_if(loaded, data["test"].x, change), expected, atol=1e-6)
        loaded.anchor = None
        refitted = what_if(loaded, data["test"].x, change, anchor=fit_anchor(data, device="cpu"))
        assert np.allclose(refitted, expected, atol=1e-4)


WITHOUT_RESIDUAL = {"static-cem", "pcbm", "probcbm", "hard-cbm", "joint-cbm", "logit-cbm"} | {
    f"{order}-{kind}" for order in ("independent", "sequential") for kind in ("cbm", "logit-cbm")
}


@pytest.mark.parametrize("name", sorted(set(RECIPES) - {"pcbm-black-box"}))  # it has no older file
def test_an_older_file_stops_unless_it_has_no_residual(name):
    path = min((Path(__file__).parent / "stored").glob(f"version-[1-4]/{name}.safetensors"))
    model = load(path, "cpu")
    x = np.ones((2, model.spec.inputs))
    own = what_if(model, x, {"a": 0}, answer="own")
    if name in WITHOUT_RESIDUAL:
        by_default = what_if(model, x, {"a": 0})
        assert np.allclose(by_default, own) and by_default.answer == "own"
    else:
        with pytest.raises(CbmlibError, match=r"anchor=fit_anchor\(data\)"):
            what_if(model, x, {"a": 0})


@pytest.mark.slow
def test_a_model_without_a_residual_gets_an_anchor_only_if_it_leaks(trained):
    data = world("sum").data
    pure = train("independent-cbm", data, LEARNING.changed(epochs=30), device="cpu")
    leaky = train("logit-cbm", data, LEARNING.changed(concept_weight=0.5), device="cpu")
    assert not reads_a_residual(leaky) and leaky.anchor and not pure.anchor
    alone = without_residual(trained["chain-cbm"])
    assert not alone.anchor and not reads_a_residual(alone)


@pytest.mark.slow
def test_the_widget_gives_each_answer_and_says_which(trained):
    data, hybrid = reviews(), trained["hybrid-cbm"]
    widget, x = Corrector(hybrid, data, keep=0.7), data["test"].x[:1]
    widget.controls["food"].value = "bad"
    for question, answer in zip(widget.question.options[1:], ("anchored", "own"), strict=True):
        widget.question.value = question
        expected = what_if(hybrid, x, {"food": "bad"}, answer=answer, keep=0.7)[0]
        assert np.allclose(widget.probabilities, expected)
        assert f"{answer} answer" in widget.children[-1].value


@pytest.mark.slow
def test_bad_questions_name_their_fix(counts, trained, easy):
    box, x = train("black-box", counts, Settings(max_steps=1)), counts["test"].x
    anchor, half_known = fit_anchor(counts), {"a": [0, np.nan], "b": 0}

    def own_model(x, concepts, mask):
        return naming(concepts.sum(1))

    for call, words in (
        (lambda: what_if(box, x, {"a": 1}, anchor=box), "fit_anchor"),
        (lambda: what_if(box, x, {"a": 1}, keep=2), "keep must be"),
        (lambda: what_if(box, x, {"a": 1}, known=counts["test"].c), "by name"),
        (lambda: what_if(box, x, [1, 0]), "by name"),
        (lambda: what_if(box, x, {"z": 1}), "Unknown concept"),
        (lambda: what_if(box, x, {"a": 1}, answer="mine"), "Unknown answer"),
        (lambda: what_if(box, x, {"a": 1}, answer="own", anchor=anchor), "takes no anchor"),
        (lambda: what_if(own_model, x, {"a": 1}), "fit_anchor"),
        (lambda: what_if(own_model, x, {"a": 1}, anchor=anchor), "`known`, which lacks 'a'"),
        (lambda: what_if(own_model, x[:2], {"a": 1}, known=half_known, anchor=anchor), "lacks 'a'"),
        (lambda: what_if(ConceptClassifier(), x, {"a": 1}), "model_"),
        (lambda: Corrector(ConceptClassifier(), counts), "model_"),
        (lambda: what_if_scores(trained["chain-cbm"], reviews(), anchor=anchor), "not those of"),
        (lambda: what_if_scores(lambda x, c, mask: x[:, :4], easy), "no pairs"),
    ):
        with pytest.raises(CbmlibError, match=words):
            call()
