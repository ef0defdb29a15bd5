"""Using a trained model from NumPy: predictions, interventions by name, and explanations."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from cbmlib.data import Images
from cbmlib.data.base import all_finite
from cbmlib.data.images import whole
from cbmlib.errors import CbmlibError, require_known
from cbmlib.models.base import Code, ConceptModel

IMAGE_BATCH = 64
Inputs = ArrayLike | Images  # images only for a model with a backbone
# Concept name to 0 or 1: one value for all rows, or one per row with NaN for "leave alone".
Corrections = Mapping[str, ArrayLike]
Step = Callable[[Code, Tensor | None, Tensor | None], list[Tensor]]


@dataclass(frozen=True)
class Prediction:
    """What a model made of some rows, with the predicted `labels` and `concepts` as properties.

    Examples
    --------
    See `predict`.
    """

    logits: np.ndarray  # (rows, classes)
    probabilities: np.ndarray  # (rows, classes)
    concept_probabilities: np.ndarray  # (rows, k): the model's own, before any intervention
    representation: np.ndarray  # (rows, width): what the head read, after any intervention

    @property
    def labels(self) -> np.ndarray:
        return self.logits.argmax(1)

    @property
    def concepts(self) -> np.ndarray:
        return self.concept_probabilities >= 0.5

    def lead(self, terms: np.ndarray) -> np.ndarray:
        """`terms` (rows, ..., classes) of the predicted class, less those of the runner-up."""
        rows, (best, second) = np.arange(len(terms)), np.argsort(-self.logits, 1, "stable")[:, :2].T
        return terms[rows, ..., best] - terms[rows, ..., second]


def predict(model: ConceptModel, x: Inputs, corrections: Corrections | None = None) -> Prediction:
    """Predict each row's class and concepts, with an intervention on any of the concepts.

    Parameters
    ----------
    model : ConceptModel
    x : (rows, inputs), or Images for a model with a backbone
    corrections : dict, optional
        The interventions: a concept's name to 0 or 1. Give one value for all rows, or (rows,)
        values with NaN where the concept is left alone.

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
        return [logits, logits.softmax(1), code.logits.sigmoid(), representation.mean(0)]

    return Prediction(*_in_batches(model, x, corrections, step))


