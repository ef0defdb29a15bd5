"""The two ways into an audit: from arrays, and from a model with its data.

The *representation* is what a model's head, its final classifier, reads. Both ways cut it into
`Parts`:

- `columns` maps each concept's name to all the columns that belong to it.
- `aligned` maps it to its *aligned* part, which an intervention overwrites.
- `residual` holds all that interventions leave alone, or is None if that is unknown.
- `concept_groups` names the lists of concepts that are measured as one.
- `takes_truth` says that an intervention puts the true concepts in the aligned part.
- `is_derived` says that the model computes its aligned part from its residual.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from cbmlib.auditing import agreement
from cbmlib.auditing.auditor import run_audit
from cbmlib.auditing.candidate_cells import (
    candidate_frame,
    pandas_parts,
    require_no_label,
    require_unshuffled,
)
from cbmlib.auditing.case import Case, Parts, Subject
from cbmlib.auditing.performance import performance_of, performance_of_prediction, with_concepts
from cbmlib.auditing.probabilities import by_class
from cbmlib.auditing.result import Audit
from cbmlib.auditing.unseen import require_unseen
from cbmlib.data import ConceptData, Split
from cbmlib.data.base import Raw, require_few_classes
from cbmlib.errors import CbmlibError, require_known
from cbmlib.interventions import intervention_curve
from cbmlib.interventions.curves import MOST_POINTS
from cbmlib.interventions.what_ifs import answers
from cbmlib.measures import Estimate, arrays
from cbmlib.models import RECIPES, ConceptModel, foreign, inference, predict
from cbmlib.models.inputs import encoded
from cbmlib.models.wrapping import ForeignModel, as_concept_model, prepared_for
from cbmlib.scoring import trivial_accuracies, true_concepts
from cbmlib.tables.dataset import TableData
from cbmlib.training.anchoring import fit_rule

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
    probabilities: Any = None,
    candidates: Any = None,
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
    probabilities : array (rows, classes), optional
        The model's predictions, in the order of the sorted labels, or in a data frame whose column
        names end in the classes. Adds whether it beats guessing, its recalls and its calibration.
    candidates : data frame, or dict of columns, optional
        Numbers or categories that are not concepts and might explain a leak: attributes that could
        be annotated, or nuisances such as the hospital. They may be blank in all but 100 rows.
    estimator : str
        "nested", or the published "predictor" or "matrix", for the amount. The finding always rests
        on the first.
    seed : int
        Fixes the folds and the fits.

    Returns
    -------
    Audit

    Examples
    --------
    >>> c, y = np.random.default_rng(0).integers(2, size=(2, 200))
    >>> audit(c, y, representation=c).finding
    'none'
    >>> audit(c, y, representation=np.column_stack([c, y])).finding
    'found'
    """
    arrays.require_one_order(
        concepts, labels, representation, groups, features, probabilities, *pandas_parts(candidates)
    )
    arrays.require_one_order(*pandas_parts(candidates))
    case = Case(
        concepts, labels, representation, groups=groups, features=features, candidates=candidates
    )
    require_no_label(case.candidates, case.y)
    parts = _declared_parts(
        case, representation, columns=columns, aligned=aligned, concept_groups=concept_groups
    )
    performance = None
    subject = Subject(input_names=tuple(map(str, getattr(features, "columns", ()))))
    if probabilities is not None:
        probabilities, true_columns, class_names = by_class(probabilities, case.labels)
        performance = performance_of(probabilities, true_columns, class_names, case.groups)
        subject = replace(subject, probabilities=case.by_class(probabilities, true_columns))
    return run_audit(case, parts, subject, estimator=estimator, seed=seed, performance=performance)


