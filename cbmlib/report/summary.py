"""The result tables for reading: a notebook's verdicts, and the lines that end a run.

claims.csv has a row for each claim of a paper. `where` is its place in the paper, and a `headline`
claim is one of the main ones. `ours`, `low` and `high` are our mean and its 95% interval, and
`trivial` is what a constant answer scores. The `rule` may test another quantity, such as a
difference between two models, whose numbers are `tested_value`, `tested_low` and `tested_high`.
`VERDICTS` lists the verdicts from worst to best, and `NOT_RUN` marks a claim without one.

metrics.csv has a `value` for each notebook, dataset, model, setting, seed and metric. A run here is
one combination of the first four. Among its models are the `TRIVIAL` baselines, such as "majority",
which always answers the commonest class.

In both, `data` describes the dataset and `scale` says how much was trained. The committed tables
are those that ship with cbmlib.
"""

import re
from collections.abc import Sequence
from pathlib import Path

import pandas as pd
from tabulate import tabulate

from cbmlib.measures import Estimate
from cbmlib.report.claims import NOT_RUN, VERDICTS, baseline_metric
from cbmlib.report.tables import read_table
from cbmlib.study.results import is_fraction
from cbmlib.study.variants import TRIVIAL

MAX_LINES = 29  # of the whole summary, so that it fits a screen
MAX_RUNS = 10  # the rows of its table of measurements
MAX_METRICS = 4  # the columns of that table
USUAL_METRICS = ("task_accuracy", "concept_accuracy", "intervened_accuracy", "leakage")
DETAIL_METRICS = "_groups_|lint_weight|validation_"  # a curve's points, and a search's trials
RUN_COLUMNS = ["notebook", "dataset", "model", "setting"]
# Each mark has a shape and a colour of its own, which it keeps wherever a page loses its styles.
MARKS = {
    "reproduced": "\N{WHITE HEAVY CHECK MARK}",
    "inconclusive": "\N{LARGE ORANGE DIAMOND}",
    "not reproduced": "\N{CROSS MARK}",
    NOT_RUN: "\N{MEDIUM WHITE CIRCLE}",
}
RULE_WORDING = re.compile(r"(?P<subject>.*?) ?(?P<bound>(above|below|within \S+ of) \S+)")


def marked(verdict: str) -> str:
    """Return a verdict after its mark."""
    return f"{MARKS[verdict]} {'no verdict' if verdict == NOT_RUN else verdict}"


def marked_counts(verdicts: pd.Series) -> str:
    """Count each verdict that occurs, after its mark and the best first."""
    counts = []
    for verdict, mark in MARKS.items():
        if count := (verdicts == verdict).sum():
            counts.append(f"{mark} {count} {'with no verdict' if verdict == NOT_RUN else verdict}")
    return ", ".join(counts)


def at_a_glance(claims: pd.DataFrame) -> str:
    """Return a Markdown table that counts one notebook's verdicts for each place in the paper."""
    rows = []
    for where, at_place in claims.groupby("where", sort=False):
        is_headline = at_place["headline"].astype(bool)
        verdicts = at_place["verdict"]
        rows.append(
            [where, marked_counts(verdicts[is_headline]), marked_counts(verdicts[~is_headline])]
        )
    table = pd.DataFrame(rows, columns=["In the paper", "Headline claims", "Other claims"])
    table = table.loc[:, (table != "").any()]
    lines = [table.columns, [":--"] * table.shape[1], *table.to_numpy()]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def readable(claims: pd.DataFrame) -> pd.DataFrame:
    """Return rows of claims.csv as a table of text."""
    columns = ["Where", "Claim", "Verdict", "Published", "Ours [95%]", "Trivial", "Rule"]
    table = pd.DataFrame([_readable_row(row) for _, row in claims.iterrows()], columns=columns)
    if "cause" in claims and claims["cause"].notna().any():
        table["Changes with"] = claims["cause"].fillna("").to_numpy()
    return table


