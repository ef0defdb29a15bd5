"""CUB-200-2011 with class-level concepts, from Koh's pickles or from the official folder alone.

CUB has photographs of birds, each labelled with its species and with yes/no attributes, such as a
wing's colour. Koh et al. (2020) kept some attributes as concepts, and gave each photograph the
majority's values for its species. They published the result as one pickle for each split. A `Split`
holds the images, the concepts (rows, concepts) and the species, counted from 0.
"""

from pathlib import Path
from typing import cast

import numpy as np
import pandas as pd

from cbmlib.data.base import ConceptData, Split, random_share
from cbmlib.data.images import Images, existing_images
from cbmlib.data.pickles import read_plain_pickle
from cbmlib.errors import CbmlibError

SPLITS = ("train", "val", "test")
INCOMPLETE_GROUPS = 7  # the concept groups that the second paper's CUB-Incomplete keeps
NOT_VISIBLE = 1  # in certainties.txt
_RESTORE = "Restore it from the CUB archive (`cbmlib data fetch cub` into an empty folder)."

# The 112 attributes that Koh et al. (2020) kept, in the order of their pickles.
_SIX_COLOURS = "brown grey yellow black white buff"
_TAIL_COLOURS = "brown grey black white buff"
_HEAD_COLOURS = "blue brown grey yellow black white"
_PATTERNS = "solid striped multi-colored"

_VALUES = {
    "has_bill_shape": "dagger hooked_seabird all-purpose cone",
    "has_wing_color": _SIX_COLOURS,
    "has_upperparts_color": _SIX_COLOURS,
    "has_underparts_color": _SIX_COLOURS,
    "has_breast_pattern": _PATTERNS,
    "has_back_color": _SIX_COLOURS,
    "has_tail_shape": "notched_tail",
    "has_upper_tail_color": _TAIL_COLOURS,
    "has_head_pattern": "eyebrow plain",
    "has_breast_color": _SIX_COLOURS,
    "has_throat_color": "grey yellow black white buff",
    "has_eye_color": "black",
    "has_bill_length": "about_the_same_as_head shorter_than_head",
    "has_forehead_color": _HEAD_COLOURS,
    "has_under_tail_color": _TAIL_COLOURS,
    "has_nape_color": _SIX_COLOURS,
    "has_belly_color": _SIX_COLOURS,
    "has_wing_shape": "rounded-wings pointed-wings",
    "has_size": "small_(5_-_9_in) medium_(9_-_16_in) very_small_(3_-_5_in)",
    "has_shape": "duck-like perching-like",
    "has_back_pattern": _PATTERNS,
    "has_tail_pattern": _PATTERNS,
    "has_belly_pattern": "solid",
    "has_primary_color": _SIX_COLOURS,
    "has_leg_color": "grey black buff",
    "has_bill_color": "grey black buff",
    "has_crown_color": _HEAD_COLOURS,
    "has_wing_pattern": "solid spotted striped multi-colored",
}

CONCEPTS = [f"{group}::{value}" for group, values in _VALUES.items() for value in values.split()]
GROUPS = {
    group: [index for index, name in enumerate(CONCEPTS) if name.startswith(f"{group}::")]
    for group in _VALUES
}


def find_cub(root: Path) -> Path | None:
    folder = root / "CUB_200_2011"
    return folder if (folder / "images").is_dir() else None


def read_cub(folder: Path) -> ConceptData:
    """Read Koh's pickles if they lie beside the official folder, and else that folder's tables."""
    places = [folder.parent / place / "class_attr_data_10" for place in (".", "CUB_processed")]
    pickles = next((place for place in places if any(place.glob("*.pkl"))), None)
    if pickles:
        splits = {name: _from_pickle(pickles / f"{name}.pkl", folder) for name in SPLITS}
        counts = {"images listed in Koh's pickles": sum(map(len, splits.values()))}
    else:
        splits, counts = _from_official_tables(folder)

    # The folders name the species. A subset's labels may have been renumbered against classes.txt.
    names = {}
    for split in splits.values():
        for label, path in zip(split.y, cast(Images, split.x).paths, strict=True):
            names[label] = path.parent.name
    species = sorted(names)  # which may have gaps
    renumbered = {
        name: Split(split.x, split.c, np.searchsorted(species, split.y))
        for name, split in splits.items()
    }
    cropped = ", cropped" if _looks_cropped(cast(Images, splits["train"].x)) else ""
    return ConceptData(
        "cub",
        renumbered,
        concept_names=CONCEPTS,
        class_names=[names[label] for label in species],
        concept_groups=GROUPS,
        description=f"CUB, {len(species)} species{cropped}",
        counts=counts,
        states_compete=False,
        incomplete_groups=INCOMPLETE_GROUPS,
    )


def _looks_cropped(images: Images) -> bool:
    """Return whether the first images share one square size. The original photographs vary."""
    sizes = {images.open(row).size for row in range(min(len(images), 20))}
    return len(sizes) == 1 and all(width == height for width, height in sizes)


