"""A user's own model as a `ConceptModel`, so that curves, what-ifs and audits treat all alike.

The user's function is called as `model(x, concepts, mask)`. `concepts` (rows, k) holds values for
the k concepts, and the function must use them in place of its own wherever `mask` is true. Within
this file, a concept that is NaN is not set. A `Split` holds the inputs `x` of some rows and their
true concepts `c`. `Raw` inputs are `Images` or `Texts`.

`batches` and `as_inputs` dispatch on the model's type, and this file registers their versions for a
`ForeignModel`.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cbmlib.data import ConceptData, Images, Split, Texts
from cbmlib.data.arrays import unwrapped
from cbmlib.data.base import Raw
from cbmlib.data.images import whole
from cbmlib.errors import CbmlibError
from cbmlib.features import frozen_as_for
from cbmlib.models.base import Bottleneck, Code, ConceptModel, Spec, without_blanks
from cbmlib.models.foreign import WRAP_IT, Model, as_columns, as_logits, call, evaluating, plain
from cbmlib.models.inputs import as_inputs, as_numbers, batches
from cbmlib.models.modes import mode_of
from cbmlib.models.probabilities import are_probabilities, lie_from_0_to_1
from cbmlib.models.settings import PAPERS

ROWS_IN_A_BATCH = 64
IMAGE_SIZE = 224


def as_concept_model(
    model: Model,
    data: ConceptData,
    rows: Split,
    *,
    image_size: int | None = None,
    reads_concepts: bool = False,
) -> ConceptModel:
    """Return a cbmlib model as it is, if it fits the data, and wrap any other.

    A user's model is tried on `rows`, to see what it gives. With `reads_concepts`, it is an error
    if no concept moves that.
    """
    if isinstance(model, ConceptModel):
        require_trained_on(model, data)
        return model
    if not _takes_three_arguments(model):
        raise CbmlibError(
            "The model must be a cbmlib model, or a callable model(x, concepts, mask) that gives "
            "class logits. Wrap yours in a function of those three."
        )
    wrapped = ForeignModel(model, data, rows, image_size)
    if reads_concepts:
        _require_concepts_read(wrapped, rows)
    return wrapped


def require_trained_on(model: ConceptModel, data: ConceptData) -> None:
    """Stop unless the data has the model's concepts and classes, and any features are its own."""
    spec = model.spec
    if spec.concept_names != list(data.concept_names) or spec.class_names != list(data.class_names):
        raise CbmlibError(
            f"The model's concepts or classes are not those of {data.name}. "
            "Give the dataset that it was trained on."
        )
    if not any(isinstance(split.x, Raw) for split in data.splits.values()):
        prepared_for(model, data)  # stops if another encoder made these features


def prepared_for(model: ConceptModel, data: ConceptData) -> ConceptData:
    """Return the data with the inputs that a trained model reads, from any backbone of its own."""
    if mode_of(model.spec.settings).READS_IMAGES:
        return data
    return frozen_as_for(data, model.spec.backbone, model.device)


def _takes_three_arguments(model: Any) -> bool:
    """Return whether `model(x, concepts, mask)` fits the model's signature, if it shows one."""
    try:
        inspect.signature(model.forward if isinstance(model, nn.Module) else model).bind(0, 0, 0)
    except TypeError:
        return False
    except ValueError:  # a compiled model does not tell
        pass
    return True


@dataclass(kw_only=True)
class ForeignCode(Code):
    """A batch that a user's model has yet to read. All its concept logits are NaN."""

    x: Any


