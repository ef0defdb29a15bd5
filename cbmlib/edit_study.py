"""The study behind notebook 12: the scorecard, on data whose examples people have edited."""

from collections.abc import Sequence
from dataclasses import replace

import pandas as pd

from cbmlib.data import ConceptData, Texts
from cbmlib.features import extract
from cbmlib.measures import Sample
from cbmlib.runs import edits, evaluate
from cbmlib.runs.evaluate import Measure
from cbmlib.runs.results import Results, Variant, as_text, variant
from cbmlib.scorecard import Scorecard
from cbmlib.study import Models


class EditStudy(Scorecard):
    """A scorecard whose search, on CEBaB, counts the validation what-ifs too."""

    def encoded(self, data: ConceptData, encoders: Sequence[str]) -> tuple[ConceptData, pd.Series]:
        """The features on which the black box does best, and each encoder's validation accuracy."""
        if not isinstance(data["train"].x, Texts):  # a stand-in
            return data, pd.Series(dtype=str)
        candidates = {name: extract(data, name, device=self.device) for name in encoders}
        model, scores = variant("black-box"), {}
        measures = [Measure(evaluate.accuracies, "val", (False,))]
        for name, own in candidates.items():
            grid = {model: self.settings(own, model)}
            found = self._grid.scores(own, grid, self.seeds, lambda *_: measures)
            scores[name] = found[own.name, model, "task_accuracy", ""]
        best = max(scores, key=lambda name: scores[name].mean)
        title = f"{data.title}, frozen {best.rpartition('/')[2]}"
        shown = pd.Series({name: as_text(own, "task_accuracy") for name, own in scores.items()})
        return replace(candidates[best], description=title), shown

    def ask(self, data: ConceptData, models: Models) -> Results:
        """Each model's accuracies, and its own and anchored what-ifs on the test pairs."""
        self.compare(data, models, experts=())
        for name, sample in edits.trivial_what_ifs(data).items():
            self.results[data.name, name, "what_if_accuracy"] = sample
        measures = [Measure(edits.what_ifs, "test", (anchored,)) for anchored in (False, True)]
        self._score(data, self._tuned(data, models), lambda *_: measures)
        return self.results

    def control(self, data: ConceptData) -> Variant:
        """The black box at the rate at which, once anchored, it answers validation pairs best."""
        trials = [variant("black-box", learning_rate=rate) for rate in self.scale.tried_rates]
        found = self._first_seed_scores(data, trials, Measure(edits.what_ifs, "val", (True,)))
        return max(trials, key=lambda own: found[data.name, own, edits.ANCHORED, ""].mean)

    def guess(self, data: ConceptData, models: Models) -> Results:
        """The measures that need no pairs: the curve, and the audit's for the first few seeds."""
        self.compare(data, models)
        measure = Measure(edits.cheap_measures, "test", estimator="nested")
        return self._audit(data, models, measure, self.seeds[: self.scale.information_seeds])

    def audit(self, data: ConceptData, models: Models) -> Results:
        """The audit's verdicts on Definition 5.1, for every seed."""
        return self._audit(data, models, Measure(edits.definition_5_1, "test"), self.seeds)

    def _audit(self, data: ConceptData, models: Models, how: Measure, seeds: list[int]) -> Results:
        grid = {model: self.settings(data, model) for model in self._tuned(data, models)}
        if evaluate.is_measurable(data):
            self.results.update(self._grid.scores(data, grid, seeds, lambda *_: [how]))
        return self.results

    def _validate(self, data: ConceptData, trials: list[Variant]) -> list[Sample]:
        if data.origin != "cebab":
            return super()._validate(data, trials)
        found = self._first_seed_scores(data, trials, Measure(edits.search_score, "val"))
        return [found[data.name, trial, "search_score", ""] for trial in trials]
