"""The settings for a user's own data, which Python and the commands share."""

import math
from typing import Any

from cbmlib.data import ConceptData
from cbmlib.models import Settings

# The loss picks the epoch, since accuracy cannot tell models apart where concepts are rare.
OWN_DATA = Settings(concept_weight=5, monitor="loss", samples=10, learning_rate=0.01, epochs=200)
_FROZEN = [{"learning_rate": rate, "epochs": 100, "dropout": 0.2} for rate in (0.01, 0.001)]
TRIED: dict[str, list[dict[str, Any]]] = {
    "features": [{}, {"learning_rate": 0.003, "hidden": (128, 128)}],
    "images": [changes | {"standardise": False} for changes in _FROZEN],
    "texts": _FROZEN,
    "fine-tuning": [{"learning_rate": 1e-4, "batch_size": 32, "epochs": 30, "patience": 5}],
    "last block": [{"learning_rate": 1e-3, "batch_size": 64, "epochs": 30, "patience": 5}],
}
STEPS, MAX_EPOCHS = 5000, 1000  # that a stage may take on few rows


def candidates(data: ConceptData, given: dict[str, Any]) -> list[Settings]:
    """What a search tries on this kind of data, with the `given` values in each."""
    backbone, kind = data.backbone, "features"
    if given.get("backbone"):
        kind, given = "fine-tuning", {"image_size": data.image_size or 224} | given
    elif given.get("last_block"):
        kind = "last block"
    elif backbone:
        kind = "texts" if backbone.reads_text else "images"
    return list(dict.fromkeys(OWN_DATA.changed(**tried | given) for tried in TRIED[kind]))


def completed(settings: Settings | None, data: ConceptData) -> Settings:
    """What `train` uses. The papers' 100 epochs make too few steps on a user's small table."""
    if data.origin:
        return settings or Settings()
    if settings is None:
        return candidates(data, {})[0]
    if settings.backbone and "image_size" not in settings.given and data.backbone:
        return settings.changed(image_size=data.image_size or 224)  # as its table was read
    fine_tunes = settings.backbone or settings.last_block
    if "epochs" in settings.given or fine_tunes or settings.monitor == "last":
        return settings
    needed = STEPS // math.ceil(len(data["train"]) / settings.batch_size)
    epochs = max(settings.epochs, min(needed, MAX_EPOCHS))
    patience = settings.patience * (1 if "patience" in settings.given else epochs / settings.epochs)
    return settings.changed(epochs=epochs, patience=int(patience))
