"""A split as batches of tensors, whether it holds features or images.

A split holds the inputs `x` of some rows, their concepts `c` and their labels `y`. A backbone is
the pretrained network that reads images, and `resized` gives them as bytes at its `size`.
"""

import math
import tempfile
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from cbmlib.backbones import random_views, resized
from cbmlib.data import Images, Split
from cbmlib.data.backbone import Backbone
from cbmlib.environment import cache_folder, progress, require_writable_cache
from cbmlib.models.base import Batch, Spec
from cbmlib.models.inputs import IMAGE_BATCH

FEATURE_BATCH = 1024  # rows, outside training
DECODED_AT_ONCE = 512  # images
CARD_SHARE = 0.25  # of a GPU's free memory, which the activations and other runs need too
HOST_BYTES = 2 * 10**9  # of decoded images that are kept in memory


@dataclass
class Rows:
    """Some rows of a split, as tensors.

    `x` holds features, or images as bytes. It lies on the device, unless it is too large. On the
    CPU, features are the split's own array, which may be a mapped file.
    """

    x: Tensor
    places: Tensor  # of these rows in `x`
    c: Tensor
    y: Tensor

    @property
    def has_images(self) -> bool:
        return self.x.dtype == torch.uint8

    def only(self, chosen: np.ndarray) -> "Rows":
        """Return the rows under the mask `chosen`. They share `x` with these."""
        mask = torch.from_numpy(chosen)
        return replace(self, places=self.places[mask], c=self.c[mask], y=self.y[mask])

    def for_training(self, order: Tensor, batches: int, steps: int) -> Iterator[Batch]:
        """Yield at most `steps` batches of the rows in `order`, with random views of images."""
        for x, c, y in self._batches(order, batches, steps):
            yield Batch(random_views(x) if self.has_images else x, c, y)

    def in_order(self, spec: Spec | None = None) -> Iterator[Batch]:
        """Return batches for prediction, in the rows' own order and of a size that suits `spec`."""
        size = IMAGE_BATCH if self.has_images else FEATURE_BATCH
        batches = math.ceil(len(self.y) / (spec.batch_rows(size) if spec else size))
        return self._batches(torch.arange(len(self.y)), batches, batches)

    def _batches(self, order: Tensor, batches: int, steps: int) -> Iterator[Batch]:
        """Cut the rows in `order` into that many equal `batches`, and yield the first `steps`.

        `order` indexes these rows, and `places` leads from there to the rows of the shared `x`.
        Each batch's inputs are moved to the labels' device, since `x` may have been too large for
        it.
        """
        rows = order.to(self.y.device)  # once an epoch, since a GPU waits for the copy
        columns = self.places[order.to(self.x.device)], self.c[rows], self.y[rows]
        pieces = [column.tensor_split(batches)[:steps] for column in columns]
        for places, c, y in zip(*pieces, strict=True):
            yield Batch(self.x.index_select(0, places).to(y.device), c, y)


def rows_of(split: Split, backbone: Backbone | None, device: torch.device) -> Rows:
    """Return the split as tensors. Any images are decoded at the size that `backbone` reads."""
    if backbone and isinstance(split.x, Images):
        x = _decoded(split.x, backbone, device)
    else:
        with warnings.catch_warnings(action="ignore"):  # that it is read-only: it is never written
            x = torch.from_numpy(np.ascontiguousarray(split.features)).to(device)
    c = torch.tensor(split.c, device=device)
    y = torch.tensor(split.y, device=device)
    return Rows(x, torch.arange(len(x), device=x.device), c, y)


def _decoded(images: Images, backbone: Backbone, device: torch.device) -> Tensor:
    """Return uint8 (rows, size, size, 3): on the device if it fits, or else in a mapped file.

    That file lies in the cache's folder and has no name, so it goes when the tensor does.
    """
    assert backbone.size
    shape = len(images), backbone.size, backbone.size, 3
    parts = [slice(row, row + DECODED_AT_ONCE) for row in range(0, len(images), DECODED_AT_ONCE)]
    room = CARD_SHARE * torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else HOST_BYTES
    if math.prod(shape) <= room:
        x = torch.empty(shape, dtype=torch.uint8, device=device)
        for part in progress(parts, "decoding images"):
            x[part] = torch.from_numpy(resized(images[part], backbone))
        return x
    require_writable_cache()
    with tempfile.TemporaryFile(dir=cache_folder()) as file:
        for part in progress(parts, "decoding images"):
            file.write(resized(images[part], backbone).data)
        file.flush()
        return torch.from_numpy(np.memmap(file, np.uint8, "c", shape=shape))
