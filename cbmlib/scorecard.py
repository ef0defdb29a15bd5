"""The study behind notebook 11: every model under both papers' tests, with one tuning budget."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import pandas as pd

from cbmlib.data import ConceptData, keep_groups
from cbmlib.data.synthetic import noisy
from cbmlib.interventions import Expert
from cbmlib.measures import Sample
from cbmlib.models import RECIPES, Settings
from cbmlib.models.recipes import lineage
from cbmlib.report import targets
from cbmlib.report.claims import Claim
from cbmlib.report.outputs import WholeTable
from cbmlib.runs import evaluate
from cbmlib.runs.evaluate import Measure
from cbmlib.runs.results import Results, Variant, variant
from cbmlib.study import Models, Study
from cbmlib.tuning import Choice

NOISY_VALIDATION = "noisy val"


class Scorecard(Study):
    """A study in which every model first gets the same search, with one seed, on validation data.

    Each model tries a few learning rates. Then its version with L_int tries a few weights, at the
    rate that won.

    Parameters
    ----------
    notebook : str
    settings : Settings, optional
        What all models start from, in place of each dataset's own.
    **parameters
        Those of a `Study`, but for `paper`.

    Examples
    --------
    >>> scorecard = Scorecard("example", Settings(epochs=1), seeds=1, jobs=1)
    >>> results = scorecard.compare(scorecard.read("xor"), ["joint-cbm"])
    >>> int(scorecard.trials()["chosen"].sum())
    1
    """

    def __init__(self, notebook: str, settings: Settings | None = None, **parameters: Any) -> None:
        super().__init__(notebook, paper="both", settings=settings, **parameters)

    def datasets(self) -> list[ConceptData]:
        """Three whose concepts all but fix the label, then four that leave room for leakage."""
        cub, size = self.read("cub"), self.scale.image_size
        shifts = {NOISY_VALIDATION: noisy(cub["val"], size, 1), "shift": noisy(cub["test"], size)}
        cub = self.features(replace(cub, splits=cub.splits | shifts))
        mnist, nih = (self.features(self.read(name)) for name in ("mnist", "nih"))
        with_room = [self.read("dot"), self.read("trig"), keep_groups(cub, 3), keep_groups(nih, 7)]
        return [keep_groups(cub, 7), mnist, nih, *with_room]

    def compare(
        self, data: ConceptData, models: Models, experts: Sequence[Expert] = (Expert(),)
    ) -> Results:
        """Tune each model, then score it before and after interventions, and under any shift."""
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
        self.results.update(self._grid.scores(held, grid, self.seeds, plan))
        return self.results

    def measure_information(
        self, data: ConceptData, models: Models, *, leakage: bool = True
    ) -> Results:
        """Localization, and with `leakage` sufficiency too, for the first few seeds."""
        if not models:
            return self.results
        if not evaluate.is_measurable(data):
            print(f"{data.title}: too few test rows to estimate information.")
            return self.results
        grid = {model: self.settings(data, model) for model in self._tuned(data, models)}
        both = Measure(evaluate.leakage_and_sufficiency, "test", estimator="nested")
        measures = [*([both] if leakage else []), Measure(evaluate.localized, "test")]
        seeds, results = self.seeds[: self.scale.information_seeds], self.results
        results.update(self._grid.scores(data, grid, seeds, lambda *_: measures))
        if (data.name, variant("concepts-only"), "input_information") not in results.samples:
            for metric, sample in evaluate.right_sides(data, "test").items():
                results[data.name, "concepts-only", metric] = sample
        return results

    def judge_targets(self, claims: Sequence[Claim]) -> pd.DataFrame:
        """Write the verdicts to results/, and return them. They are no paper's claims."""
        table = targets.verdicts(claims, self.results, self._withheld(claims[0]))
        self.save_table(table, "targets")
        return WholeTable(targets.readable(table))

    def trials(self) -> pd.DataFrame:
        """Every setting that was tried, and whether it was chosen."""
        rows = []
        for (dataset, model), (best, scores) in self._choices.items():
            name = "lint_weight" if model.has_lint else "learning_rate"
            for value, score in scores.items():
                rows.append((dataset, model.model, f"{name}={value:g}", score.mean, value == best))
        return pd.DataFrame(rows, columns=["dataset", "model", "setting", "validation", "chosen"])

    def _tuned(self, data: ConceptData, models: Models) -> list[Variant]:
        variants = [variant(model) for model in models]
        self._search(data, map(_rate_source, variants), "learning_rate", self.scale.tried_rates)
        with_lint = [Variant(model.model) for model in variants if model.has_lint]
        self._search(data, with_lint, "lint_weight", self.scale.tried_weights)
        return variants

    def _validate(self, data: ConceptData, trials: list[Variant]) -> list[Sample]:
        """By the intervention AUC. A black box takes no interventions, and goes by accuracy."""
        found = self._first_seed_scores(data, trials, Measure(evaluate.curve, "val", (Expert(),)))

        def metric(trial: Variant) -> str:
            responds = trial.has_lint or RECIPES[trial.recipe].learns_concepts
            return "intervention_auc" if responds else "after_0_groups_accuracy"

        return [found[data.name, trial, metric(trial), ""] for trial in trials]

    def _first_seed_scores(
        self, data: ConceptData, trials: list[Variant], measure: Measure
    ) -> dict[tuple[str, Variant, str, str], Sample]:
        grid = {trial: self.settings(data, trial) for trial in trials}
        return self._grid.scores(data, grid, self.seeds[:1], lambda *_: [measure])

    def _weight_choice(self, data: ConceptData, model: Variant) -> Choice:
        return self._choices[data.name, Variant(model.model)]  # a model's variants share it

    def _chosen(self, data: ConceptData, model: Variant) -> dict[str, Any]:
        rate = self._choices.get((data.name, _rate_source(model)))
        return ({"learning_rate": rate.best} if rate else {}) | super()._chosen(data, model)


def _rate_source(model: Variant) -> Variant:
    """A model that starts from another takes its rate, and so is built from that very model."""
    return Variant(lineage(model.recipe)[0])
