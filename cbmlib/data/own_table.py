"""A user's table as a dataset: the one route for Python and for the commands."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pandas as pd

from cbmlib.data.base import (
    Backbone,
    ConceptData,
    Raw,
    Split,
    linked,
    places_in_class,
    repeats_of,
)
from cbmlib.data.layout import Layout
from cbmlib.errors import CbmlibError, Note, require_whole
from cbmlib.tables import Table, read_sources
from cbmlib.tables.cells import key_of, ordered, read_classes
from cbmlib.tables.columns import concept_columns, feature_column, labelled, meanings_of
from cbmlib.tables.paths import names_images
from cbmlib.tables.sources import SPLITS, Source, Sources, with_class_concepts
from cbmlib.tables.table import SPLIT_OF_FILE, as_pattern, require_cells

IMAGE_BACKBONE, TEXT_BACKBONE = "resnet18.a1_in1k", "sentence-transformers/all-MiniLM-L6-v2"
MIN_ROWS = 30
SHARES = {"train": 0.65, "val": 0.15, "test": 0.2}
LEFT_OUT = "left out"
FEW_GROUPS = 5
Names = str | Sequence[str]


@dataclass(frozen=True, kw_only=True)
class TableData(ConceptData):
    """A dataset that knows its table."""

    layout: Layout = field(repr=False)
    lines: pd.DataFrame = field(repr=False)  # each row's line and split
    notes: list[str] = field(repr=False)

    def inputs(self, table: Sources, image_root: str | Path | None = None) -> np.ndarray | Raw:
        """The `x` of new rows, for `models.predict`. They are read as this table was."""
        rows = self.layout.new_rows(table)
        x = self.layout.inputs(rows, image_root)
        warn_of(rows.notes)
        return x


def from_table(
    table: Sources,
    label: str | None = None,
    concepts: Names | None = None,
    *,
    features: Names | None = None,
    image: str | None = None,
    text: str | None = None,
    split: str | None = None,
    group: str | None = None,
    join: Source | None = None,
    on: str | None = None,
    class_concepts: Source | None = None,
    image_root: str | Path | None = None,
    blank: str | None = None,
    uncertain: str | None = None,
    backbone: str | None = None,
    image_size: int | None = None,
    weights: str | Path | None = None,
    sheet: str | None = None,
    decimal: str | None = None,
    seed: int = 0,
) -> TableData:
    """Read a dataset as `cbmlib train` does. Each option, such as --image-root, is a parameter.

    Parameters
    ----------
    table : path or data frame; or a list of them, or a dict by split
        A folder stands for its tables, or with `class_concepts` for its images, by class.
    label : str
        The column of classes.
    concepts, features : str or list of str
        Columns, by names or by wildcards such as "c_*".
    image, text : str
        A column of images or of texts, in place of `features`.
    split, group : str, optional
        A column that says train, val or test, and one whose rows stay together, such as a patient.
    join, on : optional
        A second table, and "COLUMN" or "COLUMN=OTHER" if its rows cannot be matched unaided.
    class_concepts : path or data frame, optional
        A matrix with a row of concepts for each class.
    image_root : path, optional
        The folder below which the images lie. The default is the table's.
    blank, uncertain : {"no", "yes", "unknown"}, optional
        What a blank and a -1 mean in a column of yes and no.
    backbone, image_size, weights : optional
        The frozen network for images (of timm) or texts (of Hugging Face), and a state dict for it.
    sheet, decimal : str, optional
        A workbook's sheet, and the decimal mark, where the file leaves them open.
    seed : int
        Fixes the split.

    Returns
    -------
    ConceptData
        Its `notes` say how anything surprising was read, and come as a warning too.
        `inputs(table)` gives the `x` of new rows.

    Examples
    --------
    >>> rows = pd.DataFrame({"mass": range(40), "ripe": ["yes", "no"] * 20, "use": [*"ab"] * 20})
    >>> fruit = from_table(rows, label="use", concepts="ripe", features="mass")
    >>> fruit.concept_names, fruit["train"].x.shape
    (['ripe'], (26, 1))
    """
    require_whole("--seed", seed, 0, 2**32 - 1)
    if image_size is not None:
        require_whole("--image-size", image_size, 8, 2048)
    meanings, concepts, features = (
        meanings_of(blank, uncertain),
        *map(as_pattern, (concepts, features)),
    )
    by_class = class_concepts is not None
    if not by_class and (label is None or concepts is None):
        raise CbmlibError(
            "Name the class's column with --label, and the concepts' with --concepts."
        )
    label = "label" if label is None else as_pattern(label)
    wanted = [name for name in (label, concepts, features, image, text, split, group) if name]
    is_listing = by_class or (join is not None and features is None and text is None)
    rows = read_sources(
        table,
        wanted,
        sheet,
        decimal,
        join=join,
        on=on,
        images=(image or "image") if is_listing else None,
    )
    if class_concepts is not None:
        rows, listed = with_class_concepts(rows, label, class_concepts)
        concepts = concepts or as_pattern(listed)
    if features is None and text is None and image is None:
        image = _image_column(rows)
    reader = _backbone(features, image, text, backbone, image_size, weights, image_root)

    rows, labels = labelled(rows, label, meanings, MIN_ROWS)
    roles = rows.roles(
        label=label, image=image, text=text, split=split, group=group,
        concepts=concepts, features=features,
    )  # fmt: skip
    layout = Layout(
        roles["label"][0],
        concept_columns(rows, roles["concepts"], meanings),
        [feature_column(rows, name) for name in roles["features"]],
        next(iter(roles["image"]), None),
        next(iter(roles["text"]), None),
    )
    data = _dataset(rows, layout, labels, split, group, image_root, seed)
    warn_of(data.notes)
    return replace(data, backbone=reader)


def warn_of(notes: list[str]) -> None:
    if notes:
        warnings.warn("\n".join(notes), Note, stacklevel=3)


def _image_column(table: Table) -> str | None:
    names = filter(None, table.header.spellings())
    found = [name for name in names if names_images(table[name])]
    return found[0] if len(found) == 1 else None


def _backbone(
    features: str | None,
    image: str | None,
    text: str | None,
    name: str | None,
    size: int | None,
    weights: str | Path | None,
    image_root: str | Path | None,
) -> Backbone | None:
    if sum(given is not None for given in (features, image, text)) != 1:
        raise CbmlibError("Give either --features PATTERN, --image COLUMN or --text COLUMN.")
    if image is not None:
        return Backbone(name or IMAGE_BACKBONE, size=size).with_file(weights)
    if size or weights or image_root or (name and text is None):
        raise CbmlibError(
            "--image-size, --image-root and --weights need --image, and --backbone needs --image "
            "or --text. Leave them out."
        )
    return None if text is None else Backbone(name or TEXT_BACKBONE, reads_text=True)


def _dataset(
    table: Table,
    layout: Layout,
    labels: pd.Series,
    split: str | None,
    group: str | None,
    image_root: str | Path | None,
    seed: int,
) -> TableData:
    classes = ordered(labels)
    y, c = (
        pd.Index(classes).get_indexer(labels),
        np.hstack([k.read(table) for k in layout.concepts]),
    )
    groups = np.arange(len(y))
    if group is not None:
        groups = pd.factorize(read_classes(table, group, "a group"))[0]
    names = _given_splits(table, split, groups)
    x = layout.features_with_blanks(table) if layout.features else layout.inputs(table, image_root)
    repeats = repeats_of(x)
    units = linked(groups, repeats)
    if copies := len(y) - len(set(repeats)):
        table.notes.append(
            f"{copies:,} rows repeat the input of another. Repeats stay in one split, and count "
            "as one in intervals."
        )
    elif isinstance(x, np.ndarray) and (apart := len({row.tobytes() for row in x})) < len(x):
        table.notes.append(
            f"The features take only {apart} different combinations, so the test rows have the "
            "inputs of training rows."
        )
    names = split_names(names, y, units, repeats, seed, table.notes)
    if isinstance(x, np.ndarray):
        forced = dict.fromkeys(".,", table.decimal) if table.decimal else {}
        layout = replace(layout.fitted(x[names == "train"]), marks=table.marks | forced)
        x[:, : len(layout.numbers)] -= [column.offset for column in layout.numbers]
        x = layout.filled(x, table.notes)
    rows = Split(x, c, y, units if copies or group is not None else None)
    return TableData(
        table.path.resolve().name,
        {name: rows[names == name] for name in SHARES},
        layout.concept_names,
        classes,
        layout.groups,
        layout=layout,
        lines=table.places.assign(split=names),
        notes=table.notes,
    )


def _given_splits(table: Table, column: str | None, groups: np.ndarray) -> np.ndarray | None:
    """Each row's split, as a column or the name of its file says."""
    if column is not None:
        cells = table.text(column)
        keys, words = cells.map(key_of), SPLITS
        if set(keys) == {"0", "1", "2"} and (keys == "0").mean() > 0.5:  # as CelebA writes them
            words = dict(zip("012", SHARES, strict=True))
            table.notes.append(
                f"Under {cells.name!r}, 0, 1 and 2 were read as train, val and test."
            )
        names = keys.map(words).fillna("").to_numpy(object, copy=True)
        require_cells(names != "", cells, "train, val or test")
    elif SPLIT_OF_FILE in table.cells:
        cells = table.cells[SPLIT_OF_FILE].rename("its file's split")
        if "" in (names := cells.to_numpy(object, copy=True)):
            raise CbmlibError(
                f"Some rows of {cells.index[list(names).index('')][0]} lie in no file or folder "
                "that is named train, val or test, as the others do. Rename it."
            )
    else:
        return None
    _, first, unit = np.unique(groups, return_index=True, return_inverse=True)
    require_cells(names == names[first][unit], cells, "the split of the first row of its group")
    return names


