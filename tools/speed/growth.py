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
        "training-tenfold": (_training, 3, "StaticCEM+BL, 3 epochs, 2,048 features, 14 concepts"),
        "audit-tenfold": (_audit, 3, "the default audit, 10 classes, 8 concepts, 36 columns"),
    }
    for case, (prepare, rounds, note) in cases.items():
        calls = {"large": prepare(10 * ROWS), "small": prepare(ROWS)}
        calls["small"]()  # pays for the imports
        times = in_turn(calls, rounds)
        note = f"{10 * ROWS:,} rows against {ROWS:,}: {note}"
        yield compared(case, times["large"], times["small"], "s", 1 / 12, note)


def _training(rows: int) -> Callable[[], object]:
    data = labelled(normal(rows, 2048), 14, 2, rows // 10)
    return partial(train, "static-cem-bl", data, Settings(epochs=3), device="cpu")


def _audit(rows: int) -> Callable[[], object]:
    case = known_case("centres", 0.2, rows=rows, classes=10, concepts=8, columns=36, seed=0)
    return partial(audit, case.concepts, case.labels, case.representation)
