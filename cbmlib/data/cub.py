"""CUB-200-2011 with class-level concepts, from Koh's pickles or from the official folder alone."""

import pickle
import re
from pathlib import Path
from typing import Any, cast

import numpy as np
import pandas as pd

from cbmlib.data.base import ConceptData, Split, random_share
from cbmlib.data.images import Images, existing_images
from cbmlib.errors import CbmlibError

SPLITS = ("train", "val", "test")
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


def load_cub(root: Path) -> ConceptData:
    folder = root / "CUB_200_2011"
    places = (root / place / "class_attr_data_10" for place in (".", "CUB_processed"))
    if pickles := next((place for place in places if any(place.glob("*.pkl"))), None):
        splits = {split: _from_pickle(pickles / f"{split}.pkl", folder) for split in SPLITS}
        counts = {"images listed in Koh's pickles": sum(map(len, splits.values()))}
    else:
        splits, counts = _from_official_tables(folder)

    species = np.unique(np.concatenate([split.y for split in splits.values()]))  # may have gaps
    # The folders name the species. A subset's labels may have been renumbered against classes.txt.
    names = {
        y: path.parent.name
        for s in splits.values()
        for y, path in zip(s.y, cast(Images, s.x).paths, strict=True)
    }
    cropped = ", cropped" if _looks_cropped(cast(Images, splits["train"].x)) else ""
    return ConceptData(
        "cub",
        {name: Split(s.x, s.c, np.searchsorted(species, s.y)) for name, s in splits.items()},
        concept_names=CONCEPTS,
        class_names=[names[label] for label in species],
        concept_groups=GROUPS,
        description=f"CUB, {len(species)} species{cropped}",
        counts=counts,
        origin="cub",
        states_compete=False,
        incomplete_groups=7,
    )


def _looks_cropped(images: Images) -> bool:
    # The original photographs vary in size. Copies cut to the bird share one square size.
    (width, height), *others = {images.open(row).size for row in range(min(len(images), 20))}
    return width == height and not others


def _from_pickle(path: Path, folder: Path) -> Split:
    records = _read_plain_pickle(path)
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
    table = _read_table(folder / "images.txt", {"id": int, "path": str}).sort_values("id")
    for file, column in (("image_class_labels.txt", "species"), ("train_test_split.txt", "train")):
        other = _read_table(folder / file, {"id": int, column: int})
        if sorted(other["id"]) != table["id"].tolist():
            raise CbmlibError(f"{folder / file} does not match images.txt. {_RESTORE}")
        table = table.merge(other, on="id")

    in_training = table["train"].to_numpy() == 1
    val = np.zeros(len(table), bool)
    for _, rows in table[in_training].groupby("species"):
        if len(rows) > 1:  # a fifth of each species, which keeps an image to vote
            val[rows.index[random_share(rows["id"].to_numpy(), 0.2)]] = True
    masks = {"train": in_training & ~val, "val": val, "test": ~in_training}

    concepts, unseen = _class_votes(folder, table[masks["train"]])
    if lacking := sorted(set(table["species"]) - set(concepts.index)):
        raise CbmlibError(f"Species {lacking[0]} has no training image in {folder}. {_RESTORE}")
    paths = [folder / "images" / path for path in table["path"]]
    whole = Split(
        existing_images(paths, folder / "images.txt"),
        concepts.loc[table["species"]].to_numpy(),
        table["species"].to_numpy() - 1,
    )
    counts = {"uncertain labels (not visible), left out of the class vote": unseen}
    return {name: whole[mask] for name, mask in masks.items()}, counts


def _class_votes(folder: Path, training: pd.DataFrame) -> tuple[pd.DataFrame, int]:
    """Each species' majority vote on each concept, with ties on; and the votes skipped."""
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
    votes["margin"] = np.where(skipped, 0, 2 * votes["present"] - 1)
    margins = votes.groupby(["species", "attribute"])["margin"].sum().unstack()
    return margins[ids] >= 0, int(skipped.sum())


def _attribute_ids(folder: Path) -> list[int]:
    places = [folder.parent, folder / "attributes", folder]
    paths = [place / "attributes.txt" for place in places]
    path = next((path for path in paths if path.is_file()), paths[0])
    ids = _read_table(path, {"id": int, "name": str}).set_index("name")["id"]
    if lacking := [name for name in CONCEPTS if name not in ids.index]:
        raise CbmlibError(f"{path} lacks the attribute {lacking[0]}. {_RESTORE}")
    return ids.loc[CONCEPTS].tolist()


def _read_table(path: Path, columns: dict[str, type]) -> pd.DataFrame:
    """The first columns of a headerless table. Some official lines carry an extra field."""
    options = {"names": list(columns), "usecols": range(len(columns)), "dtype": columns}
    try:
        table = pd.read_csv(path, sep=r"\s+", **options)
    except (OSError, ValueError) as error:
        raise CbmlibError(f"{path} is not a CUB table ({error}). {_RESTORE}") from error
    if table.empty:
        raise CbmlibError(f"{path} is empty. {_RESTORE}")
    return table


class _NumberType:
    """Stands in for numpy.dtype, for booleans, integers and floats only."""

    def __init__(self, code: str, *flags: object) -> None:
        self.code = code

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.code = state[1] + self.code  # the byte order


def _number(kind: _NumberType, raw: bytes) -> bool | int | float:
    if not re.fullmatch(r"[<>|][biuf][1248]", kind.code):
        raise CbmlibError(f"it holds a NumPy value of type {kind.code}, which is not a number")
    return np.frombuffer(raw, kind.code).item()


# Koh's script leaves NumPy scalars in its lists. They are decoded here, and nothing is imported.
_STAND_INS = {
    ("numpy", "dtype"): _NumberType,
    ("numpy.core.multiarray", "scalar"): _number,
    ("numpy._core.multiarray", "scalar"): _number,
    ("_codecs", "encode"): lambda text, _: text.encode("latin-1"),  # bytes, in protocol 2
}


class _PlainUnpickler(pickle.Unpickler):
    # Lists, dicts, strings and numbers need no import, and without one a pickle can call nothing.
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _STAND_INS:
            raise CbmlibError(f"it asks for {module}.{name}, and loading that could run code")
        return _STAND_INS[module, name]


def _read_plain_pickle(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            return _PlainUnpickler(file).load()
    except Exception as error:  # a damaged pickle can raise almost anything
        raise CbmlibError(
            f"Cannot read {path}: {error}. It must be a whole pickle of plain lists, dicts, "
            "strings and numbers. Get the original file again."
        ) from error
