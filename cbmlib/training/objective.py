"""What a stage minimises, L_y + lambda_c L_c + lambda_int L_int, and how it is validated."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from cbmlib.errors import CbmlibError
from cbmlib.models import ConceptModel, Stage
from cbmlib.models.layers import stored_like
from cbmlib.models.stages import randint
from cbmlib.training.rows import Rows, SplitRows


class Outcome(NamedTuple):
    loss: Tensor  # the terms that the stage trains
    error: Tensor  # the task and concept error rates, added likewise; 0 in training
    penalty: Tensor | float


def outcome(
    model: ConceptModel,
    stage: Stage,
    rows: Rows,
    concept_weights: Tensor | None = None,
    blanks: bool = True,
) -> Outcome:
    """`blanks` says whether any concept may be blank."""
    settings, code = model.spec.settings, model.encode(rows.x)
    losses, errors = [], []
    if stage.task_loss:
        draw_mask = randint if settings.use_randint and stage.correctable else stage.corrections
        if stage.true_concepts:
            logits = model.decode(code, rows.c)
        elif model.training and draw_mask:
            mask = draw_mask(code, settings)
            mask = mask[..., model.group_leaders] if stage.by_group else mask
            logits = model.decode(code, rows.c, mask)
        else:
            logits = model.decode(code)
        losses.append(functional.cross_entropy(logits, rows.y))
        if not model.training:
            errors.append((logits.argmax(1) != rows.y).float().mean())
        if stage.second_guess:
            losses.append(functional.cross_entropy(stage.second_guess(model, rows.c), rows.y))
        if settings.lint_weight and stage.correctable:
            # Not counted in `error`, so that one rule picks the epoch with and without L_int.
            corrected = model.decode(code, rows.c)
            losses.append(settings.lint_weight * functional.cross_entropy(corrected, rows.y))
    if stage.concept_loss:
        weight = settings.concept_weight if stage.task_loss else 1.0
        c, weights, counted = rows.c, concept_weights, torch.ones((), device=rows.c.device)
        if blanks:
            known, c = ~c.isnan(), c.nan_to_num()
            counted = known / known.float().mean().clamp(min=1e-9)  # for means over known cells
            weights = counted if weights is None else counted * weights
        c = stored_like(c, code.logits)
        loss = functional.binary_cross_entropy_with_logits(code.logits, c, weights)
        losses.append(loss if weight == 1 else weight * loss)
        if not model.training:
            errors.append((counted * ((code.logits >= 0) != c.bool())).mean())
    penalty = code.penalty + stage.penalty(model) if stage.penalty else code.penalty
    return Outcome(_total(losses, rows), _total(errors, rows), penalty)


def _total(terms: list[Tensor], rows: Rows) -> Tensor:
    return sum(terms[1:], terms[0]) if terms else rows.c.new_zeros(())


def rarity_weights(c: Tensor) -> Tensor:
    """Negatives over positives, per concept. A concept that never varies is weighted 1."""
    positives, negatives = c.nansum(0), (1 - c).nansum(0)
    return torch.where(positives * negatives > 0, negatives / positives, 1.0)


@torch.no_grad()
def validate(
    model: ConceptModel,
    stage: Stage,
    rows: SplitRows,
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
