"""`cbmlib train`: from a table to a trained model, its scores and its audit."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from cbmlib.auditing import audit_model
from cbmlib.backbones import RESNET18
from cbmlib.data import ConceptData, Images, Split
from cbmlib.device import choose_device
from cbmlib.errors import CbmlibError, require_whole
from cbmlib.models import RECIPES
from cbmlib.own_data.encoding import fingerprint, frozen_features
from cbmlib.own_data.fitting import best_model, candidates
from cbmlib.own_data.layout import Layout, concept_column, feature_columns
from cbmlib.own_data.roles import assign
from cbmlib.own_data.run import Run
from cbmlib.own_data.splits import SHARES, split_names
from cbmlib.tables import Table, read_table
from cbmlib.tables.categories import ordered, read_classes, read_labels

MIN_ROWS = 30
MAX_CONCEPTS = 2000
IMAGE_SIZE = 224


@dataclass(frozen=True, kw_only=True)
class TrainOptions:
    label: str
    concepts: str
    features: str | None
    image: str | None
    split: str | None
    group: str | None
    model: str
    settings: Sequence[str]
    backbone: str | None
    image_size: int | None
    weights: Path | None
    by_concept: bool
    seed: int
    device: str
    sheet: str | None
    decimal: str | None

    def __post_init__(self) -> None:
        if (self.features is None) == (self.image is None):
            raise CbmlibError("Give either --features PATTERN or --image COLUMN.")
        if self.image is None and (self.backbone or self.image_size or self.weights):
            raise CbmlibError(
                "--backbone, --image-size and --weights need --image. Leave them out."
            )
        if self.image_size is not None:
            require_whole("--image-size", self.image_size, 8, 2048)
        require_whole("--seed", self.seed, 0, 2**32 - 1)
        choose_device(self.device)


def train_table(path: Path, options: TrainOptions) -> Run:
    size = options.image_size or IMAGE_SIZE
    tried = candidates(options.model, options.settings, None if options.image is None else size)
    wanted = [options.label, options.concepts, options.features or options.image or ""]
    table = read_table(path, wanted, options.sheet, options.decimal)
    layout = _layout(table, options, size)
    y, classes = _labels(table, layout.label)
    groups = None
    if options.group is not None:
        groups = pd.factorize(read_classes(table, options.group, "a group"))[0]
    names = split_names(table, options.split, y, groups, options.seed)
    c, x = np.hstack([column.read(table) for column in layout.concepts]), layout.inputs(table)
    if isinstance(x, Images) and not tried[0].backbone:
        x = frozen_features(layout, x, options.weights, options.device)
    rows = Split(x, c, y, groups)
    splits = {name: rows[names == name] for name in SHARES}
    data = ConceptData(path.name, splits, layout.concept_names, classes, layout.groups)

    model = best_model(options.model, data, tried, options.seed, options.device, options.weights)
    blanks = sum(int(np.isnan(c[:, group[0]]).sum()) for group in layout.groups.values())
    notes = list(table.notes)
    if blanks:
        notes.append(f"{blanks:,} concept values are blank, and are left out of losses and scores.")
    if unseen := sorted(set(y) - set(splits["train"].y)):
        notes.append(f"No training row has the classes {[classes[i] for i in unseen[:10]]}.")
    if not RECIPES[model.spec.recipe].learns_concepts:
        notes.append("This model learns no concepts. Its first units stand in for them.")
    try:
        found = audit_model(model, data, by_concept=options.by_concept, seed=options.seed)
    except CbmlibError as error:  # too few test rows must not cost the model
        found = None
        notes.append(f"Leakage was not measured on the test rows: {error}")
    assigned = pd.DataFrame({"line": table.cells.index, "split": names})
    return Run(model, layout, data, assigned, found, options.seed, blanks, notes)


def _layout(table: Table, options: TrainOptions, size: int) -> Layout:
    roles = assign(
        table,
        {role: getattr(options, role) for role in ("label", "image", "split", "group")},
        {"concepts": options.concepts, "features": options.features},
    )
    if len(table) < MIN_ROWS:
        raise CbmlibError(f"{len(table)} rows are too few to train on. Give {MIN_ROWS} or more.")
    layout = Layout(
        label=roles["label"][0],
        concepts=[concept_column(table, name) for name in roles["concepts"]],
        features=feature_columns(table, roles["features"]),
        image=next(iter(roles["image"]), None),
        backbone=options.backbone or RESNET18,
        image_size=size,
        weights=fingerprint(options.weights),
    )
    if len(layout.concept_names) > MAX_CONCEPTS:
        raise CbmlibError(f"There are over {MAX_CONCEPTS:,} concepts and categories. Choose fewer.")
    return layout


def _labels(table: Table, name: str) -> tuple[np.ndarray, list[str]]:
    labels = read_labels(table, name)
    classes = ordered(labels)
    if len(classes) < 2:
        raise CbmlibError(f"The label {name!r} holds a single class. Give two or more.")
    if len(labels) < 3 * len(classes):
        raise CbmlibError(
            f"{len(labels):,} rows are too few for the {len(classes):,} classes of {name!r}. "
            "Give 3 or more rows a class, and check that the label is not a measurement."
        )
    return pd.Index(classes).get_indexer(labels), classes
