"""The scorecard's search: a few rates and weights, with one seed, on validation data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pandas as pd

from cbmlib.data import ConceptData
from cbmlib.models import RECIPES
from cbmlib.runs.results import Variant, variant

Scores = dict[Variant, float]


def rate_source(recipe: str) -> str:
    """A model that starts from another takes its rate, and so is built from that very model."""
    while earlier := RECIPES[recipe].starts_from:
        recipe = earlier
    return recipe


@dataclass
class Search:
    """First the learning rate; then, at that rate, the weight of L_int. Ties go to the first."""

    rates: Sequence[float]
    weights: Sequence[float]
    validate: Callable[[ConceptData, list[Variant]], Scores]
    _best: dict[tuple[str, str], dict[str, float]] = field(default_factory=dict)
    _trials: list[dict[str, Any]] = field(default_factory=list)

    def chosen(self, dataset: str, model: Variant) -> dict[str, float]:
        """Nothing, if the model has not been tuned on that dataset."""
        rate = self._best.get((dataset, rate_source(model.recipe)), {})
        return rate | self._best.get((dataset, model.model), {})

    def run(self, data: ConceptData, models: Sequence[Variant]) -> None:
        sources = [Variant(rate_source(model.recipe)) for model in models]
        self._choose(data, sources, "learning_rate", self.rates)
        with_lint = [replace(model, changes=()) for model in models if model.has_lint]
        self._choose(data, with_lint, "lint_weight", self.weights)

    def table(self) -> pd.DataFrame:
        return pd.DataFrame(self._trials)

    def _choose(
        self, data: ConceptData, models: list[Variant], name: str, values: Sequence[float]
    ) -> None:
        waiting = [m for m in dict.fromkeys(models) if (data.name, m.model) not in self._best]
        if not waiting:
            return
        trials = {(m, value): variant(m, **{name: value}) for m in waiting for value in values}
        scores = self.validate(data, list(trials.values()))
        for model in waiting:
            own = {value: scores[trials[model, value]] for value in values}
            best = max(own, key=own.__getitem__)
            self._best[data.name, model.model] = {name: best}
            self._trials += [
                {"dataset": data.name, "model": model.model, "setting": f"{name}={value:g}"}
                | {"validation": score, "chosen": value == best}
                for value, score in own.items()
            ]
