"""Generated audits in which it is known what the leak is, for testing the measures of candidates.

A *candidate* is a column that is not a concept, and that might explain a model's leak. Each draw
has those of `ATTRIBUTES`, and two more that must explain nothing: `derived` is a function of the
concepts and the label, and `id` names each row.

The classes are equally likely. The concepts are coins that the class weights, and the attributes
are independent given both. The representation mixes the concepts, some noise, and a noisy *view* of
each attribute that is *visible*. An attribute's *worth* is what it says about the label beyond the
concepts: I(y; view | c) in nats if it is visible, and otherwise I(y; attribute | c). So the
shortcut's worth is the leak that it would cause alone.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.optimize import brentq
from scipy.special import log_softmax, softmax

from cbmlib.errors import require_known


class Family(NamedTuple):
    classes: int
    concepts: int
    states: int  # of each attribute; 0 makes it a number
    is_curved: bool = False  # whether the representation passes through a network
    is_switched: bool = False  # whether the first concept reverses what the missing one says
    annotated_rows: int | None = None  # the candidates are blank in the others
    rows_per_patient: int = 1


class Attribute(NamedTuple):
    worth: float | None  # None for as good as the label itself
    is_visible: bool
    is_patients: bool = False  # whether all of a patient's rows share it


FAMILIES = {
    "yes-no": Family(classes=2, concepts=4, states=2, is_switched=True),
    "categories": Family(classes=8, concepts=4, states=5, is_curved=True),
    "numbers": Family(classes=3, concepts=20, states=0),
    "pilot": Family(classes=2, concepts=3, states=2, annotated_rows=100),
    "patients": Family(classes=3, concepts=3, states=4, rows_per_patient=5),
}
ATTRIBUTES = {
    "missing": Attribute(0.25, is_visible=True),  # the concept to annotate next
    "shortcut": Attribute(0.1, is_visible=True, is_patients=True),
    "rival": Attribute(0.04, is_visible=True),
    "irrelevant": Attribute(0.0, is_visible=True),
    "strong decoy": Attribute(None, is_visible=False),  # it closes about as much as "missing"
    "decoy": Attribute(0.3, is_visible=False, is_patients=True),
    "weak decoy": Attribute(0.1, is_visible=False),
    "noise": Attribute(0.0, is_visible=False, is_patients=True),
}
VIEW_NOISE = 0.35  # its standard deviation, beside a state's 0 or 1, or a number's spread of 1
STRONG = 4.0  # the shift of a logit or a mean, in an attribute that is as good as the label
NOISE_COLUMNS = 8
TRUTH_ROWS = 10_000


@dataclass(frozen=True)
class CandidateCase:
    arguments: dict[str, Any]  # for `cbmlib.audit`
    leakage: float  # I(y; representation | c) in nats
    worth: dict[str, float]  # by attribute
    closes: dict[str, float]  # 1 - I(y; representation | c, attribute) / leakage


def candidate_case(family: str, rows: int = 1500, seed: int = 0) -> CandidateCase:
    """Draw a world of one of the `FAMILIES`, and rows from it. The truth is from other rows."""
    shape = FAMILIES[require_known("family", family, FAMILIES)]
    rng = np.random.default_rng(seed)
    world = _World(shape, rng)
    patients = np.arange(rows) // shape.rows_per_patient
    c, y = (values[patients] for values in world.concepts_and_labels(rng, rows))

    candidates = {}
    columns = [c, rng.normal(size=(rows, NOISE_COLUMNS))[patients]]
    for name, attribute in ATTRIBUTES.items():
        draw = world.attribute(name, c, y, rng)
        # One patient's rows have the same concepts and label, so the first can stand for all.
        source = patients * shape.rows_per_patient if attribute.is_patients else np.arange(rows)
        candidates[name] = draw.values[source]
        if attribute.is_visible:
            columns.append(draw.view[source])
    candidates["derived"] = (c[:, 0] ^ c[:, 1]) + (c[:, 2] & (y == 0))
    candidates["id"] = np.array([f"row {row}" for row in range(rows)])

    # The order of the columns must not favour any of them.
    table = pd.DataFrame(candidates).sample(frac=1, axis=1, random_state=rng)
    if shape.annotated_rows:
        table = table.iloc[: shape.annotated_rows].reindex(range(rows))
    arguments = {
        "concepts": c,
        "labels": y,
        "representation": _mixed(np.hstack(columns), shape.is_curved, rng),
        "groups": patients if shape.rows_per_patient > 1 else None,
        "candidates": table,
    }
    return CandidateCase(arguments, *world.truth(rng))


class _Draw(NamedTuple):
    values: np.ndarray  # (rows,)
    view: np.ndarray  # (rows, states), or (rows, 1) for a number
    evidence: np.ndarray  # (rows, classes): log p(value | y, c), up to a constant for each row
    view_evidence: np.ndarray  # likewise, log p(view | y, c)


class _World:
    """The concepts' rates in each class, and how far each class shifts each attribute."""

    def __init__(self, shape: Family, rng: np.random.Generator) -> None:
        self.shape = shape
        furthest = min(0.3, 0.6 * (np.log(shape.classes) / shape.concepts) ** 0.5)
        self.rates = 0.5 + rng.uniform(-furthest, furthest, (shape.classes, shape.concepts))
        self.shifts: dict[str, np.ndarray] = {}  # (classes, states): of the logits, or of the mean
        for name in ATTRIBUTES:
            self._set_shifts(name, rng)

    def _set_shifts(self, name: str, rng: np.random.Generator) -> None:
        """Give each class a favourite state or a mean, as strongly as its worth needs."""
        classes, states = self.shape.classes, self.shape.states
        if states:
            favourites = rng.permutation(max(classes, states))[:classes] % states
            pattern = np.eye(states)[favourites]
        else:
            pattern = rng.permutation(np.linspace(-1, 1, classes))[:, None]
        attribute = ATTRIBUTES[name]
        worth = attribute.worth
        if not worth:
            self.shifts[name] = (STRONG if worth is None else 0.0) * pattern
            return
        c, y = self.concepts_and_labels(rng, TRUTH_ROWS)
        seed = rng.integers(2**32)

        def excess(strength: float) -> float:
            self.shifts[name] = strength * pattern
            draw = self.attribute(name, c, y, np.random.default_rng(seed))
            evidence = draw.view_evidence if attribute.is_visible else draw.evidence
            return _information(self.log_likelihoods(c), evidence) - worth

        self.shifts[name] = brentq(excess, 0, STRONG, xtol=0.01) * pattern

    def concepts_and_labels(self, rng: np.random.Generator, rows: int) -> tuple[Any, Any]:
        y = rng.integers(self.shape.classes, size=rows)
        return (rng.random((rows, self.shape.concepts)) < self.rates[y]).astype(int), y

    def log_likelihoods(self, c: np.ndarray) -> np.ndarray:
        """Return log p(c | y), of shape (rows, classes)."""
        return c @ np.log(self.rates).T + (1 - c) @ np.log(1 - self.rates).T

    def attribute(self, name: str, c: np.ndarray, y: np.ndarray, rng: np.random.Generator) -> _Draw:
        """Draw an attribute and its view for rows with the concepts `c` and the labels `y`."""
        # An attribute has one of two tables of shifts, and the concepts choose which.
        tables = np.stack([self.shifts[name]] * 2)
        chosen = np.zeros(len(y), int)
        if name == "missing" and self.shape.is_switched:
            tables[1] *= -1
            chosen = c[:, 0]
        if name == "weak decoy":
            tables[1, :, 0] += 1
            chosen = c[:, 0] ^ c[:, 1]
        if self.shape.states:
            return _draw_states(softmax(tables, 2)[chosen], y, rng)
        return _draw_numbers(tables[chosen, :, 0], y, rng)

    def truth(self, rng: np.random.Generator) -> tuple[float, dict[str, float], dict[str, float]]:
        """Return the leakage, each attribute's worth, and the share of the leak that it closes."""
        c, y = self.concepts_and_labels(rng, 2 * TRUTH_ROWS)
        prior = self.log_likelihoods(c)
        draws = {name: self.attribute(name, c, y, rng) for name in ATTRIBUTES}
        views = {name: draws[name].view_evidence for name in draws if ATTRIBUTES[name].is_visible}
        all_views = np.sum(list(views.values()), 0)
        leakage = _information(prior, all_views)
        worth, closes = {}, {}
        for name, draw in draws.items():
            worth[name] = _information(prior, views.get(name, draw.evidence))
            # Once an attribute is known, its own view says nothing more.
            left = _information(prior + draw.evidence, all_views - views.get(name, 0))
            closes[name] = 1 - left / leakage
        return leakage, worth, closes


