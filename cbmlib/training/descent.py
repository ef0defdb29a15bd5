"""One stage of gradient descent, and the validation score that picks its epoch.

A model is trained in one or more stages. A `Stage` names the submodules that learn (`learns`) and
the losses that count. The encoder reads the inputs, and the head gives the class logits. A batch
holds inputs `x`, concepts `c` and labels `y`, and its `code` is what the model made of `x`.
"""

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

PLATEAU = 10  # epochs without a lower training loss, after which the rate falls to a tenth


@dataclass
class Progress:
    """How far a stage has come, and its best epoch so far."""

    epochs: int = 0  # finished
    best_epoch: int = 0
    best_score: tuple[float, float] = (math.inf, math.inf)
    best_weights: dict[str, Tensor] = field(default_factory=dict)


class Descent:
    """One stage of gradient descent, an epoch at a time. `leaders` is as in `task_logits`."""

    def __init__(
        self, model: ConceptModel, stage: Stage, rows: Rows, leaders: Tensor | None = None
    ) -> None:
        settings = model.spec.settings
        self.model = model
        self.stage = stage
        self.rows = rows
        self.leaders = leaders
        self.concept_weights = rarity_weights(rows.c) if settings.weigh_by_rarity else None
        self.progress = Progress()

        self.learners = nn.ModuleList(model.get_submodule(name) for name in stage.learns)
        if "encoder" in stage.learns:
            self.learners.append(model.backbone)
        model.requires_grad_(False)
        self.learners.requires_grad_()
        rate = stage.learning_rate or settings.learning_rate
        self.optimiser = new_optimiser(self.learners, settings, rate)
        self.schedule = ReduceLROnPlateau(self.optimiser, patience=PLATEAU)

    def step(self, batch: Batch) -> Tensor:
        """Make one update, and return its loss. It reads no value back, so a GPU never waits."""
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
        if clip_norm := self.model.spec.settings.clip_norm:
            nn.utils.clip_grad_norm_(self.learners.parameters(), clip_norm)
        self.optimiser.step()
        self.optimiser.zero_grad()
        return loss.detach()

    def epoch(self, validation: Rows, on_step: Callable[[], object] = lambda: None) -> bool:
        """Train for one epoch, note whether it is the best, and return whether another follows."""
        settings = self.model.spec.settings
        progress = self.progress
        row_count = len(self.rows.y)
        # Equal batches of two rows or more: a tiny last one would upset batch norm and the kernels.
        batches = min(math.ceil(row_count / settings.batch_size), row_count // 2)
        steps_left = self._most_steps(batches) - progress.epochs * batches

        self.model.eval()  # frozen parts use neither dropout nor batch statistics
        self.model.training = True
        self.learners.train()
        losses = []
        for batch in self.rows.for_training(torch.randperm(row_count), batches, steps_left):
            losses.append(self.step(batch))
            on_step()
        self._lower_the_rate(losses)

        progress.epochs += 1
        has_steps_left = steps_left > batches
        if has_steps_left and progress.epochs % settings.validate_every:
            return True
        self._note_score(validate(self.model, self.stage, validation, self.concept_weights))
        return has_steps_left and progress.epochs - progress.best_epoch < settings.patience

    def _lower_the_rate(self, losses: list[Tensor]) -> None:
        """Lower the learning rate on a plateau of the training loss, given an epoch's `losses`.

        By default only SGD's rate falls, and the whole epoch counts. With `last_batch_plateau` any
        optimiser's does, and the last batch alone counts, as in the code of Espinosa Zarlenga's
        paper.
        """
        settings = self.model.spec.settings
        if settings.last_batch_plateau:
            self.schedule.step(losses[-1].item())
        elif settings.optimiser == "sgd":
            self.schedule.step(torch.stack(losses).sum().item())

    def _note_score(self, score: tuple[float, float]) -> None:
        """Note whether this epoch is the best so far, and keep its weights if they may be used.

        `score` is the pair from `validate`, in which lower is better and the second number breaks
        ties. If the settings monitor "last", or the stage does not stop early, each validated epoch
        counts as the best, so patience never runs out. The stage ends with `best_weights`. Without
        `restore_best` those are the latest weights, though the best epoch still decides when to
        stop.
        """
        settings = self.model.spec.settings
        progress = self.progress
        is_best = score < progress.best_score
        if is_best or settings.monitor == "last" or not self.stage.stops_early:
            progress.best_score = score
            progress.best_epoch = progress.epochs
        if progress.best_epoch == progress.epochs or not settings.restore_best:
            weights = self.model.state_dict()
            progress.best_weights = {name: tensor.clone() for name, tensor in weights.items()}

    def _most_steps(self, batches: int) -> int:
        """Return the steps that the settings and the stage allow, with `batches` in an epoch.

        A limit of None does not count. `head_epochs` applies only where the head learns and the
        encoder is frozen, and `max_steps` cuts a stage short for a smoke run.
        """
        settings = self.model.spec.settings
        limits = [settings.epochs, self.stage.epochs]
        if "head" in self.stage.learns and "encoder" not in self.stage.learns:
            limits.append(settings.head_epochs)
        steps = batches * min(limit for limit in limits if limit)
        return min(steps, settings.max_steps or steps)

    def state_dict(self) -> dict[str, Any]:
        """Return all that the next epoch depends on."""
        return {
            "model": self.model.state_dict(),
            "optimiser": self.optimiser.state_dict(),
            "schedule": self.schedule.state_dict(),
            "progress": vars(self.progress),
            "random": random_state(self.model.device),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state["model"])
        self.optimiser.load_state_dict(state["optimiser"])
        self.schedule.load_state_dict(state["schedule"])
        self.progress = Progress(**state["progress"])
        set_random_state(state["random"], self.model.device)


@torch.no_grad()
def validate(
    model: ConceptModel, stage: Stage, rows: Rows, concept_weights: Tensor | None = None
) -> tuple[float, float]:
    """Return the score that picks a stage's epoch. Lower is better.

    It is the error rate and then the loss to break ties, or the reverse if the settings monitor
    the loss. The error adds those of the task and of the concepts, where the stage trains them.
    The loss includes any L_int, and the error is measured without random interventions.
    """
    model.eval()
    loss_sum = rows.c.new_zeros(())
    error_sum = rows.c.new_zeros(())
    for batch in rows.in_order(model.spec):
        x, c, y = batch
        code = model.encode(x)
        loss_sum += len(y) * total_loss(model, stage, code, batch, concept_weights=concept_weights)
        if stage.task_loss:
            error_sum += (task_logits(model, stage, code, c).argmax(1) != y).sum()
        if stage.concept_loss:
            is_known = ~c.isnan()
            is_wrong = (model.bottleneck.decided(code.logits) >= 0) != (c >= 0.5)
            error_sum += len(y) * (is_known & is_wrong).sum() / is_known.sum().clamp(min=1)
    loss = loss_sum.item() / len(rows.y)
    error = error_sum.item() / len(rows.y)
    if not math.isfinite(loss):
        raise CbmlibError(
            f"Training {model.spec.recipe} diverged: the validation loss is {loss}. "
            "Lower learning_rate, or set standardise."
        )
    return (loss, error) if model.spec.settings.monitor == "loss" else (round(error, 6), loss)