class ForeignModel(ConceptModel):
    """A user's `function(x, concepts, mask)`, which does all the work, under an identity head."""

    is_opaque = True
    function: Model

    def __init__(
        self, function: Model, data: ConceptData, rows: Split, image_size: int | None
    ) -> None:
        spec = Spec(
            recipe="",
            inputs=0,
            concept_names=list(data.concept_names),
            class_names=list(data.class_names),
            settings=PAPERS,  # of which it uses none
            categories=data.competing,
        )
        super().__init__(spec, Bottleneck(), nn.Identity())
        vars(self)["function"] = function  # not as a submodule, whose mode `eval` would change
        self.examples = rows.x
        self.image_size = image_size or data.image_size or IMAGE_SIZE
        self.gives_probabilities = _gives_probabilities(self, rows)

    def encode(self, x: Any) -> ForeignCode:
        unseen = torch.full((len(x), self.spec.concepts, 1), torch.nan)
        return ForeignCode(unseen[..., 0], unseen, on=unseen, off=unseen, x=x)

    def head_input(
        self, code: Any, concepts: Tensor | None = None, mask: Tensor | None = None
    ) -> Tensor:
        """Return the function's class logits (1, rows, classes)."""
        concepts = code.logits if concepts is None else concepts
        outputs = self.outputs(code.x, concepts, mask).cpu()
        if self.gives_probabilities and not lie_from_0_to_1(outputs):
            raise CbmlibError(
                "The model's outputs looked like probabilities, but some are not from 0 to 1. Make "
                "it give one logit for each class."
            )
        logits = as_logits(outputs, self.gives_probabilities)
        if logits.shape[1] != self.spec.classes:
            raise CbmlibError(
                f"The model gives {logits.shape[1]} logits. It must give one for each of "
                f"{self.spec.classes} classes."
            )
        return logits[None]

    def outputs(self, x: Any, concepts: Tensor, mask: Tensor | None = None) -> Tensor:
        """Return what the function gives (rows, columns). It sees no concept outside the mask."""
        mask = without_blanks(concepts, mask)
        with evaluating(self.function) as moved:
            output = call(self.function, moved(x), moved(concepts.where(mask, 0)), moved(mask))
        outputs = as_columns(output, len(mask))
        if outputs.isnan().any():
            raise CbmlibError("The model gives NaN. It must give a logit for each class.")
        return outputs

    @torch.no_grad()
    def read(self, representation: Callable[[Any], Any], x: np.ndarray | Raw) -> Tensor:
        """Return `representation(x)`, which gets the rows just as the function does."""
        with evaluating(self.function, representation) as moved:
            outputs = (representation(moved(batch)) for _, batch in batches(self, x))
            return torch.cat([plain(output, "The representation").cpu() for output in outputs])


@batches.register
def _foreign_batches(model: ForeignModel, x: Any) -> Iterator[tuple[slice, Any]]:
    """Yield each batch's rows, and its inputs: floats, uint8 (rows, size, size, 3), or strings.

    The rows are a slice of `x`. Images are resized without cropping, and `pixel_range` gives the
    values that stand for black and white in images of more than 8 bits.
    """
    for start in range(0, len(x), ROWS_IN_A_BATCH):
        rows = slice(start, start + ROWS_IN_A_BATCH)
        if isinstance(x, Images):
            pixels = whole(x[rows], model.image_size, pixel_range=x.pixel_range)
            yield rows, torch.from_numpy(pixels)
        elif isinstance(x, Texts):
            yield rows, list(x[rows].items)
        else:
            yield rows, torch.tensor(x[rows])


@as_inputs.register
def _foreign_inputs(model: ForeignModel, x: Any) -> np.ndarray | Raw:
    """Return new rows in the form of the model's data: an array, `Images` or `Texts`.

    `model.examples` holds the inputs on which the model was first tried. `unwrapped` turns a tensor
    or a sparse matrix into an array, and `as_numbers` raises unless each row is finite and has the
    examples' shape.
    """
    x = [x] if isinstance(x, str | Path) else unwrapped(x)
    form = type(model.examples)
    if not isinstance(x, Raw):
        if isinstance(model.examples, np.ndarray):
            return as_numbers(x, model.examples.shape[1:])
        x = form(x)
    if not isinstance(x, form) or not len(x):
        raise CbmlibError(f"x must hold one or more rows as {form.__name__}, as the data does.")
    return x


