"""Experiments on a verdict: the same claim with one factor changed, and which factor is a cause."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import nan
from typing import Any, NamedTuple

import pandas as pd

from cbmlib.data import ConceptData
from cbmlib.report.claims import NOT_RUN, Claim, Quantity, Rule, estimate
from cbmlib.runs.results import TRIVIAL, Results, Variant, variant

TUNED, UNKNOWN = "tuned settings", "unknown"


@dataclass(frozen=True, eq=False)
class Factor:
    """One thing that an experiment changes in the models of a claim, or in its data.

    Parameters
    ----------
    name : str
        What claims.csv calls it, as a `cause`.
    settings : dict or callable
        Changes to each model's settings; or a function from a model's variant to another.
    data : callable, optional
        Makes the dataset that takes the place of the claim's. It needs a name of its own.
    only : list of str or Variant, optional
        A claim that compares any other model is passed over.
    seeds : int, optional
        Use only the first few, for a costly experiment that changes every model in it.

    Examples
    --------
    >>> Factor("a heavier concept loss", {"concept_weight": 25}).applied("cem").title
    'CEM, concept_weight=25'
    """

    name: str
    settings: Mapping[str, Any] | Callable[[Variant], Variant] = field(default_factory=dict)
    data: Callable[[], ConceptData] | None = None
    only: Collection[str | Variant] | None = None
    seeds: int | None = None

    def applied(self, model: str | Variant) -> Variant:
        own = variant(model)
        return self.settings(own) if callable(self.settings) else variant(own, **self.settings)

    def covers(self, rule: Rule) -> bool:
        models = {model for _, model in models_in([rule])}
        return self.only is None or models <= set(map(variant, self.only))


def trained(quantity: Quantity) -> Iterator[Quantity]:
    """Its terms, but for those of the trivial baselines."""
    if quantity.model.model not in TRIVIAL:
        yield quantity
    for other in quantity.minus:
        yield from trained(other)


def models_in(rules: Iterable[Rule]) -> list[tuple[str, Variant]]:
    """Each dataset and trained model that they compare, once and in order."""
    terms = [term for rule in rules for term in trained(rule.quantity)]
    return list(dict.fromkeys((term.dataset, term.model) for term in terms))


def changed(rule: Rule, model: Callable[[Quantity], Variant], dataset: str | None = None) -> Rule:
    """The same rule, on other models or other data."""

    def term(own: Quantity) -> Quantity:
        new = own.model if own.model.model in TRIVIAL else model(own)
        return Quantity(dataset or own.dataset, new, own.metric, tuple(map(term, own.minus)))

    return replace(rule, quantity=term(rule.quantity))


class Trial(NamedTuple):
    """What a claim's rule tests, before a factor and with it."""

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


class Trials:
    """A study's experiments on its claims."""

    def __init__(self) -> None:
        self._made: dict[tuple[str, str, str], Trial] = {}

    def add(self, claim: Claim, factor: str, rule: Rule, results: Results) -> None:
        """`rule` is the claim's, as the factor has changed it."""
        own = claim.deciding_rule(results)
        before, *interval = estimate(own.quantity, results)
        value, low, high = estimate(rule.quantity, results)
        halfway = replace(
            rule,
            low=min(rule.low, (rule.low + before) / 2),
            high=max(rule.high, (rule.high + before) / 2),
        )
        verdicts = own.verdict(*interval), halfway.verdict(low, high)
        key = claim.where, claim.text, factor
        self._made[key] = Trial(
            *key,
            before,
            value,
            low,
            high,
            verdict=rule.verdict(low, high),
            moves=verdicts == ("not reproduced", "reproduced"),
            shortfall=max(rule.low - value, value - rule.high, 0),
            seeds=len(rule.quantity.measure(results).values),
        )

    def add_failure(self, claim: Claim, factor: str, results: Results) -> None:
        """The models could not be trained with this factor."""
        before, *_ = estimate(claim.deciding_rule(results).quantity, results)
        key = claim.where, claim.text, factor
        self._made[key] = Trial(*key, before)

    def columns(self, claim: Claim, verdict: str) -> dict[str, str]:
        """Its `tuned_verdict`, and as its `cause` the moving factor with the least shortfall."""
        trials, found = {own.factor: own for own in self._of([claim])}, {}
        if tuned := trials.pop(TUNED, None):  # which is several factors at once, and so no cause
            found["tuned_verdict"] = tuned.verdict
        if verdict == "not reproduced":
            moving = {name: own.shortfall for name, own in trials.items() if own.moves}
            found["cause"] = min(moving, key=moving.__getitem__, default=UNKNOWN)
        return found

    def table(self, claims: Sequence[Claim]) -> pd.DataFrame:
        return pd.DataFrame(self._of(claims), columns=Trial._fields)

    def readable(self, claims: Sequence[Claim], factors: Sequence[str]) -> pd.DataFrame:
        rows = [
            [
                *(own.where, own.claim, own.factor, f"{own.before:z.2f}"),
                f"{own.value:z.2f} [{own.low:z.2f}, {own.high:z.2f}]" if own.seeds else "failed",
                *(own.verdict, "yes" * own.moves),
            ]
            for own in self._of(claims)
            if own.factor in factors
        ]
        names = ["Where", "Claim", "With", "Tested before", "Now [95%]", "Verdict now", "Moves it"]
        return pd.DataFrame(rows, columns=names).set_index(names[:3])

    def _of(self, claims: Sequence[Claim]) -> list[Trial]:
        made = self._made.items()
        return [
            own for claim in claims for key, own in made if key[:2] == (claim.where, claim.text)
        ]
