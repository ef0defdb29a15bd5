"""The model reads features: a table's own, or those that a frozen backbone made beforehand."""

from typing import Any

import torch
from torch import Tensor, nn

from cbmlib import features
from cbmlib.data import ConceptData
from cbmlib.data.backbone import Backbone
from cbmlib.data.base import Raw
from cbmlib.errors import CbmlibError
from cbmlib.models.settings import Settings

READS_IMAGES = False


def prepared(data: ConceptData, device: str | torch.device) -> ConceptData:
    """Return the data with the features of the backbone that it names, if it names one."""
    return features.frozen(data, device)


def check(data: ConceptData) -> None:
    """Stop unless the data holds features."""
    if data.holds_activations:
        raise CbmlibError(
            "These are the activations from cbmlib.features.extract(..., last_block=True), which "
            "go with the setting last_block. Give both, or neither."
        )
    if any(isinstance(data[split].x, Raw) for split in ("train", "val")):
        raise CbmlibError(
            "This data holds images or texts. Call cbmlib.features.extract on it first, or name a "
            "backbone in the settings to fine-tune it."
        )


def pretrained(
    data: ConceptData, settings: Settings, weights: None
) -> tuple[Backbone | None, nn.Module, int]:
    """Return the backbone's record, a module that does nothing, and the number of features."""
    return data.backbone, nn.Identity(), data["train"].features.shape[1]


def untrained(backbone: Backbone | None) -> nn.Module:
    """Return a module that does nothing, since the model holds no part of a frozen backbone."""
    return nn.Identity()


def embed(model: Any, x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the output of the model's encoder, and the standardised features that it read."""
    inputs = (x - model.centre) / model.spread
    return model.encoder(inputs), inputs
