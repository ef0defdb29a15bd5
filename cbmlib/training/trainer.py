"""The one trainer, which runs any recipe's stages."""

import math
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from cbmlib.backbones import LastBlock, output_width, pretrained, settled
from cbmlib.data import ConceptData, Images
from cbmlib.data.base import Backbone, Raw, blocks, random_share
from cbmlib.device import choose_device, provenance, random_state, seeded, set_random_state
from cbmlib.environment import progress
from cbmlib.errors import CbmlibError, Note
from cbmlib.features import frozen
from cbmlib.models import RECIPES, ConceptModel, Settings, Stage
from cbmlib.models.base import Batch, Spec
from cbmlib.models.recipes import build, lineage
from cbmlib.training.batches import Rows, rows_of
from cbmlib.training.checkpoints import Checkpoint, data_key, run_key
from cbmlib.training.defaults import completed
from cbmlib.training.losses import rarity_weights, task_logits, total_loss

PROBE_SHARE = 0.2
PLATEAU = 10  # epochs without a lower training loss, after which SGD's rate falls to a tenth


def train(
    model: str,
    data: ConceptData,
    settings: Settings | None = None,
    *,
    seed: int = 0,
    device: str | torch.device = "auto",
    weights: str | Path | None = None,
) -> ConceptModel:
    """Train a model on the `train` split. Each stage keeps its best epoch on `val`.

    Parameters
    ----------
    model : str
        A name in `RECIPES`.
    data : ConceptData
        Features; or images or texts from `from_table`, which go through its frozen backbone. If
        the settings name a `backbone`, that network is fine-tuned on the images instead, and an
        interrupted call continues from a checkpoint in the cache. With the setting `last_block`,
        only the last block of the data's own backbone is fine-tuned.
    settings : Settings, optional
        On your own data, the default is the first that `cbmlib train` tries.
    seed : int
        Fixes the starting weights, the batches and the noise. PyTorch's own seed is left alone.
    device : str
        "cpu", "cuda", "cuda:N" or "mps". "auto" takes a GPU if there is one.
    weights : path, optional
        A state dict of the backbone, in place of the download.

    Returns
    -------
    ConceptModel, in evaluation mode

    Examples
    --------
    >>> from cbmlib.data import load
    >>> train("static-cem", load("xor"), Settings(epochs=1)).spec.concepts
    2
    """
    if (plain := str(model).removesuffix("+lint")) != model and plain in RECIPES:
        raise CbmlibError(
            f"Only a Study knows {model!r}. Give {plain!r} and the setting lint_weight."
        )
    names, target, settings = lineage(model), choose_device(device), completed(settings, data)
    data = data if settings.backbone else frozen(data, device, settings.last_block)
    check_inputs(data, settings, weights)
    rows = data_key(data, weights) if settings.backbone else None
    network, checkpoints = None, []
    for name in names:
        own = settings if name == model else settings.plain()
        checkpoints.append(Checkpoint(rows and run_key(name, rows, own, seed, target)))
        with progress(None, f"{name}, seed {seed}", unit=" steps") as bar:
            given = name, data, own, seed, target, weights, checkpoints[-1]
            network = train_from(network, *given, on_step=bar.update)
    for checkpoint in checkpoints:
        checkpoint.remove()
    assert network
    for fault in faults_of(network, data):
        warnings.warn(fault, Note, stacklevel=2)
    return network


@torch.no_grad()
def faults_of(model: ConceptModel, data: ConceptData) -> list[str]:
    """On a user's own data, with the inputs that `model.encode` takes."""
    if data.origin or model.spec.settings.max_steps:
        return []
    faults, rows = [], rows_of(data["val"], model.spec.backbone, model.device)
    if (blank := np.array(data.concept_names)[np.isnan(data["train"].c).all(0)]).size:
        faults.append(f"The concepts {blank.tolist()} are blank in every training row.")
    named = torch.cat([model(batch.x).argmax(1) for batch in rows.in_order()]).unique()
    if len(named) == 1 < len(rows.y.unique()):
        faults.append(
            f"{model.spec.recipe} names the class {data.class_names[named[0]]!r} for every "
            "validation row. Try a higher learning_rate, more epochs or hidden layers."
        )
    return faults


