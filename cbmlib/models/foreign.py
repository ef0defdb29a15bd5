"""Calling a user's own model: any `model(x, concepts, mask)` for logits or probabilities."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cbmlib.errors import CbmlibError
from cbmlib.models.probabilities import are_probabilities, to_logits

Model = Callable[[Any, Tensor, Tensor], Any]  # a `ConceptModel` is one too
WRAP_IT = "If yours takes other arguments, wrap it in a function of those three that calls it."


def plain(output: Any, what: str) -> Tensor:
    """Return a user's `output` as a plain tensor, with its gradient. `what` names it in an error.

    Hugging Face's models name their logits, and pytorch-concepts wraps its tensors.
    """
    for name in ("logits", "tensor"):
        output = output if isinstance(output, Tensor) else getattr(output, name, output)
    if not isinstance(output, Tensor | np.ndarray):
        raise CbmlibError(
            f"{what} must be one tensor, not a {type(output).__name__}. Wrap your model in a "
            "function that picks it out."
        )
    return torch.as_tensor(output)


def call(model: Model, x: Any, concepts: Tensor, mask: Tensor) -> Any:
    """Return `model(x, concepts, mask)`. If that fails, say what form the model must have."""
    try:
        return model(x, concepts, mask)
    except (CbmlibError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise CbmlibError(
            f"Calling model(x, concepts, mask) failed with {type(error).__name__}: {error}\n"
            f"It got the inputs, the concepts as floats of shape {tuple(concepts.shape)}, and a "
            f"mask of booleans that says which of them to use. {WRAP_IT}"
        ) from error


def class_logits(output: Any, rows: int) -> Tensor:
    """Return logits (rows, classes) with their gradient, from one batch's output in training."""
    outputs = as_columns(output, rows)
    return as_logits(outputs, are_probabilities(outputs, outputs.grad_fn))


def as_columns(output: Any, rows: int) -> Tensor:
    """Return a model's output for that many rows as a tensor (rows, columns)."""
    outputs = plain(output, "The model's class logits")
    if outputs.shape == (rows,) and outputs.is_floating_point():
        return outputs[:, None]
    if outputs.dim() != 2 or len(outputs) != rows:
        raise CbmlibError(
            f"The model must give logits of shape ({rows}, classes), not {tuple(outputs.shape)}."
        )
    return outputs


def as_logits(outputs: Tensor, as_probabilities: bool) -> Tensor:
    """Return logits (rows, classes). A single column speaks for the second of two classes."""
    logits = to_logits(outputs) if as_probabilities else outputs
    if logits.shape[1] == 1 and logits.is_floating_point():
        return torch.cat([torch.zeros_like(logits), logits], 1)
    return logits


@contextmanager
def evaluating(*parts: object) -> Iterator[Callable[[Any], Any]]:
    """Keep those `parts` that are modules, or methods of modules, in evaluation mode meanwhile.

    It yields a function that gives a tensor the device and the type of their weights.
    """
    owners = [getattr(part, "__self__", part) for part in parts]
    whole = nn.ModuleList(owner for owner in owners if isinstance(owner, nn.Module))
    modes = [(module, module.training) for module in whole.modules()]
    whole.eval()
    weights = (weight for weight in whole.parameters() if weight.is_floating_point())
    like = next(weights, torch.zeros(()))

    def moved(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        return value.to(like) if value.is_floating_point() else value.to(like.device)

    try:
        yield moved
    finally:
        for module, mode in modes:
            module.training = mode
