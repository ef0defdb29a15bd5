"""`cbmlib train`: from a table to a trained model, with its scores and its audit."""

import json
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from cbmlib.cli import options
from cbmlib.cli.inputs import named_paths
from cbmlib.cli.output import PAGE, RUN_FILES, OutputFolder
from cbmlib.errors import Note


@options.reading()
def train(
    tables: options.Tables,
    model: Annotated[
        str, Option(help="Such as chain-cbm, independent-cbm, mixcem or hybrid-cbm+lint.")
    ],
    out: options.Out,
    setting: options.Setting = None,
    candidates: options.Candidates = None,
    by_concept: Annotated[bool, Option(help="Audit each concept too, which is slow.")] = True,
    examples: Annotated[
        bool,
        Option("--examples", help="Copy the texts or images of a few leaky rows into the report."),
    ] = False,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    as_json: options.Json = False,
    overwrite: options.Overwrite = False,
    **reading: Any,
) -> None:
    """Train a concept model on a table, and save it with its scores and its audit."""
    output = OutputFolder(out, overwrite, [*tables, *named_paths(reading)], RUN_FILES)
    with output.claimed() as folder:
        data, settings = prepared(
            tables, [model], setting or [], device, seed=seed, candidates=candidates, **reading
        )
        output.require_unread()
        from cbmlib.cli.training_report import TrainingReport
        from cbmlib.tuning import tune

        print(f"Training {model}.", file=sys.stderr)
        with noting(data.notes):
            (best,) = tune(model, data, [seed], device, **settings)
        print("Scoring and auditing the test rows.", file=sys.stderr)
        report = TrainingReport.of(best, data, seed, by_concept=by_concept, examples=examples)
        report.save(folder)
    if as_json:
        print(json.dumps(report.to_dict()))
    else:
        print(f"{report.to_text()}\n\nSaved in {out}. Open {out / PAGE} in a browser.")


@contextmanager
def noting(notes: list[str]) -> Iterator[None]:
    """Add the block's warnings to the notes, which are shown and saved with the results."""
    with warnings.catch_warnings(record=True, action="always", category=Note) as caught:
        yield
    notes += dict.fromkeys(str(warning.message) for warning in caught)


def prepared(
    tables: list[Path], models: list[str], assignments: list[str], device: str, **reading: Any
) -> tuple[Any, dict[str, Any]]:
    """Return the dataset and the user's settings. Wrong names stop it before the table is read."""
    print("Reading the table.", file=sys.stderr)
    from cbmlib.data import from_table
    from cbmlib.device import describe_choice
    from cbmlib.models.recipes import recipe_of
    from cbmlib.tuning import parse_settings

    print(describe_choice(device), file=sys.stderr)
    settings = parse_settings(assignments)
    for model in models:
        recipe_of(model)
    with warnings.catch_warnings(action="ignore", category=Note):  # the data keeps them
        return from_table(tables, **reading), settings
