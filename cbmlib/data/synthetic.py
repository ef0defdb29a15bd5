"""Made-up data: the papers' synthetic sets, stand-ins for the real ones, and a noisy shift.

XOR, Dot and Trigonometry are those of Espinosa Zarlenga et al. (2022). The stand-ins have the shape
of the real datasets, and serve the quick scale.

A `Split` holds the inputs x (rows, features), the concepts c (rows, concepts) and the labels y.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pandas as pd

from cbmlib.data import cebab, wbcatt
from cbmlib.data.base import ConceptData, Split
from cbmlib.data.cub import CONCEPTS, GROUPS, INCOMPLETE_GROUPS
from cbmlib.data.images import Images, whole
from cbmlib.data.mnist import four_digits
from cbmlib.data.xray import CLASSES, NIH_FINDINGS

# In the order drawn. The usual 600 test rows give intervals wider than the margin of a verdict,
# and leave XGBoost 90 rows to score, so 6,000 more follow them.
ROWS = {"train": 2100, "test": 600, "val": 300, "more": 6000}
FEATURES = 64  # of a stand-in
NOISE = 0.1  # the share of pixel values that are set to black or white


def _xor(rng: np.random.RandomState, rows: int) -> Split:
    """Draw two uniform inputs. A concept says that one is over 1/2, and the label is their XOR."""
    x = rng.uniform(0, 1, (rows, 2))
    c = x > 0.5
    return Split(x, c, c[:, 0] ^ c[:, 1])


def _dot(rng: np.random.RandomState, rows: int) -> Split:
    """Draw two vectors a and b, seen as a + b and a - b. The label says that a . b > 0.

    The inputs are that sum and that difference. The concepts say that a points along (1, 1), and
    that b points against it. They do not fix the label.
    """
    a, b = rng.normal(0, 2, (2, rows, 2))
    c = np.column_stack([a.sum(1) > 0, b.sum(1) < 0])
    return Split(np.hstack([a + b, a - b]), c, (a * b).sum(1) > 0)


def _trig(rng: np.random.RandomState, rows: int) -> Split:
    """Draw three numbers u. The concepts are their signs, and the label says that sum(u) > 1.

    The seven inputs are sin(u) + u and cos(u) + u for each number, and the sum of their squares.
    """
    u = rng.normal(0, 2, (rows, 3))
    waves = np.stack([np.sin(u) + u, np.cos(u) + u], axis=2).reshape(rows, 6)
    return Split(np.column_stack([waves, (u**2).sum(1)]), u > 0, u.sum(1) > 1)


GENERATORS: dict[str, tuple[Callable[[np.random.RandomState, int], Split], str, list[str]]] = {
    "xor": (_xor, "XOR", ["x1 > 0.5", "x2 > 0.5"]),
    "dot": (_dot, "Dot", ["sum(a) > 0", "sum(b) < 0"]),
    "trig": (_trig, "Trigonometry", ["u1 > 0", "u2 > 0", "u3 > 0"]),
}


def generate(name: str, seed: int = 42) -> ConceptData:
    """Draw one of the papers' synthetic datasets, by its name in `GENERATORS`."""
    draw, title, concept_names = GENERATORS[name]
    rng = np.random.RandomState(seed)  # its stream is frozen across NumPy versions
    splits = {split: draw(rng, rows) for split, rows in ROWS.items()}
    test = splits["test"]
    more = splits.pop("more")
    splits["test"] = Split(
        np.vstack([test.features, more.features]),
        np.vstack([test.c, more.c]),
        np.append(test.y, more.y),
    )
    return ConceptData(name, splits, concept_names, ["0", "1"], description=title)


def digits() -> ConceptData:
    """Return the stand-in for four-digit MNIST, made from scikit-learn's small digits."""
    from sklearn.datasets import load_digits  # slow to import

    bundled = load_digits()
    images = (bundled.images * (255 / 16)).astype(np.uint8)
    train = images[:1200], bundled.target[:1200]
    test = images[1200:], bundled.target[1200:]
    return four_digits(train, test, 200, "stand-in: scikit-learn's 8 by 8 digits")


def birds(species: int = 20) -> ConceptData:
    """Return the stand-in for CUB. A species fixes its concepts, and its features say more."""
    rng = np.random.default_rng(0)
    concepts = rng.random((species, len(CONCEPTS))) < 0.2
    centres = 0.1 * concepts @ rng.normal(size=(len(CONCEPTS), FEATURES))
    centres += 0.3 * rng.normal(size=centres.shape)

    def draw(per_species: int) -> Split:
        y = rng.permutation(np.repeat(np.arange(species), per_species))
        return Split(centres[y] + rng.normal(size=(len(y), FEATURES)), concepts[y], y)

    return ConceptData(
        "cub",
        {"train": draw(25), "val": draw(6), "test": draw(15)},
        CONCEPTS,
        [f"species {index}" for index in range(species)],
        concept_groups=GROUPS,
        description="stand-in: generated bird features",
        states_compete=False,
        incomplete_groups=INCOMPLETE_GROUPS,
    )