def contributions(
    model: ConceptModel, x: Inputs, corrections: Corrections | None = None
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
    terms_of: Any = getattr(model.head, "terms", None)
    k, m = model.spec.concepts, model.bottleneck.size
    if terms_of is None:
        raise CbmlibError(
            f"The logits of {model.spec.recipe} are not a sum over concepts. "
            "Use cbmlib.models.effects, which works for every model."
        )

    def step(code: Code, concepts: Tensor | None, mask: Tensor | None) -> list[Tensor]:
        terms = terms_of(model.head_input(code, concepts, mask).mean(0))
        return [terms[:, : k * m].unflatten(1, (k, m)).sum(2)]

    return _in_batches(model, x, corrections, step)[0]


def effects(model: ConceptModel, x: Inputs) -> np.ndarray:
    """Each class's probability with a concept set on, minus with it off. It serves every model.

    Parameters
    ----------
    model : ConceptModel
    x : (rows, inputs), or Images for a model with a backbone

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

    def step(code: Code, *_: Tensor | None) -> list[Tensor]:
        on = torch.ones_like(code.logits)
        differences = [
            model.decode(code, on, alone).softmax(1) - model.decode(code, 1 - on, alone).softmax(1)
            for alone in torch.eye(model.spec.concepts, device=model.device)
        ]
        return [torch.stack(differences, 1)]

    return _in_batches(model, x, None, step)[0]


@dataclass(frozen=True)
class Reasons:
    """Why a model gave its answer: one signed number for each concept."""

    kind: str  # "contribution" or "effect"
    concepts: np.ndarray  # (rows, k); above 0 speaks for the predicted class
    rest: np.ndarray | None  # (rows,): what no intervention changes: side units and the bias


def reasons(model: ConceptModel, x: Inputs, corrections: Corrections | None = None) -> Reasons:
    """Each concept's part in the predicted class's lead over the runner-up, in logits.

    It is counted from midway between on and off, or from no evidence, so that a concept's absence
    is a reason too. Where the logits are no sum, it is the predicted class's probability with the
    concept as it is read, minus with its opposite, and with the other concepts as predicted.
    """
    seen = predict(model, x, corrections)
    if hasattr(model.head, "terms"):
        terms = contributions(model, x, corrections)
        if not getattr(model.head, "from_no_evidence", False):
            on, off = (
                contributions(model, x, dict.fromkeys(model.spec.concept_names, state))
                for state in (1, 0)
            )
            terms = terms - (on + off) / 2
        parts = seen.lead(terms)
        return Reasons("contribution", parts, seen.lead(seen.logits) - parts.sum(1))
    read = seen.concepts.astype(float)
    for name, values in (corrections or {}).items():
        column, given = read[:, model.spec.concept_names.index(name)], np.asarray(values, float)
        column[:] = np.where(np.isnan(given), column, given)
    on_predicted = effects(model, x)[np.arange(len(read)), :, seen.labels]
    return Reasons("effect", (2 * read - 1) * on_predicted, None)


def columns(model: ConceptModel, x: Inputs) -> list[np.ndarray]:
    """What the head reads by concept; then Definition 5.1's aligned part likewise, and residual."""

    def step(code: Code, *_: Tensor | None) -> list[Tensor]:
        own = code.predicted.mean(0)
        side = own.new_zeros(len(own), 0) if code.side is None else code.side.mean(0)
        residual = side if code.residual is None else torch.cat([code.residual.flatten(1), side], 1)
        return [own, own if code.aligned is None else code.aligned, residual]

    return [part.astype(float) for part in _in_batches(model, x, None, step)]


def encoded(model: ConceptModel, x: Inputs) -> Iterator[tuple[slice, Code]]:
    """Each batch's rows and its `Code`."""
    inputs, size = _checked(model, x), model.spec.settings.image_size
    batch_size = IMAGE_BATCH if isinstance(inputs, Images) else 256
    model.eval()
    for start in range(0, len(inputs), batch_size):
        rows = slice(start, start + batch_size)
        batch = inputs[rows]
        array = whole(batch, size) if isinstance(batch, Images) else batch.copy()
        # PyTorch's own copy is always aligned alike, and the last digits of a product follow that.
        yield rows, model.encode(torch.tensor(array, device=model.device))


@torch.no_grad()
def _in_batches(
    model: ConceptModel, x: Inputs, corrections: Corrections | None, step: Step
) -> list[np.ndarray]:
    inputs = _checked(model, x)
    values = _intervention_table(model.spec.concept_names, len(inputs), corrections or {})
    batches = []
    for rows, code in encoded(model, inputs):
        given = torch.tensor(values[rows], device=model.device)
        concepts, mask = (given.nan_to_num(), ~given.isnan()) if corrections else (None, None)
        batches.append([output.cpu() for output in step(code, concepts, mask)])
    return [torch.cat(outputs).numpy() for outputs in zip(*batches, strict=True)]


def _checked(model: ConceptModel, x: Inputs) -> np.ndarray | Images:
    if model.spec.settings.backbone:
        if not isinstance(x, Images) or not len(x):
            raise CbmlibError("This model reads images. Give x as cbmlib.data.Images, not empty.")
        return x
    if isinstance(x, Images):
        raise CbmlibError("This model reads features. Call cbmlib.features.extract first.")
    inputs = np.asarray(x.detach().cpu() if isinstance(x, Tensor) else x, dtype=np.float32)
    if inputs.shape[1:] != (model.spec.inputs,) or not len(inputs):
        raise CbmlibError(f"x must have the shape (rows, {model.spec.inputs}), not {inputs.shape}.")
    if not all_finite(inputs):
        raise CbmlibError("x holds NaN or infinite values. Drop or fill those rows.")
    return inputs


def _intervention_table(names: list[str], rows: int, corrections: Corrections) -> np.ndarray:
    table = np.full((rows, len(names)), np.nan, np.float32)
    for name, value in corrections.items():
        require_known("concept", name, names)
        problem = (
            f"The intervention on {name!r} must be 0 or 1, once or for each of the {rows} rows."
        )
        column = table[:, names.index(name)]
        try:
            column[:] = np.asarray(value, np.float32)
        except (TypeError, ValueError) as error:
            raise CbmlibError(problem) from error
        if not (np.isin(column, (0, 1)) | np.isnan(column)).all():
            raise CbmlibError(problem)
    return table
