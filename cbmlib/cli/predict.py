"""`cbmlib predict`: a trained folder and new rows in, a table of explained predictions out."""

import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from cbmlib.cli import options
from cbmlib.cli.output import RUN_FILES, OutputFile
from cbmlib.errors import CbmlibError


@options.reading("join", "on", "sheet", "decimal", "encoding", "image_root", "weights")
def predict(
    folder: Annotated[Path, Argument(metavar="DIR", help="What `cbmlib train` wrote.")],
    tables: Annotated[
        list[Path], Argument(metavar="TABLE...", help="Tables, or a folder of images.")
    ],
    interventions: Annotated[
        list[str] | None,
        Option("--set", metavar="NAME=VALUE", help="Intervene on a concept in every row."),
    ] = None,
    use_concepts: Annotated[
        bool, Option("--use-concepts", help="Intervene with the table's filled concept cells.")
    ] = False,
    changes: Annotated[
        list[str] | None,
        Option("--what-if", metavar="NAME=VALUE", help="Add the answer had a concept been so."),
    ] = None,
    anchored: Annotated[
        bool | None,
        Option(
            "--anchored/--own-answer",
            help="The anchored answer, which is the default, or the model's own, which most "
            "models with a residual leave as it was.",
            show_default=False,
        ),
    ] = None,
    keep_residual: Annotated[
        float | None,
        Option(
            min=0,
            max=1,
            metavar="SHARE",
            help="How much of the residual outlasts a what-if. Default: all of it.",
        ),
    ] = None,
    check_next: Annotated[
        bool, Option("--check-next", help="Add the concept that each row should have checked next.")
    ] = False,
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
    """Write predictions, concept probabilities and the reasons for and against them as CSV."""
    if not changes and (anchored is not None or keep_residual is not None):
        raise CbmlibError(
            "--anchored, --own-answer and --keep-residual each needs a question. Add --what-if "
            "NAME=VALUE."
        )
    model_files = [folder / name for name in RUN_FILES]
    inputs = [*tables, *model_files, reading["join"], reading["weights"]]
    output = OutputFile(out, overwrite, inputs) if out else None
    # These load PyTorch, so the checks above come first.
    from cbmlib import models
    from cbmlib.cli import predictions
    from cbmlib.cli.model_folder import load_folder, novelty_of
    from cbmlib.device import describe_choice
    from cbmlib.interventions import next_concept, what_if
    from cbmlib.models.inputs import as_inputs, by_name
    from cbmlib.models.residual import reads_a_residual
    from cbmlib.tables.files import as_csv

    print(describe_choice(device), file=sys.stderr)
    model, layout = load_folder(folder, device, reading.pop("weights"))
    if not residual:
        model = models.without_residual(model)
    answer = "own" if anchored is False else "anchored"
    if changes and answer == "anchored" and not model.anchor and reads_a_residual(model):
        raise CbmlibError(
            f"The model in {folder} is from an earlier release and carries no anchor, so it may "
            "ignore a what-if. Train again with `cbmlib train`, which fits one. In Python, "
            "what_if(..., anchor=fit_anchor(data)) fits one for this very model. --own-answer "
            "gives the answer without an anchor."
        )
    image_root = reading.pop("image_root")
    rows = layout.new_rows(tables, **reading)
    known = layout.interventions(rows, interventions or [], use_concepts)
    changed = layout.interventions(rows, changes or [], use_concepts=False)
    copied = predictions.copied_columns(rows, layout, keep)
    novelty = novelty_of(folder, rows.notes)
    x = as_inputs(model, layout.inputs(rows, image_root))

    # It may refuse the model, so it comes before the long work.
    advice = next_concept(model, x, by_name(model.spec, known)) if check_next else None
    results = predictions.predictions(model, x, known, rows.notes)
    if advice:
        results = results.assign(**{"check next": advice.names, "check gain": advice.gain})
    if novelty:
        results = predictions.with_novelty(results, novelty.scores(model, x), rows.notes)
    if changes:
        chances = what_if(
            model,
            x,
            by_name(model.spec, changed),
            known=by_name(model.spec, known),
            answer=answer,
            keep=1.0 if keep_residual is None else keep_residual,
        )
        results = predictions.with_what_if(results, model, chances, rows.notes)
    results = predictions.with_places(results, rows, copied)

    for note in rows.notes:
        print(note, file=sys.stderr)
    text = as_csv(results)
    if output is None:
        sys.stdout.buffer.write(text.encode())
        return
    # Without a byte-order mark, Excel garbles all but ASCII.
    output.write(text.encode("utf-8" if text.isascii() else "utf-8-sig"))
    print(f"Wrote {len(results):,} predictions to {out}")