def _draw_states(chances: np.ndarray, y: np.ndarray, rng: np.random.Generator) -> _Draw:
    """Draw a category from its `chances` (rows, classes, states). Its view is a noisy one-hot."""
    rows = np.arange(len(y))
    values = (chances[rows, y].cumsum(1)[:, :-1] < rng.random((len(y), 1))).sum(1)
    one_hot = np.eye(chances.shape[2])[values]
    view = one_hot + rng.normal(0, VIEW_NOISE, one_hot.shape)
    likelihoods = np.exp(view / VIEW_NOISE**2)  # of the view in each state, up to a factor
    view_evidence = np.log(np.einsum("rks,rs->rk", chances, likelihoods))
    return _Draw(values, view, np.log(chances[rows, :, values]), view_evidence)


def _draw_numbers(means: np.ndarray, y: np.ndarray, rng: np.random.Generator) -> _Draw:
    """Draw a Gaussian number around its class's one of the `means` (rows, classes)."""
    values = rng.normal(means[np.arange(len(y)), y])[:, None]
    view = rng.normal(values, VIEW_NOISE)
    view_evidence = -np.square(view - means) / (2 + 2 * VIEW_NOISE**2)
    return _Draw(values[:, 0], view, -np.square(values - means) / 2, view_evidence)


def _information(prior: np.ndarray, evidence: np.ndarray) -> float:
    """Return the mean divergence of the posterior from the prior. Both are (rows, classes) logs."""
    posterior = log_softmax(prior + evidence, 1)
    return float((np.exp(posterior) * (posterior - log_softmax(prior, 1))).sum(1).mean())


def _mixed(columns: np.ndarray, is_curved: bool, rng: np.random.Generator) -> np.ndarray:
    """Rotate the columns, and pass them through a network if `is_curved`. Both lose nothing."""

    def rotated(x: np.ndarray) -> np.ndarray:
        return x @ np.linalg.qr(rng.normal(size=(x.shape[1], x.shape[1])))[0]

    x = rotated(columns - columns.mean(0))
    if is_curved:
        x = np.tanh(rotated(np.maximum(x, x / 2)))
    return x.astype(np.float32)
