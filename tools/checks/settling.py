"""Whether the rows that an inconclusive audit asks for do settle it."""

import pandas as pd

from cbmlib.auditing.checks import Finding, finding_of
from cbmlib.data.known_leakage import KnownCase
from cbmlib.measures.benign import Truth

from .draws import Kind, drawn

FIRST_ROWS = 200
MOST_ROWS = 5000  # a case that asks for more is not audited again
FIRST_SEED = 100_000
FAMILIES = {
    0.0: ["centres", "soft", "network", "logits"],
    0.1: ["centres", "mirrored", "spread", "by-two"],
}
DRAWS = 4  # of each family


def finding_in(case: KnownCase, rows: int) -> Finding:
    """Return the finding on the case's first rows."""
    truth = Truth(case.concepts[:rows], case.labels[:rows])
    representation = case.representation[:rows]
    return finding_of(truth, truth.leakage(representation), representation, has_groups=False)


def second_findings() -> pd.DataFrame:
    """Audit a few rows of each case, and if that is inconclusive, as many as it asks for."""
    kinds = [
        Kind(family, DRAWS, leakage, MOST_ROWS, concepts=(3, 9), more_columns=(4, 30))
        for leakage, families in FAMILIES.items()
        for family in families
    ]
    rows = []
    for seed, kind in enumerate(kinds * DRAWS, FIRST_SEED):
        case = drawn(kind, seed)
        first = finding_in(case, FIRST_ROWS)
        if first.name == "inconclusive":
            needed = first.rows_needed
            second = finding_in(case, needed).name if needed and needed <= MOST_ROWS else ""
            rows.append((kind.family, kind.leakage, seed, needed, second))
    return pd.DataFrame(rows, columns=["family", "leakage", "seed", "rows_needed", "finding"])
