"""Images as a network expects them: resized, and normalised as its training images were."""

import json
from functools import cache
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from cbmlib.backbones import timm_networks
from cbmlib.data.backbone import Backbone
from cbmlib.data.images import Images, whole

MEAN = 0.485, 0.456, 0.406  # of ImageNet's red, green and blue
STD = 0.229, 0.224, 0.225
USUAL_INPUTS = {"mean": MEAN, "std": STD, "interpolation": "bilinear", "input_size": (3, 224, 224)}
GREY_PIXELS = "pixels"  # the name of no network at all


def expected_inputs(backbone: Backbone) -> dict[str, Any]:
    """Return what is known of the images that the network was trained on, in timm's terms."""
    if backbone.name == GREY_PIXELS or not backbone.own_inputs:
        return USUAL_INPUTS
    if backbone.blueprint:
        return USUAL_INPUTS | json.loads(backbone.blueprint)["inputs"]
    return USUAL_INPUTS | timm_networks.registered(backbone.name).inputs


def resized(images: Images, backbone: Backbone) -> np.ndarray:
    """Return the whole images at the backbone's size, as uint8 (rows, size, size, 3)."""
    assert backbone.size
    name = expected_inputs(backbone)["interpolation"].upper()
    resampling = getattr(Image.Resampling, name, Image.Resampling.BILINEAR)
    return whole(
        images, backbone.size, resampling, backbone.pixel_range, backbone.first_frame_on_white
    )


def normalised(pixels: Tensor, backbone: Backbone) -> Tensor:
    """Turn values from 0 to 255, (rows, height, width, 3), into floats (rows, 3, height, width)."""
    mean, std = _statistics(backbone, pixels.device)
    return ((pixels / 255 - mean) / std).permute(0, 3, 1, 2)


@cache  # a GPU would wait for the copy in every step
@torch.inference_mode(False)
def _statistics(backbone: Backbone, device: torch.device) -> Tensor:
    """Return the mean and the deviation of each colour (2, 3) that the network expects.

    The result is cached, so it is made outside inference mode: a tensor from that mode could not
    take part in later training.
    """
    inputs = expected_inputs(backbone)
    return torch.tensor([inputs["mean"], inputs["std"]], device=device)
