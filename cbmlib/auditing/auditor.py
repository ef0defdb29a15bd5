"""The measurements of an audit, which share one set of folds and one model of y from c."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
from tqdm import tqdm

from cbmlib.auditing.other_scores import other_scores
from cbmlib.auditing.parts import Blocks, Parts
from cbmlib.auditing.result import Audit, Estimate, Sides
from cbmlib.device import small_fits
from cbmlib.errors import CbmlibError, require_known, require_whole
from cbmlib.measures import Sample, arrays, conditional_entropy, leakage, localization
from cbmlib.measures.arrays import pattern_ids
from cbmlib.measures.between_concepts import leaks_from
from cbmlib.measures.nested import Condition, Folds, Gain, gain
from cbmlib.measures.nested.columns import MAX_AXES, ROWS_PER_AXIS

ESTIMATORS = ("nested", "predictor", "matrix")
MAX_ROWS_BY_CLASSES = 10**8
ROWS_PER_CLASS = 30  # the fewest at which the estimator's accuracy was measured


class Auditor:
    @small_fits()
    def __init__(self, concepts: Any, labels: Any, groups: Any, estimator: str, seed: int) -> None:
        require_known("estimator", estimator, ESTIMATORS)
        require_whole("seed", seed, 0, 2**32 - 1)
        self.y, self.estimator, self.seed = arrays.class_indices(labels), estimator, int(seed)
        self.states = arrays.ConceptStates.of(concepts, len(self.y))
        self.folds = Folds(self.y, arrays.group_indices(groups, len(self.y)), self.seed)
        self.notes: list[str] = []
        rows, classes = len(self.y), self.folds.classes
        if rows < 3 * classes:
            raise CbmlibError(
                f"{rows} rows are too few for {classes} classes. Give 3 or more rows a class, "
                "and check that the labels are classes and not measurements."
            )
        if rows * classes > MAX_ROWS_BY_CLASSES:
            raise CbmlibError(
                f"{rows:,} rows times {classes:,} classes exceed the limit of "
                f"{MAX_ROWS_BY_CLASSES:,}. Audit a sample of the rows."
            )

    @small_fits()
    def run(self, representation: np.ndarray, features: np.ndarray | None, parts: Parts) -> Audit:
        self.condition = Condition(self.states.indicators(), self.folds)
        whole = gain(self.condition, representation)
        self._warn(whole, representation)
        sufficiency = None
        if features is not None:
            left = whole if parts.residual is None else gain(self.condition, parts.residual)
            sufficiency = Sides.of(Estimate.of(left), self._beyond_concepts(features))
        grouped = {name for members in parts.concept_groups.values() for name in members}
        units = parts.concept_groups | {n: [n] for n in self.states.names if n not in grouped}
        own, ceiling = _joined(parts.own, units), self._mean(whole.entropy)
        return Audit(
            rows=len(self.y),
            classes=self.folds.classes,
            concepts=len(self.states.names),
            groups=None if self.folds.groups is None else int(self.folds.units.max()) + 1,
            blank_concepts=int(self.states.blank.sum()),
            estimator=self.estimator,
            seed=self.seed,
            ceiling=replace(ceiling, low=max(ceiling.low, 0.0)),
            label_entropy=conditional_entropy(self.y, np.zeros(len(self.y))),
            lone_rows=float((self.condition.twins == 0).mean()),
            **self._leakage(whole, representation),
            by_concept={name: self._beyond_concepts(own[name]) for name in _bar(own, "leakage")},
            between_concepts=self._between_concepts(own, units),
            scores=other_scores(self.states, parts, self.folds, self.notes) if own else {},
            sufficiency=sufficiency,
            localization=self._localization(parts, units),
            notes=self.notes,
        )

    def _mean(self, values: np.ndarray) -> Estimate:
        mean, margin = float(values.mean()), self.folds.margin(values)
        return Estimate(mean, mean - margin, mean + margin)

    def _beyond_concepts(self, columns: np.ndarray) -> Estimate:
        return Estimate.of(gain(self.condition, columns))

    def _leakage(self, nested: Gain, representation: np.ndarray) -> dict[str, Any]:
        def by(estimator: str) -> Sample:
            rows = self.states.indicators(), self.y, representation
            return leakage(*rows, estimator=estimator, groups=self.folds.groups, seed=self.seed)

        if self.estimator == "nested":
            return {"leakage": Estimate.of(nested), "held_out": nested.held_out}
        published = by(self.estimator)
        if self.estimator == "predictor":
            return {"leakage": Estimate.of(published)}
        excess = Estimate.of(published - by("matrix-permuted"))
        return {"leakage": Estimate.of(published), "above_permuted": excess}

    def _between_concepts(
        self, own: Blocks, units: dict[str, list[str]]
    ) -> dict[str, dict[str, Estimate]]:
        if not own or len(units) < 2:
            return {}
        codes = np.column_stack([pattern_ids(self.states.indicators(n)) for n in units.values()])
        matrix = {}
        for source in _bar(own, "concept to concept"):
            gains = leaks_from(list(units).index(source), own[source], codes, self.folds)
            pairs = zip(units, gains.T, strict=True)
            matrix[source] = {name: self._mean(values) for name, values in pairs if name != source}
        return matrix

    def _localization(self, parts: Parts, units: dict[str, list[str]]) -> dict[str, Sides]:
        aligned, sides = _joined(parts.aligned, units), {}
        for name in _bar(aligned, "localization"):
            assert parts.residual is not None
            rest = np.hstack([parts.residual, *(aligned[n] for n in aligned if n != name)])
            others = self.states.indicators([n for n in self.states.names if n not in units[name]])
            left = localization.in_model(aligned[name], rest, self.folds)
            right = localization.in_truth(self.states.indicators(units[name]), others, self.folds)
            sides[name] = Sides.of(Estimate.of(left), Estimate.of(right))
        return sides

    def _warn(self, whole: Gain, representation: np.ndarray) -> None:
        rows = len(self.y)
        if blanks := int(self.states.blank.sum()):
            self.notes.append(f"{blanks:,} concept values are blank, which is a state of its own.")
        if rows < max(1000, ROWS_PER_CLASS * self.folds.classes):
            self.notes.append(
                f"With {rows:,} rows in {self.folds.classes} classes the estimate may be far too "
                f"low. Aim for 1,500 rows, and {ROWS_PER_CLASS} a class."
            )
        if representation.shape[1] > min(MAX_AXES, rows // ROWS_PER_AXIS):
            self.notes.append(
                f"The nested estimator reads at most {MAX_AXES} principal axes, and one for every "
                f"{ROWS_PER_AXIS} rows. A leak along the others is missed."
            )
        if whole.set_aside:
            self.notes.append(
                f"A gain of {whole.set_aside:.3f} nats was set aside, and counts only in the "
                "interval's upper end. It shows in rows whose concepts no other row has, so it may "
                "be a function of the concepts that was too intricate to learn."
            )


def _joined(blocks: Blocks, units: dict[str, list[str]]) -> Blocks:
    found = {unit: [blocks[n] for n in names if n in blocks] for unit, names in units.items()}
    return {unit: np.hstack(parts) for unit, parts in found.items() if parts}


def _bar(blocks: Blocks, title: str) -> Iterable[str]:
    return tqdm(list(blocks), f"audit, {title}", delay=5, leave=False, disable=None)
