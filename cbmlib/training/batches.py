"""A split as batches of tensors, whether it holds features or images."""

import math
import warnings
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from cbmlib.backbones import resized
from cbmlib.data import Images, Split
from cbmlib.data.base import Backbone
from cbmlib.models.base import Batch
from cbmlib.models.inference import IMAGE_BATCH

FEATURE_BATCH = 1024
BATCHES_AHEAD = 4


@dataclass
class FeatureRows:
    """On the CPU, `x` is the split's own array, which may be a mapped file. A GPU holds a copy."""

    x: Tensor
    places: Tensor  # of these rows in `x`
    c: Tensor
    y: Tensor

    def for_training(self, order: Tensor, batches: int, steps: int) -> Iterator[Batch]:
        return map(self._batch, order.to(self.y.device).tensor_split(batches)[:steps])

    def in_order(self) -> Iterator[Batch]:
        return map(
            self._batch, torch.arange(len(self.y), device=self.y.device).split(FEATURE_BATCH)
        )

    def _batch(self, rows: Tensor) -> Batch:
        return Batch(self.x.index_select(0, self.places[rows]), self.c[rows], self.y[rows])


@dataclass
class ImageRows:
    """Reads each batch from disk: flipped and cropped for training, and whole otherwise.

    Threads load the next batches during a step. Unlike a DataLoader's processes, they also work
    inside a grid's worker, and in a script without a `__main__` guard.
    """

    images: Images
    backbone: Backbone
    c: Tensor
    y: Tensor

    def for_training(self, order: Tensor, batches: int, steps: int) -> Iterator[Batch]:
        return self._loaded(order, batches, torch.randint(2**62, [batches])[:steps].tolist())

    def in_order(self) -> Iterator[Batch]:
        batches = math.ceil(len(self.y) / IMAGE_BATCH)
        return self._loaded(torch.arange(len(self.y)), batches, [None] * batches)

    def _loaded(self, order: Tensor, batches: int, seeds: Sequence[int | None]) -> Iterator[Batch]:
        device, plan = self.y.device, zip(order.tensor_split(batches), seeds, strict=False)
        with ThreadPoolExecutor(2) as pool:
            submitted = (pool.submit(self._pixels, rows.numpy(), seed) for rows, seed in plan)
            ahead = deque(islice(submitted, BATCHES_AHEAD))
            for rows in order.to(device).tensor_split(batches)[: len(seeds)]:
                x = ahead.popleft().result().to(device, non_blocking=self.y.is_cuda)
                ahead.extend(islice(submitted, 1))
                yield Batch(x, self.c[rows], self.y[rows])

    def _pixels(self, rows: np.ndarray, seed: int | None) -> Tensor:
        x = resized(self.images[rows], self.backbone, seed)
        return torch.from_numpy(x).pin_memory() if self.y.is_cuda else torch.from_numpy(x)


Rows = FeatureRows | ImageRows


def rows_of(
    split: Split, backbone: Backbone | None, device: torch.device, chosen: np.ndarray | None = None
) -> Rows:
    """`chosen` is a mask over the split's rows."""
    places = np.arange(len(split)) if chosen is None else np.flatnonzero(chosen)
    c, y = (torch.from_numpy(array[places]).to(device) for array in (split.c, split.y))
    if backbone and isinstance(split.x, Images):
        return ImageRows(split.x[places], backbone, c, y)
    with warnings.catch_warnings(action="ignore"):  # that it is read-only: it is never written
        x = torch.from_numpy(np.ascontiguousarray(split.features))
    return FeatureRows(x.to(device), torch.from_numpy(places).to(device), c, y)
