"""CEBaB (Abraham et al., 2022): restaurant reviews, which crowd workers rewrote aspect by aspect.

The label is the rating. Each of four aspects is a category of three states. The versions of one
review share their entry in `groups`, so that they stay in one fold and count as one unit.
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
# Notebook 12 chooses it on validation rows. It was fine-tuned on the sentiment of film reviews.
ENCODER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
ASPECTS = ["food", "service", "ambiance", "noise"]
STATES = {"Negative": "bad", "unknown": "not mentioned", "Positive": "good"}
RATINGS, UNDECIDED = ["1", "2", "3", "4", "5"], "no majority"
CONCEPTS = [f"{aspect}={state}" for aspect in ASPECTS for state in STATES.values()]
CLASSES = ["1 star", *(f"{rating} stars" for rating in RATINGS[1:])]
GROUPS = {aspect: [*range(3 * i, 3 * i + 3)] for i, aspect in enumerate(ASPECTS)}


def find_cebab(root: Path) -> Path | None:
    """The makers' archive, or the folder that a browser has unpacked it to."""
    archive = root / "CEBaB" / ARCHIVE
    return next((path for path in (archive, archive.with_suffix("")) if path.exists()), None)


def read_cebab(path: Path) -> ConceptData:
    """An aspect that nobody labelled, or on which the workers disagreed, is blank."""
    splits, dropped = {}, 0
    for name, file in FILES.items():
        records = _records(path, file)
        rated = records[records["review_majority"] != UNDECIDED]
        splits[name], dropped = _split(rated), dropped + len(records) - len(rated)
    blanks = sum(int(np.isnan(split.c).sum()) // len(STATES) for split in splits.values())
    return ConceptData(
        "cebab",
        splits,
        CONCEPTS,
        CLASSES,
        GROUPS,
        description="CEBaB",
        counts={"texts dropped for lack of an agreed rating": dropped, "aspects blank": blanks},
        origin="cebab",
        backbone=Backbone(ENCODER, reads_text=True),
    )


def _records(path: Path, file: str) -> pd.DataFrame:
    known = {"review_majority": [*RATINGS, UNDECIDED]}
    known |= {f"{aspect}_aspect_majority": [*STATES, UNDECIDED, ""] for aspect in ASPECTS}
    try:
        folder = path if path.is_dir() else zipfile.Path(path) / path.stem
        with (folder / f"{file}.json").open(encoding="utf-8-sig") as text:
            records = pd.read_json(text, dtype=False)[["original_id", "description", *known]]
    except (OSError, KeyError, ValueError, zipfile.BadZipFile) as error:
        raise CbmlibError(
            f"Cannot read {file}.json in {path} ({type(error).__name__}). Move that away, and run "
            "`cbmlib data fetch cebab`."
        ) from error
    for column, values in known.items():
        if len(stray := records.loc[~records[column].isin(values), column]):
            raise CbmlibError(
                f"{file}.json has {stray.iloc[0]!r} as a {column}, which must be one of {values}. "
                "Use the makers' version 1.1."
            )
    return records


def _split(records: pd.DataFrame) -> Split:
    said = records[[f"{aspect}_aspect_majority" for aspect in ASPECTS]].to_numpy(object)
    on = said[..., None] == np.array([*STATES], object)  # (rows, aspects, states)
    c = np.where(on.any(2, keepdims=True), on, np.nan).reshape(len(records), -1)
    y = records["review_majority"].map(RATINGS.index).to_numpy()
    return Split(Texts(records["description"]), c, y, records["original_id"].to_numpy(str))
