"""A model as its training starts: the checks of its inputs, its backbone and its first weights."""

import os
from dataclasses import replace
from pathlib import Path

from cbmlib.backbones import LastBlock, output_width, pretrained_network, settled
from cbmlib.data import ConceptData, Images
from cbmlib.data.backbone import Backbone
from cbmlib.data.base import Raw
from cbmlib.errors import CbmlibError
from cbmlib.models import ConceptModel, Settings
from cbmlib.models.base import Spec
from cbmlib.models.recipes import build
from cbmlib.training.scaling import fit_scales


def check_inputs(data: ConceptData, settings: Settings, weights: str | Path | None) -> None:
    images = [isinstance(data[split].x, Images) for split in ("train", "val")]
    if settings.backbone and settings.last_block:
        raise CbmlibError(
            "The setting backbone fine-tunes a whole network, and last_block only the end of the "
            "data's own. Leave one out."
        )
    if settings.last_block != bool(data.backbone and data.backbone.is_cut):
        raise CbmlibError(
            "The setting last_block goes with a table of images, or with the activations from "
            "cbmlib.features.extract(..., last_block=True). Give both, or neither."
        )
    if settings.backbone and not all(images):
        raise CbmlibError(
            f"The setting backbone fine-tunes on images, but {data.name} holds features. "
            "Give the images, or leave backbone out."
        )
    if not settings.backbone and any(isinstance(data[name].x, Raw) for name in ("train", "val")):
        raise CbmlibError(
            "This data holds images or texts. Call cbmlib.features.extract on it first, or name a "
            "backbone in the settings to fine-tune it."
        )
    if weights is not None and not settings.backbone:
        raise CbmlibError("weights are a backbone's. Name one in the settings, or leave them out.")
    is_path = isinstance(weights, str | os.PathLike)
    if weights is not None and not (is_path and Path(weights).expanduser().is_file()):
        given = weights if is_path else f"a {type(weights).__name__}"
        raise CbmlibError(f"weights must be a file's path, not {given}.")


def new_model(
    recipe: str, data: ConceptData, settings: Settings, weights: str | Path | None
) -> ConceptModel:
    names = list(data.concept_names), list(data.class_names)
    categories = data.competing
    if settings.backbone and isinstance(images := data["train"].x, Images):
        backbone = settled(Backbone(settings.backbone, size=settings.image_size), images)
        network = pretrained_network(backbone.with_file(weights))
        width = output_width(network, backbone.size or 0)
        model = build(Spec(recipe, width, *names, settings, categories, backbone))
        model.backbone = network
        return model
    if data.backbone and data.backbone.is_cut:
        network = pretrained_network(data.backbone)
        block = LastBlock(network, data.backbone.size or 0)
        model = build(Spec(recipe, block.width, *names, settings, categories, data.backbone))
        model.backbone = block
        return model
    x = data["train"].features
    model = build(Spec(recipe, x.shape[1], *names, settings, categories, data.backbone))
    if settings.standardise:
        fit_scales(model, data)
    return model


def continued_model(start: ConceptModel, recipe: str, settings: Settings) -> ConceptModel:
    """A new model that takes each of `start`'s tensors whose name and shape it shares.

    A module called `inner` is matched with the one that its parent replaces.
    """
    model = build(replace(start.spec, recipe=recipe, settings=settings))
    given, shared = start.state_dict(), {}
    for name, own in model.state_dict().items():
        lent = given.get(name, given.get(name.replace(".inner.", ".")))
        if lent is not None and lent.shape == own.shape:
            shared[name] = lent
    model.load_state_dict(shared, strict=False)
    return model
