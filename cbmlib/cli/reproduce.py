"""`cbmlib reproduce` and `cbmlib notebooks`."""

import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from cbmlib.errors import CbmlibError
from cbmlib.folders import checkout, output_folder
from cbmlib.options import parse_jobs, parse_scale, parse_seeds, precision
from cbmlib.shipped import copy_notebooks, find_notebooks, shipped_folder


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
    """Run notebooks and print the claims table.

    In a clone, a standard run without --seeds, --out or --parameter also rewrites its
    notebooks, figures, result tables and README table.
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
    workers = {}
    if jobs is not None or scheduler is not None:  # the notebooks' kernels inherit these
        workers = {"CBMLIB_JOBS": jobs or "", "CBMLIB_SCHEDULER": scheduler or ""}
    paths, root = find_notebooks(notebooks or []), checkout()

    from unittest.mock import patch

    from cbmlib.publish import publish
    from cbmlib.report.summary import for_terminal
    from cbmlib.report.tables import read_table
    from cbmlib.reproduce import run_notebooks

    try:
        with patch.dict(os.environ, workers):
            failures = run_notebooks(paths, parameters, folder)
    except KeyboardInterrupt:
        print("\nStopped. The same command continues from here.", file=sys.stderr)
        raise
    finished = [path for path in paths if path not in failures]
    claims = read_table(folder, "claims")
    claims = claims[claims["notebook"].isin([path.stem for path in finished])]
    if len(claims):
        print(f"\n{for_terminal(claims, read_table(shipped_folder(), 'claims'))}\n")
    plain = scale == "standard" and not (seeds or out or parameter or failures)
    own = root and all(path.parent == root / "notebooks" for path in paths)
    if root and plain and own and publish(paths, folder, root):
        print(f"Updated notebooks/, figures/, results/ and the README's table in {root}")
    print(f"Outputs: {folder} (notebooks/, figures/, results/)")
    if failures:
        raise CbmlibError("\n".join(failures.values()))


def copy(folder: Annotated[Path, typer.Argument(metavar="DIR", help="Made if need be.")]) -> None:
    """Copy the notebooks out for editing. None that is there already is overwritten."""
    copied, kept = copy_notebooks(folder.expanduser())
    print(f"Copied {len(copied)} notebooks to {folder}.")
    if kept:
        print(f"Already there, and left alone: {', '.join(kept)}. Remove one to get a new copy.")
