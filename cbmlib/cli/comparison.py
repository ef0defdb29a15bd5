"""Several models on one table, tuned alike: their accuracy, interventions and leakage.

- An audit measures a model's leakage: what its representation, which is all that its head reads,
  says about the label y beyond the true concepts c, in nats. The ceiling H(y | c) is the most that
  could leak. The finding is the audit's answer in one word, from `FINDINGS`.
- An intervention sets a group of concepts to their true values. The intervention AUC is the mean
  accuracy along the curve from no group to all.
- The `BASELINES` need no model. "majority" always gives the commonest class, and "concepts-only"
  predicts it from the true concepts.
- A `Sample` holds a metric's values by seed and row, and `Results` holds one for each dataset,
  model and metric. An `Estimate` is a value with its 95% interval, in the order of `ENDS`.
  `as_share` makes one from a `Sample`, and keeps its interval between 0 and 1.
- A `Section` is a table on the page. It takes a title, a text on how to read it, the header, the
  rows and a function that draws its plot.
"""

import textwrap
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from cbmlib.auditing import Audit, audit, plots
from cbmlib.auditing.page import Section, render_page
from cbmlib.cli.output import COMPARISON_PAGE, COMPARISON_TABLE
from cbmlib.cli.training_report import BASELINES, as_share, notes_on, sizes_of
from cbmlib.data import ConceptData
from cbmlib.errors import CbmlibError
from cbmlib.interventions import Expert
from cbmlib.measures import Estimate, Sample
from cbmlib.models import RECIPES, ConceptModel, Settings, predict
from cbmlib.models.settings import LINT
from cbmlib.scoring import trivial_metric
from cbmlib.study import Measure, Results, Search, Study, variant
from cbmlib.study.measuring import Metrics, point_metric
from cbmlib.study.search import lint_search
from cbmlib.tables.dataset import TableData
from cbmlib.tables.files import as_csv
from cbmlib.training.building import prepared
from cbmlib.training.defaults import candidates
from cbmlib.training.trainer import faults_of

FORMAT_VERSION = 1
ACCURACY = {
    "task_accuracy": "Accuracy",
    "balanced_accuracy": "Balanced",
    "concept_auc": "Concept AUC",
}
INTERVENTIONS = {"intervention_auc": "Intervention AUC", "intervened_accuracy": "After all"}
CEILING = "Ceiling, H(y | c)"
# A study stores only numbers, so an audit's finding is stored as its place here.
FINDINGS = ("found", "none", "inconclusive", "uninformative")
ENDS = ("estimate", "low", "high")


def compared(
    data: TableData, models: list[str], settings: Settings, seeds: list[int], device: str
) -> "Comparison":
    """Give each model the search of `cbmlib train`, and score it. Finished runs are cached.

    A stated `lint_weight` is that of the "+lint" models. If none is named so, all are.
    """
    searches = []
    if settings.lint_weight:
        if not any(variant(name).has_lint for name in models):
            models = [name + LINT for name in models]
        searches.append(lint_search([settings.lint_weight]))
        settings = settings.changed(lint_weight=0)
    inputs = prepared(data, settings, device)
    tried = [candidate.as_dict() for candidate in candidates(settings, inputs)]
    for candidate in tried:
        del candidate["lint_weight"]  # which a model's name sets
    searches.append(Search(tried))
    study = Study(
        "compare", settings=settings, search=searches, scale="quick", seeds=seeds, device=device
    )  # any scale that trains would do, and CBMLIB_SCALE might name the recorded one
    results = study.run(inputs, models, experts=[Expert()], measures=[Measure(_audited)])

    notes = notes_on(data)
    chosen = {name: study.settings(inputs, name) for name in models}
    for name in models:
        if not RECIPES[variant(name).recipe].learns_concepts:
            notes.append(f"{name} learns no concepts. Its first units stand in for them.")
        networks = study.grid.models(inputs, variant(name), chosen[name], seeds)
        notes += [fault for network in networks for fault in faults_of(network, inputs)]
        if np.isnan(results[data.name, name, "audit_finding"].mean):
            notes += _why_not_audited(networks[0], inputs)
    return Comparison(data, results, chosen, list(dict.fromkeys(notes)))


