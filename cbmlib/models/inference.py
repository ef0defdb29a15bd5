"""Using a trained model from NumPy: predictions, interventions by name, and explanations."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cbmlib.errors import CbmlibError
from cbmlib.models.base import Code, ConceptModel, Spec
from cbmlib.models.inputs import (
    Inputs,
    Interventions,
    as_inputs,
    completed,
    encoded,
    intervention_table,
)

TERM_CELLS = 2**25  # that a head is asked for at once, which bounds the memory


@dataclass(frozen=True)
class Prediction:
    """What a model made of some rows, with the predicted `labels` and `concepts` as properties.

    Examples
    --------
    >>> logits = np.array([[0.0, 2.0]])
    >>> states = np.array([[0.3, 0.4, 0.3]])
    >>> seen = Prediction(logits, np.array([[0.12, 0.88]]), states, states, categories=[[0, 1, 2]])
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
        """Which concepts are on (rows, k). In a category, that is the likeliest state."""
        return decided(self.concept_probabilities, self.categories)

    def lead(self, terms: np.ndarray) -> np.ndarray:
        """Return each row's `terms` (rows, classes) of the predicted class less the runner-up's."""
        best, second = np.argsort(-self.logits, 1, "stable")[:, :2].T
        rows = np.arange(len(terms))
        return terms[rows, best] - terms[rows, second]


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

    def step(code: Code, concepts: Tensor | None) -> list[Tensor]:
        head_input = model.head_input(code, concepts)
        logits = model.classify(head_input)
        return [logits, logits.softmax(1), concept_chances(model.spec, code), head_input.mean(0)]

    logits, probabilities, chances, representation = in_batches(model, x, interventions, step)
    categories = list(model.spec.categories.values())
    return Prediction(logits, probabilities, chances, representation, categories=categories)


def concept_chances(spec: Spec, code: Code) -> Tensor:
    """Return the concepts' probabilities (rows, k), in which each category sums to 1."""
    chances = code.logits.sigmoid()
    for states in spec.categories.values():  # not every model's states compete
        chances[:, states] = torch.nn.functional.logsigmoid(code.logits[:, states]).softmax(1)
    return chances


def contributions(
    model: ConceptModel, x: Inputs, interventions: Interventions | None = None
) -> np.ndarray:
    """Return each concept's term in each class logit. The parameters are those of `predict`.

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
    if not is_sum_of_terms(model):
        raise CbmlibError(
            f"The logits of {model.spec.recipe} are not a sum over concepts. "
            "Use cbmlib.models.effects, which works for every model."
        )
    return in_batches(model, x, interventions, lambda *batch: [concept_terms(model, *batch)])[0]


def is_sum_of_terms(model: ConceptModel) -> bool:
    """Return whether the model's head can split its logits into a term for each of its inputs."""
    return hasattr(model.head, "terms")


def concept_terms(model: ConceptModel, code: Code, concepts: Tensor | None) -> Tensor:
    """Return each concept's term in each class logit (rows, k, classes), with `concepts` set."""
    head: Any = model.head
    k = model.spec.concepts
    m = model.bottleneck.size
    head_input = model.head_input(code, concepts).mean(0)
    rows_at_once = max(1, TERM_CELLS // (head_input.shape[1] * model.spec.classes))
    parts = map(head.terms, head_input.split(rows_at_once))  # each (rows, k * m + side, classes)
    return torch.cat([terms[:, : k * m].unflatten(1, (k, m)).sum(2) for terms in parts])


def effects(model: ConceptModel, x: Inputs) -> np.ndarray:
    """Return each class's probability with a concept set on, minus with it off, for any model.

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
        return model.decode(code, completed(model.spec, table, code.logits)).softmax(1)

    def step(code: Code, _: Tensor | None) -> list[Tensor]:
        concepts = range(model.spec.concepts)
        return [torch.stack([chances(code, i, 1) - chances(code, i, 0) for i in concepts], 1)]

    return in_batches(model, x, None, step)[0]


class Columns(NamedTuple):
    """What a model's head reads, and its two parts in Definition 5.1 of Espinosa Zarlenga."""

    by_concept: np.ndarray  # (rows, k, m)
    aligned: np.ndarray  # (rows, k, any): what an intervention overwrites
    residual: np.ndarray  # (rows, any): what it leaves alone


def columns(model: ConceptModel, x: Inputs, interventions: Interventions | None = None) -> Columns:
    """Return what the head reads of each concept, with the aligned part and the residual.

    The `interventions` reach only a residual that is centred on the concepts, as ChainCBM's is.
    """
    k = model.spec.concepts
    m = model.bottleneck.size

    def step(code: Code, concepts: Tensor | None) -> list[Tensor]:
        head_input = model.head_input(code).mean(0)
        by_concept = head_input[:, : k * m].reshape(len(head_input), k, m)
        aligned = by_concept if code.aligned is None else code.aligned
        # Where the concepts have no columns, as in BeyondCBM, all that the head reads is residual.
        residual = model.head_input(code, concepts).mean(0)[:, k * m :] if m else head_input
        if code.residual is not None:
            residual = torch.cat([code.residual.flatten(1), residual], 1)
        return [by_concept, aligned, residual]

    return Columns(*(part.astype(float) for part in in_batches(model, x, interventions, step)))


@torch.no_grad()
def in_batches(
    model: ConceptModel,
    x: Inputs,
    interventions: Interventions | None,
    step: Callable[[Code, Tensor | None], list[Tensor]],
) -> list[np.ndarray]:
    """Call `step(code, concepts)` on each batch, and join each of its outputs over the batches.

    `concepts` (rows, k) holds the interventions, with NaN elsewhere. It is None if there are none.
    """
    inputs = as_inputs(model, x)
    table = intervention_table(model.spec, len(inputs), interventions or {})
    outputs = []
    for rows, code in encoded(model, inputs):
        concepts = None
        if interventions:
            concepts = torch.tensor(table[rows], device=model.device)
            concepts = completed(model.spec, concepts, code.logits)
        outputs.append([output.cpu() for output in step(code, concepts)])
    return [torch.cat(of_all_batches).numpy() for of_all_batches in zip(*outputs, strict=True)]
