"""A table's candidates: columns that an audit tests as explanations of a leak.

They take no part in training. Naming one neither makes it an input nor stops it from being one.
"""

from dataclasses import replace

import numpy as np
import pandas as pd

from cbmlib.data.no_value import says_no_value
from cbmlib.errors import CbmlibError
from cbmlib.tables.cells import FEW_STATES, count_numbers, key_of, read_numbers, read_states
from cbmlib.tables.column_names import items_of
from cbmlib.tables.table import Table, holds_images

EXCLUSIVE_ROLES = ("label", "concepts", "image", "text", "split")  # of which none is a candidate
MODELS_OWN = ("representation", "probabilities")  # roles that a wildcard skips too


def read_candidates(table: Table, pattern: str, roles: dict[str, list[str]]) -> pd.DataFrame:
    """Return the columns that match the `pattern`, as numbers or words with NaN for a blank.

    `roles` lists the table's other columns by their use. Among words, one such as "unknown" is
    kept, and the audit takes it as a blank.
    """
    items = [pattern, *items_of(pattern)]
    named_in_full = {table.name(item) for item in items if table.header.named(item)}
    taken = {name for role in EXCLUSIVE_ROLES for name in roles.get(role, [])}
    taken |= {name for role in MODELS_OWN for name in roles.get(role, [])} - named_in_full
    names = table.names(pattern, taken)
    if inputs := [name for name in names if name in roles.get("features", [])]:
        table.notes.append(
            f"The candidates {inputs[:10]} are among the model's inputs, since --features takes "
            "them too."
        )
    # The marks and notes are saved with a model, and a candidate must leave no trace there.
    scratch = replace(table, marks=dict(table.marks), notes=[])
    return pd.DataFrame({name: _read_candidate(scratch, name) for name in names})


def _read_candidate(table: Table, name: str) -> np.ndarray:
    """Read numbers if all values are numbers, or many are: a slip among them is then an error."""
    if holds_images(table[name]):
        raise CbmlibError(f"The candidate {name!r} holds images. Name numbers or categories.")
    if table[name].dtype.kind != "f":
        values = [cell for cell in table.text(name).unique() if key_of(cell)]
        values = [cell for cell in values if not says_no_value(cell)]
        numbers = count_numbers(values)
        if numbers < len(values) and numbers <= max(2 * FEW_STATES, len(values) / 2):
            states = read_states(table, name)
            return states.where(states != "").to_numpy()
    return read_numbers(table, [name], blanks=True)[:, 0]
