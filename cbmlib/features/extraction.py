"""Which frozen encoder reads a dataset or a trained model's new inputs, and the result."""

from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch

from cbmlib.backbones import GREY_PIXELS, RESNET50, resized, settled
from cbmlib.data import ConceptData, Images, Split, Texts
from cbmlib.data.backbone import TEXT_BACKBONE, Backbone
from cbmlib.data.base import Raw
from cbmlib.device import choose_device, uses_bfloat16
from cbmlib.errors import CbmlibError
from cbmlib.features.caching import CachedFeatures
from cbmlib.features.encoder import agree
from cbmlib.features.images import ImageEncoder
from cbmlib.features.texts import MeanOfTokens, SentenceEncoder


def extract(
    data: ConceptData,
    backbone: str | None = None,
    size: int | None = None,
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
    backbone : str, optional
        A name on Hugging Face or a folder, or for images a timm name; "pixels" flattens the grey
        image instead. The default is the backbone that `from_table` chose. For other data it is
        ResNet-50 or all-MiniLM-L6-v2.
    size : int, optional
        Images are resized whole to `size` by `size` pixels. The default is the size that
        `from_table` chose, or else 224.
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
    if data.backbone and backbone in (None, data.backbone.name):
        chosen = data.backbone
    elif reads_text:
        chosen = Backbone(backbone or TEXT_BACKBONE, reads_text=True)
    else:
        chosen = Backbone(backbone or RESNET50, size=data.image_size or 224)
    if size and not reads_text:
        chosen = replace(chosen, size=size)
    chosen = replace(chosen.with_file(weights), is_cut=last_block, fingerprint=None)

    has_views = chosen.name != GREY_PIXELS and not reads_text
    if not isinstance(views, int | np.integer) or views < 0 or (views and not has_views):
        raise CbmlibError(f"views must be 0, or with a network for images a count, not {views!r}.")
    return _extracted(data, chosen, device, views, exact=False)


def frozen(
    data: ConceptData, device: str | torch.device = "auto", last_block: bool = False
) -> ConceptData:
    """Extract the features of the backbone that the data names, if it names one, in float32."""
    if not data.backbone:
        return data
    return _extracted(data, replace(data.backbone, is_cut=last_block), device, 0, exact=True)


def frozen_as_for(
    data: ConceptData, backbone: Backbone | None, device: str | torch.device
) -> ConceptData:
    """Return the data as features for a trained model, whose frozen backbone is `backbone`.

    Images or texts go through that backbone, and not through the one that the data names.
    """
    if backbone is None:
        return frozen(data, device)
    raw = {name: split.x for name, split in data.splits.items() if isinstance(split.x, Raw)}
    if not raw and data.backbone and _are_known_to_differ(backbone, data.backbone, device):
        raise CbmlibError(
            f"These features are not those that the model was trained on, which {backbone.name} "
            "made. Give the data with its images or texts, before features.extract."
        )
    extracted = {
        name: replace(data[name], x=features_of(x, backbone, device)) for name, x in raw.items()
    }
    return replace(data, splits=data.splits | extracted, backbone=backbone)


def _are_known_to_differ(of_model: Backbone, of_data: Backbone, device: str | torch.device) -> bool:
    if not of_data.fingerprint:
        return False
    if of_model.fingerprint:
        return not agree(of_model.fingerprint, of_data.fingerprint)
    if of_model.reads_text:  # an older model, whose fingerprint covers only the first fixed text
        fingerprint = _models_encoder(of_model, id(of_model), device).encoder.fingerprint
        return not agree(fingerprint, of_data.fingerprint[: len(fingerprint)])
    return False


def features_of(x: Raw, backbone: Backbone, device: str | torch.device) -> np.ndarray:
    """Return (rows, features) of new inputs, from the very encoder that a model was trained on."""
    if isinstance(x, Images) and backbone.name == GREY_PIXELS:
        return _grey_pixels(x, backbone)
    return _models_encoder(backbone, id(backbone), device).of(x, type(x).__name__.lower())


@lru_cache(maxsize=2)  # a model's and its anchor's
def _models_encoder(backbone: Backbone, owner: int, device: str | torch.device) -> CachedFeatures:
    """Keep the encoder between predictions. `owner` makes each loaded model check it anew."""
    return _encoder(backbone, device, exact=True)


def _extracted(
    data: ConceptData, backbone: Backbone, device: str | torch.device, views: int, exact: bool
) -> ConceptData:
    raw = {name: split.x for name, split in data.splits.items() if isinstance(split.x, Raw)}
    if not raw:
        return data
    if backbone.is_cut and (backbone.reads_text or backbone.name == GREY_PIXELS):
        raise CbmlibError(f"last_block needs images and a ResNet, and not {backbone.name}.")
    first = raw.get("train", next(iter(raw.values())))
    backbone = settled(backbone, first) if isinstance(first, Images) else backbone.located()

    splits = dict(data.splits)
    if backbone.name == GREY_PIXELS and isinstance(first, Images):
        for name, x in raw.items():
            splits[name] = replace(data[name], x=features_of(x, backbone, device))
        return replace(data, splits=splits, backbone=backbone)
    features = _encoder(backbone, device, exact)
    for name, x in raw.items():
        if views and name == "train":
            splits[name] = _with_views(data[name], features.of(x, f"{data.name} {name}", views))
        else:
            splits[name] = replace(data[name], x=features.of(x, f"{data.name} {name}"))
    backbone = replace(backbone, fingerprint=features.encoder.fingerprint)
    return replace(data, splits=splits, backbone=backbone)


def _encoder(backbone: Backbone, device: str | torch.device, exact: bool) -> CachedFeatures:
    """Load the encoder. An `exact` one keeps to float32, so that any machine predicts alike."""
    if backbone.weights and not backbone.file:
        raise CbmlibError(
            f"The model was trained on a file of weights for {backbone.name}. Give that file as "
            "--weights, or as `weights` to cbmlib.models.load."
        )
    if backbone.reads_text and backbone.file:
        raise CbmlibError("A text encoder takes no file of weights. Name its folder instead.")
    target = choose_device(device)
    in_bfloat16 = not exact and uses_bfloat16(target)
    if not backbone.reads_text:
        return CachedFeatures(ImageEncoder(backbone, target, in_bfloat16))
    text_encoder = SentenceEncoder if backbone.own_inputs else MeanOfTokens
    return CachedFeatures(text_encoder(backbone, target, in_bfloat16))


def _grey_pixels(images: Images, backbone: Backbone) -> np.ndarray:
    return resized(images, backbone).mean(3).reshape(len(images), -1) / 255


def _with_views(split: Split, features: np.ndarray) -> Split:
    rows = np.arange(len(features)) % len(split)
    return Split(features, split.c[rows], split.y[rows], split.units[rows])  # views stay together
