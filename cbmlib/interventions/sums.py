"""A model's class scores as a function of a sum, with one term for each of its k concepts.

An intervention then changes one term, and the others need not be computed again. That keeps the
time of a curve, or of trying every concept, in proportion to k. A `code` is what a model made of a
batch of rows.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cbmlib.models import Code, ConceptModel
from cbmlib.models.benign_cem import BenignCEM
from cbmlib.models.inference import is_sum_of_terms
from cbmlib.models.inputs import ROWS_IN_A_BATCH, Inputs, as_inputs, encoded

CELLS = 2**23  # of a batch's terms, which bounds the memory


class Sums(NamedTuple):
    """One batch's class scores are `scores(terms(concepts).sum(1, keepdim=True))`.

    `concepts` (rows, k) holds the interventions, with NaN elsewhere. The states of a category may
    share one term. A model offers both functions by a method `as_sums(code)`, or None.
    """

    terms: Callable[[Tensor], Tensor]  # from the concepts to (rows, k, width)
    scores: Callable[[Tensor], Tensor]  # from n totals (rows, n, width) to (rows, n, classes)
    are_logits: bool = True  # or else the scores only put the classes in the same order


def sums_of(model: ConceptModel, code: Code) -> Sums | None:
    """Return the model's scores for a batch as sums, or None if they are not of that form."""
    if hasattr(model, "as_sums"):
        offering: Any = model
        functions = offering.as_sums(code)
        return Sums(*functions) if functions else None
    if type(model) is BenignCEM:
        return _sums_of_evidence(model, code)
    return _linear_sums(model, code) if is_linear(model, code) else None


def is_linear(model: ConceptModel, code: Code) -> bool:
    """Return whether the model ranks the classes by W x + b, for a single draw of x."""
    return model.interventions_add_up and type(code) is Code and len(code.predicted) == 1


def _linear_sums(model: ConceptModel, code: Code) -> Sums:
    """Return the sums of a head that ranks by W x + b. x starts with m numbers for each concept."""
    head: Any = model.head
    weight, bias = head.ranking()
    k, m = code.predicted.shape[2:]
    concept_weights = weight[:, : k * m].T.unflatten(0, (k, m))  # (k, m, classes)
    rest = torch.addmm(bias, model.head_input(code)[0, :, k * m :], weight[:, k * m :].T)
    return Sums(
        lambda concepts: torch.einsum(
            "rkm,kmy->rky", code.intervened(concepts)[0], concept_weights
        ),
        lambda totals: totals + rest[:, None],
        are_logits=is_sum_of_terms(model),
    )


def _sums_of_evidence(model: BenignCEM, code: Code) -> Sums:
    """Return the sums of a BenignCEM, whose terms are the agreements with each prototype."""
    head = model.head
    assert code.side is not None
    residual = code.side[0, :, None]

    def terms(concepts: Tensor) -> Tensor:
        return head.agreement(code.intervened(concepts)[0, ..., 0]).flatten(1, 2).mT

    def logits(totals: Tensor) -> Tensor:
        return (totals.unflatten(2, head.priors.shape) + head.priors).amax(3) + residual

    return Sums(terms, logits)


def encoded_in_parts(
    model: ConceptModel, x: Inputs, copies: int = 1
) -> Iterator[tuple[slice, Code]]:
    """Yield each batch's rows and code, with so few rows that `copies` of its terms stay small."""
    rows_that_fit = CELLS // (copies * model.spec.cells_of_a_row)
    size = min(ROWS_IN_A_BATCH, max(1, rows_that_fit))
    inputs = as_inputs(model, x)
    for start in range(0, len(inputs), size):
        for rows, code in encoded(model, inputs[start : start + size]):
            first = start + rows.start
            yield slice(first, first + len(code.logits)), code
