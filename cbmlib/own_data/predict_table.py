"""`cbmlib predict`: a trained folder and a table in, a table of explained predictions out."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from cbmlib.data import Images
from cbmlib.errors import CbmlibError
from cbmlib.models import ConceptModel, decompose, load, predict, without_residual
from cbmlib.models.reasons import reasons
from cbmlib.models.residual import has_residual
from cbmlib.own_data.encoding import frozen_features
from cbmlib.own_data.layout import Layout
from cbmlib.own_data.outputs import MODEL
from cbmlib.tables import Table, read_table
from cbmlib.tables.categories import key_of
from cbmlib.tables.names import Header

TOP = 3
CHUNK = 1024  # rows; their contributions are (rows, concepts, classes)


@dataclass(frozen=True, kw_only=True)
class PredictOptions:
    corrections: Sequence[str]  # each NAME=VALUE
    use_concepts: bool
    keep: str | None
    residual: bool
    weights: Path | None
    device: str
    sheet: str | None
    decimal: str | None


def predict_table(
    folder: Path, path: Path, options: PredictOptions
) -> tuple[pd.DataFrame, list[str]]:
    """The predictions, and notes on them."""
    layout, model = Layout.load(folder), load(folder / MODEL, options.device)
    if layout.concept_names != model.spec.concept_names:
        raise CbmlibError(f"The files in {folder} are from different runs. Train again.")
    model = model if options.residual else without_residual(model)
    fixed = dict(_correction(layout, assignment) for assignment in options.corrections)
    wanted = [column.name for column in layout.features] or [layout.image or ""]
    table = read_table(path, wanted, options.sheet, options.decimal)
    given = _corrections(layout, table, fixed, options.use_concepts)
    kept = [table.name(layout.image)] if layout.image else []
    kept += [] if options.keep is None else table.names(options.keep)

    x = layout.inputs(table)
    if isinstance(x, Images) and not model.spec.settings.backbone:
        x = frozen_features(layout, x, options.weights, options.device)
    chunks = [slice(start, start + CHUNK) for start in range(0, len(table), CHUNK)]
    found = pd.concat([_explained(model, layout, x[rows], given[rows]) for rows in chunks])
    own = {"line": table.cells.index}
    for name in dict.fromkeys(kept):
        own[f"input {name}" if name in ("line", *found) else name] = table.text(name).to_numpy()
    if not np.isnan(given).all():  # a leaky model may ignore them
        changed = np.array(model.spec.class_names)[predict(model, x).labels] != found["prediction"]
        table.notes.append(
            f"The corrections changed {changed.sum():,} of {len(table):,} predictions."
        )
    return pd.concat([pd.DataFrame(own), found.reset_index(drop=True)], axis=1), table.notes


def _correction(layout: Layout, assignment: str) -> tuple[str, list[float]]:
    header = Header([column.name for column in layout.concepts])
    if not (found := header.assigned(assignment)):
        raise CbmlibError(
            f"Cannot set {assignment!r}. Give NAME=VALUE with one of the concepts {header.names}."
        )
    column, key = layout.concepts[found[0]], key_of(found[1])
    if not key or key not in column.encodings:
        raise CbmlibError(f"Cannot set {assignment!r}. The value must be {column.choices}.")
    return column.name, column.encodings[key]


def _corrections(
    layout: Layout, table: Table, fixed: dict[str, list[float]], use_concepts: bool
) -> np.ndarray:
    """(rows, k), with NaN where the model's own prediction stands."""
    given, groups = np.full((len(table), len(layout.concept_names)), np.nan), layout.groups
    if use_concepts:
        present = [column for column in layout.concepts if table.header.named(column.name)]
        if not present:
            raise CbmlibError(f"{table.path} has no concept column. Leave --use-concepts out.")
        for column in present:
            given[:, groups[column.name]] = column.read(table)
    for name, values in fixed.items():
        given[:, groups[name]] = values
    return given


def _explained(
    model: ConceptModel, layout: Layout, x: np.ndarray | Images, given: np.ndarray
) -> pd.DataFrame:
    names, corrected = layout.concept_names, ~np.isnan(given)
    corrections = dict(zip(names, given.T, strict=True)) if corrected.any() else None
    seen = predict(model, x, corrections)
    columns = {
        "prediction": np.array(model.spec.class_names, object)[seen.labels],
        "probability": seen.probabilities.max(1),
    }
    for name, values in zip(model.spec.class_names, seen.probabilities.T, strict=True):
        columns[f"class {name}"] = values
    for name, values in zip(
        names, np.where(corrected, given, seen.concept_probabilities).T, strict=True
    ):
        columns[f"concept {name}"] = values

    why = reasons(model, x, corrections)
    by_column = np.column_stack([why.concepts[:, group].sum(1) for group in layout.groups.values()])
    for rank, chosen in enumerate(np.argsort(-np.abs(by_column), 1, "stable")[:, :TOP].T, start=1):
        columns[f"reason {rank}"] = np.array(list(layout.groups), object)[chosen]
        columns[f"{why.kind} {rank}"] = by_column[np.arange(len(chosen)), chosen]
    named = np.zeros(len(given), np.float32)
    if has_residual(model):
        parts = decompose(model, x, corrections)
        named = seen.lead(parts.residual)
        columns |= {"contribution of the residual": named, "residual share": parts.residual_share}
    if why.rest is not None:
        columns["contribution of the rest"] = why.rest - named
    return pd.DataFrame(columns)
