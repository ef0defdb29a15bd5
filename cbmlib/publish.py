"""Copying a finished standard run over the repository's notebooks, figures, tables and docs."""

import hashlib
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

import nbformat
import pandas as pd

from cbmlib import git
from cbmlib.environment import atomic_path
from cbmlib.errors import CbmlibError
from cbmlib.notebook_edits import STAMP
from cbmlib.report import summary, tables
from cbmlib.report.claims import VERDICTS

PAGES = ("README.md", "docs/results.md")
MARKED_BLOCK = rb"<!-- ([\w-]+) -->\n.*?<!-- /\1 -->"
RECORD = ".published"  # in a run's folder: what cbmlib put into the clone, and so may replace again
UNPUBLISHED = "keep-local"  # tags a cell whose outputs may not be shared, such as CUB's photographs
PAPERS = {1: "StaticCEM and Benign Leakage", 2: "In Defense of Information Leakage"}
TABLES = {"scorecard": "11_headline", "what-ifs": "12_headline"}  # by their markers in the docs
ORDER_IN_PAPERS = [
    *("Table 1", "Theorem 1", "Table 2", "Table 3", "Table 4", "Section 3.3", "Table 8"),
    *(f"Figure {number}" for number in range(3, 9)),
    *("Section 2.2", "Section 6.1", "Section 6.2", "Definition 5.1", "Theorem A.1"),
]


def require_publishable(notebooks: Sequence[Path], out: Path, root: Path) -> None:
    """Stop, before a run, if publishing it would replace uncommitted work."""
    if at_risk := _uncommitted_work(notebooks, out, root):
        raise CbmlibError(
            f"A standard run would replace uncommitted work in {at_risk}. Commit it or move it "
            f"away. Or add --out {out}, and the run leaves the clone as it is."
        )


def _uncommitted_work(notebooks: Sequence[Path], out: Path, root: Path) -> str:
    """List the files that publishing would replace, and whose content only the user has."""
    names = {*PAGES, *(f"results/{table}.csv" for table in tables.COLUMNS)}
    for notebook in notebooks:
        names.add(notebook.relative_to(root).as_posix())
        names.update(_outputs_of(notebook, out))
        # Before the first run, the committed files tell which ones it will write.
        names.update(name for name in _outputs_of(notebook, root) if git.committed(root, name))
    record = out / RECORD
    published = record.read_text("utf-8").splitlines() if record.exists() else []

    def is_at_risk(name: str) -> bool:
        if not (root / name).exists():
            return False
        current = _fingerprint(name, (root / name).read_bytes())
        return current not in (*published, _fingerprint(name, git.committed(root, name)))

    return ", ".join(filter(is_at_risk, sorted(names)))


def _outputs_of(notebook: Path, folder: Path) -> list[str]:
    """Return the figures and result files in `folder` that bear the notebook's number."""
    pattern = f"{notebook.stem.split('_')[0]}_*"
    return [
        f"{kind}/{file.name}"
        for kind in ("figures", "results")
        for file in (folder / kind).glob(pattern)
    ]


def _fingerprint(name: str, content: bytes) -> str:
    """Return a line that identifies what publishing replaces: a whole file, or a page's tables."""
    content = content.replace(b"\r\n", b"\n")  # git may convert line ends
    if name in PAGES:
        content = b"".join(block[0] for block in re.finditer(MARKED_BLOCK, content, re.DOTALL))
    return f"{hashlib.sha256(content).hexdigest()} {name}"


def publish(notebooks: Sequence[Path], out: Path, root: Path) -> list[Path]:
    """Return the notebooks that were published. It says why it leaves any other alone."""
    if at_risk := _uncommitted_work(notebooks, out, root):
        raise CbmlibError(
            f"The run is finished and its results are in {out}, but publishing them would replace "
            f"uncommitted work in {at_risk}. Commit it or move it away, and repeat the command: "
            "finished runs are cached."
        )

    def record(name: str) -> None:
        with (out / RECORD).open("a", encoding="utf-8") as file:
            print(_fingerprint(name, (root / name).read_bytes()), file=file)

    results = {name: tables.read_table(out, name) for name in tables.COLUMNS}
    published = []
    for path in notebooks:
        executed = cleaned(nbformat.read(out / "notebooks" / path.name, as_version=4))
        own = {name: table[table["notebook"] == path.stem] for name, table in results.items()}
        if _sources(executed) != _sources(nbformat.read(path, as_version=4)):
            print(f"{path.name} was edited during the run, so its results are not published.")
        elif (own["metrics"]["scale"] != "standard").any():  # a lesson may record none
            print(f"{path.name} gave no full standard-scale results, so none are published.")
        else:
            with atomic_path(path) as scratch:
                nbformat.write(executed, scratch)
            record(path.relative_to(root).as_posix())
            for name, rows in own.items():
                tables.update_table(root, name, path.stem, rows)
                record(f"results/{name}.csv")
            for name in _outputs_of(path, out):
                with atomic_path(root / name) as scratch:
                    shutil.copyfile(out / name, scratch)
                record(name)
            published.append(path)
    if published:
        for page, text in pages(root).items():
            with atomic_path(page) as scratch:
                scratch.write_text(text, "utf-8", newline="\n")
            record(page.relative_to(root).as_posix())
    return published


