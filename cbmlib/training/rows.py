"""A split as batches of tensors, whether it holds features or images."""

import math
import warnings
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cbmlib.data import Images, Split
from cbmlib.data.images import augmented, whole
from cbmlib.models.inference import IMAGE_BATCH

FEATURE_BATCH = 1024
BATCHES_AHEAD = 4


class Rows(NamedTuple):
    """A batch."""

    x: Tensor
    c: Tensor
    y: Tensor

    @classmethod
    def of(cls, split: Split, device: torch.device) -> "Rows":
        arrays = (split.features, split.c, split.y)
        return cls(*(torch.from_numpy(array.copy()).to(device) for array in arrays))


@dataclass
class FeatureRows:
    """On the CPU, `x` is the split's own array, which may be a mapped file. A GPU holds a copy."""

    x: Tensor
    places: Tensor  # of these rows in `x`
    c: Tensor
    y: Tensor

    def for_training(self, order: Tensor, batches: int, steps: int) -> Iterator[Rows]:
        order = order.to(self.y.device)
        parts = (whole[order].tensor_split(batches)[:steps] for whole in self._small_parts)
        return map(self._batch, *parts)

    def in_order(self) -> Iterator[Rows]:
        return map(self._batch, *(whole.split(FEATURE_BATCH) for whole in self._small_parts))

    @property
    def _small_parts(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.places, self.c, self.y

    def _batch(self, places: Tensor, c: Tensor, y: Tensor) -> Rows:
        return Rows(self.x.index_select(0, places), c, y)


@dataclass
class ImageRows:
    """Reads each batch from disk: flipped and cropped for training, and whole otherwise.

    Threads load the next batches during a step. Unlike a DataLoader's processes, they also work
    inside a grid's worker, and in a script without a `__main__` guard.
    """

    images: Images
    size: int
    c: Tensor
    y: Tensor

    def for_training(self, order: Tensor, batches: int, steps: int) -> Iterator[Rows]:
        return self._loaded(order, batches, torch.randint(2**62, [batches])[:steps].tolist())

    def in_order(self) -> Iterator[Rows]:
        batches = math.ceil(len(self.y) / IMAGE_BATCH)
        return self._loaded(torch.arange(len(self.y)), batches, [None] * batches)

    def _loaded(self, order: Tensor, batches: int, seeds: Sequence[int | None]) -> Iterator[Rows]:
        device, plan = self.y.device, zip(order.tensor_split(batches), seeds, strict=False)
        with ThreadPoolExecutor(2) as pool:
            submitted = (pool.submit(self._pixels, rows.numpy(), seed) for rows, seed in plan)
            ahead = deque(islice(submitted, BATCHES_AHEAD))
            for rows in order.to(device).tensor_split(batches)[: len(seeds)]:
                x = ahead.popleft().result().to(device, non_blocking=self.y.is_cuda)
                ahead.extend(islice(submitted, 1))
                yield Rows(x, self.c[rows], self.y[rows])

    def _pixels(self, rows: np.ndarray, seed: int | None) -> Tensor:
        some, size = self.images[rows], self.size
        x = whole(some, size) if seed is None else augmented(some, size, seed)
        return torch.from_numpy(x).pin_memory() if self.y.is_cuda else torch.from_numpy(x)


SplitRows = FeatureRows | ImageRows


def rows_of(
    split: Split, image_size: int, device: torch.device, chosen: np.ndarray | None = None
) -> SplitRows:
    """`chosen` is a mask over the split's rows."""
    places = np.arange(len(split)) if chosen is None else np.flatnonzero(chosen)
    c, y = (torch.from_numpy(array[places]).to(device) for array in (split.c, split.y))
    if isinstance(split.x, Images):
        return ImageRows(split.x[places], image_size, c, y)
    with warnings.catch_warnings(action="ignore"):  # that it is read-only: it is never written
        x = torch.from_numpy(np.ascontiguousarray(split.x))
    return FeatureRows(x.to(device), torch.from_numpy(places).to(device), c, y)
