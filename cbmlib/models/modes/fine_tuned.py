"""The model holds and trains the whole network that the setting `backbone` names, on images."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from cbmlib.backbones import (
    normalised,
    output_width,
    pretrained_network,
    settled,
    untrained_network,
)
from cbmlib.data import ConceptData, Images
from cbmlib.data.backbone import Backbone
from cbmlib.device import mixed_precision
from cbmlib.errors import CbmlibError
from cbmlib.models.settings import Settings

READS_IMAGES = True
untrained = untrained_network


def prepared(data: ConceptData, device: str | torch.device) -> ConceptData:
    """Return the data as it is, with its images."""
    return data


def check(data: ConceptData) -> None:
    """Stop unless the data holds images."""
    if not all(isinstance(data[split].x, Images) for split in ("train", "val")):
        raise CbmlibError(
            f"The setting backbone fine-tunes on images, but {data.name} holds features. "
            "Give the images, or leave backbone out."
        )


def pretrained(
    data: ConceptData, settings: Settings, weights: str | Path | None
) -> tuple[Backbone, nn.Module, int]:
    """Return the backbone's record, its pretrained network, and that network's output width."""
    images = data["train"].x
    assert settings.backbone and isinstance(images, Images)
    backbone = settled(Backbone(settings.backbone, size=settings.image_size), images)
    network = pretrained_network(backbone.with_file(weights))
    return backbone, network, output_width(network, backbone.size or 0)


def embed(model: Any, images: Tensor) -> tuple[Tensor, Tensor]:
    """Return the output of the model's encoder, and the network's output that it read."""
    with mixed_precision(images.device, model.training and images.is_cuda):
        pooled = model.backbone(normalised(images, model.spec.backbone)).to(model.centre.dtype)
    return model.encoder(pooled), pooled.detach()
