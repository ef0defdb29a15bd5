"""What cached work cost when it was done, so that a record's times hold with a warm cache too."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

Seconds = dict[str, float]  # of processor time, by the name of a piece of work
_OPEN_LEDGERS: list[Seconds] = []


@contextmanager
def ledger() -> Iterator[Seconds]:
    """Yield a dict that collects the cost of each cache entry that is noted within the block."""
    _OPEN_LEDGERS.append({})
    try:
        yield _OPEN_LEDGERS[-1]
    finally:
        _OPEN_LEDGERS.pop()


def note_cost(entry: Path, seconds: float) -> None:
    """Tell every open ledger that this entry was used, and how long it took to compute."""
    for open_ledger in _OPEN_LEDGERS:
        open_ledger[entry.stem] = seconds
