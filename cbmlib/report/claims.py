"""Claims as data, and the code that turns a measurement into a verdict."""

import math
from dataclasses import dataclass, replace
from typing import Any

from cbmlib.measures import Sample
from cbmlib.scoring import METRIC_NAMES, trivial_metric
from cbmlib.study import Results, Study, Variant, variant
from cbmlib.study.results import is_fraction, shown_scale
from cbmlib.study.variants import TRIVIAL

VERDICTS = ("not reproduced", "inconclusive", "reproduced")  # worst first
NOT_RUN = "not run"
BY_COMPARISON = "judged by a comparison, not by its digits"  # a claim's note
MIN_SEEDS = 3  # for a verdict
UNITS = {
    "nats": (
        *("leakage", "corrected_leakage", "clm_predictor", "label_entropy"),
        *(
            "sufficiency_shortfall",
            "input_information",
            "group_information",
            "localized_information",
        ),
    ),
    "divergence": ("clm_matrix", "cs_qmi"),
    "of 5": ("top5_overlap", "concepts_top5_overlap"),
    "squared distance": ("prototype_distance_drop",),
}


def unit(metric: str) -> str:
    """Return the unit in which a metric is shown. A user's own has one only if it is a fraction."""
    for name, metrics in UNITS.items():
        if metric in metrics:
            return name
    return "%" if is_fraction(metric) else ""


def baseline_metric(metric: str) -> str:
    """Return the metric of a trivial baseline against which a model's `metric` is read."""
    if metric == "rounded_concept_auc":  # a constant answer scores 50%, rounded or not
        return "concept_auc"
    return trivial_metric(metric)


@dataclass(frozen=True)
class Quantity:
    """One entry of the results, less any others in a paired difference."""

    dataset: str
    model: Variant
    metric: str
    minus: "tuple[Quantity, ...]" = ()

    def __sub__(self, other: "Quantity") -> "Quantity":
        return replace(self, minus=(*self.minus, other))

    def __str__(self) -> str:
        first = f"{self.model.title}: {METRIC_NAMES.get(self.metric, self.metric)}"
        if not self.minus:
            return first
        return " minus ".join(f"({term})" for term in (first, *self.minus))

    def measure(self, results: Results) -> Sample:
        """Look the quantity up in the results."""
        sample = results[self.dataset, self.model, self.metric]
        for other in self.minus:
            sample -= other.measure(results)
        return sample

    def trivial(self, results: Results) -> float:
        """Return the majority answer's score, 0 for a difference or a leak, or else NaN."""
        if self.minus:
            return 0.0
        if unit(self.metric) == "of 5":
            return results[self.dataset, "chance", self.metric].mean
        if self.metric == "sufficiency_shortfall":  # that of a pure bottleneck
            return results[self.dataset, "concepts-only", "label_entropy"].mean
        if unit(self.metric) in ("nats", "divergence", "squared distance"):
            return 0.0
        metric = baseline_metric(self.metric)
        sample = results.get(self.dataset, "majority", metric)
        return shown_scale(metric) * sample.mean if sample else math.nan


def result(dataset: str, model: str | Variant, metric: str) -> Quantity:
    """Return the quantity that stands for `results[dataset, model, metric]`."""
    return Quantity(dataset, variant(model), metric)


@dataclass(frozen=True)
class Rule:
    """The bounds between which `quantity` must strictly lie, and how the tables word them."""

    quantity: Quantity
    wording: str
    low: float = -math.inf
    high: float = math.inf

    def verdict(self, low: float, high: float) -> str:
        """Judge an interval: reproduced if all of it meets the rule, and not if none of it does."""
        if self.low < low and high < self.high:
            return "reproduced"
        return "not reproduced" if high <= self.low or low >= self.high else "inconclusive"

    def standing(self, value: float, low: float, high: float) -> tuple[int, float]:
        """Return a key that sorts rules from worst to best met: by verdict, and then by value."""
        wants_it_low = self.low == -math.inf
        return VERDICTS.index(self.verdict(low, high)), -value if wants_it_low else value


