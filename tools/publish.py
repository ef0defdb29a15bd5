"""Show notebooks from their records, and put their outputs, figures and tables into the clone.

`python -m tools.publish 03 05` does that after an edit to prose, rules or plots. After a standard
run, `cbmlib reproduce` first copies the new records in. Throughout, `root` is the clone.
"""

import argparse
import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

import nbformat
import pandas as pd
from nbformat import NotebookNode

from cbmlib import git
from cbmlib.cli.reproduce import find_notebooks
from cbmlib.environment import atomic_path, shipped_folder
from cbmlib.errors import CbmlibError
from cbmlib.notebook_edits import STAMP, without_injected
from cbmlib.report import summary, tables
from cbmlib.report.claims import VERDICTS
from cbmlib.reproduce import NotebookRun, read_notebook
from cbmlib.study.records import read_record, record_path

LESSONS = ("00", "10")  # they always run for real, so they keep no record
PAGES = ("README.md", "docs/results.md", "docs/running.md")
TABLES = tuple(f"results/{name}.csv" for name in tables.COLUMNS)
MARKED_BLOCK = rb"<!-- ([\w-]+) -->\n.*?<!-- /\1 -->"  # a table that is generated from results/
LOG = "outputs/.published"  # what publishing put into the clone, and so may replace again
# JupyterLab writes this into each notebook that it opens, and any other would count as a change.
KERNEL = {"display_name": "Python 3 (ipykernel)", "language": "python", "name": "python3"}
PAPERS = {1: "StaticCEM and Benign Leakage", 2: "In Defense of Information Leakage"}
HEADLINE_FILES = {  # by marker
    "scorecard": "11_headline.csv",
    "four-answers": "11_answers.csv",
    "blood-cells": "11_blood_cells.csv",
    "second-annotator": "11_second_annotator.csv",
    "what-ifs": "12_headline.csv",
}
ORDER_IN_PAPERS = [
    *("Table 1", "Theorem 1", "Table 2", "Table 3", "Table 4", "Section 3.3", "Table 8"),
    *(f"Figure {number}" for number in range(3, 9)),
    *("Section 2.2", "Section 6.1", "Section 6.2", "Definition 5.1", "Theorem A.1"),
]


def main() -> None:
    parser = argparse.ArgumentParser("python -m tools.publish", description=__doc__)
    parser.add_argument("notebooks", nargs="*", help="numbers, such as 03; all by default")
    parser.add_argument("--pages", action="store_true", help="redo only the marked tables")
    options = parser.parse_args()
    root = shipped_folder()
    if not git.has_history(root):
        raise CbmlibError(f"{root} is no git clone, so what it holds could not be restored.")
    if not options.pages:
        for path in find_notebooks(options.notebooks):
            publish_notebook(path, root)
    publish_pages(root)


def require_publishable(notebooks: Sequence[Path], root: Path) -> None:
    """Stop, before a standard run, if it would start from uncommitted work or replace some."""
    names = [*PAGES, *TABLES]
    for path in notebooks:
        names += [_name_in(root, path), _name_in(root, record_path(path.stem, root))]
        names += [name for name in _files_of(path, root) if git.committed(root, name)]
    if at_risk := _uncommitted_work(names, root):
        raise CbmlibError(
            f"A standard run would replace uncommitted work in {at_risk}. Commit it or move it "
            "away. Or add --out, and the run leaves the clone as it is."
        )


def publish_standard_run(notebooks: Sequence[Path], out: Path, root: Path) -> list[Path]:
    """Copy the records in `out` into the clone, publish their notebooks, and return those."""
    metrics = tables.read_table(out, "metrics")
    capped = set(metrics.loc[metrics["scale"] != "standard", "notebook"])
    published = []
    records = []
    for path in notebooks:
        has_record = _number(path) not in LESSONS and record_path(path.stem, out).is_file()
        if has_record and path.stem in capped:
            print(f"{path.name} gave no full standard-scale results, so none are published.")
            continue
        published.append(path)
        if has_record:
            records.append(_name_in(out, record_path(path.stem, out)))
    try:
        _require_no_loss(records, root)
        _copy(records, out, root)
        for path in published:
            publish_notebook(path, root)
        publish_pages(root)
    except CbmlibError as error:
        raise CbmlibError(
            f"The run is finished and cached, and its results are in {out}, but they are not all "
            f"published. {error}"
        ) from error
    return published


