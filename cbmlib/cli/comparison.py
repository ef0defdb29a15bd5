"""Trains several models on one table, tuned alike, and measures them for a `Comparison`.

- An audit measures a model's leakage: what its representation, which is all that its head reads,
  says about the label y beyond the true concepts c, in nats. The ceiling H(y | c) is the most that
  could leak. The finding is the audit's answer in one word, from `FINDINGS`.
- A `Sample` holds a metric's values by seed and row, and `Results` holds one for each dataset,
  model and metric. An `Estimate` is a value with its 95% interval, in the order of `ENDS`.
"""

from dataclasses import astuple

import numpy as np

from cbmlib.auditing import Audit, audit, checks
from cbmlib.auditing.findings import rows_to_add
from cbmlib.auditing.performance import Skill, gains_over_guessing
from cbmlib.cli.comparison_report import SCORES, Comparison, ModelScores, Scores
from cbmlib.cli.conclusion import Leak
from cbmlib.cli.training_report import BASELINES, as_share, notes_on
from cbmlib.data import ConceptData, Split
from cbmlib.errors import CbmlibError
from cbmlib.interventions import Expert
from cbmlib.measures import Estimate, Sample
from cbmlib.models import RECIPES, ConceptModel, Settings, predict
from cbmlib.models.inference import Prediction
from cbmlib.models.settings import LINT
from cbmlib.scoring import trivial_metric
from cbmlib.study import Measure, Results, Search, Study, variant
from cbmlib.study.measuring import Metrics
from cbmlib.study.search import lint_search
from cbmlib.tables.dataset import TableData
from cbmlib.training.building import check_size, prepared
from cbmlib.training.defaults import candidates
from cbmlib.training.trainer import faults_of

# A study stores only numbers, so a finding and the reason for it are stored as their places here.
FINDINGS = ("found", "none", "inconclusive", "uninformative")
REASONS = tuple(value.reason for value in vars(checks).values() if type(value) is checks.Finding)
ENDS = ("estimate", "low", "high")
UNSETTLED = ("rows_used", "rows_needed", "leakage_at_most")  # an audit's fields, or NaN for None
AUDIT_METRICS = (
    "audit_finding",
    "audit_reason",
    *(f"leakage_{end}" for end in ENDS),
    *(f"ceiling_{end}" for end in ENDS),
    *UNSETTLED,
)


def compared(
    data: TableData, models: list[str], settings: Settings, seeds: list[int], device: str
) -> Comparison:
    """Give each model the search of `cbmlib train`, and score it. Finished runs are cached.

    A stated `lint_weight` is that of the "+lint" models. If none is named so, all are.
    """
    for name in models:
        check_size(variant(name).recipe, data)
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
    results = study.run(inputs, models, experts=[Expert()], measures=[Measure(_skill_and_audit)])

    notes = notes_on(data)
    scored = []
    for name in dict.fromkeys(models):
        chosen = study.settings(inputs, name)
        model = _model_scores(results, data, name, chosen)
        scored.append(model)
        if not model.learns_concepts:
            notes.append(f"{name} learns no concepts. Its first units stand in for them.")
        networks = study.grid.models(inputs, variant(name), chosen, seeds)
        notes += [fault for network in networks for fault in faults_of(network, inputs)]
        if model.leak is None:
            notes.append(_why_not_audited(networks[0], inputs["test"]))
    baselines = [_baseline_scores(results, data, name) for name in BASELINES]
    return Comparison(data, results.seeds, baselines, scored, list(dict.fromkeys(notes)))


