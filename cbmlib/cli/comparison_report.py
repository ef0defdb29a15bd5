"""A finished comparison of models, as text, as a table and as a page.

- An intervention sets a group of concepts to their true values. The intervention AUC is the mean
  accuracy along the curve from no group to all.
- The baselines need no model. "majority" always gives the commonest class, and "concepts-only"
  predicts it from the true concepts.
- A `Sample` holds a score's values by seed and row. An `Estimate` is a value with its 95% interval.
- A `Section` is a table on the page. It takes a title, a text on how to read it, the header, the
  rows and a function that draws its plot.
"""

from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from cbmlib.auditing import plots
from cbmlib.auditing.findings import wrapped
from cbmlib.auditing.page import render_page
from cbmlib.auditing.performance import Skill
from cbmlib.auditing.sections import Section
from cbmlib.cli.conclusion import RANKED, Leak, Ranking, Remark, conclusion_of
from cbmlib.cli.output import COMPARISON_PAGE, COMPARISON_TABLE
from cbmlib.cli.training_report import as_share, sizes_of
from cbmlib.interventions import Expert
from cbmlib.measures import Estimate, Sample
from cbmlib.models import Settings
from cbmlib.study.measuring import point_metric
from cbmlib.tables.dataset import TableData
from cbmlib.tables.files import as_csv

FORMAT_VERSION = 1
ACCURACY = {
    "task_accuracy": "Accuracy",
    "balanced_accuracy": "Balanced",
    "concept_auc": "Concept AUC",
}
INTERVENTIONS = {"intervention_auc": "Intervention AUC", "intervened_accuracy": "After all"}
SCORES = ACCURACY | INTERVENTIONS
CEILING = "Ceiling, H(y | c)"


@dataclass(frozen=True, kw_only=True)
class Scores:
    """What was measured of a baseline or a model."""

    name: str  # as the user and the saved table write it
    title: str  # as the page writes it, such as Independent CBM
    samples: dict[str, Sample]  # those of `SCORES` that it has

    @property
    def estimates(self) -> dict[str, Estimate]:
        """The scores, with intervals that stay between 0 and 1."""
        return {metric: as_share(sample) for metric, sample in self.samples.items()}


@dataclass(frozen=True, kw_only=True)
class ModelScores(Scores):
    """A model's scores, with all that a baseline lacks."""

    settings: Settings  # which the search chose
    learns_concepts: bool
    skill: Skill  # whether its log loss beats that of guessing by the classes' frequencies
    curve: list[Estimate]  # the accuracy after interventions on 0, 1, 2 and more concept groups
    leak: Leak | None  # None if any seed's audit was refused
    ceiling: Estimate | None  # the most that could leak, in nats; likewise


@dataclass
class Comparison:
    """The baselines and the models on one table, side by side."""

    data: TableData
    seeds: list[int]
    baselines: list[Scores]
    models: list[ModelScores]
    notes: list[str]

    def table(self) -> pd.DataFrame:
        """Return a row for each model and metric, with fractions and nats."""
        rows = []
        for baseline in self.baselines:
            estimates = baseline.estimates
            if baseline.name == "concepts-only" and (ceiling := _ceiling(self.models)):
                estimates["leakage_ceiling"] = ceiling
            rows += _table_rows(baseline.name, estimates, settings="")
        for model in self.models:
            departures = model.settings.departures()
            settings = " ".join(f"{setting}={value}" for setting, value in departures.items())
            rows += _table_rows(model.name, _all_estimates(model), settings)
        seeds = " ".join(map(str, self.seeds))
        return pd.DataFrame(rows).assign(seeds=seeds, format_version=FORMAT_VERSION)

    def save(self, folder: Path) -> None:
        (folder / COMPARISON_TABLE).write_bytes(as_csv(self.table()).encode())
        title = f"Models compared on {self.data.name}"
        page = render_page(title, None, self.notes, self._sections(), conclusion=self.conclusion())
        (folder / COMPARISON_PAGE).write_bytes(page)

    def to_text(self) -> str:
        conclusion = "\n".join(wrapped(f"- {remark}", "  ") for remark in self.conclusion())
        tables = map(str, self._sections())
        return "\n\n".join([conclusion, wrapped(self._scope()), *tables, *map(wrapped, self.notes)])

    def conclusion(self) -> list[Remark]:
        """Return what the comparison comes to, in plain sentences."""
        skills = {model.title: model.skill for model in self.models}
        leaks = {model.title: model.leak for model in self.models if model.leak}
        rankings = _rankings(self.models, self.baselines)
        return conclusion_of(skills, rankings, _corrections(self.models), leaks)

    def _scope(self) -> str:
        """Return the sentences that say how the scores were measured."""
        seeds = "1 seed" if len(self.seeds) == 1 else f"{len(self.seeds)} seeds"
        return (
            f"Means over {seeds} on the test rows ({sizes_of(self.data)} rows). Each model "
            "tried the same settings, and the validation rows chose. Brackets are 95% "
            "intervals over seeds and rows, or groups if there are any."
        )

    def _sections(self) -> list[Section]:
        """Return the page's sections, but for those that have nothing to show."""
        everyone = [*self.baselines, *self.models]
        accuracies = {scores.title: scores.estimates["task_accuracy"] for scores in everyone}
        curves = {model.title: model.curve for model in self.models}
        baselines = {baseline.name: accuracies[baseline.title] for baseline in self.baselines}
        accuracy = Section(
            "Accuracy",
            self._scope(),
            ["", *ACCURACY.values()],
            [_score_row(scores, ACCURACY) for scores in everyone],
            lambda: plots.estimates(accuracies, "accuracy"),
        )
        interventions = Section(
            "Interventions",
            "Accuracy as an expert sets one concept after another to its true value, in a "
            "random order. The intervention AUC is the mean along the curve.",
            ["", *INTERVENTIONS.values()],
            [_score_row(scores, INTERVENTIONS) for scores in everyone],
            lambda: plots.curves(curves, baselines),
        )
        sections = [accuracy, interventions]
        if rankings := _rankings(self.models, self.baselines):
            titles = [scores.title for scores in (*self.models, *self.baselines)]
            sections.insert(0, _differences_section(rankings, titles))
        if ceiling := _ceiling(self.models):
            leaks = {model.title: model.leak for model in self.models if model.leak}
            sections.append(_leakage_section(leaks, ceiling))
        return sections


