"""What a stage minimises, L_y + lambda_c L_c + lambda_int L_int, and how it is validated."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from cbmlib.errors import CbmlibError
from cbmlib.models import ConceptModel, Stage
from cbmlib.models.recipes import randint
from cbmlib.training.rows import ImageRows, Rows


class Outcome(NamedTuple):
    loss: Tensor  # the terms that the stage trains
    error: Tensor  # the task and concept error rates, added likewise
    penalty: Tensor | float


def outcome(
    model: ConceptModel, stage: Stage, rows: Rows, concept_weights: Tensor | None = None
) -> Outcome:
    settings, code = model.spec.settings, model.encode(rows.x)
    loss, error = rows.c.new_zeros(()), rows.c.new_zeros(())
    if stage.task_loss:
        draw_mask = randint if settings.use_randint and stage.correctable else stage.corrections
        if stage.true_concepts:
            logits = model.decode(code, rows.c)
        elif model.training and draw_mask:
            logits = model.decode(code, rows.c, draw_mask(code, settings))
        else:
            logits = model.decode(code)
        loss = loss + functional.cross_entropy(logits, rows.y)
        error = error + (logits.argmax(1) != rows.y).float().mean()
        if settings.lint_weight and stage.correctable:
            # Not counted in `error`, so that one rule picks the epoch with and without L_int.
            corrected = model.decode(code, rows.c)
            loss = loss + settings.lint_weight * functional.cross_entropy(corrected, rows.y)
    if stage.concept_loss:
        weight = settings.concept_weight if stage.task_loss else 1.0
        known = ~rows.c.isnan()
        counted = known / known.float().mean().clamp(min=1e-9)  # for means over the known cells
        weights = counted if concept_weights is None else counted * concept_weights
        c = rows.c.nan_to_num()
        loss = loss + weight * functional.binary_cross_entropy_with_logits(code.logits, c, weights)
        error = error + (counted * ((code.logits >= 0) != c.bool())).mean()
    return Outcome(loss, error, code.penalty + (stage.penalty(model) if stage.penalty else 0.0))


def rarity_weights(c: Tensor) -> Tensor:
    """Negatives over positives, per concept. A concept that never varies is weighted 1."""
    positives, negatives = c.nansum(0), (1 - c).nansum(0)
    return torch.where(positives * negatives > 0, negatives / positives, 1.0)


@torch.no_grad()
def validate(
    model: ConceptModel,
    stage: Stage,
    rows: Rows | ImageRows,
    concept_weights: Tensor | None = None,
) -> tuple[float, float]:
    """The monitored quantity, then the other to break ties. Lower is better."""
    model.eval()
    totals = rows.c.new_zeros(2)
    for batch in rows.in_order():
        totals += len(batch.y) * torch.stack(outcome(model, stage, batch, concept_weights)[:2])
    loss, error = (totals / len(rows.y)).tolist()
    if not math.isfinite(loss):
        raise CbmlibError(
            f"Training {model.spec.recipe} diverged: the validation loss is {loss}. "
            "Lower learning_rate, or set standardise."
        )
    return (loss, error) if model.spec.settings.monitor == "loss" else (round(error, 6), loss)
