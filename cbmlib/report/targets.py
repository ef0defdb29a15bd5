"""Verdicts on this project's own targets, and the second paper's claim about localization."""

from collections.abc import Callable, Sequence

import pandas as pd

from cbmlib.data import ConceptData
from cbmlib.measures import Estimate, benign
from cbmlib.report.claims import NOT_RUN, Claim, judge, result, withheld, within
from cbmlib.report.outputs import WholeTable, save_table
from cbmlib.report.scorecard import short_name
from cbmlib.study import Factor, Results, Study, Variant, variant

BY_INTERVAL = {"reproduced": "met", "not reproduced": "missed", "inconclusive": "undecided"}


def judge_targets(study: Study, claims: Sequence[Claim]) -> pd.DataFrame:
    """Write the verdicts on our own targets to results/, and return them for reading."""
    table = verdicts(claims, study.results, withheld(study, claims[0]))
    save_table(study, table, "targets")
    return WholeTable(readable(table))


def verdicts(claims: Sequence[Claim], results: Results, why_withheld: str = "") -> pd.DataFrame:
    """Return a row for each target, which is met if the mean of the seeds exceeds its bound.

    The column `by_interval` says whether chance could undo that verdict.
    """
    rows = []
    for claim in claims:
        judged = judge(claim, results, why_withheld)
        bound = claim.rules[0].low
        verdict = "met" if judged["tested_value"] > bound else "missed"
        rows.append(
            {
                "target": claim.where.removeprefix("Target "),
                "what": claim.text,
                **{column: judged[column] for column in ("ours", "low", "high", "trivial")},
                "difference": judged["tested_value"],
                "must_exceed": bound,
                "difference_low": judged["tested_low"],
                "difference_high": judged["tested_high"],
                "verdict": NOT_RUN if why_withheld else verdict,
                "by_interval": BY_INTERVAL.get(judged["verdict"], NOT_RUN),
                "seeds": judged["seeds"],
            }
        )
    return pd.DataFrame(rows)


def readable(table: pd.DataFrame) -> pd.DataFrame:
    """Return a table from `verdicts` with its numbers as text."""
    ours = table[["ours", "low", "high"]].to_numpy()
    differences = table[["difference", "difference_low", "difference_high"]].to_numpy()
    shown = table.assign(
        ours=[f"{Estimate(*numbers):.1f}" for numbers in ours],
        trivial=table["trivial"].round(1),
        difference=[f"{Estimate(*numbers):+z.2f}" for numbers in differences],
    )
    columns = ["ours", "trivial", "difference", "must_exceed", "verdict", "by_interval"]
    return shown.set_index(["target", "what"])[columns]


def localization(results: Results, data: ConceptData, models: Sequence[Variant]) -> list[Claim]:
    """Return the claim that each model is localized, where that was estimated.

    `models` should have the largest weight of L_int that was tried.
    """
    right_side = result(data.name, "concepts-only", "group_information")
    claims = []
    for model in models:
        if not results.get(data.name, model, "localized_information"):
            continue
        gap = result(data.name, model, "localized_information") - right_side
        text = f"{short_name(data)}: {variant(model.model).title} is localized: left minus right"
        rules = (within(gap, benign.MARGIN, 0),)
        claims.append(Claim("Definition 5.1", text, None, gap, rules=rules, headline=True, paper=2))
    return claims


def localization_factors() -> list[Factor]:
    """Return the experiments, of one change each, for a model that is not localized."""

    def swapped(old: str, new: str) -> Callable[[Variant], Variant]:
        """Return a function that puts recipe `new` in the place of any whose name has `old`."""
        return lambda model: variant(new, **dict(model.changes)) if old in model.recipe else model

    def with_equal_weights(model: Variant) -> Variant:
        return variant(model, concept_weight=dict(model.changes)["lint_weight"])

    return [
        Factor("no side units", swapped("hybrid-cbm", "joint-cbm")),
        Factor("rounded concepts", swapped("joint-cbm", "hard-cbm")),
        Factor("a concept weight as large as L_int's", with_equal_weights),
    ]