def publish_notebook(path: Path, root: Path) -> None:
    """Run the notebook from its record, or else at the quick scale, and put the run into the clone.

    Only a recorded run gives result tables, and only that or a lesson gives figures.
    """
    if path.parent != root / "notebooks":
        raise CbmlibError(f"{path} is not one of the notebooks in {root}.")
    is_recorded = record_path(path.stem, root).is_file()
    out = Path(tempfile.mkdtemp(prefix="cbmlib-publish-"))  # it stays if the run fails
    executed = _executed(path, out, is_recorded)

    kinds = ["figures", "results"] if is_recorded else []
    if _number(path) in LESSONS:
        kinds = ["figures"]
    new_files = _files_of(path, out, kinds)
    others = [name for name in _files_of(path, root, kinds) if name not in new_files]
    stale_files = [name for name in others if not _uncommitted_work([name], root)]
    _require_no_loss([*new_files, *PAGES, *(TABLES if is_recorded else ())], root)

    _copy(new_files, out, root)
    for name in stale_files:
        (root / name).unlink()
    if is_recorded:
        for name in tables.COLUMNS:
            tables.update_table(root, name, path.stem, tables.read_table(out, name))
            _log(root / "results" / f"{name}.csv", root)
    _write(path, _notebook_text(executed, path, tables.read_table(root, "claims")), root)
    shutil.rmtree(out)
    print(f"Published {path.stem}.")


def publish_pages(root: Path) -> None:
    """Rewrite the marked tables of the README, the docs and the notebooks' first cells."""
    _require_no_loss(PAGES, root)
    for path, text in pages(root).items():
        if text != path.read_text("utf-8"):
            _write(path, text, root)


def _executed(path: Path, out: Path, is_recorded: bool) -> NotebookNode:
    """Run the notebook into the folder `out`, and return it as it will be committed."""
    parameters = {"out": str(out), "scale": "recorded" if is_recorded else "quick", "seeds": None}
    run = NotebookRun(path, out, parameters, os.environ)
    if failure := run.execute():
        raise CbmlibError(failure)
    executed = cleaned(read_notebook(run.target))
    if _sources(executed) != _sources(read_notebook(path)):
        raise CbmlibError(f"{path.name} was edited while it ran. Repeat the command.")
    return executed


def cleaned(notebook: NotebookNode) -> NotebookNode:
    """Make a run's notebook what JupyterLab would save after Run All, less warnings and widgets.

    papermill's injected cell would pin the scale for every later reader.
    """
    notebook.cells = without_injected(notebook.cells)
    notebook.metadata.kernelspec = KERNEL
    for key in ("papermill", "widgets", STAMP):
        notebook.metadata.pop(key, None)
    for cell in notebook.cells:
        for key in ("papermill", "execution"):
            cell.metadata.pop(key, None)
        if not cell.metadata.get("tags"):
            cell.metadata.pop("tags", None)
    code_cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    for count, cell in enumerate(code_cells, start=1):
        cell.outputs = _with_text_joined(filter(_is_lasting, cell.outputs))
        for numbered in (cell, *cell.outputs):
            if "execution_count" in numbered:
                numbered.execution_count = count
    return notebook


def _is_lasting(output: NotebookNode) -> bool:
    """Say whether an output is worth keeping. Standard error and live widgets are not."""
    is_widget = "application/vnd.jupyter.widget-view+json" in output.get("data", {})
    return output.get("name") != "stderr" and not is_widget


def _with_text_joined(outputs: Iterable[NotebookNode]) -> list[NotebookNode]:
    """Join neighbouring pieces of printed text into one output, as JupyterLab does on opening."""
    joined: list[NotebookNode] = []
    for output in outputs:
        if joined and joined[-1].output_type == output.output_type == "stream":
            joined[-1].text += output.text
        else:
            joined.append(output)
    return joined


def _sources(notebook: NotebookNode) -> list[str]:
    """Return the text of each cell that a person wrote."""
    return [cell["source"] for cell in without_injected(notebook.cells)]


def _number(notebook: Path) -> str:
    """Return the number that starts the names of a notebook and its files."""
    return notebook.stem.split("_")[0]


def _name_in(folder: Path, path: Path) -> str:
    """Return the file's name from `folder` on, as git writes it."""
    return path.relative_to(folder).as_posix()


def _files_of(
    notebook: Path, folder: Path, kinds: Sequence[str] = ("figures", "results")
) -> list[str]:
    """Return the names of the files in these subfolders that bear the notebook's number."""
    files = [file for kind in kinds for file in (folder / kind).glob(f"{_number(notebook)}_*")]
    return sorted(_name_in(folder, file) for file in files)


def _copy(names: Sequence[str], out: Path, root: Path) -> None:
    """Copy these files from a run's folder into the clone."""
    for name in names:
        with atomic_path(root / name) as scratch:
            shutil.copyfile(out / name, scratch)
        _log(root / name, root)


def _write(path: Path, text: str, root: Path) -> None:
    """Replace a page or a notebook of the clone."""
    holds_users_work = _uncommitted_work([_name_in(root, path)], root)
    with atomic_path(path) as scratch:
        scratch.write_text(text, "utf-8", newline="\n")
    if not holds_users_work:  # a notebook's edited cells stay, and are still uncommitted
        _log(path, root)


