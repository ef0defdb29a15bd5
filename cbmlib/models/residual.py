"""A prediction in parts, for the models whose residual is named: BenignCEM and ChainCBM."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cbmlib.errors import CbmlibError
from cbmlib.models.base import Code, ConceptModel
from cbmlib.models.inference import concept_terms, contributions, in_batches, predict
from cbmlib.models.inputs import Inputs, Interventions, as_inputs


@dataclass(frozen=True)
class Decomposition:
    """A prediction in parts: `concepts.sum(1) + residual + bias` is the logits.

    Examples
    --------
    See `decompose`.
    """

    concepts: np.ndarray  # (rows, k, classes)
    residual: np.ndarray  # (rows, classes)
    bias: np.ndarray  # (classes,): the same for every input
    residual_share: np.ndarray  # (rows,), from 0 to 1


def decompose(
    model: ConceptModel, x: Inputs, interventions: Interventions | None = None
) -> Decomposition:
    """Split a BenignCEM's or a ChainCBM's logits into its concepts, its residual and a bias.

    The parameters are those of `predict`.

    Returns
    -------
    Decomposition
        Its `residual_share` is |r| / (|r| + |c|), for the parts of the predicted class's lead
        over the next. r is the residual's part, and c the concepts' net part, so that concepts
        that cancel earn no share.

    Examples
    --------
    >>> from cbmlib import data, models, training
    >>> model = training.train("benign-cem", data.load("xor"), models.Settings(max_steps=1))
    >>> decompose(model, [[0.2, 0.9]]).concepts.shape
    (1, 2, 2)
    """
    inputs = as_inputs(model, x)
    residual, share = residual_and_share(model, inputs, interventions)
    terms = contributions(model, inputs, interventions)
    head: Any = model.head
    return Decomposition(terms, residual, head.bias.numpy(force=True), share)


def residual_and_share(
    model: ConceptModel, x: Inputs, interventions: Interventions | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the residual's logits and its share, as `decompose` does, but in less memory."""

    def net_terms(code: Code, concepts: Tensor | None) -> list[Tensor]:
        return [concept_terms(model, code, concepts).sum(1)]

    alone = without_residual(model)
    inputs = as_inputs(model, x)
    prediction = predict(model, inputs, interventions)
    residual = prediction.logits - predict(alone, inputs, interventions).logits
    r = np.abs(prediction.lead(residual))
    c = np.abs(prediction.lead(in_batches(model, inputs, interventions, net_terms)[0]))
    return residual, r / np.maximum(r + c, 1e-30)


def without_residual(model: ConceptModel) -> ConceptModel:
    """Return a copy of a BenignCEM or a ChainCBM that predicts from its concepts alone.

    Examples
    --------
    >>> from cbmlib import data, models, training
    >>> model = training.train("benign-cem", data.load("xor"), models.Settings(max_steps=1))
    >>> decompose(without_residual(model), [[0.2, 0.9]]).residual_share.tolist()
    [0.0]
    """
    if not has_residual(model):
        raise CbmlibError(
            f"{model.spec.recipe} has no named residual. Train chain-cbm or benign-cem."
        )
    alone = model.without_residual()  # type: ignore[operator]
    alone.anchor = None  # it was fitted to the residual
    return alone


def has_residual(model: ConceptModel) -> bool:
    """Return whether the model names its residual, so that it can be switched off."""
    return hasattr(model, "without_residual")


@torch.no_grad()
def reads_a_residual(model: ConceptModel) -> bool:
    """Return whether the model's logits still depend on its input once every concept is set.

    It is tried on random rows that all get the same concepts. An opaque model is taken to read one.
    """
    if model.is_opaque:
        return True
    rows = 8
    generator = torch.Generator().manual_seed(0)
    features = torch.randn(rows, model.spec.features, generator=generator).to(model.centre)
    inputs = torch.randn(rows, model.spec.inputs, generator=generator).to(model.centre)
    code = model.eval().bottleneck(features, inputs, False)
    first_rows_states = model.bottleneck.decided(code.logits[:1]) >= 0
    head_input = model.head_input(code, first_rows_states.to(code.logits).expand(rows, -1))
    logits = model.classify(head_input).log_softmax(1)
    return not torch.allclose(logits, logits[:1], atol=1e-3)
