"""What fills the settings that a user leaves open.

- If `epochs` is open, `train` and a study fill all that is open from the data's defaults. The
  papers' values make too few and too short steps on a small table.
- If `epochs` is stated, they fill all that is open with the papers' values, `PAPERS`.
- `tune`, and so the commands and `ConceptClassifier`, use the data's defaults in either case.

The data's defaults follow its numbers alone, and not where they came from.

A setting is open while its value is `AUTO`. `settings.filled_from(defaults)` returns a copy in
which only the open ones have changed. `hidden` holds the widths of the encoder's hidden layers.
"""

import math

import numpy as np

from cbmlib.data import ConceptData
from cbmlib.data.base import Raw
from cbmlib.features import frozen
from cbmlib.models.settings import AUTO, PAPERS, Settings
from cbmlib.training.scaling import WIDE, is_embedding

# The loss picks the epoch, since accuracy cannot tell models apart where concepts are rare.
ON_ANY_DATA = PAPERS.changed(concept_weight=5, monitor="loss", samples=10)
ON_FEATURES = ON_ANY_DATA.changed(optimiser="scaled-adamw", learning_rate=0.01)
# BenignCEM's own trust suits many concepts that err together. With it, a few cannot fix a label.
ON_TABLES = ON_FEATURES.changed(trust=0.9)
# Many columns of noise make a model too sure, so its loss rises while its accuracy still improves.
ON_WIDE_TABLES = ON_TABLES.changed(standardise="wide", monitor="accuracy", learning_rate=0.02)
# Dropout helps only where other columns can make up for a lost one.
ON_EMBEDDINGS = ON_FEATURES.changed(standardise="wide", dropout=0.2)
FINE_TUNING = ON_ANY_DATA.changed(learning_rate=1e-4, batch_size=32, epochs=30, patience=5)
LAST_BLOCK = ON_ANY_DATA.changed(learning_rate=1e-3, batch_size=64, epochs=30, patience=5)
ENCODERS = [(), (128, 128)]  # the values of `hidden` that a search tries
HIDDEN_RATE = 0.001  # the learning rate with hidden layers
WIDE_HIDDEN_RATE = 0.004  # likewise, on wide inputs
# If the user chose shorter steps, a stage on few rows gets this many, within `MAX_EPOCHS`.
STEPS = 5000
MAX_EPOCHS = 1000


def completed(settings: Settings | None, data: ConceptData) -> Settings:
    """Return the settings that `train` uses on this data, in which nothing is open."""
    settings = settings or Settings()
    if settings.epochs == AUTO:
        return candidates(settings, data)[0]
    if settings.backbone and data.image_size:  # the size at which its table was read
        settings = settings.filled_from(Settings(image_size=data.image_size))
    return settings.filled_from(PAPERS)


def candidates(settings: Settings, data: ConceptData) -> list[Settings]:
    """List the complete settings that the default search tries. Each keeps what is stated."""
    if settings.backbone:
        return [settings.filled_from(FINE_TUNING.changed(image_size=data.image_size or 224))]
    if settings.last_block:
        return [settings.filled_from(LAST_BLOCK)]
    defaults = _defaults_for(frozen(data)["train"].x)
    if len(np.unique(data["val"].y)) == 1:  # the best epoch might name that class for every row
        defaults = defaults.changed(monitor="last")
    encoders = ENCODERS if settings.hidden == AUTO else [settings.hidden]
    return [_candidate(settings.changed(hidden=hidden), defaults, data) for hidden in encoders]


def _defaults_for(x: np.ndarray | Raw) -> Settings:
    """Return the defaults for these training inputs: a table, a wide one, or an embedding.

    An embedding has many correlated columns on one scale, as a network's features do. A table is
    wide from `WIDE` columns on. `Raw` inputs are images or texts that no network has read yet.
    """
    if isinstance(x, Raw) or x.ndim != 2:  # the trainer says what is wrong with these
        return ON_TABLES
    if is_embedding(x):
        return ON_EMBEDDINGS
    return ON_WIDE_TABLES if x.shape[1] >= WIDE else ON_TABLES


def _candidate(settings: Settings, defaults: Settings, data: ConceptData) -> Settings:
    """Fill `settings` from `defaults`, with a rate that suits the encoder and enough epochs.

    If the user chose a lower rate or another optimiser and left `epochs` open, the epochs are
    raised to give about `STEPS` updates. The patience of early stopping grows in proportion.
    """
    if settings.hidden:
        rate = WIDE_HIDDEN_RATE if defaults.standardise == "wide" else HIDDEN_RATE
        defaults = defaults.changed(learning_rate=rate)
    filled = settings.filled_from(defaults)
    has_lower_rate = filled.learning_rate < defaults.learning_rate
    has_shorter_steps = has_lower_rate or filled.optimiser != defaults.optimiser
    if settings.epochs != AUTO or not has_shorter_steps:
        return filled
    batches = math.ceil(len(data["train"]) / filled.batch_size)
    epochs = max(defaults.epochs, min(STEPS // batches, MAX_EPOCHS))
    patience = defaults.patience * epochs // defaults.epochs
    return settings.filled_from(defaults.changed(epochs=epochs, patience=patience))
