"""A model made elsewhere: any callable `model(x, concepts, mask)` that gives class logits."""

import inspect
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cbmlib.data import Images, Split, Texts
from cbmlib.data.images import whole
from cbmlib.errors import CbmlibError, Note

Model = Callable[[Any, Tensor, Tensor], Any]
BATCH, IMAGE_SIZE = 64, 224


def plain(output: Any, what: str) -> Tensor:
    """pytorch-concepts wraps its tensors, and Hugging Face's models name their logits."""
    for name in ("logits", "tensor"):
        output = output if isinstance(output, Tensor) else getattr(output, name, output)
    if not isinstance(output, Tensor | np.ndarray):
        raise CbmlibError(
            f"{what} must be one tensor, not a {type(output).__name__}. Wrap your model in a "
            "function that picks it out."
        )
    return torch.as_tensor(output)


def class_logits(output: Any, rows: int) -> Tensor:
    """(rows, classes). A single logit is that of the second of two classes."""
    logits = plain(output, "The model's class logits")
    if logits.shape in ((rows,), (rows, 1)) and logits.is_floating_point():
        if rows > 1 and not logits.requires_grad and ((logits >= 0) & (logits <= 1)).all():
            warnings.warn("The model's one output is read as a logit, not a probability.", Note, 1)
        return torch.stack([torch.zeros_like(logits), logits], -1).view(rows, 2)
    if logits.dim() != 2 or len(logits) != rows:
        raise CbmlibError(
            f"The model must give logits of shape ({rows}, classes), not {tuple(logits.shape)}."
        )
    return logits


@contextmanager
def evaluating(*parts: object) -> Iterator[Callable[[Any], Any]]:
    """Modules, and those of bound methods, are in evaluation mode meanwhile.

    Yields what gives a tensor the device and the type of their weights.
    """
    owners = (getattr(part, "__self__", part) for part in parts)
    whole_model = nn.ModuleList(own for own in owners if isinstance(own, nn.Module))
    modules = list(whole_model.modules())
    modes = [module.training for module in modules]
    weights = (own for own in whole_model.eval().parameters() if own.is_floating_point())
    like = next(weights, torch.zeros(()))

    def moved(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        return value.to(like) if value.is_floating_point() else value.to(like.device)

    try:
        yield moved
    finally:
        for module, mode in zip(modules, modes, strict=True):
            module.training = mode


def takes_interventions(model: Any) -> bool:
    try:
        inspect.signature(model.forward if isinstance(model, nn.Module) else model).bind(0, 0, 0)
    except TypeError:
        return False
    except ValueError:  # a compiled model does not tell
        pass
    return True


def logits_of(model: Model, classes: int, x: Any, concepts: Tensor, mask: Tensor) -> Tensor:
    """(rows, classes) on the CPU. The model sees no true concept where the mask is not set."""
    mask = mask & ~concepts.isnan()
    with evaluating(model) as moved:
        output = model(*map(moved, (x, torch.where(mask, concepts, 0), mask)))
    logits = class_logits(output, len(mask)).cpu()
    if logits.shape[1] != classes or logits.isnan().any():
        found = "NaN" if logits.isnan().any() else f"{logits.shape[1]} logits"
        raise CbmlibError(
            f"The model gives {found}. It must give one for each of {classes} classes."
        )
    return logits


def batches(split: Split, image_size: int | None) -> Iterator[tuple[slice, Any]]:
    """Floats as the split has them, images as uint8 (rows, size, size, 3), or a list of texts."""
    x = split.x
    for start in range(0, len(split), BATCH):
        rows = slice(start, start + BATCH)
        if isinstance(x, Images):
            size = image_size or IMAGE_SIZE
            yield rows, torch.from_numpy(whole(x[rows], size, pixel_range=x.pixel_range))
        else:
            yield rows, list(x[rows].items) if isinstance(x, Texts) else torch.tensor(x[rows])
