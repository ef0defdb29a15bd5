"""An audit's slow measures, which are made once for each concept or concept group.

`truth` holds the audited rows' true concepts `c`, their classes `y`, and their `folds` for
cross-validation. `parts` cuts the model's representation of those rows into `Blocks`, which are
dicts from a concept's name to its columns (rows, any):

- `parts.columns` has all of a concept's columns, such as its whole embedding.
- `parts.aligned` has only its *aligned* part, which an intervention overwrites.
- `parts.residual` is one array of all that interventions leave alone, or None if that is unknown.
- `parts.concept_groups` names the lists of concepts that are measured as one. A concept that
  belongs to no list is a group by itself.

A *blank* is a concept's missing value in a row. A *soft* concept has scores between 0 and 1 in
place of states. Information is in nats, and an `Estimate` is a value with its 95% interval.
"""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from joblib import Parallel, cpu_count, delayed
from sklearn.metrics import mutual_info_score

from cbmlib.auditing.case import Blocks, Parts
from cbmlib.auditing.result import Audit
from cbmlib.data.base import MANY_CONCEPTS
from cbmlib.environment import parse_jobs, progress
from cbmlib.measures import Estimate, benign, field_scores
from cbmlib.measures.arrays import pattern_ids
from cbmlib.measures.benign import Sides, Truth
from cbmlib.measures.between_concepts import leaks_from
from cbmlib.measures.columns import basis_of, remainders
from cbmlib.measures.folds import MIN_ROWS

SCORED_ROWS = 2000  # ICL depends on the number of rows, and costs a search for each pair
# Work is counted in rows, and each fit has a fixed cost. A worker must first import PyTorch, so
# workers pay only from about 9 concepts of 1,500 rows on.
FIXED_COST = 2000
LARGE_WORK = 32_000
# Every fit reads all concepts. So beyond `MANY_CONCEPTS`, the more there are, the fewer get one.
MOST_GROUPS_BY_CONCEPTS = 10_000


def with_measures_by_concept(result: Audit, truth: Truth, parts: Parts) -> Audit:
    """Return the `result` with all that the `parts` allow to be measured of each concept."""
    notes = list(result.notes)
    measured = _within_time(truth, parts, notes)
    columns = _by_concept_group(measured.columns, measured)
    if columns:
        leaks = _for_each(list(columns), partial(_leakage, truth, columns), "leakage", truth)
        result = replace(
            result,
            by_concept=leaks,
            between_concepts=_between_concepts(truth, columns, measured),
            scores=_field_scores(truth, measured, notes),
        )
    if parts.aligned and parts.residual is not None:
        result = _with_localization(result, truth, parts, list(measured.concept_groups), notes)
    return replace(result, notes=notes)


