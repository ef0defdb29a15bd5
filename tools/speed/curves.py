"""An intervention curve, against a whole forward pass for each of its points and orders."""

from collections.abc import Iterator

import numpy as np
import torch

from cbmlib.data import ConceptData
from cbmlib.interventions import Expert, intervention_curve
from cbmlib.models import ConceptModel, Settings
from cbmlib.training import train

from .generated import labelled, normal
from .timing import Row, compared, in_turn

ROWS = 512
FEATURES = 512
CONCEPTS = 112
GROUP = 4  # concepts in a concept group
CLASSES = 200
# The Joint CBM has the cheapest encoder, and so the least to gain.
CASES = {"intervention-curve": "cem", "intervention-curve-joint-cbm": "joint-cbm"}


def curves() -> Iterator[Row]:
    data = labelled(normal(ROWS, FEATURES), CONCEPTS, CLASSES, ROWS, GROUP)
    for case, recipe in CASES.items():
        yield _timed(case, train(recipe, data, Settings(epochs=2), device="cpu"), data)


def _timed(case: str, model: ConceptModel, data: ConceptData) -> Row:
    """Time the model's curve both ways, once they are seen to agree."""

    def ours() -> list[float]:
        return [point.mean for point in intervention_curve(model, data).points]

    assert np.allclose(ours(), _by_forward_passes(model, data), atol=0.002)
    times = in_turn({"ours": ours, "plain": lambda: _by_forward_passes(model, data)}, rounds=5)
    groups = len(data.concept_groups)
    note = f"{model.spec.recipe}, {ROWS} rows, {groups} groups, {Expert.repeats} orders"
    return compared(case, times["ours"], times["plain"], "ms", 5, note)


@torch.no_grad()
def _by_forward_passes(model: ConceptModel, data: ConceptData) -> np.ndarray:
    """Return the curve's accuracies, for the very orders that `intervention_curve` draws."""
    test = data["test"]
    groups = len(data.concept_groups)
    x, c, y = (torch.tensor(array) for array in (test.features, test.c, test.y))
    order_rng, _ = np.random.default_rng(0).spawn(2)
    priorities = order_rng.random((Expert.repeats, ROWS, groups), np.float32)
    turns = torch.tensor(priorities).argsort(2).argsort(2).repeat_interleave(GROUP, 2)
    right = [
        [model(x, c, turn < count).argmax(1) == y for count in range(groups + 1)] for turn in turns
    ]
    return np.mean(right, axis=(0, 2))
