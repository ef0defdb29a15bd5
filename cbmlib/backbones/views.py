"""Random crops and mirror images of a batch, for training."""

import torch
from torch import Tensor
from torch.nn import functional

CROP_TRIES = 10


def random_views(pixels: Tensor) -> Tensor:
    """Do torchvision's RandomResizedCrop and RandomHorizontalFlip to a batch on any device.

    torchvision's own take one crop for a whole batch. `pixels` are (rows, size, size, 3).
    """
    mirrored = torch.rand(len(pixels), device=pixels.device) < 0.5
    return cropped(pixels, random_boxes(len(pixels), pixels.device), mirrored)


def random_boxes(rows: int, device: torch.device) -> Tensor:
    """Draw a box for each row: its left, top, width and height as shares of the image (rows, 4).

    A box covers from 8% to all of the area, and its sides are in a ratio of at most 4 to 3.
    """
    area, shape = torch.rand(2, rows, CROP_TRIES, 1, device=device)
    ratio = (4 / 3) ** (shape - 0.5)
    tries = (0.08 + 0.92 * area).sqrt() * torch.cat([ratio, 1 / ratio], 2)
    first_to_fit = (tries <= 1).all(2).int().argmax(1)
    sides = tries.take_along_dim(first_to_fit[:, None, None], 1)[:, 0].clamp(max=1)
    return torch.cat([torch.rand_like(sides) * (1 - sides), sides], 1)


def cropped(pixels: Tensor, boxes: Tensor, mirrored: Tensor) -> Tensor:
    """Return each image's box, enlarged to the image's size, as floats from 0 to 255."""
    left, top, width, height = boxes.T[..., None]
    size = pixels.shape[1]
    centres = (torch.arange(size, device=pixels.device) + 0.5) / size  # of the pixels, as shares
    across = left + width * centres.where(~mirrored[:, None], 1 - centres)
    down = top + height * centres
    grid = torch.stack(torch.broadcast_tensors(2 * across[:, None] - 1, 2 * down[..., None] - 1), 3)
    images = pixels.permute(0, 3, 1, 2).float()
    views = functional.grid_sample(images, grid, padding_mode="border", align_corners=False)
    return views.permute(0, 2, 3, 1).contiguous()