def audit_model(
    model: ConceptModel | foreign.Model,
    data: ConceptData,
    *,
    representation: Callable[[Any], Any] | None = None,
    columns: Members | None = None,
    aligned: Members | None = None,
    image_size: int | None = None,
    reads_concepts: bool = True,
    split: str = "test",
    candidates: Any = None,
    by_concept: bool = True,
    examples: bool = False,
    estimator: str = "nested",
    seed: int = 0,
) -> Audit:
    """Run all of `audit` on a model, draw its intervention curve, and ask it what-ifs.

    Parameters
    ----------
    model : ConceptModel, or any callable `model(x, concepts, mask)` as for `intervention_curve`
    data : ConceptData
    representation : callable
        For your own model: from `x` to what its head reads, (rows, columns) or (rows, k, m).
    columns, aligned : optional
        For your own model: as for `audit`.
    image_size, reads_concepts : optional
        For your own model: as for `intervention_curve`.
    split : str
        The rows to audit. The model should not have been chosen on them. It is an error if they
        are its training rows, or if many are copies of those.
    candidates : data frame, or dict of columns, optional
        As for `audit`, with a row for each row of the split. By default they are those that were
        named to `from_table`.
    by_concept : bool
        False skips the slow measures, which are made for each concept.
    examples : bool
        True copies the texts or images of up to eight rows that the leak decides into the HTML
        page. Without it, the page only says which rows they are.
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
    if is_ours and (columns or aligned):
        raise CbmlibError("A cbmlib model knows its own columns. Leave columns and aligned out.")
    raw = data[require_known("split", split, data.splits)].x
    require_few_classes(len(data.class_names))
    caveats = require_unseen(data, split)
    candidates = _checked_candidates(candidates, data, split)
    input_columns = data.layout.features if isinstance(data, TableData) else []
    if isinstance(model, ConceptModel):
        data = prepared_for(model, data)
    rows = data[split]
    model = as_concept_model(
        model, data, rows, image_size=image_size, reads_concepts=reads_concepts
    )
    curve = intervention_curve(model, data, split=split, seed=seed)
    prediction = predict(model, rows.x)
    performance = performance_of_prediction(prediction, model, data, split)

    if isinstance(model, ForeignModel) and representation:
        values = arrays.as_array("representation", model.read(representation, rows.x))
        case = _case_of(data, rows, values, candidates)
        parts = _declared_parts(
            case, values, columns=columns, aligned=aligned, concept_groups=_concept_groups(data)
        )
        parts = replace(parts, takes_truth=True)
        if (chances := _concept_chances(parts, data.concept_names)) is not None:
            performance = with_concepts(performance, chances, data, split)
        subject = _subject_of_users_model(model, representation)
    else:
        case = _case_of(data, rows, prediction.representation, candidates)
        parts = _parts_of_our_model(model, data, rows, prediction)
        subject = _subject_of_our_model(model)
    if not by_concept:
        parts = Parts(residual=parts.residual, chances=parts.chances)

    def what_if(chosen: np.ndarray, sets: np.ndarray) -> np.ndarray:
        return answers(model, rows.x[chosen], rows.c[chosen], sets)[0]

    subject = replace(
        subject,
        class_names=data.class_names,
        input_names=tuple(column.name for column in input_columns),
        what_if=what_if,
        probabilities=case.by_class(prediction.probabilities, rows.y),
    )
    rule = model.anchor.rule if model.anchor else fit_rule(data, seed)
    agreements = agreement.by_concept(what_if, rows, rule, data.all_concept_groups, seed)
    result = run_audit(
        case,
        parts,
        subject,
        estimator=estimator,
        seed=seed,
        performance=performance,
        what_if_by_concept=agreements,
    )
    result = result.asked_through("cbmlib model" if is_ours else "own model")
    if examples and isinstance(raw, Raw):
        result = result.showing(raw)
    trivial = trivial_accuracies(data["train"], rows)
    baselines = {
        name: Estimate.of(trivial[name]["task_accuracy"]) for name in ("majority", "concepts-only")
    }
    points = [Estimate.of(point) for point in curve.points]
    if curve.is_thinned:
        caveats.append(
            "To bound the time, the intervention curve was measured at its ends and at "
            f"{MOST_POINTS} points between them. Each other point repeats the nearest of those."
        )
    return replace(result, curve=points, baselines=baselines, notes=caveats + result.notes)


def _checked_candidates(candidates: Any, data: ConceptData, split: str) -> Any:
    """Return the user's candidates once they are checked, or else any that the table has."""
    if candidates is None:
        return data.candidates.get(split) if isinstance(data, TableData) else None
    require_unshuffled(candidates)
    arrays.require_one_order(*pandas_parts(candidates))
    require_no_label(candidate_frame(candidates, len(data[split]), concepts=()), data[split].y)
    return candidates


