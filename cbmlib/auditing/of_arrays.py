"""The audit of any model, from its arrays."""

from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any

import numpy as np

from cbmlib.auditing.auditor import Auditor
from cbmlib.auditing.parts import Parts
from cbmlib.auditing.result import Audit
from cbmlib.errors import CbmlibError, require_known
from cbmlib.measures import arrays

Members = Mapping[Any, Any]  # each key and member is a name, or a position from 0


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

    concepts: the true values (rows, k), as 0/1, whole numbers or text. NaN or None is a blank.
    labels: (rows,), as numbers or text.
    representation: what the model's head reads, (rows, columns) or (rows, k, columns a concept).
    groups: a patient or the like for each row. A group is never split over folds.
    columns: each concept's columns of the representation. Adds the measures by concept.
    aligned: those of its columns that a correction overwrites. Adds localization.
    concept_groups: a name for each list of concepts that is measured as one.
    features: the model's inputs (rows, d). Adds sufficiency.
    estimator: "nested", or the published "predictor" or "matrix", for the leakage itself.
    """
    arrays.require_one_order(concepts, labels, representation, groups, features)
    auditor = Auditor(concepts, labels, groups, estimator, seed)
    rows, names = len(auditor.y), auditor.states.names
    values = arrays.numbers("representation", representation, rows)
    inputs = None if features is None else arrays.numbers("features", features, rows)
    if columns is None and arrays.as_array("representation", representation).shape[1:-1] == (
        len(names),
    ):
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
