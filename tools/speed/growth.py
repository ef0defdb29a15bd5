"""How the time grows with ten times the rows. The reference is the smaller input."""

from collections.abc import Callable, Iterator
from functools import partial

from cbmlib.auditing import audit
from cbmlib.data.known_leakage import known_case
from cbmlib.models import Settings
from cbmlib.training import train

from .generated import labelled, normal
from .timing import Row, compared, in_turn

ROWS = 5000


def tenfold() -> Iterator[Row]:
    cases = {
        "training-tenfold": (_training, "StaticCEM+BL, 3 epochs, 2,048 features, 14 concepts"),
        "audit-tenfold": (_audit, "the default audit, 10 classes, 8 concepts, 36 columns"),
    }
    for case, (prepare, task) in cases.items():
        calls = {"large": prepare(10 * ROWS), "small": prepare(ROWS)}
        calls["small"]()  # pays for the imports
        times = in_turn(calls, rounds=3)
        note = f"{10 * ROWS:,} rows against {ROWS:,}: {task}"
        yield compared(case, times["large"], times["small"], "s", target=1 / 12, note=note)


def _training(rows: int) -> Callable[[], object]:
    """Return a call that trains on so many generated rows."""
    data = labelled(normal(rows, 2048), concepts=14, classes=2, held_out=rows // 10)
    return partial(train, "static-cem-bl", data, Settings(epochs=3), device="cpu")


def _audit(rows: int) -> Callable[[], object]:
    """Return a call that audits so many generated rows."""
    case = known_case("centres", 0.2, rows=rows, classes=10, concepts=8, columns=36, seed=0)
    return partial(audit, case.concepts, case.labels, case.representation)
