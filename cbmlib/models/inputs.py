"""What users give a trained model, checked and made into tensors: rows, and concepts by name.

`Images` and `Texts` are cbmlib's containers of raw inputs, and `Raw` is either of them. A backbone
is the pretrained network that turns those into features. A model's `Spec` has its concepts' names,
and its categories: sets of concepts, called states, of which exactly one is on.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import singledispatch
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from cbmlib.backbones import LastBlock, resized
from cbmlib.data import Images, Texts
from cbmlib.data.arrays import unwrapped
from cbmlib.data.backbone import Backbone
from cbmlib.data.base import Raw, all_finite
from cbmlib.errors import CbmlibError, require_known
from cbmlib.features import features_of
from cbmlib.models.base import Code, ConceptModel, Spec
from cbmlib.models.modes import mode_of

ROWS_IN_A_BATCH = 256
IMAGE_BATCH = 64
Inputs = ArrayLike | Raw | Sequence[Path]  # images or texts only for a model with a backbone
# A concept's name to a value from 0 to 1, or a category's to a state: one for all rows, or one for
# each with NaN for "leave alone".
Interventions = Mapping[str, Any]


def encoded(model: ConceptModel, x: Inputs) -> Iterator[tuple[slice, Code]]:
    """Yield each batch's rows and its `Code`."""
    model.eval()
    for rows, batch in batches(model, x):
        yield rows, model.encode(batch)


@singledispatch  # wrapping.py has the version for a user's own model
def batches(model: ConceptModel, x: Inputs) -> Iterator[tuple[slice, Any]]:
    """Yield each batch's rows, and its inputs as `model.encode` takes them."""
    inputs = as_inputs(model, x)
    backbone = model.spec.backbone
    size = model.spec.batch_rows(IMAGE_BATCH if isinstance(inputs, Images) else ROWS_IN_A_BATCH)
    for start in range(0, len(inputs), size):
        rows = slice(start, start + size)
        batch = inputs[rows]
        if backbone and isinstance(batch, Images):
            batch = resized(batch, backbone)
        # PyTorch's own copy is always aligned alike, and the last digits of a product follow that.
        yield rows, torch.tensor(np.array(batch), device=model.device)


@singledispatch  # likewise
def as_inputs(model: ConceptModel, x: Any) -> np.ndarray | Raw:
    """Return `x` as the model reads it: checked features, or images for a fine-tuned backbone."""
    backbone = model.spec.backbone
    reads_images = mode_of(model.spec.settings).READS_IMAGES
    x = unwrapped(x)
    if backbone and not isinstance(x, Raw):
        x = _recognised(x, backbone)
    if not isinstance(x, Raw):
        if reads_images:
            raise CbmlibError("This model reads images. Give x as cbmlib.data.Images, not empty.")
        block = model.backbone
        width = math.prod(block.shape) if isinstance(block, LastBlock) else model.spec.inputs
        return as_numbers(x, (width,))
    if not backbone:
        raise CbmlibError("This model reads features. Call cbmlib.features.extract first.")
    if not len(x) or isinstance(x, Texts) != backbone.reads_text:
        kind = "texts" if backbone.reads_text else "images"
        raise CbmlibError(f"This model reads {kind}. Give one or more.")
    if reads_images:
        return x
    return features_of(x, backbone, model.device).astype(np.float32, copy=False)


def _recognised(x: Any, backbone: Backbone) -> Any:
    """Return strings, paths or an array of pixels as `Texts` or `Images`, and all else as it is.

    Strings are texts if the backbone reads text, and otherwise the paths of image files. An array
    with more than two axes holds pixels, since features are (rows, columns).
    """
    items: Any = [x] if isinstance(x, str | Path) else x
    if isinstance(next(iter(items), None), str | Path):
        return Texts(items) if backbone.reads_text else Images(list(items))
    if isinstance(x, np.ndarray) and x.ndim > 2:
        return Images(x)
    return x


def as_numbers(x: Any, row_shape: tuple[int, ...]) -> np.ndarray:
    """Return `x` as one or more rows of finite floats, each of the shape `row_shape`."""
    shape = f"(rows, {', '.join(map(str, row_shape))})"
    try:
        numbers = np.asarray(x, dtype=np.float32)
    except (TypeError, ValueError) as error:
        raise CbmlibError(f"This model reads numbers, of shape {shape}.") from error
    if numbers.shape[1:] != row_shape or not len(numbers):
        raise CbmlibError(
            f"x must have the shape {shape}, not {numbers.shape}. Give one or more such rows."
        )
    if not all_finite(numbers):
        raise CbmlibError("x holds NaN or infinite values. Drop or fill those rows.")
    return numbers


def by_name(spec: Spec, table: np.ndarray) -> Interventions:
    """Return the interventions that set the concepts to `table` (rows, k), but for its blanks."""
    if np.isnan(table).all():
        return {}
    return dict(zip(spec.concept_names, table.T, strict=True))


def states_of(spec: Spec, variable: str, columns: list[int]) -> list[str]:
    """Return the states of the category with those columns, or no and yes for a single concept."""
    if len(columns) == 1:
        return ["no", "yes"]
    return [spec.concept_names[column].removeprefix(f"{variable}=") for column in columns]


def intervention_table(spec: Spec, rows: int, interventions: Interventions) -> np.ndarray:
    """Return the interventions as an array (rows, k), with NaN where nothing is set."""
    column_of = {name: column for column, name in enumerate(spec.concept_names)}
    known = column_of | spec.categories
    table = np.full((rows, spec.concepts), np.nan, np.float32)
    for name, value in interventions.items():
        require_known("concept", name, known)
        is_concept = name in column_of
        columns = [column_of[name]] if is_concept else spec.categories[name]
        states = states_of(spec, name, columns)
        rule = "from 0 to 1" if is_concept else f"one of {states}"
        problem = (
            f"The intervention on {name!r} must be {rule}, once or for each of the {rows} rows."
        )
        try:
            dtype = np.float32 if is_concept else object
            by_row = np.broadcast_to(np.asarray(unwrapped(value), dtype), rows)
        except (TypeError, ValueError) as error:
            raise CbmlibError(problem) from error
        is_set = ~pd.isna(by_row)
        values = by_row[is_set, None]
        if is_concept:
            is_valid = (values >= 0) & (values <= 1)
        else:
            values = values.astype(str) == states
            is_valid = values.any(1)
        if not is_valid.all():
            raise CbmlibError(problem)
        table[np.ix_(is_set, columns)] = values
    for name, columns in spec.categories.items():
        has_too_many = np.nansum(table[:, columns], 1) > 1.001
        has_none = table[:, columns].sum(1) < 0.999  # false for a row that leaves a state blank
        if (has_too_many | has_none).any():
            raise CbmlibError(f"The category {name!r} takes exactly one state. Set one on.")
    return table


def completed(spec: Spec, table: Tensor, scores: Tensor) -> Tensor:
    """Return `table` (rows, k), with the blanks filled in each category that is partly set.

    Of its blank states, the one with the highest of `scores` (rows, k) takes what is left of 1.
    """
    table = table.clone()
    for states in spec.categories.values():
        values = table[:, states]
        is_blank = values.isnan()
        is_partly_set = ~is_blank.all(1, keepdim=True)
        left = (1 - values.nansum(1, keepdim=True)).clamp(min=0)
        likeliest = scores[:, states].masked_fill(~is_blank, -torch.inf).argmax(1, keepdim=True)
        filling = torch.zeros_like(values).scatter(1, likeliest, left)
        table[:, states] = torch.where(is_blank & is_partly_set, filling, values)
    return table
