"""A model's predictions for a table's rows, with their reasons and any what-if."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from cbmlib.data import Images
from cbmlib.environment import progress
from cbmlib.interventions import what_if
from cbmlib.models import ConceptModel, decompose, predict
from cbmlib.models.inference import Interventions, as_inputs
from cbmlib.models.reasons import Reasons, reasons, variables_of
from cbmlib.models.residual import has_residual
from cbmlib.tables import Table
from cbmlib.tables.layout import Layout
from cbmlib.tables.table import holds_images

TOP = 3  # reasons for a prediction, and against it
CHUNK = 1024  # rows; their contributions are (rows, concepts, classes)


@dataclass(frozen=True)
class Question:
    """A what-if for every row. `changes` is (rows, k), with NaN where a concept stays as it is."""

    changes: np.ndarray
    answer: str  # "anchored" or "own"
    keep: float


def predictions(
    model: ConceptModel,
    layout: Layout,
    table: Table,
    interventions: np.ndarray,
    keep: str | None = None,
    image_root: Path | None = None,
    question: Question | None = None,
) -> pd.DataFrame:
    """Return the output of `cbmlib predict`, and add what its reader should know to the notes.

    `interventions` is as `Layout.interventions` gives it, and `keep` picks columns to copy.
    """
    copied = [] if keep is None else table.names(keep)
    if layout.image and not holds_images(table[layout.image]):
        copied.insert(0, table.name(layout.image))
    x = as_inputs(model, layout.inputs(table, image_root))
    chunks = [slice(start, start + CHUNK) for start in range(0, len(table), CHUNK)]
    parts = [explained(model, x[rows], interventions[rows]) for rows in progress(chunks, "rows")]
    results = pd.concat(parts, ignore_index=True)
    out_of = f"of {len(table):,} predictions"

    if not np.isnan(interventions).all():  # a leaky model may ignore them
        before = np.array(model.spec.class_names)[predict(model, x).labels]
        changed = (before != results["prediction"]).sum()
        table.notes.append(f"The interventions changed {changed:,} {out_of}.")
    if doubted := (results["doubt"] != "").sum():
        table.notes.append(
            f"Doubt about a concept counts in {doubted:,} {out_of}. The column 'doubt' names the "
            "concept to check."
        )
    if question:
        chances = what_if(
            model,
            x,
            _by_name(model, question.changes) or {},
            known=_by_name(model, interventions),
            answer=question.answer,
            keep=question.keep,
        )
        results["what-if answer"] = question.answer
        results = results.join(_classes(model, chances).add_prefix("what-if "))
        changed = (results["what-if prediction"] != results["prediction"]).sum()
        source = "the model's own" if question.answer == "own" else "the anchored one"
        table.notes.append(f"The what-if changed {changed:,} {out_of}. Its answer is {source}.")

    places = table.places
    for name in dict.fromkeys(copied):
        title = f"input {name}" if name in (*places, *results) else name
        places[title] = table.text(name).to_numpy()
    return pd.concat([places, results], axis=1)


def _by_name(model: ConceptModel, values: np.ndarray) -> Interventions | None:
    """Return the columns of `values` by concept, or None if all are blank."""
    if np.isnan(values).all():
        return None
    return dict(zip(model.spec.concept_names, values.T, strict=True))


def _classes(model: ConceptModel, chances: np.ndarray) -> pd.DataFrame:
    """Return the likeliest class with its probability, and then each class's probability."""
    names = np.array(model.spec.class_names, object)
    likeliest = pd.DataFrame(
        {"prediction": names[chances.argmax(1)], "probability": chances.max(1)}
    )
    return likeliest.join(pd.DataFrame(chances, columns="class " + names))


def explained(
    model: ConceptModel, x: np.ndarray | Images, interventions: np.ndarray
) -> pd.DataFrame:
    """Return each row's classes, concepts and reasons."""
    corrections = _by_name(model, interventions)
    prediction, why = predict(model, x, corrections), reasons(model, x, corrections)
    columns = dict(_classes(model, prediction.probabilities))
    for name, values in zip(model.spec.concept_names, why.concepts.T, strict=True):
        columns[f"concept {name}"] = values
    columns |= _reason_columns(model, why)
    residual = np.zeros(len(x), np.float32)
    if has_residual(model):
        parts = decompose(model, x, corrections)
        residual = prediction.lead(parts.residual)
        columns["contribution of the residual"] = residual
        columns["residual share"] = parts.residual_share
    if why.rest is not None:
        columns["contribution of the rest"] = why.rest - residual
    return pd.DataFrame(columns)


def _reason_columns(model: ConceptModel, why: Reasons) -> dict[str, np.ndarray]:
    """Return the strongest reasons for, those against, and the doubt that counts most."""
    names = np.broadcast_to(np.array(why.variables, object), why.parts.shape)
    states = _state_names(model, why.concepts)
    columns = {}
    for title, prefix, is_listed in (
        ("reason", "", why.is_for),
        ("against", "against ", why.is_against),
    ):
        strength = np.abs(why.parts) * is_listed
        for rank in range(1, min(TOP, len(why.variables)) + 1):
            columns[f"{title} {rank}"] = _at_rank(names, strength, rank)
            columns[f"{prefix}state {rank}"] = _at_rank(states, strength, rank)
            columns[f"{prefix}{why.kind} {rank}"] = _at_rank(why.parts, strength, rank)
    if_confirmed = np.array(model.spec.class_names, object)[why.if_confirmed]
    columns["doubt"] = _at_rank(names, why.doubt, 1)
    columns["doubt state"] = _at_rank(states, why.doubt, 1)
    columns["prediction if confirmed"] = _at_rank(if_confirmed, why.doubt, 1)
    return columns


def _at_rank(values: np.ndarray, strength: np.ndarray, rank: int) -> np.ndarray:
    """Return each row's value at that rank of `strength`, or a blank where the strength is 0."""
    rows, chosen = np.arange(len(values)), np.argsort(-strength, 1, "stable")[:, rank - 1]
    blank = "" if values.dtype == object else np.nan
    return np.where(strength[rows, chosen] > 0, values[rows, chosen], blank)


def _state_names(model: ConceptModel, concepts: np.ndarray) -> np.ndarray:
    """Return the likeliest state of each variable (rows, variables)."""
    states = []
    for name, columns in variables_of(model.spec).items():
        if name in model.spec.categories:
            choices = [model.spec.concept_names[i].removeprefix(f"{name}=") for i in columns]
            states.append(np.array(choices, object)[concepts[:, columns].argmax(1)])
        else:
            states.append(np.where(concepts[:, columns[0]] >= 0.5, "yes", "no").astype(object))
    return np.column_stack(states)
