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
from cbmlib.cli.arrays import read_file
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
    probabilities: Annotated[
        str | None,
        Option(
            metavar="PATTERN",
            help="The model's class probabilities, in columns whose names end in the classes. "
            "Adds whether it is any good.",
        ),
    ] = None,
    candidates: options.Candidates = None,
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

    roles = {
        "label": label,
        "group": reading.pop("group"),
        "concepts": concepts,
        "representation": representation,
        "features": features,
        "probabilities": probabilities,
        "candidates": candidates,
    }
    needed = ("label", "concepts", "representation")
    arrays, notes, places = read_file(file, roles, needed, reading)

    def names_in(role: str, prefix: str) -> list[str]:
        return column_names(arrays[role], prefix, math.prod(arrays[role].shape[1:]))

    names = names_in("concepts", "c"), names_in("representation", "r")
    result = cbmlib.audit(
        **arrays,
        columns=_columns_by_concept("--columns", columns or [], *names),
        aligned=_columns_by_concept("--aligned", aligned or [], *names),
        estimator=estimator,
        seed=seed,
    )
    result = replace(result, notes=[*notes, *result.notes])
    result = result.asked_through("npz" if places is None else "table")
    if places is not None:
        result = result.placed(places)
    if page:
        page.write(render_page(f"Leakage audit of {file.name}", result))
    if as_json:
        print(json.dumps(result.to_dict()))
    else:
        print(f"{result}\n\nReport: {html}" if html else result)


def _columns_by_concept(
    option: str, assignments: list[str], concept_names: list[str], column_names: list[str]
) -> dict[int, list[int]] | None:
    """Map each concept's position to those of its columns in the representation, or return None.

    The `assignments` are the values of the `option`, --columns or --aligned, and without any the
    result is None. Each is CONCEPT=PATTERN, or a pattern in which {} stands for each concept in
    turn. A pattern is names or wildcards with commas between them. It is an error if one matches no
    column, or if two concepts get the same column.
    """
    from cbmlib.tables.column_names import Header, items_of

    concepts = Header(concept_names)
    columns = Header(column_names)
    patterns: list[tuple[int, str]] = []
    for assignment in assignments:
        if assigned := concepts.assigned(assignment):
            concept, listed = assigned
            patterns += [(concept, pattern) for pattern in items_of(listed)]
        elif "{}" in assignment:
            patterns += [
                (concept, pattern.replace("{}", glob.escape(name)))
                for concept, name in enumerate(concepts.names)
                for pattern in items_of(assignment)
            ]
        else:
            raise CbmlibError(
                f"{option} {assignment!r} names no concept. Give CONCEPT=PATTERN, such as "
                f"'{concepts.names[0]}={columns.names[0]}', or a pattern with {{}} for the concept."
            )

    by_concept: dict[int, list[int]] = {}
    owners: dict[int, int] = {}
    for concept, pattern in patterns:
        matches = columns.matching(pattern)
        if not matches:
            raise CbmlibError(f"{option}: no column of the representation matches {pattern!r}.")
        for column in matches:
            if owners.setdefault(column, concept) != concept:
                raise CbmlibError(
                    f"{option} gives the column {columns.names[column]!r} to two concepts. "
                    "Narrow the pattern."
                )
        by_concept.setdefault(concept, []).extend(matches)
    return by_concept or None
