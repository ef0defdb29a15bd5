"""Images or texts as a frozen backbone's features, computed once and cached."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from cbmlib import cache
from cbmlib.backbones import (
    GREY_PIXELS,
    RESNET50,
    before_last_block,
    for_inference,
    normalised,
    output_width,
    pretrained,
    random_views,
    resized,
    settled,
)
from cbmlib.data import ConceptData, Images, Split, Texts
from cbmlib.data.backbone import TEXT_BACKBONE, Backbone
from cbmlib.data.base import Raw
from cbmlib.device import (
    choose_device,
    mixed_precision,
    provenance,
    seeded,
    small_fits,
    uses_bfloat16,
)
from cbmlib.environment import cache_folder, progress
from cbmlib.errors import CbmlibError

CODE = ("features.py", "backbones.py", "data/images.py")
CHUNK = 512  # rows per cache entry: an interrupted run loses at most this many
CPU_PIXELS = 8 * 224**2  # in a float32 batch
GPU_BATCH, TEXT_BATCH, MAX_TOKENS = 128, 32, 512


def extract(
    data: ConceptData,
    backbone: str = RESNET50,
    size: int = 224,
    *,
    views: int = 0,
    weights: str | Path | None = None,
    device: str | torch.device = "auto",
    last_block: bool = False,
) -> ConceptData:
    """Replace each split's images or texts by a frozen backbone's features, which are cached.

    Parameters
    ----------
    data : ConceptData
    backbone : str
        For images a timm name; "pixels" flattens the grey image instead. For texts, a Hugging Face
        encoder's name or folder; the default is then all-MiniLM-L6-v2.
    size : int
        Images are resized whole to `size` by `size` pixels.
    views : int
        Adds that many random crops of each training image to the training split.
    weights : path, optional
        A state dict of the backbone, in place of the download.
    device : str
    last_block : bool
        Stops before a ResNet's last block, for a model with the setting `last_block`.

    Returns
    -------
    ConceptData, in which each `x` is (rows, features)
        A model that is trained on it records the backbone, and so takes new images or texts.

    Examples
    --------
    >>> rows = Split(Images(np.zeros((3, 8, 8), np.uint8)), np.ones((3, 1)), np.zeros(3, int))
    >>> data = ConceptData("dark", dict.fromkeys(("train", "val", "test"), rows), ["a"], ["y"])
    >>> extract(data, "pixels", size=4)["train"].x.shape
    (3, 16)
    """
    reads_text = isinstance(data["train"].x, Texts)
    has_views = backbone != GREY_PIXELS and not reads_text
    if not isinstance(views, int | np.integer) or views < 0 or (views and not has_views):
        raise CbmlibError(f"views must be 0, or with a timm backbone a count, not {views!r}.")
    if reads_text:
        reader = Backbone(TEXT_BACKBONE if backbone == RESNET50 else backbone, reads_text=True)
    else:
        reader = Backbone(backbone, size=size).with_file(weights)
    return _extracted(data, replace(reader, is_cut=last_block), device, views, exact=False)


def frozen(
    data: ConceptData, device: str | torch.device = "auto", last_block: bool = False
) -> ConceptData:
    """`extract` with the backbone that the data names, if it names one."""
    if not data.backbone:
        return data
    return _extracted(data, replace(data.backbone, is_cut=last_block), device, 0, exact=True)


def features_of(x: Raw, backbone: Backbone, device: str | torch.device) -> np.ndarray:
    """(rows, features) of new inputs, for a trained model."""
    if backbone.weights and not backbone.file:
        raise CbmlibError(
            f"The model was trained on a file of weights for {backbone.name}. Give that file as "
            "--weights, or as `weights` to cbmlib.models.load."
        )
    return _exact_reader(backbone, device)(x, type(x).__name__.lower(), 0)


def _extracted(
    data: ConceptData, backbone: Backbone, device: str | torch.device, views: int, exact: bool
) -> ConceptData:
    raw = {name: split.x for name, split in data.splits.items() if isinstance(split.x, Raw)}
    if not raw:
        return data
    if isinstance(first := raw.get("train", next(iter(raw.values()))), Images):
        backbone = settled(backbone, first)
    read = _exact_reader(backbone, device) if exact else _reader(backbone, device, exact=False)
    splits = dict(data.splits)
    for name, x in raw.items():
        if views and name == "train":
            splits[name] = _with_views(data[name], read(x, f"{data.name} {name}", views))
        else:
            splits[name] = replace(data[name], x=read(x, f"{data.name} {name}", 0))
    return replace(data, splits=splits, backbone=backbone)


@lru_cache(maxsize=1)
def _exact_reader(backbone: Backbone, device: str | torch.device) -> Callable[..., np.ndarray]:
    """In float32, whatever the device has: a saved model must predict alike on any machine."""
    return _reader(backbone, device, exact=True)


def _reader(
    backbone: Backbone, device: str | torch.device, exact: bool
) -> Callable[..., np.ndarray]:
    if backbone.is_cut and (backbone.reads_text or backbone.name == GREY_PIXELS):
        raise CbmlibError(f"last_block needs images and a ResNet, and not {backbone.name}.")
    if backbone.name == GREY_PIXELS:
        return lambda x, *_: resized(x, backbone).mean(3).reshape(len(x), -1) / 255
    with torch.random.fork_rng([]):
        return (_TextExtractor if backbone.reads_text else _Extractor)(backbone, device, exact)


def _viewed(pixels: np.ndarray, seed: int) -> np.ndarray:
    with seeded(seed, torch.device("cpu")):
        views = [random_views(own).round().byte() for own in torch.from_numpy(pixels).split(32)]
    return torch.cat(views).numpy()


def _with_views(split: Split, features: np.ndarray) -> Split:
    rows = np.arange(len(features)) % len(split)
    return Split(features, split.c[rows], split.y[rows], split.units[rows])  # views stay together


class _Extractor:
    def __init__(self, backbone: Backbone, device: str | torch.device, exact: bool) -> None:
        self.backbone, self.device = backbone, choose_device(device)
        self.halved = not exact and uses_bfloat16(self.device)
        self.settings = asdict(replace(backbone, file=None)) | {"bfloat16": self.halved}
        self.network, version = self._load()
        weights = [*self.network.state_dict().values()]
        self.key = cache.key_of(self.settings, cache.code_key(*CODE), version, weights)

    def __call__(self, x: Raw, title: str, views: int) -> np.ndarray:
        """The whole inputs, then each of their `views`."""
        parts = [x[start : start + CHUNK] for start in range(0, len(x), CHUNK)]
        with ThreadPoolExecutor() as pool:
            digests = list(pool.map(type(x).digest, parts))
        plan = [
            (*pair, view) for view in range(1 + views) for pair in zip(parts, digests, strict=True)
        ]
        rows, key = len(x) * (1 + views), cache.key_of(self.key, digests, views)
        with progress(None, f"features, {title}", total=rows, miniters=0) as self.bar:

            def chunks() -> Iterator[np.ndarray]:
                done = 0
                for part, digest, view in plan:
                    yield self._cached(part, digest, view)
                    self.bar.update((done := done + len(part)) - self.bar.n)

            return cache.joined(chunks, rows, cache_folder() / "features" / f"{key}.npy")

    def _cached(self, x: Raw, digest: str, view: int) -> np.ndarray:
        path = cache.entry_path("features", cache.key_of(self.key, digest, view))
        if entry := cache.read(path):
            return entry.arrays["features"]
        seed = int(digest[:7], 16) + view if view else None
        inputs = resized(x, self.backbone) if isinstance(x, Images) else x.items
        features = self._compute(inputs if seed is None else _viewed(inputs, seed))
        record = {"settings": self.settings} | provenance(self.device, seed)
        cache.write(path, {"features": features}, record)
        return features

    def _joined(self, batches: Iterator[np.ndarray]) -> np.ndarray:
        found = []
        for batch in batches:
            found.append(batch)
            self.bar.update(len(batch))
        return np.concatenate(found)

    def _load(self) -> tuple[Any, str]:
        """The network, and the version of the package that runs it."""
        network = pretrained(self.backbone.name, self.backbone.file)
        output_width(network, self.backbone.size or 0)  # names a size that it cannot read
        network = before_last_block(network) if self.backbone.is_cut else network
        return network, cache.versions()["timm"]

    @cached_property
    def _fast_network(self) -> torch.nn.Module:
        return for_inference(self.network).to(self.device)

    def _compute(self, images: np.ndarray) -> np.ndarray:
        network, x = self._fast_network, torch.from_numpy(images)

        def forward(batch: torch.Tensor) -> np.ndarray:
            with torch.inference_mode(), mixed_precision(self.device, self.halved):
                inputs = normalised(batch.to(self.device), self.backbone)
                return network(inputs).float().cpu().numpy()

        if self.device.type != "cpu":
            return self._joined(map(forward, x.split(GPU_BATCH)))
        # A small batch for each core: no core waits for another, and the layers stay in cache.
        batches = x.split(max(1, CPU_PIXELS * (1 + self.halved) // images.shape[1] ** 2))
        with ThreadPoolExecutor(torch.get_num_threads()) as pool, small_fits():
            return self._joined(pool.map(forward, batches))


class _TextExtractor(_Extractor):
    """The mean of a text's token vectors. A long text is cut."""

    def _load(self) -> tuple[Any, str]:
        name = self.backbone.name
        try:
            import transformers
        except ImportError as error:
            raise CbmlibError(
                "Reading text needs the package transformers. Install cbmlib's extra `text`."
            ) from error
        try:  # the name may come from a saved model, so no code of the encoder's own is run
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(
                name, trust_remote_code=False
            )
            network = transformers.AutoModel.from_pretrained(
                name, trust_remote_code=False, dtype=torch.float32
            )
        except Exception as error:  # the hub's client has many ways to fail
            raise CbmlibError(
                f"Cannot get the text encoder {name} ({type(error).__name__}). Check the name and "
                "the network, or name a folder that holds it as the backbone."
            ) from error
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
        network = network.get_encoder() if network.config.is_encoder_decoder else network
        return network.eval(), transformers.__version__

    def _compute(self, texts: np.ndarray) -> np.ndarray:
        network, longest = (
            self.network.to(self.device),
            min(self.tokenizer.model_max_length, MAX_TOKENS),
        )

        def forward(batch: np.ndarray) -> np.ndarray:
            options = {"padding": True, "truncation": True, "max_length": longest}
            tokens = self.tokenizer(list(batch), return_tensors="pt", **options).to(self.device)
            with torch.inference_mode(), mixed_precision(self.device, self.halved):
                vectors, real = network(**tokens)[0].float(), tokens["attention_mask"][..., None]
                return ((vectors * real).sum(1) / real.sum(1).clamp(min=1)).cpu().numpy()

        order = np.argsort([len(text) for text in texts], stable=True)  # so that little is padded
        batches = np.array_split(texts[order], -(-len(texts) // TEXT_BATCH))
        return self._joined(map(forward, batches))[order.argsort()]
