"""Experiments on verdicts, where the cause of a failure is known."""

import numpy as np
import pandas as pd
import pytest

from cbmlib.data import keep_groups
from cbmlib.measures import Sample
from cbmlib.models import Settings
from cbmlib.report import causes
from cbmlib.report.claims import Claim, Quantity, above, below
from cbmlib.report.verdicts import conclude
from cbmlib.study import Factor, Results, Study, records, variant


def claim_that(dataset, model, bound, kind=above):
    accuracy = Quantity(dataset, variant(model), "task_accuracy")
    return Claim("Table 0", f"{model} at {bound}", None, accuracy, (kind(accuracy, bound),))


@pytest.mark.parametrize(
    ("kind", "before", "after", "cause"),
    [
        (above, 0.4, {"a": 0.55}, "unknown"),  # the bound is 80%, so halfway is 60%
        (above, 0.4, {"a": 0.55, "b": 0.65}, "b"),
        (above, 0.4, {"a": 0.75, "b": 0.65}, "a"),
        (above, 0.4, {"a": 0.1}, "unknown"),
        (above, 0.4, {"a": [0.3, 0.7, 1]}, "unknown"),  # its mean is past halfway, by luck
        (below, 1.0, {"a": 0.95, "b": 0.85}, "b"),
    ],
)
def test_a_cause_closes_over_half_of_the_gap(kind, before, after, cause):
    claim, results = claim_that("d", "cem", 80, kind), Results([0, 1, 2])
    for dataset, by_seed in {"d": before, **after}.items():
        results[dataset, "cem", "task_accuracy"] = Sample(np.ones((3, 10)) * np.c_[by_seed])
    rules = {name: causes.changed(claim.rules[0], lambda q: q.model, name) for name in after}
    trials = [causes.trial_of(claim, name, rule, results) for name, rule in rules.items()]
    assert causes.cause_among(trials) == cause


def test_a_factor_changes_every_trained_term_and_no_baseline():
    own, rival, majority = (
        Quantity("d", variant(model), "task_accuracy") for model in ("cem", "hard-cbm", "majority")
    )
    factor = Factor("slow", {"learning_rate": 0.5}, only=["cem"])
    rule = causes.changed(above(own - (rival - majority), 1), lambda q: factor.applied(q.model))
    (inner,) = rule.quantity.minus
    assert rule.quantity.model.setting == inner.model.setting == "learning_rate=0.5"
    assert inner.minus == (majority,) and rule.low == 1
    assert causes.covers(factor, above(own - majority, 0))
    assert not causes.covers(factor, above(own - rival, 0))


@pytest.mark.slow
def test_a_study_names_the_planted_cause(easy, tmp_path):
    """Without the first concept, an Independent CBM cannot be right more than half the time."""
    settings = Settings(epochs=60, patience=60, learning_rate=0.05)
    study = Study("90_causes", scale="standard", seeds=3, jobs=1, out=tmp_path, settings=settings)
    fewer = keep_groups(easy, 1, seed=0)
    study.run(fewer, ["independent-cbm"])
    failed, held = (claim_that(fewer.name, "independent-cbm", bound) for bound in (90, 5))
    factors = [Factor("dropout", {"dropout": 0.1}), Factor("every concept", data=lambda: easy)]
    explained = causes.explain(study, [failed, held], factors)
    assert causes.readable(explained)["Moves it"].tolist() == ["no", "yes"]
    conclude(study, [failed, held], explained, recipe="planted")

    claims, trials = (pd.read_csv(tmp_path / f"results/{n}.csv") for n in ("claims", "90_factors"))
    assert claims["cause"].fillna("").tolist() == ["every concept", ""]
    assert claims["recipe"].tolist() == ["planted"] * 2
    assert trials["verdict"].tolist() == ["not reproduced", "reproduced"]


def brief_study(scale, out):
    return Study("90_causes", scale=scale, seeds=3, jobs=1, out=out, settings=Settings(epochs=1))


@pytest.fixture
def short_study(tmp_path):
    return brief_study("standard", tmp_path)


@pytest.mark.slow
def test_an_experiment_with_fewer_seeds_leaves_a_verdicts_own_alone(short_study, easy):
    results = short_study.run(easy, ["cem", "hard-cbm"])
    own, rival = (Quantity(easy.name, variant(m), "task_accuracy") for m in ("cem", "hard-cbm"))
    claim = Claim("Table 0", "an impossible lead", None, own, (above(own - rival, 200),))

    def cem_alone(model):
        return variant(model, dropout=0.1) if model == own.model else model

    factors = [Factor("one", cem_alone, seeds=2), Factor("both", {"dropout": 0.2}, seeds=2)]
    causes.explain(short_study, [claim], factors)
    assert len(rival.measure(results).values) == 3
    assert len(results[easy.name, variant("cem", dropout=0.2), "task_accuracy"].values) == 2


@pytest.mark.slow
def test_a_factor_that_diverges_costs_no_verdict_and_no_other_experiment(
    short_study, easy, tmp_path
):
    short_study.run(easy, ["cem"])
    claim = claim_that(easy.name, "cem", 200)
    wild = Factor("a wild rate", {"optimiser": "sgd", "learning_rate": 1e30})
    with pytest.warns(UserWarning, match="(?s)With a wild rate.*diverged"):
        trials = causes.explain(short_study, [claim], [wild, Factor("dropout", {"dropout": 0.1})])
    assert [trial.verdict for trial in trials] == ["not run", "not reproduced"]
    assert causes.readable(trials)["Verdict now"].iloc[0] == "training failed"
    conclude(short_study, [claim], trials)
    (row,) = pd.read_csv(tmp_path / "results/claims.csv").itertuples()
    assert (row.verdict, row.cause) == ("not reproduced", "unknown")


@pytest.mark.slow
def test_a_record_repeats_its_trials_and_names_those_that_it_lacks(easy, tmp_path, monkeypatch):
    def explained(scale, bounds):
        study = brief_study(scale, tmp_path)
        data = study.data(keep_groups, easy, 2)
        study.run(data, list(bounds))
        claims = [claim_that(data.name, model, bound) for model, bound in bounds.items()]
        factors = [
            Factor("dropout", {"dropout": 0.1}, seeds=2),
            Factor("one group", data=lambda: study.data(keep_groups, easy, 1), only=["hard-cbm"]),
        ]
        trials = causes.explain(study, claims, factors)
        conclude(study, claims, trials)
        return trials

    (trained,) = explained("standard", {"cem": 200, "hard-cbm": -1})
    monkeypatch.setattr(records, "shipped_folder", lambda: tmp_path)
    repeated, *lacking = explained("recorded", {"cem": 200, "hard-cbm": 200})
    assert repeated == trained and trained.seeds == 2
    assert [trial.factor for trial in lacking] == ["dropout", "one group"]
    assert causes.readable(lacking)["Verdict now"].tolist() == ["not recorded"] * 2
