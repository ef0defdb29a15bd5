"""Concepts, labels and representations whose leakage is known, for testing estimators."""

from dataclasses import dataclass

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
}
# These test an audit's finding. They are kept apart, since programs loop over the FAMILIES.
MORE_FAMILIES = {
    "faint-axis": "the shift lies along the direction in which the columns vary least",
    "by-two": "the first two concepts together set the sign of the shift",
    "beside-network": "the shifted columns stand beside a network of the concepts",
    "network": "no leak: a network of the concepts draws the label, and is the representation",
    "logits": "no leak: the representation is that network's logits, beside noisy concepts",
    "twice": "no leak: noise, with every row given twice",
    "patients": "no leak: five rows share a patient's label and most of their noise",
    "blanks": "no leak: the representation is the concepts, which 30% of the rows leave blank",
}
LEAK_FREE = [name for name, text in (FAMILIES | MORE_FAMILIES).items() if "no leak" in text]
TRUTH_ROWS = 50_000


@dataclass(frozen=True)
class KnownCase:
    concepts: np.ndarray
    labels: np.ndarray
    representation: np.ndarray
    leakage: float  # I(labels; representation | concepts) in nats
    leakage_in_rows: float  # the exact log ratio's mean over these rows: what an oracle would say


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
    """A fresh draw with about `leakage` nats. The case's own `leakage` is the truth."""
    require_known("family", family, FAMILIES | MORE_FAMILIES)
    for name, value, low in (("rows", rows, 1), ("classes", classes, 2), ("concepts", concepts, 1)):
        require_whole(name, value, low)
    require_whole("columns", columns, concepts + 1)
    rng = np.random.default_rng(seed)
    if leakage and family in LEAK_FREE:
        raise CbmlibError(f"The {family} family has no leak. Leave leakage at 0.")
    if family == "parity":
        return _parity(rng, rows, classes, concepts, columns)
    if family in ("network", "logits"):
        return _network(rng, family, rows, classes, concepts, columns)

    world = _World(family, rng, classes, concepts, columns)
    strength = world.strength_for(leakage, seed) if leakage else 0.0
    c, y, residual, ratios = world.draw(rng, rows, strength)
    truth = world.draw(rng, TRUTH_ROWS, strength)[3].mean() if leakage else 0.0
    if family == "soft":
        representation = expit(10.0 * c - 5 + residual)
    elif family == "posterior":
        representation = np.exp(log_softmax(world.log_likelihoods(c), 1))
    elif family == "blanks":
        representation, c = c, np.where(rng.random((rows, 1)) < 0.3, np.nan, c)
    elif family == "beside-network":
        representation = np.hstack([_hidden(rng, c, 32), residual])
    else:
        if family == "faint-axis":
            along = world.centres[0] / np.linalg.norm(world.centres[0])
            residual = residual - 0.99 * np.outer(residual @ along, along)
        if family in ("twice", "patients"):
            unit = np.arange(rows) // (2 if family == "twice" else 5)
            c, y, residual = c[unit], y[unit], residual[unit] + 0.3 * residual * (family != "twice")
        rotation = np.linalg.qr(rng.normal(size=(columns, columns)))[0]
        representation = np.hstack([c, residual]) @ rotation
    return KnownCase(c, y, representation.astype(np.float32), float(truth), float(ratios.mean()))


