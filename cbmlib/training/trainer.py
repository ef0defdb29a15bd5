"""The one trainer, which runs any recipe's stages."""

import math
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from cbmlib.data import ConceptData
from cbmlib.device import choose_device, seeded
from cbmlib.errors import CbmlibError, require_known
from cbmlib.models import RECIPES, ConceptModel, Settings
from cbmlib.models.stages import Stage
from cbmlib.store import provenance
from cbmlib.training.keys import data_key, run_key
from cbmlib.training.objective import outcome, rarity_weights, validate
from cbmlib.training.optimisers import Optimiser
from cbmlib.training.progress import Checkpoint, remove_checkpoint
from cbmlib.training.rows import Rows, SplitRows, rows_of
from cbmlib.training.start import check_inputs, continued_model, new_model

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
    pretrained weights: downloaded, or read from the file `weights`. If that is interrupted, the
    same call continues from a checkpoint in the cache.
    """
    if (plain := str(model).removesuffix("+lint")) != model and plain in RECIPES:
        raise CbmlibError(
            f"Only a Study knows {model!r}. Give {plain!r} and the setting lint_weight."
        )
    require_known("model", model, RECIPES)
    target, settings = choose_device(device), settings or Settings()
    check_inputs(data, settings, weights)
    chain, rows = [(model, settings)], data_key(data, weights) if settings.backbone else None
    while earlier := RECIPES[chain[0][0]].starts_from:
        chain.insert(0, (earlier, settings.plain()))
    keys, network = [rows and run_key(name, rows, own, seed, target) for name, own in chain], None
    for (name, own), key in zip(chain, keys, strict=True):
        network = train_from(network, name, data, own, seed, target, weights, key)
    for key in filter(None, keys):
        remove_checkpoint(key)
    assert network
    return network


def train_from(
    start: ConceptModel | None,
    model: str,
    data: ConceptData,
    settings: Settings,
    seed: int,
    device: torch.device,
    weights: str | Path | None,
    key: str | None = None,
) -> ConceptModel:
    """`train`, given checked inputs, any model that the recipe starts from, and a `run_key`."""
    with seeded(seed, device):
        network = (
            continued_model(start, model, settings)
            if start
            else new_model(model, data, settings, weights)
        )
        network.to(device).provenance = provenance(device, int(seed))
        network.in_trainer = True
        if any(stage.by_group for stage in RECIPES[model].stages):
            network.group_leaders = torch.tensor(_group_leaders(data), device=device)
        saved = Checkpoint(key if settings.backbone else None)
        validation = rows_of(data["val"], settings.image_size, device)
        for number, stage in enumerate(RECIPES[model].stages):
            if saved.is_past(number) or (stage.when and not stage.when(settings)):
                continue
            split = data["val" if stage.rows == "val" else "train"]
            rows = rows_of(split, settings.image_size, device, _chosen(data, stage))
            if len(rows.y) < 2:
                raise CbmlibError(f"{model} has too few {stage.rows} rows. Give more data.")
            if stage.fit:
                _fit(network, stage, rows)
            elif stage.count:
                stage.count(network.requires_grad_(False), rows.c, rows.y)
            else:
                _descend(network, number, rows, validation, saved)
            del rows  # or a GPU would hold the features twice
    network.in_trainer, network.group_leaders = False, slice(None)
    return network.requires_grad_().eval()


def _group_leaders(data: ConceptData) -> list[int]:
    leader = {int(i): int(min(group)) for group in data.all_groups.values() for i in group}
    return [leader[i] for i in sorted(leader)]


def _chosen(data: ConceptData, stage: Stage) -> np.ndarray | None:
    if stage.rows in ("train", "val"):
        return None
    return data["train"].held_out(PROBE_SHARE) == (stage.rows == "probe")


def _fit(model: ConceptModel, stage: Stage, rows: SplitRows) -> None:
    assert stage.fit
    features, start = rows.c.new_empty(len(rows.y), model.spec.features), 0
    with torch.no_grad():
        for batch in rows.in_order():
            features[start : start + len(batch.y)] = model.eval().embed(batch.x)[0]
            start += len(batch.y)
        stage.fit(model, features, rows.c)


def _descend(
    model: ConceptModel, number: int, rows: SplitRows, validation: SplitRows, saved: Checkpoint
) -> None:
    settings, stage = model.spec.settings, RECIPES[model.spec.recipe].stages[number]
    learners = nn.ModuleList(model.get_submodule(name) for name in stage.learns)
    if "encoder" in stage.learns:
        learners.append(model.backbone)
    model.requires_grad_(False)
    optimiser = Optimiser(learners.requires_grad_().parameters(), stage, settings)
    concept_weights = rarity_weights(rows.c) if settings.weigh_by_rarity else None
    blanks = bool(rows.c.isnan().any())
    # Equal batches of two rows or more: a tiny last one would upset batch norm and the kernels.
    batches = min(math.ceil(len(rows.y) / settings.batch_size), len(rows.y) // 2)
    epochs = min(settings.epochs, stage.epochs or math.inf)
    steps = min(settings.max_steps or math.inf, epochs * batches)
    progress = saved.resume(number, model, optimiser)
    while True:
        model.eval()  # frozen parts use neither dropout nor batch statistics
        model.training = True
        learners.train()
        order, left = torch.randperm(len(rows.y)), int(steps - progress.epochs * batches)
        losses = [
            step(model, stage, batch, optimiser, concept_weights, blanks)
            for batch in rows.for_training(order, batches, left)
        ]
        optimiser.end_epoch(torch.stack(losses).sum())
        progress.epochs += 1
        score = validate(model, stage, validation, concept_weights)
        if score < progress.best or settings.monitor == "last" or not stage.stops_early:
            progress.best, progress.best_epochs = score, progress.epochs
            progress.best_state = {name: t.clone() for name, t in model.state_dict().items()}
        if left <= batches or progress.epochs - progress.best_epochs >= settings.patience:
            break
        saved.save(progress, model, optimiser)
    model.load_state_dict(progress.best_state)


def step(
    model: ConceptModel,
    stage: Stage,
    batch: Rows,
    optimiser: Optimiser,
    concept_weights: Tensor | None = None,
    blanks: bool = False,
) -> Tensor:
    """One update. It reads no value back, so a GPU never waits for Python. Returns the loss."""
    loss, _, penalty = outcome(model, stage, batch, concept_weights, blanks)
    optimiser.descend(loss + penalty if torch.is_tensor(penalty) else loss)
    return loss.detach()
