"""A model's predictions for a table's rows, with their reasons."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd

from cbmlib.data import Images
from cbmlib.data.layout import Layout
from cbmlib.environment import progress
from cbmlib.models import ConceptModel, decompose, predict
from cbmlib.models.chain_cbm import ChainCBM
from cbmlib.models.inference import as_inputs, reasons
from cbmlib.models.residual import has_residual
from cbmlib.tables import Table
from cbmlib.tables.table import holds_images

TOP = 3  # reasons for a prediction
CHUNK = 1024  # rows; their contributions are (rows, concepts, classes)


def predictions(
    model: ConceptModel,
    layout: Layout,
    table: Table,
    given: np.ndarray,
    keep: str | None = None,
    image_root: Path | None = None,
    asking: Callable[..., np.ndarray] | None = None,
) -> pd.DataFrame:
    """`given` is as `Layout.interventions` gives it, and `keep` picks columns to copy.

    `asking` is a `what_if` that lacks only its model, its `x` and what is `known`.
    """
    kept = [] if keep is None else table.names(keep)
    if layout.image and not holds_images(table[layout.image]):
        kept.insert(0, table.name(layout.image))
    x = as_inputs(model, layout.inputs(table, image_root))
    chunks = [slice(start, start + CHUNK) for start in range(0, len(given), CHUNK)]
    parts = [_explained(model, layout, x[rows], given[rows]) for rows in progress(chunks, "rows")]
    found = pd.concat(parts, ignore_index=True)
    if not np.isnan(given).all():  # a leaky model may ignore them
        before = np.array(model.spec.class_names)[predict(model, x).labels]
        changed = (before != found["prediction"]).sum()
        table.notes.append(f"The interventions changed {changed:,} of {len(table):,} predictions.")
    if asking:
        known = dict(zip(layout.concept_names, given.T, strict=True))
        chances = asking(model, x, known=None if np.isnan(given).all() else known)
        found = found.join(_answers(model, chances).add_prefix("what-if "))
        changed = (found["what-if prediction"] != found["prediction"]).sum()
        table.notes.append(f"The what-if changed {changed:,} of {len(table):,} predictions.")
    own = table.places
    for name in dict.fromkeys(kept):
        own[f"input {name}" if name in (*own, *found) else name] = table.text(name).to_numpy()
    return pd.concat([own, found], axis=1)


def _answers(model: ConceptModel, chances: np.ndarray) -> pd.DataFrame:
    names = np.array(model.spec.class_names, object)
    likeliest = pd.DataFrame(
        {"prediction": names[chances.argmax(1)], "probability": chances.max(1)}
    )
    return likeliest.join(pd.DataFrame(chances, columns="class " + names))


def _explained(
    model: ConceptModel, layout: Layout, x: np.ndarray | Images, given: np.ndarray
) -> pd.DataFrame:
    names, intervened, groups = layout.concept_names, ~np.isnan(given), layout.groups
    interventions = dict(zip(names, given.T, strict=True)) if intervened.any() else None
    seen, rows = predict(model, x, interventions), np.arange(len(given))
    columns = dict(_answers(model, seen.probabilities))
    updates = isinstance(model, ChainCBM)  # its other concepts too, after an intervention
    own = seen.representation[:, : len(names)] if updates else seen.concept_probabilities
    concepts = np.where(intervened, given, own)
    for name, values in zip(names, concepts.T, strict=True):
        columns[f"concept {name}"] = values

    def state(name: str, group: list[int]) -> np.ndarray:
        if names[group[0]] == name:
            return np.where(concepts[:, group[0]] >= 0.5, "yes", "no")
        states = [names[column].removeprefix(f"{name}=") for column in group]
        return np.array(states)[concepts[:, group].argmax(1)]

    why = reasons(model, x, interventions)
    parts = np.column_stack([why.concepts[:, group].sum(1) for group in groups.values()])
    states = np.column_stack([*map(state, groups, groups.values())])
    for rank, chosen in enumerate(np.argsort(-np.abs(parts), 1, "stable")[:, :TOP].T, start=1):
        columns[f"reason {rank}"] = np.array(list(groups), object)[chosen]
        columns[f"state {rank}"] = states[rows, chosen].astype(object)
        columns[f"{why.kind} {rank}"] = parts[rows, chosen]
    named = np.zeros(len(given), np.float32)
    if has_residual(model):
        split = decompose(model, x, interventions)
        named = seen.lead(split.residual)
        columns |= {"contribution of the residual": named, "residual share": split.residual_share}
    if why.rest is not None:
        columns["contribution of the rest"] = why.rest - named
    return pd.DataFrame(columns)
