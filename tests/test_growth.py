"""Many concepts or classes: the limits, and the forms of work that keep the time in proportion."""

import numpy as np
import pandas as pd
import pytest
import torch

from cbmlib.auditing import agreement, audit, audit_model, by_concept
from cbmlib.data import ConceptData, Split, from_table
from cbmlib.errors import CbmlibError
from cbmlib.interventions import curves, intervention_curve
from cbmlib.models import Settings, chain_cbm, decompose, predict
from cbmlib.models.anchor import ConceptRule
from cbmlib.models.base import Spec
from cbmlib.models.reasons import reasons
from cbmlib.models.recipes import build
from cbmlib.models.settings import PAPERS
from cbmlib.study import Study
from cbmlib.training import train
from cbmlib.tuning import tune


def names(count):
    return [f"n{number}" for number in range(count)]


def random_data(concepts, classes):
    rng = np.random.default_rng(0)
    splits = {
        name: Split(rng.normal(size=(40, 3)), rng.random((40, concepts)) < 0.5, np.arange(40) % 2)
        for name in ("train", "val", "test")
    }
    return ConceptData("random", splits, names(concepts), names(classes))


def untrained(recipe, concepts, classes=3, categories=None):
    torch.manual_seed(0)
    spec = Spec(recipe, 3, names(concepts), names(classes), PAPERS, categories or {})
    return build(spec).requires_grad_(False).eval()


def test_too_many_classes_stop_every_entry_point():
    data = random_data(2, 2501)
    table = pd.DataFrame({"y": names(2501) * 3, "c": [0, 1, 1] * 2501, "x": 1.5})
    calls = [
        lambda: train("cem", data),
        lambda: tune("cem", data),
        lambda: audit_model(lambda x, c, mask: x, data, representation=lambda x: x),
        lambda: from_table(table, label="y", concepts="c", features="x"),
    ]
    for call in calls:
        with pytest.raises(CbmlibError, match=r"2,501 classes are too many. Give 2,500 at most"):
            call()


@pytest.mark.parametrize("recipe", ["chain-cbm", "benign-cem"])
def test_concepts_times_classes_are_limited_where_training_holds_them_for_each_row(recipe):
    with pytest.raises(CbmlibError, match=r"takes 500 concepts at most.*independent-cbm"):
        train(recipe, random_data(501, 1000))


def test_a_study_refuses_a_model_that_is_too_large_before_it_trains_another(monkeypatch):
    monkeypatch.delattr("cbmlib.study.grid.Grid.scores")
    with pytest.raises(CbmlibError, match="chain-cbm takes 500 concepts at most"):
        Study("large", seeds=1, jobs=1).run(random_data(501, 1000), ["cem", "chain-cbm"])


def test_many_concepts_and_classes_take_fewer_rows_at_once():
    model = untrained("joint-cbm", concepts=1000, classes=1000)
    sizes = []
    model.bottleneck.register_forward_hook(lambda _, given, code: sizes.append(len(code.logits)))
    predict(model, np.zeros((100, 3)))
    assert sum(sizes) == 100
    assert max(sizes) * 1000 * 1000 <= 2**24
    assert untrained("joint-cbm", concepts=112, classes=200).spec.batch_rows(256) == 256


def test_terms_are_the_same_a_few_rows_at_a_time(monkeypatch):
    model = untrained("benign-cem", concepts=4)
    model.head.frequencies.uniform_(0.1, 0.9)
    x = random_data(4, 3)["test"].x
    at_once = decompose(model, x).concepts
    monkeypatch.setattr("cbmlib.models.inference.TERM_CELLS", 100)
    assert np.allclose(decompose(model, x).concepts, at_once)


def test_sparse_labels_give_chain_cbm_the_same_patterns(easy, monkeypatch, no_anchors):
    def rates():
        return train("chain-cbm", easy.subsample(60), Settings(max_steps=1)).head.prior.rates

    dense = rates()
    monkeypatch.setattr(chain_cbm, "MANY_CLASSES", 0)
    assert torch.allclose(rates(), dense, atol=1e-4)


@pytest.mark.parametrize("recipe", ["probcbm", "filtered-black-box", "beyond-cbm"])
def test_effects_among_many_concepts_are_those_of_whole_passes(recipe, monkeypatch, brief_solvers):
    model = untrained(recipe, concepts=5, categories={"colour": [1, 2, 4]})
    if recipe == "filtered-black-box":
        model.head.never_seen.bernoulli_(0.3)
    x = random_data(5, 3)["test"].x
    known = {"n0": np.where(np.arange(40) % 3, np.nan, 1)}
    whole = reasons(model, x, known).parts
    monkeypatch.setattr("cbmlib.models.reasons.MANY_CONCEPTS", 0)
    monkeypatch.setattr("cbmlib.models.beyond_cbm.MANY_CONCEPTS", 0)
    assert np.abs(whole).max() > 1e-3
    assert np.allclose(reasons(model, x, known).parts, whole, atol=1e-4)


