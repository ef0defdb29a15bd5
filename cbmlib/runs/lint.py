"""Choosing the weight of L_int by the validation area under the intervention curve."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from cbmlib.data import ConceptData
from cbmlib.measures import Sample
from cbmlib.runs.results import VALIDATION_AREA, Results, Variant, variant


def awaits_weight(model: Variant) -> bool:
    return model.has_lint and "lint_weight" not in dict(model.changes)


@dataclass(frozen=True)
class WeightSearch:
    """The trials and each choice are kept in `results`, and so reach metrics.csv."""

    candidates: Sequence[float]  # in rising order, so that a tie goes to the smaller
    results: Results
    validate: Callable[[ConceptData, list[Variant]], None]  # adds each one's area to `results`

    def choose(self, data: ConceptData, models: Sequence[Variant]) -> None:
        """One weight for all seeds of each "+lint" model that has none yet."""
        results = self.results
        waiting = [
            model
            for model in filter(awaits_weight, models)
            if (data.name, model, "lint_weight") not in results.samples
        ]
        if waiting:
            self.validate(data, [trial for model in waiting for trial in self._trials(model)])
        for model in waiting:
            areas = [results[data.name, t, VALIDATION_AREA].mean for t in self._trials(model)]
            best = self.candidates[areas.index(max(areas))]
            results[data.name, model, "lint_weight"] = Sample(np.array(best))

    def weight(self, data: ConceptData, model: Variant) -> float:
        self.choose(data, [model])
        return self.results[data.name, model, "lint_weight"].mean

    def table(self, data: ConceptData, models: Sequence[Variant]) -> pd.DataFrame:
        self.choose(data, models)
        rows = {
            variant(model, lint_weight=0).title: [
                *(self.results.cell(data.name, t, VALIDATION_AREA) for t in self._trials(model)),
                f"{self.weight(data, model):g}",
            ]
            for model in models
        }
        columns = [*(f"weight {weight:g}" for weight in self.candidates), "chosen"]
        return pd.DataFrame(rows, columns).T.rename_axis(columns=f"{data.title}: validation area")

    def _trials(self, model: Variant) -> list[Variant]:
        return [variant(model, lint_weight=weight) for weight in self.candidates]
