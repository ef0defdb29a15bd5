"""BenignCEM's residual: its share of a prediction, and switching it off."""

import copy
from dataclasses import dataclass
from typing import cast

import numpy as np

from cbmlib.errors import CbmlibError
from cbmlib.models.benign import BenignBottleneck, EvidenceHead
from cbmlib.models.inference import Corrections, Inputs, contributions, predict
from cbmlib.models.model import ConceptModel


@dataclass(frozen=True)
class Decomposition:
    """`concepts.sum(1) + residual + bias` is the logits."""

    concepts: np.ndarray  # (rows, k, classes)
    residual: np.ndarray  # (rows, classes)
    bias: np.ndarray  # (classes,): the same for every input
    residual_share: np.ndarray  # (rows,), from 0 to 1


def has_residual(model: ConceptModel) -> bool:
    return isinstance(model.bottleneck, BenignBottleneck)


def decompose(
    model: ConceptModel, x: Inputs, corrections: Corrections | None = None
) -> Decomposition:
    """The share is |r| / (|r| + |c|), for the parts of the predicted class's lead over the next.

    r is the residual's part. c is the concepts' net part, so those that cancel earn no share.
    """
    _require_residual(model)
    seen, terms = predict(model, x, corrections), contributions(model, x, corrections)
    residual = seen.representation[:, model.spec.concepts :]
    own, named = (np.abs(seen.lead(part)) for part in (residual, terms.sum(1)))
    bias = cast(EvidenceHead, model.head).bias.numpy(force=True)
    return Decomposition(terms, residual, bias, own / np.maximum(own + named, 1e-30))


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