# Trial calls, which find out what kind of function it is.


@torch.no_grad()
def _gives_probabilities(model: ForeignModel, split: Split) -> bool:
    """Return whether the outputs are probabilities. All rows decide, since a few could mislead.

    The function is run with no concept set, and one output outside 0 to 1 settles it. Otherwise
    the autograd graph tells the last step. What comes straight out of a linear layer is a logit,
    whatever its values. Other outputs are probabilities if they are one column, come from a
    sigmoid, or sum to 1.
    """
    outputs = []
    for rows, x in batches(model, split.x):
        outputs.append(_trial(model, x, torch.full(split.c[rows].shape, torch.nan)))
        if not lie_from_0_to_1(outputs[-1]):
            return False
    last_step = _last_step(model, split[:2])
    if outputs[0].shape[1] == 1:  # a concept that is set may yet push a logit out of that range
        with suppress(CbmlibError):  # some models take only whole groups of concepts
            outputs += chain.from_iterable(_with_each_concept_off_and_on(model, split))
    return are_probabilities(torch.cat(outputs), last_step)


@torch.no_grad()
def _require_concepts_read(model: ForeignModel, split: Split) -> None:
    """Stop if no value of any concept moves the model's output, since the call may be wrong.

    The trials are lazy, so they end at the first pair of outputs that differ.
    """
    pairs = chain(
        _with_own_and_others_concepts(model, split), _with_each_concept_off_and_on(model, split)
    )
    if all(torch.allclose(first.double(), second.double(), atol=0) for first, second in pairs):
        raise CbmlibError(
            "No value of any concept moves a logit, so the call model(x, concepts, mask) may be "
            f"wrong: its third argument must be the mask of the concepts to use. {WRAP_IT} If the "
            "model really reads no concepts, confirm that with reads_concepts=False."
        )


def _with_own_and_others_concepts(
    model: ForeignModel, split: Split
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each batch's outputs with each row's own concepts set, and with its neighbour's."""
    for rows, x in batches(model, split.x):
        concepts = torch.tensor(split.c[rows])
        neighbours = concepts.roll(1, 0)
        mask = ~concepts.isnan() & ~neighbours.isnan()  # the same for both calls
        yield _trial(model, x, concepts, mask), _trial(model, x, neighbours, mask)


def _with_each_concept_off_and_on(
    model: ForeignModel, split: Split
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the first batch's outputs with one concept after another set to 0, and to 1."""
    rows, x = next(batches(model, split.x))
    for concept in range(model.spec.concepts):
        off = torch.full(split.c[rows].shape, torch.nan)
        off[:, concept] = 0
        yield _trial(model, x, off), _trial(model, x, off + 1)


def _last_step(model: ForeignModel, split: Split) -> Any:
    """Return the last step of the autograd graph on a few rows, or None if there is no graph.

    The step is the output's `grad_fn`, from which `are_probabilities` searches back for a linear
    layer or a weight. It stops at a step that bounds values, such as a sigmoid or `clamp`. No
    concept is set in this call, since the mask is all false.
    """
    _, x = next(batches(model, split.x))
    with torch.enable_grad(), suppress(CbmlibError):  # a model that uses NumPy refuses gradients
        # The concepts give even a frozen model a graph, and `clamp` tells them from weights.
        concepts = torch.tensor(split.c).nan_to_num().requires_grad_().clamp(0, 1)
        return _trial(model, x, concepts, torch.zeros_like(concepts).bool()).grad_fn
    return None


def _trial(model: ForeignModel, x: Any, concepts: Tensor, mask: Tensor | None = None) -> Tensor:
    """Return the function's outputs (rows, columns), and rewind the random generators.

    Two trials in a row thus draw the same noise, and differ only by their arguments.
    """
    cards = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(list(cards)):
        return model.outputs(x, concepts, mask)
