"""The model holds and trains a ResNet's last block. It reads the frozen rest's activations."""

from typing import Any

import torch
from torch import Tensor, nn

from cbmlib import features
from cbmlib.backbones import LastBlock, pretrained_network, untrained_network
from cbmlib.data import ConceptData
from cbmlib.data.backbone import Backbone
from cbmlib.device import mixed_precision
from cbmlib.errors import CbmlibError
from cbmlib.models.settings import Settings

READS_IMAGES = False


def prepared(data: ConceptData, device: str | torch.device) -> ConceptData:
    """Return the data with the activations that enter the last block of its backbone."""
    return features.frozen(data, device, last_block=True)


def check(data: ConceptData) -> None:
    """Stop unless the data holds the activations that enter a last block."""
    if not data.holds_activations:
        raise CbmlibError(
            "The setting last_block goes with a table of images, or with the activations from "
            "cbmlib.features.extract(..., last_block=True). Give both, or neither."
        )


def pretrained(
    data: ConceptData, settings: Settings, weights: None
) -> tuple[Backbone, nn.Module, int]:
    """Return the backbone's record, its pretrained last block, and that block's output width."""
    assert data.backbone
    block = LastBlock(pretrained_network(data.backbone), data.backbone.size or 0)
    return data.backbone, block, block.width


def untrained(backbone: Backbone) -> nn.Module:
    """Return the backbone's last block, with random weights."""
    return LastBlock(untrained_network(backbone), backbone.size or 0)


def embed(model: Any, activations: Tensor) -> tuple[Tensor, Tensor]:
    """Return the output of the model's encoder, and the block's output that it read."""
    with mixed_precision(activations.device, model.backbone.training):
        pooled = model.backbone(activations).to(model.centre.dtype)
    return model.encoder(pooled), pooled.detach()
