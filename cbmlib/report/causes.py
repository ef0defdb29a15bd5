"""Experiments on a verdict: the same claim with one factor changed, and which factor is a cause.

- A `Claim` is a statement of a paper, with rules. A `Rule` holds bounds on a `Quantity`, which is
  one metric of one model on one dataset, less any other quantities in its `minus`. Of a claim's
  rules, the deciding rule is the one that settles its verdict.
- A `Factor` is one change to the models' settings, or to the data.
- A `Variant` is a model's name with any changed settings. It `has_lint` if it is trained with
  L_int, the task's loss with every concept set to its true value.
- At the recorded scale a study trains nothing, and raises `NotRecorded` if it is asked for
  something that its stored run lacks.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from math import nan
from typing import NamedTuple

import pandas as pd

from cbmlib.measures import Estimate
from cbmlib.report.claims import NOT_RUN, Claim, Quantity, Rule, estimate, judge, withheld
from cbmlib.report.summary import marked
from cbmlib.study import Factor, Results, Study, Variant, variant
from cbmlib.study.sources import NotRecorded
from cbmlib.study.variants import TRIVIAL
from cbmlib.study.workers import RunsFailed

NOT_RECORDED = "not recorded"  # the verdict of a trial that the recorded run did not make
UNKNOWN = "unknown"
Runner = Callable[..., object]  # like `Study.run`: it takes the data, the models and `seeds`


class Trial(NamedTuple):
    """What a claim's rule tests, before a factor and with it. It is a row of NN_factors.csv."""

    where: str
    claim: str
    factor: str
    before: float
    value: float = nan
    low: float = nan
    high: float = nan
    verdict: str = NOT_RUN
    moves: bool = False  # the whole interval is over halfway to the bound
    shortfall: float = nan  # of the value, from the rule
    seeds: int = 0


def explain(
    study: Study, claims: Sequence[Claim], factors: Sequence[Factor], run: Runner | None = None
) -> list[Trial]:
    """Measure each claim that was not reproduced again, with one factor changed at a time.

    A model keeps the weight of L_int that it had. An experiment whose training fails, as by
    diverging, gets the verdict "not run". One that a record lacks gets "not recorded". `run` takes
    the place of `study.run`, where the claims need more than accuracies.
    """
    failed = {
        claim: claim.deciding_rule(study.results)
        for claim in claims
        if judge(claim, study.results, withheld(study))["verdict"] == "not reproduced"
    }
    judged_models = set(models_in(rule for claim in claims for rule in claim.rules))
    trials = []
    for factor in factors:
        covered = {claim: rule for claim, rule in failed.items() if covers(factor, rule)}
        try:
            rules = _rules_under(study, factor, covered)
        except NotRecorded:  # the factor's dataset
            trials += [_unmeasured(study, claim, factor, NOT_RECORDED) for claim in covered]
            continue
        for claim, rule in rules.items():
            # A model on which a verdict rests must keep all of its seeds.
            seeds = factor.seeds if judged_models.isdisjoint(models_in([rule])) else None
            trials.append(_try(study, claim, factor, rule, run or study.run, seeds))
    return trials_of(claims, trials)


def _rules_under(study: Study, factor: Factor, rules: dict[Claim, Rule]) -> dict[Claim, Rule]:
    """Return each claim's rule as the factor changes it, without those that it leaves alone.

    If the factor has other data, that dataset is made and added to the study, and the rules move to
    it. No rule's bounds change.
    """
    dataset = None
    if rules and factor.data:
        other_data = factor.data()
        study.run(other_data, [])  # enters it, with its baselines
        dataset = other_data.name
    model_of = partial(_model_under, study, factor)
    new_rules = {claim: changed(rule, model_of, dataset) for claim, rule in rules.items()}
    return {claim: rule for claim, rule in new_rules.items() if rule != rules[claim]}


def _try(
    study: Study, claim: Claim, factor: Factor, rule: Rule, run: Runner, seeds: int | None
) -> Trial:
    """Run the models of `rule`, which is the claim's as the factor changed it, and judge it.

    `run` adds their measurements to `study.results`. `seeds` is how many of the study's seeds to
    use, or None for all. `RunsFailed` means that some training failed, which a record repeats
    without the warning.
    """
    compared = models_in([rule])
    try:
        for name in dict.fromkeys(dataset for dataset, _ in compared):
            models = [model for dataset, model in compared if dataset == name]
            run(study.datasets[name], models, seeds=seeds)
    except NotRecorded:
        return _unmeasured(study, claim, factor, NOT_RECORDED)
    except RunsFailed as error:
        if not study.scale.is_recorded:
            warnings.warn(f"With {factor.name}: {error}", stacklevel=3)
        return _unmeasured(study, claim, factor, NOT_RUN)
    return trial_of(claim, factor.name, rule, study.results)


