"""The options that `audit`, `train` and `predict` share, and the check on where they write."""

import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from cbmlib.errors import CbmlibError
from cbmlib.own_data import RUN_FILES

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


def require_free(path: Path, overwrite: bool, source: Path, folder: bool = False) -> None:
    """Check before the work starts, so that none is lost. The input `source` is never replaced."""
    if path.exists():
        if not (path.is_dir() if folder else path.is_file()):
            raise CbmlibError(f"{path} is not a {'folder' if folder else 'file'}. Name another.")
        for target in [path / name for name in RUN_FILES] if folder else [path]:
            if source.exists() and target.exists() and target.samefile(source):
                raise CbmlibError(f"{target} is the input. Name another place.")
        if not overwrite and (any(path.iterdir()) if folder else path.stat().st_size):
            raise CbmlibError(f"{path} exists. Name another, or add --overwrite.")
    above = next(parent for parent in path.resolve().parents if parent.exists())
    above = path if path.is_dir() else above
    if not above.is_dir() or not os.access(above, os.W_OK):
        raise CbmlibError(f"Cannot write under {above}. Name another place.")