def _case_of(data: ConceptData, rows: Split, representation: np.ndarray, candidates: Any) -> Case:
    """Return the case of one split of the data, whose inputs are its features if they can be."""
    concepts = pd.DataFrame(rows.c, columns=data.concept_names)
    # A last block's activations are too wide to stand for the input.
    features = None if isinstance(rows.x, Raw) or data.holds_activations else rows.x
    return Case(
        concepts,
        rows.y,
        representation,
        groups=rows.groups,
        features=features,
        candidates=candidates,
    )


def _concept_groups(data: ConceptData) -> dict[str, list[str]]:
    """Return the names of the concepts in each of the data's concept groups."""
    return {
        group: [data.concept_names[i] for i in members]
        for group, members in data.all_concept_groups.items()
    }


def _concept_chances(parts: Parts, names: list[str]) -> np.ndarray | None:
    """Return a user's model's concept probabilities (rows, k), if its aligned columns are those.

    They are if each of the concepts `names` has one, and all lie from 0 to 1.
    """
    if any(name not in parts.aligned for name in names):
        return None
    columns = np.hstack([parts.aligned[name] for name in names])
    are_chances = columns.shape[1] == len(names) and 0 <= columns.min() <= columns.max() <= 1
    return columns if are_chances else None


def _subject_of_users_model(model: ForeignModel, representation: Callable[[Any], Any]) -> Subject:
    """Return what a report says of a user's model: the names of its two functions."""
    return Subject(
        name=getattr(model.function, "__name__", type(model.function).__name__),
        layer=getattr(representation, "__qualname__", type(representation).__name__),
    )


def _subject_of_our_model(model: ConceptModel) -> Subject:
    """Return what a report says of a cbmlib model: its title, the audited layer and any L_int.

    A *recipe* is a kind of model, such as "cem". *Side units* are inputs of the head that belong to
    no concept. L_int is the task loss with every concept set to its true value, and `lint_weight`
    is its weight in training.
    """
    layer = "the head's input, which is each concept's representation"
    return Subject(
        name=RECIPES[model.spec.recipe].title,
        layer=f"{layer}, and the side units" if model.bottleneck.side else layer,
        lint_weight=model.spec.settings.lint_weight,
    )


def _parts_of_our_model(
    model: ConceptModel, data: ConceptData, rows: Split, prediction: inference.Prediction
) -> Parts:
    """Ask a cbmlib model for each concept's columns, its aligned part and its residual."""
    # The first two are (rows, k, any), and the residual is (rows, any). The true concepts matter
    # only to a model that centres its residual on them.
    by_concept, aligned, residual = inference.columns(model, rows.x, true_concepts(model, rows))
    has_columns = by_concept.size > 0  # BeyondCBM has none that an intervention overwrites
    names = model.spec.concept_names
    # A `code` is the bottleneck's output, and one row shows its form. If it names an `aligned` part
    # beside a residual, the model computes the first from the second, as a concept embedding model
    # computes a concept's probability from its two embeddings.
    _, code = next(encoded(model, rows[:1].x))
    chances = prediction.concept_probabilities.T[..., None]  # (k, rows, 1)
    return Parts(
        columns={name: by_concept[:, i] for i, name in enumerate(names) if has_columns},
        aligned={name: aligned[:, i] for i, name in enumerate(names)},
        chances=dict(zip(data.concept_names, chances, strict=True)),
        residual=residual,
        concept_groups=_concept_groups(data),
        takes_truth=has_columns,
        is_derived=code.aligned is not None and residual.size > 0,
    )


