"""The `cbmlib` command. Heavy imports wait inside the commands, so that help is instant."""

import io
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from cbmlib.errors import CbmlibError
from cbmlib.folders import checkout, data_folder, output_folder
from cbmlib.options import parse_scale, parse_seeds
from cbmlib.own_data import commands

app = typer.Typer(
    help="Understand, measure and control information leakage in concept bottleneck models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
data_app = typer.Typer()
app.add_typer(data_app, name="data")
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
) -> None:
    """Run notebooks and print the claims table.

    A standard run without --seeds, --out or --parameter also rewrites the repository's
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

    from cbmlib.publish import publish
    from cbmlib.report.summary import for_terminal
    from cbmlib.report.tables import read_table
    from cbmlib.reproduce import find_notebooks, run_notebooks

    paths, root = find_notebooks(notebooks or []), checkout()
    assert root is not None
    run_notebooks(paths, parameters, folder)

    own = all(path.parent == root / "notebooks" for path in paths)
    publishing = scale == "standard" and own and not (seeds or out or parameter)
    claims = read_table(folder, "claims")
    claims = claims[claims["notebook"].isin([path.stem for path in paths])]
    if len(claims):
        print(f"\n{for_terminal(claims, read_table(root, 'claims'))}\n")
    if publishing and publish(paths, folder, root):
        print(f"Updated notebooks/, figures/, results/ and the README's table in {root}")
    print(f"Outputs: {folder} (notebooks/, figures/, results/)")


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
