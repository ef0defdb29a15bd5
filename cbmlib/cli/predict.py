"""`cbmlib predict`: a trained folder and new rows in, a table of explained predictions out."""

import sys
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from cbmlib.cli import options
from cbmlib.cli.output import require_free
from cbmlib.environment import atomic_path
from cbmlib.errors import CbmlibError


@options.reading("join", "on", "sheet", "decimal", "image_root", "weights")
def predict(
    folder: Annotated[Path, Argument(metavar="DIR", help="What `cbmlib train` wrote.")],
    tables: Annotated[
        list[Path], Argument(metavar="TABLE...", help="Tables, or a folder of images.")
    ],
    interventions: Annotated[
        list[str] | None,
        Option("--set", metavar="NAME=VALUE", help="Correct a concept in every row."),
    ] = None,
    use_concepts: Annotated[
        bool, Option("--use-concepts", help="Intervene with the table's filled concept cells.")
    ] = False,
    changes: Annotated[
        list[str] | None,
        Option("--what-if", metavar="NAME=VALUE", help="Add the answer had a concept been so."),
    ] = None,
    anchored: Annotated[
        bool, Option("--anchored", help="Anchor that answer, which makes any model follow it.")
    ] = False,
    keep_residual: Annotated[
        float | None,
        Option(
            min=0,
            max=1,
            metavar="SHARE",
            help="How much of the residual outlasts it. Default: 0.25.",
        ),
    ] = None,
    keep: Annotated[
        str | None, Option(metavar="PATTERN", help="Columns to copy to the output, such as an id.")
    ] = None,
    out: Annotated[Path | None, Option(help="A CSV file. Default: standard output.")] = None,
    device: options.Device = "auto",
    overwrite: options.Overwrite = False,
    residual: Annotated[
        bool, Option(help="Without it, chain-cbm or benign-cem uses its concepts alone.")
    ] = True,
    **reading: Any,
) -> None:
    """Write predictions, concept probabilities and the main contributions as CSV."""
    if (anchored or keep_residual is not None) and not changes:
        flag = "--anchored" if anchored else "--keep-residual"
        raise CbmlibError(f"{flag} needs a question. Add --what-if NAME=VALUE.")
    if out:
        require_free(out, overwrite, tables)
    from cbmlib import models
    from cbmlib.interventions.what_ifs import KEEP, what_if
    from cbmlib.own_data.folder import load_anchor, load_folder
    from cbmlib.own_data.predictions import predictions
    from cbmlib.tables.files import as_csv

    model, layout = load_folder(folder, device, reading.pop("weights"))
    model = model if residual else models.without_residual(model)
    image_root = reading.pop("image_root")
    rows = layout.new_rows(tables, **reading)
    given = layout.interventions(rows, interventions or [], use_concepts)
    asking = None
    if changes:
        values = layout.interventions(rows, changes, use_concepts=False).T
        asked = dict(zip(layout.concept_names, values, strict=True))
        anchor = load_anchor(folder, device) if anchored else None
        kept = KEEP if keep_residual is None else keep_residual
        asking = partial(what_if, changes=asked, anchor=anchor, keep=kept)
    found = predictions(model, layout, rows, given, keep, image_root, asking)

    for note in rows.notes:
        print(note, file=sys.stderr)
    text = as_csv(found)
    if out is None:
        sys.stdout.buffer.write(text.encode())
        return
    with atomic_path(out) as scratch:  # without a byte-order mark, Excel garbles all but ASCII
        scratch.write_bytes(text.encode("utf-8" if text.isascii() else "utf-8-sig"))
    print(f"Wrote {len(found):,} predictions to {out}")
