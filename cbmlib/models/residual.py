"""BenignCEM's residual: its share of a prediction, and switching it off."""

import copy
from dataclasses import dataclass

import numpy as np

from cbmlib.errors import CbmlibError
from cbmlib.models.benign import BenignBottleneck
from cbmlib.models.inference import Corrections, Inputs, contributions, predict
from cbmlib.models.model import ConceptModel


@dataclass(frozen=True)
class Decomposition:
    """`concepts.sum(1) + residual` is the logits."""

    concepts: np.ndarray  # (rows, k, classes)
    residual: np.ndarray  # (rows, classes)
    residual_share: np.ndarray  # (rows,), from 0 to 1


def has_residual(model: ConceptModel) -> bool:
    return isinstance(model.bottleneck, BenignBottleneck)


def decompose(
    model: ConceptModel, x: Inputs, corrections: Corrections | None = None
) -> Decomposition:
    """The share is |r| / (|r| + |c|), where r + c is the predicted class's lead over the runner-up.

    c is the concepts' net part, so that concepts which cancel each other earn no share.
    """
    _require_residual(model)
    seen, terms = predict(model, x, corrections), contributions(model, x, corrections)
    residual = seen.representation[:, model.spec.concepts :]
    own, named = (np.abs(seen.lead(part)) for part in (residual, terms.sum(1)))
    return Decomposition(terms, residual, own / np.maximum(own + named, 1e-30))


def without_residual(model: ConceptModel) -> ConceptModel:
    """A copy that predicts from its concepts alone."""
    _require_residual(model)
    alone = copy.deepcopy(model)
    assert isinstance(alone.bottleneck, BenignBottleneck)
    alone.bottleneck.switch_off()
    return alone


def _require_residual(model: ConceptModel) -> None:
    if not has_residual(model):
        raise CbmlibError(f"{model.spec.recipe} has no named residual. Train benign-cem.")
