"""What an audit is given, and which of its rows can be used as independent ones."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from cbmlib.data.copies import linked
from cbmlib.errors import CbmlibError
from cbmlib.measures import arrays, evidence
from cbmlib.measures.benign import Truth
from cbmlib.measures.learners import MIN_GROUPS, MIN_ROWS, require_rows_for_classes

MAX_ROWS_BY_CLASSES = 5 * 10**6  # the fits hold many tables of that size
MAX_CLASSES = 2500
Blocks = dict[str, np.ndarray]  # a concept's name to its columns


@dataclass(frozen=True)
class Parts:
    """What is known about the representation, beyond its values."""

    own: Blocks = field(default_factory=dict)
    aligned: Blocks = field(default_factory=dict)  # what an intervention overwrites
    residual: np.ndarray | None = None  # all that is not aligned
    concept_groups: dict[str, list[str]] = field(default_factory=dict)
    takes_truth: bool = False  # whether an intervention puts the true concepts in the aligned part
    is_derived: bool = False  # whether the model computes its aligned part from its residual

    def __getitem__(self, rows: np.ndarray) -> "Parts":
        own, aligned = ({n: own[rows] for n, own in b.items()} for b in (self.own, self.aligned))
        residual = None if self.residual is None else self.residual[rows]
        return replace(self, own=own, aligned=aligned, residual=residual)


@dataclass(frozen=True)
class Case:
    """The checked rows, and all else that is known of their model."""

    concepts: pd.DataFrame
    labels: np.ndarray
    representation: np.ndarray
    groups: np.ndarray | None
    features: np.ndarray | None
    parts: Parts = field(default_factory=Parts)
    class_names: Sequence[str] = ()  # if the labels are indices
    # From some rows, and sets of concepts (sets, rows, k), to probabilities (sets, rows, classes).
    what_if: Callable[[np.ndarray, np.ndarray], np.ndarray] | None = None
    subject: dict[str, Any] = field(default_factory=dict)  # the fields that name the model

    @classmethod
    def of(
        cls, concepts: Any, labels: Any, representation: Any, groups: Any, features: Any
    ) -> "Case":
        rows = len(arrays.class_indices(labels))
        names = arrays.ConceptStates.of(concepts, rows).names
        return cls(
            pd.DataFrame(arrays.as_array("concepts", concepts).reshape(rows, -1), columns=names),
            arrays.as_array("labels", labels).ravel(),
            arrays.numbers("representation", representation, rows),
            arrays.group_indices(groups, rows),
            None if features is None else arrays.numbers("features", features, rows),
        )

    def usable(self, seed: int, notes: list[str]) -> tuple[np.ndarray, Truth]:
        """The rows to audit, and their truth, in which repeats of a row are one unit."""
        y = arrays.class_indices(self.labels)
        require_rows_for_classes(y)
        states = arrays.ConceptStates.of(self.concepts, len(y))
        units = self.groups
        groups = np.arange(len(y)) if units is None else units
        merged = linked(groups, evidence.copies(states.indicators(), y, self.representation))
        if MIN_GROUPS <= len(set(merged)) < len(set(groups)):
            notes.append(f"Repeated rows count as one, which leaves {len(set(merged)):,} units.")
            units = groups = merged
        rows = _bounded(_complete(states, y, groups, notes), y, seed, notes)
        return rows, Truth(
            self.concepts.iloc[rows], y[rows], None if units is None else units[rows], seed
        )


def _complete(
    states: arrays.ConceptStates, y: np.ndarray, units: np.ndarray, notes: list[str]
) -> np.ndarray:
    """The rows with all their concepts, if there are enough of those."""
    blank, shares = states.blank.sum(1) > 0, states.blank.mean(0)
    rows, classes = np.flatnonzero(~blank), len(set(y[~blank]))
    if not blank.any():
        return rows
    if mostly := [name for name, share in zip(states.names, shares, strict=True) if share > 0.5]:
        notes.append(f"The concepts {mostly[:5]} are mostly blank.")
    if classes < 2 or len(set(units[rows])) < MIN_GROUPS or len(rows) < max(MIN_ROWS, 3 * classes):
        notes.append("Too few rows have all their concepts, so a blank is a state of its own.")
        return np.arange(len(y))
    notes.append(
        f"The audit leaves out {blank.sum():,} rows with a blank concept, since a model that knows "
        "such a concept would look leaky."
        + f" That leaves {classes} of the {len(set(y))} classes."
        * (classes < len(set(y)))
    )
    return rows


def _bounded(rows: np.ndarray, y: np.ndarray, seed: int, notes: list[str]) -> np.ndarray:
    classes = len(set(y[rows]))
    most = max(MAX_ROWS_BY_CLASSES // classes, 3 * classes)
    if classes > MAX_CLASSES:
        raise CbmlibError(
            f"{classes:,} classes are too many to audit. Give {MAX_CLASSES:,} at most."
        )
    if len(rows) <= most:
        return rows
    notes.append(f"To bound its memory, the audit drew {most:,} of the rows at random.")
    return np.sort(np.random.default_rng(seed).permutation(rows)[:most])
