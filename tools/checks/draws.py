"""The generated cases on which the audit's checks are developed. Notebook 09 draws others."""

from typing import NamedTuple

import numpy as np
from scipy.special import expit

from cbmlib.auditing.case import Case
from cbmlib.data.hard_leakage import lone_parity_case, striped_case
from cbmlib.data.known_leakage import FAMILIES, LEAK_FREE, KnownCase, known_case
from cbmlib.measures.benign import Truth
from cbmlib.measures.nested import Gain


class Kind(NamedTuple):
    """Some draws of one family. Each takes its concepts and columns from between two bounds."""

    family: str
    draws: int
    leakage: float = 0.0
    rows: int = 2000
    concepts: tuple[int, int] = (3, 16)
    more_columns: tuple[int, int] = (4, 80)  # than concepts


class Measured(NamedTuple):
    """The nested estimate of one draw, with all else that the checks read."""

    leakage: float
    truth: Truth
    gain: Gain
    representation: np.ndarray


def odd_network(rng: np.random.Generator, c: np.ndarray) -> np.ndarray:
    """Return the output of a tanh network, which has no products of two concepts in it."""
    return np.tanh((2 * c - 1) @ rng.normal(size=(c.shape[1], 32))) @ rng.normal(size=32)


def lookup(rng: np.random.Generator, c: np.ndarray) -> np.ndarray:
    """Return a random number for each pattern of concepts."""
    return rng.normal(size=2 ** c.shape[1])[c @ 2 ** np.arange(c.shape[1])]


def count(rng: np.random.Generator, c: np.ndarray) -> np.ndarray:
    """Return a number that depends on how many concepts are on, modulo 3."""
    return rng.permutation([-1, 0, 1])[c.sum(1) % 3]


# Each gives the label's logit, which the representation holds. None of them leaks.
RULES = {"odd-network": odd_network, "lookup": lookup, "count": count}
LEAKY = [family for family in FAMILIES if family not in LEAK_FREE]
KINDS = [
    Kind("parity", 24, concepts=(17, 112)),
    Kind("network", 20, concepts=(8, 112)),
    Kind("logits", 20, concepts=(8, 112)),
    Kind("posterior", 10, concepts=(8, 112)),
    Kind("centres", 10, more_columns=(4, 40)),
    Kind("twice", 3, more_columns=(4, 20)),
    Kind("patients", 6, rows=1000, concepts=(3, 60)),
    *(Kind(family, 6, 0.1) for family in LEAKY),
    *(Kind(family, 3, 0.1, rows=500) for family in LEAKY),
    Kind("by-two", 6, 0.1, more_columns=(4, 20)),
    Kind("centres", 6, 0.15, concepts=(25, 50)),
    Kind("beside-network", 6, 0.2, concepts=(20, 40)),
    Kind("centres", 6, 0.1, rows=100, more_columns=(4, 10)),
    Kind("faint-axis", 4, 0.1, rows=400, more_columns=(250, 600)),
    Kind("centres", 3, 0.1, rows=100, concepts=(60, 112)),
    Kind("parity", 8, rows=200, concepts=(50, 112)),
    Kind("logits", 8, rows=200, concepts=(50, 112)),
    Kind("blanks", 2, rows=1000),
    Kind("mostly-blank", 3, rows=300),
    Kind("soft-concepts", 3, rows=1000),
    Kind("stripes", 8, rows=1000),
    Kind("lone-parity", 8, rows=1000),
    Kind("odd-network", 6, rows=1000, concepts=(15, 40)),
    Kind("lookup", 4, rows=1000, concepts=(12, 14)),
    Kind("count", 3, rows=1000, concepts=(25, 50)),
    Kind("lone-parity", 6, rows=200),
    Kind("beside-network", 8, 0.1, rows=1500, concepts=(10, 14), more_columns=(2, 6)),
    Kind("mixed-network", 4, rows=1000, concepts=(30, 40)),
]


def drawn(kind: Kind, seed: int) -> KnownCase:
    """Draw one case of a kind, with 2 to 10 classes where its family allows."""
    rng = np.random.default_rng(seed)
    if kind.family == "stripes":
        return striped_case(kind.rows, seed)
    if kind.family == "lone-parity":
        return lone_parity_case(kind.rows, seed)
    if kind.family == "mostly-blank":
        c = rng.integers(2, size=(kind.rows, 3))
        return KnownCase(np.where(rng.random(c.shape) < [0.9, 0, 0], np.nan, c), c[:, 0], c)
    if kind.family == "soft-concepts":
        scores = rng.random((kind.rows, 4))
        rounded = scores > 0.5
        return KnownCase(scores, rng.random(kind.rows) < expit(3 * rounded.sum(1) - 6), rounded)

    k, more = np.exp(rng.uniform(*np.log([kind.concepts, kind.more_columns]).T)).round().astype(int)
    if kind.family in RULES:
        c = rng.integers(2, size=(kind.rows, k))
        logit = RULES[kind.family](rng, c)
        y = rng.random(kind.rows) < expit(3 * logit / logit.std())
        return KnownCase(c, y, np.column_stack([c, rng.normal(logit, 0.1 * logit.std())]))
    if kind.family == "mixed-network":  # a linear layer follows the tanh, so no column saturates
        c = rng.integers(2, size=(kind.rows, k))
        hidden = np.tanh((2 * c - 1) @ rng.normal(size=(k, 32)))
        y = rng.random(kind.rows) < expit(hidden @ rng.normal(size=32))
        return KnownCase(c, y, hidden @ rng.normal(size=(32, 32)))
    sizes = {"classes": int(rng.integers(2, 11)), "concepts": int(k), "columns": int(k + more)}
    return known_case(kind.family, kind.leakage, rows=kind.rows, seed=seed, **sizes)


def measured(kind: Kind, seed: int) -> Measured:
    """Draw one case, and estimate its leakage as an audit does."""
    known = drawn(kind, seed)
    case = Case(known.concepts, known.labels, known.representation, groups=None, features=None)
    rows, truth = case.usable(seed=0, notes=[])
    representation = case.representation[rows]
    return Measured(known.leakage, truth, truth.leakage(representation), representation)


def seeded_kinds() -> list[tuple[Kind, int]]:
    """Return the kind and the seed of every draw."""
    return [
        (kind, 1000 * place + draw)
        for place, kind in enumerate(KINDS)
        for draw in range(kind.draws)
    ]