def _unmeasured(study: Study, claim: Claim, factor: Factor, verdict: str) -> Trial:
    """Return the trial of an experiment that gave no value.

    It holds only the mean that the claim's rule tested before, which `estimate` returns with the
    two ends of its interval.
    """
    before, _, _ = estimate(claim.deciding_rule(study.results).quantity, study.results)
    return Trial(claim.where, claim.text, factor.name, before, verdict=verdict)


def _model_under(study: Study, factor: Factor, term: Quantity) -> Variant:
    """Return the model of `term` with the factor's changes, and its earlier weight of L_int.

    Stating that weight keeps the study from searching for it again. If the factor changes neither
    the model nor the data, the model comes back as it was, so that its results are reused.
    """
    model = term.model
    if model.has_lint:
        weight = study.settings(study.datasets[term.dataset], model).lint_weight
        model = variant(model, lint_weight=weight)
    is_unchanged = factor.applied(model) == model and not factor.data
    return term.model if is_unchanged else factor.applied(model)


def covers(factor: Factor, rule: Rule) -> bool:
    """Say whether the factor applies to every model that the rule compares."""
    models = {model for _, model in models_in([rule])}
    return factor.only is None or models <= set(map(variant, factor.only))


def models_in(rules: Iterable[Rule]) -> list[tuple[str, Variant]]:
    """List each dataset and trained model that the rules compare, once and in order."""
    terms = [term for rule in rules for term in _terms(rule.quantity)]
    trained = [(term.dataset, term.model) for term in terms if term.model.model not in TRIVIAL]
    return list(dict.fromkeys(trained))


def _terms(quantity: Quantity) -> Iterator[Quantity]:
    """Yield the quantity, and everything that is subtracted in it at any depth."""
    yield quantity
    for subtracted in quantity.minus:
        yield from _terms(subtracted)


def changed(
    rule: Rule, model_of: Callable[[Quantity], Variant], dataset: str | None = None
) -> Rule:
    """Return the same rule on other models, or on other data. The trivial baselines stay."""

    def changed_term(term: Quantity) -> Quantity:
        model = term.model if term.model.model in TRIVIAL else model_of(term)
        minus = tuple(map(changed_term, term.minus))
        return Quantity(dataset or term.dataset, model, term.metric, minus)

    return replace(rule, quantity=changed_term(rule.quantity))


def trial_of(claim: Claim, factor: str, rule: Rule, results: Results) -> Trial:
    """Compare a failed claim's rule with `rule`, which is that rule as the factor changed it."""
    original = claim.deciding_rule(results)
    before, _, _ = estimate(original.quantity, results)
    value, low, high = estimate(rule.quantity, results)
    # The rule, with its bounds relaxed halfway to the value that the claim had before.
    halfway = replace(
        rule,
        low=min(rule.low, (rule.low + before) / 2),
        high=max(rule.high, (rule.high + before) / 2),
    )
    return Trial(
        claim.where,
        claim.text,
        factor,
        before,
        value=value,
        low=low,
        high=high,
        verdict=rule.verdict(low, high),
        moves=halfway.verdict(low, high) == "reproduced",
        shortfall=max(rule.low - value, value - rule.high, 0),
        seeds=len(rule.quantity.measure(results).values),
    )


def trials_of(claims: Sequence[Claim], trials: Sequence[Trial]) -> list[Trial]:
    """Return the trials that belong to these claims, in the claims' order."""
    return [
        trial
        for claim in claims
        for trial in trials
        if (trial.where, trial.claim) == (claim.where, claim.text)
    ]


def cause_among(trials: Sequence[Trial]) -> str:
    """Return the factor that leaves the least shortfall, among those that move one claim."""
    moving = [trial for trial in trials if trial.moves]
    if moving:
        return min(moving, key=lambda trial: trial.shortfall).factor
    return NOT_RECORDED if any(trial.verdict == NOT_RECORDED for trial in trials) else UNKNOWN


def readable(trials: Sequence[Trial]) -> pd.DataFrame:
    """Return the trials as a table of text, for `show_table`."""
    rows = []
    for trial in trials:
        if trial.seeds:
            now = f"{Estimate(trial.value, trial.low, trial.high):z.2f}"
            outcome = [now, str(trial.seeds), marked(trial.verdict), "yes" if trial.moves else "no"]
        else:
            why = NOT_RECORDED if trial.verdict == NOT_RECORDED else "training failed"
            outcome = ["", "", why, ""]
        rows.append([trial.where, trial.claim, trial.factor, f"{trial.before:z.2f}", *outcome])
    keys = ["Where", "Claim", "With"]
    names = [*keys, "Tested before", "Now [95%]", "Seeds", "Verdict now", "Moves it"]
    return pd.DataFrame(rows, columns=names).set_index(keys)
