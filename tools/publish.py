"""Copying a finished standard run over the repository's notebooks, figures, tables and docs.

In a clone, `cbmlib reproduce --scale standard` calls `require_publishable` before the run, and
`publish` after it. Throughout, `out` is the run's output folder and `root` is the clone.
"""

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
from cbmlib.notebook_edits import STAMP, without_injected
from cbmlib.report import summary, tables
from cbmlib.report.claims import VERDICTS

PAGES = ("README.md", "docs/results.md")
MARKED_BLOCK = rb"<!-- ([\w-]+) -->\n.*?<!-- /\1 -->"  # a table that is generated from results/
RECORD = ".published"  # in a run's folder: what cbmlib put into the clone, and so may replace again
UNPUBLISHED = "keep-local"  # tags a cell whose outputs may not be shared, such as CUB's photographs
PAPERS = {1: "StaticCEM and Benign Leakage", 2: "In Defense of Information Leakage"}
HEADLINE_FILES = {"scorecard": "11_headline.csv", "what-ifs": "12_headline.csv"}  # by marker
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


def publish(notebooks: Sequence[Path], out: Path, root: Path) -> list[Path]:
    """Copy the run into the clone, and return the notebooks that were published.

    It prints why it leaves any other notebook alone.
    """
    if at_risk := _uncommitted_work(notebooks, out, root):
        raise CbmlibError(
            f"The run is finished and its results are in {out}, but publishing them would replace "
            f"uncommitted work in {at_risk}. Commit it or move it away, and repeat the command: "
            "finished runs are cached."
        )
    published = [path for path in notebooks if _publish_notebook(path, out, root)]
    if published:
        for page, text in pages(root).items():
            with atomic_path(page) as scratch:
                scratch.write_text(text, "utf-8", newline="\n")
            _record(page, out, root)
    return published


def _publish_notebook(path: Path, out: Path, root: Path) -> bool:
    """Copy one notebook's outputs, result rows and files into the clone, and say whether it did."""
    executed = cleaned(nbformat.read(out / "notebooks" / path.name, as_version=4))
    if _sources(executed) != _sources(nbformat.read(path, as_version=4)):
        print(f"{path.name} was edited during the run, so its results are not published.")
        return False
    results = {name: tables.read_table(out, name) for name in tables.COLUMNS}
    rows = {name: table[table["notebook"] == path.stem] for name, table in results.items()}
    if (rows["metrics"]["scale"] != "standard").any():  # a lesson may record none
        print(f"{path.name} gave no full standard-scale results, so none are published.")
        return False

    with atomic_path(path) as scratch:
        nbformat.write(executed, scratch)
    _record(path, out, root)
    for name in rows:
        tables.update_table(root, name, path.stem, rows[name])
        _record(root / "results" / f"{name}.csv", out, root)
    for name in _outputs_of(path, out):
        with atomic_path(root / name) as scratch:
            shutil.copyfile(out / name, scratch)
        _record(root / name, out, root)
    return True


def _record(path: Path, out: Path, root: Path) -> None:
    """Note that publishing wrote this file, so that a later run does not take it for the user's."""
    with (out / RECORD).open("a", encoding="utf-8") as record:
        print(_fingerprint(path.relative_to(root).as_posix(), path.read_bytes()), file=record)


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
        return current not in published and current != _fingerprint(name, git.committed(root, name))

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


def cleaned(notebook: nbformat.NotebookNode) -> nbformat.NotebookNode:
    """Strip what belongs to one run: injected parameters, timings, progress bars and warnings.

    The injected cell would pin the scale for every later reader, and warnings carry local paths.
    """
    notebook.cells = without_injected(notebook.cells)
    for key in ("papermill", "widgets", STAMP):
        notebook.metadata.pop(key, None)
    for cell in notebook.cells:
        cell.metadata = {"tags": cell.metadata["tags"]} if cell.metadata.get("tags") else {}
    code_cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    for count, cell in enumerate(code_cells, start=1):
        cell.outputs = [output for output in cell.outputs if _is_lasting(output)]
        if UNPUBLISHED in cell.metadata.get("tags", []):
            cell.outputs = []
        for numbered in (cell, *cell.outputs):
            if "execution_count" in numbered:
                numbered.execution_count = count
    return notebook


