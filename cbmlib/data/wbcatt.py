"""WBCAtt (Tsutsui, Pang and Wen, 2023): white blood cells, with eleven attributes for each image.

The label is the kind of cell. An attribute with two states is one concept, such as
`cell_size=big`. An attribute with more is a category, with one concept for each state. Either way,
the attribute names a concept group.

Every version of the dataset has the same rows in the same order, so that row i of one version is
row i of another, also after `features.extract`.
"""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from statistics import mode
from typing import cast

import numpy as np
import pandas as pd

from cbmlib.data.base import ConceptData, Split
from cbmlib.data.images import Images, existing_images
from cbmlib.data.label_tables import read_columns, require_cells
from cbmlib.errors import CbmlibError, require_known

IMAGE_FOLDER = "PBC_dataset_normal_DIB"
CLASSES = ["Basophil", "Eosinophil", "Lymphocyte", "Monocyte", "Neutrophil"]
ATTRIBUTES = {
    "cell_size": ["small", "big"],
    "cell_shape": ["round", "irregular"],
    "nucleus_shape": [
        *("unsegmented-round", "unsegmented-indented", "unsegmented-band"),
        *("segmented-bilobed", "segmented-multilobed", "irregular"),
    ],
    "nuclear_cytoplasmic_ratio": ["low", "high"],
    "chromatin_density": ["loosely", "densely"],
    "cytoplasm_vacuole": ["no", "yes"],
    "cytoplasm_texture": ["clear", "frosted"],
    "cytoplasm_colour": ["light blue", "blue", "purple blue"],
    "granule_type": ["nil", "small", "round", "coarse"],
    "granule_colour": ["nil", "pink", "red", "purple"],
    "granularity": ["no", "yes"],
}
GRANULES = ["granule_type", "granule_colour", "granularity"]

# The attribute and state that each concept stands for. Of two states, only the second needs one.
_MEANINGS = [
    (attribute, state)
    for attribute, states in ATTRIBUTES.items()
    for state in (states[1:] if len(states) == 2 else states)
]
CONCEPTS = [f"{attribute}={state}" for attribute, state in _MEANINGS]
GROUPS = {
    name: [column for column, (attribute, _) in enumerate(_MEANINGS) if attribute == name]
    for name in ATTRIBUTES
}


def find_wbcatt(root: Path) -> Path | None:
    """Return the folder of the makers' tables, if the images are in it too."""
    folder = root / "WBCAtt"
    has_tables = (folder / "pbc_attr_v1_train.csv").is_file()
    return folder if has_tables and (folder / IMAGE_FOLDER).is_dir() else None


def read_wbcatt(folder: Path) -> ConceptData:
    """Read the makers' three splits. The description gives the images' width, as copies differ."""
    images = folder / IMAGE_FOLDER
    if (images / IMAGE_FOLDER).is_dir():  # as when an archive is unpacked into a folder of its name
        images /= IMAGE_FOLDER

    splits = {}
    for name in ("train", "val", "test"):
        path = folder / f"pbc_attr_v1_{name}.csv"
        table = _read_table(path)
        files = images / table["label"] / table["img_name"]
        y = table["label"].str.capitalize().map(CLASSES.index).to_numpy()
        splits[name] = Split(existing_images(list(files), path), concepts_of(table), y)

    examples = cast(Images, splits["train"].x)[:20]
    width = mode(examples.open(row).width for row in range(len(examples)))
    return dataset_of(splits, f"WBCAtt, {width} px")


def read_reannotated(folder: Path) -> ConceptData:
    """Read the cells with the second annotators' labels, which the makers have for some of them."""
    cells = read_wbcatt(folder)
    second_labels = _read_table(folder / "pbc_attr_reannotations.csv").set_index("img_name")
    tables = {}
    for name, split in cells.splits.items():
        file_names = [path.name for path in cast(Images, split.x).paths]
        tables[name] = second_labels.reindex(file_names).reset_index(drop=True).dropna()
    return reannotated(cells, tables)


