"""How long the command takes to answer. The reference is the limit."""

import subprocess
import sys
from collections.abc import Iterator

import numpy as np

from .timing import Row, compared, in_turn


def help_time() -> Iterator[Row]:
    command = [sys.executable, "-m", "cbmlib", "--help"]
    times = in_turn({"help": lambda: subprocess.run(command, check=True, capture_output=True)}, 7)
    note = "cbmlib --help, against one second"
    yield compared("help", times["help"], np.ones(7), "s", target=1, note=note)
