"""The scorecard's tables. Cells are text: a mean and its 95% interval, in percent or in nats."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

import pandas as pd

from cbmlib.data import ConceptData, keep_groups
from cbmlib.data.synthetic import noisy
from cbmlib.measures import Estimate, Sample, conditional_entropy
from cbmlib.models.settings import LINT
from cbmlib.report.measurements import telling_group
from cbmlib.study import Models, Results, Study, Variant, variant
from cbmlib.study.measuring import table_name
from cbmlib.study.results import is_fraction, shown_scale

OUR_MODELS = ("benign-cem", "chain-cbm")
CONTROL = "filtered-black-box"
BASELINES = ("majority", "concepts-only")
# A card's columns, by their titles.
ACCURACIES = {
    "accuracy": "task_accuracy",
    "concept AUC": "concept_auc",
    "corrected": "intervened_accuracy",
    "area": "intervention_auc",
}
INFORMATION = {
    "leakage": "leakage",
    "sufficiency": "corrected_leakage",
    "localization": "localized_information",
}
# What a baseline's row holds there: the ceiling, and the right sides of Definition 5.1.
INFORMATION_REFERENCES = {
    "leakage": "label_entropy",
    "sufficiency": "input_information",
    "localization": "group_information",
}
SHORT_NAMES = {
    "cub-incomplete": "CUB-Incomplete",
    "mnist": "MNIST",
    "nih": "NIH",
    "dot": "Dot",
    "trig": "Trig",
    "cub-3-groups": "CUB, 3 groups",
    "nih-7-groups": "NIH, 7 findings",
    "cebab": "CEBaB",
}


def datasets(study: Study) -> list[ConceptData]:
    """Return three datasets whose concepts all but fix the label, then four with room to leak."""
    scale = study.scale
    cub = scale.read("cub")
    cub = replace(cub, splits=cub.splits | {"shift": noisy(cub["test"], scale.image_size)})
    cub = scale.features(cub, study.device)
    mnist, nih = (scale.features(scale.read(name), study.device) for name in ("mnist", "nih"))
    with_room = [scale.read("dot"), scale.read("trig"), keep_groups(cub, 3), keep_groups(nih, 7)]
    return [keep_groups(cub, 7), mnist, nih, *with_room]


def short_name(data: ConceptData) -> str:
    """Return what a table's row or a panel's title calls the dataset."""
    return SHORT_NAMES.get(data.name, data.name)


def sources(datasets: Sequence[ConceptData]) -> str:
    """Return the datasets' titles for a figure's footer, once each and without the groups kept."""
    titles = (re.sub(r", \d+ of \d+ concept groups", "", data.title) for data in datasets)
    return "; ".join(dict.fromkeys(titles))


def overview(datasets: Sequence[ConceptData]) -> pd.DataFrame:
    """Return a table of each dataset's size, and of the room that its concepts leave to leak."""
    rows = {
        short_name(data): {
            "concepts": len(data.concept_names),
            "classes": len(data.class_names),
            "training rows": len(data["train"]),
            "test rows": len(data["test"]),
            "H(y | c), nats": f"{conditional_entropy(data['test'].y, data['test'].states):.3f}",
            "group for localization": telling_group(data),
        }
        for data in datasets
    }
    return pd.DataFrame(rows).T


def choices(trials: pd.DataFrame) -> pd.DataFrame:
    """Return a table of the rate that each model chose, and the weight that it chose for L_int."""
    chosen = trials[trials["chosen"]]
    values = chosen["setting"].str.split("=").str[1]
    recipes = chosen["model"].str.removesuffix(LINT)
    joined = values.groupby([recipes, chosen["dataset"]], sort=False).agg(", ".join)
    return joined.unstack(fill_value="", sort=False).rename_axis(None, columns="rate, weight")


def cell(sample: Sample | None, metric: str, sign: str = "") -> str:
    """Return a mean and its interval as text, or nothing for no sample. `sign` may be "+"."""
    if sample is None:
        return ""
    digits = 1 if is_fraction(metric) else 2
    return f"{Estimate.of(sample).scaled(shown_scale(metric)):{sign}z.{digits}f}"


