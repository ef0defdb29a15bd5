"""Telling a notebook that a user has edited from one that is as cbmlib shipped or wrote it."""

import hashlib
import json
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from cbmlib import git
from cbmlib.environment import atomic_path, shipped_folder
from cbmlib.errors import CbmlibError

STAMP = "cbmlib_written"  # in a run's notebook's metadata: a hash of its cells as they were written
Notebook = dict[str, Any]  # as its JSON has it
Cell = dict[str, Any]


def save_run(executed: Notebook, target: Path, source: Path) -> Path:
    """Write the run of `source` to `target`, or beside it if that was edited, and return where.

    Its metadata gets a hash of its cells, so that a later run can tell whether they were edited.
    """
    import nbformat  # slow to import

    if not is_replaceable(target, source):
        target = target.with_stem(f"{target.stem}-{uuid.uuid4().hex[:8]}")
    executed["metadata"][STAMP] = _hash(executed["cells"])
    with atomic_path(target) as scratch:
        nbformat.write(executed, scratch)
    return target


def require_replaceable(sources: Sequence[Path], folder: Path) -> None:
    """Stop if writing the runs of `sources` into `folder` would cost the user a notebook."""
    targets = {source: folder / source.name for source in sources}
    at_risk = [str(path) for source, path in targets.items() if not is_replaceable(path, source)]
    if at_risk:
        raise CbmlibError(
            "The run would replace a notebook that was edited, or that it reads: "
            f"{', '.join(at_risk)}. Name another folder with --out, or move the notebook away. To "
            "run an edited notebook, give its path and another --out."
        )


def is_replaceable(target: Path, source: Path) -> bool:
    """Say whether the run of the notebook `source` can be written to `target` at no loss."""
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
    """Say whether the cells differ from the shipped notebook's, which in a clone is git's HEAD."""
    shipped = next(_shipped(path.name), b"")
    return not _have_same_cells(_parsed(path.read_bytes()), _parsed(shipped))


def _shipped(file_name: str) -> Iterator[bytes]:
    """Yield the known versions of one of cbmlib's own notebooks, the newest first.

    A clone has every version that git committed. An installed package has only its own copy.
    """
    folder = shipped_folder()
    name = f"notebooks/{file_name}"
    if git.has_history(folder):
        yield from git.committed_versions(folder, name)
    elif (folder / name).is_file():
        yield (folder / name).read_bytes()


def _parsed(content: bytes) -> Notebook | None:
    """Return the notebook that a file holds, each cell's source as one text, or else None."""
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
    """Say whether both are notebooks, and hold the same text apart from injected parameters."""
    if not (first and second):
        return False
    return _hash(without_injected(first["cells"])) == _hash(without_injected(second["cells"]))


def without_injected(cells: list[Cell]) -> list[Cell]:
    """Return the cells, less the one in which papermill has put a run's parameters."""
    return [cell for cell in cells if "injected-parameters" not in cell["metadata"].get("tags", [])]


def _hash(cells: list[Cell]) -> str:
    """Hash what a person writes. Outputs and metadata change when Jupyter merely runs and saves."""
    written = [(cell.get("cell_type"), cell["source"]) for cell in cells]
    return hashlib.sha256(json.dumps(written).encode()).hexdigest()
