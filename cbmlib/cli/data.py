"""`cbmlib data`, with its commands `fetch` and `example`."""

from pathlib import Path
from typing import Annotated

import typer

from cbmlib.environment import data_folder

app = typer.Typer()


@app.callback(invoke_without_command=True)
def data(context: typer.Context) -> None:
    """List the datasets that are present, and how to get the others."""
    if context.invoked_subcommand:
        return
    from cbmlib.data.catalog import SOURCES

    root = data_folder()
    print(f"Data folder: {root} (CBMLIB_DATA changes it)\n")
    print(f"{'xor dot trig':13} generated")
    for name, source in SOURCES.items():
        if path := source.find(root):
            print(f"{name:13} present    {path.relative_to(root)}")
        else:
            print(f"{name:13} missing    {source.how_to_get}")


@app.command()
def fetch(
    names: Annotated[list[str], typer.Argument(help="Any of mnist, cub and cebab.")],
    mirror: Annotated[
        str | None, typer.Option(help="Another address that serves the same files.")
    ] = None,
) -> None:
    """Download datasets into the data folder, checking their checksums."""
    from cbmlib.data.downloads import fetch, require_fetchable

    for name in names:
        require_fetchable(name)
    for name in names:
        fetched = fetch(name, data_folder(), mirror)
        print(f"{name}: {'downloaded to' if fetched else 'already in'} {data_folder()}")


@app.command()
def example(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new folder.")],
) -> None:
    """Draw a practice folder of pictures with a table, on which to try `cbmlib train`."""
    from cbmlib.cli.practice import LABELLED, write_practice_folder

    write_practice_folder(folder)
    print(f"Drew {LABELLED:,} apples for practice. They are not real data.")
    print(f"Their table is {folder / 'labels.csv'}. {folder / 'new'} holds a few more, to predict.")
