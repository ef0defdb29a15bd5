"""`cbmlib audit`: from an npz file or a table to an audit."""

import glob
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from cbmlib.auditing import Audit, audit
from cbmlib.errors import CbmlibError
from cbmlib.measures.arrays import column_names
from cbmlib.own_data.roles import assign
from cbmlib.tables import read_table
from cbmlib.tables.arrays import read_arrays
from cbmlib.tables.categories import read_classes, read_concept, read_labels
from cbmlib.tables.names import Header, items_of
from cbmlib.tables.numbers import read_numbers


@dataclass(frozen=True, kw_only=True)
class TableOptions:
    label: str | None
    concepts: str | None
    representation: str | None
    features: str | None
    group: str | None
    sheet: str | None
    decimal: str | None


def audit_file(
    path: Path,
    options: TableOptions,
    columns: Sequence[str],
    aligned: Sequence[str],
    estimator: str,
    seed: int,
) -> Audit:
    """Each of `columns` and `aligned` is CONCEPT=PATTERN, or has {} for every concept."""
    given = [name for name, value in vars(options).items() if value is not None]
    notes: list[str] = []
    if path.suffix.lower() != ".npz":
        inputs, notes = _from_table(path, options)
    elif given:
        raise CbmlibError(f"--{given[0]} is for tables. An npz file names its own arrays.")
    else:
        inputs = read_arrays(path, ("concepts", "labels", "representation"), ("groups", "features"))
    concepts, read = (
        Header(column_names(inputs[name], prefix, int(np.prod(inputs[name].shape[1:]))))
        for name, prefix in (("concepts", "c"), ("representation", "r"))
    )
    found = audit(
        inputs.pop("concepts"),
        inputs.pop("labels"),
        inputs.pop("representation"),
        **inputs,
        columns=_by_concept("--columns", columns, concepts, read),
        aligned=_by_concept("--aligned", aligned, concepts, read),
        estimator=estimator,
        seed=seed,
    )
    return replace(found, notes=[*notes, *found.notes])


def _from_table(path: Path, options: TableOptions) -> tuple[dict[str, Any], list[str]]:
    label, concepts, representation = options.label, options.concepts, options.representation
    if label is None or concepts is None or representation is None:
        raise CbmlibError(
            f"{path} is no npz file. For a table, give --label, --concepts and --representation."
        )
    table = read_table(path, [label, concepts, representation], options.sheet, options.decimal)
    roles = assign(
        table,
        {"label": label, "group": options.group},
        {"concepts": concepts, "representation": representation, "features": options.features},
    )
    states = {name: read_concept(table, name) for name in roles["concepts"]}
    inputs = {"labels": read_labels(table, label), "concepts": pd.DataFrame(states)}
    for role in ("representation", "features"):
        if roles[role]:
            inputs[role] = pd.DataFrame(
                read_numbers(table, roles[role]), table.cells.index, roles[role]
            )
    if options.group is not None:
        inputs["groups"] = read_classes(table, options.group, "a group")
    return inputs, table.notes


def _by_concept(
    option: str, assignments: Sequence[str], concepts: Header, columns: Header
) -> dict[int, list[int]] | None:
    patterns: list[tuple[int, list[str]]] = []
    for assignment in assignments:
        if named := concepts.assigned(assignment):
            patterns.append((named[0], items_of(named[1])))
        elif "{}" in assignment:
            patterns += [
                (position, [item.replace("{}", glob.escape(name)) for item in items_of(assignment)])
                for position, name in enumerate(concepts.names)
            ]
        else:
            raise CbmlibError(
                f"{option} {assignment!r} names no concept. Give CONCEPT=PATTERN, such as "
                f"'{concepts.names[0]}={columns.names[0]}', or a pattern with {{}} for the concept."
            )
    chosen: dict[int, list[int]] = {}
    owners: dict[int, int] = {}
    for concept, items in patterns:
        for item in items:
            if not (found := columns.matching(item)):
                raise CbmlibError(f"{option}: no column of the representation matches {item!r}.")
            chosen.setdefault(concept, []).extend(found)
            if shared := [at for at in found if owners.setdefault(at, concept) != concept]:
                raise CbmlibError(
                    f"{option} gives the column {columns.names[shared[0]]!r} to two concepts. "
                    "Narrow the pattern."
                )
    return chosen or None