def above(quantity: Quantity, bound: float, tested: str = "") -> Rule:
    """Return the rule that the quantity exceeds `bound`.

    `tested` names the quantity, as the subject of the sentence "... must be above 0".
    """
    return Rule(quantity, f"{tested} above {bound:g}".strip(), low=bound)


def below(quantity: Quantity, bound: float, tested: str = "") -> Rule:
    """Return the rule that the quantity is less than `bound`."""
    return Rule(quantity, f"{tested} below {bound:g}".strip(), high=bound)


def within(quantity: Quantity, margin: float, centre: float, tested: str = "") -> Rule:
    """Return the rule that the quantity is nearer than `margin` to `centre`."""
    wording = f"{tested} within {margin:g} of {centre:g}".strip()
    return Rule(quantity, wording, low=centre - margin, high=centre + margin)


@dataclass(frozen=True)
class Claim:
    """A published number or statement. All of its `rules` must hold, or with `any_rule` one."""

    where: str
    text: str
    published: float | None
    quantity: Quantity
    rules: tuple[Rule, ...]
    headline: bool = False  # counted in the README, and listed on the page of results
    paper: int = 1
    any_rule: bool = False

    def deciding_rule(self, results: Results) -> Rule:
        """Return the rule that fares worst, or with `any_rule` the one that fares best."""
        pick = max if self.any_rule else min
        return pick(self.rules, key=lambda rule: rule.standing(*estimate(rule.quantity, results)))


def withheld(study: Study) -> str:
    """Return the reason why this study gives no verdicts, or nothing if it gives them."""
    too_few_seeds = f"fewer than {MIN_SEEDS} seeds" if len(study.seeds) < MIN_SEEDS else ""
    return study.scale.why_no_verdicts or too_few_seeds


def judge(claim: Claim, results: Results, why_withheld: str = "") -> dict[str, Any]:
    """Return the claim's row of claims.csv. With a reason in `why_withheld` it gets no verdict."""
    quantity = claim.quantity
    row = {
        "paper": claim.paper,
        "where": claim.where,
        "claim": claim.text,
        "published": claim.published,
        "unit": unit(quantity.metric),
        "rule": claim.rules[0].wording,
        "verdict": NOT_RUN,
        "dataset": quantity.dataset,
        "headline": claim.headline,
    }
    if quantity.dataset not in results.descriptions:
        return row | {"note": "this dataset was not in the run"}

    rule = claim.deciding_rule(results)
    ours, low, high = estimate(quantity, results)
    tested_value, tested_low, tested_high = estimate(rule.quantity, results)
    note = "" if rule.quantity == quantity else BY_COMPARISON
    seeds = len(quantity.measure(results).values)  # a costly measure may use only the first few
    if seeds == 1 and quantity.model.model in TRIVIAL:  # a baseline holds for every seed
        seeds = len(results.seeds)
    return row | {
        "ours": ours,
        "low": low,
        "high": high,
        "trivial": quantity.trivial(results),
        "rule": rule.wording,
        "tested": str(rule.quantity),
        "tested_value": tested_value,
        "tested_low": tested_low,
        "tested_high": tested_high,
        "verdict": NOT_RUN if why_withheld else rule.verdict(tested_low, tested_high),
        "note": f"no verdict: {why_withheld}" if why_withheld else note,
        "data": results.descriptions[quantity.dataset],
        "seeds": seeds,
    }


def estimate(quantity: Quantity, results: Results) -> tuple[float, ...]:
    """Return the mean and the two ends of its interval, in the quantity's unit."""
    sample = quantity.measure(results)
    # Rounded, so that floating-point dust cannot lift an exact tie over a bound.
    return tuple(
        round(shown_scale(quantity.metric) * value, 9) for value in (sample.mean, *sample.interval)
    )
