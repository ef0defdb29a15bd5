"""`cbmlib reproduce` and `cbmlib notebooks`."""

import json
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from cbmlib.environment import (
    atomic_path,
    checkout,
    output_folder,
    parse_jobs,
    parse_scale,
    parse_seeds,
    precision,
)
from cbmlib.errors import CbmlibError, require_known


def reproduce(
    notebooks: Annotated[
        list[str] | None, typer.Argument(help="Numbers or names, such as 01. Default: all.")
    ] = None,
    scale: Annotated[str | None, typer.Option(help="quick (default), standard or paper.")] = None,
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

    In a clone, a standard run without --seeds, --out or --parameter also rewrites its
    notebooks, figures and result tables, and the tables in its README and docs.
    """
    scale = parse_scale(scale)
    folder = out.expanduser().resolve() if out else output_folder(scale)
    parameters: dict[str, Any] = {"scale": scale, "device": device, "out": str(folder)}
    parameters["seeds"] = None if seeds is None else parse_seeds(seeds)
    for assignment in parameter or []:
        name, _, value = assignment.partition("=")
        if name in parameters or not value:
            raise CbmlibError(
                f"Cannot set {assignment!r}. Give NAME=VALUE, such as -p source=chexpert; "
                "scale, seeds, device and out have options of their own."
            )
        parameters[name] = value

    parse_jobs(jobs)  # these two fail before the slow imports
    precision()
    paths, root = find_notebooks(notebooks or []), checkout()
    edited = [path for path in paths if _is_edited(path)]

    from cbmlib.publish import publish
    from cbmlib.report.summary import closing_lines
    from cbmlib.reproduce import run_notebooks

    try:
        failures = run_notebooks(paths, parameters, folder, jobs, scheduler)
    except KeyboardInterrupt:
        print("\nStopped. The same command continues from here.", file=sys.stderr)
        raise
    finished = [path.stem for path in paths if path not in failures]
    shown = [path.stem for path in (paths if len(paths) <= 2 else edited) if path not in failures]
    ending = [f"Figures: {folder / 'figures'}, beside notebooks/ and results/"]
    plain = scale == "standard" and not (seeds or out or parameter or failures)
    own = root and all(path.parent == root / "notebooks" for path in paths)
    if root and plain and own and publish(paths, folder, root):
        ending.append(f"Updated the committed notebooks, figures, results and tables in {root}")
    if finished:
        ending.append(f"Next: {_next_command(scale, bool(edited))}")
        print("", *closing_lines(folder, shipped_folder(), finished, shown, ending), sep="\n")
    if failures:
        raise CbmlibError("\n".join(failures.values()))


def copy(folder: Annotated[Path, typer.Argument(metavar="DIR", help="Made if need be.")]) -> None:
    """Copy the notebooks out for editing. None that is there already is overwritten."""
    target, shipped = folder.expanduser(), find_notebooks([])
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


def shipped_folder() -> Path:
    """The clone, or else the installed package. Either holds notebooks/ and results/."""
    return checkout() or Path(__file__).resolve().parent.parent


def find_notebooks(names: Sequence[str]) -> list[Path]:
    """Each name is a number, a file's stem or its path. No names means every notebook."""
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


def _is_edited(path: Path) -> bool:
    """Whether its cells differ from the shipped notebook's, which in a clone is git's HEAD."""
    folder, name = shipped_folder(), f"notebooks/{path.name}"
    try:
        if shutil.which("git") and (folder / ".git").exists():
            show = ["git", "show", f"HEAD:{name}"]
            original = subprocess.run(show, cwd=folder, capture_output=True).stdout
        else:
            original = (folder / name).read_bytes()
        ours, theirs = (
            ["".join(cell["source"]) for cell in json.loads(text)["cells"]]
            for text in (path.read_bytes(), original)
        )
    except (OSError, ValueError, LookupError, TypeError):  # the user's own, or damaged
        return True
    return ours != theirs


def _next_command(scale: str, edited: bool) -> str:
    if scale != "quick":
        return "`make lab` opens the notebooks." if checkout() else "`jupyter lab` opens them."
    if edited:
        option = "SCALE=standard (with make) or --scale standard"
        return f"the same command with {option}. `cbmlib data` lists the datasets."
    start = "`make lab`" if checkout() else "`cbmlib notebooks mine && jupyter lab mine`"
    return f"{start}. Start with notebook 00, or change a cell marked 'Try it' and run again."