def train_from(
    start: ConceptModel | None,
    recipe: str,
    data: ConceptData,
    settings: Settings,
    seed: int,
    device: torch.device,
    weights: str | Path | None,
    checkpoint: Checkpoint,
    on_step: Callable[[], object] = lambda: None,
) -> ConceptModel:
    """`train`, given checked inputs and any model that the recipe starts from."""
    with seeded(seed, device):
        if start:
            model = _continued_model(start, recipe, settings)
        else:
            model = _new_model(recipe, data, settings, weights)
        model.to(device).provenance = provenance(device, int(seed))
        splits = {
            name: rows_of(data[name], model.spec.backbone, device) for name in ("train", "val")
        }
        saved = checkpoint.load()
        for number, stage in enumerate(RECIPES[recipe].stages):
            if number < saved.get("stage", 0) or (
                stage.when and not stage.when(model.spec.settings)
            ):
                continue
            if stage.fit or stage.count:
                _fit(model, stage, _rows_for(stage, splits, data, recipe))
                continue
            with _past_a_frozen_block(model, stage, splits) as inputs:
                rows = _rows_for(stage, inputs, data, recipe)
                groups = data.all_groups if stage.by_group else model.spec.categories
                descent = Descent(model, stage, rows, _leaders(groups, model))
                if saved.get("stage") == number:
                    descent.load_state_dict(saved)
                while descent.epoch(inputs["val"], on_step):
                    if checkpoint.is_due():
                        checkpoint.save(descent.state_dict() | {"stage": number})
                model.load_state_dict(descent.progress.best_weights)
                del descent
    return model.requires_grad_().eval()


@dataclass
class Progress:
    epochs: int = 0  # finished
    best_epochs: int = 0
    best_score: tuple[float, float] = (math.inf, math.inf)
    best_weights: dict[str, Tensor] = field(default_factory=dict)


