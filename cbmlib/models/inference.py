"""Using a trained model from NumPy: predictions, interventions by name, and explanations."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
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
from cbmlib.data.base import Raw, all_finite
from cbmlib.errors import CbmlibError, require_known
from cbmlib.features import features_of
from cbmlib.models.base import Code, ConceptModel, Spec

IMAGE_BATCH = 64
Inputs = ArrayLike | Raw | Sequence[Path]  # images or texts only for a model with a backbone
# A concept's name to a value from 0 to 1, or a category's to a state: one for all rows, or one for
# each with NaN for "leave alone".
Interventions = Mapping[str, Any]
Step = Callable[[Code, Tensor | None, Tensor | None], list[Tensor]]


@dataclass(frozen=True)
class Prediction:
    """What a model made of some rows, with the predicted `labels` and `concepts` as properties.

    Examples
    --------
    >>> logits, chances = np.array([[0.0, 2.0]]), np.array([[0.3, 0.4, 0.3]])
    >>> seen = Prediction(logits, np.array([[0.12, 0.88]]), chances, chances, [[0, 1, 2]])
    >>> seen.labels.tolist(), seen.concepts.tolist()
    ([1], [[False, True, False]])
    """

    logits: np.ndarray  # (rows, classes)
    probabilities: np.ndarray  # (rows, classes)
    concept_probabilities: np.ndarray  # (rows, k): the model's own, before any intervention
    representation: np.ndarray  # (rows, width): what the head read, after any intervention
    categories: Sequence[list[int]] = ()

    @property
    def labels(self) -> np.ndarray:
        return self.logits.argmax(1)

    @property
    def concepts(self) -> np.ndarray:
        """Each category has its likeliest state on."""
        return decided(self.concept_probabilities, self.categories)

    def lead(self, terms: np.ndarray) -> np.ndarray:
        """Return `terms` (rows, ..., classes) of the predicted class, less the runner-up's."""
        rows, (best, second) = np.arange(len(terms)), np.argsort(-self.logits, 1, "stable")[:, :2].T
        return terms[rows, ..., best] - terms[rows, ..., second]


def decided(values: np.ndarray, categories: Sequence[list[int]]) -> np.ndarray:
    """Return which concepts (rows, k) are on, from their probabilities or soft scores."""
    on = values >= 0.5
    for states in categories:
        on[:, states] = values[:, states].argmax(1)[:, None] == np.arange(len(states))
    return on


def predict(
    model: ConceptModel, x: Inputs, interventions: Interventions | None = None
) -> Prediction:
    """Predict each row's class and concepts, with an intervention on any of the concepts.

    Parameters
    ----------
    model : ConceptModel
    x : (rows, inputs)
        A model with a backbone also takes Images, a list of image files, or a list of texts.
    interventions : dict, optional
        The interventions: a concept's name to 0, 1 or a soft value between, or a category's name
        to its state. Give one value for all rows, or (rows,) values with NaN to leave a row alone.

    Returns
    -------
    Prediction
        `labels` (rows,); `logits` and `probabilities` (rows, classes); the model's own `concepts`
        and `concept_probabilities` (rows, k); and the `representation` that the head read.

    Examples
    --------
    >>> from cbmlib import data, models, training
    >>> model = training.train("joint-cbm", data.load("trig"), models.Settings(max_steps=1))
    >>> predict(model, np.zeros((2, 7)), {"u1 > 0": [1, 0]}).representation[:, 0].tolist()
    [1.0, 0.0]
    """

    def step(code: Code, concepts: Tensor | None, mask: Tensor | None) -> list[Tensor]:
        representation = model.head_input(code, concepts, mask)
        logits = model.classify(representation)
        return [
            logits,
            logits.softmax(1),
            concept_chances(model.spec, code),
            representation.mean(0),
        ]

    categories = list(model.spec.categories.values())
    logits, probabilities, chances, representation = in_batches(model, x, interventions, step)
    return Prediction(logits, probabilities, chances, representation, categories)


def concept_chances(spec: Spec, code: Code) -> Tensor:
    """Return the concepts' probabilities (rows, k), in which each category sums to 1."""
    chances = code.logits.sigmoid()
    for states in spec.categories.values():  # not every model's states compete
        chances[:, states] = torch.nn.functional.logsigmoid(code.logits[:, states]).softmax(1)
    return chances


