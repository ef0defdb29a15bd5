"""claims.csv for reading: in a notebook, in a terminal and in the README."""

import re

import numpy as np
import pandas as pd
from tabulate import tabulate

from cbmlib.errors import CbmlibError
from cbmlib.report.claims import NOT_RUN

PAPERS = {1: "StaticCEM and Benign Leakage", 2: "In Defense of Information Leakage"}
README_BLOCK = re.compile(r"(?<=<!-- claims -->\n).*(?=<!-- /claims -->)", re.DOTALL)
HEADLINE_BLOCK = re.compile(r"(?<=<!-- scorecard -->\n).*(?=<!-- /scorecard -->)", re.DOTALL)


def readable(claims: pd.DataFrame) -> pd.DataFrame:
    """Numbers as text, with the tested difference beside the rule where it is not our number."""
    columns = ["Where", "Claim", "Published", "Ours [95%]", "Trivial", "Rule", "Verdict"]
    return pd.DataFrame([_readable_row(row) for _, row in claims.iterrows()], columns=columns)


def _readable_row(row: pd.Series) -> list[str]:
    digits, published_digits = {"%": (1, 2), "of 5": (2, 2)}.get(row["unit"], (3, 4))

    def estimate(*columns: str) -> str:
        return "{} [{}, {}]".format(*(f"{row[column]:z.{digits}f}" for column in columns))

    published = "" if pd.isna(row["published"]) else f"{row['published']:.{published_digits}f}"
    ours, trivial, rule = "not measured", "", row["rule"]
    if not pd.isna(row["ours"]):
        ours, trivial = (
            estimate("ours", "low", "high"),
            f"{round(row['trivial'], 3 if row['unit'] == 'nats' else 1):g}",
        )
        tested = estimate("tested_value", "tested_low", "tested_high")
        rule += "" if tested == ours else f": {tested}"
    return [row["where"], row["claim"], published, ours, trivial, rule, row["verdict"]]


def for_terminal(claims: pd.DataFrame, committed: pd.DataFrame) -> str:
    """One block per dataset. `committed` adds the repository's own verdicts, if it has rows."""
    verdicts = committed.set_index(["where", "claim"])["verdict"]
    skipped = claims["verdict"] == NOT_RUN
    titles = claims["data"].fillna("Not measured") + ("; " + claims["note"].fillna("")).where(
        skipped, ""
    )
    blocks = []
    for title, rows in claims.groupby(titles, sort=False):
        table = readable(rows).drop(columns="Rule")
        table["Claim"] += np.where(
            rows["ours"].notna() & (rows["ours"] != rows["tested_value"]), " *", ""
        )
        if len(verdicts):
            table["Committed verdict"] = [
                verdicts.get(key, "") for key in zip(rows["where"], rows["claim"], strict=True)
            ]
        blocks.append(f"{title}\n{tabulate(table, 'keys', showindex=False, disable_numparse=True)}")
    key = (
        "* Judged by the comparison that it supports, not by its digits. See claims.csv.\n"
        "Accuracies are in percent and leakage in nats. The committed verdicts are those of the\n"
        "repository's standard-scale run on real data."
    )
    return "\n\n".join([*blocks, key])


def readme_with(readme: str, claims: pd.DataFrame) -> str:
    """The README with its claims block rewritten from the measured headline rows."""
    if not README_BLOCK.search(readme):
        raise CbmlibError("README.md has lost its <!-- claims --> markers. Restore them from git.")
    papers = claims.dropna(subset="ours").groupby("paper")
    block = "".join(
        f"\n### {PAPERS.get(paper, f'Paper {paper}')}\n\n{_headlines(rows)}\n"
        for paper, rows in papers
    )
    return README_BLOCK.sub(lambda _: f"{block}\n", readme)


def readme_with_scorecard(readme: str, headline: pd.DataFrame) -> str:
    """The README with its first table rewritten from results/11_headline.csv."""
    table = headline.drop(columns=["scale", "format_version"])
    return HEADLINE_BLOCK.sub(lambda _: f"\n{_markdown(table)}\n", readme)


def _markdown(table: pd.DataFrame) -> str:
    lines = [table.columns, ["---"] * table.shape[1], *table.to_numpy()]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def _headlines(measured: pd.DataFrame) -> str:
    headlines = measured[measured["headline"].astype(bool)].sort_values(
        "where", key=lambda where: where.map(_order_in_paper), kind="stable"
    )
    table = readable(headlines)
    table["Verdict"] = table["Verdict"].replace({"not reproduced": "**not reproduced**"})
    seeds = " or ".join(f"{count:g}" for count in sorted(set(measured["seeds"])))
    scales = " and ".join(sorted(set(measured["scale"])))
    return (
        _markdown(table)
        + f"\nThe {scales} scale, {seeds} seeds. Data: {'; '.join(measured['data'].unique())}."
    )


def _order_in_paper(where: str) -> int:
    order = [
        *("Table 1", "Theorem 1", "Table 2", "Table 3", "Table 4", "Section 3.3", "Table 8"),
        *(f"Figure {number}" for number in range(3, 9)),
        *("Section 2.2", "Section 6.1", "Section 6.2", "Definition 5.1", "Theorem A.1"),
    ]
    return order.index(where) if where in order else len(order)
