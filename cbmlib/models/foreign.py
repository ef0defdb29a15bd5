"""A model made elsewhere: any callable `model(x, concepts, mask)` for logits or probabilities."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cbmlib.data import Images, Split, Texts
from cbmlib.data.images import whole
from cbmlib.errors import CbmlibError
from cbmlib.models.probabilities import are_probabilities, lie_from_0_to_1, to_logits

Model = Callable[[Any, Tensor, Tensor], Any]
BATCH, IMAGE_SIZE = 64, 224
WRAP_IT = "If yours takes other arguments, wrap it in a function of those three that calls it."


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
    outputs = _as_columns(output, rows)
    return _as_logits(outputs, are_probabilities(outputs, outputs.grad_fn))


def _as_columns(output: Any, rows: int) -> Tensor:
    outputs = plain(output, "The model's class logits")
    if outputs.shape == (rows,) and outputs.is_floating_point():
        return outputs[:, None]
    if outputs.dim() != 2 or len(outputs) != rows:
        raise CbmlibError(
            f"The model must give logits of shape ({rows}, classes), not {tuple(outputs.shape)}."
        )
    return outputs


def _as_logits(outputs: Tensor, as_probabilities: bool) -> Tensor:
    """Return logits (rows, classes). A single column speaks for the second of two classes."""
    logits = to_logits(outputs) if as_probabilities else outputs
    if logits.shape[1] == 1 and logits.is_floating_point():
        return torch.cat([torch.zeros_like(logits), logits], 1)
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


def logits_of(
    model: Model, classes: int, as_probabilities: bool, x: Any, concepts: Tensor, mask: Tensor
) -> Tensor:
    """Return the logits (rows, classes) on the CPU. `gives_probabilities` tells how to read it."""
    outputs = _outputs(model, x, concepts, mask).cpu()
    if as_probabilities and not lie_from_0_to_1(outputs):
        raise CbmlibError(
            "The model's outputs looked like probabilities, but some are not from 0 to 1. Make it "
            "give one logit for each class."
        )
    logits = _as_logits(outputs, as_probabilities)
    if logits.shape[1] != classes:
        raise CbmlibError(
            f"The model gives {logits.shape[1]} logits. It must give one for each of {classes} "
            "classes."
        )
    return logits


def _outputs(model: Model, x: Any, concepts: Tensor, mask: Tensor) -> Tensor:
    """Return what the model gives (rows, columns). It sees no concept outside the mask."""
    mask = mask & ~concepts.isnan()
    with evaluating(model) as moved:
        output = call(model, moved(x), moved(torch.where(mask, concepts, 0)), moved(mask))
    outputs = _as_columns(output, len(mask))
    if outputs.isnan().any():
        raise CbmlibError("The model gives NaN. It must give a logit for each class.")
    return outputs


# Trial calls, which find out what kind of model it is.


@torch.no_grad()
def gives_probabilities(model: Model, split: Split, image_size: int | None) -> bool:
    """Whether the model gives probabilities. All rows decide it, since a few could mislead."""
    outputs = []
    for rows, x in batches(split, image_size):
        blank = torch.full(split.c[rows].shape, torch.nan)
        outputs.append(_trial(model, x, blank))
        if not lie_from_0_to_1(outputs[-1]):
            return False
    last_step = _last_step(model, split, image_size)
    if outputs[0].shape[1] == 1:  # a concept that is set may yet push a logit out of that range
        with suppress(CbmlibError):  # some models take only whole groups of concepts
            outputs += chain.from_iterable(_with_each_concept_off_and_on(model, split, image_size))
    return are_probabilities(torch.cat(outputs), last_step)


@torch.no_grad()
def require_concepts_read(model: Model, split: Split, image_size: int | None) -> None:
    """Stop if no value of any concept moves the model's output, since the call may be wrong."""
    pairs = chain(
        _with_own_and_others_concepts(model, split, image_size),
        _with_each_concept_off_and_on(model, split, image_size),
    )
    if all(torch.allclose(first.double(), second.double(), atol=0) for first, second in pairs):
        raise CbmlibError(
            "No value of any concept moves a logit, so the call model(x, concepts, mask) may be "
            f"wrong: its third argument must be the mask of the concepts to use. {WRAP_IT} If the "
            "model really reads no concepts, confirm that with reads_concepts=False."
        )


def _with_own_and_others_concepts(
    model: Model, split: Split, image_size: int | None
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each batch's outputs with its own concepts, and with those of the next rows."""
    for rows, x in batches(split, image_size):
        concepts = torch.tensor(split.c[rows])
        swapped = concepts.roll(1, 0)
        blank = concepts.isnan() | swapped.isnan()  # so that both calls get the same mask
        yield (
            _trial(model, x, concepts.masked_fill(blank, torch.nan)),
            _trial(model, x, swapped.masked_fill(blank, torch.nan)),
        )


def _with_each_concept_off_and_on(
    model: Model, split: Split, image_size: int | None
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the first batch's outputs with one concept after another set to 0, and to 1."""
    rows, x = next(batches(split, image_size))
    for concept in range(split.c.shape[1]):
        off = torch.full(split.c[rows].shape, torch.nan)
        off[:, concept] = 0
        yield _trial(model, x, off), _trial(model, x, off + 1)


def _last_step(model: Model, split: Split, image_size: int | None) -> Any:
    """Return the last step of the model's autograd graph, or None if it leaves no graph."""
    _, x = next(batches(split[:2], image_size))
    with torch.enable_grad(), suppress(CbmlibError):  # a model that uses NumPy refuses gradients
        # The concepts give even a frozen model a graph, and `clamp` tells them from weights.
        concepts = torch.tensor(split[:2].c).nan_to_num().requires_grad_().clamp(0, 1)
        with _same_random_draws():
            return _outputs(model, x, concepts, torch.zeros_like(concepts).bool()).grad_fn
    return None


def _trial(model: Model, x: Any, concepts: Tensor) -> Tensor:
    """Return the outputs on the CPU, with each concept that is not NaN set."""
    with _same_random_draws():
        return _outputs(model, x, concepts, ~concepts.isnan()).cpu()


def _same_random_draws() -> AbstractContextManager[Any]:
    """Put the generators back afterwards, so that a model's noise is not taken for an effect."""
    cards = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    return torch.random.fork_rng(list(cards))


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
