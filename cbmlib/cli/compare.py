"""`cbmlib compare`: several models on one table, tuned alike."""

import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from cbmlib.cli import options
from cbmlib.cli.inputs import named_paths
from cbmlib.cli.output import COMPARISON_FILES, COMPARISON_PAGE, OutputFolder
from cbmlib.cli.train import noting, prepared
from cbmlib.environment import parse_seeds
from cbmlib.errors import CbmlibError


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
    """Tune several models alike, and compare their accuracy, interventions and leakage.

    Every run is cached, so the same command continues where it stopped.
    """
    names = list(dict.fromkeys(filter(None, map(str.strip, models.split(",")))))
    if not names:
        raise CbmlibError("--models names no model. Give some, such as cem,independent-cbm.")
    training_seeds = parse_seeds(seeds)
    output = OutputFolder(out, overwrite, [*tables, *named_paths(reading)], COMPARISON_FILES)
    with output.claimed() as folder:
        data, settings = prepared(tables, names, setting or [], device, seed=seed, **reading)
        output.require_unread()
        from cbmlib.cli.comparison import compared
        from cbmlib.models import Settings

        print(f"Training and scoring {', '.join(names)}.", file=sys.stderr)
        warned: list[str] = []
        with noting(warned):
            comparison = compared(data, names, Settings(**settings), training_seeds, device)
        comparison.notes += warned
        comparison.save(folder)
    print(f"{comparison.to_text()}\n\nSaved in {out}. The page is {COMPARISON_PAGE}.")