def split_names(
    given: np.ndarray | None,
    y: np.ndarray,
    units: np.ndarray,
    repeats: np.ndarray,
    seed: int,
    notes: list[str],
) -> np.ndarray:
    """Each row's split: as `given`, or at random. No input is ever in two."""
    names = dealt(y, units, SHARES, seed) if given is None else given
    if given is not None:
        if "test" not in names and "val" in names:
            names[names == "val"] = "test"
            notes.append("No row is marked test, so the validation rows served as such.")
        for kept in ("test", "val"):
            names[np.isin(repeats, repeats[names == kept]) & (names != kept)] = LEFT_OUT
        if count := int((names == LEFT_OUT).sum()):
            notes.append(f"{count:,} rows were left out, since a later split has the same input.")
        if "val" not in names and (train := names == "train").any():
            names[train] = dealt(y[train], units[train], {"train": 0.8, "val": 0.2}, seed)
            notes.append("No row is marked val, so a fifth of the training rows served.")
    for name in SHARES:
        if (count := int((names == name).sum())) < 2:
            fix = "Give more rows, in more groups" if given is None else "Mark more"
            apart = len(set(repeats))
            cause = f", of which only {apart:,} differ" * (apart < len(y))
            raise CbmlibError(
                f"{count} rows are too few for the {name} split. {fix}; there are "
                f"{len(y):,}{cause}."
            )
    if len(set(y[names == "train"])) < 2:
        raise CbmlibError("The training rows hold a single class. Give two or more.")
    if set(y[names == "train"]).isdisjoint(y[names == "test"]):
        raise CbmlibError(
            "No test row has a class of the training rows. If the test labels are hidden, leave "
            "those rows out."
        )
    return names


def dealt(y: np.ndarray, units: np.ndarray, shares: dict[str, float], seed: int) -> np.ndarray:
    """Each class's units in the given shares. A class's first unit goes to the first split."""
    _, first, unit = np.unique(units, return_index=True, return_inverse=True)
    strata = y[first]
    if len(first) < len(y):  # a class that leads only a few groups cannot be shared out alone
        strata = np.where(np.bincount(strata)[strata] < FEW_GROUPS, -1, strata)
    position = places_in_class(strata, np.random.default_rng(seed))
    part = np.digitize(position, np.cumsum(list(shares.values()))[:-1])
    return np.array(list(shares), object)[part[unit]]
