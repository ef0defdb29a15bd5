"""A split as batches of tensors, whether it holds features or images."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from cbmlib.data import Images, Split, pixels
from cbmlib.models.inference import IMAGE_BATCH


class Rows(NamedTuple):
    x: Tensor
    c: Tensor
    y: Tensor

    @classmethod
    def of(cls, split: Split, device: torch.device) -> "Rows":
        arrays = (split.features, split.c, split.y)
        return cls(*(torch.from_numpy(array.copy()).to(device) for array in arrays))

    def for_training(self, rows: Tensor) -> "Rows":
        return Rows(self.x[rows], self.c[rows], self.y[rows])

    def in_order(self) -> Iterator["Rows"]:
        return map(Rows, *(tensor.split(1024) for tensor in self))


@dataclass(frozen=True)
class ImageRows:
    """Reads each batch from disk: flipped and cropped for training, and whole otherwise."""

    images: Images
    size: int
    c: Tensor
    y: Tensor

    def for_training(self, rows: Tensor) -> Rows:
        x = pixels.augmented(self.images[rows.cpu().numpy()], self.size)
        return Rows(torch.from_numpy(x).to(self.y.device), self.c[rows], self.y[rows])

    def in_order(self) -> Iterator[Rows]:
        for start in range(0, len(self.y), IMAGE_BATCH):
            rows = slice(start, start + IMAGE_BATCH)
            x = pixels.whole(self.images[rows], self.size)
            yield Rows(torch.from_numpy(x).to(self.y.device), self.c[rows], self.y[rows])


def rows_of(split: Split, image_size: int, device: torch.device) -> Rows | ImageRows:
    if not isinstance(split.x, Images):
        return Rows.of(split, device)
    c, y = (torch.from_numpy(array.copy()).to(device) for array in (split.c, split.y))
    return ImageRows(split.x, image_size, c, y)
