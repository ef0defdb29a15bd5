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
    random_views,
    resized,
)
from cbmlib.backbones.transformers_networks import TransformersNetwork
from cbmlib.data import Images
from cbmlib.device import mixed_precision, seeded, small_fits
from cbmlib.features.encoder import CPU, Encoder

CPU_PIXELS = 8 * 224**2  # in a float32 batch
GPU_BATCH = 128


class ImageEncoder(Encoder):
    def load(self) -> nn.Module:
        network = pretrained_network(self.backbone)
        output_width(network, self.backbone.size or 0)  # names a size that it cannot read
        return before_last_block(network) if self.backbone.is_cut else network

    def fixed_features(self) -> np.ndarray:
        """Read one pattern of stripes and checks, which is drawn without any image library."""
        down, across, channel = np.indices((self.backbone.size or 0,) * 2 + (3,))
        checks = (down // 5 + across // 7) % 2
        pattern = (3 * down + (1 + channel) * across + 85 * channel + 64 * checks) % 256
        return self.network(normalised(torch.tensor(pattern[None]), self.backbone)).numpy()

    def identity(self) -> list[Any]:
        library = "transformers" if isinstance(self.network, TransformersNetwork) else "timm"
        return [*self.network.state_dict().values(), metadata.version(library)]

    def features(self, x: Images, seed: int | None, on_rows: Callable[[int], object]) -> np.ndarray:
        pixels = torch.from_numpy(resized(x, self.backbone))
        outputs = []
        for output in self._in_batches(pixels if seed is None else _viewed(pixels, seed)):
            outputs.append(output)
            on_rows(len(output))
        return np.concatenate(outputs)

    @cached_property
    def _fast_network(self) -> nn.Module:
        return for_inference(self.network).to(self.device)

    def _in_batches(self, pixels: Tensor) -> Iterator[np.ndarray]:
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


def _viewed(pixels: Tensor, seed: int) -> Tensor:
    with seeded(seed, CPU):
        return torch.cat([random_views(batch).round().byte() for batch in pixels.split(32)])
