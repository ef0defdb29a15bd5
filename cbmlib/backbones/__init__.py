"""Pretrained image networks, without their classifiers, and the inputs that each expects."""

from cbmlib.backbones.inputs import GREY_PIXELS, normalised, resized
from cbmlib.backbones.last_block import LastBlock, before_last_block
from cbmlib.backbones.networks import (
    for_inference,
    output_width,
    pretrained_network,
    settled,
    untrained_network,
)
from cbmlib.backbones.views import random_views

RESNET50 = "resnet50.a1_in1k"
# The papers use these weights.
TORCHVISION_RESNET18 = "resnet18.tv_in1k"
TORCHVISION_RESNET50 = "resnet50.tv_in1k"

__all__ = [
    "GREY_PIXELS",
    "RESNET50",
    "TORCHVISION_RESNET18",
    "TORCHVISION_RESNET50",
    "LastBlock",
    "before_last_block",
    "for_inference",
    "normalised",
    "output_width",
    "pretrained_network",
    "random_views",
    "resized",
    "settled",
    "untrained_network",
]
