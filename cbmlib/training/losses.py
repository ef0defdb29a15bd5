"""The training loss, term by term: L = L_y + lambda_c L_c + lambda_int L_int, in nats."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from cbmlib.measures.information import fused_cs_qmi, gram
from cbmlib.models import Code, ConceptModel, Stage
from cbmlib.models.base import Batch
from cbmlib.models.foreign import Model, call, class_logits, plain


def task_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Return L_y: the cross entropy of the class logits (rows, classes)."""
    return functional.cross_entropy(logits, labels)


def concept_loss(logits: Tensor, concepts: Tensor, weights: Tensor | None = None) -> Tensor:
    """Return L_c, Eq. 6 of Li et al.: the mean binary cross entropy of the cells that are known."""
    known = ~concepts.isnan()  # (rows, k)
    by_cell = functional.binary_cross_entropy_with_logits(
        logits, concepts.nan_to_num(), weights, reduction="none"
    )
    return (known * by_cell).sum() / known.sum().clamp(min=1)


def intervention_loss(model: Model, x: Any, concepts: Tensor, labels: Tensor) -> Tensor:
    """Return L_int (Espinosa Zarlenga, section 5.1): the task loss with every concept set.

    Parameters
    ----------
    model : callable
        `model(x, concepts, mask)` gives class logits or probabilities, with the concepts set where
        the mask is.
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
    output = call(model, x, concepts.nan_to_num(), every_known_concept)
    return task_loss(class_logits(output, len(labels)), labels.long().flatten())


def randint_mask(concepts: Tensor, chance: float = 0.25, by_row: bool = True) -> Tensor:
    """Draw the concepts to intervene on in a step of RandInt (Espinosa Zarlenga et al., 2022).

    Parameters
    ----------
    concepts : (rows, k)
        The true concepts. A blank one, NaN, is never drawn.
    chance : float
    by_row : bool
        False makes one draw for the whole batch, as CEM does.

    Returns
    -------
    Tensor of booleans (rows, k)

    Examples
    --------
    >>> randint_mask(torch.tensor([[1.0, torch.nan]]), chance=1).tolist()
    [[True, False]]
    """
    draws = torch.rand(concepts.shape if by_row else concepts.shape[1:], device=concepts.device)
    return (draws < chance) & ~concepts.isnan()


def cs_qmi_penalty(representation: Tensor, inputs: Tensor, width: float = 0.5) -> Tensor:
    """Return what a representation keeps of its input, as in Eq. 12 and 13 of Li et al.

    Parameters
    ----------
    representation : (rows, k, m) or (rows, d)
        The first gives Eq. 12's mean over the concepts, and the second Eq. 13's single term. The
        rows must be in random order.
    inputs : (rows, ...)
        What the encoder read. They get no gradient.
    width : float
        The kernel's, as a share of the typical distance between two rows.

    Returns
    -------
    Tensor with one number, which the paper weighs by 0.25

    Examples
    --------
    >>> x = torch.randn(200, 2)
    >>> bool(cs_qmi_penalty(torch.randn(200, 2), x) < cs_qmi_penalty(3 * x, x))
    True
    """
    z = plain(representation, "The representation")
    by_concept = z.transpose(0, 1) if z.dim() == 3 else z.reshape(1, len(z), -1)
    x = plain(inputs, "The inputs").detach().reshape(len(z), -1).to(z.dtype)
    return fused_cs_qmi(by_concept, gram(x, width), width).mean()


def total_loss(
    model: ConceptModel,
    stage: Stage,
    code: Code,
    batch: Batch,
    *,
    concept_weights: Tensor | None = None,
    leaders: Tensor | None = None,
) -> Tensor:
    """Return L_y + lambda_c L_c + lambda_int L_int, plus the model's own terms, on one batch."""
    settings = model.spec.settings
    _, c, y = batch
    lambda_c = settings.concept_weight if stage.task_loss else 1.0
    lambda_int = stage.lint_weight(settings)

    loss = c.new_zeros(())
    if stage.task_loss:
        loss = loss + task_loss(task_logits(model, stage, code, c, leaders=leaders), y)
    if stage.concept_loss:
        loss = loss + lambda_c * concept_loss(code.logits, c, concept_weights)
    if lambda_int:  # L_int is the task loss with every concept set, as in `intervention_loss`
        loss = loss + lambda_int * task_loss(model.decode(code, c), y)
    return loss + own_loss(model, stage, code, batch)


def own_loss(model: ConceptModel, stage: Stage, code: Code, batch: Batch) -> Tensor | float:
    """Return the stage's own term, plus in training the code's penalty, such as Eq. 12 and 13."""
    penalty = code.penalty if model.training else 0.0
    return stage.loss(model, code, batch) + penalty if stage.loss else penalty


def task_logits(
    model: ConceptModel, stage: Stage, code: Code, c: Tensor, *, leaders: Tensor | None = None
) -> Tensor:
    """Return the class logits that L_y judges, after the stage's interventions, such as RandInt's.

    `leaders` (k,) names the first concept of each concept's group, whose draw it follows.
    """
    mask = stage.intervention_mask(model, code)
    if mask is None:
        return model.decode(code)
    if leaders is not None:
        mask = mask.expand(*mask.shape[:-1], len(leaders))[..., leaders]
    return model.decode(code, c, mask)


def rarity_weights(concepts: Tensor) -> Tensor:
    """Return each concept's negatives over its positives (k,), or 1 if it never varies."""
    positives = concepts.nansum(0)
    negatives = (1 - concepts).nansum(0)
    return torch.where(positives * negatives > 0, negatives / positives, 1.0)
