"""What fifty candidates add to an audit's time. The reference is the audit without them."""

from collections.abc import Iterator
from functools import partial

import pandas as pd

from cbmlib.auditing import audit
from cbmlib.data.known_candidates import ATTRIBUTES, candidate_case

from .timing import Row, compared, in_turn

COUNT = 50
FAMILIES = {
    "yes-no": "2 classes, and candidates of 2 states",
    "categories": "8 classes, and candidates of 5 states",
}


def fifty() -> Iterator[Row]:
    for family, task in FAMILIES.items():
        arguments = candidate_case(family).arguments
        attributes = arguments.pop("candidates")[list(ATTRIBUTES)]
        # A repeated column is measured anew, and costs as much as any other.
        columns = {f"a{i}": attributes.iloc[:, i % len(ATTRIBUTES)] for i in range(COUNT)}
        plain = partial(audit, **arguments)
        calls = {"with": partial(plain, candidates=pd.DataFrame(columns)), "without": plain}
        plain()  # pays for the imports
        times = in_turn(calls, rounds=5)
        note = f"the default audit of 1,500 rows with {COUNT} candidates, against none: {task}"
        case = f"audit-candidates-{family}"
        yield compared(case, times["with"], times["without"], "s", target=1 / 2, note=note)