class _World:
    """Equally likely classes. Given the class, each concept is a coin and the residual Gaussian."""

    def __init__(
        self, family: str, rng: np.random.Generator, classes: int, concepts: int, columns: int
    ) -> None:
        self.family = family
        self.rates = 0.5 + rng.uniform(-1, 1, (classes, concepts)) * _reach(classes, concepts)
        width = concepts if family == "soft" else columns - concepts
        self.centres = rng.normal(size=(classes, width))
        self.centres[:, {"low-rank": 2, "spread": 4, "faint-axis": 1}.get(family, width) :] = 0
        if family != "mirrored":
            self.centres -= self.centres.mean(0)
        self.centres /= np.sqrt(np.square(self.centres).sum(1).mean())

    def strength_for(self, leakage: float, seed: int) -> float:
        def excess(strength: float) -> float:
            return self.draw(np.random.default_rng([seed, 1]), 10_000, strength)[3].mean() - leakage

        if not excess(0) < 0 < excess(8):
            raise CbmlibError(f"This case cannot leak {leakage} nats. Ask for less, and 0 or more.")
        return brentq(excess, 0, 8, xtol=0.005)

    def draw(self, rng: np.random.Generator, rows: int, strength: float) -> tuple[np.ndarray, ...]:
        """Concepts, labels, residuals, and each row's log p(y | c, residual) - log p(y | c)."""
        centres = strength * self.centres
        y = rng.integers(len(centres), size=rows)
        c = (rng.random((rows, self.rates.shape[1])) < self.rates[y]).astype(np.uint8)
        noise = rng.standard_normal((rows, centres.shape[1]))
        if self.family == "spread":
            residual = noise * np.exp(centres[y])
            fit = -np.square(residual) @ np.exp(-2 * centres).T / 2 - centres.sum(1)
        else:
            signs = {
                "mirrored": rng.choice([-1, 1], (rows, 1)),
                "switched": 2.0 * c[:, :1] - 1,
                "by-two": (2.0 * c[:, :2] - 1).prod(1, keepdims=True),
            }
            sign = signs.get(self.family, 1)
            residual = noise + sign * centres[y]
            along = sign * residual @ centres.T
            fit = np.logaddexp(along, -along) if self.family == "mirrored" else along
            fit -= np.square(centres).sum(1) / 2
        prior = self.log_likelihoods(c)
        ratios = log_softmax(prior + fit, 1) - log_softmax(prior, 1)
        return c, y, residual, ratios[np.arange(rows), y]

    def log_likelihoods(self, c: np.ndarray) -> np.ndarray:
        return c @ np.log(self.rates).T + (1 - c) @ np.log(1 - self.rates).T


def _reach(classes: int, concepts: int) -> float:
    """How far a concept's rate strays from 1/2: less if the concepts would then fix the label."""
    return min(0.4, (np.log(classes) / concepts) ** 0.5)


def _hidden(rng: np.random.Generator, c: np.ndarray, width: int) -> np.ndarray:
    """The last of two random ReLU layers."""
    x = 2.0 * c - 1
    for after in (64, width):
        x = np.maximum(x @ rng.normal(size=(x.shape[1], after)) * (2 / x.shape[1]) ** 0.5, 0)
    return x


def _network(
    rng: np.random.Generator, family: str, rows: int, classes: int, k: int, columns: int
) -> KnownCase:
    c = (rng.random((rows, k)) < rng.uniform(0.1, 0.6, k)).astype(np.uint8)
    hidden = _hidden(rng, c, min(columns, 64))
    logits = (hidden - hidden.mean(0)) @ rng.normal(size=(hidden.shape[1], classes))
    logits *= 2 / logits.std()
    y = (logits + rng.gumbel(size=logits.shape)).argmax(1)
    noisy = np.hstack([c, logits]) + rng.normal(0, 0.3, (rows, k + classes))
    return KnownCase(c, y, (hidden if family == "network" else noisy).astype(np.float32), 0.0, 0.0)


def _parity(rng: np.random.Generator, rows: int, classes: int, k: int, columns: int) -> KnownCase:
    """Each bit of the label is the parity of half or more of the concepts; a fifth are redrawn.

    The network reads the parities too, so that the representation does predict the label.
    """
    c, bits = rng.integers(2, size=(rows, k), dtype=np.uint8), (classes - 1).bit_length()
    members = [
        rng.permutation(k) < rng.integers(min(k, max(2, k // 2)), k + 1) for _ in range(bits)
    ]
    parities = c @ np.array(members, int).T % 2
    y = parities @ 2 ** np.arange(bits) % classes
    y = np.where(rng.random(rows) < 0.2, rng.integers(classes, size=rows), y)
    hidden = np.tanh((2.0 * np.hstack([c, parities]) - 1) @ rng.normal(size=(k + bits, 32)))
    representation = np.tanh(hidden @ rng.normal(size=(32, columns)) / 4)
    return KnownCase(c, y, representation.astype(np.float32), 0.0, 0.0)
