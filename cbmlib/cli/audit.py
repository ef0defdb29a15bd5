"""`cbmlib audit`: from an npz file or a table to an audit."""

import glob
import json
import math
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import cbmlib
from cbmlib.cli import options
from cbmlib.cli.inputs import named_paths
from cbmlib.cli.output import OutputFile
from cbmlib.errors import CbmlibError


@options.reading(
    "group", "join", "on", "blank", "uncertain", "letter_case", "sheet", "decimal", "encoding"
)
def audit(
    file: Annotated[
        Path, Argument(help="An npz file of concepts, labels and representation, or a table.")
    ],
    label: Annotated[str | None, Option(metavar="COLUMN", help="The true class.")] = None,
    concepts: Annotated[
        str | None, Option(metavar="PATTERN", help=f"The true concepts: {options.PATTERN}.")
    ] = None,
    representation: Annotated[
        str | None, Option(metavar="PATTERN", help="What the model's head reads.")
    ] = None,
    features: Annotated[
        str | None, Option(metavar="PATTERN", help="The model's inputs. Adds sufficiency.")
    ] = None,
    columns: Annotated[
        list[str] | None,
        Option(
            metavar="CONCEPT=PATTERN",
            help="A concept's columns of the representation; '{}_*' names every concept's. "
            "Adds the measures by concept.",
        ),
    ] = None,
    aligned: Annotated[
        list[str] | None,
        Option(
            metavar="CONCEPT=PATTERN",
            help="Likewise, those that an intervention overwrites. Adds localization.",
        ),
    ] = None,
    estimator: Annotated[str, Option(help="nested, predictor or matrix.")] = "nested",
    seed: options.Seed = 0,
    as_json: options.Json = False,
    html: Annotated[Path | None, Option(help="Write a report with plots to this file.")] = None,
    overwrite: options.Overwrite = False,
    **reading: Any,
) -> None:
    """Measure the leakage of any model, on rows that it was not trained on."""
    page = OutputFile(html, overwrite, [file, *named_paths(reading)]) if html else None
    from cbmlib.auditing.page import render_page
    from cbmlib.measures.arrays import column_names
    from cbmlib.tables.files import read_arrays

    named = {"label": label, "group": reading.pop("group"), "concepts": concepts}
    named |= {"representation": representation, "features": features}
    for_tables = named | reading
    if file.suffix.lower() != ".npz":
        inputs, notes, places = _from_table(file, named, reading)
    elif given := [name for name, value in for_tables.items() if value is not None]:
        option = given[0].replace("_", "-")
        raise CbmlibError(f"--{option} is for tables. An npz file names its own arrays.")
    else:
        needed = ("concepts", "labels", "representation")
        (inputs, notes), places = read_arrays(file, needed, ("groups", "features")), None
    names = [
        column_names(inputs[name], prefix, math.prod(inputs[name].shape[1:]))
        for name, prefix in (("concepts", "c"), ("representation", "r"))
    ]
    inputs["columns"] = _by_concept("--columns", columns or [], *names)
    inputs["aligned"] = _by_concept("--aligned", aligned or [], *names)
    found = cbmlib.audit(**inputs, estimator=estimator, seed=seed)
    found = replace(found, notes=[*notes, *found.notes])
    found = found if places is None else found.placed(places)
    if page:
        page.write(render_page(f"Leakage audit of {file.name}", found))
    report = f"\n\nReport: {html}" if html else ""
    print(json.dumps(found.to_dict()) if as_json else f"{found}{report}")


def _from_table(
    path: Path, named: dict[str, Any], reading: dict[str, Any]
) -> tuple[dict[str, Any], list[str], Any]:
    """The arguments of `cbmlib.audit`, notes on how they were read, and the rows' lines."""
    import pandas as pd

    from cbmlib.tables import read_sources
    from cbmlib.tables.cells import read_classes, read_numbers
    from cbmlib.tables.columns import concept_columns, meanings_of
    from cbmlib.tables.labels import labelled

    wanted = [named["label"], named["concepts"], named["representation"]]
    if None in wanted:
        raise CbmlibError(
            f"{path} is no npz file. For a table, give --label, --concepts and --representation."
        )
    meanings = meanings_of(reading.pop("blank"), reading.pop("uncertain"))
    table, labels = labelled(read_sources(path, wanted, **reading), named["label"], meanings)
    roles = table.roles(**named)
    states = [own.as_frame(table) for own in concept_columns(table, roles["concepts"], meanings)]
    inputs = {"labels": labels.to_numpy(), "concepts": pd.concat(states, axis=1)}
    for role in ("representation", "features"):
        if names := roles[role]:
            inputs[role] = pd.DataFrame(read_numbers(table, names), columns=names)
    if named["group"] is not None:
        inputs["groups"] = read_classes(table, named["group"], "a group").to_numpy()
    return inputs, table.notes, table.places


def _by_concept(
    option: str, assignments: list[str], concept_names: list[str], column_names: list[str]
) -> dict[int, list[int]] | None:
    """Each assignment is CONCEPT=PATTERN, or has {} for every concept."""
    from cbmlib.tables.column_names import Header, items_of

    concepts, columns = Header(concept_names), Header(column_names)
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
