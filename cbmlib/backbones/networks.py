"""From a backbone's name to its network, whichever library builds it.

A `Backbone` is a record that describes a pretrained image network. A blueprint is all that timm or
transformers needs to build that network, but for its weights. A backbone stores its blueprint as
JSON, unless its name is in the list of networks that comes with timm.
"""

import json
import math
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

import torch
from torch import nn

from cbmlib.backbones.inputs import GREY_PIXELS, expected_inputs
from cbmlib.backbones.timm_networks import TimmBlueprint, listed_name, registered
from cbmlib.backbones.transformers_networks import TransformersBlueprint
from cbmlib.data.backbone import IMAGE_BACKBONE, Backbone
from cbmlib.data.images import Images
from cbmlib.errors import CbmlibError

Blueprint = TimmBlueprint | TransformersBlueprint
CLASS_NAMES = ("id2label", "label2id")  # of the classifier, which is left out


def settled(backbone: Backbone, images: Images) -> Backbone:
    """Fill in what the user left open: where the network is, its size, and the pixels' range.

    The size is rounded up to whole patches, since a ViT would not see the rest of an image.
    """
    is_network = backbone.name != GREY_PIXELS
    if is_network and not backbone.blueprint and not listed_name(str(backbone.name)):
        backbone = backbone.located()
        backbone = replace(backbone, blueprint=json.dumps(asdict(_read_blueprint(backbone))))
    native_size = expected_inputs(backbone)["input_size"][-1]
    size = backbone.size or native_size
    if is_network and size != native_size and backbone.own_inputs:
        patch = _blueprint(backbone).patch_size()
        size = patch * math.ceil(size / patch)
    return replace(backbone, size=size, pixel_range=backbone.pixel_range or images.pixel_range)


def _read_blueprint(backbone: Backbone) -> Blueprint:
    """Read the config.json of a network that lies in a folder or on Hugging Face's hub.

    `backbone.source()` is that folder, or else the name on the hub, which has the form owner/name.
    timm writes the key "architecture" into the file, and transformers writes "model_type".
    """
    from huggingface_hub import hf_hub_download  # slow to import

    source = backbone.source()
    if not backbone.folder and "/" not in source:
        raise CbmlibError(
            f"Unknown backbone {backbone.name!r}. Give a timm name such as {IMAGE_BACKBONE}, a "
            "Hugging Face name such as facebook/dinov2-small, or a folder."
        )
    try:
        is_local = backbone.folder is not None
        file = Path(source, "config.json") if is_local else hf_hub_download(source, "config.json")
        stored = json.loads(Path(file).read_bytes())
        config = {key: value for key, value in stored.items() if key not in CLASS_NAMES}
    except Exception as error:  # the hub's client has many ways to fail
        raise CbmlibError(
            f"Cannot get the config.json of the image encoder {source} ({type(error).__name__}). "
            "Check the name and the network, or name a folder that holds the encoder."
        ) from error
    if "architecture" in config:
        return TimmBlueprint.from_config(config)
    if "model_type" in config:
        return TransformersBlueprint.from_config(config, source)
    raise CbmlibError(f"Neither timm nor transformers saved {source}. Name another backbone.")


def _blueprint(backbone: Backbone) -> Blueprint:
    """Return the blueprint that a backbone stores, or else the one in timm's own list.

    Of the two kinds, only timm's has the field "architecture".
    """
    if not backbone.blueprint:
        return registered(backbone.name)
    fields = json.loads(backbone.blueprint)
    return TimmBlueprint(**fields) if "architecture" in fields else TransformersBlueprint(**fields)


def pretrained_network(backbone: Backbone) -> nn.Module:
    """Return a settled backbone's network, with its pretrained weights, in evaluation mode."""
    assert backbone.size
    return _blueprint(backbone).pretrained(backbone, backbone.size)


def untrained_network(backbone: Backbone) -> nn.Module:
    """Return a settled backbone's network, with random weights."""
    assert backbone.size
    return _blueprint(backbone).build(backbone.size)


@torch.no_grad()
def output_width(network: nn.Module, size: int) -> int:
    """Return how many features the network gives, or stop if it cannot read that size."""
    try:
        return network(torch.zeros(1, 3, size, size)).shape[1]
    except (AssertionError, RuntimeError, ValueError) as error:
        raise CbmlibError(
            f"The backbone cannot read images of {size} pixels ({error}). Change image_size."
        ) from error


def for_inference(network: nn.Module) -> nn.Module:
    """Return the same function, with batch norm folded into the convolutions where it can be."""
    from torch.fx.experimental.optimization import fuse  # slow to import

    with suppress(Exception):  # tracing fails, in many ways, on code that branches on its input
        network = fuse(network)
    return nn.utils.convert_conv2d_weight_memory_format(network, torch.channels_last)
