"""The `cbmlib` command. Heavy imports wait inside the commands, so that help is instant."""

import io
import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from cbmlib.errors import CbmlibError, require_known
from cbmlib.folders import cache_folder, checkout, data_folder, output_folder
from cbmlib.options import parse_jobs, parse_scale, parse_seeds, precision
from cbmlib.own_data import commands
from cbmlib.shipped import copy_notebooks, find_notebooks, shipped_folder

app = typer.Typer(
    help="Understand, measure and control information leakage in concept bottleneck models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
data_app, cache_app = typer.Typer(), typer.Typer()
app.add_typer(data_app, name="data")
app.add_typer(cache_app, name="cache")
for command in (commands.audit, commands.train, commands.predict):
    app.command()(command)


@app.command()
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


@app.command("notebooks")
def copy(folder: Annotated[Path, typer.Argument(metavar="DIR", help="Made if need be.")]) -> None:
    """Copy the notebooks out for editing. None that is there already is overwritten."""
    copied, kept = copy_notebooks(folder.expanduser())
    print(f"Copied {len(copied)} notebooks to {folder}.")
    if kept:
        print(f"Already there, and left alone: {', '.join(kept)}. Remove one to get a new copy.")


@cache_app.callback(invoke_without_command=True)
def cache(context: typer.Context) -> None:
    """Show what the cache holds, or clear it."""
    if cache_folder().is_file():
        raise CbmlibError(f"{cache_folder()} is a file. Set CBMLIB_CACHE to a folder.")
    if context.invoked_subcommand:
        return
    from cbmlib.cache_contents import KINDS, sizes

    print(f"Cache folder: {cache_folder()} (CBMLIB_CACHE changes it)\n")
    for kind, holds in KINDS.items():
        found = sizes(kind)
        print(f"{kind:12}{len(found):7,} entries{sum(found.values()) / 1e6:11,.1f} MB   {holds}")


@cache_app.command()
def clear(
    kinds: Annotated[
        list[str] | None, typer.Argument(help="Such as models scores. Default: all.")
    ] = None,
) -> None:
    """Remove cache entries. They are computed again when they are needed."""
    from cbmlib import cache_contents

    for kind in kinds or []:
        require_known("kind", kind, cache_contents.KINDS)
    freed = sum(map(cache_contents.clear, kinds or cache_contents.KINDS))
    print(f"Freed {freed / 1e6:,.1f} MB in {cache_folder()}")


@data_app.callback(invoke_without_command=True)
def data(context: typer.Context) -> None:
    """List the datasets that are present, and how to get the others."""
    if context.invoked_subcommand:
        return
    from cbmlib.data.catalog import SOURCES

    root = data_folder()
    print(f"Data folder: {root} (CBMLIB_DATA changes it)\n")
    print(f"{'xor dot trig':13} generated")
    for name, source in SOURCES.items():
        found = source.find(root)
        state = (
            f"present    {found.relative_to(root)}" if found else f"missing    {source.how_to_get}"
        )
        print(f"{name:13} {state}")


@data_app.command()
def fetch(
    names: Annotated[list[str], typer.Argument(help="mnist, cub or both.")],
    mirror: Annotated[
        str | None, typer.Option(help="Another address that serves the same files.")
    ] = None,
) -> None:
    """Download datasets into the data folder, checking their checksums."""
    from cbmlib.data.fetch import fetch, require_fetchable

    for name in names:
        require_fetchable(name)
    for name in names:
        fetched = fetch(name, data_folder(), mirror)
        print(f"{name}: {'downloaded to' if fetched else 'already in'} {data_folder()}")


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="cbmlib")
    except MemoryError:
        sys.exit("Error: this needs more memory than is free. Give fewer rows or columns.")
    except (CbmlibError, OSError) as error:
        sys.exit(f"Error: {error}")
