"""A study's measurements, by dataset, model and metric, and their tables."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import pandas as pd

from cbmlib.errors import CbmlibError
from cbmlib.interventions import Curve, Expert
from cbmlib.measures import Estimate, Sample
from cbmlib.study.measuring import point_metric
from cbmlib.study.variants import TRIVIAL, Models, Variant, variant

Key = tuple[str, str | Variant, str]  # a dataset's name, a model and a metric


@dataclass
class Results:
    """A study's measurements. `results[dataset, model, metric]` is a `Sample`."""

    seeds: list[int]
    samples: dict[tuple[str, Variant, str], Sample] = field(default_factory=dict, repr=False)
    descriptions: dict[str, str] = field(default_factory=dict)  # by dataset
    # The estimator behind each sample of `leakage`, since two of them can measure it.
    estimators: dict[tuple[str, Variant, str], str] = field(default_factory=dict, repr=False)

    def __getitem__(self, key: Key) -> Sample:
        dataset, model, metric = key
        if not isinstance(dataset, str):
            raise CbmlibError("Results go by the dataset's name. Give data.name.")
        if sample := self.get(dataset, model, metric):
            return sample
        raise CbmlibError(f"{metric} of {variant(model).title} on {dataset} was not measured.")

    def __setitem__(self, key: Key, sample: Sample) -> None:
        self.add(key, sample)

    def add(self, key: Key, sample: Sample, estimator: str = "") -> None:
        """Enter a sample. It replaces an earlier one, but never that of another estimator."""
        dataset, model, metric = key
        place = dataset, variant(model), metric
        if self.estimators.get(place, estimator) != estimator:
            raise CbmlibError(
                f"This study has {metric} by the {self.estimators[place]} estimator. Measure it by "
                "another in a study of its own."
            )
        self.samples[place] = sample
        if estimator:
            self.estimators[place] = estimator

    def get(self, dataset: str, model: str | Variant, metric: str) -> Sample | None:
        """Return the sample, or None if it was not measured."""
        return self.samples.get((dataset, variant(model), metric))

    def curve(self, dataset: str, model: str | Variant, expert: Expert | None = None) -> Curve:
        """Put a model's intervention curve together from its points."""
        expert = expert or Expert()
        points = [self[dataset, model, point_metric(expert, 0)]]
        while next_point := self.get(dataset, model, point_metric(expert, len(points))):
            points.append(next_point)
        return Curve(points)

    def cell(self, dataset: str, model: str | Variant, metric: str) -> str:
        """Return a mean with its 95% interval as text, or nothing if it was not measured."""
        sample = self.get(dataset, model, metric)
        return as_text(sample, metric) if sample else ""

    def summary(
        self, dataset: str, metrics: Sequence[str], models: Models | None = None
    ) -> pd.DataFrame:
        """Return a table of means and 95% intervals, as text. The trivial baselines come first."""
        if models is None:
            variants = [model for name, model, _ in self.samples if name == dataset]
        else:
            variants = [variant(model) for model in (*TRIVIAL, *models)]
        rows = {
            model.title: [self.cell(dataset, model, metric) for metric in metrics]
            for model in dict.fromkeys(variants)
        }
        return self._titled(
            dataset, metrics, {title: row for title, row in rows.items() if any(row)}
        )

    def differences(
        self, dataset: str, metrics: Sequence[str], partners: Mapping[str | Variant, str | Variant]
    ) -> pd.DataFrame:
        """Return a table of each model minus its partner, in points, with paired 95% intervals."""
        rows = {}
        for model, partner in partners.items():
            gaps = [self[dataset, model, name] - self[dataset, partner, name] for name in metrics]
            rows[variant(model).title] = [f"{Estimate.of(gap).scaled(100):+z.1f}" for gap in gaps]
        return self._titled(dataset, metrics, rows)

    def table(self) -> pd.DataFrame:
        """Return a row for each measured seed. A trivial baseline repeats its value for all."""
        rows = []
        for key, sample in self.samples.items():
            dataset, model, metric = key
            values = sample.per_seed.tolist()
            if len(values) == 1 and model.model in TRIVIAL:
                values *= len(self.seeds)
            run = dataset, model.model, model.setting
            estimator = self.estimators.get(key, "")
            for seed, value in zip(self.seeds, values, strict=False):
                rows.append((*run, seed, metric, value, self.descriptions[dataset], estimator))
        columns = ["dataset", "model", "setting", "seed", "metric", "value", "data", "estimator"]
        return pd.DataFrame(rows, columns=columns)

    def _titled(
        self, dataset: str, metrics: Sequence[str], rows: dict[str, list[str]]
    ) -> pd.DataFrame:
        """Return the rows as a table with a column for each metric, under the dataset's title.

        `rows` maps each row's label to its cells. The title is stored as the name of the columns,
        which a notebook shows as the caption.
        """
        table = pd.DataFrame(list(rows.values()), index=list(rows), columns=list(metrics))
        return table.rename_axis(columns=self.descriptions[dataset])


def as_text(sample: Sample, metric: str) -> str:
    """Return the mean and its interval, in percent or with three decimals."""
    return f"{sample:.1%}" if is_fraction(metric) else f"{sample:z.3f}"


def is_fraction(metric: str) -> bool:
    """Say whether the metric is an accuracy, an AUC or a share, which is shown in percent."""
    return metric.endswith(("accuracy", "auc", "share"))


def shown_scale(metric: str) -> int:
    """Return the number by which a stored value is multiplied to be shown."""
    return 100 if is_fraction(metric) else 1
