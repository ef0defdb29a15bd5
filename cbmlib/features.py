"""Frozen backbone features, computed once and cached."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from tqdm import tqdm

from cbmlib import cache
from cbmlib.backbones import (
    RESNET50,
    for_inference,
    normalised,
    output_width,
    pretrained,
)
from cbmlib.data import ConceptData, Images, Split
from cbmlib.data.images import augmented, whole
from cbmlib.device import choose_device, mixed_precision, provenance, small_fits, uses_bfloat16
from cbmlib.environment import cache_folder
from cbmlib.errors import CbmlibError

CODE = ("features.py", "backbones.py", "data/images.py")
CHUNK = 512  # images per cache entry: an interrupted run loses at most this many
CPU_PIXELS = 8 * 224**2  # in a float32 batch
GPU_BATCH = 128


def extract(
    data: ConceptData,
    backbone: str = RESNET50,
    size: int = 224,
    *,
    views: int = 0,
    weights: str | Path | None = None,
    device: str | torch.device = "auto",
) -> ConceptData:
    """Replace each split's images by a frozen backbone's pooled features, which are cached.

    Parameters
    ----------
    data : ConceptData
    backbone : str
        A timm name. "pixels" flattens the grey image instead.
    size : int
        Images are resized whole to `size` by `size` pixels.
    views : int
        Adds that many random crops of each training image to the training split.
    weights : path, optional
        A state dict of the backbone, in place of the download.
    device : str

    Returns
    -------
    ConceptData, in which each `x` is (rows, features)

    Examples
    --------
    >>> rows = Split(Images(np.zeros((3, 8, 8), np.uint8)), np.ones((3, 1)), np.zeros(3, int))
    >>> data = ConceptData("dark", dict.fromkeys(("train", "val", "test"), rows), ["a"], ["y"])
    >>> extract(data, "pixels", size=4)["train"].x.shape
    (3, 16)
    """
    if not isinstance(views, int | np.integer) or views < 0 or (views and backbone == "pixels"):
        raise CbmlibError(f"views must be 0, or with a timm backbone a count, not {views!r}.")
    images = {name: s.x for name, s in data.splits.items() if isinstance(s.x, Images)}
    if not images:
        return data
    read, splits = _reader(backbone, size, weights, device, exact=False), dict(data.splits)
    for name, x in images.items():
        if views and name == "train":
            splits[name] = _with_views(data[name], read(x, f"{data.name} {name}", views))
        else:
            splits[name] = replace(data[name], x=read(x, f"{data.name} {name}", 0))
    return replace(data, splits=splits)


def image_features(
    images: Images, backbone: str, size: int, weights: str | Path | None, device: str | torch.device
) -> np.ndarray:
    """`extract` without labels, and in float32: a saved run must predict alike on any machine."""
    return _reader(backbone, size, weights, device, exact=True)(images, "images", 0)


def _reader(
    backbone: str, size: int, weights: str | Path | None, device: str | torch.device, exact: bool
) -> Callable[[Images, str, int], np.ndarray]:
    if backbone == "pixels":
        return lambda images, *_: _grey_pixels(images, size)
    network = pretrained(backbone, weights)
    output_width(network, size)  # names a size that the network cannot read
    return _Extractor(network, backbone, size, device, exact)


def _grey_pixels(images: Images, size: int) -> np.ndarray:
    return whole(images, size).mean(3).reshape(len(images), -1) / 255


def _with_views(split: Split, features: np.ndarray) -> Split:
    rows = np.arange(len(features)) % len(split)
    patients = rows if split.patients is None else split.patients[rows]  # keeps views together
    return Split(features, split.c[rows], split.y[rows], patients)


class _Extractor:
    def __init__(
        self,
        network: torch.nn.Module,
        name: str,
        size: int,
        device: str | torch.device,
        exact: bool,
    ) -> None:
        """`exact` keeps to float32, whatever the device has."""
        self.size, self.device, self.network = size, choose_device(device), network
        self.halved = not exact and uses_bfloat16(self.device)
        self.settings = {"backbone": name, "size": size, "bfloat16": self.halved}
        reading = cache.code_key(*CODE), cache.versions()["timm"]
        self.key = cache.key_of(self.settings, reading, [*network.state_dict().values()])

    def __call__(self, images: Images, title: str, views: int = 0) -> np.ndarray:
        """The whole images, then each of their `views`."""
        parts = [images[start : start + CHUNK] for start in range(0, len(images), CHUNK)]
        with ThreadPoolExecutor() as pool:
            digests = list(pool.map(Images.digest, parts))
        plan = [
            (*pair, view) for view in range(1 + views) for pair in zip(parts, digests, strict=True)
        ]
        rows, key = len(images) * (1 + views), cache.key_of(self.key, digests, views)
        with tqdm(total=rows, desc=f"features, {title}", delay=2, mininterval=5) as bar:

            def chunks() -> Iterator[np.ndarray]:
                bar.n = 0
                for part, digest, view in plan:
                    yield self._cached(part, digest, view)
                    bar.update(len(part))

            return cache.joined(chunks, rows, cache_folder() / "features" / f"{key}.npy")

    def _cached(self, images: Images, digest: str, view: int) -> np.ndarray:
        path = cache.entry_path("features", cache.key_of(self.key, digest, view))
        if entry := cache.read(path):
            return entry.arrays["features"]
        seed = int(digest[:7], 16) + view
        arrays = augmented(images, self.size, seed) if view else whole(images, self.size)
        features = self._compute(arrays)
        record = {"settings": self.settings} | provenance(self.device, seed if view else None)
        cache.write(path, {"features": features}, record)
        return features

    @cached_property
    def _fast_network(self) -> torch.nn.Module:
        return for_inference(self.network).to(self.device)

    def _compute(self, images: np.ndarray) -> np.ndarray:
        network, x = self._fast_network, torch.from_numpy(images)

        def forward(batch: torch.Tensor) -> np.ndarray:
            with torch.inference_mode(), mixed_precision(self.device, self.halved):
                return network(normalised(batch.to(self.device))).float().cpu().numpy()

        if self.device.type != "cpu":
            return np.concatenate([forward(batch) for batch in x.split(GPU_BATCH)])
        # A small batch for each core: no core waits for another, and the layers stay in cache.
        batches = x.split(max(1, CPU_PIXELS * (1 + self.halved) // self.size**2))
        with ThreadPoolExecutor(torch.get_num_threads()) as pool, small_fits():
            return np.concatenate([*pool.map(forward, batches)])
