"""The optimisers that the setting `optimiser` names.

"sgd" has momentum, and `Descent` lowers its rate on a plateau. "adamw" is PyTorch's.

"scaled-adamw" mends two faults that come from Adam's moving every weight by about the same step.

- A layer that reads three concepts needs weights of 10 or more, which a rate that suits 512
  features takes thousands of steps to reach. So each layer gets a rate of its own.
- In a wide table the columns of noise would gain weight as fast as the few that matter. So the
  weights of one unit share their divisor, and move in proportion to their gradients.
"""

from collections import defaultdict

import torch
from torch import nn

from cbmlib.models import Settings
from cbmlib.models.heads import PrototypeHead

REFERENCE_INPUTS = 128  # a layer with this many inputs learns at the rate itself
HIGHEST_RATE = 0.3
# With the usual 0.999, the large first gradients would shorten the next thousand steps.
SCALED_BETAS = 0.9, 0.99


def new_optimiser(learners: nn.Module, settings: Settings, rate: float) -> torch.optim.Optimizer:
    """Build the optimiser of all the parameters of `learners`."""
    decay = settings.weight_decay
    if settings.optimiser == "sgd":
        return torch.optim.SGD(
            learners.parameters(), rate, momentum=0.9, weight_decay=decay, fused=True
        )
    if settings.optimiser == "adamw":
        return torch.optim.AdamW(learners.parameters(), rate, weight_decay=decay, fused=True)
    rate_by_parameter = {
        parameter: _scaled_rate(layer, rate)
        for layer in learners.modules()
        for parameter in layer.parameters(recurse=False)
    }
    by_rate = defaultdict(list)  # since each group of parameters costs a call in every step
    for parameter, layer_rate in rate_by_parameter.items():
        by_rate[layer_rate].append(parameter)
    groups = [{"params": group, "lr": layer_rate} for layer_rate, group in by_rate.items()]
    optimiser = torch.optim.AdamW(groups, betas=SCALED_BETAS, weight_decay=decay, fused=True)
    optimiser.register_step_post_hook(_share_second_moments)
    return optimiser


def _scaled_rate(layer: nn.Module, rate: float) -> float:
    """Return a rate in inverse proportion to the inputs that each of the layer's units reads.

    A layer's first parameter has a row for each unit. That holds for a `PrototypeHead` too, which
    learns one vector for each class. Any other kind of layer keeps the plain rate.
    """
    if not isinstance(layer, nn.Linear | nn.Conv1d | PrototypeHead):
        return rate
    inputs = next(layer.parameters())[0].numel()
    return min(rate * REFERENCE_INPUTS / max(inputs, 1), HIGHEST_RATE)


def _share_second_moments(optimiser: torch.optim.Optimizer, *_: object) -> None:
    """Give all the weights of a unit one running mean of the squared gradient.

    PyTorch calls this after each step. That mean, `exp_avg_sq`, is what Adam takes the root of to
    divide a weight's step, and it is overwritten in place.
    """
    for parameter, state in optimiser.state.items():
        if parameter.dim() == 2:  # (units, inputs)
            moments = state["exp_avg_sq"]
            moments.copy_(moments.mean(1, keepdim=True))
