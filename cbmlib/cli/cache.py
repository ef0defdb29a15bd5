"""`cbmlib cache` and `cbmlib cache clear`."""

from typing import Annotated

import typer

from cbmlib.environment import cache_folder
from cbmlib.errors import CbmlibError, require_known

app = typer.Typer()


@app.callback(invoke_without_command=True)
def show(context: typer.Context) -> None:
    """Show what the cache holds, or clear it."""
    if cache_folder().is_file():
        raise CbmlibError(f"{cache_folder()} is a file. Set CBMLIB_CACHE to a folder.")
    if context.invoked_subcommand:
        return
    from cbmlib.cache import KINDS, sizes

    print(f"Cache folder: {cache_folder()} (CBMLIB_CACHE changes it)\n")
    for kind, description in KINDS.items():
        bytes_by_file = sizes(kind)
        megabytes = sum(bytes_by_file.values()) / 1e6
        print(f"{kind:12}{len(bytes_by_file):7,} entries{megabytes:11,.1f} MB   {description}")


@app.command()
def clear(
    kinds: Annotated[
        list[str] | None, typer.Argument(help="Such as models scores. Default: all.")
    ] = None,
) -> None:
    """Remove cache entries. They are computed again when they are needed."""
    from cbmlib import cache

    for kind in kinds or []:
        require_known("kind", kind, cache.KINDS)
    freed = sum(map(cache.clear, kinds or cache.KINDS))
    print(f"Freed {freed / 1e6:,.1f} MB in {cache_folder()}")