def _audit_of(model: ConceptModel, data: ConceptData) -> Audit:
    """Audit what the model's head reads on the test rows.

    Test rows that share an entry in `groups`, such as a patient's, are not taken as independent.
    """
    test = data["test"]
    return audit(test.c, test.y, predict(model, test.x).representation, groups=test.groups)


def _audited(model: ConceptModel, data: ConceptData, split: str) -> Metrics:
    """Measure an audit's finding, and its leakage and ceiling with their intervals.

    A study calls this for each model and seed, and passes the `split`, which is always "test" here.
    Each metric is one number, so an interval's ends are metrics of their own. All are NaN if the
    audit refuses the test rows, as it does when they are too few.
    """
    names = ["audit_finding", *(f"{name}_{end}" for name in ("leakage", "ceiling") for end in ENDS)]
    try:
        report = _audit_of(model, data)
    except CbmlibError:
        return dict.fromkeys(names, Sample(np.array(np.nan)))
    values = FINDINGS.index(report.finding), *astuple(report.leakage), *astuple(report.ceiling)
    return {name: Sample(np.array(value)) for name, value in zip(names, values, strict=True)}


def _why_not_audited(model: ConceptModel, data: ConceptData) -> list[str]:
    """Repeat an audit that was refused, and return its reason as a note.

    The study kept only NaN, and not the error. `model` is that of one seed, so if its audit passes,
    another seed's was refused.
    """
    try:
        _audit_of(model, data)
    except CbmlibError as error:
        return [f"Leakage was not measured on the test rows: {error}"]
    return ["Leakage was not measured on the test rows: the audit refused some seeds' models."]


