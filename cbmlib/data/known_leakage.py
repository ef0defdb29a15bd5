"""Concepts, labels and representations whose leakage is known, for testing estimators.

A representation is what a model's head would read. Its leakage is what it says about the label y
beyond the concepts c: the mutual information I(y; representation | c), in nats. `FAMILIES` lists
the ways to make a case. The residual is the noise that a representation holds beside the concepts,
and it leaks as far as the class shifts or scales it.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit, log_softmax

from cbmlib.errors import CbmlibError, require_known, require_whole

FAMILIES = {
    "centres": "each class shifts Gaussian noise by its own centre",
    "low-rank": "the centres lie in one plane",
    "mirrored": "the shift is the centre or its mirror image, so the class means are equal",
    "switched": "the first concept sets the sign of the shift",
    "spread": "each class scales four of the columns",
    "soft": "the representation is the concepts' probabilities, whose logits the class shifts",
    "parity": "no leak: the label is a parity, and the representation a network of the concepts",
    "posterior": "no leak: the representation is the exact p(y | c)",
    "faint-axis": "the shift lies along the direction in which the columns vary least",
    "by-two": "the first two concepts together set the sign of the shift",
    "beside-network": "the shifted columns stand beside a network of the concepts",
    "network": "no leak: a network of the concepts draws the label, and is the representation",
    "logits": "no leak: the representation is that network's logits, beside noisy concepts",
    "twice": "no leak: noise, with every row given twice",
    "patients": "no leak: five rows share a patient's label and most of their noise",
    "blanks": "no leak: the representation is the concepts, which 30% of the rows leave blank",
}
LEAK_FREE = [name for name, text in FAMILIES.items() if "no leak" in text]
SHIFTED_COLUMNS = {"low-rank": 2, "spread": 4, "faint-axis": 1}  # in other families, all
TRUTH_ROWS = 50_000


@dataclass(frozen=True)
class KnownCase:
    concepts: np.ndarray
    labels: np.ndarray
    representation: np.ndarray
    leakage: float = 0.0  # I(labels; representation | concepts) in nats
    leakage_in_rows: float = 0.0  # the exact log ratio's mean on these rows, as an oracle gives it


def known_case(
    family: str,
    leakage: float = 0.0,
    *,
    rows: int = 2000,
    classes: int = 2,
    concepts: int = 4,
    columns: int = 36,
    seed: int = 0,
) -> KnownCase:
    """Draw a case with about `leakage` nats. The case's own `leakage` is the truth."""
    require_known("family", family, FAMILIES)
    require_whole("rows", rows, 1)
    require_whole("classes", classes, 2)
    require_whole("concepts", concepts, 1)
    require_whole("columns", columns, concepts + 1)
    if leakage and family in LEAK_FREE:
        raise CbmlibError(f"The {family} family has no leak. Leave leakage at 0.")
    rng = np.random.default_rng(seed)
    shape = _Shape(classes, concepts, columns)
    if family == "parity":
        return _parity_case(rng, rows, shape)
    if family in ("network", "logits"):
        return _network_case(rng, family, rows, shape)

    world = _World(family, rng, shape)
    strength = world.strength_for(leakage, seed) if leakage else 0.0
    c, y, residual, log_ratios = world.draw(rng, rows, strength)
    truth = world.draw(rng, TRUTH_ROWS, strength).log_ratios.mean() if leakage else 0.0
    if family == "soft":
        representation = expit(10.0 * c - 5 + residual)
    elif family == "posterior":
        representation = np.exp(log_softmax(world.log_likelihoods(c), 1))
    elif family == "blanks":
        representation = c
        c = np.where(rng.random((rows, 1)) < 0.3, np.nan, c)
    elif family == "beside-network":
        representation = np.hstack([_random_network(rng, c, 32), residual])
    else:
        if family == "faint-axis":
            axis = world.centres[0] / np.linalg.norm(world.centres[0])
            residual = residual - 0.99 * np.outer(residual @ axis, axis)
        if family in ("twice", "patients"):
            group = np.arange(rows) // (2 if family == "twice" else 5)
            c = c[group]
            y = y[group]
            residual = residual[group] + (0.0 if family == "twice" else 0.3) * residual
        rotation = np.linalg.qr(rng.normal(size=(columns, columns)))[0]
        representation = np.hstack([c, residual]) @ rotation
    representation = representation.astype(np.float32)
    return KnownCase(c, y, representation, float(truth), leakage_in_rows=float(log_ratios.mean()))


class _Shape(NamedTuple):
    classes: int
    concepts: int
    columns: int  # of the representation


class _Draw(NamedTuple):
    c: np.ndarray
    y: np.ndarray
    residual: np.ndarray
    log_ratios: np.ndarray  # each row's log p(y | c, residual) - log p(y | c)