def _skill_and_audit(model: ConceptModel, data: ConceptData, split: str) -> Metrics:
    """Measure by how many nats the model's log loss is below that of guessing, and audit it.

    A study calls this for each model and seed. Each of `AUDIT_METRICS` is one number, and all are
    NaN if the audit refuses the rows, as it does when they are too few.
    """
    rows = data[split]
    prediction = predict(model, rows.x)
    gains = gains_over_guessing(prediction.probabilities, rows.y)
    metrics = {"gain_over_guessing": Sample(gains, rows.groups)}
    try:
        report = _audit_of(prediction, rows)
    except CbmlibError:
        return metrics | dict.fromkeys(AUDIT_METRICS, Sample(np.array(np.nan)))
    values = [
        FINDINGS.index(report.finding),
        REASONS.index(report.reason) if report.finding == "inconclusive" else None,
        *astuple(report.leakage),
        *astuple(report.ceiling),
        *(getattr(report, field) for field in UNSETTLED),
    ]
    for metric, value in zip(AUDIT_METRICS, values, strict=True):
        metrics[metric] = Sample(np.array(value, float))
    return metrics


def _audit_of(prediction: Prediction, rows: Split) -> Audit:
    """Audit what a model's head read when it made this prediction."""
    return audit(
        rows.c,
        rows.y,
        prediction.representation,
        groups=rows.groups,
        probabilities=prediction.probabilities,
    )


def _why_not_audited(model: ConceptModel, rows: Split) -> str:
    """Ask again for an audit that was refused, and return its reason as a note.

    The study kept only NaN, and not the error. `model` is that of one seed, so if its audit passes,
    another seed's was refused.
    """
    try:
        _audit_of(predict(model, rows.x), rows)
    except CbmlibError as error:
        return f"Leakage was not measured on the test rows: {error}"
    return "Leakage was not measured on the test rows: the audit refused some seeds' models."


def _baseline_scores(results: Results, data: TableData, name: str) -> Scores:
    """Collect a baseline's scores. It takes no interventions, so its accuracy stands for those."""
    samples = {metric: results.get(data.name, name, trivial_metric(metric)) for metric in SCORES}
    measured = {metric: sample for metric, sample in samples.items() if sample}
    return Scores(name=name, title=BASELINES[name], samples=measured)


def _model_scores(results: Results, data: TableData, name: str, settings: Settings) -> ModelScores:
    """Collect all that the study measured of one model, over its seeds."""
    samples = {metric: results.get(data.name, name, metric) for metric in SCORES}
    gains = results[data.name, name, "gain_over_guessing"]
    audits = {metric: results[data.name, name, metric].per_seed for metric in AUDIT_METRICS}
    is_audited = not np.isnan(audits["audit_finding"]).any()
    return ModelScores(
        name=name,
        title=variant(name).title,
        samples={metric: sample for metric, sample in samples.items() if sample},
        settings=settings,
        learns_concepts=RECIPES[variant(name).recipe].learns_concepts,
        skill=Skill.of(gains, results.get(data.name, name, "task_auc"), data["test"].y),
        curve=[as_share(point) for point in results.curve(data.name, name).points],
        leak=_leak(audits, len(data.lines)) if is_audited else None,
        ceiling=Estimate(*(audits[f"ceiling_{end}"][0] for end in ENDS)) if is_audited else None,
    )


def _leak(audits: dict[str, np.ndarray], table_rows: int) -> Leak:
    """Return each seed's finding, and their mean leakage with an interval that spans theirs.

    `audits` holds each of `AUDIT_METRICS` by seed. If any finding is inconclusive there is no
    amount. The largest bound and the largest need for rows take its place, where every such seed
    has one.
    """
    findings = [FINDINGS[int(place)] for place in audits["audit_finding"]]
    is_open = np.array(findings) == "inconclusive"
    if not is_open.any():
        estimates, lows, highs = (audits[f"leakage_{end}"] for end in ENDS)
        amount = Estimate(estimates.mean(), lows.min(), highs.max())
        return Leak(findings, amount=amount, at_most=None, more_rows=None)
    used, needed, bound = (audits[field][is_open].max() for field in UNSETTLED)
    return Leak(
        findings,
        amount=None,
        at_most=None if np.isnan(bound) else bound,
        more_rows=rows_to_add(needed, used, table_rows) if needed > used else None,
        reason=REASONS[int(audits["audit_reason"][is_open][0])],
    )
