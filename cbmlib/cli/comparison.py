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
- A model's `Skill` says whether its log loss beats that of guessing by the classes' frequencies.
"""

from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from cbmlib.auditing import Audit, audit, plots
from cbmlib.auditing.findings import rows_to_add, wrapped
from cbmlib.auditing.page import render_page
from cbmlib.auditing.performance import Skill, gains_over_guessing
from cbmlib.auditing.sections import Section
from cbmlib.cli.conclusion import RANKED, Leak, Ranking, Remark, conclusion_of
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
UNSETTLED = ("rows_used", "rows_needed", "leakage_at_most")  # an audit's fields, or NaN for None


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
    measures = [Measure(_audited), Measure(_against_guessing)]
    results = study.run(inputs, models, experts=[Expert()], measures=measures)

    notes = notes_on(data)
    reasons = {}
    chosen = {name: study.settings(inputs, name) for name in models}
    for name in models:
        if not RECIPES[variant(name).recipe].learns_concepts:
            notes.append(f"{name} learns no concepts. Its first units stand in for them.")
        networks = study.grid.models(inputs, variant(name), chosen[name], seeds)
        notes += [fault for network in networks for fault in faults_of(network, inputs)]
        findings = results[data.name, name, "audit_finding"].per_seed
        is_open = findings == FINDINGS.index("inconclusive")
        if np.isnan(findings).any():
            notes += _why_not_audited(networks[0], inputs)
        elif is_open.any():  # the study kept only numbers, so that audit is repeated
            reasons[name] = _audit_of(networks[is_open.argmax()], inputs).reason
    return Comparison(data, results, chosen, list(dict.fromkeys(notes)), reasons)


def _against_guessing(model: ConceptModel, data: ConceptData, split: str) -> Metrics:
    """Measure by how many nats the model's log loss is below that of guessing."""
    rows = data[split]
    gains = gains_over_guessing(predict(model, rows.x).probabilities, rows.y)
    return {"gain_over_guessing": Sample(gains, rows.groups)}


def _audit_of(model: ConceptModel, data: ConceptData) -> Audit:
    """Audit what the model's head reads on the test rows.

    Test rows that share an entry in `groups`, such as a patient's, are not taken as independent.
    """
    test = data["test"]
    prediction = predict(model, test.x)
    return audit(
        test.c,
        test.y,
        prediction.representation,
        groups=test.groups,
        probabilities=prediction.probabilities,
    )


