"""`cbmlib control`: from an npz file or a table to a comparison with random directions."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import cbmlib
from cbmlib.cli import options
from cbmlib.cli.arrays import read_file


@options.reading("group", "join", "on", "letter_case", "sheet", "decimal", "encoding")
def control(
    file: Annotated[Path, Argument(help="An npz file of scores, labels and features, or a table.")],
    label: Annotated[str | None, Option(metavar="COLUMN", help="The true class.")] = None,
    scores: Annotated[
        str | None, Option(metavar="PATTERN", help=f"The concepts' scores: {options.PATTERN}.")
    ] = None,
    features: Annotated[
        str | None, Option(metavar="PATTERN", help="The backbone's features.")
    ] = None,
    nec: Annotated[
        list[int] | None,
        Option(
            metavar="N",
            help="A number of concepts for each class. Repeat it for several, of which the "
            "smallest decides. Default: 5, 10 and 20.",
        ),
    ] = None,
    seed: options.Seed = 0,
    as_json: options.Json = False,
    **reading: Any,
) -> None:
    """Without concept labels: test whether a model's scores beat random directions."""
    from cbmlib.auditing.control import NECS

    roles = {"label": label, "group": reading.pop("group"), "scores": scores, "features": features}
    arrays, notes, _ = read_file(file, roles, ("label", "scores", "features"), reading)
    result = replace(cbmlib.random_control(**arrays, nec=nec or NECS, seed=seed), notes=notes)
    print(json.dumps(result.to_dict()) if as_json else result)
