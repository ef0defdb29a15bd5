"""Frozen features of a table's images, from the same backbone in training and in prediction."""

import hashlib
from pathlib import Path

import numpy as np

from cbmlib.data import Images
from cbmlib.errors import CbmlibError
from cbmlib.features import image_features
from cbmlib.own_data.layout import Layout


def fingerprint(weights: Path | None) -> str | None:
    return (
        None if weights is None else hashlib.sha256(weights.expanduser().read_bytes()).hexdigest()
    )


def frozen_features(
    layout: Layout, images: Images, weights: Path | None, device: str
) -> np.ndarray:
    if fingerprint(weights) != layout.weights:
        fix = "Give that file as --weights" if layout.weights else "Leave --weights out"
        raise CbmlibError(f"The model was trained on other weights of {layout.backbone}. {fix}.")
    return image_features(images, layout.backbone, layout.image_size, weights, device)
