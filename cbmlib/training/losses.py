"""The training loss, term by term: L = L_y + lambda_c L_c + lambda_int L_int, in nats."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from cbmlib.models import Code, ConceptModel, Stage
from cbmlib.models.base import Batch
from cbmlib.models.recipes import randint


def task_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """L_y: the cross entropy of the class logits (rows, classes)."""
    return functional.cross_entropy(logits, labels)


def concept_loss(logits: Tensor, concepts: Tensor, weights: Tensor | None = None) -> Tensor:
    """L_c, Eq. 6 of Li et al.: the mean binary cross entropy over the cells that are not blank."""
    known = ~concepts.isnan()  # (rows, k)
    each = functional.binary_cross_entropy_with_logits(
        logits, concepts.nan_to_num(), weights, reduction="none"
    )
    return (known * each).sum() / known.sum().clamp(min=1)


def intervention_loss(
    model: Callable[[Any, Tensor, Tensor], Tensor], x: Any, concepts: Tensor, labels: Tensor
) -> Tensor:
    """L_int (Espinosa Zarlenga, section 5.1): the task loss after intervening on every concept.

    Parameters
    ----------
    model : callable
        `model(x, concepts, mask)` gives class logits, with the concepts set where the mask is.
    x : (rows, ...)
    concepts : (rows, k)
        The true concepts. A blank one, NaN, is left as the model predicts it.
    labels : (rows,)

    Returns
    -------
    Tensor with one number

    Examples
    --------
    >>> def obedient(x, concepts, mask):
    ...     return 20 * torch.where(mask, concepts, x)
    >>> intervention_loss(obedient, torch.zeros(2, 2), torch.eye(2), torch.arange(2)).item()
    0.0
    """
    every_known_concept = ~concepts.isnan()
    return task_loss(model(x, concepts.nan_to_num(), every_known_concept), labels)


def total_loss(
    model: ConceptModel,
    stage: Stage,
    code: Code,
    batch: Batch,
    concept_weights: Tensor | None = None,
    leaders: Tensor | None = None,
) -> Tensor:
    """All that `stage` minimises on a batch, whose input is encoded as `code`."""
    settings, (_, c, y) = model.spec.settings, batch
    terms: list[Any] = []
    if stage.task_loss:
        terms.append(task_loss(task_logits(model, stage, code, c, leaders), y))
    if stage.concept_loss:
        weight = settings.concept_weight if stage.task_loss else 1.0
        terms.append(weight * concept_loss(code.logits, c, concept_weights))
    if settings.lint_weight and stage.task_loss and stage.correctable:
        terms.append(settings.lint_weight * intervention_loss(model.decode, code, c, y))
    if stage.second_guess and stage.task_loss:
        terms.append(task_loss(stage.second_guess(model, c), y))
    if stage.loss:
        terms.append(stage.loss(model, code, batch))
    if model.training:  # such as Eq. 12 and 13 of Li et al.
        terms += [code.penalty, stage.penalty(model) if stage.penalty else 0.0]
    return sum(terms, c.new_zeros(()))


def task_logits(
    model: ConceptModel, stage: Stage, code: Code, concepts: Tensor, leaders: Tensor | None = None
) -> Tensor:
    """What L_y judges: the class logits after the stage's interventions, such as RandInt's.

    `leaders` (k,) is the first concept of each concept's group.
    """
    settings = model.spec.settings
    draw_mask = randint if settings.use_randint and stage.correctable else stage.corrections
    if stage.true_concepts:
        return model.decode(code, concepts)
    if not (model.training and draw_mask):
        return model.decode(code)
    mask = draw_mask(code, settings)
    by_group = stage.by_group and leaders is not None
    return model.decode(code, concepts, mask[..., leaders] if by_group else mask)


def rarity_weights(concepts: Tensor) -> Tensor:
    """Each concept's negatives over its positives (k,). One that never varies is weighted 1."""
    positives, negatives = concepts.nansum(0), (1 - concepts).nansum(0)
    return torch.where(positives * negatives > 0, negatives / positives, 1.0)
