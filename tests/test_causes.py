"""Experiments on verdicts, where the cause of a failure is known."""

import numpy as np
import pandas as pd
import pytest

from cbmlib.data import keep_groups
from cbmlib.measures import Sample
from cbmlib.models import Settings
from cbmlib.report import causes, paper2
from cbmlib.report.claims import Claim, Quantity, above, below
from cbmlib.report.verdicts import conclude
from cbmlib.scales import scale_of
from cbmlib.scales.settings import settings_for, tuned_2
from cbmlib.study import Factor, Results, Study, variant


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
        (above, 0.4, {causes.TUNED: 0.9}, "unknown"),
        (below, 1.0, {"a": 0.95, "b": 0.85}, "b"),
    ],
)
def test_a_cause_closes_over_half_of_the_gap(kind, before, after, cause):
    claim, results = claim_that("d", "cem", 80, kind), Results([0, 1, 2])
    for dataset, by_seed in {"d": before, **after}.items():
        results[dataset, "cem", "task_accuracy"] = Sample(np.ones((3, 10)) * np.c_[by_seed])
    rules = {name: causes.changed(claim.rules[0], lambda q: q.model, name) for name in after}
    trials = [causes.trial_of(claim, name, rule, results) for name, rule in rules.items()]
    assert causes.findings(trials, "not reproduced")["cause"] == cause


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
    study = Study("90_causes", seeds=3, jobs=1, out=tmp_path, settings=settings)
    fewer = keep_groups(easy, 1, seed=0)
    study.run(fewer, ["independent-cbm"])
    failed, held = (claim_that(fewer.name, "independent-cbm", bound) for bound in (90, 5))
    factors = [Factor("dropout", {"dropout": 0.1}), Factor("every concept", data=lambda: easy)]
    explained = causes.explain(study, [failed, held], factors)
    assert causes.readable(explained)["Moves it"].tolist() == ["", "yes"]
    conclude(study, [failed, held], explained)

    claims, trials = (pd.read_csv(tmp_path / f"results/{n}.csv") for n in ("claims", "90_factors"))
    assert claims["cause"].fillna("").tolist() == ["every concept", ""]
    assert claims["recipe"].tolist() == ["not a paper's"] * 2
    assert trials["verdict"].tolist() == ["not reproduced", "reproduced"]


@pytest.fixture
def short_study(tmp_path):
    return Study("90_causes", seeds=3, jobs=1, out=tmp_path, settings=Settings(epochs=1))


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
    shown = causes.readable(trials)
    assert shown["Verdict now"].tolist() == ["not run", "not reproduced"]
    assert shown["Now [95%]"].iloc[0] == "failed"
    conclude(short_study, [claim], trials)
    (row,) = pd.read_csv(tmp_path / "results/claims.csv").itertuples()
    assert (row.verdict, row.cause) == ("not reproduced", "unknown")


@pytest.mark.slow
def test_a_recheck_trains_with_the_tuned_settings(short_study, easy, tmp_path):
    claim = claim_that(easy.name, "joint-cbm", 45)
    short_study.run(easy, ["joint-cbm"])
    trials = causes.recheck(short_study, [claim])
    conclude(short_study, [claim], trials)
    (row,) = pd.read_csv(tmp_path / "results/claims.csv").itertuples()
    assert (row.verdict, row.tuned_verdict) == ("not reproduced", "reproduced")


@pytest.mark.parametrize("scale", ["standard", "paper"])
def test_the_second_papers_models_get_its_authors_recipe(scale):
    birds = scale_of("quick").read("cub")
    for model in paper2.ALL_MODELS:
        fewer, complete = (
            settings_for(scale_of(scale, paper=2), data, model)
            for data in (keep_groups(birds, 7), birds)
        )
        assert (fewer.optimiser, fewer.learning_rate, fewer.batch_size) == ("sgd", 0.01, 64)
        assert (fewer.monitor, fewer.patience, fewer.dropout) == ("loss", 15, 0)
        assert (fewer.concept_weight, complete.concept_weight) == (1, 5)
        assert complete.changed(**tuned_2(model)).optimiser == "adamw"