def _is_lasting(output: nbformat.NotebookNode) -> bool:
    """Say whether an output is worth keeping. Standard error and live widgets are not."""
    is_widget = "application/vnd.jupyter.widget-view+json" in output.get("data", {})
    return output.get("name") != "stderr" and not is_widget


def _sources(notebook: nbformat.NotebookNode) -> list[str]:
    """Return the text of each cell."""
    return [cell.source for cell in notebook.cells]


def pages(root: Path) -> dict[Path, str]:
    """Return the README and the page of results, with their marked tables made from results/."""
    measured = tables.read_table(root, "claims").dropna(subset="ours")
    claims_by_paper = {
        PAPERS.get(paper, f"Paper {paper}"): rows for paper, rows in measured.groupby("paper")
    }
    sections = [_claims_section(title, claims) for title, claims in claims_by_paper.items()]
    result_blocks = {"claims": "\n".join(sections)}
    for marker, name in HEADLINE_FILES.items():
        if (file := root / "results" / name).exists():
            table = pd.read_csv(file, dtype=str, keep_default_na=False)
            result_blocks[marker] = _markdown(table.drop(columns=["scale", "format_version"]))
    readme, results = (root / name for name in PAGES)
    return {
        readme: _with_blocks(readme, {"verdicts": _markdown(_verdict_counts(claims_by_paper))}),
        results: _with_blocks(results, result_blocks),
    }


def _with_blocks(page: Path, blocks: dict[str, str]) -> str:
    """Return the page's text, with each block between its <!-- marker --> and <!-- /marker -->."""
    text = page.read_text("utf-8")
    for marker, block in blocks.items():
        marked = re.search(f"<!-- {marker} -->\n(.*)<!-- /{marker} -->", text, re.DOTALL)
        if not marked:
            raise CbmlibError(
                f"{page.name} has lost its <!-- {marker} --> markers. Restore them from git."
            )
        text = f"{text[: marked.start(1)]}\n{block}\n{text[marked.end(1) :]}"
    return text


def _verdict_counts(claims_by_paper: dict[str, pd.DataFrame]) -> pd.DataFrame:
    """Count each paper's headline claims by their verdict, the best verdict first."""
    best_first = VERDICTS[::-1]
    rows = []
    for title, claims in claims_by_paper.items():
        counts = [(claims["headline"] & (claims["verdict"] == word)).sum() for word in best_first]
        rows.append([title, *map(str, counts)])
    return pd.DataFrame(rows, columns=["Headline claims of", *map(str.capitalize, best_first)])


def _claims_section(title: str, claims: pd.DataFrame) -> str:
    """Return one paper's headline claims as Markdown, with a line on how they were measured."""
    places = {where: place for place, where in enumerate(ORDER_IN_PAPERS)}
    headlines = claims[claims["headline"].astype(bool)]
    headlines = headlines.sort_values("where", key=lambda where: where.map(places), kind="stable")
    table = summary.readable(headlines)
    table["Verdict"] = table["Verdict"].replace({"not reproduced": "**not reproduced**"})

    seeds = " or ".join(f"{count:g}" for count in sorted(set(claims["seeds"])))
    scales = " and ".join(sorted(set(claims["scale"])))
    source = f"The {scales} scale, {seeds} seeds. Data: {'; '.join(claims['data'].unique())}."
    if recipes := "; ".join(claims["recipe"].dropna().unique()):
        source += f" Recipes: {recipes}."
    return f"### {title}\n\n{_markdown(table)}\n{source}\n"


def _markdown(table: pd.DataFrame) -> str:
    """Return a table of text as a Markdown table."""
    lines = [table.columns, ["---"] * table.shape[1], *table.to_numpy()]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)