class _World:
    """Equally likely classes. Given the class, each concept is a coin and the residual Gaussian."""

    def __init__(self, family: str, rng: np.random.Generator, shape: _Shape) -> None:
        classes, concepts, columns = shape
        self.family = family
        # A concept's rate strays less far from 1/2 if the concepts would otherwise fix the label.
        furthest = min(0.4, (np.log(classes) / concepts) ** 0.5)
        self.rates = 0.5 + rng.uniform(-1, 1, (classes, concepts)) * furthest
        width = concepts if family == "soft" else columns - concepts
        self.centres = rng.normal(size=(classes, width))
        self.centres[:, SHIFTED_COLUMNS.get(family, width) :] = 0
        if family != "mirrored":
            self.centres -= self.centres.mean(0)
        self.centres /= np.sqrt(np.square(self.centres).sum(1).mean())

    def strength_for(self, leakage: float, seed: int) -> float:
        """Return the factor on the classes' centres at which about `leakage` nats leak."""

        def excess(strength: float) -> float:
            rng = np.random.default_rng([seed, 1])
            return self.draw(rng, 10_000, strength).log_ratios.mean() - leakage

        if not excess(0) < 0 < excess(8):
            raise CbmlibError(f"This case cannot leak {leakage} nats. Ask for less, and 0 or more.")
        return brentq(excess, 0, 8, xtol=0.005)

    def draw(self, rng: np.random.Generator, rows: int, strength: float) -> _Draw:
        """Draw rows, with the classes' centres multiplied by `strength`."""
        centres = strength * self.centres
        y = rng.integers(len(centres), size=rows)
        c = (rng.random((rows, self.rates.shape[1])) < self.rates[y]).astype(np.uint8)
        noise = rng.standard_normal((rows, centres.shape[1]))
        # `evidence` (rows, classes) is log p(residual | y, c), up to a constant for each row.
        if self.family == "spread":
            residual = noise * np.exp(centres[y])
            evidence = -np.square(residual) @ np.exp(-2 * centres).T / 2 - centres.sum(1)
        else:
            signs = {
                "mirrored": rng.choice([-1, 1], (rows, 1)),
                "switched": 2.0 * c[:, :1] - 1,
                "by-two": (2.0 * c[:, :2] - 1).prod(1, keepdims=True),
            }
            sign = signs.get(self.family, 1)
            residual = noise + sign * centres[y]
            along = sign * residual @ centres.T
            evidence = np.logaddexp(along, -along) if self.family == "mirrored" else along
            evidence -= np.square(centres).sum(1) / 2
        prior = self.log_likelihoods(c)
        log_ratios = log_softmax(prior + evidence, 1) - log_softmax(prior, 1)
        return _Draw(c, y, residual, log_ratios[np.arange(rows), y])

    def log_likelihoods(self, c: np.ndarray) -> np.ndarray:
        """Return log p(c | y), of shape (rows, classes)."""
        return c @ np.log(self.rates).T + (1 - c) @ np.log(1 - self.rates).T


def _random_network(rng: np.random.Generator, c: np.ndarray, width: int) -> np.ndarray:
    """Return the output (rows, width) of two random ReLU layers that read the concepts.

    The concepts enter as -1 and 1. The weights have a variance of 2 / inputs, so that each layer
    keeps the size of its input (He initialisation).
    """
    x = 2.0 * c - 1
    for outputs in (64, width):
        inputs = x.shape[1]
        x = np.maximum(x @ rng.normal(size=(inputs, outputs)) * (2 / inputs) ** 0.5, 0)
    return x


def _network_case(rng: np.random.Generator, family: str, rows: int, shape: _Shape) -> KnownCase:
    """Return a case without a leak, whose label is drawn from a network of the concepts.

    The label depends on the concepts alone, so nothing made from them and fresh noise can leak. For
    the family "network" the representation is the hidden layer. For "logits" it is the concepts and
    the logits, with noise.
    """
    classes, k, columns = shape
    c = (rng.random((rows, k)) < rng.uniform(0.1, 0.6, k)).astype(np.uint8)
    hidden = _random_network(rng, c, min(columns, 64))
    logits = (hidden - hidden.mean(0)) @ rng.normal(size=(hidden.shape[1], classes))
    logits *= 2 / logits.std()
    # The largest logit after Gumbel noise is a draw from the logits' softmax.
    y = (logits + rng.gumbel(size=logits.shape)).argmax(1)
    noisy = np.hstack([c, logits]) + rng.normal(0, 0.3, (rows, k + classes))
    representation = hidden if family == "network" else noisy
    return KnownCase(c, y, representation.astype(np.float32))


def _parity_case(rng: np.random.Generator, rows: int, shape: _Shape) -> KnownCase:
    """Return a case without a leak, in which each bit of the label is a parity of concepts.

    A parity is 1 if an odd number of its members are on. Its members are half or more of the
    concepts, which makes it hard to learn, so that an estimator may mistake it for a leak. A fifth
    of the labels are drawn anew. The representation is a random network of the concepts. That
    network reads the parities too, so that the representation does predict the label.
    """
    classes, k, columns = shape
    c = rng.integers(2, size=(rows, k), dtype=np.uint8)
    bits = (classes - 1).bit_length()
    fewest_members = min(k, max(2, k // 2))
    members = [rng.permutation(k) < rng.integers(fewest_members, k + 1) for _ in range(bits)]
    parities = c @ np.array(members, int).T % 2
    y = parities @ 2 ** np.arange(bits) % classes
    y = np.where(rng.random(rows) < 0.2, rng.integers(classes, size=rows), y)
    hidden = np.tanh((2.0 * np.hstack([c, parities]) - 1) @ rng.normal(size=(k + bits, 32)))
    representation = np.tanh(hidden @ rng.normal(size=(32, columns)) / 4)
    return KnownCase(c, y, representation.astype(np.float32))
