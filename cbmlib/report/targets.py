"""Verdicts on this project's own targets, and the second paper's claim about localization."""

from collections.abc import Callable, Sequence

import pandas as pd

from cbmlib.data import ConceptData
from cbmlib.measures import benign
from cbmlib.report.claims import NOT_RUN, Claim, Quantity, judge, withheld, within
from cbmlib.report.outputs import WholeTable, save_table
from cbmlib.study import Factor, Results, Study, Variant, variant

OURS, CONTROL, INCOMPLETE = "benign-cem", "filtered-black-box", "cub-incomplete"
CHAIN = "chain-cbm"
BEFORE, AFTER, AREA = "task_accuracy", "intervened_accuracy", "intervention_auc"
PURE, CONCEPTS, ALONE = "independent-cbm", "concept_auc", "residual_off_accuracy"
BY_INTERVAL = {"reproduced": "met", "not reproduced": "missed", "inconclusive": "undecided"}
SHORT_NAMES = {
    "cub-incomplete": "CUB-Incomplete",
    "mnist": "MNIST",
    "nih": "NIH",
    "dot": "Dot",
    "trig": "Trig",
    "cub-3-groups": "CUB, 3 groups",
    "nih-7-groups": "NIH, 7 findings",
    "cebab": "CEBaB",
}


def short_name(data: ConceptData) -> str:
    return SHORT_NAMES.get(data.name, data.name)


def best_rival(results: Results, dataset: str) -> Variant:
    """Of MixCEM and the papers' models, the one with the largest test area: the hardest to beat."""
    areas = {
        model: sample.mean
        for (name, model, metric), sample in results.samples.items()
        if (name, metric) == (dataset, AREA)
        and model.recipe not in (OURS, CHAIN, CONTROL)
        and not model.changes
    }
    return max(areas, key=areas.__getitem__)


def judge_targets(study: Study, claims: Sequence[Claim]) -> pd.DataFrame:
    """Write the verdicts on our own targets to results/, and return them for reading."""
    table = verdicts(claims, study.results, withheld(study, claims[0]))
    save_table(study, table, "targets")
    return WholeTable(readable(table))


def verdicts(claims: Sequence[Claim], results: Results, why_withheld: str = "") -> pd.DataFrame:
    """A target is set on the mean of the seeds. `by_interval` says whether chance could undo it."""
    rows = []
    for claim in claims:
        row, bound = judge(claim, results, why_withheld), claim.rules[0].low
        verdict = "met" if row["tested_value"] > bound else "missed"
        rows.append(
            {"target": claim.where.split()[-1], "what": claim.text}
            | {name: row[name] for name in ("ours", "low", "high", "trivial")}
            | {"difference": row["tested_value"], "must_exceed": bound}
            | {f"difference_{end}": row[f"tested_{end}"] for end in ("low", "high")}
            | {"verdict": NOT_RUN if why_withheld else verdict}
            | {"by_interval": BY_INTERVAL.get(row["verdict"], NOT_RUN), "seeds": row["seeds"]}
        )
    return pd.DataFrame(rows)


def readable(table: pd.DataFrame) -> pd.DataFrame:
    """`verdicts` with its numbers as text."""
    ours = table[["ours", "low", "high"]].to_numpy()
    gaps = table[["difference", "difference_low", "difference_high"]].to_numpy()
    shown = table.assign(
        ours=["{:.1f} [{:.1f}, {:.1f}]".format(*row) for row in ours],
        trivial=table["trivial"].round(1),
        difference=["{:+z.2f} [{:+z.2f}, {:+z.2f}]".format(*row) for row in gaps],
    )
    columns = ["ours", "trivial", "difference", "must_exceed", "verdict", "by_interval"]
    return shown.set_index(["target", "what"])[columns]


def localization(results: Results, data: ConceptData, models: Sequence[Variant]) -> list[Claim]:
    """`models` have the largest weight of L_int. There is no claim where nothing was estimated."""
    claims, right = [], _of("concepts-only", "group_information", data.name)
    for model in models:
        if (data.name, model, "localized_information") in results.samples:
            gap = _of(model, "localized_information", data.name) - right
            text = (
                f"{short_name(data)}: {variant(model.model).title} is localized: left minus right"
            )
            rules = (within(gap, benign.MARGIN, 0),)
            claims.append(Claim("Definition 5.1", text, None, gap, rules, headline=True, paper=2))
    return claims


def localization_factors() -> list[Factor]:
    """One change each, for the models that are not localized at the largest weight of L_int."""

    def swapped(old: str, new: str) -> Callable[[Variant], Variant]:
        return lambda own: variant(new, **dict(own.changes)) if old in own.recipe else own

    def as_heavy(model: Variant) -> Variant:
        return variant(model, concept_weight=dict(model.changes)["lint_weight"])

    return [
        Factor("no side units", swapped("hybrid-cbm", "joint-cbm")),
        Factor("rounded concepts", swapped("joint-cbm", "hard-cbm")),
        Factor("a concept weight as large as L_int's", as_heavy),
    ]


def _of(model: str | Variant, metric: str, dataset: str = INCOMPLETE) -> Quantity:
    return Quantity(dataset, variant(model), metric)
