"""Intervention curves: accuracy as an expert corrects one concept group after another."""

from dataclasses import dataclass
from numbers import Real

import numpy as np
import torch
from torch import Tensor

from cbmlib.data import ConceptData
from cbmlib.errors import CbmlibError, require_known, require_whole
from cbmlib.measures import Sample
from cbmlib.models import ConceptModel
from cbmlib.models.inference import encoded


@dataclass(frozen=True, kw_only=True)
class Expert:
    """Who corrects: in which order, how reliably, and how many times over."""

    order: str = "random"  # or "uncertain": first the group with the probability nearest to 0.5
    error_rate: float = 0.0  # the chance that each concept is given the wrong value
    repeats: int = 5  # draws of the order and the errors, per row

    def __post_init__(self) -> None:
        require_known("order", self.order, ("random", "uncertain"))
        if not isinstance(self.error_rate, Real) or not 0 <= self.error_rate <= 1:
            raise CbmlibError(f"error_rate must be a share from 0 to 1, not {self.error_rate!r}.")
        require_whole("repeats", self.repeats, 1)


@dataclass(frozen=True)
class Curve:
    points: list[Sample]  # accuracy with 0, 1, ... and all groups corrected

    @property
    def area(self) -> Sample:
        """The mean accuracy along the curve."""
        values = np.mean([point.values for point in self.points], axis=0)
        return Sample(values, self.points[0].patients)


@torch.no_grad()
def intervention_curve(
    model: ConceptModel,
    data: ConceptData,
    expert: Expert | None = None,
    *,
    split: str = "test",
    seed: int = 0,
) -> Curve:
    """Each row has its own random orders and errors. They depend on `seed` and not on the model."""
    if not isinstance(data, ConceptData) or not isinstance(expert, Expert | None):
        raise CbmlibError(
            "Give the whole ConceptData and one Expert, as in "
            'intervention_curve(model, data, Expert(order="uncertain"), split="val").'
        )
    require_whole("seed", seed, 0)
    require_known("split", split, data.splits)
    if (model.spec.concept_names, model.spec.class_names) != (
        list(data.concept_names),
        list(data.class_names),
    ):
        raise CbmlibError(
            f"The model's concepts or classes are not those of {data.name}. "
            "Give the dataset that it was trained on."
        )
    expert, rows, columns = expert or Expert(), data[split], range(model.spec.concepts)
    members = np.array([np.isin(columns, group) for group in data.all_groups.values()])
    repeats = expert.repeats if expert.order == "random" or expert.error_rate else 1
    # Separate streams, so that an erring expert takes the same orders as a perfect one.
    order_rng, error_rng = np.random.default_rng(seed).spawn(2)
    priorities = order_rng.random((repeats, len(rows), len(members)), np.float32)
    wrong = error_rng.random((repeats, *rows.c.shape)) < expert.error_rate
    answers = np.where(wrong, 1 - rows.c, rows.c)  # a blank stays blank, and is not corrected

    def on_device(array: np.ndarray) -> Tensor:
        return torch.tensor(array, device=model.device)

    groups, labels = on_device(members), []
    for batch, code in encoded(model, rows.x):
        priority = on_device(priorities[:, batch])  # (repeats, rows, groups); the lowest is first
        if expert.order == "uncertain":
            sureness = torch.where(groups, code.logits.abs()[:, None], torch.inf)
            priority = sureness.amin(2).expand_as(priority)
        turns = priority.argsort(dim=2, stable=True).argsort(2)
        found = torch.empty(
            (len(groups) + 1, *turns.shape[:2]), dtype=torch.long, device=model.device
        )
        found[0] = model.decode(code).argmax(1)
        for repeat, given in enumerate(on_device(answers[:, batch])):
            turn = torch.where(groups, turns[repeat, ..., None], len(groups)).amin(1)  # (rows, k)
            for count in range(1, len(groups) + 1):
                found[count, repeat] = model.decode(code, given, turn < count).argmax(1)
        labels.append(found.cpu())
    right = torch.cat(labels, 2).numpy() == rows.y  # (points, repeats, rows)
    return Curve([Sample(point.mean(0), rows.patients) for point in right])