def _most_measured(truth: Truth) -> int:
    """Return how many concepts or concept groups may be measured one by one."""
    concepts = len(truth.c.names)
    if concepts <= MANY_CONCEPTS:
        return concepts
    return max(2, MOST_GROUPS_BY_CONCEPTS // concepts)


def _most_telling(states: dict[str, np.ndarray], y: np.ndarray, count: int) -> list[str]:
    """Return the `count` names whose `states` say most about y, each by itself, in their order.

    Many states seem to say something by chance, so what they say of a shuffled y is taken off.
    """
    shuffled = np.random.default_rng(0).permutation(y)

    def information(name: str) -> float:
        return mutual_info_score(states[name], y) - mutual_info_score(states[name], shuffled)

    chosen = set(sorted(states, key=information, reverse=True)[:count])
    return [name for name in states if name in chosen]


def _within_time(truth: Truth, parts: Parts, notes: list[str]) -> Parts:
    """Return the `parts`, or if their groups are too many, those of the most informative groups.

    The choice reads only the true concepts and the label, so it is the same for every model.
    """
    names = list(_by_concept_group(parts.aligned | parts.columns, parts))
    most = _most_measured(truth)
    if len(names) <= most:
        return parts
    notes.append(
        f"With {len(truth.c.names):,} concepts, only {most} of the {len(names):,} concepts or "
        "concept groups were measured one by one, to bound the time. They are those whose true "
        "values say most about the label, each by itself. A leak or a fault in any other is not "
        "listed."
    )
    states = {name: _states_of(truth, parts.concept_groups[name]) for name in names}
    groups = {name: parts.concept_groups[name] for name in _most_telling(states, truth.y, most)}
    members = {member for group in groups.values() for member in group}
    columns = {name: block for name, block in parts.columns.items() if name in members}
    return replace(parts, columns=columns, concept_groups=groups)


def _states_of(truth: Truth, members: list[str]) -> np.ndarray:
    """Return a group's state in each row: a number for each combination of its members' values."""
    return pattern_ids(truth.c.indicators(members).round())


def _by_concept_group(blocks: Blocks, parts: Parts) -> Blocks:
    """Join the `blocks` of each concept group's members. A group that has none is left out."""
    joined = {}
    for group, members in parts.concept_groups.items():
        if present := [blocks[name] for name in members if name in blocks]:
            joined[group] = np.hstack(present)
    return joined


def _for_each(
    names: Sequence[str], measure: Callable[[str], Any], title: str, truth: Truth
) -> dict[str, Any]:
    """Return `measure(name)` by name, on all cores if the names or the rows of `truth` are many.

    The variable CBMLIB_JOBS, if it is set, replaces the number of cores. A progress bar with the
    `title` shows if the work takes long.
    """
    cores = parse_jobs(os.environ.get("CBMLIB_JOBS") or None) or cpu_count()
    is_large = len(names) * (FIXED_COST + len(truth.y)) >= LARGE_WORK
    workers = Parallel(min(cores, len(names)) if is_large else 1, return_as="generator")
    results = workers(delayed(measure)(name) for name in names)
    return dict(zip(names, progress(results, f"audit, {title}", total=len(names)), strict=True))


def _leakage(truth: Truth, columns: Blocks, name: str) -> Estimate:
    """Estimate what the columns of the concept group `name` say of y, beyond the true concepts."""
    return Estimate.of(truth.leakage(columns[name]))


def _between_concepts(
    truth: Truth, columns: Blocks, parts: Parts
) -> dict[str, dict[str, Estimate]]:
    """Return I(c_j; i's columns | c_i) as [i][j], for each concept group i that has `columns`.

    That is what group i's columns say about group j's true state, beyond i's own true state. The
    estimator counts states, so the result is empty if any concept is soft.
    """
    names = list(parts.concept_groups)
    if len(names) < 2 or truth.c.soft:
        return {}
    codes = np.column_stack([_states_of(truth, group) for group in parts.concept_groups.values()])
    folds = truth.folds

    def leaks_of(source: str) -> dict[str, Estimate]:
        # `gains` is (rows, groups), and the margin is half the width of a mean's 95% interval.
        gains = leaks_from(names.index(source), columns[source], codes, folds)
        return {
            target: Estimate.around(by_row.mean(), folds.margin(by_row))
            for target, by_row in zip(names, gains.T, strict=True)
            if target != source
        }

    return _for_each(list(columns), leaks_of, "concept to concept", truth)


def _field_scores(truth: Truth, parts: Parts, notes: list[str]) -> dict[str, float]:
    """Return four leakage scores from other papers in this field of research, by their initials.

    - CTL, concepts-task leakage: what a predicted concept says of the label, above what the true
      concept does.
    - ICL, interconcept leakage: the same excess, for what two concepts say of each other.
    - OIS, the oracle impurity score: how differently a concept's columns and its true value predict
      each concept.
    - NIS, the niche impurity score: how well a concept is predicted from the columns of the
      concepts whose predictions do not correlate with it.

    They are defined for 0/1 concepts, so other concepts and rows with a blank are left out. If
    anything is left out, a sentence is appended to `notes`. If too little remains, the result is
    empty.
    """
    states = truth.c
    seed = truth.folds.seed
    # `codes` (rows, k) numbers each concept's states from 0, and `blank` masks the missing cells.
    has_two_states = np.where(states.blank, 0, states.codes).max(0) == 1
    binary = [
        i
        for i, name in enumerate(states.names)
        if has_two_states[i] and name in parts.columns and name not in states.soft
    ]
    rows = np.flatnonzero(~states.blank[:, binary].any(1))
    rows = np.random.default_rng(seed).permutation(rows)[:SCORED_ROWS]
    # OIS and NIS fit networks. They are scored on the first fold's rows, and fitted on the rest.
    test = ~truth.folds.train[0].numpy()[rows]
    c = states.codes[rows]
    y = truth.y[rows]
    varying = [i for i in binary if len(set(c[test, i])) == len(set(c[~test, i])) == 2]
    if len(varying) < 2 or len(rows) < MIN_ROWS or len(set(y)) < 2:
        notes.append(
            "CTL, ICL, OIS and NIS were not measured. They need two 0/1 concepts that vary, "
            f"and {MIN_ROWS} rows without a blank."
        )
        return {}
    values = {states.names[i]: c[:, i] for i in varying}
    names = _most_telling(values, y, _most_measured(truth))  # a few groups may hold many concepts
    c = np.column_stack([values[name] for name in names])
    if c.shape != states.codes.shape:
        note = (
            f"CTL, ICL, OIS and NIS are from {len(rows):,} rows and {len(names)} concepts. They "
            f"take at most {SCORED_ROWS:,} complete rows, and 0/1 concepts that vary."
        )
        if len(names) < len(varying):
            note += " To bound the time, they read only those that say most about the label."
        notes.append(note)

    # The networks read all of a concept's columns. The `scores` are one number a row for each
    # predicted concept, and are read off its aligned part where it has one.
    blocks = [parts.columns[name][rows] for name in names]
    aligned = [parts.aligned.get(name, parts.columns[name])[rows] for name in names]
    scores = field_scores.scalar_scores(aligned, c)
    return {
        "ctl": field_scores.ctl(scores, c, y, seed),
        "icl": field_scores.icl(scores, c, seed),
        "ois": field_scores.ois(blocks, c, test, seed),
        "nis": field_scores.nis(blocks, scores, c, test=test, seed=seed),
    }


def _with_localization(
    result: Audit, truth: Truth, parts: Parts, groups: list[str], notes: list[str]
) -> Audit:
    """Add localization's sides for each of the concept `groups` that has an aligned part.

    A group is *localized* if what it alone says about the label is found only in its aligned part.
    The left side is what that part says beyond all the rest of the representation. The right side
    is what the group's true value says beyond the other true concepts. Only a left side that falls
    short counts against the model. A caveat may be appended to `notes`.
    """
    residual = parts.residual
    assert residual is not None
    aligned = _by_concept_group(parts.aligned, parts)
    # `is_derived` is a model's own word that it computes the aligned part from the residual, and
    # `takes_truth` says that an intervention puts the true concepts in that part.
    if parts.is_derived or _is_linear_in(residual, np.hstack(list(aligned.values()))):
        note = (
            "The aligned part is computed from the residual. As predicted, localization's left "
            "side is therefore 0 by construction."
        )
        if parts.takes_truth:
            note += " With the true concepts in place, it counts only what the residual has wrong."
        notes.append(note)

    def sides_of(group: str) -> Sides:
        other_groups = [names for other, names in parts.concept_groups.items() if other != group]
        test = benign.localization(
            truth,
            parts.concept_groups[group],
            parts.aligned,
            residual,
            concepts="true" if parts.takes_truth else "predicted",
            only_shortfall=True,
            others=[name for names in other_groups for name in names],
        )
        return test.sides

    tested = [group for group in groups if group in aligned]
    return replace(result, localization=_for_each(tested, sides_of, "localization", truth))


def _is_linear_in(residual: np.ndarray, aligned: np.ndarray) -> bool:
    """Return whether `aligned` is a linear function of a `residual` too narrow to fit anything.

    With as many columns as rows, a residual would fit any `aligned` exactly. So the answer is False
    unless it has over two rows a column.
    """
    if not 0 < residual.shape[1] < len(residual) / 2:
        return False
    # `varies` marks the columns of which a least-squares fit leaves more than rounding error.
    _, varies = remainders(aligned, basis_of(residual))
    return not varies.any()
