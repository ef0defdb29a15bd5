"""The one trainer, which runs any recipe's stages."""

import math
from collections.abc import Iterable
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import nn

from cbmlib.backbones import output_width, pretrained
from cbmlib.data import ConceptData, Images
from cbmlib.device import choose_device, seeded
from cbmlib.errors import CbmlibError, require_known
from cbmlib.models import RECIPES, ConceptModel, Settings
from cbmlib.models.model import Spec
from cbmlib.models.recipes import Stage, build
from cbmlib.training.objective import outcome, rarity_weights, validate
from cbmlib.training.rows import ImageRows, Rows, rows_of

PROBE_SHARE = 0.2


def train(
    model: str,
    data: ConceptData,
    settings: Settings | None = None,
    *,
    seed: int = 0,
    device: str | torch.device = "auto",
    weights: str | Path | None = None,
) -> ConceptModel:
    """Train a recipe on the `train` split. Each stage keeps its best epoch on `val`.

    With the setting `backbone`, the data holds images, and that network is fine-tuned from its
    pretrained weights: downloaded, or read from the file `weights`.
    """
    if (plain := str(model).removesuffix("+lint")) != model and plain in RECIPES:
        raise CbmlibError(
            f"Only a Study knows {model!r}. Give {plain!r} and the setting lint_weight."
        )
    require_known("model", model, RECIPES)
    target, settings = choose_device(device), settings or Settings()
    start = None
    if earlier := RECIPES[model].starts_from:
        start = train(earlier, data, settings.plain(), seed=seed, device=target, weights=weights)
    return train_from(start, model, data, settings, seed, target, weights)


def train_from(
    start: ConceptModel | None,
    model: str,
    data: ConceptData,
    settings: Settings,
    seed: int,
    device: torch.device,
    weights: str | Path | None,
) -> ConceptModel:
    """`train`, given the trained model that the recipe starts from, if it has one."""
    _check_inputs(data, settings, weights)
    with seeded(seed, device):
        network = (
            _continued(start, model, settings) if start else _new(model, data, settings, weights)
        )
        network.to(device)
        validation = rows_of(data["val"], settings.image_size, device)
        for stage in RECIPES[model].stages:
            split = data["train"]
            if stage.rows != "train":
                split = split.hold_out(PROBE_SHARE)[stage.rows == "probe"]
            if len(split) < 2:
                raise CbmlibError(f"{model} has too few {stage.rows} rows. Give more data.")
            rows = rows_of(split, settings.image_size, device)
            if stage.fit:
                with torch.no_grad():
                    features = [network.eval().embed(batch.x)[0] for batch in rows.in_order()]
                    stage.fit(network, torch.cat(features), rows.c)
            else:
                _descend(network, stage, rows, validation)
    return network.requires_grad_().eval()


def _check_inputs(data: ConceptData, settings: Settings, weights: str | Path | None) -> None:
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


def _new(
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
        spread = x.std(0)
        # A floor keeps columns that are nearly constant in training from exploding later.
        spread = spread.clip(min=0.1 * float(np.median(spread)) or 1.0)
        network.centre.copy_(torch.from_numpy(x.mean(0)))
        network.spread.copy_(torch.from_numpy(spread))
    return network


def _continued(start: ConceptModel, model: str, settings: Settings) -> ConceptModel:
    """A new model that takes each of `start`'s tensors whose name and shape it shares."""
    network = build(replace(start.spec, recipe=model, settings=settings))
    own, given = network.state_dict(), start.state_dict()
    shared = {
        name: given[name] for name in own.keys() & given if own[name].shape == given[name].shape
    }
    network.load_state_dict(shared, strict=False)
    return network


def _descend(
    model: ConceptModel, stage: Stage, rows: Rows | ImageRows, validation: Rows | ImageRows
) -> None:
    settings = model.spec.settings
    learners = nn.ModuleList(model.get_submodule(name) for name in stage.learns)
    if "encoder" in stage.learns:
        learners.append(model.backbone)
    model.requires_grad_(False)
    optimiser = _optimiser(learners.requires_grad_().parameters(), stage, settings)
    schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(optimiser, factor=0.1, patience=10)
    concept_weights = rarity_weights(rows.c) if settings.weigh_by_rarity else None
    # Equal batches of two rows or more: a tiny last one would upset batch norm and the kernels.
    batches = min(math.ceil(len(rows.y) / settings.batch_size), len(rows.y) // 2)
    steps_left = settings.max_steps or settings.epochs * batches
    best, best_epoch, best_state = (math.inf, math.inf), 0, model.state_dict()
    for epoch in range(settings.epochs):
        model.eval()  # frozen parts use neither dropout nor batch statistics
        model.training = True
        learners.train()
        order, epoch_loss = torch.randperm(len(rows.y), device=model.device), rows.c.new_zeros(())
        for batch in order.tensor_split(batches)[:steps_left]:
            loss, _, penalty = outcome(model, stage, rows.for_training(batch), concept_weights)
            optimiser.zero_grad()
            (loss + penalty).backward()
            optimiser.step()
            epoch_loss += loss.detach()
        steps_left -= batches
        if settings.optimiser == "sgd":
            schedule.step(epoch_loss.item())
        score = validate(model, stage, validation, concept_weights)
        if score < best or settings.monitor == "last" or not stage.stops_early:
            best, best_epoch, best_state = score, epoch, deepcopy(model.state_dict())
        if steps_left <= 0 or epoch - best_epoch >= settings.patience:
            break
    optimiser.zero_grad()
    model.load_state_dict(best_state)


def _optimiser(
    parameters: Iterable[nn.Parameter], stage: Stage, settings: Settings
) -> torch.optim.Optimizer:
    rate, decay = stage.learning_rate or settings.learning_rate, settings.weight_decay
    if settings.optimiser == "sgd":
        return torch.optim.SGD(parameters, rate, momentum=0.9, weight_decay=decay)
    return torch.optim.AdamW(parameters, rate, weight_decay=decay, fused=True)
