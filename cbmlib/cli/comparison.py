"""Several models on one table, tuned alike: their accuracy, interventions and leakage."""

import textwrap
from dataclasses import astuple
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from cbmlib.auditing import Audit, Estimate, audit, plots
from cbmlib.auditing.page import Section, render_page
from cbmlib.cli.output import COMPARISON_PAGE, COMPARISON_TABLE
from cbmlib.cli.training_report import BASELINES, as_share, notes_on, sizes_of
from cbmlib.environment import progress
from cbmlib.errors import CbmlibError
from cbmlib.interventions import Curve, intervention_curve
from cbmlib.measures import Sample
from cbmlib.models import RECIPES, ConceptModel, predict
from cbmlib.scoring import accuracies, trivial_accuracies, trivial_metric
from cbmlib.tables.dataset import TableData
from cbmlib.tables.files import as_csv
from cbmlib.tuning import LINT, recipe_of, tune

FORMAT_VERSION = 1
ACCURACY = {
    "task_accuracy": "Accuracy",
    "balanced_accuracy": "Balanced",
    "concept_auc": "Concept AUC",
}
INTERVENTIONS = {"intervention_auc": "Intervention AUC", "intervened_accuracy": "After all"}
CEILING = "Ceiling, H(y | c)"


class Comparison:
    """`rows` has the estimates of each baseline and each model, by metric."""

    def __init__(self, data: TableData, seeds: list[int]) -> None:
        self.data, self.seeds, self.notes = data, seeds, notes_on(data)
        self.curves: dict[str, list[Estimate]] = {}
        self.findings: dict[str, str] = {}  # of each seed's audit
        self.settings: dict[str, str] = {}
        test, metrics = data["test"], [*ACCURACY, *INTERVENTIONS]
        trivial = trivial_accuracies(data["train"], test)
        self.rows: dict[str, dict[str, Estimate]] = {
            name: {
                m: as_share(own) for m in metrics if (own := trivial[name].get(trivial_metric(m)))
            }
            for name in BASELINES
        }

    def add(self, name: str, device: str, settings: dict[str, Any]) -> None:
        models = tune(name, self.data, self.seeds, device, **settings)
        scores, curves, leaks = [], [], []
        learns = RECIPES[recipe_of(name)].learns_concepts
        for model in progress(models, f"scoring {name}"):
            scores.append(accuracies(model, self.data, "test", with_concepts=True))
            curves.append(intervention_curve(model, self.data).points)
            leaks.append(self._audit(model))
        curve = Curve([_over_seeds(points) for points in zip(*curves, strict=True)])
        found = {metric: _over_seeds([own[metric] for own in scores]) for metric in scores[0]}
        found["intervention_auc"] = curve.area
        if not learns:
            self.notes.append(f"{name} learns no concepts. Its first units stand in for them.")
        self.rows[name] = {m: as_share(found[m]) for m in ACCURACY | INTERVENTIONS if m in found}
        if audits := [own for own in leaks if own]:
            estimates, lows, highs = np.array([astuple(own.leakage) for own in audits]).T
            self.rows["concepts-only"]["leakage_ceiling"] = audits[0].ceiling
            self.findings[_title(name)] = ", ".join(own.finding for own in audits)
            self.rows[name]["leakage"] = Estimate(estimates.mean(), lows.min(), highs.max())
        self.curves[name] = list(map(as_share, curve.points))
        departures = models[0].spec.settings.departures()
        self.settings[name] = " ".join(f"{key}={value}" for key, value in departures.items())

    def _audit(self, model: ConceptModel) -> Audit | None:
        test = self.data["test"]
        try:
            read = predict(model, test.x).representation
            return audit(test.c, test.y, read, groups=test.groups)
        except CbmlibError as error:
            if (note := f"Leakage was not measured on the test rows: {error}") not in self.notes:
                self.notes.append(note)
            return None

    def table(self) -> pd.DataFrame:
        """A row for each model and metric, with fractions and nats."""
        rows = []
        for name, own in self.rows.items():
            points = {
                f"after_{n}_groups_accuracy": p for n, p in enumerate(self.curves.get(name, []))
            }
            rows += [
                {
                    "model": name,
                    "metric": metric,
                    **vars(found),
                    "settings": self.settings.get(name, ""),
                }
                for metric, found in (own | points).items()
            ]
        seeds = " ".join(map(str, self.seeds))
        return pd.DataFrame(rows).assign(seeds=seeds, format_version=FORMAT_VERSION)

    def save(self, folder: Path) -> None:
        (folder / COMPARISON_TABLE).write_bytes(as_csv(self.table()).encode())
        title = f"{len(self.curves)} models on {self.data.name}"
        page = render_page(title, None, self.notes, self._sections())
        (folder / COMPARISON_PAGE).write_bytes(page)

    def to_text(self) -> str:
        sections = self._sections()
        texts = [textwrap.fill(text, 100) for text in (sections[0].reading, *self.notes)]
        return "\n\n".join([texts[0], *map(str, sections), *texts[1:]])

    def _sections(self) -> list[Section]:
        def cells(metrics: dict[str, str]) -> list[list[str]]:
            return [
                [_title(name), *(f"{own[m]:.1%}" if m in own else "" for m in metrics)]
                for name, own in self.rows.items()
            ]

        leaks = {
            _title(name): own["leakage"] for name, own in self.rows.items() if "leakage" in own
        }
        if leaks:
            leaks[CEILING] = self.rows["concepts-only"]["leakage_ceiling"]
        seeds = f"{len(self.seeds)} seed" + "s" * (len(self.seeds) > 1)
        sections = [
            Section(
                "Accuracy",
                f"Means over {seeds} on the test rows ({sizes_of(self.data)} rows). Each model "
                "tried the same settings, and the validation rows chose. Brackets are 95% "
                "intervals over seeds and rows, or groups if there are any.",
                ["", *ACCURACY.values()],
                cells(ACCURACY),
                self._accuracy_plot,
            ),
            Section(
                "Interventions",
                "Accuracy as an expert sets one concept after another to its true value, in a "
                "random order. The intervention AUC is the mean along the curve.",
                ["", *INTERVENTIONS.values()],
                cells(INTERVENTIONS),
                self._curves_plot,
            ),
            Section(
                "Leakage",
                "What a model's representation says about the label beyond the true concepts. It "
                "is 0 with no leak, and the estimate tends to be low. A bracket spans every seed's "
                "95% interval. Under a ceiling near 0, all models look free of leaks.",
                ["", "Nats", "Each seed's finding"],
                [[name, f"{leak}", self.findings.get(name, "")] for name, leak in leaks.items()],
                lambda: plots.estimates(leaks),
            ),
        ]
        return [section for section in sections if section.rows]

    def _accuracy_plot(self) -> Any:
        accuracy = {_title(name): own["task_accuracy"] for name, own in self.rows.items()}
        return plots.estimates(accuracy, "accuracy")

    def _curves_plot(self) -> Any:
        baselines = {name: self.rows[name]["task_accuracy"] for name in BASELINES}
        return plots.curves({_title(name): own for name, own in self.curves.items()}, baselines)


def _title(name: str) -> str:
    return BASELINES.get(name) or RECIPES[recipe_of(name)].title + " + L_int" * name.endswith(LINT)


def _over_seeds(samples: Any) -> Sample:
    return Sample(np.vstack([sample.values for sample in samples]), samples[0].groups)
