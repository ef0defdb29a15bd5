"""Each of the audit's checks is turned off in turn, and the findings that get worse are counted."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import pandas as pd

from cbmlib.auditing import checks
from cbmlib.measures import bends, power, repeats, rules

from .draws import Measured

# Each check has its module, and the answer with which it stays out of the way.
CHECKS = {
    "has_near_repeats": (repeats, False),
    "has_blanks": (checks, False),
    "shows_among_twins": (checks, False),
    "has_units_to_spare": (checks, True),
    "holds_missed_rule": (rules, False),
    "is_curved": (bends, False),
    "is_bent": (bends, False),
    "shows_in_straight_columns": (checks, False),
    "would_hint": (power, True),
    "hints_at_more": (power, False),
    "has_stripes": (power, False),
}
GRADES = {"right": 2, "inconclusive": 1, "wrong": 0}


def remembered(check: Callable[..., Any]) -> Callable[..., Any]:
    """Return the check, so that it runs only once for the same objects."""
    answers = {}

    def answer(*arguments: Any) -> Any:
        key = tuple(map(id, arguments))
        if key not in answers:
            answers[key] = check(*arguments), arguments  # these are kept, so no id is used again
        return answers[key][0]

    return answer


def grade(draw: Measured) -> int:
    """Grade the draw's finding. Every draw has room for a leak, so `uninformative` is wrong."""
    finding = checks.finding_of(draw.truth, draw.gain, draw.representation, has_groups=False).name
    is_right = finding == ("found" if draw.leakage else "none")
    return GRADES["right" if is_right else finding if finding == "inconclusive" else "wrong"]


def grades(draw: Measured) -> dict[str, int]:
    """Return the draw's grade with "nothing" turned off, and with each check turned off."""
    with ExitStack() as patches:
        # The smallest leak is only reported, and takes long to find.
        patches.enter_context(patch.object(power, "smallest_leak", return_value=None))
        for name, (module, _) in CHECKS.items():
            patches.enter_context(patch.object(module, name, remembered(getattr(module, name))))
        by_check = {"nothing": grade(draw)}
        for name, (module, answer) in CHECKS.items():
            with patch.object(module, name, return_value=answer):
                by_check[name] = grade(draw)
    return by_check


def ablation(draws: Iterable[Measured]) -> pd.DataFrame:
    """Count, for each check that is turned off, the draws of each grade and those that change."""
    table = pd.DataFrame(map(grades, draws))
    change = table.sub(table["nothing"], axis=0)
    counts = {name: (table == value).sum() for name, value in GRADES.items()}
    counts |= {"worse": (change < 0).sum(), "better": (change > 0).sum()}
    return pd.DataFrame(counts).assign(draws=len(table)).reset_index(names="turned_off")
