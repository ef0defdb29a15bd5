"""The audit, of any model from its arrays or of a cbmlib model, and its measurements."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
import torch

from cbmlib.auditing.findings import Estimate, Sides
from cbmlib.auditing.page import Audit
from cbmlib.data import ConceptData, Split
from cbmlib.device import small_fits
from cbmlib.environment import progress
from cbmlib.errors import CbmlibError, require_known, require_whole
from cbmlib.features import frozen
from cbmlib.interventions import intervention_curve
from cbmlib.measures import arrays, benign, conditional_entropy, field_scores, leakage
from cbmlib.measures.learners import MAX_AXES, MIN_ROWS, ROWS_PER_AXIS
from cbmlib.measures.nested import Gain, leaks_from
from cbmlib.models import ConceptModel, foreign, inference, predict
from cbmlib.scoring import trivial_accuracies

ESTIMATORS = ("nested", "predictor", "matrix")
MAX_ROWS_BY_CLASSES = 10**8
ROWS_PER_CLASS = 30  # the fewest at which the estimator's accuracy was measured
SCORED_ROWS = 2000  # ICL depends on the number of rows, and costs a search for each pair
Members = Mapping[Any, Any]  # each key and member is a name, or a position from 0
Blocks = dict[str, np.ndarray]  # a concept's name to its columns


def audit(
    concepts: Any,
    labels: Any,
    representation: Any,
    *,
    groups: Any = None,
    columns: Members | None = None,
    aligned: Members | None = None,
    concept_groups: Members | None = None,
    features: Any = None,
    estimator: str = "nested",
    seed: int = 0,
) -> Audit:
    """Measure I(labels; representation | concepts) on rows that the model was not trained on.

    Parameters
    ----------
    concepts : array (rows, k)
        The true values, as 0/1, soft scores, whole numbers or text. NaN or None is a blank.
    labels : array (rows,)
        Class numbers or names.
    representation : array (rows, columns) or (rows, k, columns a concept)
        What the model's head reads.
    groups : array (rows,), optional
        A patient or the like. A group is never split over folds.
    columns : dict, optional
        Each concept's columns of the representation. Adds the measures by concept.
    aligned : dict, optional
        Each concept's columns that an intervention overwrites. Adds localization.
    concept_groups : dict, optional
        A name for each list of concepts that is measured as one.
    features : array (rows, d), optional
        The model's inputs. Adds sufficiency.
    estimator : str
        "nested", or the published "predictor" or "matrix", for the leakage itself.
    seed : int
        Fixes the folds and the fits.

    Returns
    -------
    Audit

    Examples
    --------
    >>> c, y = np.random.default_rng(0).integers(2, size=(2, 200))
    >>> audit(c, y, representation=c).found
    False
    >>> audit(c, y, representation=np.column_stack([c, y])).found
    True
    """
    arrays.require_one_order(concepts, labels, representation, groups, features)
    auditor = Auditor(concepts, labels, groups, estimator, seed)
    rows, names = len(auditor.truth.y), auditor.truth.c.names
    values = arrays.numbers("representation", representation, rows)
    inputs = None if features is None else arrays.numbers("features", features, rows)
    shape = arrays.as_array("representation", representation).shape
    if columns is None and shape[1:-1] == (len(names),):
        columns = dict(enumerate(np.arange(values.shape[1]).reshape(len(names), -1)))

    known = arrays.column_names(representation, "r", values.shape[1])
    own, overwritten = (
        {
            names[_position("concept", concept, names)]: found
            for concept, found in _positions(argument, given, "column", known).items()
        }
        for argument, given in (("columns", columns), ("aligned", aligned))
    )
    taken = [column for found in overwritten.values() for column in found]
    if len(set(taken)) < len(taken):
        raise CbmlibError("aligned lists a column twice. Give each to one concept.")
    members = _positions("concept_groups", concept_groups, "concept", names)
    parts = Parts(
        {name: values[:, found] for name, found in (overwritten | own).items()},
        {name: values[:, found] for name, found in overwritten.items()},
        np.delete(values, taken, axis=1) if taken else None,
        {str(group): [names[i] for i in found] for group, found in members.items()},
    )
    ungrouped = set(names).difference(*parts.concept_groups.values())
    if clash := ungrouped.intersection(parts.concept_groups):
        raise CbmlibError(f"The group {clash.pop()!r} has the name of another concept. Rename it.")
    return auditor.run(values, inputs, parts)


def audit_model(
    model: ConceptModel | foreign.Model,
    data: ConceptData,
    *,
    representation: Callable[[Any], Any] | None = None,
    columns: Members | None = None,
    aligned: Members | None = None,
    image_size: int | None = None,
    split: str = "test",
    by_concept: bool = True,
    estimator: str = "nested",
    seed: int = 0,
) -> Audit:
    """Run all of `audit` on a model, and draw its intervention curve.

    Parameters
    ----------
    model : ConceptModel, or any callable `model(x, concepts, mask)` as for `intervention_curve`
    data : ConceptData
    representation : callable
        For your own model: from `x` to what its head reads, (rows, columns) or (rows, k, m).
    columns, aligned, image_size : optional
        For your own model: as for `audit`, and for `intervention_curve`.
    split : str
        The rows to audit. The model should not have been trained or chosen on them.
    by_concept : bool
        False skips the slow measures, which are made for each concept.
    estimator, seed
        As for `audit`.

    Returns
    -------
    Audit
        With the intervention `curve` and its `baselines`.

    Examples
    --------
    >>> from cbmlib.data import load
    >>> from cbmlib.models import Settings
    >>> from cbmlib.training import train
    >>> data = load("xor")
    >>> model = train("hard-cbm", data, Settings(max_steps=1))
    >>> result = audit_model(model, data, by_concept=False)
    >>> len(result.curve)  # the accuracy after 0, 1 and 2 interventions
    3
    """
    is_ours = isinstance(model, ConceptModel)
    if not isinstance(data, ConceptData) or is_ours == callable(representation):
        raise CbmlibError(
            "Give a cbmlib model and its ConceptData. Your own model, and no other, also needs "
            "representation=, a function from x to what its head reads. For arrays, use "
            "cbmlib.audit."
        )
    if isinstance(model, ConceptModel) and not model.spec.settings.backbone:
        data = frozen(data, model.device)
    curve = intervention_curve(model, data, split=split, seed=seed, image_size=image_size)
    rows = data[split]  # the curve has checked the model and the split
    concepts = pd.DataFrame(rows.c, columns=data.concept_names)
    groups = {name: [data.concept_names[i] for i in own] for name, own in data.all_groups.items()}
    features = rows.x if isinstance(rows.x, np.ndarray) else None
    if isinstance(model, ConceptModel):
        auditor = Auditor(concepts, rows.y, rows.patients, estimator, seed)
        parts = _parts_of(model, rows, groups if by_concept else None)
        found = auditor.run(predict(model, rows.x).representation, features, parts)
    else:
        values = _read(model, representation, rows, image_size)
        given: Any = {"columns": columns, "aligned": aligned} if by_concept else {"columns": {}}
        given |= {"groups": rows.patients, "concept_groups": groups, "features": features}
        found = audit(concepts, rows.y, values, **given, estimator=estimator, seed=seed)
    trivial = trivial_accuracies(data["train"], rows)
    seen = [f"The model was fitted or chosen on the {split} rows. Audit others."]
    return replace(
        found,
        curve=[Estimate.of(point) for point in curve.points],
        baselines={
            n: Estimate.of(trivial[n]["task_accuracy"]) for n in ("majority", "concepts-only")
        },
        notes=seen * (split in ("train", "val")) + found.notes,
    )


def _parts_of(model: ConceptModel, rows: Split, groups: dict[str, list[str]] | None) -> "Parts":
    """Without `groups`, nothing is measured by concept."""
    (own, aligned, residual), names = inference.columns(model, rows.x), model.spec.concept_names
    if groups is None:
        return Parts(residual=residual)
    return Parts(
        dict(zip(names, own.transpose(1, 0, 2), strict=True)) if own.size else {},
        dict(zip(names, aligned.transpose(1, 0, 2), strict=True)),
        residual,
        groups,
    )


@torch.no_grad()
def _read(model: object, representation: Any, rows: Split, image_size: int | None) -> torch.Tensor:
    with foreign.evaluating(model, representation) as moved:
        found = (representation(moved(x)) for _, x in foreign.batches(rows, image_size))
        return torch.cat([foreign.plain(own, "The representation").cpu() for own in found])


@dataclass(frozen=True)
class Parts:
    """What is known about the representation, beyond its values."""

    own: Blocks = field(default_factory=dict)
    aligned: Blocks = field(default_factory=dict)  # what an intervention overwrites
    residual: np.ndarray | None = None  # all that is not aligned
    concept_groups: dict[str, list[str]] = field(default_factory=dict)


class Auditor:
    """The measurements, which share one set of folds and one model of y from c."""

    def __init__(self, concepts: Any, labels: Any, groups: Any, estimator: str, seed: int) -> None:
        require_known("estimator", estimator, ESTIMATORS)
        require_whole("seed", seed, 0, 2**32 - 1)
        self.truth = benign.Truth(concepts, labels, groups, int(seed))
        self.folds, self.estimator = self.truth.folds, estimator
        self.notes: list[str] = []
        rows, classes = len(self.truth.y), self.folds.classes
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
        truth = self.truth
        whole = truth.leakage(representation)
        self._warn(whole, representation)
        sufficiency = None
        if features is not None:
            residual = parts.residual  # with no aligned part, all of the representation is residual
            left = whole if residual is None else benign.sufficiency_left(truth, residual)
            sufficiency = Sides.of(left, benign.sufficiency_right(truth, features))
        grouped = {name for members in parts.concept_groups.values() for name in members}
        units = parts.concept_groups | {n: [n] for n in truth.c.names if n not in grouped}
        own = _joined(parts.own, units)
        return Audit(
            rows=len(truth.y),
            classes=self.folds.classes,
            concepts=len(truth.c.names),
            groups=None if self.folds.groups is None else int(self.folds.units.max()) + 1,
            blank_concepts=int(truth.c.blank.sum()),
            estimator=self.estimator,
            seed=self.folds.seed,
            ceiling=self.ceiling(whole),
            label_entropy=conditional_entropy(truth.y, np.zeros(len(truth.y))),
            lone_rows=float((truth.given_c.twins == 0).mean()),
            **self._leakage(whole, representation),
            by_concept={n: Estimate.of(truth.leakage(own[n])) for n in _bar(own, "leakage")},
            between_concepts=self._between_concepts(own, units),
            scores=self._field_scores(parts) if own else {},
            sufficiency=sufficiency,
            localization=self._localization(parts, units),
            notes=self.notes,
        )

    def ceiling(self, gain: Gain) -> Estimate:
        """H(y | c), which comes with any estimate of leakage."""
        found = self._mean(gain.entropy)
        return replace(found, low=max(found.low, 0.0))

    def _mean(self, values: np.ndarray) -> Estimate:
        mean, margin = float(values.mean()), self.folds.margin(values)
        return Estimate(mean, mean - margin, mean + margin)

    def _leakage(self, nested: Gain, representation: np.ndarray) -> dict[str, Any]:
        if self.estimator == "nested":
            return {"leakage": Estimate.of(nested), "held_out": nested.held_out}
        rows = self.truth.c.indicators(), self.truth.y, representation
        measure = partial(leakage, *rows, groups=self.folds.groups, seed=self.folds.seed)
        published = measure(estimator=self.estimator)
        if self.estimator == "predictor":
            return {"leakage": Estimate.of(published)}
        excess = published - measure(estimator="matrix-permuted")
        return {"leakage": Estimate.of(published), "above_permuted": Estimate.of(excess)}

    def _between_concepts(
        self, own: Blocks, units: dict[str, list[str]]
    ) -> dict[str, dict[str, Estimate]]:
        if not own or len(units) < 2 or self.truth.c.soft:
            return {}
        states = self.truth.c
        codes = np.column_stack([arrays.pattern_ids(states.indicators(n)) for n in units.values()])
        matrix = {}
        for source in _bar(own, "concept to concept"):
            gains = leaks_from(list(units).index(source), own[source], codes, self.folds)
            pairs = zip(units, gains.T, strict=True)
            matrix[source] = {name: self._mean(values) for name, values in pairs if name != source}
        return matrix

    def _field_scores(self, parts: Parts) -> dict[str, float]:
        """CTL, ICL, OIS and NIS are for 0/1 concepts, so they skip others, and blank rows."""
        states, folds, notes = self.truth.c, self.folds, self.notes
        two_states = np.where(states.blank, 0, states.codes).max(0) == 1
        kept = [i for i, name in enumerate(states.names) if two_states[i] and name in parts.own]
        kept = [i for i in kept if states.names[i] not in states.soft]
        rows = np.flatnonzero(~states.blank[:, kept].any(1))
        rows = np.random.default_rng(folds.seed).permutation(rows)[:SCORED_ROWS]
        test, c, y = ~folds.train[0].numpy()[rows], states.codes[rows], folds.y.numpy()[rows]
        kept = [i for i in kept if len(set(c[test, i])) == len(set(c[~test, i])) == 2]
        if len(kept) < 2 or len(rows) < MIN_ROWS or len(set(y)) < 2:
            notes.append(
                "CTL, ICL, OIS and NIS were not measured. They need two 0/1 concepts that vary, "
                f"and {MIN_ROWS} rows without a blank."
            )
            return {}
        if (len(rows), len(kept)) != states.codes.shape:
            notes.append(
                f"CTL, ICL, OIS and NIS are from {len(rows):,} rows and {len(kept)} concepts. They "
                f"take at most {SCORED_ROWS:,} complete rows, and 0/1 concepts that vary."
            )
        names, c = [states.names[i] for i in kept], c[:, kept]
        blocks = [parts.own[name][rows] for name in names]
        read = [parts.aligned.get(name, parts.own[name])[rows] for name in names]
        scores = field_scores.scalar_scores(read, c)
        return {
            "ctl": field_scores.ctl(scores, c, y, folds.seed),
            "icl": field_scores.icl(scores, c, folds.seed),
            "ois": field_scores.ois(blocks, c, test, folds.seed),
            "nis": field_scores.nis(blocks, scores, c, test, folds.seed),
        }

    def _localization(self, parts: Parts, units: dict[str, list[str]]) -> dict[str, Sides]:
        aligned, sides = _joined(parts.aligned, units), {}
        for name in _bar(aligned, "localization"):
            assert parts.residual is not None
            others = [aligned[other] for other in aligned if other != name]
            left = benign.localization_left(self.truth, aligned[name], parts.residual, others)
            sides[name] = Sides.of(left, benign.localization_right(self.truth, units[name]))
        return sides

    def _warn(self, whole: Gain, representation: np.ndarray) -> None:
        rows = len(self.truth.y)
        if blanks := int(self.truth.c.blank.sum()):
            self.notes.append(f"{blanks:,} concept values are blank, which is a state of its own.")
        if soft := list(self.truth.c.soft):
            self.notes.append(
                f"The concepts {soft[:5]} are soft, so a leak is what goes beyond their scores. "
                "They must be the true scores, and not the model's own. Leakage between concepts "
                "is not measured."
            )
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
    return progress(list(blocks), f"audit, {title}")


def _positions(
    argument: str, given: Members | None, kind: str, known: list[str]
) -> dict[Any, list[int]]:
    if not isinstance(given, Mapping | None):
        raise CbmlibError(f"{argument} must be a dict, such as {{'red': [0, 1], 'round': [2, 3]}}.")
    found = {}
    for key, members in (given or {}).items():
        if isinstance(members, slice):
            members = range(len(known))[members]
        members = members.tolist() if hasattr(members, "tolist") else members
        several = isinstance(members, Iterable) and not isinstance(members, str)
        found[key] = [_position(kind, item, known) for item in (members if several else [members])]
        if not found[key]:
            raise CbmlibError(
                f"{argument} lists no {kind} for {key!r}. Give some, or leave it out."
            )
    return found


def _position(kind: str, item: Any, known: list[str]) -> int:
    if isinstance(item, Integral) and not isinstance(item, bool):
        if not 0 <= int(item) < len(known):
            raise CbmlibError(f"There is no {kind} {item}. Count from 0 to {len(known) - 1}.")
        return int(item)
    require_known(kind, item, known)
    return known.index(item)
