"""Experiments on a verdict: the same claim with one factor changed, and which factor is a cause."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from math import nan
from typing import NamedTuple

import pandas as pd

from cbmlib.measures import Estimate
from cbmlib.report.claims import NOT_RUN, Claim, Quantity, Rule, estimate, judge, withheld
from cbmlib.report.outputs import WholeTable
from cbmlib.scales.settings import tuned_2
from cbmlib.study import Factor, Results, Study, Variant, variant
from cbmlib.study.variants import TRIVIAL
from cbmlib.study.workers import RunsFailed

TUNED = "tuned settings"  # the factor of `recheck`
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
    moves: bool = False  # the claim had failed, and the whole interval is over halfway to the bound
    shortfall: float = nan  # of the value, from the rule
    seeds: int = 0


def explain(
    study: Study, claims: Sequence[Claim], factors: Sequence[Factor], run: Runner | None = None
) -> list[Trial]:
    """Measure each claim that was not reproduced again, with one factor changed at a time.

    A model keeps the weight of L_int that it had. An experiment whose training fails, as by
    diverging, gets a warning and the verdict "not run". `run` takes the place of `study.run`, where
    the claims need more than accuracies.
    """
    failed = {
        claim: claim.deciding_rule(study.results)
        for claim in claims
        if judge(claim, study.results, withheld(study, claim))["verdict"] == "not reproduced"
    }
    trials = [trial for factor in factors for trial in _try_factor(study, failed, factor, run)]
    return trials_of(claims, trials)


def _try_factor(
    study: Study, failed: dict[Claim, Rule], factor: Factor, run: Runner | None
) -> Iterator[Trial]:
    """Yield a trial for each failed claim whose deciding rule this factor changes.

    `failed` maps each claim that was not reproduced to the rule that decided its verdict.
    """
    covered = {claim: rule for claim, rule in failed.items() if covers(factor, rule)}
    dataset = None
    if covered and factor.data:
        other_data = factor.data()
        study.run(other_data, [])  # enters it, with its baselines
        dataset = other_data.name
    model_of = partial(_model_under, study, factor)
    rules = {claim: changed(rule, model_of, dataset) for claim, rule in covered.items()}
    rules = {claim: rule for claim, rule in rules.items() if rule != failed[claim]}
    # A model that the factor leaves alone must keep the seeds behind its verdict.
    shares_a_model = not set(models_in(failed.values())).isdisjoint(models_in(rules.values()))
    for claim, rule in rules.items():
        try:
            _measure(study, [rule], run, seeds=None if shares_a_model else factor.seeds)
        except RunsFailed as error:
            warnings.warn(f"With {factor.name}: {error}", stacklevel=2)
            before, _, _ = estimate(failed[claim].quantity, study.results)
            yield Trial(claim.where, claim.text, factor.name, before)
        else:
            yield trial_of(claim, factor.name, rule, study.results)


def recheck(study: Study, claims: Sequence[Claim], run: Runner | None = None) -> list[Trial]:
    """Judge the second paper's claims again, with our tuned settings in place of its recipe.

    `run` is as for `explain`, and here too a model keeps its weight of L_int.
    """
    if study.scale.fine_tunes:  # the settings were tuned on frozen features
        return []
    tuned = Factor(TUNED, lambda model: variant(model, **tuned_2(model.recipe)))
    model_of = partial(_model_under, study, tuned)
    tuned_claims = {
        claim: replace(claim, rules=tuple(changed(rule, model_of) for rule in claim.rules))
        for claim in claims
        if not withheld(study, claim)
    }
    _measure(study, [rule for claim in tuned_claims.values() for rule in claim.rules], run)
    return [
        trial_of(claim, TUNED, tuned_claim.deciding_rule(study.results), study.results)
        for claim, tuned_claim in tuned_claims.items()
    ]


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


def _measure(
    study: Study, rules: Iterable[Rule], run: Runner | None, seeds: int | None = None
) -> None:
    """Run every model that the rules compare, one dataset at a time, by `run` or `study.run`."""
    compared = models_in(rules)
    for name in dict.fromkeys(dataset for dataset, _ in compared):
        models = [model for dataset, model in compared if dataset == name]
        (run or study.run)(study.datasets[name], models, seeds=seeds)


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
    """Compare the claim's own rule with `rule`, which is that rule as the factor has changed it."""
    original = claim.deciding_rule(results)
    before, *interval_before = estimate(original.quantity, results)
    value, low, high = estimate(rule.quantity, results)
    # The rule, with its bounds relaxed halfway to the value that the claim had before.
    halfway = replace(
        rule,
        low=min(rule.low, (rule.low + before) / 2),
        high=max(rule.high, (rule.high + before) / 2),
    )
    had_failed = original.verdict(*interval_before) == "not reproduced"
    return Trial(
        claim.where,
        claim.text,
        factor,
        before,
        value=value,
        low=low,
        high=high,
        verdict=rule.verdict(low, high),
        moves=had_failed and halfway.verdict(low, high) == "reproduced",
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


def findings(trials: Sequence[Trial], verdict: str) -> dict[str, str]:
    """Return one claim's `tuned_verdict` and `cause`, where it has them.

    The cause is the factor that leaves the least shortfall, among those that move the claim. The
    tuned settings change several things at once, so they are never a cause.
    """
    by_factor = {trial.factor: trial for trial in trials}
    columns = {}
    if tuned := by_factor.pop(TUNED, None):
        columns["tuned_verdict"] = tuned.verdict
    if verdict == "not reproduced":
        moving = [trial for trial in by_factor.values() if trial.moves]
        columns["cause"] = (
            min(moving, key=lambda trial: trial.shortfall).factor if moving else UNKNOWN
        )
    return columns


def readable(trials: Sequence[Trial]) -> pd.DataFrame:
    """Return the trials as a table of text."""
    rows = []
    for trial in trials:
        now = f"{Estimate(trial.value, trial.low, trial.high):z.2f}" if trial.seeds else "failed"
        before = f"{trial.before:z.2f}"
        moves = "yes" if trial.moves else ""
        rows.append((trial.where, trial.claim, trial.factor, before, now, trial.verdict, moves))
    names = ["Where", "Claim", "With", "Tested before", "Now [95%]", "Verdict now", "Moves it"]
    return WholeTable(pd.DataFrame(rows, columns=names).set_index(names[:3]))