class Descent:
    """One stage of gradient descent, an epoch at a time."""

    def __init__(
        self, model: ConceptModel, stage: Stage, rows: Rows, leaders: Tensor | None = None
    ) -> None:
        settings = model.spec.settings
        self.model, self.stage, self.rows, self.leaders = model, stage, rows, leaders
        self.concept_weights = rarity_weights(rows.c) if settings.weigh_by_rarity else None
        self.learners = nn.ModuleList(model.get_submodule(name) for name in stage.learns)
        if "encoder" in stage.learns:
            self.learners.append(model.backbone)
        model.requires_grad_(False)
        parameters = self.learners.requires_grad_().parameters()
        rate, decay = stage.learning_rate or settings.learning_rate, settings.weight_decay
        self.optimiser: torch.optim.Optimizer = (
            torch.optim.SGD(parameters, rate, momentum=0.9, weight_decay=decay, fused=True)
            if settings.optimiser == "sgd"
            else torch.optim.AdamW(parameters, rate, weight_decay=decay, fused=True)
        )
        self.schedule = ReduceLROnPlateau(self.optimiser, patience=PLATEAU)
        self.progress = Progress()

    def step(self, batch: Batch) -> Tensor:
        """One update, and its loss. It reads no value back, so a GPU never waits for Python."""
        code = self.model.encode(batch.x)
        loss = total_loss(self.model, self.stage, code, batch, self.concept_weights, self.leaders)
        loss.backward()
        self.optimiser.step()
        self.optimiser.zero_grad()
        return loss.detach()

    def epoch(self, validation: Rows, on_step: Callable[[], object] = lambda: None) -> bool:
        """Train for one epoch, and keep the weights if they are the best. False after the last."""
        model, stage, progress, rows = self.model, self.stage, self.progress, len(self.rows.y)
        settings = model.spec.settings
        # Equal batches of two rows or more: a tiny last one would upset batch norm and the kernels.
        batches = min(math.ceil(rows / settings.batch_size), rows // 2)
        epochs = min(settings.epochs, stage.epochs or settings.epochs)
        steps_left = (
            min(settings.max_steps or math.inf, epochs * batches) - progress.epochs * batches
        )

        model.eval()  # frozen parts use neither dropout nor batch statistics
        model.training = True
        self.learners.train()
        shuffled = self.rows.for_training(torch.randperm(rows), batches, int(steps_left))
        losses = []
        for batch in shuffled:
            losses.append(self.step(batch))
            on_step()
        if settings.optimiser == "sgd":
            self.schedule.step(torch.stack(losses).sum().item())

        progress.epochs += 1
        score = validate(model, stage, validation, self.concept_weights)
        if score < progress.best_score or settings.monitor == "last" or not stage.stops_early:
            progress.best_score, progress.best_epochs = score, progress.epochs
            progress.best_weights = {name: t.clone() for name, t in model.state_dict().items()}
        return steps_left > batches and progress.epochs - progress.best_epochs < settings.patience

    def state_dict(self) -> dict[str, Any]:
        """All that the next epoch depends on."""
        parts = {
            name: getattr(self, name).state_dict() for name in ("model", "optimiser", "schedule")
        }
        return parts | {"progress": vars(self.progress), "random": random_state(self.model.device)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in ("model", "optimiser", "schedule"):
            getattr(self, name).load_state_dict(state[name])
        self.progress = Progress(**state["progress"])
        set_random_state(state["random"], self.model.device)


@torch.no_grad()
def validate(
    model: ConceptModel, stage: Stage, rows: Rows, concept_weights: Tensor | None = None
) -> tuple[float, float]:
    """The score that picks a stage's epoch. Lower is better.

    It is the error rate and then the loss to break ties, or the reverse if the settings monitor
    the loss. The error adds those of the task and of the concepts, where the stage trains them.
    The loss includes any L_int, and the error is measured without interventions.
    """
    model.eval()
    losses, errors = rows.c.new_zeros(()), rows.c.new_zeros(())
    for batch in rows.in_order():
        code, known = model.encode(batch.x), ~batch.c.isnan()
        losses += len(batch.y) * total_loss(model, stage, code, batch, concept_weights)
        if stage.task_loss:
            errors += (task_logits(model, stage, code, batch.c).argmax(1) != batch.y).sum()
        if stage.concept_loss:
            wrong = known & ((model.bottleneck.decided(code.logits) >= 0) != (batch.c >= 0.5))
            errors += len(batch.y) * wrong.sum() / known.sum().clamp(min=1)
    loss, error = losses.item() / len(rows.y), errors.item() / len(rows.y)
    if not math.isfinite(loss):
        raise CbmlibError(
            f"Training {model.spec.recipe} diverged: the validation loss is {loss}. "
            "Lower learning_rate, or set standardise."
        )
    return (loss, error) if model.spec.settings.monitor == "loss" else (round(error, 6), loss)


@torch.no_grad()
def _fit(model: ConceptModel, stage: Stage, rows: Rows) -> None:
    """A stage without gradient steps."""
    if stage.fit:
        features, start = rows.c.new_empty(len(rows.y), model.spec.features), 0
        for batch in rows.in_order():
            features[start : start + len(batch.y)] = model.eval().embed(batch.x)[0]
            start += len(batch.y)
        stage.fit(model, features, rows.c)
    elif stage.count:
        stage.count(model.requires_grad_(False), rows.c, rows.y)


@contextmanager
def _past_a_frozen_block(
    model: ConceptModel, stage: Stage, splits: dict[str, Rows]
) -> Iterator[dict[str, Rows]]:
    """A last block that the stage does not train is run once, and left out meanwhile."""
    block = model.backbone
    if "encoder" in stage.learns or not isinstance(block, LastBlock):
        yield splits
        return
    with torch.no_grad():
        pooled = {
            name: replace(rows, x=torch.cat([block.eval()(batch.x) for batch in rows.in_order()]))
            for name, rows in splits.items()
        }
    model.backbone = nn.Identity()
    yield pooled
    model.backbone = block


def _rows_for(stage: Stage, splits: dict[str, Rows], data: ConceptData, recipe: str) -> Rows:
    rows = splits["val" if stage.rows == "val" else "train"]
    if stage.rows in ("probe", "non-probe"):
        rows = rows.only(random_share(data["train"].units, PROBE_SHARE) == (stage.rows == "probe"))
    if len(rows.y) < 2:
        raise CbmlibError(f"{recipe} has too few {stage.rows} rows. Give more data.")
    return rows


def _leaders(groups: dict[str, list[int]], model: ConceptModel) -> Tensor | None:
    """The first concept of each concept's group."""
    leader = {int(i): int(min(group)) for group in groups.values() for i in group}
    found = [leader.get(i, i) for i in range(model.spec.concepts)]
    return torch.tensor(found, device=model.device) if groups else None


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


def _new_model(
    recipe: str, data: ConceptData, settings: Settings, weights: str | Path | None
) -> ConceptModel:
    names = list(data.concept_names), list(data.class_names)
    categories = data.competing
    if settings.backbone and isinstance(images := data["train"].x, Images):
        network = pretrained(settings.backbone, weights)
        backbone = settled(Backbone(settings.backbone, size=settings.image_size), images)
        width = output_width(network, settings.image_size)
        model = build(Spec(recipe, width, *names, settings, categories, backbone))
        model.backbone = network
        return model
    if data.backbone and data.backbone.is_cut:
        network = pretrained(data.backbone.name, data.backbone.file)
        block = LastBlock(network, data.backbone.size or 0)
        model = build(Spec(recipe, block.width, *names, settings, categories, data.backbone))
        model.backbone = block
        return model
    x = data["train"].features
    model = build(Spec(recipe, x.shape[1], *names, settings, categories, data.backbone))
    if settings.standardise:
        centre = x.mean(0, dtype=float)
        spread = np.sqrt(sum(np.square(block - centre).sum(0) for block in blocks(x)) / len(x))
        if data.origin or data.backbone:
            # A floor keeps features that are nearly constant in training from exploding later.
            spread = spread.clip(min=0.1 * float(np.median(spread)) or 1.0)
        else:  # each column of a table has a unit of its own
            spread[np.ptp(x, axis=0) == 0] = 1
        model.centre.copy_(torch.from_numpy(centre))
        model.spread.copy_(torch.from_numpy(spread))
    return model


def _continued_model(start: ConceptModel, recipe: str, settings: Settings) -> ConceptModel:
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