def _audited(model: ConceptModel, data: ConceptData, split: str) -> Metrics:
    """Measure an audit's finding, and its leakage and ceiling with their intervals.

    A study calls this for each model and seed, and passes the `split`, which is always "test" here.
    Each metric is one number, so an interval's ends are metrics of their own. All are NaN if the
    audit refuses the test rows, as it does when they are too few.
    """
    names = ["audit_finding", *(f"{name}_{end}" for name in ("leakage", "ceiling") for end in ENDS)]
    names += UNSETTLED
    try:
        report = _audit_of(model, data)
    except CbmlibError:
        return dict.fromkeys(names, Sample(np.array(np.nan)))
    values = [FINDINGS.index(report.finding), *astuple(report.leakage), *astuple(report.ceiling)]
    values += [getattr(report, name) for name in UNSETTLED]
    return {name: Sample(np.array(value, float)) for name, value in zip(names, values, strict=True)}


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
    reasons: dict[str, str]  # why a model's audit was inconclusive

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
        title = f"Models compared on {self.data.name}"
        page = render_page(title, None, self.notes, self._sections(), conclusion=self.conclusion())
        (folder / COMPARISON_PAGE).write_bytes(page)

    def to_text(self) -> str:
        conclusion = "\n".join(wrapped(f"- {remark}", "  ") for remark in self.conclusion())
        tables = map(str, self._sections())
        return "\n\n".join([conclusion, wrapped(self._scope()), *tables, *map(wrapped, self.notes)])

    def conclusion(self) -> list[Remark]:
        """Return what the comparison comes to, in plain sentences."""
        skills = {_title(name): self._skill(name) for name in self.settings}
        leaks = {_title(name): self._leak(name) for name in self._audited_models()}
        return conclusion_of(skills, self._rankings(), self._corrections(), leaks)

    def _corrections(self) -> dict[str, Estimate]:
        """Return what correcting all its concepts adds to each model's accuracy, if it has any."""
        gains = {}
        for name in self.settings:
            before = self._sample(name, "task_accuracy")
            after = self._sample(name, "intervened_accuracy")
            if before and after and RECIPES[variant(name).recipe].learns_concepts:
                gains[_title(name)] = Estimate.of(after - before)
        return gains

    def _skill(self, name: str) -> Skill:
        """Return how a model compares with guessing, over all its seeds."""
        gains = self.results[self.data.name, name, "gain_over_guessing"]
        auc = self.results.get(self.data.name, name, "task_auc")
        return Skill.of(gains, auc, self.data["test"].y)

    def _rankings(self) -> dict[str, Ranking]:
        """Rank the models and baselines by each score that a model which beats guessing can lead.

        A model that learns no concepts is not ranked by its interventions.
        """
        skilled = [name for name in self.settings if self._skill(name).beats_guessing == "yes"]
        rankings = {}
        for metric in RANKED:
            models = list(self.settings)
            if metric in INTERVENTIONS:
                models = [name for name in models if RECIPES[variant(name).recipe].learns_concepts]
            if contenders := [_title(name) for name in models if name in skilled]:
                scores = {
                    _title(name): self._sample(name, metric) for name in (*models, *BASELINES)
                }
                measured = {title: score for title, score in scores.items() if score}
                rankings[metric] = Ranking.of(measured, contenders)
        return rankings

    def _estimates(self, name: str) -> dict[str, Estimate]:
        """Return all that the table has on a model or a baseline, by metric.

        That is its scores, and for "concepts-only" the ceiling. A model adds its gain over
        guessing, each point of its intervention curve, and its leakage unless that is unsettled.
        """
        estimates = self._scores(name)
        audited = self._audited_models()
        if name == "concepts-only" and audited:
            # Every audit estimates the same ceiling, so one of them stands for all.
            ends = [self._per_seed(audited[-1], f"ceiling_{end}")[0] for end in ENDS]
            estimates["leakage_ceiling"] = Estimate(*ends)
        if name in audited and (amount := self._leak(name).amount):
            estimates["leakage"] = amount
        if name in self.settings:
            estimates["gain_over_guessing"] = self._skill(name).gain
            for count, point in enumerate(self._curve(name)):
                estimates[point_metric(Expert(), count)] = point
        return estimates

    def _scores(self, name: str) -> dict[str, Estimate]:
        """Return the accuracies and AUCs that were measured of a model or a baseline, by metric."""
        samples = {metric: self._sample(name, metric) for metric in ACCURACY | INTERVENTIONS}
        return {metric: as_share(sample) for metric, sample in samples.items() if sample}

    def _sample(self, name: str, metric: str) -> Sample | None:
        """Return a model's or a baseline's score, or None if it was not measured.

        A baseline takes no interventions, so `trivial_metric` gives its plain accuracy for the
        metrics of interventions.
        """
        measured = trivial_metric(metric) if name in BASELINES else metric
        return self.results.get(self.data.name, name, measured)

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

    def _leak(self, name: str) -> Leak:
        """Return each seed's finding, and their mean leakage with an interval that spans theirs.

        If any is inconclusive there is no amount. The largest bound and the largest need for rows
        take its place, where every such seed has one.
        """
        findings = [FINDINGS[int(place)] for place in self._per_seed(name, "audit_finding")]
        is_open = np.array(findings) == "inconclusive"
        if not is_open.any():
            estimates, lows, highs = (self._per_seed(name, f"leakage_{end}") for end in ENDS)
            amount = Estimate(estimates.mean(), lows.min(), highs.max())
            return Leak(findings, amount=amount, at_most=None, more_rows=None)
        used, needed, bound = (self._per_seed(name, field)[is_open].max() for field in UNSETTLED)
        return Leak(
            findings,
            amount=None,
            at_most=None if np.isnan(bound) else bound,
            more_rows=rows_to_add(needed, used, len(self.data.lines)) if needed > used else None,
            reason=self.reasons[name],
        )

    def _scope(self) -> str:
        """Return the sentences that say how the scores were measured."""
        seeds = "1 seed" if len(self.results.seeds) == 1 else f"{len(self.results.seeds)} seeds"
        return (
            f"Means over {seeds} on the test rows ({sizes_of(self.data)} rows). Each model "
            "tried the same settings, and the validation rows chose. Brackets are 95% "
            "intervals over seeds and rows, or groups if there are any."
        )

    def _sections(self) -> list[Section]:
        """Return the page's sections, but for those that have nothing to show."""
        accuracy = Section(
            "Accuracy",
            self._scope(),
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
        rankings = self._rankings()
        differences = [self._differences_section(rankings)] if rankings else []
        return [*differences, accuracy, interventions, *leakage]

    def _differences_section(self, rankings: dict[str, Ranking]) -> Section:
        """Return each model's and baseline's scores less those of the leaders, in points."""
        points = {
            metric: {title: gap.scaled(100) for title, gap in ranking.differences.items()}
            for metric, ranking in rankings.items()
        }

        def cell(title: str, metric: str) -> str:
            if title in points[metric]:
                return f"{points[metric][title]:+z.1f}"
            return "the leader" if title == rankings[metric].leader else ""

        titles = [_title(name) for name in (*self.settings, *BASELINES)]
        unit = f"points of accuracy, against {rankings['task_accuracy'].leader}"
        return Section(
            "Paired differences",
            "Each score less that of the leading model, in percentage points, on the same rows and "
            "seeds. A difference is clear if its 95% interval leaves out 0. The leader was picked "
            "on these rows, so a narrow lead may be luck.",
            ["", *((ACCURACY | INTERVENTIONS)[metric] for metric in rankings)],
            [[title, *(cell(title, metric) for metric in rankings)] for title in titles],
            lambda: plots.estimates(points["task_accuracy"], unit),
        )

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
        amounts = {}
        rows = []
        for name in self._audited_models():
            leak = self._leak(name)
            cell = "not settled" if leak.at_most is None else f"at most {leak.at_most:.2f}"
            if leak.amount:
                amounts[_title(name)] = leak.amount
                cell = f"{leak.amount}"
            rows.append([_title(name), cell, ", ".join(leak.findings)])
        ceiling = self._estimates("concepts-only")["leakage_ceiling"]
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
