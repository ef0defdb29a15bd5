"""A split as batches of tensors, whether it holds features or images."""

import multiprocessing
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from joblib import cpu_count
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from cbmlib.data import Images, Split, pixels
from cbmlib.device import seeded
from cbmlib.errors import CbmlibError
from cbmlib.models.inference import IMAGE_BATCH

FEATURE_BATCH = 1024
MAX_LOADERS = 8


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


class ImageRows:
    """Reads each batch from disk: flipped and cropped for training, and whole otherwise."""

    def __init__(self, images: Images, size: int, c: Tensor, y: Tensor) -> None:
        self.c, self.y = c, y
        self._plan: list[tuple[np.ndarray, int | None]] = []
        workers = loading_workers(y.device)
        self._loader = DataLoader(
            _Batches(images, size),
            batch_size=None,
            sampler=self._plan,
            num_workers=workers,
            persistent_workers=workers > 0,
            pin_memory=y.is_cuda,
            generator=torch.Generator(),  # or it would draw from the run's
        )

    def for_training(self, order: Tensor, batches: int, steps: int) -> Iterator[Rows]:
        # A seed for each batch, so that its crops do not depend on who loads it.
        return self._loaded(order, batches, torch.randint(2**62, [batches])[:steps].tolist())

    def in_order(self) -> Iterator[Rows]:
        batches = -(-len(self.y) // IMAGE_BATCH)
        return self._loaded(torch.arange(len(self.y)), batches, [None] * batches)

    def _loaded(self, order: Tensor, batches: int, seeds: Sequence[int | None]) -> Iterator[Rows]:
        self._plan[:] = zip(np.array_split(order.numpy(), batches), seeds, strict=False)
        device = self.y.device
        for x, rows in zip(self._loader, order.to(device).tensor_split(batches), strict=False):
            if isinstance(x, CbmlibError):
                raise x
            yield Rows(x.to(device, non_blocking=device.type == "cuda"), self.c[rows], self.y[rows])


@dataclass
class _Batches(Dataset[Tensor | CbmlibError]):
    images: Images
    size: int

    def __getitem__(self, batch: tuple[np.ndarray, int | None]) -> Tensor | CbmlibError:
        rows, seed = batch
        try:
            if seed is None:
                return torch.from_numpy(pixels.whole(self.images[rows], self.size))
            with seeded(seed, torch.device("cpu")):
                return torch.from_numpy(pixels.augmented(self.images[rows], self.size))
        except CbmlibError as error:  # raised in a worker, it would come wrapped in a traceback
            return error


def loading_workers(device: torch.device) -> int:
    """None on the CPU, whose cores are busy, and none in a process that may not have children."""
    if device.type == "cpu" or multiprocessing.current_process().daemon:
        return 0
    return min(MAX_LOADERS, cpu_count() - 1)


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
