"""What training starts from: checked inputs, and a model that is new or lent its weights."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from cbmlib.backbones import output_width, pretrained
from cbmlib.data import ConceptData, Images
from cbmlib.data.base import blocks
from cbmlib.errors import CbmlibError
from cbmlib.models import ConceptModel, Settings
from cbmlib.models.model import Spec
from cbmlib.models.recipes import build


def check_inputs(data: ConceptData, settings: Settings, weights: str | Path | None) -> None:
    images = [isinstance(data[split].x, Images) for split in ("train", "val")]
    if settings.backbone and not all(images):
        raise CbmlibError(
            f"The setting backbone fine-tunes on images, but {data.name} holds features. "
            "Give the images, or leave backbone out."
        )
    if not settings.backbone and any(images):
        raise CbmlibError(
            "This data holds images. Call cbmlib.features.extract on it first, or name a "
            "backbone in the settings to fine-tune it."
        )
    if weights is not None and not settings.backbone:
        raise CbmlibError("weights are a backbone's. Name one in the settings, or leave them out.")
    is_path = isinstance(weights, str | os.PathLike)
    if weights is not None and not (is_path and Path(weights).expanduser().is_file()):
        given = weights if is_path else f"a {type(weights).__name__}"
        raise CbmlibError(f"weights must be a file's path, not {given}.")


def new_model(
    model: str, data: ConceptData, settings: Settings, weights: str | Path | None
) -> ConceptModel:
    names = list(data.concept_names), list(data.class_names)
    if settings.backbone:
        backbone = pretrained(settings.backbone, weights)
        network = build(Spec(model, output_width(backbone, settings.image_size), *names, settings))
        network.backbone = backbone
        return network
    x = data["train"].features
    network = build(Spec(model, x.shape[1], *names, settings))
    if settings.standardise:
        centre = x.mean(0, dtype=float)
        spread = np.sqrt(sum(np.square(block - centre).sum(0) for block in blocks(x)) / len(x))
        # A floor keeps columns that are nearly constant in training from exploding later.
        spread = spread.clip(min=0.1 * float(np.median(spread)) or 1.0)
        network.centre.copy_(torch.from_numpy(centre))
        network.spread.copy_(torch.from_numpy(spread))
    return network


def continued_model(start: ConceptModel, model: str, settings: Settings) -> ConceptModel:
    """A new model that takes each of `start`'s tensors whose name and shape it shares.

    A module called `inner` is matched with the one that its parent replaces.
    """
    network = build(replace(start.spec, recipe=model, settings=settings))
    given, shared = start.state_dict(), {}
    for name, own in network.state_dict().items():
        lent = given.get(name, given.get(name.replace(".inner.", ".")))
        if lent is not None and lent.shape == own.shape:
            shared[name] = lent
    network.load_state_dict(shared, strict=False)
    return network
