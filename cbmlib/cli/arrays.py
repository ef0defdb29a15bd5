"""An npz file or a table, as the named arrays that `cbmlib audit` and `cbmlib control` measure."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from cbmlib.errors import CbmlibError

# The name of a role's array, where it is not that of the role's option.
ARRAY_NAMES = {"label": "labels", "group": "groups"}
CANDIDATE_NAMES = "candidate names"  # or candidate_names, since underscores count as spaces
NUMERIC_ROLES = ("representation", "scores", "features", "probabilities")


class FileArrays(NamedTuple):
    arrays: dict[str, Any]
    notes: list[str]  # on how they were read
    places: Any = None  # of a table: a data frame with each row's line in the file


def read_file(
    path: Path, roles: dict[str, str | None], needed: Sequence[str], reading: dict[str, Any]
) -> FileArrays:
    """Return an array for each of the `roles` that the file fills. Those `needed` must be there.

    `roles` has the user's pattern of column names for the label, the concepts and so on. `reading`
    has the other options for a table, such as --sheet. An npz file takes neither.
    """
    from cbmlib.tables.files import read_arrays

    if path.suffix.lower() != ".npz":
        return _read_table(path, roles, needed, dict(reading))
    for name, value in (roles | reading).items():
        if value is not None:
            option = name.replace("_", "-")
            raise CbmlibError(f"--{option} is for tables. An npz file names its own arrays.")
    needed_arrays = [ARRAY_NAMES.get(role, role) for role in needed]
    optional_arrays = [ARRAY_NAMES.get(role, role) for role in roles if role not in needed]
    if "candidates" in roles:
        optional_arrays.append(CANDIDATE_NAMES)
    arrays, notes = read_arrays(path, needed_arrays, optional_arrays)
    return FileArrays(_with_named_candidates(arrays, path), notes)


def _with_named_candidates(arrays: dict[str, Any], path: Path) -> dict[str, Any]:
    """Return an npz file's arrays, with the candidates as a data frame if the file names them."""
    import pandas as pd

    if CANDIDATE_NAMES not in arrays:
        return arrays
    names = arrays.pop(CANDIDATE_NAMES).astype(str).ravel()
    try:
        return arrays | {"candidates": pd.DataFrame(arrays["candidates"], columns=names)}
    except (KeyError, ValueError) as error:
        raise CbmlibError(
            f"{path} has {len(names)} candidate_names. It needs an array named candidates, with "
            "a column for each."
        ) from error


def _read_table(
    path: Path, roles: dict[str, Any], needed: Sequence[str], reading: dict[str, Any]
) -> FileArrays:
    """Read a table as `read_file` does. Rows whose class is unknown are left out."""
    import pandas as pd

    from cbmlib.tables import read_sources
    from cbmlib.tables.candidates import read_candidates
    from cbmlib.tables.cells import read_classes, read_numbers
    from cbmlib.tables.columns import concept_columns, meanings_of
    from cbmlib.tables.labels import labelled

    patterns = [roles[role] for role in needed]
    if None in patterns:
        *others, last = (f"--{role}" for role in needed)
        raise CbmlibError(
            f"{path} is no npz file. For a table, give {', '.join(others)} and {last}."
        )
    meanings = meanings_of(reading.pop("blank", None), reading.pop("uncertain", None))
    table, labels = labelled(read_sources(path, patterns, **reading), roles["label"], meanings)
    names = table.roles(**roles | {"candidates": None})  # a candidate may have a role too
    arrays = {"labels": labels.to_numpy()}
    if "concepts" in names:
        concepts = concept_columns(table, names["concepts"], meanings)
        arrays["concepts"] = pd.concat([concept.as_frame(table) for concept in concepts], axis=1)
    for role in NUMERIC_ROLES:
        if names.get(role):
            arrays[role] = pd.DataFrame(read_numbers(table, names[role]), columns=names[role])
    if roles["group"] is not None:
        arrays["groups"] = read_classes(table, roles["group"], "a group").to_numpy()
    if roles.get("candidates") is not None:
        arrays["candidates"] = read_candidates(table, roles["candidates"], names)
    return FileArrays(arrays, table.notes, table.places)