def pages(root: Path) -> dict[Path, str]:
    """The README and the page of results, with their marked tables rewritten from results/."""
    measured = tables.read_table(root, "claims").dropna(subset="ours")
    papers = {
        PAPERS.get(paper, f"Paper {paper}"): rows for paper, rows in measured.groupby("paper")
    }
    readme, results = (root / name for name in PAGES)
    blocks = [
        (readme, "verdicts", _markdown(_verdict_counts(papers))),
        (results, "claims", "\n".join(_claims(*paper) for paper in papers.items())),
    ]
    for marker, name in TABLES.items():
        if (file := root / "results" / f"{name}.csv").exists():
            table = pd.read_csv(file, dtype=str, keep_default_na=False)
            blocks.append(
                (results, marker, _markdown(table.drop(columns=["scale", "format_version"])))
            )
    texts = {page: page.read_text("utf-8") for page in (readme, results)}
    for page, marker, block in blocks:
        found = re.search(f"<!-- {marker} -->\n(.*)<!-- /{marker} -->", texts[page], re.DOTALL)
        if not found:
            raise CbmlibError(
                f"{page.name} has lost its <!-- {marker} --> markers. Restore them from git."
            )
        texts[page] = f"{found.string[: found.start(1)]}\n{block}\n{found.string[found.end(1) :]}"
    return texts


def cleaned(notebook: nbformat.NotebookNode) -> nbformat.NotebookNode:
    """Without what belongs to one run: injected parameters, timings, progress bars and warnings.

    The injected cell would pin the scale for every later reader, and warnings carry local paths.
    """
    notebook.cells = [
        cell
        for cell in notebook.cells
        if "injected-parameters" not in cell.metadata.get("tags", [])
    ]
    for key in ("papermill", "widgets", STAMP):
        notebook.metadata.pop(key, None)
    for cell in notebook.cells:
        cell.metadata = {"tags": cell.metadata["tags"]} if cell.metadata.get("tags") else {}
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    for count, cell in enumerate(code, start=1):
        cell.outputs = [output for output in cell.outputs if _is_lasting(output)]
        if UNPUBLISHED in cell.metadata.get("tags", []):
            cell.outputs = []
        for numbered in (cell, *cell.outputs):
            if "execution_count" in numbered:
                numbered.execution_count = count
    return notebook


def _is_lasting(output: nbformat.NotebookNode) -> bool:
    is_widget = "application/vnd.jupyter.widget-view+json" in output.get("data", {})
    return output.get("name") != "stderr" and not is_widget


def _sources(notebook: nbformat.NotebookNode) -> list[str]:
    return [cell.source for cell in notebook.cells]


def _verdict_counts(papers: dict[str, pd.DataFrame]) -> pd.DataFrame:
    rows = [
        [title, *(str((rows["headline"] & (rows["verdict"] == v)).sum()) for v in VERDICTS[::-1])]
        for title, rows in papers.items()
    ]
    return pd.DataFrame(rows, columns=["Headline claims of", *map(str.capitalize, VERDICTS[::-1])])


def _claims(title: str, measured: pd.DataFrame) -> str:
    places = {where: place for place, where in enumerate(ORDER_IN_PAPERS)}
    headlines = measured[measured["headline"].astype(bool)]
    table = summary.readable(
        headlines.sort_values("where", key=lambda where: where.map(places), kind="stable")
    )
    table["Verdict"] = table["Verdict"].replace({"not reproduced": "**not reproduced**"})
    seeds = " or ".join(f"{count:g}" for count in sorted(set(measured["seeds"])))
    scales = " and ".join(sorted(set(measured["scale"])))
    source = f"The {scales} scale, {seeds} seeds. Data: {'; '.join(measured['data'].unique())}."
    if recipes := "; ".join(measured["recipe"].dropna().unique()):
        source += f" Recipes: {recipes}."
    return f"### {title}\n\n{_markdown(table)}\n{source}\n"


def _markdown(table: pd.DataFrame) -> str:
    lines = [table.columns, ["---"] * table.shape[1], *table.to_numpy()]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)
