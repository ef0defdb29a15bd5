"""`cbmlib train` and `cbmlib compare`: from a table to trained models, with scores and audits."""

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
from cbmlib.cli.output import OutputFolder
from cbmlib.environment import parse_seeds
from cbmlib.errors import CbmlibError, Note
from cbmlib.own_data import COMPARISON_FILES, COMPARISON_PAGE, PAGE, RUN_FILES


@options.reading()
def train(
    tables: options.Tables,
    model: Annotated[
        str, Option(help="Such as chain-cbm, independent-cbm, mixcem or hybrid-cbm+lint.")
    ],
    out: options.Out,
    setting: options.Setting = None,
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
        data, settings = _prepared(tables, [model], setting or [], seed, device, reading)
        output.require_unread()
        from cbmlib.own_data.run import Run
        from cbmlib.tuning import tune

        print(f"Training {model}.", file=sys.stderr)
        with _noting(data.notes):
            (best,) = tune(model, data, [seed], device, **settings)
        print("Scoring and auditing the test rows.", file=sys.stderr)
        run = Run.of(best, data, seed, by_concept=by_concept, examples=examples)
        run.save(folder)
    saved = f"Saved in {out}. The report is {PAGE}."
    print(json.dumps(run.to_dict()) if as_json else f"{run.to_text()}\n\n{saved}")


@options.reading()
def compare(
    tables: options.Tables,
    models: Annotated[
        str, Option(metavar="A,B,C", help="The models to compare.")
    ] = "black-box,independent-cbm,cem,hybrid-cbm+lint",
    out: options.Out = Path("comparison"),
    seeds: Annotated[str, Option(help="For training: a count, or a list such as 0,1,2.")] = "3",
    setting: options.Setting = None,
    seed: Annotated[int, Option(help="Fixes the split, which all models share.")] = 0,
    device: options.Device = "auto",
    overwrite: options.Overwrite = False,
    **reading: Any,
) -> None:
    """Tune several models alike, and compare their accuracy, interventions and leakage."""
    names = list(dict.fromkeys(filter(None, map(str.strip, models.split(",")))))
    if not names:
        raise CbmlibError("--models names no model. Give some, such as cem,independent-cbm.")
    training_seeds = parse_seeds(seeds)
    output = OutputFolder(out, overwrite, [*tables, *named_paths(reading)], COMPARISON_FILES)
    with output.claimed() as folder:
        data, settings = _prepared(tables, names, setting or [], seed, device, reading)
        output.require_unread()
        from cbmlib.features import frozen
        from cbmlib.own_data.comparison import Comparison

        last_block = settings.get("last_block", False)
        ready: Any = data if settings.get("backbone") else frozen(data, device, last_block)
        comparison = Comparison(ready, training_seeds)
        with _noting(comparison.notes):
            for name in names:
                print(f"Training and scoring {name}.", file=sys.stderr)
                comparison.add(name, device, settings)
        comparison.save(folder)
    print(f"{comparison.to_text()}\n\nSaved in {out}. The page is {COMPARISON_PAGE}.")


@contextmanager
def _noting(notes: list[str]) -> Iterator[None]:
    """Warnings join the notes, which are shown and saved with the results."""
    with warnings.catch_warnings(record=True, action="always", category=Note) as caught:
        yield
    notes += dict.fromkeys(str(warning.message) for warning in caught)


def _prepared(
    tables: list[Path],
    models: list[str],
    assignments: list[str],
    seed: int,
    device: str,
    reading: Any,
) -> tuple[Any, dict[str, Any]]:
    """The checked dataset, and the user's settings."""
    print("Reading the table.", file=sys.stderr)
    from cbmlib.data import from_table
    from cbmlib.device import describe_choice
    from cbmlib.tuning import parse_settings, recipe_of

    print(describe_choice(device), file=sys.stderr)
    settings, _ = parse_settings(assignments), [*map(recipe_of, models)]
    with warnings.catch_warnings(action="ignore", category=Note):  # the data keeps them
        return from_table(tables, seed=seed, **reading), settings