def _from_pickle(path: Path, folder: Path) -> Split:
    """Return the rows that one of Koh's pickles lists, with their images in `folder`."""
    records = read_plain_pickle(path)
    try:
        # img_path starts with another computer's folder: keep the species folder and file name.
        tails = [record["img_path"].replace("\\", "/").split("/")[-2:] for record in records]
        labels = np.array([record["class_label"] for record in records], dtype=int)
        concepts = np.array([record["attribute_label"] for record in records], dtype=float)
    except (TypeError, KeyError, AttributeError, ValueError) as error:
        raise CbmlibError(
            f"{path} is not a list of records with img_path, class_label and attribute_label "
            f"({error!r}). Use the class_attr_data_10 pickles of Koh et al."
        ) from error
    if concepts.shape[1:] != (len(CONCEPTS),):
        raise CbmlibError(
            f"{path} must hold {len(CONCEPTS)} concepts a record, but they have the shape "
            f"{concepts.shape}. Use the class_attr_data_10 pickles of Koh et al."
        )
    if not np.isin(concepts, (0, 1)).all():
        raise CbmlibError(f"{path} holds concepts other than 0 and 1. Round them first.")
    paths = [folder.joinpath("images", *tail) for tail in tails]
    return Split(existing_images(paths, path), concepts, labels)


def _from_official_tables(folder: Path) -> tuple[dict[str, Split], dict[str, int]]:
    """Return the splits that the official tables give, and the count of skipped labels.

    The tables mark only training and test images, so the validation images are drawn from the
    former. The remaining training images vote on each species' concepts, and `_class_votes` says
    which of their labels are skipped.
    """
    table = _read_table(folder / "images.txt", {"id": int, "path": str}).sort_values("id")
    for file, column in (("image_class_labels.txt", "species"), ("train_test_split.txt", "train")):
        other = _read_table(folder / file, {"id": int, column: int})
        if sorted(other["id"]) != table["id"].tolist():
            raise CbmlibError(f"{folder / file} does not match images.txt. {_RESTORE}")
        table = table.merge(other, on="id")

    in_training = table["train"].to_numpy() == 1
    is_val = np.zeros(len(table), bool)
    for _, rows in table[in_training].groupby("species"):
        if len(rows) > 1:  # a fifth of each species, which keeps an image to vote
            is_val[rows.index[random_share(rows["id"].to_numpy(), 0.2)]] = True
    masks = {"train": in_training & ~is_val, "val": is_val, "test": ~in_training}

    concepts, skipped = _class_votes(folder, table[masks["train"]])
    if lacking := sorted(set(table["species"]) - set(concepts.index)):
        raise CbmlibError(f"Species {lacking[0]} has no training image in {folder}. {_RESTORE}")
    paths = [folder / "images" / path for path in table["path"]]
    all_rows = Split(
        existing_images(paths, folder / "images.txt"),
        concepts.loc[table["species"]].to_numpy(),
        table["species"].to_numpy() - 1,
    )
    counts = {"uncertain labels (not visible), left out of the class vote": skipped}
    return {name: all_rows[mask] for name, mask in masks.items()}, counts


def _class_votes(folder: Path, training: pd.DataFrame) -> tuple[pd.DataFrame, int]:
    """Return each species' majority on each concept, and the number of labels that were skipped.

    The frame is (species, concepts), and a tie counts as on. Only the images in `training` vote. A
    label of "absent" is skipped if its rater could not see that part of the bird.
    """
    path = folder / "attributes" / "image_attribute_labels.txt"
    if not path.is_file():
        raise CbmlibError(
            f"CUB needs either {path} or Koh's pickles in {folder.parent / 'class_attr_data_10'}. "
            + _RESTORE
        )
    ids = _attribute_ids(folder)
    votes = _read_table(path, {"id": int, "attribute": int, "present": int, "certainty": int})
    votes = votes[votes["attribute"].isin(ids)].merge(training[["id", "species"]], on="id")
    if len(votes) != len(training) * len(ids):
        raise CbmlibError(f"{path} does not label every image once per attribute. {_RESTORE}")
    skipped = (votes["present"] == 0) & (votes["certainty"] == NOT_VISIBLE)
    # A vote is +1 for present, -1 for absent and 0 if skipped.
    votes["margin"] = np.where(skipped, 0, 2 * votes["present"] - 1)
    margins = votes.groupby(["species", "attribute"])["margin"].sum().unstack()
    return margins[ids] >= 0, int(skipped.sum())


def _attribute_ids(folder: Path) -> list[int]:
    """Return the official id of each of the `CONCEPTS`, from attributes.txt."""
    places = [folder.parent, folder / "attributes", folder]
    paths = [place / "attributes.txt" for place in places]
    path = next((path for path in paths if path.is_file()), paths[0])
    ids = _read_table(path, {"id": int, "name": str}).set_index("name")["id"]
    if lacking := [name for name in CONCEPTS if name not in ids.index]:
        raise CbmlibError(f"{path} lacks the attribute {lacking[0]}. {_RESTORE}")
    return ids.loc[CONCEPTS].tolist()


def _read_table(path: Path, columns: dict[str, type]) -> pd.DataFrame:
    """Return the first columns of a headerless table. Some official lines carry an extra field.

    `columns` gives their names and types, in the file's order.
    """
    options = {"names": list(columns), "usecols": range(len(columns)), "dtype": columns}
    try:
        table = pd.read_csv(path, sep=r"\s+", **options)
    except (OSError, ValueError) as error:
        raise CbmlibError(f"{path} is not a CUB table ({error}). {_RESTORE}") from error
    if table.empty:
        raise CbmlibError(f"{path} is empty. {_RESTORE}")
    return table
