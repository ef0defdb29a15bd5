"""`cbmlib predict`: a trained folder and a table in, a table of explained predictions out."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from cbmlib.cli import options
from cbmlib.environment import atomic_path


def predict(
    folder: Annotated[Path, Argument(metavar="DIR", help="What `cbmlib train` wrote.")],
    table: options.TableFile,
    interventions: Annotated[
        list[str] | None,
        Option("--set", metavar="NAME=VALUE", help="Intervene on a concept in every row."),
    ] = None,
    use_concepts: Annotated[
        bool, Option("--use-concepts", help="Intervene with the table's filled concept cells.")
    ] = False,
    keep: Annotated[
        str | None, Option(metavar="PATTERN", help="Columns to copy to the output, such as an id.")
    ] = None,
    out: Annotated[Path | None, Option(help="A CSV file. Default: standard output.")] = None,
    weights: options.Weights = None,
    device: options.Device = "auto",
    overwrite: options.Overwrite = False,
    sheet: options.Sheet = None,
    decimal: options.Decimal = None,
    residual: Annotated[
        bool, Option(help="Without it, benign-cem predicts from its concepts alone.")
    ] = True,
) -> None:
    """Write predictions, concept probabilities and the main contributions as CSV."""
    if out:
        options.require_free(out, overwrite, table)
    import numpy as np
    import pandas as pd

    from cbmlib import models
    from cbmlib.data import Images
    from cbmlib.own_data.run import explained, frozen_features, load_folder
    from cbmlib.tables import read_table
    from cbmlib.tables.files import as_csv

    model, layout = load_folder(folder, device)
    model = model if residual else models.without_residual(model)
    wanted = [column.name for column in layout.features] or [layout.image or ""]
    rows = read_table(table, wanted, sheet, decimal)
    given = layout.interventions(rows, interventions or [], use_concepts)
    kept = [rows.name(layout.image)] if layout.image else []
    kept += [] if keep is None else rows.names(keep)

    x = layout.inputs(rows)
    if isinstance(x, Images) and not model.spec.settings.backbone:
        x = frozen_features(layout, weights, device, x)
    found = explained(model, layout, x, given)
    if not np.isnan(given).all():  # a leaky model may ignore them
        before = np.array(model.spec.class_names)[models.predict(model, x).labels]
        changed = (before != found["prediction"]).sum()
        rows.notes.append(f"The interventions changed {changed:,} of {len(rows):,} predictions.")
    own = {"line": rows.cells.index}
    for name in dict.fromkeys(kept):
        own[f"input {name}" if name in ("line", *found) else name] = rows.text(name).to_numpy()

    for note in rows.notes:
        print(note, file=sys.stderr)
    text = as_csv(pd.concat([pd.DataFrame(own), found], axis=1))
    if out is None:
        sys.stdout.buffer.write(text.encode())
        return
    with atomic_path(out) as scratch:  # without a byte-order mark, Excel garbles all but ASCII
        scratch.write_bytes(text.encode("utf-8" if text.isascii() else "utf-8-sig"))
    print(f"Wrote {len(found):,} predictions to {out}")