def _read_table(path: Path) -> pd.DataFrame:
    """Return the file names, classes and attributes of a table. The last two are in lower case."""
    if not path.is_file():
        raise CbmlibError(
            f"{path} is missing. Get it from submission/ of github.com/apple2373/wbcatt."
        )
    allowed = {"label": [name.lower() for name in CLASSES], **ATTRIBUTES}
    table = read_columns(path, ["img_name", *allowed])
    require_cells(~table["img_name"].duplicated(), table["img_name"], "unique")
    for column, values in allowed.items():
        lowered = table[column].str.lower()
        require_cells(lowered.isin(values), table[column], f"one of {', '.join(values)}")
        table[column] = lowered
    return table


def dataset_of(splits: dict[str, Split], description: str) -> ConceptData:
    """Return the splits as a dataset with WBCAtt's names."""
    return ConceptData(
        "wbcatt", splits, CONCEPTS, CLASSES, concept_groups=GROUPS, description=description
    )


def reannotated(cells: ConceptData, tables: dict[str, pd.DataFrame]) -> ConceptData:
    """Return the cells with the attributes in `tables` as their concepts, and blanks elsewhere.

    Each split has a table, whose index holds the numbers of the rows that it labels.
    """
    splits = {}
    for name, table in tables.items():
        c = np.full_like(cells[name].c, np.nan)
        c[table.index] = concepts_of(table)
        splits[name] = replace(cells[name], c=c)
    description = f"{cells.description}, second annotators"
    return replace(cells, name="wbcatt-reannotated", splits=splits, description=description)


def concepts_of(table: pd.DataFrame) -> np.ndarray:
    """Turn a table with a column for each attribute into concepts, of shape (rows, concepts)."""
    return np.column_stack([table[attribute] == state for attribute, state in _MEANINGS])


def attributes_of(rows: Split) -> pd.DataFrame:
    """Return the state of each attribute in words, as the audit takes its candidates.

    The rows must be of a version that has all eleven attributes. A blank stays blank.

    Examples
    --------
    >>> from cbmlib.data.synthetic import blood_cells
    >>> sorted(attributes_of(blood_cells()["val"])["granule_type"].unique())
    ['coarse', 'nil', 'round', 'small']
    """
    if rows.c.shape[1] != len(CONCEPTS):
        raise CbmlibError("These rows lack some attributes. Give the same split of 'wbcatt'.")
    columns = {}
    for attribute, states in ATTRIBUTES.items():
        c = rows.c[:, GROUPS[attribute]]
        state_numbers = (c[:, 0] == 1).astype(int) if len(states) == 2 else c.argmax(1)
        columns[attribute] = pd.Series(np.array(states)[state_numbers]).mask(np.isnan(c).any(1))
    return pd.DataFrame(columns)


def withhold(cells: ConceptData, attributes: Collection[str], name: str) -> ConceptData:
    """Return the same rows without the concepts of some attributes, as the dataset `name`."""
    for attribute in attributes:
        require_known("attribute", attribute, cells.concept_groups)
    kept = {key: group for key, group in cells.concept_groups.items() if key not in attributes}
    columns = [column for group in kept.values() for column in group]
    return replace(
        cells,
        name=name,
        splits={key: replace(rows, c=rows.c[:, columns]) for key, rows in cells.splits.items()},
        concept_names=[cells.concept_names[column] for column in columns],
        concept_groups={key: list(map(columns.index, group)) for key, group in kept.items()},
        description=f"{cells.description}, {len(kept)} of {len(ATTRIBUTES)} attributes",
    )


def without_granules(cells: ConceptData) -> ConceptData:
    """Withhold the three attributes on granules, so that the concepts no longer fix the label."""
    return withhold(cells, GRANULES, f"{cells.name}-incomplete")
