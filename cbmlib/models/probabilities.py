"""Tells a user's model's class probabilities from logits, and turns them into logits.

Several columns that sum to 1 are plainly probabilities. But a single logit can lie between 0 and 1
in every row, as it often does early in training. So the autograd graph is asked too: what comes
straight out of a linear layer is a logit, whatever its values.
"""

import re
from typing import Any

import torch
from torch import Tensor

SUM_TOLERANCE = 0.01  # a softmax in bfloat16 is off by up to 0.004
# Names of autograd's steps that can keep a value within bounds, or that hide what they do.
BOUNDING_STEPS = re.compile(r"[Ss]igmoid|Softmax|Exp(?!and)|Erf|[Tt]anh|Clamp|Div|Compiled|Graph")


def are_probabilities(outputs: Tensor, last_step: Any) -> bool:
    """Return whether a model's `outputs` (rows, columns) are probabilities.

    `last_step` is the `grad_fn` of an output of the same model, or None if that is not known.
    """
    if _is_linear_layer(last_step) or not lie_from_0_to_1(outputs):
        return False
    if outputs.shape[1] == 1:
        return True
    if last_step and last_step.name().startswith("Sigmoid"):  # each class against the rest
        return True
    return bool(((outputs.float().sum(1) - 1).abs() <= SUM_TOLERANCE).all())


def lie_from_0_to_1(outputs: Tensor) -> bool:
    """Return whether every output lies from 0 to 1, apart from rounding."""
    return bool(((outputs >= 0) & (outputs <= 1 + SUM_TOLERANCE)).all())


def to_logits(probabilities: Tensor) -> Tensor:
    """Return finite logits of the same shape. What has rounded to 0 or 1 counts as just short."""
    limits = torch.finfo(probabilities.dtype if probabilities.is_floating_point() else torch.float)
    precise = probabilities.to(torch.promote_types(probabilities.dtype, torch.float))
    if probabilities.shape[1] == 1:
        return precise.logit(eps=limits.eps / 2)
    return precise.clamp(min=limits.tiny).log()


def _is_linear_layer(last_step: Any) -> bool:
    """Return whether a linear layer, or any weight, reaches the output without a bounding step.

    It searches the autograd graph backwards from `last_step`, which is the output's `grad_fn`.

    In that graph, "Addmm" is a linear layer's product plus its bias, and "AccumulateGrad" is a
    weight. Each step's `next_functions` are the steps that made its inputs.
    """
    waiting = [last_step]
    visited = set()
    while waiting:
        step = waiting.pop()
        if step is None or step in visited or BOUNDING_STEPS.search(step.name()):
            continue
        if re.search("Addmm|AccumulateGrad", step.name()):
            return True
        visited.add(step)
        waiting += [earlier for earlier, _ in step.next_functions]
    return False
