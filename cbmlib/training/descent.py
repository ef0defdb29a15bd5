"""One stage of gradient descent, and the validation score that picks its epoch."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from cbmlib.device import random_state, set_random_state
from cbmlib.errors import CbmlibError
from cbmlib.models import ConceptModel, Stage
from cbmlib.models.base import Batch
from cbmlib.training.batches import Rows
from cbmlib.training.losses import rarity_weights, task_logits, total_loss
from cbmlib.training.optimisers import new_optimiser

PLATEAU = 10  # epochs without a lower training loss, after which SGD's rate falls to a tenth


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
        self.learners.requires_grad_()
        rate = stage.learning_rate or settings.learning_rate
        self.optimiser = new_optimiser(self.learners, settings, rate)
        self.schedule = ReduceLROnPlateau(self.optimiser, patience=PLATEAU)
        self.progress = Progress()

    def step(self, batch: Batch) -> Tensor:
        """One update, and its loss. It reads no value back, so a GPU never waits for Python."""
        code = self.model.encode(batch.x)
        loss = total_loss(
            self.model,
            self.stage,
            code,
            batch,
            concept_weights=self.concept_weights,
            leaders=self.leaders,
        )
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
        losses += len(batch.y) * total_loss(
            model, stage, code, batch, concept_weights=concept_weights
        )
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