def _log(path: Path, root: Path) -> None:
    """Note that publishing wrote this file, so that a later run does not take it for the user's."""
    (root / LOG).parent.mkdir(exist_ok=True)
    with (root / LOG).open("a", encoding="utf-8") as log:
        print(_fingerprint(_name_in(root, path), path.read_bytes()), file=log)


def _require_no_loss(names: Sequence[str], root: Path) -> None:
    """Stop if replacing these files would cost uncommitted work."""
    if at_risk := _uncommitted_work(names, root):
        raise CbmlibError(
            f"Publishing would replace uncommitted work in {at_risk}. Commit it or move it away, "
            "and repeat the command."
        )


def _uncommitted_work(names: Sequence[str], root: Path) -> str:
    """List those of these files whose content neither git has nor publishing wrote."""
    published = (root / LOG).read_text("utf-8").splitlines() if (root / LOG).exists() else []

    def is_at_risk(name: str) -> bool:
        if not (root / name).exists():
            return False
        current = _fingerprint(name, (root / name).read_bytes())
        return current not in published and current != _fingerprint(name, git.committed(root, name))

    return ", ".join(filter(is_at_risk, sorted(names)))


def _fingerprint(name: str, content: bytes) -> str:
    """Return a line that identifies what publishing replaces: a whole file, or a page's tables."""
    content = content.replace(b"\r\n", b"\n")  # git may convert line ends
    if name in PAGES:
        content = b"".join(block[0] for block in re.finditer(MARKED_BLOCK, content, re.DOTALL))
    return f"{hashlib.sha256(content).hexdigest()} {name}"


def pages(root: Path) -> dict[Path, str]:
    """Return the text of each page and notebook, with its marked tables made from results/."""
    claims = tables.read_table(root, "claims")
    claims_by_paper = {
        PAPERS.get(paper, f"Paper {paper}"): rows
        for paper, rows in claims.dropna(subset="ours").groupby("paper")
    }
    sections = [_claims_section(title, rows) for title, rows in claims_by_paper.items()]
    result_blocks = {"claims": "\n".join(sections)}
    for marker, name in HEADLINE_FILES.items():
        if (file := root / "results" / name).exists():
            table = pd.read_csv(file, dtype=str, keep_default_na=False)
            result_blocks[marker] = _markdown(table.drop(columns=["scale", "format_version"]))
    blocks_by_page = {
        "README.md": {"verdicts": _markdown(_verdict_counts(claims_by_paper))},
        "docs/results.md": result_blocks,
        "docs/running.md": {"times": _markdown(_times(root))},
    }
    texts = {
        root / name: _with_blocks((root / name).read_text("utf-8"), blocks)
        for name, blocks in blocks_by_page.items()
    }
    for path in sorted((root / "notebooks").glob("[0-9][0-9]_*.ipynb")):
        texts[path] = _notebook_text(read_notebook(path), path, claims)
    return texts


def _notebook_text(notebook: NotebookNode, path: Path, claims: pd.DataFrame) -> str:
    """Return the notebook as its file will have it, with its verdicts in its first cell."""
    its_claims = claims[claims["notebook"] == path.stem]
    if len(its_claims):
        opening = notebook.cells[0]
        verdicts = summary.at_a_glance(its_claims)
        opening.source = _with_blocks(opening.source, {"verdicts": verdicts})
    return f"{nbformat.writes(notebook)}\n"


def _with_blocks(text: str, blocks: dict[str, str]) -> str:
    """Put each block between its <!-- marker --> and <!-- /marker -->, where the text has them."""
    for marker, block in blocks.items():
        if marked := re.search(f"<!-- {marker} -->\n(.*)<!-- /{marker} -->", text, re.DOTALL):
            text = f"{text[: marked.start(1)]}\n{block.strip()}\n\n{text[marked.end(1) :]}"
    return text


def _times(root: Path) -> pd.DataFrame:
    """Tabulate each record's minutes. Work that several share counts once, under the first."""
    counted: dict[str, float] = {}
    rows = []
    for path in sorted((root / "results" / "records").glob("*.zip")):
        record = read_record(path)
        new_work = {work: time for work, time in record.seconds.items() if work not in counted}
        counted |= new_work
        link = f"[{_number(path)}](../notebooks/{path.stem}.ipynb)"
        rows.append([link, f"{sum(new_work.values()) / 60:.0f}", f"`{record.about['commit']}`"])
    rows.append(["Total", f"{sum(counted.values()) / 60:.0f}", ""])
    return pd.DataFrame(rows, columns=["Notebook", "Minutes of one core", "Commit"])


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


if __name__ == "__main__":
    try:
        main()
    except CbmlibError as error:
        raise SystemExit(f"Error: {error}") from None
