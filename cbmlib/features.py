"""Frozen backbone features, computed once and cached."""

import hashlib
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from tqdm import tqdm

from cbmlib.backbones import MEAN, RESNET50, STD, normalised, output_width, pretrained
from cbmlib.data import ConceptData, Images, Split, pixels
from cbmlib.device import choose_device, seeded
from cbmlib.errors import CbmlibError
from cbmlib.folders import atomic_path, cache_folder

CACHE_VERSION = 1  # raise it when the way images become pixels changes
CHUNK = 512  # images per cache file: an interrupted run loses at most this many
BATCH = 16


def extract(
    data: ConceptData,
    backbone: str = RESNET50,
    size: int = 224,
    *,
    views: int = 0,
    weights: str | Path | None = None,
    device: str | torch.device = "auto",
) -> ConceptData:
    """Replace each split's images by pooled features.

    Images are resized whole to `size` by `size`. `backbone` is a timm name, whose pretrained
    weights are downloaded unless `weights` names a local file; "pixels" flattens the grey image.
    `views` adds that many random crops of each training image to the training split.
    """
    if not isinstance(views, int | np.integer) or views < 0 or (views and backbone == "pixels"):
        raise CbmlibError(f"views must be 0, or with a timm backbone a count, not {views!r}.")
    images = {name: s.x for name, s in data.splits.items() if isinstance(s.x, Images)}
    if not images:
        return data
    if backbone == "pixels":
        features = {name: _grey_pixels(x, size) for name, x in images.items()}
    else:
        extractor = _Extractor(pretrained(backbone, weights), backbone, size, device)
        features = {name: extractor(x, f"{data.name} {name}") for name, x in images.items()}
    extracted = {name: replace(data[name], x=x) for name, x in features.items()}
    if views and "train" in images:
        crops = [extractor(images["train"], f"view {v}", v) for v in range(1, views + 1)]
        extracted["train"] = _with_views(extracted["train"], crops)
    return replace(data, splits={**data.splits, **extracted})


def image_features(
    images: Images, backbone: str, size: int, weights: str | Path | None, device: str | torch.device
) -> np.ndarray:
    """`extract`, for images without labels."""
    if backbone == "pixels":
        return _grey_pixels(images, size)
    network = pretrained(backbone, weights)
    output_width(network, size)  # names a size that the network cannot read
    return _Extractor(network, backbone, size, device)(images, "images")


def _grey_pixels(images: Images, size: int) -> np.ndarray:
    return pixels.whole(images, size).mean(3).reshape(len(images), -1) / 255


def _with_views(split: Split, views: list[np.ndarray]) -> Split:
    rows = np.tile(np.arange(len(split)), 1 + len(views))
    patients = rows if split.patients is None else split.patients[rows]  # keeps views together
    return Split(np.concatenate([split.features, *views]), split.c[rows], split.y[rows], patients)


class _Extractor:
    def __init__(
        self, network: torch.nn.Module, name: str, size: int, device: str | torch.device
    ) -> None:
        digest = hashlib.sha256(
            repr((CACHE_VERSION, name, size, int(pixels.RESAMPLING), MEAN, STD)).encode()
        )
        for tensor in network.state_dict().values():
            digest.update(tensor.numpy().tobytes())
        self.folder = cache_folder() / "features" / digest.hexdigest()[:24]
        self.size, self.device = size, choose_device(device)
        self.network = network.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def __call__(self, images: Images, title: str, view: int = 0) -> np.ndarray:
        """View 0 is the whole image."""
        chunks = []
        with tqdm(total=len(images), desc=f"features, {title}", delay=2, mininterval=5) as bar:
            for start in range(0, len(images), CHUNK):
                chunks.append(self._cached(images[start : start + CHUNK], view))
                bar.update(len(chunks[-1]))
        return np.concatenate(chunks)

    def _cached(self, images: Images, view: int) -> np.ndarray:
        digest = images.digest()[:24]
        path = self.folder / (f"{digest}-{view}.npy" if view else f"{digest}.npy")
        if path.exists():
            try:
                return np.load(path, allow_pickle=False)
            except (OSError, ValueError, EOFError):
                warnings.warn(f"Recomputing the damaged cache entry {path.name}.", stacklevel=2)
        with seeded(int(digest[:7], 16) + view, torch.device("cpu")):
            arrays = (pixels.augmented if view else pixels.whole)(images, self.size)
        features = self._compute(arrays)
        with atomic_path(path) as scratch:
            np.save(scratch, features)
        return features

    @torch.inference_mode()
    def _compute(self, images: np.ndarray) -> np.ndarray:
        batches = torch.from_numpy(images).split(BATCH)
        outputs = [self.network(normalised(batch.to(self.device))).cpu() for batch in batches]
        return torch.cat(outputs).numpy()