@dataclass
class Comparison:
    """A finished comparison, as text, as a table and as a page."""

    data: TableData
    results: Results
    settings: dict[str, Settings]  # what the search chose for each model
    notes: list[str]

    def table(self) -> pd.DataFrame:
        """Return a row for each model and metric, with fractions and nats."""
        rows = []
        for name in (*BASELINES, *self.settings):
            departures = self.settings[name].departures() if name in self.settings else {}
            settings = " ".join(f"{setting}={value}" for setting, value in departures.items())
            for metric, estimate in self._estimates(name).items():
                rows.append(
                    {"model": name, "metric": metric, **vars(estimate), "settings": settings}
                )
        seeds = " ".join(map(str, self.results.seeds))
        return pd.DataFrame(rows).assign(seeds=seeds, format_version=FORMAT_VERSION)

    def save(self, folder: Path) -> None:
        (folder / COMPARISON_TABLE).write_bytes(as_csv(self.table()).encode())
        title = f"{len(self.settings)} models on {self.data.name}"
        page = render_page(title, None, self.notes, self._sections())
        (folder / COMPARISON_PAGE).write_bytes(page)

    def to_text(self) -> str:
        sections = self._sections()
        notes = [textwrap.fill(note, 100) for note in self.notes]
        return "\n\n".join([textwrap.fill(sections[0].reading, 100), *map(str, sections), *notes])

    def _estimates(self, name: str) -> dict[str, Estimate]:
        """Return all that the table has on a model or a baseline, by metric.

        That is its scores, a model's leakage and each point of its intervention curve, and for
        "concepts-only" the ceiling.
        """
        estimates = self._scores(name)
        audited = self._audited_models()
        if name == "concepts-only" and audited:
            # Every audit estimates the same ceiling, so one of them stands for all.
            ends = [self._per_seed(audited[-1], f"ceiling_{end}")[0] for end in ENDS]
            estimates["leakage_ceiling"] = Estimate(*ends)
        if name in audited:
            estimates["leakage"] = self._leakage(name)
        if name in self.settings:
            for count, point in enumerate(self._curve(name)):
                estimates[point_metric(Expert(), count)] = point
        return estimates

    def _scores(self, name: str) -> dict[str, Estimate]:
        """Return the accuracies and AUCs of a model or a baseline, by metric.

        A metric that was not measured is left out. A baseline takes no interventions, so
        `trivial_metric` gives its plain accuracy for the metrics of interventions.
        """
        scores = {}
        for metric in ACCURACY | INTERVENTIONS:
            measured = trivial_metric(metric) if name in BASELINES else metric
            if sample := self.results.get(self.data.name, name, measured):
                scores[metric] = as_share(sample)
        return scores

    def _curve(self, name: str) -> list[Estimate]:
        """Return a model's accuracy after interventions on 0, 1, 2 and more concept groups."""
        return [as_share(point) for point in self.results.curve(self.data.name, name).points]

    def _per_seed(self, name: str, metric: str) -> np.ndarray:
        """Return a model's value of the metric for each seed."""
        return self.results[self.data.name, name, metric].per_seed

    def _audited_models(self) -> list[str]:
        """List the models that were audited with every seed.

        A refused audit has NaN as its finding.
        """
        findings = {name: self._per_seed(name, "audit_finding") for name in self.settings}
        return [name for name, by_seed in findings.items() if not np.isnan(by_seed).any()]

    def _leakage(self, name: str) -> Estimate:
        """Return the seeds' mean leakage, with an interval that spans all of theirs."""
        estimates, lows, highs = (self._per_seed(name, f"leakage_{end}") for end in ENDS)
        return Estimate(estimates.mean(), lows.min(), highs.max())

    def _sections(self) -> list[Section]:
        """Return the page's sections. That on leakage is left out if none was measured."""
        seeds = "1 seed" if len(self.results.seeds) == 1 else f"{len(self.results.seeds)} seeds"
        accuracy = Section(
            "Accuracy",
            f"Means over {seeds} on the test rows ({sizes_of(self.data)} rows). Each model "
            "tried the same settings, and the validation rows chose. Brackets are 95% "
            "intervals over seeds and rows, or groups if there are any.",
            ["", *ACCURACY.values()],
            self._score_rows(ACCURACY),
            self._accuracy_plot,
        )
        interventions = Section(
            "Interventions",
            "Accuracy as an expert sets one concept after another to its true value, in a "
            "random order. The intervention AUC is the mean along the curve.",
            ["", *INTERVENTIONS.values()],
            self._score_rows(INTERVENTIONS),
            self._curves_plot,
        )
        leakage = [self._leakage_section()] if self._audited_models() else []
        return [accuracy, interventions, *leakage]

    def _score_rows(self, metrics: dict[str, str]) -> list[list[str]]:
        """Return a row of text for each baseline and model: its title, then these metrics."""
        rows = []
        for name in (*BASELINES, *self.settings):
            scores = self._scores(name)
            cells = [f"{scores[metric]:.1%}" if metric in scores else "" for metric in metrics]
            rows.append([_title(name), *cells])
        return rows

    def _leakage_section(self) -> Section:
        """Return each model's leakage and its seeds' findings, with the ceiling below them."""
        leaks = {}
        findings = {}
        for name in self._audited_models():
            leaks[_title(name)] = self._leakage(name)
            places = self._per_seed(name, "audit_finding").astype(int)
            findings[_title(name)] = ", ".join(FINDINGS[place] for place in places)
        leaks[CEILING] = self._estimates("concepts-only")["leakage_ceiling"]
        return Section(
            "Leakage",
            "What a model's representation says about the label beyond the true concepts. It "
            "is 0 with no leak, and the estimate tends to be low. A bracket spans every seed's "
            "95% interval. Under a ceiling near 0, all models look free of leaks.",
            ["", "Nats", "Each seed's finding"],
            [[title, f"{leak}", findings.get(title, "")] for title, leak in leaks.items()],
            lambda: plots.estimates(leaks),
        )

    def _accuracy_plot(self) -> Any:
        """Draw each baseline's and model's accuracy with its interval."""
        names = *BASELINES, *self.settings
        accuracies = {_title(name): self._scores(name)["task_accuracy"] for name in names}
        return plots.estimates(accuracies, "accuracy")

    def _curves_plot(self) -> Any:
        """Draw each model's intervention curve, beside the baselines' accuracies."""
        baselines = {name: self._scores(name)["task_accuracy"] for name in BASELINES}
        return plots.curves({_title(name): self._curve(name) for name in self.settings}, baselines)


def _title(name: str) -> str:
    """Return what the page calls a baseline or a model, such as Independent CBM."""
    return BASELINES.get(name) or variant(name).title