def xrays() -> ConceptData:
    """Return the stand-in for X-rays: rare findings, two images a patient, and a sicker shift."""
    rng = np.random.default_rng(0)
    directions = 0.4 * rng.normal(size=(len(NIH_FINDINGS), FEATURES))

    def draw(first_patient: int, rows: int, rate: float = 0.05, offset: float = 0.0) -> Split:
        c = rng.random((rows, len(NIH_FINDINGS))) < rate
        x = c @ directions + rng.normal(offset, 1, (rows, FEATURES))
        return Split(x, c, c.sum(1) == 0, first_patient + np.arange(rows) // 2)

    splits = {"train": draw(0, 900), "val": draw(1000, 200), "test": draw(2000, 400)}
    return ConceptData(
        "nih",
        {**splits, "shift": draw(3000, 400, rate=0.08, offset=0.3)},
        NIH_FINDINGS,
        CLASSES,
        description="stand-in: generated X-ray features",
        shift_name="nih-shift",
    )


def reviews() -> ConceptData:
    """Return the stand-in for CEBaB. Each review has versions that change exactly one aspect.

    The rating adds up the aspects and the writer's mood, which only the features show.
    """
    rng = np.random.default_rng(0)
    aspects = len(cebab.ASPECTS)
    states = len(cebab.STATES)
    directions = 0.4 * rng.normal(size=(aspects * states + 1, FEATURES))

    def draw(first_review: int, count: int) -> Split:
        review, changed = np.divmod(np.arange(count * (aspects + 1)), aspects + 1)
        said = rng.integers(states, size=(count, aspects))[review]
        edits = (changed[:, None] == np.arange(aspects)) * rng.integers(1, states, said.shape)
        said = (said + edits) % states
        mood = rng.normal(size=count)[review]
        c = np.eye(states)[said].reshape(len(said), -1)
        x = np.column_stack([c, mood]) @ directions + rng.normal(0, 0.5, (count, FEATURES))[review]
        y = (2 + (said - 1) @ [1.0, 0.6, 0.4, 0.2] + 0.6 * mood).round().clip(0, 4)
        return Split(x, c, y.astype(int), first_review + review)

    splits = {"train": draw(0, 300), "val": draw(1000, 50), "test": draw(2000, 80)}
    return ConceptData(
        "cebab",
        splits,
        cebab.CONCEPTS,
        cebab.CLASSES,
        concept_groups=cebab.GROUPS,
        description="stand-in: generated reviews",
    )


def blood_cells() -> ConceptData:
    """Return the stand-in for WBCAtt. As there, only the granules tell three classes apart."""
    rng = np.random.default_rng(0)
    directions = 0.4 * rng.normal(size=(len(wbcatt.CONCEPTS), FEATURES))
    # The state that is usual in each class, for the attributes that go with the class.
    usual_states = {
        "nuclear_cytoplasmic_ratio": ["low", "low", "high", "low", "low"],
        "cytoplasm_texture": ["clear", "clear", "frosted", "frosted", "clear"],
        "granule_type": ["coarse", "round", "nil", "nil", "small"],
        "granule_colour": ["purple", "red", "nil", "nil", "pink"],
        "granularity": ["yes", "yes", "no", "no", "yes"],
    }

    def draw(rows: int) -> Split:
        y = rng.integers(len(wbcatt.CLASSES), size=rows)
        table = _random_attributes(rng, rows)
        for attribute, states in usual_states.items():
            is_usual = rng.random(rows) < 0.95
            table[attribute] = np.where(is_usual, np.array(states)[y], table[attribute])
        c = wbcatt.concepts_of(table)
        return Split(c @ directions + rng.normal(size=(rows, FEATURES)), c, y)

    splits = {"train": draw(600), "val": draw(200), "test": draw(400)}
    return wbcatt.dataset_of(splits, "stand-in: generated blood-cell features")


def reannotated_blood_cells() -> ConceptData:
    """Return those cells with a second opinion on every fourth. It guesses one value in twelve."""
    cells = blood_cells()
    rng = np.random.default_rng(1)
    tables = {}
    for name, split in cells.splits.items():
        table = wbcatt.attributes_of(split).iloc[::4]
        is_guess = rng.random(table.shape) < 1 / 12
        tables[name] = table.mask(is_guess, _random_attributes(rng, len(split)))
    return wbcatt.reannotated(cells, tables)


def _random_attributes(rng: np.random.Generator, rows: int) -> pd.DataFrame:
    """Draw each of WBCAtt's attributes evenly from its states."""
    columns = {name: rng.choice(states, rows) for name, states in wbcatt.ATTRIBUTES.items()}
    return pd.DataFrame(columns)


STAND_INS = {
    "mnist": digits,
    "cub": birds,
    "nih": xrays,
    "cebab": reviews,
    "wbcatt": blood_cells,
    "wbcatt-reannotated": reannotated_blood_cells,
}


def noisy(split: Split, size: int, seed: int = 0) -> Split:
    """Return the rows under salt-and-pepper noise.

    It is added at the `size` that a model reads, since resizing would smooth it away. A stand-in
    has no pixels, and the same share of its features take their extreme values.
    """
    if isinstance(split.x, Images):
        values = whole(split.x, size)
        low, high = 0, 255
    else:
        values = split.features.copy()
        low, high = values.min(), values.max()
    rng = np.random.default_rng(seed)
    for row in values:
        draws = rng.random(row.shape, np.float32)
        row[draws < NOISE] = high
        row[draws < NOISE / 2] = low
    return replace(split, x=Images(values) if isinstance(split.x, Images) else values)
