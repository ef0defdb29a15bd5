"""`cbmlib reproduce` and `cbmlib notebooks`."""

import importlib.util
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any

import typer

from cbmlib import git
from cbmlib.environment import (
    atomic_path,
    checkout,
    output_folder,
    parse_jobs,
    parse_scale,
    parse_seeds,
    precision,
    shipped_folder,
)
from cbmlib.errors import CbmlibError, require_known
from cbmlib.notebook_edits import differs_from_shipped


def reproduce(
    notebooks: Annotated[
        list[str] | None, typer.Argument(help="Numbers or names, such as 01. Default: all.")
    ] = None,
    scale: Annotated[
        str | None, typer.Option(help="quick (default), recorded, standard or paper.")
    ] = None,
    seeds: Annotated[str | None, typer.Option(help="A count, or a list such as 0,1,2.")] = None,
    device: Annotated[str, typer.Option(help="auto, cpu, cuda, cuda:N or mps.")] = "auto",
    out: Annotated[Path | None, typer.Option(help="Default: outputs/SCALE.")] = None,
    parameter: Annotated[
        list[str] | None,
        typer.Option("--parameter", "-p", help="Another notebook parameter, as NAME=VALUE."),
    ] = None,
    jobs: Annotated[
        str | None,
        typer.Option(
            metavar="N", help="Local processes. Default: one a core, up to 8; 1 on a GPU."
        ),
    ] = None,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run the grids on this Dask cluster.")
    ] = None,
) -> None:
    """Run notebooks, and sum up their verdicts.

    In a clone, a standard run without --seeds, --out or --parameter also rewrites its records,
    notebooks, figures and result tables, and the tables in its README and docs. It stops if
    that would replace uncommitted work.
    """
    scale = parse_scale(scale)
    folder = out.expanduser().resolve() if out else output_folder(scale)
    parameters: dict[str, Any] = {"scale": scale, "device": device, "out": str(folder)}
    if seeds is not None:  # otherwise each notebook keeps its own
        parameters["seeds"] = parse_seeds(seeds)
    for assignment in parameter or []:
        name, _, value = assignment.partition("=")
        if name in (*parameters, "seeds") or not value:
            raise CbmlibError(
                f"Cannot set {assignment!r}. Give NAME=VALUE, such as -p source=chexpert; "
                "scale, seeds, device and out have options of their own."
            )
        parameters[name] = value

    parse_jobs(jobs)  # these two fail before the slow imports
    precision()
    paths = find_notebooks(notebooks or [])
    if scale == "recorded":
        paths = _with_records(paths, were_named=bool(notebooks))
    edited = [path for path in paths if differs_from_shipped(path)]
    is_plain_standard_run = scale == "standard" and not (seeds or out or parameter)
    clone = _clone_holding(paths) if is_plain_standard_run else None

    from cbmlib.report.summary import closing_lines
    from cbmlib.reproduce import run_notebooks

    publisher = _publishing_tool(clone) if clone else None
    if publisher:
        publisher.require_publishable(paths, clone)
    try:
        failures = run_notebooks(paths, parameters, folder, jobs=jobs, scheduler=scheduler)
    except KeyboardInterrupt:
        print("\nStopped. The same command continues from here.", file=sys.stderr)
        raise

    ending = [f"Figures: {folder / 'figures'}, beside notebooks/ and results/"]
    if publisher and not failures and publisher.publish_standard_run(paths, folder, clone):
        ending.append(f"Updated the committed records, notebooks, figures and tables in {clone}")
    ending.append(f"Next: {_next_command(scale, bool(edited))}")
    if finished := [path.stem for path in paths if path not in failures]:
        # Of many notebooks, only the edited ones show their measurements.
        shown = [path.stem for path in (paths if len(paths) <= 2 else edited)]
        shown = [name for name in shown if name in finished]
        lines = closing_lines(folder, shipped_folder(), finished, shown, ending=ending)
        print("", *lines, sep="\n")
    if failures:
        raise CbmlibError("\n".join(failures.values()))


def copy(folder: Annotated[Path, typer.Argument(metavar="DIR", help="Made if need be.")]) -> None:
    """Copy the notebooks out for editing. None that is there already is overwritten."""
    target = folder.expanduser()
    shipped = find_notebooks([])
    if target.exists() and not target.is_dir():
        raise CbmlibError(f"{target} is a file. Name a folder for the notebooks.")
    kept = [path.name for path in shipped if (target / path.name).exists()]
    for path in shipped:
        if path.name not in kept:
            with atomic_path(target / path.name) as scratch:
                scratch.write_bytes(path.read_bytes())
    print(f"Copied {len(shipped) - len(kept)} notebooks to {folder}.")
    if kept:
        print(f"Already there, and left alone: {', '.join(kept)}. Remove one to get a new copy.")


def find_notebooks(names: Sequence[str]) -> list[Path]:
    """Return the notebooks with these numbers, names or paths, or all if none is named."""
    folder = shipped_folder() / "notebooks"
    known = {path.stem: path for path in sorted(folder.glob("[0-9][0-9]_*.ipynb"))}
    if not known:
        raise CbmlibError(f"There are no notebooks in {folder}. Install cbmlib again.")
    by_number = {int(stem.split("_")[0]): stem for stem in known}
    chosen = {}
    for name in names or known:
        if name.endswith(".ipynb") and Path(name).is_file():
            chosen[Path(name).stem] = Path(name).resolve()
            continue
        stem = by_number.get(int(name), name) if name.isdecimal() else name.removesuffix(".ipynb")
        require_known("notebook", stem, known)
        chosen[stem] = known[stem]
    return list(chosen.values())


def _with_records(notebooks: Sequence[Path], were_named: bool) -> list[Path]:
    """Return the notebooks that have a record, and name the others. A named one must have one."""
    from cbmlib.study.records import record_path

    recorded = [path for path in notebooks if record_path(path.stem).is_file()]
    others = ", ".join(path.stem for path in notebooks if path not in recorded)
    if others and (were_named or not recorded):
        raise CbmlibError(f"No run of {others} is recorded. Choose --scale quick or standard.")
    if others:
        print(f"Passing over the notebooks that have no record: {others}.", file=sys.stderr)
    return recorded


def _clone_holding(notebooks: Sequence[Path]) -> Path | None:
    """Return the git clone that cbmlib runs from, if all these notebooks are its own."""
    root = checkout()
    if not root or any(path.parent != root / "notebooks" for path in notebooks):
        return None
    return root if git.has_history(root) else None


def _publishing_tool(clone: Path) -> ModuleType:
    """Import the clone's tools/publish.py by its path, as another package may be called `tools`."""
    path = clone / "tools" / "publish.py"
    spec = importlib.util.spec_from_file_location("publish", path)
    if not (spec and spec.loader and path.is_file()):
        raise CbmlibError(f"{path} is missing. Restore it from git, or add --out.")
    tool = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(tool)
    return tool


def _next_command(scale: str, any_edited: bool) -> str:
    """Suggest what to do after a run at this scale."""
    if scale != "quick":
        return "`make lab` opens the notebooks." if checkout() else "`jupyter lab` opens them."
    if any_edited:
        options = "--scale standard --out my-run"
        return f"the same command with {options}. `cbmlib data` lists the datasets."
    start = "`make lab`" if checkout() else "`cbmlib notebooks mine && jupyter lab mine`"
    return f"{start}. Start with notebook 00, or change a cell marked 'Try it' and run again."
