"""Random datasets of a given shape."""

import numpy as np

from cbmlib.data import ConceptData, Split


def labelled(
    x: np.ndarray, concepts: int, classes: int, held_out: int, group: int = 1
) -> ConceptData:
    """Return `x` with concepts and random labels. Its first rows serve as the other splits too."""
    rng = np.random.default_rng(0)
    rows = Split(x, x[:, :concepts] > 0, rng.integers(classes, size=len(x)))
    splits = {"train": rows, "val": rows[:held_out], "test": rows[:held_out]}
    groups = {str(start): [*range(start, start + group)] for start in range(0, concepts, group)}
    return ConceptData(
        "generated", splits, numbered(concepts), numbered(classes), concept_groups=groups
    )


def normal(rows: int, columns: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal((rows, columns), np.float32)


def numbered(count: int) -> list[str]:
    """Return the names "0", "1" and so on."""
    return [*map(str, range(count))]
