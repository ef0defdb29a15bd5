"""A ResNet in two parts: its last block, which a model trains, and the frozen rest."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from cbmlib.errors import CbmlibError


class LastBlock(nn.Module):
    """A ResNet's last residual block and its pooling, on what `before_last_block` gives."""

    def __init__(self, network: nn.Module, size: int) -> None:
        super().__init__()
        resnet = _resnet(network)
        self.block = resnet.layer4[-1]
        self.width = resnet.num_features  # of its output
        side = math.ceil(size / (32 if len(resnet.layer4) > 1 else 16))  # the first block halves it
        self.shape = side, side, self.block.conv1.in_channels  # of one row of its input
        self.block.to(memory_format=torch.channels_last)  # as its input is, which saves a fifth

    def forward(self, activations: Tensor) -> Tensor:
        maps = activations.unflatten(1, self.shape).permute(0, 3, 1, 2)  # channels come second
        return self.block(maps).mean((2, 3))


def before_last_block(network: nn.Module) -> nn.Module:
    """Cut the last block off a ResNet, which then gives (rows, height * width * channels)."""
    from torchvision.ops import Permute  # slow to import

    resnet = _resnet(network)
    del resnet.layer4[-1]
    resnet.global_pool = nn.Sequential(Permute([0, 2, 3, 1]), nn.Flatten())
    return resnet


def _resnet(network: nn.Module) -> Any:
    """Return the network, or stop if it is not a ResNet.

    It goes by the class's name, which needs no import of timm. The result is typed `Any`, so that
    callers can use a ResNet's own attributes, such as `layer4`.
    """
    if type(network).__name__ != "ResNet":
        raise CbmlibError(
            f"last_block needs a ResNet of timm, and not a {type(network).__name__}. "
            "Name one as the backbone, such as resnet18.tv_in1k."
        )
    return network
