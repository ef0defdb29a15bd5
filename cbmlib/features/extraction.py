"""Which frozen encoder reads a dataset or a trained model's new inputs, and the result.

- A `Backbone` is a record that describes a pretrained network, and an `Encoder` is that network
  once it is loaded. `Raw` inputs are images or texts, which it turns into features.
- A fingerprint is a few numbers that sum up an encoder's output on fixed inputs. Two fingerprints
  `agree` if they differ only by rounding.
- A backbone `is_cut` if it stops before a ResNet's last block, which the model then trains.
- The backbone `GREY_PIXELS` is no network: its features are the pixels of the grey image.
"""

from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch

from cbmlib.backbones import GREY_PIXELS, RESNET50, resized, settled
from cbmlib.data import ConceptData, Images, Texts
from cbmlib.data.backbone import TEXT_BACKBONE, Backbone
from cbmlib.data.base import Raw
from cbmlib.device import choose_device, uses_bfloat16
from cbmlib.errors import CbmlibError
from cbmlib.features.caching import cached_features
from cbmlib.features.encoder import Encoder, agree
from cbmlib.features.images import ImageEncoder
from cbmlib.features.texts import MeanOfTokens, SentenceEncoder


def extract(
    data: ConceptData,
    backbone: str | None = None,
    size: int | None = None,
    *,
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
    >>> from cbmlib.data import Split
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
    return _extracted(data, chosen, device, allows_bfloat16=True)


def frozen(
    data: ConceptData, device: str | torch.device = "auto", last_block: bool = False
) -> ConceptData:
    """Extract the features of the backbone that the data names, if it names one, in float32."""
    if not data.backbone:
        return data
    backbone = replace(data.backbone, is_cut=last_block)
    return _extracted(data, backbone, device, allows_bfloat16=False)


def frozen_as_for(
    data: ConceptData, backbone: Backbone | None, device: str | torch.device
) -> ConceptData:
    """Return the data as features for a trained model, whose frozen backbone is `backbone`.

    Images or texts go through that backbone, and not through the one that the data names.
    """
    if backbone is None:
        return frozen(data, device)
    raw = _raw_inputs(data)
    if not raw and data.backbone and _are_known_to_differ(backbone, data.backbone, device):
        raise CbmlibError(
            f"These features are not those that the model was trained on, which {backbone.name} "
            "made. Give the data with its images or texts, before features.extract."
        )
    features = {split: features_of(x, backbone, device) for split, x in raw.items()}
    return _with_features(data, features, backbone)


def features_of(x: Raw, backbone: Backbone, device: str | torch.device) -> np.ndarray:
    """Return (rows, features) of new inputs, from the very encoder that a model was trained on."""
    if isinstance(x, Images) and backbone.name == GREY_PIXELS:
        return resized(x, backbone).mean(3).reshape(len(x), -1) / 255
    encoder = _models_encoder(backbone, id(backbone), device)
    return cached_features(encoder, x, title=type(x).__name__.lower())


def _extracted(
    data: ConceptData, backbone: Backbone, device: str | torch.device, allows_bfloat16: bool
) -> ConceptData:
    """Return the data with the backbone's features in place of any images or texts.

    `settled` and `located` fill in what the backbone leaves open, such as its folder and the
    images' size. The returned data records the backbone in that form. `allows_bfloat16` permits the
    faster, rougher type where the device suits it.
    """
    raw = _raw_inputs(data)
    if not raw:
        return data
    if backbone.is_cut and (backbone.reads_text or backbone.name == GREY_PIXELS):
        raise CbmlibError(f"last_block needs images and a ResNet, and not {backbone.name}.")
    example = raw.get("train", next(iter(raw.values())))
    backbone = settled(backbone, example) if isinstance(example, Images) else backbone.located()
    if backbone.name == GREY_PIXELS:
        return frozen_as_for(data, backbone, device)
    encoder = _load_encoder(backbone, device, allows_bfloat16)
    features = {
        split: cached_features(encoder, x, title=f"{data.name} {split}") for split, x in raw.items()
    }
    return _with_features(data, features, replace(backbone, fingerprint=encoder.fingerprint))


def _raw_inputs(data: ConceptData) -> dict[str, Raw]:
    """Return the images or texts of each split that still holds some, by the split's name."""
    return {name: split.x for name, split in data.splits.items() if isinstance(split.x, Raw)}


def _with_features(
    data: ConceptData, features: dict[str, np.ndarray], backbone: Backbone
) -> ConceptData:
    """Return the data with new inputs in the splits named, and with the backbone that made them."""
    splits = {name: replace(data[name], x=x) for name, x in features.items()}
    return replace(data, splits=data.splits | splits, backbone=backbone)


def _are_known_to_differ(of_model: Backbone, of_data: Backbone, device: str | torch.device) -> bool:
    """Say whether the fingerprints show that a model's encoder did not make a data's features.

    `of_model` and `of_data` are the backbones that the two record. Where there is nothing to
    compare, the answer is False.
    """
    if not of_data.fingerprint:
        return False
    if of_model.fingerprint:
        return not agree(of_model.fingerprint, of_data.fingerprint)
    if of_model.reads_text:  # an older model, whose fingerprint covers only the first fixed text
        fingerprint = _models_encoder(of_model, id(of_model), device).fingerprint
        return not agree(fingerprint, of_data.fingerprint[: len(fingerprint)])
    return False


@lru_cache(maxsize=2)  # so that two backbones that are used in turn both stay loaded
def _models_encoder(backbone: Backbone, backbone_id: int, device: str | torch.device) -> Encoder:
    """Load a trained model's encoder, and keep it between predictions.

    It computes in float32, so that any machine predicts alike. With `backbone_id` in the key,
    each model that is loaded checks the encoder's files anew.
    """
    return _load_encoder(backbone, device, allows_bfloat16=False)


def _load_encoder(backbone: Backbone, device: str | torch.device, allows_bfloat16: bool) -> Encoder:
    """Load the frozen network for images or texts that the backbone describes.

    `backbone.weights` is the hash of a file that replaced the download, and `backbone.file` is that
    file's path, which a saved model does not keep. `own_inputs` is False for old saved models,
    which took the mean of a text's tokens and ignored how their encoder is configured.
    """
    if backbone.weights and not backbone.file:
        raise CbmlibError(
            f"The model was trained on a file of weights for {backbone.name}. Give that file as "
            "--weights, or as `weights` to cbmlib.models.load."
        )
    if backbone.reads_text and backbone.file:
        raise CbmlibError("A text encoder takes no file of weights. Name its folder instead.")
    target = choose_device(device)
    in_bfloat16 = allows_bfloat16 and uses_bfloat16(target)
    if not backbone.reads_text:
        return ImageEncoder(backbone, target, in_bfloat16)
    text_encoder = SentenceEncoder if backbone.own_inputs else MeanOfTokens
    return text_encoder(backbone, target, in_bfloat16)
