"""A model's predictions for a table's rows, with their reasons and any what-if.

A variable is a yes/no concept, or a category with all its states. `model.spec.variables` maps each
one's name to its columns among the k concepts. To confirm a variable is to intervene with its
likeliest state. The lead is the predicted class's logit less the runner-up's.
"""

import numpy as np
import pandas as pd

from cbmlib.data.base import Raw
from cbmlib.environment import progress
from cbmlib.interventions.what_ifs import Answer
from cbmlib.models import ConceptModel, predict
from cbmlib.models.inference import is_sum_of_terms
from cbmlib.models.inputs import Inputs, by_name, states_of
from cbmlib.models.reasons import Reasons, reasons
from cbmlib.models.residual import has_residual, residual_and_share
from cbmlib.novelty import ONE_IN
from cbmlib.tables import Table
from cbmlib.tables.layout import Layout
from cbmlib.tables.table import holds_images

TOP = 3  # reasons for a prediction, and against it
CHUNK = 1024  # rows that are explained at once


def predictions(
    model: ConceptModel, x: np.ndarray | Raw, interventions: np.ndarray, notes: list[str]
) -> pd.DataFrame:
    """Return each row's explained prediction, and add what its reader should know to `notes`.

    `interventions` is (rows, k), with NaN where a concept is left as the model predicts it.
    """
    chunks = [slice(start, start + CHUNK) for start in range(0, len(x), CHUNK)]
    parts = [explained(model, x[rows], interventions[rows]) for rows in progress(chunks, "rows")]
    results = pd.concat(parts, ignore_index=True)
    out_of = f"of {len(x):,} predictions"
    if not np.isnan(interventions).all():  # a leaky model may ignore them
        unaided = np.array(model.spec.class_names)[predict(model, x).labels]
        changed = (unaided != results["prediction"]).sum()
        notes.append(f"The interventions changed {changed:,} {out_of}.")
    doubted = (results["doubt"] != "").sum()
    if doubted:
        notes.append(
            f"Doubt about a concept counts in {doubted:,} {out_of}. The column 'doubt' names "
            "that concept."
        )
    return results


def with_novelty(results: pd.DataFrame, scores: np.ndarray, notes: list[str]) -> pd.DataFrame:
    """Return the predictions with each row's novelty and its mark, and count those in `notes`."""
    is_marked = scores > 1
    notes.append(
        f"{is_marked.sum():,} of {len(scores):,} inputs are marked 'unlike training'. About "
        f"{1 / ONE_IN:.0%} of ordinary ones are."
    )
    marks = np.where(is_marked, "yes", "no")
    return results.assign(**{"unlike training": marks, "novelty": scores.astype(np.float32)})


def with_what_if(
    results: pd.DataFrame, model: ConceptModel, chances: Answer, notes: list[str]
) -> pd.DataFrame:
    """Return the predictions with columns for a what-if, and add how many it changed to `notes`."""
    answers = _classes(model, np.asarray(chances))
    answers.insert(0, "answer", chances.answer)
    changed = (answers["prediction"] != results["prediction"]).sum()
    source = "the model's own" if chances.answer == "own" else "the anchored one"
    notes.append(
        f"The what-if changed {changed:,} of {len(results):,} predictions. Its answer is {source}."
    )
    return results.join(answers.add_prefix("what-if "))


def with_places(results: pd.DataFrame, table: Table, copied: list[str]) -> pd.DataFrame:
    """Return the results behind each row's place in the table, and the table's columns `copied`."""
    places = table.places
    for name in dict.fromkeys(copied):
        title = f"input {name}" if name in (*places, *results) else name
        places[title] = table.text(name).to_numpy()
    return pd.concat([places, results], axis=1)


def copied_columns(table: Table, layout: Layout, pattern: str | None) -> list[str]:
    """Return the names of any column of image paths, and of the columns that `pattern` picks."""
    names = [] if pattern is None else table.names(pattern)
    if layout.image and not holds_images(table[layout.image]):
        return [table.name(layout.image), *names]
    return names


