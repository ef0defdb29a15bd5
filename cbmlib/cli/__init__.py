"""The `cbmlib` command. Heavy imports wait inside the commands, so that help is instant."""

import io
import sys

import typer

from cbmlib.cli import audit, cache, compare, control, data, predict, reproduce, train
from cbmlib.errors import CbmlibError

app = typer.Typer(
    help="Understand, measure and control information leakage in concept bottleneck models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (
    audit.audit,
    control.control,
    train.train,
    compare.compare,
    predict.predict,
    reproduce.reproduce,
):
    app.command()(command)
app.command("notebooks")(reproduce.copy)
app.add_typer(data.app, name="data")
app.add_typer(cache.app, name="cache")


def main() -> None:
    """Run the command, and show an error that the user can fix as one line."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="cbmlib")
    except MemoryError:
        sys.exit("Error: this needs more memory than is free. Give fewer rows or columns.")
    except (CbmlibError, OSError) as error:
        # The library's messages offer the control by its function's name.
        sys.exit(f"Error: {error}".replace("cbmlib.random_control", "`cbmlib control`"))