def _readable_row(row: pd.Series) -> list[str]:
    """Write one claim as text. Its rule gives the tested value, if that is not ours.

    The cells are the columns of `readable`. The decimals follow the unit, where "of 5" is a count
    out of five concepts. An `Estimate` is written as "mean [low, high]".
    """
    digits, published_digits = {"%": (1, 2), "of 5": (2, 2)}.get(row["unit"], (3, 4))
    published = "" if pd.isna(row["published"]) else f"{row['published']:.{published_digits}f}"
    if pd.isna(row["ours"]):
        numbers = ["not measured", "", _rule_sentence(row["rule"], row["unit"])]
    else:
        ours = f"{Estimate(row['ours'], row['low'], row['high']):z.{digits}f}"
        tested = (
            f"{Estimate(row['tested_value'], row['tested_low'], row['tested_high']):z.{digits}f}"
        )
        trivial = round(row["trivial"], 3 if row["unit"] == "nats" else 1)
        rule = _rule_sentence(row["rule"], row["unit"], "" if tested == ours else tested)
        numbers = [ours, "" if pd.isna(trivial) else f"{trivial:g}", rule]
    return [row["where"], row["claim"], row["verdict"], published, *numbers]


def _rule_sentence(wording: str, unit: str, tested: str = "") -> str:
    """Turn a wording like "the gain above 0" into "The gain must be above 0. It is 7.4.".

    `tested` is the tested value as text, or empty to leave the second sentence out. A wording of
    another form is kept as it is.
    """
    if parts := RULE_WORDING.fullmatch(wording):
        subject = parts["subject"] or ("the tested value" if tested else "ours")
        wording = f"{subject} must be {parts['bound']}{' nats' if unit == 'nats' else ''}"
    sentence = f"{wording[:1].upper()}{wording[1:]}."
    return f"{sentence} It is {tested}." if tested else sentence


def closing_lines(
    out: Path, shipped: Path, finished: Sequence[str], shown: Sequence[str], ending: Sequence[str]
) -> list[str]:
    """Return the verdicts of the `finished` notebooks, the means of those `shown`, and `ending`.

    `out` holds the run's results, and `shipped` the committed ones.
    """
    claims = read_table(out, "claims")
    claims = claims[claims["notebook"].isin(finished)]
    is_withheld = claims["verdict"] == NOT_RUN
    tail = _withheld_lines(claims[is_withheld], read_table(shipped, "claims"))
    if shown:
        tail += _measurement_lines(_metrics_of(out, shown), _metrics_of(shipped, shown))
    if tail or len(claims):
        tail.append("")
    tail += ending
    return [*_verdict_lines(claims[~is_withheld], room=MAX_LINES - len(tail)), *tail]


def _metrics_of(folder: Path, notebooks: Sequence[str]) -> pd.DataFrame:
    """Return these notebooks' rows of the folder's metrics.csv.

    A model without changed settings gets "" as its setting, since grouping would drop a NaN.
    """
    metrics = read_table(folder, "metrics").fillna({"setting": ""})
    return metrics[metrics["notebook"].isin(notebooks)]


def _counts(verdicts: pd.Series) -> str:
    """Count the verdicts, as in "3 reproduced, 0 inconclusive, 1 not reproduced"."""
    return ", ".join(f"{(verdicts == verdict).sum()} {verdict}" for verdict in VERDICTS[::-1])


def _verdict_lines(judged: pd.DataFrame, room: int) -> list[str]:
    """Count the verdicts, and list headlines and failed claims, worst first, in `room` lines.

    If not all fit, the headline claims are kept first.
    """
    if judged.empty:
        return []
    lines = [f"Verdicts at the {judged['scale'].iloc[0]} scale: {_counts(judged['verdict'])}."]
    notable = judged[judged["headline"] | (judged["verdict"] != "reproduced")]
    notable = notable.assign(rank=notable["verdict"].map(VERDICTS.index))
    by_priority = notable.sort_values(["headline", "rank"], ascending=[False, True])
    listed = by_priority.head(room - 3)  # the counts, the header and the last line take three
    if len(listed):
        table = readable(listed.sort_index().sort_values("rank", kind="stable"))
        lines += _table_lines(table[["Verdict", "Where", "Claim", "Ours [95%]", "Rule"]])
    if len(listed) < len(judged):
        lines.append(f"results/claims.csv has the other {len(judged) - len(listed)}.")
    return lines


