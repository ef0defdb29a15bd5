"""XOR, Dot and Trigonometry, the synthetic sets of Espinosa Zarlenga et al. (2022)."""

from collections.abc import Callable

import numpy as np

from cbmlib.data.base import ConceptData, Split

# In the order drawn. The usual 600 test rows give intervals wider than the margin of a verdict,
# and leave XGBoost 90 rows to score, so 6,000 more follow them.
ROWS = {"train": 2100, "test": 600, "val": 300, "more": 6000}


def _xor(rng: np.random.RandomState, rows: int) -> Split:
    x = rng.uniform(0, 1, (rows, 2))
    c = x > 0.5
    return Split(x, c, c[:, 0] ^ c[:, 1])


def _dot(rng: np.random.RandomState, rows: int) -> Split:
    a, b = rng.normal(0, 2, (2, rows, 2))
    c = np.column_stack([a.sum(1) > 0, b.sum(1) < 0])
    return Split(np.hstack([a + b, a - b]), c, (a * b).sum(1) > 0)


def _trig(rng: np.random.RandomState, rows: int) -> Split:
    u = rng.normal(0, 2, (rows, 3))
    waves = np.stack([np.sin(u) + u, np.cos(u) + u], axis=2).reshape(rows, 6)
    return Split(np.column_stack([waves, (u**2).sum(1)]), u > 0, u.sum(1) > 1)


GENERATORS: dict[str, tuple[Callable[[np.random.RandomState, int], Split], str, list[str]]] = {
    "xor": (_xor, "XOR", ["x1 > 0.5", "x2 > 0.5"]),
    "dot": (_dot, "Dot", ["sum(a) > 0", "sum(b) < 0"]),
    "trig": (_trig, "Trigonometry", ["u1 > 0", "u2 > 0", "u3 > 0"]),
}


def generate(name: str, seed: int = 42) -> ConceptData:
    draw, title, concept_names = GENERATORS[name]
    rng = np.random.RandomState(seed)  # its stream is frozen across NumPy versions
    splits = {split: draw(rng, rows) for split, rows in ROWS.items()}
    usual, more = splits["test"], splits.pop("more")
    parts = ((usual.features, more.features), (usual.c, more.c), (usual.y, more.y))
    splits["test"] = Split(*map(np.concatenate, parts))
    return ConceptData(name, splits, concept_names, ["0", "1"], description=title, origin=name)
