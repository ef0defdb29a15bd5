"""Pretrained image networks, without their classifiers, and the inputs that each expects."""

from cbmlib.backbones.inputs import GREY_PIXELS, MEAN, STD, normalised, resized
from cbmlib.backbones.last_block import LastBlock, before_last_block
from cbmlib.backbones.networks import (
    for_inference,
    output_width,
    pretrained_network,
    settled,
    untrained_network,
)
from cbmlib.backbones.timm_networks import pretrained
from cbmlib.backbones.views import cropped, random_boxes, random_views

RESNET18, RESNET50 = "resnet18.a1_in1k", "resnet50.a1_in1k"
TORCHVISION_RESNET18, TORCHVISION_RESNET50 = "resnet18.tv_in1k", "resnet50.tv_in1k"  # the papers'

__all__ = [
    "GREY_PIXELS",
    "MEAN",
    "RESNET18",
    "RESNET50",
    "STD",
    "TORCHVISION_RESNET18",
    "TORCHVISION_RESNET50",
    "LastBlock",
    "before_last_block",
    "cropped",
    "for_inference",
    "normalised",
    "output_width",
    "pretrained",
    "pretrained_network",
    "random_boxes",
    "random_views",
    "resized",
    "settled",
    "untrained_network",
]
