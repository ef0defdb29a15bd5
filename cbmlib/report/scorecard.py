"""The scorecard's tables. Cells are text: a mean and its 95% interval, in percent or in nats."""

import re
from collections.abc import Sequence
from dataclasses import replace

import pandas as pd

from cbmlib.data import ConceptData, keep_groups
from cbmlib.data.synthetic import noisy
from cbmlib.measures import Sample, conditional_entropy
from cbmlib.models.settings import LINT
from cbmlib.report.measurements import telling_group
from cbmlib.report.targets import (
    AFTER,
    AREA,
    BEFORE,
    CHAIN,
    CONTROL,
    OURS,
    best_rival,
    short_name,
)
from cbmlib.study import Models, Results, Study, Variant, variant
from cbmlib.study.measuring import table_name
from cbmlib.study.results import is_fraction, shown_scale

ACCURACIES = {"accuracy": BEFORE, "concept AUC": "concept_auc", "corrected": AFTER, "area": AREA}
# Each with what stands beside it: a ceiling, or Definition 5.1's right side.
INFORMATION = {
    "leakage": ("leakage", "label_entropy"),
    "sufficiency": ("corrected_leakage", "input_information"),
    "localization": ("localized_information", "group_information"),
}
BASELINES = ("majority", "concepts-only")


def datasets(study: Study) -> list[ConceptData]:
    """Return three datasets whose concepts all but fix the label, then four with room to leak."""
    scale = study.scale
    cub = scale.read("cub")
    cub = replace(cub, splits=cub.splits | {"shift": noisy(cub["test"], scale.image_size)})
    cub = scale.features(cub, study.device)
    mnist, nih = (scale.features(scale.read(name), study.device) for name in ("mnist", "nih"))
    with_room = [scale.read("dot"), scale.read("trig"), keep_groups(cub, 3), keep_groups(nih, 7)]
    return [keep_groups(cub, 7), mnist, nih, *with_room]


def sources(datasets: Sequence[ConceptData]) -> str:
    """For a figure's footer: each description once, without what its variants add to it."""
    titles = (re.sub(r", \d+ of \d+ concept groups", "", data.title) for data in datasets)
    return "; ".join(dict.fromkeys(titles))


def overview(datasets: Sequence[ConceptData]) -> pd.DataFrame:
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
    """The rate that each model chose, and the weight that its version with L_int chose."""
    chosen = trials[trials["chosen"]]
    values = chosen["setting"].str.split("=").str[1]
    recipes = chosen["model"].str.removesuffix(LINT)
    joined = values.groupby([recipes, chosen["dataset"]], sort=False).agg(", ".join)
    return joined.unstack(fill_value="", sort=False).rename_axis(None, columns="rate, weight")


def cell(sample: Sample | None, metric: str, signed: bool = False) -> str:
    if sample is None:
        return ""
    form = "{:" + "+" * signed + ("z.1f}" if is_fraction(metric) else "z.2f}")
    values = (shown_scale(metric) * value for value in (sample.mean, *sample.interval))
    return f"{form} [{form}, {form}]".format(*values)


def card(results: Results, data: ConceptData, models: Models) -> pd.DataFrame:
    """A scorecard's results on `data` as a table of text, with one row for each of `models`.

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
    found, shift = results.samples, table_name(data, "shift")
    rows = {}
    for model in map(variant, [*BASELINES, *models]):
        trivial = model.model in BASELINES
        metrics = ACCURACIES | {title: pair[trivial] for title, pair in INFORMATION.items()}
        row = {title: cell(results.get(data.name, model, m), m) for title, m in metrics.items()}
        if not trivial:
            row |= {title: row[title] or "not measured" for title in INFORMATION}
        if before := found.get((shift, model, BEFORE)):
            gain = None if trivial else found[shift, model, AFTER] - before
            row |= {"shifted": cell(before, BEFORE), "gain there": cell(gain, AFTER, signed=True)}
        rows[model.title] = row
    return pd.DataFrame(rows).T.rename_axis(columns=data.title)


def table(results: Results, dataset: str, metrics: Sequence[str], models: Models) -> pd.DataFrame:
    rows = {
        model.title: [cell(results.samples.get((dataset, model, m)), m) for m in metrics]
        for model in map(variant, [*BASELINES, *models])
    }
    titles = [m.removesuffix("_accuracy").replace("intervened", "corrected,") for m in metrics]
    return pd.DataFrame(rows, [title.replace("_", " ") for title in titles]).T


def intervals(results: Results) -> pd.DataFrame:
    """Each mean with its interval, which metrics.csv lacks. A curve's points are left out."""
    rows = [
        (dataset, model.model, model.setting, metric, sample.mean, *sample.interval)
        for (dataset, model, metric), sample in results.samples.items()
        if "_groups_" not in metric
    ]
    columns = ["dataset", "model", "setting", "metric", "mean", "low", "high"]
    return pd.DataFrame(rows, columns=columns)


def headline(results: Results, datasets: Sequence[ConceptData]) -> pd.DataFrame:
    """The first table of the page of results."""

    def row(data: ConceptData) -> dict[str, str]:
        def of(model: str | Variant, metric: str) -> str:
            return cell(results[data.name, model, metric], metric)

        rival = best_rival(results, data.name)
        return {
            "Data": short_name(data),
            "Majority": f"{100 * results[data.name, 'majority', BEFORE].mean:.1f}",
            "Black box: accuracy": of("black-box", BEFORE),
            **{
                f"{variant(model).title}: {title}": of(model, ACCURACIES[title])
                for model in (OURS, CHAIN)
                for title in ("accuracy", "area")
                if results.get(data.name, model, AREA)
            },
            "Best published model: area": f"{of(rival, AREA)}, {rival.title}",
            "Filtered black box: area": of(CONTROL, AREA),
        }

    return pd.DataFrame([row(data) for data in datasets])
