"""Small made-up datasets with the shape of the real ones, for the quick scale."""

import numpy as np

from cbmlib.data.base import ConceptData, Split
from cbmlib.data.cub_concepts import CONCEPTS, GROUPS
from cbmlib.data.mnist import four_digits
from cbmlib.data.xray import CLASSES, NIH_FINDINGS

FEATURES = 64


def digits() -> ConceptData:
    from sklearn.datasets import load_digits  # slow to import

    bundled = load_digits()
    images = (bundled.images * (255 / 16)).astype(np.uint8)
    train, test = ((images[rows], bundled.target[rows]) for rows in (np.s_[:1200], np.s_[1200:]))
    return four_digits(train, test, 200, "stand-in: scikit-learn's 8 by 8 digits")


def birds(species: int = 20) -> ConceptData:
    """As in CUB, each species fixes its concepts, and its features say more than they do."""
    rng = np.random.default_rng(0)
    concepts = rng.random((species, len(CONCEPTS))) < 0.2
    centres = 0.1 * concepts @ rng.normal(size=(len(CONCEPTS), FEATURES))
    centres += 0.3 * rng.normal(size=centres.shape)

    def draw(each: int) -> Split:
        y = rng.permutation(np.repeat(np.arange(species), each))
        return Split(centres[y] + rng.normal(size=(len(y), FEATURES)), concepts[y], y)

    return ConceptData(
        "cub",
        {"train": draw(25), "val": draw(6), "test": draw(15)},
        CONCEPTS,
        [f"species {index}" for index in range(species)],
        GROUPS,
        description="stand-in: generated bird features",
        origin="cub",
    )


def xrays() -> ConceptData:
    """Rare findings, two images a patient, and a shifted domain with sicker patients."""
    rng = np.random.default_rng(0)
    signs = 0.4 * rng.normal(size=(len(NIH_FINDINGS), FEATURES))

    def draw(first_patient: int, rows: int, rate: float = 0.05, offset: float = 0.0) -> Split:
        c = rng.random((rows, len(NIH_FINDINGS))) < rate
        x = c @ signs + rng.normal(offset, 1, (rows, FEATURES))
        return Split(x, c, c.sum(1) == 0, first_patient + np.arange(rows) // 2)

    splits = {"train": draw(0, 900), "val": draw(1000, 200), "test": draw(2000, 400)}
    return ConceptData(
        "nih",
        {**splits, "shift": draw(3000, 400, rate=0.08, offset=0.3)},
        NIH_FINDINGS,
        CLASSES,
        description="stand-in: generated X-ray features",
        shift_name="nih-shift",
        origin="nih",
    )