def _withheld_lines(withheld: pd.DataFrame, committed: pd.DataFrame) -> list[str]:
    """Say why these claims have no verdict, and what the committed run found for them.

    A claim's `note` holds the reason. It is replaced where the data was a generated stand-in for
    the real one, or was not in the run at all.
    """
    if withheld.empty:
        return []
    lacks_data = withheld["data"].fillna("stand-in").str.startswith("stand-in")
    reasons = withheld["note"].str.removeprefix("no verdict: ").mask(lacks_data, "need real data")
    counts = ", ".join(f"{count} ({why})" for why, count in reasons.value_counts().items())
    lines = [f"Claims with no verdict: {counts}."]
    known = committed[committed["verdict"] != NOT_RUN].merge(withheld[["where", "claim"]])
    if len(known):
        lines.append(f"Of those, the committed standard run has {_counts(known['verdict'])}.")
    return lines


def _measurement_lines(measured: pd.DataFrame, committed: pd.DataFrame) -> list[str]:
    """Tabulate the means over seeds of a few runs. Those that `committed` lacks come first.

    Both tables are rows of metrics.csv. A run that is not committed is one that the user added.
    `baseline_metric` names the majority answer's counterpart of a model's metric.
    """
    is_detail = measured["metric"].str.contains(DETAIL_METRICS)
    trained = measured[~measured["model"].isin(TRIVIAL) & ~is_detail]
    if trained.empty:
        return []
    committed = committed[committed["notebook"].isin(measured["notebook"])]
    metrics = _metrics_to_show(trained, committed)
    means = trained[trained["metric"].isin(metrics)].pivot_table(
        values="value", index=RUN_COLUMNS, columns="metric", sort=False
    )
    is_new = ~means.index.isin(committed.set_index(RUN_COLUMNS).index)
    shown = pd.concat([means[is_new], means[~is_new]]).head(MAX_RUNS)
    of_majority = measured[measured["model"] == "majority"]
    majority = of_majority.groupby(["dataset", "metric"])["value"].mean()

    rows = []
    for (_, dataset, model, setting), run in shown.iterrows():
        cells = [
            _cell(metric, run[metric], majority.get((dataset, baseline_metric(metric))))
            for metric in metrics
        ]
        rows.append([dataset, f"{model} {setting}".strip(), *cells])
    table = pd.DataFrame(rows, columns=["dataset", "model", *metrics])

    behind = trained[trained["dataset"].isin(table["dataset"])]
    seed_count = behind["seed"].nunique()
    seeds = "1 seed" if seed_count == 1 else f"{seed_count} seeds"
    return [
        "",
        f"This run at the {behind['scale'].iloc[0]} scale: the mean of {seeds}, and in brackets "
        "the majority answer's. Accuracies are in %.",
        *_table_lines(table),
        f"Data: {'; '.join(behind['data'].unique())}.",
        f"These are {len(shown)} of {len(means)} rows, any new ones first. results/metrics.csv has "
        "every seed and metric.",
    ]


def _metrics_to_show(measured: pd.DataFrame, committed: pd.DataFrame) -> list[str]:
    """Choose a few metrics. Those that a user has added to a committed notebook come second."""
    added = measured.loc[~measured["metric"].isin(committed["metric"]), "metric"]
    usual = [metric for metric in USUAL_METRICS if metric in set(measured["metric"])]
    by_priority = [*usual, *added] if committed.empty else [*usual[:1], *added, *usual]
    return list(dict.fromkeys(by_priority or measured["metric"]))[:MAX_METRICS]


def _cell(metric: str, mean: float, majority: float | None) -> str:
    """Write a mean as text, followed in brackets by the majority answer's if there is one.

    A fraction, such as an accuracy, is written in percent.
    """
    if pd.isna(mean):
        return ""

    def text(value: float) -> str:
        return f"{100 * value:.1f}" if is_fraction(metric) else f"{value:z.3f}"

    if majority is None or pd.isna(majority):
        return text(mean)
    return f"{text(mean)} ({text(majority)})"


def _table_lines(table: pd.DataFrame) -> list[str]:
    """Return a table of text as indented lines, with its columns aligned."""
    text = tabulate(table, "keys", "plain", showindex=False, disable_numparse=True)
    return [f"  {line}" for line in text.splitlines()]
