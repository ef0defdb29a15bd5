"""The options of `cbmlib audit`, `train` and `predict`. Heavy imports wait inside each."""

import json
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from cbmlib.folders import atomic_path
from cbmlib.own_data.outputs import require_free

PATTERN = "names with commas between them, or wildcards such as 'c_*'"
Group = Annotated[
    str | None,
    Option(metavar="COLUMN", help="Rows that share this (a patient, say) stay together."),
]
Seed = Annotated[int, Option(help="Fixes every random choice.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object and nothing else.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace output that exists.")]
Device = Annotated[str, Option(help="auto, cpu, cuda, cuda:N or mps.")]
Weights = Annotated[Path | None, Option(help="The backbone's weights, in place of the download.")]
Sheet = Annotated[str | None, Option(help="Of an xlsx file, if several fit.")]
Decimal = Annotated[
    str | None, Option(help="The decimal mark, . or , if the table leaves it open.")
]
TableFile = Annotated[Path, Argument(help="A CSV, TSV, xlsx or Parquet file.")]


def audit(
    file: Annotated[
        Path, Argument(help="An npz file of concepts, labels and representation, or a table.")
    ],
    label: Annotated[str | None, Option(metavar="COLUMN", help="The true class.")] = None,
    concepts: Annotated[
        str | None, Option(metavar="PATTERN", help=f"The true concepts: {PATTERN}.")
    ] = None,
    representation: Annotated[
        str | None, Option(metavar="PATTERN", help="What the model's head reads.")
    ] = None,
    features: Annotated[
        str | None, Option(metavar="PATTERN", help="The model's inputs. Adds sufficiency.")
    ] = None,
    group: Group = None,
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
            help="Likewise, those that a correction overwrites. Adds localization.",
        ),
    ] = None,
    estimator: Annotated[str, Option(help="nested, predictor or matrix.")] = "nested",
    seed: Seed = 0,
    as_json: Json = False,
    html: Annotated[Path | None, Option(help="Write a report with plots to this file.")] = None,
    overwrite: Overwrite = False,
    sheet: Sheet = None,
    decimal: Decimal = None,
) -> None:
    """Measure the leakage of any model, on rows that it was not trained on."""
    if html:
        require_free(html, overwrite, file)
    from cbmlib.own_data.audit_file import TableOptions, audit_file

    options = TableOptions(
        label=label,
        concepts=concepts,
        representation=representation,
        features=features,
        group=group,
        sheet=sheet,
        decimal=decimal,
    )
    found = audit_file(file, options, columns or [], aligned or [], estimator, seed)
    if html:
        found.save_html(html, f"Leakage audit of {file.name}")
    report = f"\n\nReport: {html}" if html else ""
    print(json.dumps(found.to_dict()) if as_json else f"{found}{report}")


def train(
    table: TableFile,
    label: Annotated[str, Option(metavar="COLUMN", help="The class to predict.")],
    concepts: Annotated[str, Option(metavar="PATTERN", help=f"The true concepts: {PATTERN}.")],
    model: Annotated[
        str, Option(help="Such as benign-cem, independent-cbm, mixcem or hybrid-cbm+lint.")
    ],
    out: Annotated[Path, Option(metavar="DIR", help="The folder to write.")],
    features: Annotated[str | None, Option(metavar="PATTERN", help="The input columns.")] = None,
    image: Annotated[
        str | None, Option(metavar="COLUMN", help="Image files, from the table's folder.")
    ] = None,
    split: Annotated[
        str | None, Option(metavar="COLUMN", help="Says train, val or test. Default: at random.")
    ] = None,
    group: Group = None,
    setting: Annotated[
        list[str] | None, Option(metavar="NAME=VALUE", help="Of the model, such as epochs=50.")
    ] = None,
    backbone: Annotated[
        str | None, Option(help="A timm network for frozen features. Default: ResNet-18.")
    ] = None,
    image_size: Annotated[int | None, Option(help="In pixels. Default: 224.")] = None,
    weights: Weights = None,
    by_concept: Annotated[bool, Option(help="Audit each concept too, which is slow.")] = True,
    seed: Seed = 0,
    device: Device = "auto",
    as_json: Json = False,
    overwrite: Overwrite = False,
    sheet: Sheet = None,
    decimal: Decimal = None,
) -> None:
    """Train a concept model on a table, and save it with its scores and its audit."""
    require_free(out, overwrite, table, folder=True)
    from cbmlib.own_data.train_table import TrainOptions, train_table

    options = TrainOptions(
        label=label,
        concepts=concepts,
        features=features,
        image=image,
        split=split,
        group=group,
        model=model,
        settings=setting or [],
        backbone=backbone,
        image_size=image_size,
        weights=weights,
        by_concept=by_concept,
        seed=seed,
        device=device,
        sheet=sheet,
        decimal=decimal,
    )
    run = train_table(table, options)
    require_free(out, overwrite, table, folder=True)  # another run may have taken it meanwhile
    run.save(out)
    saved = f"Saved in {out}. The report is audit.html."
    print(json.dumps(run.to_dict()) if as_json else f"{run.to_text()}\n\n{saved}")


def predict(
    folder: Annotated[Path, Argument(metavar="DIR", help="What `cbmlib train` wrote.")],
    table: TableFile,
    corrections: Annotated[
        list[str] | None,
        Option("--set", metavar="NAME=VALUE", help="Correct a concept in every row."),
    ] = None,
    use_concepts: Annotated[
        bool, Option("--use-concepts", help="Take the table's filled concept cells as corrections.")
    ] = False,
    keep: Annotated[
        str | None, Option(metavar="PATTERN", help="Columns to copy to the output, such as an id.")
    ] = None,
    out: Annotated[Path | None, Option(help="A CSV file. Default: standard output.")] = None,
    weights: Weights = None,
    device: Device = "auto",
    overwrite: Overwrite = False,
    sheet: Sheet = None,
    decimal: Decimal = None,
    residual: Annotated[
        bool, Option(help="Without it, benign-cem predicts from its concepts alone.")
    ] = True,
) -> None:
    """Write predictions, concept probabilities and the main contributions as CSV."""
    if out:
        require_free(out, overwrite, table)
    from cbmlib.own_data.predict_table import PredictOptions, predict_table
    from cbmlib.tables.writing import as_csv

    options = PredictOptions(
        corrections=corrections or [],
        use_concepts=use_concepts,
        keep=keep,
        residual=residual,
        weights=weights,
        device=device,
        sheet=sheet,
        decimal=decimal,
    )
    found, notes = predict_table(folder, table, options)
    for note in notes:
        print(note, file=sys.stderr)
    text = as_csv(found)
    if out is None:
        sys.stdout.buffer.write(text.encode())
        return
    with atomic_path(out) as scratch:  # without a byte-order mark, Excel garbles all but ASCII
        scratch.write_bytes(text.encode("utf-8" if text.isascii() else "utf-8-sig"))
    print(f"Wrote {len(found):,} predictions to {out}")