def explained(model: ConceptModel, x: Inputs, interventions: np.ndarray) -> pd.DataFrame:
    """Return each row's classes, concepts and reasons, after `interventions` (rows, k) or NaN."""
    named_interventions = by_name(model.spec, interventions)
    prediction = predict(model, x, named_interventions)
    why = reasons(model, x, named_interventions)
    columns = dict(_classes(model, prediction.probabilities))
    for name, values in zip(model.spec.concept_names, why.concepts.T, strict=True):
        columns[f"concept {name}"] = values
    columns |= _reason_columns(model, why)
    rest = why.rest
    if has_residual(model):
        residual, share = residual_and_share(model, x, named_interventions)
        of_residual = prediction.lead(residual)
        columns["contribution of the residual"] = of_residual
        columns["residual share"] = share
        rest = rest - of_residual
    if is_sum_of_terms(model):
        columns["contribution of the rest"] = rest
    return pd.DataFrame(columns)


def _classes(model: ConceptModel, chances: np.ndarray) -> pd.DataFrame:
    """Return the likeliest class with its probability, and then each class's probability.

    `chances` holds the probabilities, of shape (rows, classes).
    """
    names = np.array(model.spec.class_names, object)
    likeliest = {"prediction": names[chances.argmax(1)], "probability": chances.max(1)}
    return pd.DataFrame(likeliest).join(pd.DataFrame(chances, columns="class " + names))


def _reason_columns(model: ConceptModel, why: Reasons) -> dict[str, np.ndarray]:
    """Return the output's columns on the strongest reasons for and against, and on doubt.

    These arrays of `why` are (rows, variables):

    - `parts` says how much a variable helps the predicted class. Where the logits are a sum of
      terms, that is its contribution to the lead. Otherwise it is its effect: the class's
      probability with the variable's likeliest state set, less that with the next likeliest.
    - `is_for` and `is_against` mark the variables that help or harm, and still do once confirmed.
    - `doubt` is the lead that confirming would cost, where that would change the prediction or turn
      help into harm. Elsewhere it is 0.
    - `if_confirmed` is the class that is predicted once the variable is confirmed.
    """
    variables = list(model.spec.variables)
    names = np.broadcast_to(np.array(variables, object), why.parts.shape)
    kind = "contribution" if is_sum_of_terms(model) else "effect"
    states = _state_names(model, why.concepts)
    columns = {}
    for title, prefix, is_listed in (
        ("reason", "", why.is_for),
        ("against", "against ", why.is_against),
    ):
        strength = np.abs(why.parts) * is_listed
        for rank in range(1, min(TOP, len(variables)) + 1):
            columns[f"{title} {rank}"] = _at_rank(names, strength, rank)
            columns[f"{prefix}state {rank}"] = _at_rank(states, strength, rank)
            columns[f"{prefix}{kind} {rank}"] = _at_rank(why.parts, strength, rank)
    if_confirmed = np.array(model.spec.class_names, object)[why.if_confirmed]
    columns["doubt"] = _at_rank(names, why.doubt, rank=1)
    columns["doubt state"] = _at_rank(states, why.doubt, rank=1)
    columns["prediction if confirmed"] = _at_rank(if_confirmed, why.doubt, rank=1)
    return columns


def _at_rank(values: np.ndarray, strength: np.ndarray, rank: int) -> np.ndarray:
    """Return each row's value of the strongest variable (rank 1), the second strongest, and so on.

    `values` and `strength` are (rows, variables). Where that strength is 0, the value is a blank.
    """
    rows = np.arange(len(values))
    chosen = np.argsort(-strength, 1, "stable")[:, rank - 1]
    blank = "" if values.dtype == object else np.nan
    return np.where(strength[rows, chosen] > 0, values[rows, chosen], blank)


def _state_names(model: ConceptModel, concepts: np.ndarray) -> np.ndarray:
    """Name the likeliest state of each variable, in an array of shape (rows, variables).

    `concepts` (rows, k) holds the probabilities, with a column for each state of a category.
    `states_of` lists a category's states, or "no" and "yes" for a single concept.
    """
    states = []
    for name, columns in model.spec.variables.items():
        chances = concepts[:, columns]
        likeliest = chances.argmax(1) if len(columns) > 1 else (chances[:, 0] >= 0.5).astype(int)
        states.append(np.array(states_of(model.spec, name, columns), object)[likeliest])
    return np.column_stack(states)
