"""The settings for a user's own data, which Python and the commands share."""

import math
from typing import Any

import numpy as np

from cbmlib.data import ConceptData
from cbmlib.data.base import Raw
from cbmlib.features import frozen
from cbmlib.models import Settings
from cbmlib.training.scaling import WIDE, is_embedding

# The loss picks the epoch, since accuracy cannot tell models apart where concepts are rare.
OWN_DATA = Settings(concept_weight=5, monitor="loss", samples=10)
ON_FEATURES = OWN_DATA.changed(optimiser="scaled-adamw", learning_rate=0.01, epochs=100)
# BenignCEM's own trust suits many concepts that err together. With it, a few cannot fix a label.
ON_TABLES = ON_FEATURES.changed(trust=0.9)
ON_WIDE_TABLES = ON_TABLES.changed(standardise="wide")
# Dropout helps only where other columns can make up for a lost one.
ON_EMBEDDINGS = ON_FEATURES.changed(standardise="wide", dropout=0.2)
FINE_TUNING = OWN_DATA.changed(learning_rate=1e-4, batch_size=32, epochs=30, patience=5)
LAST_BLOCK = OWN_DATA.changed(learning_rate=1e-3, batch_size=64, epochs=30, patience=5)
ENCODERS = (), (128, 128)  # the values of `hidden` that a search tries
HIDDEN_RATE, WIDE_HIDDEN_RATE = 0.001, 0.004  # the learning rates with hidden layers
STEPS, MAX_EPOCHS = 5000, 1000  # that a stage may take on few rows, if the user chose shorter steps


def candidates(data: ConceptData, stated: dict[str, Any]) -> list[Settings]:
    """List the settings that a search tries on this data, each with the `stated` values."""
    if stated.get("backbone"):
        return [FINE_TUNING.changed(**{"image_size": data.image_size or 224} | stated)]
    if stated.get("last_block"):
        return [LAST_BLOCK.changed(**stated)]
    defaults = _defaults_for(frozen(data)["train"].x)
    if len(np.unique(data["val"].y)) == 1:  # the best epoch might name that class for every row
        defaults = defaults.changed(monitor="last")
    hidden_rate = WIDE_HIDDEN_RATE if defaults.standardise == "wide" else HIDDEN_RATE
    tried = []
    for hidden in [stated["hidden"]] if "hidden" in stated else ENCODERS:
        usual_rate = hidden_rate if hidden else defaults.learning_rate
        settings = defaults.changed(**{"hidden": hidden, "learning_rate": usual_rate} | stated)
        is_slower = settings.learning_rate < usual_rate or settings.optimiser != defaults.optimiser
        if is_slower and "epochs" not in stated:
            settings = _lengthened(settings, len(data["train"]))
        tried.append(settings)
    return tried


def completed(settings: Settings | None, data: ConceptData) -> Settings:
    """Return the settings that `train` uses.

    On a user's own data, settings that leave `epochs` open get the defaults for that data in all
    that they do not state. The papers' values make too few and too short steps on a small table.
    """
    settings = settings or Settings()
    stated = settings.stated()
    if data.origin:
        return settings
    if settings.backbone and "image_size" not in stated and data.backbone:
        return settings.changed(image_size=data.image_size or 224)  # as its table was read
    if "epochs" in stated or settings.backbone or settings.last_block:
        return settings
    return candidates(data, stated)[0]


def _defaults_for(x: np.ndarray | Raw) -> Settings:
    """Choose by the numbers, so that the same features train alike from arrays and from images."""
    if isinstance(x, Raw) or x.ndim != 2:  # the trainer says what is wrong with these
        return ON_TABLES
    if is_embedding(x):
        return ON_EMBEDDINGS
    return ON_WIDE_TABLES if x.shape[1] >= WIDE else ON_TABLES


def _lengthened(settings: Settings, rows: int) -> Settings:
    """Give few rows more epochs, and more patience to match."""
    needed = STEPS // math.ceil(rows / settings.batch_size)
    epochs = max(settings.epochs, min(needed, MAX_EPOCHS))
    if "patience" in settings.stated():
        return settings.changed(epochs=epochs)
    return settings.changed(epochs=epochs, patience=settings.patience * epochs // settings.epochs)
