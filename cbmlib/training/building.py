"""A model as its training starts: its inputs, their checks, its backbone and its first weights."""

import os
from dataclasses import replace
from pathlib import Path

import torch

from cbmlib.data import ConceptData
from cbmlib.data.base import require_few_classes
from cbmlib.errors import CbmlibError, require_known
from cbmlib.models import ConceptModel, Settings
from cbmlib.models.base import Spec
from cbmlib.models.modes import frozen, mode_of
from cbmlib.models.recipes import RECIPES, build
from cbmlib.training.scaling import fit_scales


def prepared(
    data: ConceptData, settings: Settings, device: str | torch.device = "auto"
) -> ConceptData:
    """Return the data with the inputs that a model with these settings reads.

    A table's images or texts go through its frozen backbone, unless a whole network is fine-tuned
    on them. Data that is prepared already comes back as it is.
    """
    return mode_of(settings).prepared(data, device)


def check_size(recipe: str, data: ConceptData) -> None:
    """Stop if the data has more classes, or more concepts times classes, than the recipe takes."""
    concepts = len(data.concept_names)
    classes = len(data.class_names)
    require_few_classes(classes)
    most = RECIPES[require_known("model", recipe, RECIPES)].most_concepts_by_classes
    if most and concepts * classes > most:
        raise CbmlibError(
            f"With {classes:,} classes, {recipe} takes {most // classes:,} concepts at most, to "
            f"bound its memory, and there are {concepts:,}. Choose fewer, or train another model, "
            "such as independent-cbm."
        )


def check_inputs(data: ConceptData, settings: Settings, weights: str | Path | None) -> None:
    """Stop unless the prepared data, and any file of a backbone's weights, suit the settings."""
    mode_of(settings).check(data)
    if weights is None:
        return
    if not settings.backbone:
        raise CbmlibError("weights are a backbone's. Name one in the settings, or leave them out.")
    if not isinstance(weights, str | os.PathLike):
        raise CbmlibError(f"weights must be a file's path, not a {type(weights).__name__}.")
    if not Path(weights).expanduser().is_file():
        raise CbmlibError(f"weights must be a file's path, not {weights}.")


def new_model(
    recipe: str, data: ConceptData, settings: Settings, weights: str | Path | None
) -> ConceptModel:
    """Build a model for the prepared data, with random weights beyond any pretrained backbone."""
    mode = mode_of(settings)
    backbone, network, width = mode.pretrained(data, settings, weights)
    spec = Spec(
        recipe,
        inputs=width,
        concept_names=list(data.concept_names),
        class_names=list(data.class_names),
        settings=settings,
        categories=data.competing,
        backbone=backbone,
    )
    model = build(spec)
    model.backbone = network
    if mode is frozen and settings.standardise:
        fit_scales(model, data)
    return model


def continued_model(start: ConceptModel, recipe: str, settings: Settings) -> ConceptModel:
    """Build a model that takes each of `start`'s tensors whose name and shape it shares.

    A module called `inner` is matched with the one that its parent replaces.
    """
    model = build(replace(start.spec, recipe=recipe, settings=settings))
    trained = start.state_dict()
    shared = {}
    for name, tensor in model.state_dict().items():
        match = trained.get(name, trained.get(name.replace(".inner.", ".")))
        if match is not None and match.shape == tensor.shape:
            shared[name] = match
    model.load_state_dict(shared, strict=False)
    return model
