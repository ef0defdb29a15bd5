"""The result tables for reading: a notebook's verdicts, and the lines that end a run."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd
from tabulate import tabulate

from cbmlib.report.claims import NOT_RUN, VERDICTS
from cbmlib.report.tables import read_table
from cbmlib.scoring import trivial_metric
from cbmlib.study.results import is_fraction, shown_scale
from cbmlib.study.variants import TRIVIAL

MAX_LINES, MAX_ROWS, MAX_METRICS = 29, 10, 4  # in all; of a run's own measurements
USUAL_METRICS = ("task_accuracy", "concept_accuracy", "intervened_accuracy", "leakage")
DETAILS = "_groups_|lint_weight|validation_"  # a curve's points, and a search's trials
RUN = ["notebook", "dataset", "model", "setting"]


def readable(claims: pd.DataFrame) -> pd.DataFrame:
    """Numbers as text, with the tested difference beside the rule where it is not our number."""
    columns = ["Where", "Claim", "Published", "Ours [95%]", "Trivial", "Rule", "Verdict"]
    table = pd.DataFrame([_readable_row(row) for _, row in claims.iterrows()], columns=columns)
    for name, title in (("tuned_verdict", "When tuned"), ("cause", "Cause")):
        if name in claims and claims[name].notna().any():
            table[title] = claims[name].fillna("").to_numpy()
    return table


def _readable_row(row: pd.Series) -> list[str]:
    digits, published_digits = {"%": (1, 2), "of 5": (2, 2)}.get(row["unit"], (3, 4))

    def estimate(*columns: str) -> str:
        return "{} [{}, {}]".format(*(f"{row[column]:z.{digits}f}" for column in columns))

    published = "" if pd.isna(row["published"]) else f"{row['published']:.{published_digits}f}"
    ours, trivial, rule = "not measured", "", row["rule"]
    if not pd.isna(row["ours"]):
        ours = estimate("ours", "low", "high")
        if not pd.isna(row["trivial"]):
            trivial = f"{round(row['trivial'], 3 if row['unit'] == 'nats' else 1):g}"
        tested = estimate("tested_value", "tested_low", "tested_high")
        rule += "" if tested == ours else f": {tested}"
    return [row["where"], row["claim"], published, ours, trivial, rule, row["verdict"]]


def closing_lines(
    out: Path, shipped: Path, finished: Sequence[str], shown: Sequence[str], ending: Sequence[str]
) -> list[str]:
    """The verdicts of the `finished` notebooks, the measurements of those `shown`, and `ending`."""
    claims = read_table(out, "claims")
    claims = claims[claims["notebook"].isin(finished)]
    skipped = claims["verdict"] == NOT_RUN
    after = _withheld(claims[skipped], read_table(shipped, "claims"))
    if shown:
        own, committed = (
            read_table(at, "metrics").fillna({"setting": ""}) for at in (out, shipped)
        )
        after += _measurements(own[own["notebook"].isin(shown)], committed)
    after += ["", *ending] if after or len(claims) else ending
    return [*_verdicts(claims[~skipped], MAX_LINES - len(after)), *after]


def _counts(verdicts: pd.Series) -> str:
    return ", ".join(f"{(verdicts == verdict).sum()} {verdict}" for verdict in VERDICTS[::-1])


def _verdicts(judged: pd.DataFrame, room: int) -> list[str]:
    """Their counts, then each that is a headline or was not reproduced, as far as there is room."""
    if judged.empty:
        return []
    lines = [f"Verdicts at the {judged['scale'].iloc[0]} scale: {_counts(judged['verdict'])}."]
    notable = judged[judged["headline"] | (judged["verdict"] != "reproduced")]
    notable = notable.assign(rank=notable["verdict"].map(VERDICTS.index))
    kept = notable.sort_values(["headline", "rank"], ascending=[False, True]).head(room - 3)
    if len(kept):
        table = readable(kept.sort_index().sort_values("rank", kind="stable"))
        lines += _lines(table[["Verdict", "Where", "Claim", "Ours [95%]", "Rule"]])
    rest = len(judged) - len(kept)
    return lines + [f"results/claims.csv has the other {rest}."] * bool(rest)


def _withheld(skipped: pd.DataFrame, committed: pd.DataFrame) -> list[str]:
    if skipped.empty:
        return []
    no_data = skipped["data"].fillna("stand-in").str.startswith("stand-in")
    reasons = skipped["note"].str.removeprefix("no verdict: ").mask(no_data, "need real data")
    counts = ", ".join(f"{count} ({why})" for why, count in reasons.value_counts().items())
    lines = [f"Claims with no verdict: {counts}."]
    known = committed[committed["verdict"] != NOT_RUN].merge(skipped[["where", "claim"]])
    if len(known):
        lines.append(f"Of those, the committed standard run has {_counts(known['verdict'])}.")
    return lines


def _measurements(own: pd.DataFrame, committed: pd.DataFrame) -> list[str]:
    """Means over the seeds. The runs and metrics that the committed results lack come first."""
    trained = own[~own["model"].isin(TRIVIAL) & ~own["metric"].str.contains(DETAILS)]
    if trained.empty:
        return []
    committed = committed[committed["notebook"].isin(own["notebook"])]
    added = trained.loc[~trained["metric"].isin(committed["metric"]), "metric"]
    usual = [metric for metric in USUAL_METRICS if metric in set(trained["metric"])]
    first = [*usual[:1], *added, *usual] if len(committed) else [*usual, *added]
    metrics = list(dict.fromkeys(first))[:MAX_METRICS]

    means = trained[trained["metric"].isin(metrics)].pivot_table("value", RUN, "metric", sort=False)
    is_new = ~means.index.isin(committed.set_index(RUN).index)
    runs = [*means.index[is_new], *means.index[~is_new]][:MAX_ROWS]
    majority = own[own["model"] == "majority"].groupby(["dataset", "metric"])["value"].mean()

    def cell(run: tuple[str, ...], metric: str) -> str:
        form = "{:.1f}" if is_fraction(metric) else "{:z.3f}"
        values = means.loc[run, metric], majority.get((run[1], trivial_metric(metric)))
        ours, trivial = ("" if pd.isna(v) else form.format(shown_scale(metric) * v) for v in values)
        return f"{ours} ({trivial})" if ours and trivial else ours

    rows = [
        [run[1], f"{run[2]} {run[3]}".strip(), *(cell(run, metric) for metric in metrics)]
        for run in runs
    ]
    listed = trained[trained["dataset"].isin([run[1] for run in runs])]
    seeds = f"{listed['seed'].nunique()} seed" + "s" * (listed["seed"].nunique() > 1)
    return [
        "",
        f"This run at the {listed['scale'].iloc[0]} scale: the mean of {seeds}, and in brackets "
        "the majority answer's. Accuracies are in %.",
        *_lines(pd.DataFrame(rows, columns=["dataset", "model", *metrics])),
        f"Data: {'; '.join(listed['data'].unique())}.",
        f"These are {len(runs)} of {len(means)} rows, any new ones first. results/metrics.csv has "
        "every seed and metric.",
    ]


def _lines(table: pd.DataFrame) -> list[str]:
    text = tabulate(table, "keys", "plain", showindex=False, disable_numparse=True)
    return [f"  {line}" for line in text.splitlines()]
