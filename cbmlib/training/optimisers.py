"""The two optimisers, with all that they remember held in named tensors."""

import math
from collections.abc import Iterable
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.optim.sgd import sgd

from cbmlib.models import Settings, Stage

PLATEAU = 10  # epochs without a lower training loss, after which SGD's rate falls to a tenth


class Optimiser:
    """PyTorch's own update kernels, without `torch.optim.Optimizer` around them.

    That class's bookkeeping takes a fifth of a small model's step, and seconds to import.
    """

    def __init__(self, parameters: Iterable[nn.Parameter], stage: Stage, settings: Settings):
        self.parameters: list[Tensor] = list(parameters)
        self.settings = settings
        self.rate = stage.learning_rate or settings.learning_rate
        self.lowest, self.stale = math.inf, 0
        self.means: list[Any] = [torch.zeros_like(p) for p in self.parameters]
        self.squares = [torch.zeros_like(p) for p in self.parameters if self._is_adam]
        self.steps = self.parameters[0].new_zeros(len(self.parameters), dtype=torch.float32)
        self._each_steps = self.steps.unbind()
        # Once a block this large has been freed, glibc keeps freed gradients for the next step,
        # and no longer has the system wipe their pages each time.
        torch.empty(31 << 20, dtype=torch.uint8)

    @property
    def _is_adam(self) -> bool:
        return self.settings.optimiser == "adamw"

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {str(i): t for i, t in enumerate([self.steps, *self.means, *self.squares])}

    def descend(self, loss: Tensor) -> None:
        """One step. A parameter that the loss does not reach is left alone."""
        loss.backward()
        used = [i for i, p in enumerate(self.parameters) if p.grad is not None]
        weights, means = [self.parameters[i] for i in used], [self.means[i] for i in used]
        gradients, decay = [cast(Tensor, p.grad) for p in weights], self.settings.weight_decay
        with torch.no_grad():
            if self._is_adam:
                squares, steps = (
                    [self.squares[i] for i in used],
                    [self._each_steps[i] for i in used],
                )
                torch._foreach_add_([self.steps] if len(used) == len(self.means) else steps, 1)
                torch._fused_adamw_(
                    *(weights, gradients, means, squares, [], steps),
                    lr=self.rate,
                    beta1=0.9,
                    beta2=0.999,
                    weight_decay=decay,
                    eps=1e-8,
                    amsgrad=False,
                    maximize=False,
                )
            else:
                sgd(
                    *(weights, gradients, means),
                    lr=self.rate,
                    momentum=0.9,
                    weight_decay=decay,
                    dampening=0,
                    nesterov=False,
                    maximize=False,
                )
        for weight in weights:
            weight.grad = None

    def end_epoch(self, loss: Tensor) -> None:
        if self._is_adam:
            return
        if (value := loss.item()) < self.lowest * (1 - 1e-4):
            self.lowest, self.stale = value, 0
        elif self.stale < PLATEAU:
            self.stale += 1
        else:
            self.rate, self.stale = self.rate / 10, 0
