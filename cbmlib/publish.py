"""Copying a finished standard run over the repository's notebooks, figures, tables and README."""

import shutil
from collections.abc import Sequence
from pathlib import Path

import nbformat
import pandas as pd

from cbmlib.folders import atomic_path
from cbmlib.report import summary, tables

UNPUBLISHED = "keep-local"  # tags a cell whose outputs may not be shared, such as CUB's photographs


def publish(notebooks: Sequence[Path], out: Path, root: Path) -> list[Path]:
    """Returns the notebooks that were published. It says why it leaves any other alone."""
    results = {name: tables.read_table(out, name) for name in tables.COLUMNS}
    published = []
    for path in notebooks:
        executed = cleaned(nbformat.read(out / "notebooks" / path.name, as_version=4))
        own = {name: table[table["notebook"] == path.stem] for name, table in results.items()}
        if _sources(executed) != _sources(nbformat.read(path, as_version=4)):
            print(f"{path.name} was edited during the run, so its results are not published.")
        elif set(own["metrics"]["scale"]) != {"standard"}:
            print(f"{path.name} gave no full standard-scale results, so none are published.")
        else:
            with atomic_path(path) as scratch:
                nbformat.write(executed, scratch)
            for name, rows in own.items():
                tables.update_table(root, name, rows)
            for folder in ("figures", "results"):
                for file in (out / folder).glob(f"{path.stem.split('_')[0]}_*"):
                    with atomic_path(root / folder / file.name) as scratch:
                        shutil.copyfile(file, scratch)
            published.append(path)
    if published:
        readme = root / "README.md"
        text = summary.readme_with(readme.read_text("utf-8"), tables.read_table(root, "claims"))
        if (headline := root / "results" / "11_headline.csv").exists():
            text = summary.readme_with_scorecard(text, pd.read_csv(headline, dtype=str))
        with atomic_path(readme) as scratch:
            scratch.write_text(text, "utf-8", newline="\n")
    return published


def cleaned(notebook: nbformat.NotebookNode) -> nbformat.NotebookNode:
    """Without what belongs to one run: injected parameters, timings, progress bars and warnings.

    The injected cell would pin the scale for every later reader, and warnings carry local paths.
    """
    notebook.cells = [
        cell
        for cell in notebook.cells
        if "injected-parameters" not in cell.metadata.get("tags", [])
    ]
    for key in ("papermill", "widgets"):
        notebook.metadata.pop(key, None)
    for cell in notebook.cells:
        cell.metadata = {"tags": cell.metadata["tags"]} if cell.metadata.get("tags") else {}
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    for count, cell in enumerate(code, start=1):
        cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
        if UNPUBLISHED in cell.metadata.get("tags", []):
            cell.outputs = []
        for numbered in (cell, *cell.outputs):
            if "execution_count" in numbered:
                numbered.execution_count = count
    return notebook


def _sources(notebook: nbformat.NotebookNode) -> list[str]:
    return [cell.source for cell in notebook.cells]
