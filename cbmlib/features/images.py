"""A frozen network that reads images."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from importlib import metadata
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cbmlib.backbones import (
    before_last_block,
    for_inference,
    normalised,
    output_width,
    pretrained_network,
    resized,
)
from cbmlib.backbones.transformers_networks import TransformersNetwork
from cbmlib.data import Images
from cbmlib.device import mixed_precision, small_fits
from cbmlib.features.encoder import Encoder

CPU_PIXELS = 8 * 224**2  # in a float32 batch
GPU_BATCH = 128


class ImageEncoder(Encoder):
    """Reads images with a network of timm or of transformers."""

    def load(self) -> nn.Module:
        network = pretrained_network(self.backbone)
        output_width(network, self.backbone.size or 0)  # names a size that it cannot read
        return before_last_block(network) if self.backbone.is_cut else network

    def fixed_features(self) -> np.ndarray:
        """Read one pattern of stripes and checks, which is drawn without any image library."""
        size = self.backbone.size or 0
        down, across, channel = np.indices((size, size, 3))
        checks = (down // 5 + across // 7) % 2
        pattern = (3 * down + (1 + channel) * across + 85 * channel + 64 * checks) % 256
        return self.network(normalised(torch.tensor(pattern[None]), self.backbone)).numpy()

    def identity(self) -> list[Any]:
        library = "transformers" if isinstance(self.network, TransformersNetwork) else "timm"
        return [*self.network.state_dict().values(), metadata.version(library)]

    def features(self, x: Images, on_rows: Callable[[int], object]) -> np.ndarray:
        pixels = torch.from_numpy(resized(x, self.backbone))
        outputs = []
        for output in self._in_batches(pixels):
            outputs.append(output)
            on_rows(len(output))
        return np.concatenate(outputs)

    @cached_property
    def _fast_network(self) -> nn.Module:
        """The network on its device, in a form that only predicts.

        `for_inference` folds each batch norm into the convolution before it, where it can.
        """
        return for_inference(self.network).to(self.device)

    def _in_batches(self, pixels: Tensor) -> Iterator[np.ndarray]:
        """Yield the features of uint8 images (rows, size, size, 3), a batch at a time.

        `normalised` scales the pixels as the network's training images were. On a CPU, each batch
        runs in a thread of the pool, and `small_fits` keeps PyTorch from starting more. A number in
        bfloat16 takes half the memory, so a batch can then hold twice the pixels.
        """
        network = self._fast_network

        def forward(batch: Tensor) -> np.ndarray:
            with torch.inference_mode(), mixed_precision(self.device, self.in_bfloat16):
                inputs = normalised(batch.to(self.device), self.backbone)
                return network(inputs).float().cpu().numpy()

        if self.device.type != "cpu":
            yield from map(forward, pixels.split(GPU_BATCH))
            return
        # A small batch for each core: no core waits for another, and the layers stay in cache.
        batch_pixels = 2 * CPU_PIXELS if self.in_bfloat16 else CPU_PIXELS
        batches = pixels.split(max(1, batch_pixels // pixels.shape[1] ** 2))
        with ThreadPoolExecutor(torch.get_num_threads()) as pool, small_fits():
            yield from pool.map(forward, batches)
