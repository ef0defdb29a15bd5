"""Image networks from timm, without their classifiers, and the inputs that each expects."""

import math
import pickle
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

from cbmlib.data.backbone import Backbone
from cbmlib.data.images import Images, whole
from cbmlib.errors import CbmlibError

RESNET18, RESNET50 = "resnet18.a1_in1k", "resnet50.a1_in1k"
TORCHVISION_RESNET18, TORCHVISION_RESNET50 = "resnet18.tv_in1k", "resnet50.tv_in1k"  # the papers'
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # ImageNet's
CROP_TRIES = 10
GREY_PIXELS = "pixels"  # the name of no network at all
_UNREADABLE = (OSError, EOFError, RuntimeError, TypeError, SafetensorError, pickle.UnpicklingError)


def untrained(name: str) -> nn.Module:
    return _create(name, num_classes=0)


def held_network(backbone: Backbone | None, is_fine_tuned: bool) -> nn.Module:
    """Return the part of a backbone that a model holds and trains, with random weights."""
    if backbone and is_fine_tuned:
        return untrained(backbone.name)
    if backbone and backbone.is_cut:
        return LastBlock(untrained(backbone.name), backbone.size or 0)
    return nn.Identity()


def pretrained(name: str, weights: str | Path | None) -> nn.Module:
    """The weights are downloaded, unless `weights` names a local file."""
    network = _create(name, num_classes=0, pretrained=weights is None)
    if weights is not None:
        path = Path(weights).expanduser()
        try:
            safe = path.suffix == ".safetensors"
            state = load_file(path) if safe else torch.load(path, "cpu", weights_only=True)
            missing, extra = network.load_state_dict(state, strict=False)
        except _UNREADABLE as error:
            raise CbmlibError(f"{path} does not hold plain weights for {name}.") from error
        if missing:
            raise CbmlibError(f"{path} lacks {missing[0]}. Give a state dict of {name}.")
        # Only the classifier may be left over. A deeper network has all that a shallower one has.
        if extra and (foreign := sorted(set(extra) - set(_create(name).state_dict()))):
            raise CbmlibError(
                f"{path} has {foreign[0]}, which {name} lacks, so it is another network's. "
                "Name that network as the backbone."
            )
    return network.eval()


@torch.no_grad()
def output_width(network: nn.Module, size: int) -> int:
    try:
        return network(torch.zeros(1, 3, size, size)).shape[1]
    except (AssertionError, RuntimeError) as error:
        raise CbmlibError(
            f"The backbone cannot read images of {size} pixels ({error}). Change image_size."
        ) from error


class LastBlock(nn.Module):
    """A ResNet's last residual block and its pooling, on what `before_last_block` gives."""

    def __init__(self, network: nn.Module, size: int) -> None:
        super().__init__()
        resnet = _resnet(network)
        self.block, self.width = resnet.layer4[-1], resnet.num_features
        side = math.ceil(size / (32 if len(resnet.layer4) > 1 else 16))  # the first block halves it
        self.shape = side, side, self.block.conv1.in_channels
        self.block.to(memory_format=torch.channels_last)  # as its input is, which saves a fifth

    def forward(self, activations: Tensor) -> Tensor:
        return self.block(activations.unflatten(1, self.shape).permute(0, 3, 1, 2)).mean((2, 3))


def before_last_block(network: nn.Module) -> nn.Module:
    """Cut so that it gives that block's input, as (rows, height * width * channels)."""
    from torchvision.ops import Permute  # slow to import

    resnet = _resnet(network)
    del resnet.layer4[-1]
    resnet.global_pool = nn.Sequential(Permute([0, 2, 3, 1]), nn.Flatten())
    return resnet


def _resnet(network: nn.Module) -> Any:
    if type(network).__name__ != "ResNet":
        raise CbmlibError(
            f"last_block needs a ResNet, and not a {type(network).__name__}. "
            f"Name one as the backbone, such as {TORCHVISION_RESNET18}."
        )
    return network


def settled(backbone: Backbone, images: Images) -> Backbone:
    """With its own size if none was given, and the range of these training images' pixels."""
    size = backbone.size or _configuration(backbone)["input_size"][-1]
    return replace(backbone, size=size, pixel_range=backbone.pixel_range or images.pixel_range)


