"""Reading run options as papermill and the command line deliver them, often as text."""

import os
from collections.abc import Sequence

from cbmlib.errors import CbmlibError, require_known

SCALE_NAMES = ("quick", "standard", "paper")


def parse_scale(scale: str | None) -> str:
    name = scale or os.environ.get("CBMLIB_SCALE") or "quick"
    require_known("scale", name, SCALE_NAMES)
    return name


def parse_seeds(seeds: int | str | Sequence[int]) -> list[int]:
    """A number is a count of seeds from 0. A list, or text with a comma, names them."""
    text = (
        ",".join(map(str, seeds)) + "," if isinstance(seeds, list | tuple | range) else str(seeds)
    )
    parts = text.strip("[]() ").replace(",", " ").split()
    if all(part.isdecimal() and int(part) < 2**32 for part in parts):
        values = [int(part) for part in parts]
        if text.strip().isdecimal():
            values = list(range(values[0])) if values[0] <= 1000 else []
        if values and len(set(values)) == len(values):
            return values
    raise CbmlibError(
        f"seeds must be a count from 1 to 1000, or distinct seeds such as 0,1,2, not {seeds!r}."
    )


def precision() -> str:
    name = os.environ.get("CBMLIB_PRECISION") or "auto"
    require_known("CBMLIB_PRECISION", name, ("auto", "float32", "bfloat16"))
    return name


def parse_jobs(jobs: int | str | None) -> int | None:
    return parse_cap("jobs", jobs, also="as must CBMLIB_JOBS")


def parse_cap(name: str, cap: int | str | None, also: str = "or None") -> int | None:
    if cap is None:
        return None
    if not str(cap).isdecimal() or int(cap) < 1:
        raise CbmlibError(f"{name} must be a whole number above 0, {also}, not {cap!r}.")
    return int(cap)