def contributions(
    model: ConceptModel, x: Inputs, interventions: Interventions | None = None
) -> np.ndarray:
    """Each concept's term in each class logit. The parameters are those of `predict`.

    Returns
    -------
    ndarray of shape (rows, k, classes)
        The terms add up to the logits, but for the head's bias and any side channel.

    Examples
    --------
    >>> from cbmlib import data, models, training
    >>> model = training.train("joint-cbm", data.load("trig"), models.Settings(max_steps=1))
    >>> contributions(model, np.zeros((5, 7))).shape
    (5, 3, 2)
    """
    if not hasattr(model.head, "terms"):
        raise CbmlibError(
            f"The logits of {model.spec.recipe} are not a sum over concepts. "
            "Use cbmlib.models.effects, which works for every model."
        )
    return in_batches(model, x, interventions, lambda *batch: [concept_terms(model, *batch)])[0]


def concept_terms(
    model: ConceptModel, code: Code, concepts: Tensor | None, mask: Tensor | None
) -> Tensor:
    """Return each concept's term in each class logit (rows, k, classes)."""
    head: Any = model.head
    k, m = model.spec.concepts, model.bottleneck.size
    terms = head.terms(model.head_input(code, concepts, mask).mean(0))
    return terms[:, : k * m].unflatten(1, (k, m)).sum(2)


def effects(model: ConceptModel, x: Inputs) -> np.ndarray:
    """Each class's probability with a concept set on, minus with it off. It serves every model.

    A category's state is set off by setting the likeliest of its other states.

    Parameters
    ----------
    model : ConceptModel
    x : (rows, inputs), or as for `predict`

    Returns
    -------
    ndarray of shape (rows, k, classes)

    Examples
    --------
    >>> from cbmlib import data, models, training
    >>> model = training.train("joint-cbm", data.load("trig"), models.Settings(max_steps=1))
    >>> effects(model, np.zeros((5, 7))).shape
    (5, 3, 2)
    """

    def chances(code: Code, concept: int, value: int) -> Tensor:
        table = torch.full_like(code.logits, torch.nan)
        table[:, concept] = value
        return model.decode(code, one_state(model.spec, table, code.logits)).softmax(1)

    def step(code: Code, *_: Tensor | None) -> list[Tensor]:
        concepts = range(model.spec.concepts)
        return [torch.stack([chances(code, i, 1) - chances(code, i, 0) for i in concepts], 1)]

    return in_batches(model, x, None, step)[0]


def columns(
    model: ConceptModel, x: Inputs, interventions: Interventions | None = None
) -> list[np.ndarray]:
    """Return what the head reads of each concept, and Definition 5.1's aligned part and residual.

    The `interventions` reach only a residual that is centred on the concepts, as ChainCBM's is.
    """
    k, m = model.spec.concepts, model.bottleneck.size

    def step(code: Code, concepts: Tensor | None, mask: Tensor | None) -> list[Tensor]:
        read = model.head_input(code).mean(0)
        by_concept = read[:, : k * m].reshape(len(read), k, m)
        side = model.head_input(code, concepts, mask).mean(0)[:, k * m :] if m else read
        residual = side if code.residual is None else torch.cat([code.residual.flatten(1), side], 1)
        return [by_concept, by_concept if code.aligned is None else code.aligned, residual]

    return [part.astype(float) for part in in_batches(model, x, interventions, step)]


def encoded(model: ConceptModel, x: Inputs) -> Iterator[tuple[slice, Code]]:
    """Yield each batch's rows and its `Code`."""
    inputs, backbone = as_inputs(model, x), model.spec.backbone
    batch_size = IMAGE_BATCH if isinstance(inputs, Images) else 256
    model.eval()
    for start in range(0, len(inputs), batch_size):
        rows = slice(start, start + batch_size)
        batch = inputs[rows]
        array = (
            resized(batch, backbone) if backbone and isinstance(batch, Images) else np.array(batch)
        )
        # PyTorch's own copy is always aligned alike, and the last digits of a product follow that.
        yield rows, model.encode(torch.tensor(array, device=model.device))


