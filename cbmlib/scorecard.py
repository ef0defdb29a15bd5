"""The study behind notebook 11: every model under both papers' tests, with one tuning budget."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import pandas as pd

from cbmlib.data import ConceptData, keep_groups
from cbmlib.data.synthetic import noisy
from cbmlib.errors import CbmlibError
from cbmlib.interventions import Expert
from cbmlib.models import RECIPES, Settings
from cbmlib.report import targets
from cbmlib.report.claims import Claim
from cbmlib.runs import evaluate, information
from cbmlib.runs.evaluate import Measure
from cbmlib.runs.lint import awaits_weight
from cbmlib.runs.results import Results, Variant, variant
from cbmlib.runs.scales import settings_for
from cbmlib.runs.tuning import Scores, Search
from cbmlib.study import Study

Models = Sequence[str | Variant]
NOISY_VALIDATION = "noisy val"


class Scorecard(Study):
    """It takes a `Study`'s arguments, but for `paper`. `settings` replace each dataset's own."""

    def __init__(self, notebook: str, settings: Settings | None = None, **parameters: Any) -> None:
        super().__init__(notebook, paper="both", **parameters)
        if not isinstance(settings, Settings | None):
            raise CbmlibError(f"settings must be like Settings(epochs=50), not {settings!r}.")
        self._shared = settings
        self._search = Search(self.scale.tried_rates, self.scale.tried_weights, self._validate)

    def datasets(self) -> list[ConceptData]:
        """Three whose concepts all but fix the label, then four that leave room for leakage."""
        cub, size = self.read("cub"), self.scale.image_size
        shifts = {NOISY_VALIDATION: noisy(cub["val"], size, 1), "shift": noisy(cub["test"], size)}
        cub = self.features(replace(cub, splits=cub.splits | shifts))
        mnist, nih = (self.features(self.read(name)) for name in ("mnist", "nih"))
        with_room = [self.read("dot"), self.read("trig"), keep_groups(cub, 3), keep_groups(nih, 7)]
        return [keep_groups(cub, 7), mnist, nih, *with_room]

    def settings(self, data: ConceptData, model: str | Variant) -> Settings:
        chosen = variant(model)
        if awaits_weight(chosen):
            self._search.run(data, [chosen])
        tuned = self._search.chosen(data.name, chosen)
        changes = {"max_steps": self._max_steps, **tuned, **dict(chosen.changes)}
        shared = self._shared or settings_for(self.scale, data.name, chosen.recipe)
        return shared.changed(**changes)

    def compare(
        self, data: ConceptData, models: Models, experts: Sequence[Expert] = (Expert(),)
    ) -> Results:
        """Tune each model, then score it before and after corrections, and under any shift."""
        variants = self._tuned(data, models)
        self._add_baselines(data)
        self._score(data, variants, partial(evaluate.scorecard_plan, experts=experts))
        return self.results

    def on_validation(self, data: ConceptData, models: Models) -> Results:
        """`compare` on the validation rows, which results call "NAME-validation"."""
        grid = {model: self.settings(data, model) for model in self._tuned(data, models)}
        splits = {"train": data["train"], "val": data["val"], "test": data["val"]}
        if NOISY_VALIDATION in data.splits:
            splits["shift"] = data[NOISY_VALIDATION]
        name, title = f"{data.name}-validation", f"{data.title}, validation rows"
        held = replace(data, name=name, description=title, splits=splits, shift_name="")
        self._add_baselines(held)
        plan = partial(evaluate.scorecard_plan, experts=[Expert()])
        self.results.samples |= self._grid.scores(held, grid, self.seeds, plan)
        return self.results

    def measure_information(
        self, data: ConceptData, models: Models, *, leakage: bool = True
    ) -> Results:
        """Localization, and with `leakage` sufficiency too, for the first few seeds."""
        if not models:
            return self.results
        if not information.is_measurable(data):
            print(f"{data.title}: too few test rows to estimate information.")
            return self.results
        grid = {model: self.settings(data, model) for model in self._tuned(data, models)}
        measures = [Measure(information.leakage_and_sufficiency, "test")] if leakage else []
        measures.append(Measure(information.localized, "test"))
        seeds, results = self.seeds[: self.scale.information_seeds], self.results
        results.samples |= self._grid.scores(data, grid, seeds, lambda *_: measures)
        if (data.name, variant("concepts-only"), "input_information") not in results.samples:
            for metric, sample in information.right_sides(data, "test").items():
                results[data.name, "concepts-only", metric] = sample
        return results

    def judge_targets(self, claims: Sequence[Claim]) -> pd.DataFrame:
        """Write the verdicts to results/, and return them. They are no paper's claims."""
        table = targets.verdicts(claims, self.results, self._withheld(claims[0]))
        self.save_table(table, "targets")
        return targets.readable(table)

    def trials(self) -> pd.DataFrame:
        """Every setting that was tried, and whether it was chosen."""
        return self._search.table()

    def _tuned(self, data: ConceptData, models: Models) -> list[Variant]:
        variants = [variant(model) for model in models]
        self._search.run(data, variants)
        return variants

    def _validate(self, data: ConceptData, trials: list[Variant]) -> Scores:
        """By the area under the curve. A black box takes no corrections, and goes by accuracy."""
        grid = {trial: self.settings(data, trial) for trial in trials}
        measures = [Measure(evaluate.curve, "val", (Expert(),))]
        found = self._grid.scores(data, grid, self.seeds[:1], lambda *_: measures)
        scores = {}
        for trial in trials:
            corrects = trial.has_lint or RECIPES[trial.recipe].learns_concepts
            metric = "intervention_auc" if corrects else "after_0_groups_accuracy"
            scores[trial] = found[data.name, trial, metric].mean
        return scores
