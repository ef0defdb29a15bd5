"""Measure how often an audit names the right candidate, on generated cases with known truth.

    python -m tools.candidates

It audits fresh draws of each family of `cbmlib.data.known_candidates`, and writes
results/candidates.csv. That takes about 15 minutes on one core. Each draw's outcome is kept under
the code that made it, so a run that was stopped goes on where it was.
"""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
from scipy.stats import binomtest

from cbmlib import cache
from cbmlib.auditing import audit
from cbmlib.data.known_candidates import ATTRIBUTES, FAMILIES, candidate_case
from cbmlib.report.tables import write_table

FILE = Path(__file__).parents[1] / "results" / "candidates.csv"
FORMAT_VERSION = 1
SEEDS = range(3000, 3100)  # the measures were developed on lower seeds
DECOYS = ["strong decoy", "decoy", "weak decoy"]
UNSEEN = [*DECOYS, "noise", "derived", "id"]  # none is in the input

# Each is asked of one draw's table, which has a row for each candidate in the audit's order.
QUESTIONS: dict[str, Callable[[pd.DataFrame], Any]] = {
    "a leak is found": lambda draw: draw["low"].notna().any(),
    "the missing concept comes first": lambda draw: draw.index[0] == "missing",
    "the missing concept closes most": lambda draw: (
        draw.loc["missing", "estimate"] == draw["estimate"].max()
    ),
    "the missing concept is called read": lambda draw: _any(draw, ["missing"], "yes"),
    "the missing concept is called not read": lambda draw: _any(draw, ["missing"], "no"),
    "the shortcut is called read": lambda draw: _any(draw, ["shortcut"], "yes"),
    "the shortcut is called not read": lambda draw: _any(draw, ["shortcut"], "no"),
    "a decoy is called read": lambda draw: _any(draw, DECOYS, "yes"),
    "any column outside the input is called read": lambda draw: _any(draw, UNSEEN, "yes"),
    "the middling decoy is called not read": lambda draw: _any(draw, ["decoy"], "no"),
}


def _any(draw: pd.DataFrame, names: list[str], answer: str) -> bool:
    """Say whether any of the named candidates has that answer as its `is_read`."""
    return bool((draw.loc[names, "is_read"] == answer).any())


def _covers(draw: pd.DataFrame, name: str) -> bool:
    """Say whether a candidate's interval holds the share that it truly closes. A blank does not."""
    candidate = draw.loc[name]
    return bool(candidate["low"] <= candidate["truth"] <= candidate["high"])


QUESTIONS |= {
    f"the interval covers the share of `{name}`": partial(_covers, name=name) for name in ATTRIBUTES
}


def audited(family: str, seed: int) -> list[dict[str, Any]]:
    """Audit one draw. Return each candidate's answers, beside the share that it truly closes."""
    case = candidate_case(family, seed=seed)
    candidates = audit(**case.arguments).to_dict()["candidates"]
    return [
        {"name": name, "is_read": candidate["is_read"], "truth": case.closes.get(name)}
        | (candidate["closes"] or dict.fromkeys(["estimate", "low", "high"]))
        for name, candidate in candidates.items()
    ]


def cached_draw(family: str, seed: int) -> pd.DataFrame:
    """Return one draw's table, from the cache if it is there."""
    path = cache.entry_path("trials", cache.key_with_code(family, seed, audited, cache.versions()))
    entry = cache.read(path)
    record = entry.record if entry else {"candidates": audited(family, seed)}
    if not entry:
        cache.write(path, {}, record)
    table = pd.DataFrame(record["candidates"]).set_index("name")
    return table.astype(dict.fromkeys(["truth", "estimate", "low", "high"], float))


def rates_of(family: str, draws: list[pd.DataFrame]) -> list[dict[str, Any]]:
    """Return the share of the draws that answer each question with yes, and its exact interval."""
    rows = []
    for question, holds in QUESTIONS.items():
        count = sum(bool(holds(draw)) for draw in draws)
        low, high = binomtest(count, len(draws)).proportion_ci()
        is_ranking = question.endswith(("comes first", "closes most"))
        rows.append(
            {
                "family": family,
                "question": question,
                "draws": len(draws),
                "share": count / len(draws),
                "low": low,
                "high": high,
                "chance": 1 / len(draws[0]) if is_ranking else None,
            }
        )
    return rows


def main() -> None:
    rows = []
    for family in FAMILIES:
        print(family, file=sys.stderr, flush=True)
        rows += rates_of(family, [cached_draw(family, seed) for seed in SEEDS])
    table = pd.DataFrame(rows)
    print(table.pivot_table("share", "question", "family", sort=False).to_string())
    seeds = f"{SEEDS[0]}-{SEEDS[-1]}"
    write_table(FILE, table.assign(seeds=seeds, format_version=FORMAT_VERSION))


if __name__ == "__main__":
    main()
