"""The two ways into an audit: from arrays, and from a model with its data."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from cbmlib.auditing.auditor import Auditor
from cbmlib.auditing.case import Case, Parts
from cbmlib.auditing.findings import Estimate
from cbmlib.auditing.page import Audit
from cbmlib.data import ConceptData, Split
from cbmlib.data.base import Raw
from cbmlib.errors import CbmlibError, require_known
from cbmlib.features import frozen_as_for
from cbmlib.interventions import intervention_curve
from cbmlib.interventions.what_ifs import answers
from cbmlib.measures import arrays
from cbmlib.models import RECIPES, ConceptModel, foreign, inference, predict
from cbmlib.models.inputs import encoded
from cbmlib.models.wrapping import ForeignModel, as_concept_model
from cbmlib.scoring import trivial_accuracies, true_concepts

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
    arrays.require_one_order(concepts, labels, representation, groups, features)
    case = Case.of(concepts, labels, representation, groups, features)
    parts = _parts(case, representation, columns, aligned, concept_groups)
    return Auditor(replace(case, parts=parts), estimator, seed).run()


def _parts(
    case: Case,
    representation: Any,
    columns: Members | None,
    aligned: Members | None,
    concept_groups: Members | None,
) -> Parts:
    names, values = list(case.concepts), case.representation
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
    return parts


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
        The rows to audit. The model should not have been trained or chosen on them.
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
    if isinstance(model, ConceptModel) and not model.spec.settings.backbone:
        data = frozen_as_for(data, model.spec.backbone, model.device)
    rows = data[split]
    model = as_concept_model(
        model, data, rows, image_size=image_size, reads_concepts=reads_concepts
    )
    curve = intervention_curve(model, data, split=split, seed=seed)
    groups = {
        name: [data.concept_names[i] for i in own] for name, own in data.all_concept_groups.items()
    }
    if isinstance(model, ForeignModel) and representation:
        values = arrays.as_array("representation", model.read(representation, rows.x))
        layer = getattr(representation, "__qualname__", type(representation).__name__)
        name = getattr(model.function, "__name__", type(model.function).__name__)
        subject = {"model": name, "layer": layer}
    else:
        values, subject = predict(model, rows.x).representation, _subject(model)
    # A last block's activations are too wide to stand for the input.
    has_features = isinstance(rows.x, np.ndarray) and not (data.backbone and data.backbone.is_cut)
    case = Case.of(
        pd.DataFrame(rows.c, columns=data.concept_names),
        rows.y,
        values,
        rows.groups,
        rows.x if has_features else None,
    )
    if not model.is_opaque:
        parts = _parts_of(model, rows, groups)
    else:
        parts = replace(_parts(case, values, columns, aligned, groups), takes_truth=True)
    case = replace(
        case,
        parts=parts if by_concept else Parts(residual=parts.residual),
        class_names=data.class_names,
        what_if=lambda some, sets: answers(model, rows.x[some], rows.c[some], sets)[0],
        subject=subject,
    )
    found = Auditor(case, estimator, seed).run()
    if examples and isinstance(raw, Raw):
        found = found.showing(raw)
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


def _subject(model: ConceptModel) -> dict[str, Any]:
    side = ", and the side units" * bool(model.bottleneck.side)
    return {
        "model": RECIPES[model.spec.recipe].title,
        "lint_weight": model.spec.settings.lint_weight,
        "layer": f"the head's input, which is each concept's representation{side}",
    }


def _parts_of(model: ConceptModel, rows: Split, groups: dict[str, list[str]]) -> Parts:
    own, aligned, residual = inference.columns(model, rows.x, true_concepts(model, rows))
    names, (_, code) = model.spec.concept_names, next(encoded(model, rows[:1].x))
    return Parts(
        dict(zip(names, own.transpose(1, 0, 2), strict=True)) if own.size else {},
        dict(zip(names, aligned.transpose(1, 0, 2), strict=True)),
        residual,
        groups,
        takes_truth=bool(own.size),  # BeyondCBM has no columns that an intervention overwrites
        is_derived=code.aligned is not None and bool(residual.size),
    )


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
