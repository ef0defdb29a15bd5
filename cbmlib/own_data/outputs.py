"""Checking where a command will write before it starts, so that no work and no file is lost."""

import os
from pathlib import Path

from cbmlib.errors import CbmlibError

RUN_FILES = MODEL, LAYOUT, METRICS, SPLITS, PAGE = (
    "model.safetensors",
    "layout.json",
    "metrics.json",
    "splits.csv",
    "audit.html",
)


def require_free(path: Path, overwrite: bool, source: Path, folder: bool = False) -> None:
    """`source` is the command's input, which is never replaced."""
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
