"""Leakage (Eq. 14) and comparative leakage (Eq. 8). Estimates are never clipped at 0."""

import numpy as np
from numpy.typing import ArrayLike

from cbmlib.device import small_fits
from cbmlib.errors import CbmlibError, require_known
from cbmlib.measures import arrays, nested
from cbmlib.measures.matrix import dependence_by_block
from cbmlib.measures.predictor import held_out_log_loss, split_rows
from cbmlib.measures.sample import Sample

ESTIMATORS = ("nested", "predictor", "predictor-converged", "matrix", "matrix-permuted")


@small_fits()
def leakage(
    concepts: ArrayLike,
    labels: ArrayLike,
    representation: ArrayLike,
    *,
    estimator: str = "predictor",
    width: float = 0.5,
    groups: ArrayLike | None = None,
    seed: int = 0,
) -> Sample:
    """Eq. 14, I(labels; representation | concepts), on rows that the model was not trained on.

    "nested" and "predictor" (Eq. 18 and 19) estimate it in nats. "matrix" (Eq. 17) gives a
    divergence that depends on the kernel's `width`; read it against "matrix-permuted", its value
    with no leak. "predictor-converged" fits the temperature to the end.
    Rows that share a value in `groups` are never split apart.
    """
    require_known("estimator", estimator, ESTIMATORS)
    y = arrays.class_indices(labels)
    c = arrays.numbers("concepts", concepts, len(y))
    r = arrays.numbers("representation", representation, len(y))
    units = arrays.group_indices(groups, len(y))
    if not np.array_equal(c, c.round()):
        raise CbmlibError("concepts must be the true, discrete values, not probabilities.")
    if estimator == "nested":
        given = arrays.ConceptStates.of(c, len(y)).indicators()
        return nested.gain(nested.Condition(given, nested.Folds(y, units, seed)), r)
    if estimator.startswith("predictor"):
        parts, converge = split_rows(y, units, seed), estimator == "predictor-converged"
        without, with_r = (
            held_out_log_loss(x, y, parts, seed, converge) for x in (c, np.hstack([r, c]))
        )
        return Sample(without - with_r, None if units is None else units[parts[2]])
    if not width > 0:
        raise CbmlibError(f"width must be above 0, not {width!r}.")
    return Sample(dependence_by_block(c, y, r, width, seed, estimator == "matrix-permuted", units))


def clm(
    concepts: ArrayLike,
    labels: ArrayLike,
    representation: ArrayLike,
    concept_probabilities: ArrayLike,
    *,
    estimator: str = "predictor",
    width: float = 0.5,
    seed: int = 0,
) -> Sample:
    """Eq. 8: the representation's leakage, minus that of the model's own rounded concepts."""
    rows = len(arrays.class_indices(labels))
    rounded = arrays.numbers("concept_probabilities", concept_probabilities, rows) >= 0.5
    whole, anchor = (
        leakage(concepts, labels, read, estimator=estimator, width=width, seed=seed)
        for read in (representation, rounded)
    )
    return whole - anchor


def conditional_entropy(labels: np.ndarray, concepts: np.ndarray) -> float:
    """H(y | c) in nats, by counting: the ceiling on leakage. It runs low if vectors are rare."""
    return float(surprise_by_row(labels, concepts).mean())


def surprise_by_row(labels: np.ndarray, concepts: np.ndarray) -> np.ndarray:
    given = arrays.pattern_ids(np.asarray(concepts))
    joint = arrays.pattern_ids(np.column_stack([given, np.unique(labels, return_inverse=True)[1]]))
    return np.log(np.bincount(given)[given] / np.bincount(joint)[joint])