def _ceiling(models: list[ModelScores]) -> Estimate | None:
    """Return the ceiling, or None if no model was audited. Every audit estimates the same one."""
    ceilings = [model.ceiling for model in models if model.ceiling]
    return ceilings[-1] if ceilings else None


def _all_estimates(model: ModelScores) -> dict[str, Estimate]:
    """Return a model's scores, its leakage if that is settled, its skill and its curve."""
    estimates = model.estimates
    if model.leak and model.leak.amount:
        estimates["leakage"] = model.leak.amount
    estimates["gain_over_guessing"] = model.skill.gain
    for count, point in enumerate(model.curve):
        estimates[point_metric(Expert(), count)] = point
    return estimates


def _table_rows(name: str, estimates: dict[str, Estimate], settings: str) -> list[dict]:
    """Return the saved table's rows on one model or baseline."""
    return [
        {"model": name, "metric": metric, **vars(estimate), "settings": settings}
        for metric, estimate in estimates.items()
    ]


def _corrections(models: list[ModelScores]) -> dict[str, Estimate]:
    """Return what correcting all its concepts adds to each model's accuracy, if it has any."""
    gains = {}
    for model in models:
        after = model.samples.get("intervened_accuracy")
        if after and model.learns_concepts:
            gains[model.title] = Estimate.of(after - model.samples["task_accuracy"])
    return gains


def _rankings(models: list[ModelScores], baselines: list[Scores]) -> dict[str, Ranking]:
    """Rank the models and baselines by each score that a model which beats guessing can lead.

    A model that learns no concepts is not ranked by its interventions.
    """
    rankings = {}
    for metric in RANKED:
        ranked = [model for model in models if model.learns_concepts or metric not in INTERVENTIONS]
        contenders = [model.title for model in ranked if model.skill.beats_guessing == "yes"]
        if contenders:
            samples = {
                scores.title: scores.samples[metric]
                for scores in (*ranked, *baselines)
                if metric in scores.samples
            }
            rankings[metric] = Ranking.of(samples, contenders)
    return rankings


def _score_row(scores: Scores, metrics: dict[str, str]) -> list[str]:
    """Return a baseline's or a model's title, then these metrics as text."""
    estimates = scores.estimates
    cells = [f"{estimates[metric]:.1%}" if metric in estimates else "" for metric in metrics]
    return [scores.title, *cells]


def _differences_section(rankings: dict[str, Ranking], titles: list[str]) -> Section:
    """Return each model's and baseline's scores less those of the leaders, in points."""
    points = {
        metric: {title: gap.scaled(100) for title, gap in ranking.differences.items()}
        for metric, ranking in rankings.items()
    }

    def cell(title: str, metric: str) -> str:
        if title in points[metric]:
            return f"{points[metric][title]:+z.1f}"
        return "the leader" if title == rankings[metric].leader else ""

    unit = f"points of accuracy, against {rankings['task_accuracy'].leader}"
    return Section(
        "Paired differences",
        "Each score less that of the leading model, in percentage points, on the same rows and "
        "seeds. A difference is clear if its 95% interval leaves out 0. The leader was picked "
        "on these rows, so a narrow lead may be luck.",
        ["", *(SCORES[metric] for metric in rankings)],
        [[title, *(cell(title, metric) for metric in rankings)] for title in titles],
        lambda: plots.estimates(points["task_accuracy"], unit),
    )


def _leakage_section(leaks: dict[str, Leak], ceiling: Estimate) -> Section:
    """Return each model's leakage and its seeds' findings, with the ceiling below them."""
    amounts = {}
    rows = []
    for title, leak in leaks.items():
        cell = "not settled" if leak.at_most is None else f"at most {leak.at_most:.2f}"
        if leak.amount:
            amounts[title] = leak.amount
            cell = f"{leak.amount}"
        rows.append([title, cell, ", ".join(leak.findings)])
    return Section(
        "Leakage",
        "What a model's representation says about the label beyond the true concepts. It "
        "is 0 with no leak, and the estimate tends to be low. A bracket spans every seed's "
        "95% interval. Under a ceiling near 0, all models look free of leaks. A model "
        "has no amount if any seed's audit was inconclusive.",
        ["", "Nats", "Each seed's finding"],
        [*rows, [CEILING, f"{ceiling}", ""]],
        (lambda: plots.estimates(amounts | {CEILING: ceiling})) if amounts else None,
    )