def test_a_long_curve_runs_a_users_model_at_fewer_points(monkeypatch):
    data = random_data(12, 2)

    def model(x, concepts, mask):
        """It gets one more row right for each concept that is set."""
        is_one = np.arange(len(x)) < 2 * np.asarray(mask).sum(1)
        return np.eye(2)[(is_one & (np.arange(len(x)) % 2 == 1)).astype(int)]

    whole = intervention_curve(model, data, reads_concepts=False)
    monkeypatch.setattr(curves, "MOST_POINTS", 3)
    thinned = intervention_curve(model, data, reads_concepts=False)
    assert thinned.is_thinned
    assert not whole.is_thinned
    nearest = [0, 1, 1, 1, 6, 6, 6, 6, 6, 11, 11, 11, 12]
    assert len({point.mean for point in whole.points}) == 13
    assert [point.mean for point in thinned.points] == [whole.points[i].mean for i in nearest]


def test_among_many_concepts_the_audit_measures_the_telling_ones(monkeypatch, brief_audits):
    rng = np.random.default_rng(0)
    c = rng.integers(2, size=(400, 5))
    y = np.where(rng.random(400) < 0.7, 2 * c[:, 1] + c[:, 4], rng.integers(4, size=400))

    def audited():
        return audit(c, y, c, aligned={concept: concept for concept in range(5)})

    assert audited().localized == "yes"
    monkeypatch.setattr(by_concept, "MANY_CONCEPTS", 4)
    monkeypatch.setattr(by_concept, "MOST_GROUPS_BY_CONCEPTS", 10)
    result = audited()
    assert list(result.by_concept) == list(result.localization) == ["c1", "c4"]
    assert list(result.between_concepts["c1"]) == ["c4"]
    assert result.localized == "unknown"
    assert "only 2 of the 5 concepts" in " ".join(result.notes)


def test_a_group_does_not_count_as_telling_for_its_many_states():
    rng = np.random.default_rng(0)
    c = rng.integers(2, size=(300, 3))
    y = np.where(rng.random(300) < 0.8, c.sum(1) > 1, rng.integers(2, size=300))
    noise = {name: rng.integers(64, size=300) for name in names(30)}
    telling = dict(zip("abc", c.T, strict=True))
    assert by_concept._most_telling(noise | telling, y, 3) == ["a", "b", "c"]


def test_the_fields_scores_read_the_telling_concepts_of_a_large_group(monkeypatch, brief_audits):
    rng = np.random.default_rng(0)
    c = rng.integers(2, size=(200, 5))
    y = np.where(rng.random(200) < 0.8, 2 * c[:, 3] + c[:, 4], rng.integers(4, size=200))
    read = []
    monkeypatch.setattr(by_concept, "MANY_CONCEPTS", 4)
    monkeypatch.setattr(by_concept, "MOST_GROUPS_BY_CONCEPTS", 10)
    monkeypatch.setattr(by_concept.field_scores, "ctl", lambda _, *given: read.extend(given) or 0)
    groups = {"idle": ["c0", "c1", "c2"], "telling": ["c3", "c4"]}
    result = audit(c, y, c, columns={i: i for i in range(5)}, concept_groups=groups)
    concepts, labels, _ = read
    assert (concepts @ [2, 1] == labels).mean() > 0.7
    assert "only those that say most about the label" in " ".join(result.notes)


def test_what_ifs_among_many_concepts_try_those_that_the_rule_weighs(monkeypatch):
    rng = np.random.default_rng(0)
    c = rng.integers(2, size=(400, 6))
    y = 2 * c[:, 1] + (c[:, 3] == c[:, 5])
    weights = torch.zeros(8, 4)
    weights[2] = torch.tensor([-3, -3, 3, 3])
    weights[7] = torch.tensor([-3, 3, -3, 3])
    product = torch.tensor([[False, False, False, True, False, True]])
    rule = ConceptRule(torch.full([6], 0.5), product, weights)

    def what_if(rows, sets):
        return np.stack([rule(torch.tensor(concepts)).softmax(1) for concepts in sets])

    def tested():
        groups = {name: [column] for column, name in enumerate(names(6))}
        return agreement.by_concept(what_if, Split(c, c, y), rule, groups, seed=0)

    of_all = tested()
    monkeypatch.setattr(agreement, "MANY_CONCEPTS", 3)
    assert list(of_all) == ["n1", "n3", "n5"]
    assert tested() == of_all
