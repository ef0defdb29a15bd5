"""A user's table as a dataset: the one route for Python and for the commands."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pandas as pd

from cbmlib.data.backbone import IMAGE_BACKBONE, TEXT_BACKBONE, Backbone
from cbmlib.data.base import ConceptData, Raw, Split, require_few_classes
from cbmlib.errors import CbmlibError, Note, require_whole
from cbmlib.tables.candidates import read_candidates
from cbmlib.tables.cells import ordered
from cbmlib.tables.class_concepts import with_class_concepts
from cbmlib.tables.column_names import as_pattern
from cbmlib.tables.columns import concept_columns, feature_column, meanings_of
from cbmlib.tables.labels import labelled
from cbmlib.tables.layout import Layout
from cbmlib.tables.paths import names_images
from cbmlib.tables.sources import Source, Sources, read_sources
from cbmlib.tables.splitting import SHARES, split_rows
from cbmlib.tables.table import Table

MIN_ROWS = 30
Names = str | Sequence[str]


@dataclass(frozen=True, kw_only=True)
class TableData(ConceptData):
    """A dataset that knows how its table was read, and can read new rows alike."""

    layout: Layout = field(repr=False)
    lines: pd.DataFrame = field(repr=False)  # each row's line and split
    notes: list[str] = field(repr=False)
    candidates: dict[str, pd.DataFrame] = field(default_factory=dict, repr=False)  # by split

    def inputs(
        self, table: Sources, image_root: str | Path | None = None, encoding: str | None = None
    ) -> np.ndarray | Raw:
        """Return the `x` of new rows, for `models.predict`. They are read as this table was."""
        rows = self.layout.new_rows(table, encoding=encoding)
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
    no_group: bool = False,
    candidates: Names | None = None,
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
    encoding: str | None = None,
    letter_case: str | None = None,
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
    no_group : bool
        Confirms that the rows are independent, where a column looks like such a group.
    candidates : str or list of str, optional
        Columns that `audit_model` tests as explanations of a leak, such as the hospital. They may
        be mostly blank. This neither adds them to the inputs nor removes them.
    join, on : optional
        A second table, and "COLUMN" or "COLUMN=OTHER" if its rows cannot be matched unaided.
    class_concepts : path or data frame, optional
        A matrix with a row of concepts for each class.
    image_root : path, optional
        The folder below which the images lie. The default is the table's.
    blank, uncertain : {"no", "yes", "unknown"}, optional
        What a blank and a -1 mean in a column of yes and no.
    backbone, image_size, weights : optional
        The frozen network (a name of timm or Hugging Face, or a folder), its size for images, and a
        state dict for it.
    sheet, decimal : str, optional
        A workbook's sheet, and the decimal mark, where the file leaves them open.
    encoding : str, optional
        That of text files which are not UTF-8, such as "cp1251". It holds for new rows too.
    letter_case : {"keep", "ignore"}, optional
        Whether AA and aa are two values or one, where a column has both often.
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
    meanings = meanings_of(blank, uncertain)
    if class_concepts is None and (label is None or concepts is None):
        raise CbmlibError(
            "Name the class's column with --label, and the concepts' with --concepts."
        )
    label_pattern = "label" if label is None else as_pattern(label)
    patterns = {
        "label": label_pattern,
        "image": image,
        "text": text,
        "split": split,
        "group": group,
        "concepts": as_pattern(concepts),
        "features": as_pattern(features),
    }
    has_other_inputs = features is not None or text is not None

    # A folder of images can stand for the rows if another table has their labels or concepts.
    may_list_images = class_concepts is not None or (join is not None and not has_other_inputs)
    rows = read_sources(
        table,
        wanted=[*filter(None, [*patterns.values(), as_pattern(candidates)])],
        join=join,
        on=on,
        images=(image or "image") if may_list_images else None,
        sheet=sheet,
        decimal=decimal,
        encoding=encoding,
        letter_case=letter_case,
    )
    if class_concepts is not None:
        rows, in_matrix = with_class_concepts(rows, label_pattern, class_concepts, encoding)
        patterns["concepts"] = as_pattern(concepts or in_matrix)
    if image is None and not has_other_inputs:
        image = patterns["image"] = _image_column(rows)

    if sum(option is not None for option in (features, image, text)) != 1:
        raise CbmlibError("Give either --features PATTERN, --image COLUMN or --text COLUMN.")
    network = None
    if image is not None:
        network = Backbone(backbone or IMAGE_BACKBONE, size=image_size).with_file(weights)
    elif image_size or weights or image_root or (backbone and text is None):
        raise CbmlibError(
            "--image-size, --image-root and --weights need --image, and --backbone needs --image "
            "or --text. Leave them out."
        )
    elif text is not None:
        network = Backbone(backbone or TEXT_BACKBONE, reads_text=True)

    rows, labels = labelled(rows, label_pattern, meanings, MIN_ROWS)
    require_few_classes(labels.nunique())
    roles = rows.roles(**patterns)
    layout = Layout(
        label=rows.name(label_pattern),
        concepts=concept_columns(rows, roles["concepts"], meanings),
        features=[feature_column(rows, name) for name in roles["features"]],
        image=image and rows.name(image),
        text=text and rows.name(text),
        encoding=encoding,
    )
    data = _dataset(
        rows, layout, labels, roles, no_group=no_group, image_root=image_root, seed=seed
    )
    if candidates is not None:
        cells = read_candidates(rows, as_pattern(candidates), roles)
        splits = data.lines["split"].to_numpy()
        data = replace(data, candidates={name: cells[splits == name] for name in data.splits})
    warn_of(data.notes)
    return replace(data, backbone=network)


def warn_of(notes: list[str]) -> None:
    """Show any notes as one warning, which points at the line that called the caller."""
    if notes:
        warnings.warn("\n".join(notes), Note, stacklevel=3)


def _image_column(table: Table) -> str | None:
    """Return the name of the only column of images or their files, if there is exactly one."""
    candidates = [name for name in table.header.spellings if name and names_images(table[name])]
    return candidates[0] if len(candidates) == 1 else None


def _dataset(
    table: Table,
    layout: Layout,
    labels: pd.Series,
    roles: dict[str, list[str]],
    *,
    no_group: bool,
    image_root: str | Path | None,
    seed: int,
) -> TableData:
    """Code the table's cells as `layout` says, split its rows, and fill the blank features.

    `layout` names the input and concept columns, and says how their cells become numbers. `labels`
    has each row's class, and `roles` lists the columns by their use, such as "split" and "group".
    The keywords are those of `from_table`. Remarks for the user are added to `table.notes`.
    """
    classes = ordered(labels)
    y = pd.Index(classes).get_indexer(labels)
    c = np.hstack([column.read(table) for column in layout.concepts])
    x = layout.raw_features(table) if layout.features else layout.inputs(table, image_root)
    splits, groups = split_rows(table, x, y, roles, no_group=no_group, seed=seed)
    _note_untested_classes(labels, splits, table.notes)
    if isinstance(x, np.ndarray):
        # The layout keeps what new rows need to be read alike: the decimal mark for numbers such as
        # 1,234, and each feature's offset and fill for blanks, from the training rows alone.
        marks = dict.fromkeys(".,", table.decimal) if table.decimal else table.marks
        layout = replace(layout.fitted(x[splits == "train"]), marks=marks)
        x = layout.filled(x, table.notes)
    rows = Split(x, c, y, groups)
    return TableData(
        name=table.path.resolve().name,
        # `SHARES` names train, val and test. A row that was left out is in none of them.
        splits={name: rows[splits == name] for name in SHARES},
        concept_names=layout.concept_names,
        class_names=classes,
        concept_groups=layout.groups,
        layout=layout,
        lines=table.places.assign(split=splits),
        notes=table.notes,
    )


def _note_untested_classes(labels: pd.Series, splits: np.ndarray, notes: list[str]) -> None:
    """Add a note on the classes that training rows have and test rows lack."""
    untested = set(labels[splits == "train"]) - set(labels[splits == "test"])
    if untested:
        is_validated = untested & set(labels[splits == "val"])
        where = "training and validation" if is_validated else "training"
        notes.append(
            f"The classes {sorted(untested)[:10]} are only in {where}, so no score covers them. "
            "If such a class means that the label is unknown, remove its rows."
        )