def resized(images: Images, backbone: Backbone) -> np.ndarray:
    """Whole, as uint8 (rows, size, size, 3)."""
    assert backbone.size
    name = _configuration(backbone)["interpolation"].upper()
    resampling = getattr(Image.Resampling, name, Image.Resampling.BILINEAR)
    return whole(images, backbone.size, resampling, backbone.pixel_range)


def random_views(pixels: Tensor) -> Tensor:
    """torchvision's RandomResizedCrop and RandomHorizontalFlip, for a batch on any device.

    torchvision's own take one crop for a whole batch. `pixels` are (rows, size, size, 3).
    """
    mirrored = torch.rand(len(pixels), device=pixels.device) < 0.5
    return cropped(pixels, random_boxes(len(pixels), pixels.device), mirrored)


def random_boxes(rows: int, device: torch.device) -> Tensor:
    """Left, top, width and height as shares (rows, 4): 8% to all of the area, at most 4 to 3."""
    area, shape = torch.rand(2, rows, CROP_TRIES, 1, device=device)
    ratio = (4 / 3) ** (shape - 0.5)
    tries = (0.08 + 0.92 * area).sqrt() * torch.cat([ratio, 1 / ratio], 2)
    first_to_fit = (tries <= 1).all(2).int().argmax(1)
    sides = tries.take_along_dim(first_to_fit[:, None, None], 1)[:, 0].clamp(max=1)
    return torch.cat([torch.rand_like(sides) * (1 - sides), sides], 1)


def cropped(pixels: Tensor, boxes: Tensor, mirrored: Tensor) -> Tensor:
    """Each box, enlarged to the whole image. The values are floats from 0 to 255."""
    (left, top, width, height), size = boxes.T[..., None], pixels.shape[1]
    steps = (torch.arange(size, device=pixels.device) + 0.5) / size  # the pixels' centres
    across, down = left + width * steps.where(~mirrored[:, None], 1 - steps), top + height * steps
    grid = torch.stack(torch.broadcast_tensors(2 * across[:, None] - 1, 2 * down[..., None] - 1), 3)
    images = pixels.permute(0, 3, 1, 2).float()
    views = functional.grid_sample(images, grid, padding_mode="border", align_corners=False)
    return views.permute(0, 2, 3, 1).contiguous()


def normalised(pixels: Tensor, backbone: Backbone) -> Tensor:
    """From 0 to 255 as (rows, height, width, 3), to floats (rows, 3, height, width)."""
    mean, std = _statistics(backbone, pixels.device)
    return ((pixels / 255 - mean) / std).permute(0, 3, 1, 2)


@cache
@torch.inference_mode(False)
def _statistics(backbone: Backbone, device: torch.device) -> Tensor:
    own = _configuration(backbone)
    return torch.tensor([own["mean"], own["std"]], device=device)  # once: a GPU waits for a copy


def _configuration(backbone: Backbone) -> dict[str, Any]:
    """What timm says of the inputs that the network was trained on."""
    usual = {"mean": MEAN, "std": STD, "interpolation": "bilinear", "input_size": (3, 224, 224)}
    if backbone.name == GREY_PIXELS or not backbone.own_inputs:
        return usual
    try:
        own = _timm(backbone.name).get_pretrained_cfg(backbone.name)
    except RuntimeError as error:
        raise CbmlibError(f"Unknown backbone {backbone.name!r}. Check its tag.") from error
    return usual if own is None else vars(own)


def for_inference(network: nn.Module) -> nn.Module:
    """The same function, with batch norm folded into the convolutions where that can be done."""
    from torch.fx.experimental.optimization import fuse  # slow to import

    with suppress(Exception):  # tracing fails, in many ways, on code that branches on its input
        network = fuse(network)
    return network.to(memory_format=torch.channels_last)


def _timm(name: str) -> Any:
    import timm  # slow to import, and the quick scale never needs it

    if not timm.is_model(name):
        raise CbmlibError(f"Unknown backbone {name!r}. Give a timm name such as {RESNET50}.")
    return timm


def _create(name: str, **options: Any) -> nn.Module:
    timm = _timm(name)
    try:
        with torch.random.fork_rng([], enabled=not options):  # a mere look draws no numbers
            return timm.create_model(name, **options)
    except Exception as error:  # the hub's client has many ways to fail
        raise CbmlibError(
            f"Cannot get the pretrained weights of {name} ({type(error).__name__}). "
            "Check the name and the network, or give a local file as `weights`."
        ) from error