def _declared_parts(
    case: Case,
    representation: Any,
    *,
    columns: Members | None,
    aligned: Members | None,
    concept_groups: Members | None,
) -> Parts:
    """Cut the representation into the parts that a user has declared, by names or by positions.

    `case.representation` is already checked and flattened to (rows, columns). The `representation`
    as it was given supplies only its shape and column names, which are r0, r1 and so on unless it
    is a data frame. A concept that is only in `aligned` has those columns as all its columns.
    """
    names = case.states.names
    values = case.representation
    column_names = arrays.column_names(representation, "r", values.shape[1])
    shape = arrays.as_array("representation", representation).shape
    if columns is None and shape[1:-1] == (len(names),):  # it came as (rows, k, columns a concept)
        columns = dict(enumerate(np.arange(values.shape[1]).reshape(len(names), -1)))

    def by_name(argument: str, declared: Members | None) -> dict[str, list[int]]:
        by_key = _positions(argument, declared, "column", column_names)
        return {names[_position("concept", key, names)]: by_key[key] for key in by_key}

    columns_at = by_name("columns", columns)
    aligned_at = by_name("aligned", aligned)
    all_aligned = [position for positions in aligned_at.values() for position in positions]
    if len(set(all_aligned)) < len(all_aligned):
        raise CbmlibError("aligned lists a column twice. Give each to one concept.")
    return Parts(
        columns={name: values[:, at] for name, at in (aligned_at | columns_at).items()},
        aligned={name: values[:, at] for name, at in aligned_at.items()},
        residual=np.delete(values, all_aligned, axis=1) if all_aligned else None,
        concept_groups=_all_concept_groups(concept_groups, names),
    )


def _all_concept_groups(declared: Members | None, names: list[str]) -> dict[str, list[str]]:
    """Return the `declared` concept groups, then a group for each concept that is in none.

    `names` are all the concepts' names, and each group becomes a list of some of them.
    """
    concept_groups = {
        str(group): [names[i] for i in members]
        for group, members in _positions("concept_groups", declared, "concept", names).items()
    }
    grouped = {name for members in concept_groups.values() for name in members}
    for name in names:
        if name in grouped:
            continue
        if name in concept_groups:
            raise CbmlibError(f"The group {name!r} has the name of another concept. Rename it.")
        concept_groups[name] = [name]
    return concept_groups


def _positions(
    argument: str, declared: Members | None, kind: str, names: list[str]
) -> dict[Any, list[int]]:
    """Turn each value of a user's dict into positions among the `names` of some `kind` of thing.

    A value is a name or a position, a list or array of those, or a slice.

    `argument` is the name under which the user passed the dict, and `kind` is "column" or
    "concept". Both only word the errors. None counts as an empty dict.
    """
    if not isinstance(declared, Mapping | None):
        raise CbmlibError(f"{argument} must be a dict, such as {{'red': [0, 1], 'round': [2, 3]}}.")
    positions = {}
    for key, members in (declared or {}).items():
        if isinstance(members, slice):
            members = range(len(names))[members]
        elif hasattr(members, "tolist"):
            members = members.tolist()
        if isinstance(members, str) or not isinstance(members, Iterable):
            members = [members]
        positions[key] = [_position(kind, member, names) for member in members]
        if not positions[key]:
            raise CbmlibError(
                f"{argument} lists no {kind} for {key!r}. Give some, or leave it out."
            )
    return positions


def _position(kind: str, item: Any, names: list[str]) -> int:
    """Return the position of `item`, which is one of the `names` or is a position already.

    Anything else raises an error, which calls the item a `kind`, such as "column" or "concept".
    """
    if isinstance(item, Integral) and not isinstance(item, bool):
        if not 0 <= int(item) < len(names):
            raise CbmlibError(f"There is no {kind} {item}. Count from 0 to {len(names) - 1}.")
        return int(item)
    require_known(kind, item, names)  # raises for any other item, and suggests the nearest name
    return names.index(item)