@torch.no_grad()
def in_batches(
    model: ConceptModel, x: Inputs, interventions: Interventions | None, step: Step
) -> list[np.ndarray]:
    """Call `step` on each batch's code and interventions, and join what it returns."""
    inputs = as_inputs(model, x)
    values = intervention_table(model.spec, len(inputs), interventions or {})
    batches = []
    for rows, code in encoded(model, inputs):
        table = one_state(model.spec, torch.tensor(values[rows], device=model.device), code.logits)
        concepts, mask = (table.nan_to_num(), ~table.isnan()) if interventions else (None, None)
        batches.append([output.cpu() for output in step(code, concepts, mask)])
    return [torch.cat(outputs).numpy() for outputs in zip(*batches, strict=True)]


def as_inputs(model: ConceptModel, x: Any) -> np.ndarray | Images:
    """Return what `model.encode` takes: checked features, or images for a fine-tuned backbone."""
    backbone = model.spec.backbone
    x = unwrapped(x)
    if backbone and not isinstance(x, Raw):
        items: Any = [x] if isinstance(x, str | Path) else x
        if isinstance(next(iter(items), None), str | Path):
            x = Texts(items) if backbone.reads_text else Images(list(items))
        elif isinstance(x, np.ndarray) and x.ndim > 2:
            x = Images(x)
    if isinstance(x, Raw):
        if not backbone:
            raise CbmlibError("This model reads features. Call cbmlib.features.extract first.")
        if not len(x) or isinstance(x, Texts) != backbone.reads_text:
            kind = "texts" if backbone.reads_text else "images"
            raise CbmlibError(f"This model reads {kind}. Give one or more.")
        if isinstance(x, Images) and model.spec.settings.backbone:
            return x
        return features_of(x, backbone, model.device).astype(np.float32, copy=False)
    if model.spec.settings.backbone:
        raise CbmlibError("This model reads images. Give x as cbmlib.data.Images, not empty.")
    block = model.backbone
    width = math.prod(block.shape) if isinstance(block, LastBlock) else model.spec.inputs
    try:
        inputs = np.asarray(x, dtype=np.float32)
    except (TypeError, ValueError) as error:
        raise CbmlibError(f"This model reads numbers, of shape (rows, {width}).") from error
    if inputs.shape[1:] != (width,) or not len(inputs):
        raise CbmlibError(f"x must have the shape (rows, {width}), not {inputs.shape}.")
    if not all_finite(inputs):
        raise CbmlibError("x holds NaN or infinite values. Drop or fill those rows.")
    return inputs


def intervention_table(spec: Spec, rows: int, interventions: Interventions) -> np.ndarray:
    """Return the interventions as an array (rows, k), with NaN where nothing is set."""
    names, table = spec.concept_names, np.full((rows, spec.concepts), np.nan, np.float32)
    for name, value in interventions.items():
        require_known("concept", name, [*names, *spec.categories])
        columns = [names.index(name)] if name in names else spec.categories[name]
        states = [names[column].removeprefix(f"{name}=") for column in columns]
        rule = "from 0 to 1" if name in names else f"one of {states}"
        problem = (
            f"The intervention on {name!r} must be {rule}, once or for each of the {rows} rows."
        )
        try:
            dtype = np.float32 if name in names else object
            by_row = np.broadcast_to(np.asarray(unwrapped(value), dtype), rows)
        except (TypeError, ValueError) as error:
            raise CbmlibError(problem) from error
        is_set = ~pd.isna(by_row)
        if name in names:
            values = by_row[is_set, None]
            is_valid = ((values >= 0) & (values <= 1)).all()
        else:
            values = by_row[is_set, None].astype(str) == states
            is_valid = values.any(1).all()
        if not is_valid:
            raise CbmlibError(problem)
        table[np.ix_(is_set, columns)] = values
    for name, columns in spec.categories.items():
        total, is_whole = np.nansum(table[:, columns], 1), ~np.isnan(table[:, columns]).any(1)
        if ((total > 1.001) | (is_whole & (total < 0.999))).any():
            raise CbmlibError(f"The category {name!r} takes exactly one state. Set one on.")
    return table


def one_state(spec: Spec, concepts: Tensor, logits: Tensor) -> Tensor:
    """Complete each category that is partly set: its likeliest other state takes what is left."""
    for states in spec.categories.values():
        values = concepts[:, states]
        free = values.isnan()
        left = (1 - values.nansum(1, keepdim=True)).clamp(min=0)
        best = logits[:, states].masked_fill(~free, -torch.inf).argmax(1, keepdim=True)
        rest = torch.zeros_like(values).scatter(1, best, left)
        concepts[:, states] = torch.where(free & ~free.all(1, keepdim=True), rest, values)
    return concepts
