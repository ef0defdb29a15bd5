"""The options that several commands share."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

PATTERN = "names with commas between them, or wildcards such as 'c_*'"


def _option(kind: Any, metavar: str | None, text: str, panel: str) -> Any:
    """Return the annotation of an optional option, whose help `text` stands in that `panel`."""
    return Annotated[kind | None, Option(metavar=metavar, help=text, rich_help_panel=panel)]


# The panels of the help.
COLUMNS = "Columns"
FILES = "Reading the files"
BACKBONE = "Images and text"

Seed = Annotated[int, Option(help="Fixes every random choice.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object and nothing else.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace output that exists.")]
Device = Annotated[str, Option(help="auto, cpu, cuda, cuda:N or mps.")]
Out = Annotated[Path, Option(metavar="DIR", help="The folder to write.")]
Setting = Annotated[
    list[str] | None, Option(metavar="NAME=VALUE", help="Of the model, such as epochs=50.")
]
Candidates = Annotated[
    str | None,
    Option(
        metavar="PATTERN",
        help="Columns that might explain a leak: attributes that could be annotated, or nuisances "
        "such as the hospital. They may be mostly blank. The inputs stay as they are.",
    ),
]
Tables = Annotated[
    list[Path],
    Argument(
        metavar="TABLE...",
        help="CSV, TSV, JSON Lines, xlsx or Parquet: one file, one for each split, or a folder.",
    ),
]
# The parameters of `data.from_table`. Each is optional.
READING = {
    "label": _option(str, "COLUMN", "The class.", COLUMNS),
    "concepts": _option(str, "PATTERN", f"The true concepts: {PATTERN}.", COLUMNS),
    "features": _option(str, "PATTERN", "The input columns.", COLUMNS),
    "image": _option(str, "COLUMN", "Or images: their paths, ids or bytes.", COLUMNS),
    "text": _option(str, "COLUMN", "Or texts.", COLUMNS),
    "split": _option(str, "COLUMN", "Says train, val or test. Default: at random.", COLUMNS),
    "group": _option(
        str, "COLUMN", "Rows that share this, such as a patient, stay together.", COLUMNS
    ),
    "no_group": Annotated[
        bool,
        Option(
            "--no-group",
            help="Confirm that the rows are independent, where a column looks like a group.",
            rich_help_panel=COLUMNS,
        ),
    ],
    "join": _option(Path, "TABLE", "A second table, with more columns for the same rows.", FILES),
    "on": _option(str, "COLUMN[=OTHER]", "Matches its rows, if that is not plain.", FILES),
    "class_concepts": _option(
        Path, "MATRIX", "Each class's concepts. TABLE may then be a folder of class folders.", FILES
    ),
    "blank": _option(str, "no|yes|unknown", "What a blank means among yes and no.", FILES),
    "uncertain": _option(str, "no|yes|unknown", "What -1 means among yes and no.", FILES),
    "sheet": _option(str, None, "Of an xlsx file, if several fit.", FILES),
    "decimal": _option(str, None, "The decimal mark, . or , if the table leaves it open.", FILES),
    "encoding": _option(str, None, "Of text files that are not UTF-8, such as cp1251.", FILES),
    "letter_case": _option(
        str, "keep|ignore", "Whether AA and aa are two values, where both are common.", FILES
    ),
    "image_root": _option(Path, "DIR", "Where the images lie. Default: by the table.", BACKBONE),
    "backbone": _option(
        str,
        None,
        "A frozen network: a name of timm or Hugging Face, or a folder. Default: ResNet-18, or "
        "all-MiniLM-L6-v2 for text.",
        BACKBONE,
    ),
    "image_size": _option(int, None, "In pixels. Default: the backbone's own.", BACKBONE),
    "weights": _option(
        Path, None, "The backbone's weights or its folder, in place of the download.", BACKBONE
    ),
}


def reading(*names: str) -> Callable[[Any], Any]:
    """Return a decorator that gives a command those options of `READING`, or all of them.

    Typer builds a command from its signature, so they take the place of its `**reading` there.
    """

    def add(command: Any) -> Any:
        parameters = list(inspect.signature(command).parameters.values())[:-1]
        parameters += [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=kind)
            for name, kind in READING.items()
            if name in (names or READING)
        ]
        command.__signature__ = inspect.Signature(parameters)
        command.__annotations__ = {option.name: option.annotation for option in parameters}
        return command

    return add
