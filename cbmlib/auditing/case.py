"""What an audit is given, and which of its rows it can use."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from cbmlib.auditing.candidate_cells import candidate_frame
from cbmlib.auditing.own_scores import require_true_concepts
from cbmlib.data.base import require_few_classes
from cbmlib.data.copies import linked
from cbmlib.measures import arrays
from cbmlib.measures.benign import Truth
from cbmlib.measures.folds import MIN_GROUPS, MIN_ROWS, require_rows_for_classes
from cbmlib.measures.repeats import copies

MAX_ROWS_BY_CLASSES = 5 * 10**6  # the fits hold many tables of that size
Blocks = dict[str, np.ndarray]  # a concept's name to its columns
# From row numbers, and sets of concepts (sets, rows, k), to probabilities (sets, rows, classes).
WhatIf = Callable[[np.ndarray, np.ndarray], np.ndarray]


@dataclass(frozen=True, kw_only=True)
class Parts:
    """What is known about the representation, beyond its values."""

    columns: Blocks = field(default_factory=dict)  # all that belongs to a concept
    aligned: Blocks = field(default_factory=dict)  # what an intervention overwrites
    chances: Blocks = field(default_factory=dict)  # the model's own probability of each concept
    residual: np.ndarray | None = None  # all that is not aligned
    concept_groups: dict[str, list[str]] = field(default_factory=dict)  # or single concepts
    takes_truth: bool = False  # whether an intervention puts the true concepts in the aligned part
    is_derived: bool = False  # whether the model computes its aligned part from its residual

    def __getitem__(self, rows: np.ndarray) -> "Parts":
        return replace(
            self,
            columns={name: block[rows] for name, block in self.columns.items()},
            aligned={name: block[rows] for name, block in self.aligned.items()},
            chances={name: block[rows] for name, block in self.chances.items()},
            residual=None if self.residual is None else self.residual[rows],
        )


@dataclass(frozen=True, kw_only=True)
class Subject:
    """The model behind the representation. An audit of plain arrays knows little of it."""

    name: str | None = None
    layer: str | None = None
    lint_weight: float | None = None
    class_names: Sequence[str] = ()  # the labels are then indices
    input_names: tuple[str, ...] = ()  # if its inputs are named columns
    what_if: WhatIf | None = None
    probabilities: np.ndarray | None = None  # its answers, with a column for each of `Case.y`


class Case:
    """All the rows that an audit was given, checked. `y` numbers their `labels` from 0."""

    def __init__(
        self,
        concepts: Any,
        labels: Any,
        representation: Any,
        *,
        groups: Any,
        features: Any,
        candidates: Any = None,
    ) -> None:
        self.y = arrays.class_indices(labels)
        self.labels = arrays.as_array("labels", labels).ravel()
        rows = len(self.y)
        self.representation = arrays.numbers("representation", representation, rows)
        self.groups = arrays.group_indices(groups, rows)
        self.features = None if features is None else arrays.numbers("features", features, rows)
        require_true_concepts(concepts, self.representation, self.features)
        self.states = arrays.ConceptStates.of(concepts, rows)
        cells = arrays.as_array("concepts", concepts).reshape(rows, -1)
        self.concepts = pd.DataFrame(cells, columns=self.states.names)
        self.candidates = None
        if candidates is not None:
            self.candidates = candidate_frame(candidates, rows, self.states.names)

    def by_class(self, probabilities: np.ndarray, true_columns: np.ndarray) -> np.ndarray:
        """Return a column of `probabilities` for each of `y`, given each row's true column."""
        return probabilities[:, true_columns[np.unique(self.y, return_index=True)[1]]]

    def usable(self, seed: int, notes: list[str]) -> tuple[np.ndarray, Truth]:
        """Return the rows to audit, and their truth, in which the repeats of a row form a group.

        What was merged or left out is added to the `notes`.
        """
        require_rows_for_classes(self.y)
        groups = self.groups
        units = np.arange(len(self.y)) if groups is None else groups
        merged = linked(units, copies(self.states.indicators(), self.y, self.representation))
        if MIN_GROUPS <= len(set(merged)) < len(set(units)):
            notes.append(f"Repeated rows count as one, which leaves {len(set(merged)):,} units.")
            groups = units = merged
        rows = _complete_rows(self.states, self.y, units, notes)
        rows = _within_memory(rows, self.y, seed, notes)
        if groups is not None:
            groups = groups[rows]
        return rows, Truth(self.concepts.iloc[rows], self.y[rows], groups, seed)


def _complete_rows(
    states: arrays.ConceptStates, y: np.ndarray, units: np.ndarray, notes: list[str]
) -> np.ndarray:
    """Return the rows that have all their concepts, or all rows if those are too few to audit.

    The result is row numbers, and what the reader should know of it is appended to `notes`.
    `states.blank` (rows, k) masks the missing concepts, and `y` holds the classes. `units` (rows,)
    gives one number to rows that belong together, as one patient's do. An audit needs two classes,
    three rows a class, `MIN_ROWS` rows and `MIN_GROUPS` units.
    """
    if not states.blank.any():
        return np.arange(len(y))
    mostly_blank = [states.names[i] for i in np.flatnonzero(states.blank.mean(0) > 0.5)]
    if mostly_blank:
        notes.append(f"The concepts {mostly_blank[:5]} are mostly blank.")

    rows = np.flatnonzero(~states.blank.any(axis=1))
    classes = len(set(y[rows]))
    if classes < 2 or len(set(units[rows])) < MIN_GROUPS or len(rows) < max(MIN_ROWS, 3 * classes):
        notes.append("Too few rows have all their concepts, so a blank is a state of its own.")
        return np.arange(len(y))
    note = (
        f"The audit leaves out {len(y) - len(rows):,} rows with a blank concept, since a model "
        "that knows such a concept would look leaky."
    )
    if classes < len(set(y)):
        note += f" That leaves {classes} of the {len(set(y))} classes."
    notes.append(note)
    return rows


def _within_memory(rows: np.ndarray, y: np.ndarray, seed: int, notes: list[str]) -> np.ndarray:
    """Return the `rows`, or a random sample of them if rows times classes would be too many.

    `rows` are row numbers into the classes `y`. A sample keeps the three rows a class, on average,
    that an audit needs, and is mentioned in `notes`. Too many classes raise an error.
    """
    classes = len(set(y[rows]))
    require_few_classes(classes)
    most_rows = max(MAX_ROWS_BY_CLASSES // classes, 3 * classes)
    if len(rows) <= most_rows:
        return rows
    notes.append(f"To bound its memory, the audit drew {most_rows:,} of the rows at random.")
    return np.sort(np.random.default_rng(seed).permutation(rows)[:most_rows])
