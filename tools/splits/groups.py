"""How often reading a generated table stops at its unused column."""

import warnings

import numpy as np
import pandas as pd

from cbmlib.data import from_table
from cbmlib.errors import CbmlibError, Note

from .worlds import GROUPS, NO_GROUPS

DRAWS = 100


def stops(rows: pd.DataFrame) -> bool:
    """Say whether `from_table` asks about the column "code"."""
    try:
        with warnings.catch_warnings(action="ignore", category=Note):
            from_table(rows, "y", "c", features="x*")
    except CbmlibError as error:
        if "--group 'code'" not in str(error):
            raise
        return True
    return False


def rates() -> pd.DataFrame:
    """Return, for each kind of generated table, how many of its draws stop `from_table`."""
    results = []
    for name, world in (GROUPS | NO_GROUPS).items():
        stopped = sum(stops(world(np.random.default_rng(seed))) for seed in range(DRAWS))
        results.append({"case": name, "is_group": name in GROUPS, "count": stopped, "of": DRAWS})
    return pd.DataFrame(results)
