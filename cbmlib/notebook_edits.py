"""Tells a notebook that a user has edited from one that is as cbmlib shipped or wrote it."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from cbmlib import git
from cbmlib.environment import shipped_folder
from cbmlib.errors import CbmlibError

STAMP = "cbmlib_written"  # in a run's notebook's metadata: a hash of its cells as they were written
Notebook = dict[str, Any]  # as its JSON has it


def stamp(notebook: Notebook) -> None:
    """Note the cells in the metadata, so that a later run can tell whether they were edited."""
    notebook["metadata"][STAMP] = _hash(notebook["cells"])


def require_replaceable(sources: Sequence[Path], folder: Path) -> None:
    """Stop if writing the runs of `sources` into `folder` would cost the user a notebook."""
    kept = [str(folder / s.name) for s in sources if not is_replaceable(folder / s.name, s)]
    if kept:
        raise CbmlibError(
            "The run would replace a notebook that was edited, or that it reads: "
            f"{', '.join(kept)}. Name another folder with --out, or move the notebook away. To run "
            "an edited notebook, give its path and another --out."
        )


def is_replaceable(target: Path, source: Path) -> bool:
    """Whether the run of the notebook `source` can be written to `target` at no loss."""
    if not target.exists():
        return True
    if not target.is_file() or (source.exists() and target.samefile(source)):
        return False
    if not (notebook := _parsed(target.read_bytes())):
        return False
    if STAMP in notebook["metadata"]:
        return bool(notebook["metadata"][STAMP] == _hash(notebook["cells"]))
    # It is a copy from `cbmlib notebooks`, or the output of a release that wrote no stamp.
    return any(_have_same_cells(notebook, _parsed(version)) for version in _shipped(target.name))


def differs_from_shipped(path: Path) -> bool:
    """Whether the notebook's cells are not the shipped one's, which in a clone is git's HEAD."""
    shipped = next(_shipped(path.name), b"")
    return not _have_same_cells(_parsed(path.read_bytes()), _parsed(shipped))


def _shipped(file_name: str) -> Iterator[bytes]:
    """Yield the known versions of one of cbmlib's own notebooks, the newest first."""
    folder, name = shipped_folder(), f"notebooks/{file_name}"
    if git.has_history(folder):
        yield from git.committed_versions(folder, name)
    elif (folder / name).is_file():
        yield (folder / name).read_bytes()


def _parsed(content: bytes) -> Notebook | None:
    """Return the notebook, or None if the content is none."""
    try:
        notebook = json.loads(content)
        cells = [
            cell | {"source": "".join(cell["source"]), "metadata": dict(cell["metadata"])}
            for cell in notebook["cells"]
        ]
        return {"metadata": dict(notebook["metadata"]), "cells": cells}
    except (ValueError, LookupError, TypeError):
        return None


def _have_same_cells(first: Notebook | None, second: Notebook | None) -> bool:
    if not (first and second):
        return False
    return _hash(_without_injected(first)) == _hash(_without_injected(second))


def _without_injected(notebook: Notebook) -> list[dict[str, Any]]:
    cells = notebook["cells"]
    return [cell for cell in cells if "injected-parameters" not in cell["metadata"].get("tags", [])]


def _hash(cells: list[dict[str, Any]]) -> str:
    """Hash what a person writes. Outputs and metadata change when Jupyter merely runs and saves."""
    written = [(cell.get("cell_type"), cell["source"]) for cell in cells]
    return hashlib.sha256(json.dumps(written).encode()).hexdigest()
