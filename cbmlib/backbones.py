"""Image networks from timm, without their classifiers, and the inputs that they expect."""

import os
import pickle
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from cbmlib.errors import CbmlibError

RESNET18, RESNET50 = "resnet18.a1_in1k", "resnet50.a1_in1k"
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # ImageNet's
_UNREADABLE = (OSError, EOFError, RuntimeError, TypeError, SafetensorError, pickle.UnpicklingError)


def untrained(name: str) -> nn.Module:
    return _create(name, download=False)


def pretrained(name: str, weights: str | Path | None) -> nn.Module:
    """The weights are downloaded, unless `weights` names a local file."""
    if not isinstance(weights, str | os.PathLike | None):
        raise CbmlibError(f"weights must be a file's path, not a {type(weights).__name__}.")
    network = _create(name, download=weights is None)
    if weights is not None:
        path = Path(weights).expanduser()
        try:
            safe = path.suffix == ".safetensors"
            state = load_file(path) if safe else torch.load(path, "cpu", weights_only=True)
            missing = network.load_state_dict(state, strict=False).missing_keys
        except _UNREADABLE as error:
            raise CbmlibError(f"{path} does not hold plain weights for {name}.") from error
        if missing:
            raise CbmlibError(f"{path} lacks {missing[0]}. Give a state dict of {name}.")
    return network.eval()


@torch.no_grad()
def output_width(network: nn.Module, size: int) -> int:
    try:
        return network(torch.zeros(1, 3, size, size)).shape[1]
    except (AssertionError, RuntimeError) as error:
        raise CbmlibError(
            f"The backbone cannot read images of {size} pixels ({error}). Change image_size."
        ) from error


def normalised(pixels: Tensor) -> Tensor:
    """From uint8 (rows, height, width, 3) to floats (rows, 3, height, width)."""
    mean, std = _statistics(pixels.device)
    return ((pixels / 255 - mean) / std).permute(0, 3, 1, 2)


@cache
@torch.inference_mode(False)
def _statistics(device: torch.device) -> Tensor:
    return torch.tensor([MEAN, STD], device=device)  # once, since a GPU waits for each copy


def for_inference(network: nn.Module) -> nn.Module:
    """The same function, with batch norm folded into the convolutions where that can be done."""
    from torch.fx.experimental.optimization import fuse  # slow to import

    with suppress(Exception):  # tracing fails, in many ways, on code that branches on its input
        network = fuse(network)
    return network.to(memory_format=torch.channels_last)


def _create(name: str, download: bool) -> nn.Module:
    import timm  # slow to import, and the quick scale never needs it

    if not timm.is_model(name):
        raise CbmlibError(f"Unknown backbone {name!r}. Give a timm name such as {RESNET50}.")
    try:
        return timm.create_model(name, pretrained=download, num_classes=0)
    except Exception as error:  # the hub's client has many ways to fail
        raise CbmlibError(
            f"Cannot get the pretrained weights of {name} ({type(error).__name__}). "
            "Check the name and the network, or give a local file as `weights`."
        ) from error
