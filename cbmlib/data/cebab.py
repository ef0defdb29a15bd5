"""CEBaB (Abraham et al., 2022): restaurant reviews, which crowd workers rewrote aspect by aspect.

The label is the rating. Each of four aspects is a category of three states. The versions of one
review share their entry in `groups`, so that they stay in one fold and count as one group.
"""

import zipfile
from pathlib import Path

import numpy as np
import pandas as pd

from cbmlib.data.backbone import Backbone
from cbmlib.data.base import ConceptData, Split
from cbmlib.data.texts import Texts
from cbmlib.errors import CbmlibError

ARCHIVE = "CEBaB-v1.1.zip"
FILES = {"train": "train_inclusive", "val": "dev", "test": "test"}
# It was fine-tuned on the sentiment of film reviews, and beat all-MiniLM-L6-v2 on validation rows.
ENCODER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
ASPECTS = ["food", "service", "ambiance", "noise"]
STATES = {"Negative": "bad", "unknown": "not mentioned", "Positive": "good"}
RATINGS = ["1", "2", "3", "4", "5"]
UNDECIDED = "no majority"
CONCEPTS = [f"{aspect}={state}" for aspect in ASPECTS for state in STATES.values()]
CLASSES = ["1 star", *(f"{rating} stars" for rating in RATINGS[1:])]
GROUPS = {aspect: [*range(3 * i, 3 * i + 3)] for i, aspect in enumerate(ASPECTS)}


def find_cebab(root: Path) -> Path | None:
    """Return the makers' archive, or the folder that a browser has unpacked it to."""
    archive = root / "CEBaB" / ARCHIVE
    return next((path for path in (archive, archive.with_suffix("")) if path.exists()), None)


def read_cebab(path: Path) -> ConceptData:
    """Read the reviews. An aspect that has no label, or no majority for one, is blank."""
    splits = {}
    dropped = 0
    for name, file in FILES.items():
        records = _read_records(path, file)
        rated = records[records["review_majority"] != UNDECIDED]
        splits[name] = _as_split(rated)
        dropped += len(records) - len(rated)
    blanks = sum(int(np.isnan(split.c).sum()) // len(STATES) for split in splits.values())
    return ConceptData(
        "cebab",
        splits,
        CONCEPTS,
        CLASSES,
        concept_groups=GROUPS,
        description="CEBaB",
        counts={"texts dropped for lack of an agreed rating": dropped, "aspects blank": blanks},
        backbone=Backbone(ENCODER, reads_text=True),
    )


def _read_records(path: Path, file: str) -> pd.DataFrame:
    """Return the columns needed from one JSON file of the archive, with checked values.

    `path` is the archive or its unpacked folder. A record is one version of a review: `description`
    is its text, and `original_id` names the review that it was rewritten from. Each `_majority`
    column holds what most raters chose, for the rating or for one aspect.
    """
    allowed = {"review_majority": [*RATINGS, UNDECIDED]}
    allowed |= {f"{aspect}_aspect_majority": [*STATES, UNDECIDED, ""] for aspect in ASPECTS}
    try:
        folder = path if path.is_dir() else zipfile.Path(path) / path.stem
        with (folder / f"{file}.json").open(encoding="utf-8-sig") as text:
            records = pd.read_json(text, dtype=False)[["original_id", "description", *allowed]]
    except (OSError, KeyError, ValueError, zipfile.BadZipFile) as error:
        raise CbmlibError(
            f"Cannot read {file}.json in {path} ({type(error).__name__}). Move that away, and run "
            "`cbmlib data fetch cebab`."
        ) from error
    for column, values in allowed.items():
        stray = records.loc[~records[column].isin(values), column]
        if len(stray):
            raise CbmlibError(
                f"{file}.json has {stray.iloc[0]!r} as a {column}, which must be one of {values}. "
                "Use the makers' version 1.1."
            )
    return records


def _as_split(records: pd.DataFrame) -> Split:
    """Return rated records as rows, with one concept for each state of each aspect.

    A `Split` takes the inputs, the concepts, the classes and the groups. An aspect without a label,
    or without a majority for one, is NaN in all its states.
    """
    states = records[[f"{aspect}_aspect_majority" for aspect in ASPECTS]].to_numpy(object)
    is_on = states[..., None] == np.array([*STATES], object)  # (rows, aspects, states)
    c = np.where(is_on.any(2, keepdims=True), is_on, np.nan).reshape(len(records), -1)
    y = records["review_majority"].map(RATINGS.index).to_numpy()
    return Split(Texts(records["description"]), c, y, records["original_id"].to_numpy(str))