def cells(
    results: Results, dataset: str, model: Variant, columns: Mapping[str, str]
) -> dict[str, str]:
    """Return a model's row of a table, whose `columns` map each title to a metric."""
    return {
        title: cell(results.get(dataset, model, metric), metric)
        for title, metric in columns.items()
    }


def card(results: Results, data: ConceptData, models: Models) -> pd.DataFrame:
    """Return a scorecard's results on `data` as a table of text, with a row for each of `models`.

    In the row of the true concepts, each measure of information is what it is read against.

    Examples
    --------
    >>> from cbmlib.data import load
    >>> from cbmlib.models import Settings
    >>> from cbmlib.scorecard import Scorecard
    >>> study = Scorecard("example", Settings(epochs=1), seeds=1, jobs=1)
    >>> xor = load("xor")
    >>> list(card(study.compare(xor, ["cem"]), xor, ["cem"]).index)
    ['Majority', 'True concepts', 'CEM']
    """
    shift = table_name(data, "shift")
    rows = {}
    for model in map(variant, [*BASELINES, *models]):
        is_baseline = model.model in BASELINES
        if is_baseline:
            row = cells(results, data.name, model, ACCURACIES | INFORMATION_REFERENCES)
        else:
            row = cells(results, data.name, model, ACCURACIES | INFORMATION)
            row |= {title: "not measured" for title in INFORMATION if not row[title]}
        if before := results.get(shift, model, "task_accuracy"):
            gain = None if is_baseline else results[shift, model, "intervened_accuracy"] - before
            row["shifted"] = cell(before, "task_accuracy")
            row["gain there"] = cell(gain, "task_accuracy", sign="+")
        rows[model.title] = row
    return pd.DataFrame(rows).T.rename_axis(columns=data.title)


def table(results: Results, dataset: str, metrics: Sequence[str], models: Models) -> pd.DataFrame:
    """Return a table of these accuracies as text, under short titles, with the baselines first."""
    columns = {}
    for metric in metrics:
        title = metric.removesuffix("_accuracy").replace("intervened", "corrected,")
        columns[title.replace("_", " ")] = metric
    rows = {
        model.title: cells(results, dataset, model, columns)
        for model in map(variant, [*BASELINES, *models])
    }
    return pd.DataFrame(rows).T


def intervals(results: Results) -> pd.DataFrame:
    """Return each mean with its interval, which metrics.csv lacks, but for a curve's points."""
    rows = [
        (dataset, model.model, model.setting, metric, sample.mean, *sample.interval)
        for (dataset, model, metric), sample in results.samples.items()
        if "_groups_" not in metric
    ]
    columns = ["dataset", "model", "setting", "metric", "mean", "low", "high"]
    return pd.DataFrame(rows, columns=columns)


def best_rival(results: Results, dataset: str) -> Variant:
    """Return the published model with the largest intervention AUC on the test rows."""
    aucs = {
        model: sample.mean
        for (name, model, metric), sample in results.samples.items()
        if (name, metric) == (dataset, "intervention_auc")
        and model.recipe not in (*OUR_MODELS, CONTROL)
        and not model.changes
    }
    return max(aucs, key=lambda model: aucs[model])


def headline(results: Results, datasets: Sequence[ConceptData]) -> pd.DataFrame:
    """Return the first table of the page of results, with a row for each dataset."""
    return pd.DataFrame([_headline_row(results, data) for data in datasets])


def _headline_row(results: Results, data: ConceptData) -> dict[str, str]:
    """Set our models beside the black box, the best published model and the control, as text."""

    def text(model: str | Variant, metric: str) -> str:
        return cell(results[data.name, model, metric], metric)

    row = {
        "Data": short_name(data),
        "Majority": f"{100 * results[data.name, 'majority', 'task_accuracy'].mean:.1f}",
        "Black box: accuracy": text("black-box", "task_accuracy"),
    }
    for model in map(variant, OUR_MODELS):
        if results.get(data.name, model, "intervention_auc"):
            row[f"{model.title}: accuracy"] = text(model, "task_accuracy")
            row[f"{model.title}: area"] = text(model, "intervention_auc")
    rival = best_rival(results, data.name)
    row["Best published model: area"] = f"{text(rival, 'intervention_auc')}, {rival.title}"
    row["Filtered black box: area"] = text(CONTROL, "intervention_auc")
    return row
