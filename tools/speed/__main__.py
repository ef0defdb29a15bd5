"""Write results/benchmark.csv. Naming some parts prints those, and writes nothing."""

import platform
import re
import sys
from pathlib import Path

import pandas as pd
import torch
from joblib import cpu_count

from cbmlib import cache
from cbmlib.device import has_bfloat16, small_fits
from cbmlib.errors import require_known
from cbmlib.report.tables import write_table

from . import candidates, command, concepts, curves, growth, images, memory, steps
from .timing import Row

FILE = Path(__file__).parents[2] / "results" / "benchmark.csv"
FORMAT_VERSION = 1
PARTS = {
    "memory": memory.peaks,  # first: a child process starts with its parent's peak
    "help": command.help_time,
    "cem": steps.cem_steps,
    "fused": steps.fused_cs_qmi,
    "curve": curves.curves,
    "growth": growth.tenfold,
    "concepts": concepts.tenfold,
    "candidates": candidates.fifty,
    "features": images.features,
}


def processor() -> str:
    """Return the processor's name, its number of cores, and whether it has bfloat16."""
    info = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    name = match[1] if match else platform.processor()
    bfloat16 = "bfloat16" if has_bfloat16(torch.device("cpu")) else "no bfloat16"
    return f"{name}, {cpu_count()} cores, {bfloat16}"


def main(names: list[str]) -> None:
    for name in names:
        require_known("part", name, PARTS)
    rows: list[Row] = []
    for name in names or PARTS:
        print(name, file=sys.stderr, flush=True)
        if name == "features":
            rows += PARTS[name]()
        else:
            with small_fits():  # one thread, as in a grid
                rows += PARTS[name]()
    table = pd.DataFrame(rows)
    print(table.to_string(index=False, float_format="{:.3g}".format, na_rep=""))
    if not names:
        versions = {name: cache.versions()[name] for name in ("cbmlib", "torch")}
        write_table(
            FILE, table.assign(processor=processor(), **versions, format_version=FORMAT_VERSION)
        )


if __name__ == "__main__":
    main(sys.argv[1:])
