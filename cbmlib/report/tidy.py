"""A study's results as tidy tables, which seaborn can draw.

`model` holds a model's title, as `figures.palette` does, and `metric` the metric's name in the
results. Accuracies and AUCs are in percent. `low` and `high` are the ends of the 95% interval.

A `Sample` holds a metric's value for each seed and row. `variant` turns a model's name into an
object with its title. `shown_scale` is 100 for a metric that is shown in percent, and otherwise 1.
"""

from collections.abc import Iterator, Sequence
from itertools import product

import pandas as pd

from cbmlib.interventions import Expert
from cbmlib.measures import Sample
from cbmlib.study import Dataset, Models, Results, variant
from cbmlib.study.results import shown_scale

KEYS = ["dataset", "model", "metric"]
Datasets = Sequence[str | Dataset]  # or their names


def estimates(
    results: Results, datasets: Datasets, models: Models, metrics: Sequence[str]
) -> pd.DataFrame:
    """Return a row with `estimate`, `low` and `high` for each combination that was measured."""
    rows = [
        (dataset, model, metric, *_mean_and_interval(sample, metric))
        for dataset, model, metric, sample in _measured(results, datasets, models, metrics)
    ]
    return pd.DataFrame(rows, columns=[*KEYS, "estimate", "low", "high"])


def seeds(
    results: Results, datasets: Datasets, models: Models, metrics: Sequence[str]
) -> pd.DataFrame:
    """Return a row with the `value` of each `seed`, for each combination that was measured."""
    rows = [
        (dataset, model, metric, seed, shown_scale(metric) * value)
        for dataset, model, metric, sample in _measured(results, datasets, models, metrics)
        for seed, value in zip(results.seeds, sample.per_seed, strict=False)
    ]
    return pd.DataFrame(rows, columns=[*KEYS, "seed", "value"])


def curves(
    results: Results, dataset: str | Dataset, models: Models, expert: Expert | None = None
) -> pd.DataFrame:
    """Return each model's task accuracy after interventions on each number of concept `groups`."""
    name = _name_of(dataset)
    metric = "task_accuracy"
    rows = [
        (name, model.title, metric, groups, *_mean_and_interval(point, metric))
        for model in map(variant, models)
        for groups, point in enumerate(results.curve(name, model, expert).points)
    ]
    return pd.DataFrame(rows, columns=[*KEYS, "groups", "estimate", "low", "high"])


def _measured(
    results: Results, datasets: Datasets, models: Models, metrics: Sequence[str]
) -> Iterator[tuple[str, str, str, Sample]]:
    """Yield the dataset's name, the model's title, the metric and any sample of them."""
    for name, model, metric in product(map(_name_of, datasets), map(variant, models), metrics):
        if sample := results.get(name, model, metric):
            yield name, model.title, metric, sample


def _mean_and_interval(sample: Sample, metric: str) -> list[float]:
    """Return the mean and the two ends of its interval, in the metric's unit."""
    return [shown_scale(metric) * value for value in (sample.mean, *sample.interval)]


def _name_of(dataset: str | Dataset) -> str:
    """Return what the results call a dataset."""
    return dataset if isinstance(dataset, str) else dataset.name
