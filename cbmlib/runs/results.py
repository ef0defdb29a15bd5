"""Measurements by dataset, model variant and metric."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from cbmlib.errors import CbmlibError, require_known
from cbmlib.interventions import Curve, Expert
from cbmlib.measures import Sample
from cbmlib.models import RECIPES, Settings
from cbmlib.tuning import LINT

TRIVIAL = {
    "majority": "Majority",
    "no-concept": "No concept",
    "concepts-only": "True concepts",
    "chance": "Five random concepts",
}
VALIDATION_AREA = "validation_intervention_auc"


@dataclass(frozen=True)
class Variant:
    """A model, and how its settings differ from its main configuration."""

    model: str
    changes: tuple[tuple[str, Any], ...] = ()

    @property
    def recipe(self) -> str:
        return self.model.removesuffix(LINT)

    @property
    def has_lint(self) -> bool:
        return self.model.endswith(LINT)

    @property
    def awaits_weight(self) -> bool:
        """Whether validation is to choose its weight of L_int."""
        return self.has_lint and "lint_weight" not in dict(self.changes)

    @property
    def setting(self) -> str:
        return ",".join(f"{name}={_short(value)}" for name, value in self.changes)

    @property
    def title(self) -> str:
        name = TRIVIAL.get(self.model) or RECIPES[self.recipe].title + " + L_int" * self.has_lint
        return f"{name}, {self.setting.replace(',', ', ')}" if self.changes else name


def variant(model: str | Variant, **changes: Any) -> Variant:
    """A model with other settings, to give to a study wherever it takes a model's name.

    Parameters
    ----------
    model : str or Variant
        A name in `RECIPES`. With "+lint" after it, the model is trained with the weight of L_int
        that validation chooses, unless one is given.
    **changes
        Settings, by keyword.

    Examples
    --------
    >>> variant("static-cem-bl", beta_cib=0).title
    'StaticCEM+BL, beta_cib=0'
    """
    base = model if isinstance(model, Variant) else Variant(model)
    with_lint = isinstance(base.model, str) and base.has_lint
    if with_lint:
        require_known("model", base.recipe, RECIPES)
    else:
        require_known("model", base.model, [*RECIPES, *TRIVIAL])
    checked = Settings(**changes)
    merged = dict(base.changes) | {name: getattr(checked, name) for name in changes}
    if "lint_weight" in merged:
        with_lint = merged["lint_weight"] > 0
        if not with_lint:
            del merged["lint_weight"]
    return Variant(base.recipe + LINT * with_lint, tuple(sorted(merged.items())))


def area_metric(expert: Expert) -> str:
    return f"{_prefix(expert)}intervention_auc"


def point_metric(expert: Expert, groups: int) -> str:
    return f"{_prefix(expert)}after_{groups}_groups_accuracy"


def _prefix(expert: Expert) -> str:
    order = "" if expert.order == "random" else f"{expert.order}_"
    errors = f"wrong_{expert.error_rate:g}_" if expert.error_rate else ""
    return (
        order + errors + ("" if expert.repeats == Expert.repeats else f"{expert.repeats}_repeats_")
    )


def _short(value: object) -> str:
    return str(value).removesuffix(".0")


@dataclass
class Results:
    """A study's measurements. `results[dataset, model, metric]` is a `Sample`.

    Two estimators measure `leakage`. That name gives the latest, and a fourth key, "predictor" or
    "nested", asks for one of them.
    """

    seeds: list[int]
    samples: dict[tuple[str, Variant, str], Sample] = field(default_factory=dict, repr=False)
    descriptions: dict[str, str] = field(default_factory=dict)  # by dataset
    by_estimator: dict[tuple[str, Variant, str], dict[str, Sample]] = field(
        default_factory=dict, repr=False
    )

    def __getitem__(self, key: tuple[Any, ...]) -> Sample:
        dataset, model, metric, *estimator = key
        if not isinstance(dataset, str):
            raise CbmlibError("Results go by the dataset's name. Give data.name.")
        if sample := self.get(dataset, model, metric, *estimator):
            return sample
        raise CbmlibError(f"{metric} of {variant(model).title} on {dataset} was not measured.")

    def __setitem__(self, key: tuple[Any, ...], sample: Sample) -> None:
        dataset, model, metric, *estimator = key
        self.samples[dataset, variant(model), metric] = sample
        if any(estimator) or (dataset, variant(model), metric) in self.by_estimator:
            own = self.by_estimator.setdefault((dataset, variant(model), metric), {})
            own["".join(estimator)] = sample

    def update(self, samples: Mapping[Any, Sample]) -> None:
        for key, sample in samples.items():
            self[key] = sample

    def get(
        self, dataset: str, model: str | Variant, metric: str, estimator: str = ""
    ) -> Sample | None:
        place = dataset, variant(model), metric
        return (
            self.by_estimator.get(place, {}).get(estimator)
            if estimator
            else self.samples.get(place)
        )

    def curve(self, dataset: str, model: str | Variant, expert: Expert | None = None) -> Curve:
        expert = expert or Expert()
        points = [self[dataset, model, point_metric(expert, 0)]]
        while point := self.samples.get(
            (dataset, variant(model), point_metric(expert, len(points)))
        ):
            points.append(point)
        return Curve(points)

    def summary(
        self, dataset: str, metrics: Sequence[str], models: Sequence[str | Variant] | None = None
    ) -> pd.DataFrame:
        """Means with 95% intervals, as text. The trivial baselines come first."""
        measured = dict.fromkeys(model for name, model, _ in self.samples if name == dataset)
        wanted = measured if models is None else [*map(variant, [*TRIVIAL, *models])]
        rows = {
            model.title: [self.cell(dataset, model, metric) for metric in metrics]
            for model in wanted
        }
        shown = {title: cells for title, cells in rows.items() if any(cells)}
        table = pd.DataFrame(list(shown.values()), index=list(shown), columns=list(metrics))
        return table.rename_axis(columns=self.descriptions[dataset])

    def differences(
        self, dataset: str, metrics: Sequence[str], pairs: Mapping[Any, str | Variant]
    ) -> pd.DataFrame:
        """Each model minus its partner in `pairs`, in points, with paired 95% intervals."""
        rows = {
            variant(model).title: [
                _points(self[dataset, model, metric] - self[dataset, partner, metric])
                for metric in metrics
            ]
            for model, partner in pairs.items()
        }
        table = pd.DataFrame(rows, index=list(metrics)).T
        return table.rename_axis(columns=self.descriptions[dataset])

    def gains(self, dataset: str, models: Sequence[str | Variant]) -> pd.DataFrame:
        """Task accuracy, and the points that intervening on every concept adds to it."""
        rows = {}
        for model in map(variant, models):
            before, after = (self[dataset, model, f"{m}_accuracy"] for m in ("task", "intervened"))
            rows[model.title] = [
                self.cell(dataset, model, "task_accuracy"),
                _points(after - before),
            ]
        table = pd.DataFrame(rows, index=["task_accuracy", "gain from corrections"]).T
        return table.rename_axis(columns=self.descriptions[dataset])

    def cell(self, dataset: str, model: str | Variant, metric: str) -> str:
        """A mean with its 95% interval as text, or nothing if it was not measured."""
        sample = self.get(dataset, model, metric)
        return as_text(sample, metric) if sample else ""

    def table(self) -> pd.DataFrame:
        """One row per measured seed. A trivial baseline has none, and repeats its value."""
        rows = []
        for (dataset, model, metric), latest in self.samples.items():
            run, data = (dataset, model.model, model.setting), self.descriptions[dataset]
            estimates = self.by_estimator.get((dataset, model, metric), {"": latest})
            for estimator, sample in estimates.items():
                by_seed = zip(self.seeds, _by_seed(sample, len(self.seeds)), strict=False)
                rows += [(*run, seed, metric, value, data, estimator) for seed, value in by_seed]
        columns = ["dataset", "model", "setting", "seed", "metric", "value", "data", "estimator"]
        return pd.DataFrame(rows, columns=columns)


def as_text(sample: Sample, metric: str) -> str:
    form = "{:.1%} [{:.1%}, {:.1%}]" if is_fraction(metric) else "{:z.3f} [{:z.3f}, {:z.3f}]"
    return form.format(sample.mean, *sample.interval)


def _by_seed(sample: Sample, seeds: int) -> list[float]:
    values = sample.per_seed.tolist()
    return values * seeds if len(values) == 1 else values


def _points(gap: Sample) -> str:
    """A difference of fractions, with its 95% interval."""
    return "{:+z.1f} [{:+z.1f}, {:+z.1f}]".format(*(100 * x for x in (gap.mean, *gap.interval)))


def is_fraction(metric: str) -> bool:
    """Accuracies, AUCs and shares, which are shown as percentages."""
    return metric.endswith(("accuracy", "auc", "share"))


def factor(metric: str) -> int:
    """From a stored value to the one that is shown."""
    return 100 if is_fraction(metric) else 1
