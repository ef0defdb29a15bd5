"""Accuracy as lines: against the groups intervened on, or against the number of concepts.

A line is the mean over seeds and its band the 95% interval. Markers are filled with L_int.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from cbmlib.data import ConceptData
from cbmlib.interventions import Expert
from cbmlib.measures import Sample
from cbmlib.report.figures import COLOURS, GREY, colour_of, marker_of
from cbmlib.study import Models, Results, Variant, variant

# Their task accuracy is drawn on every plot.
REFERENCES = {
    "black-box": ("black box, no intervention", COLOURS["black-box"], "-."),
    "concepts-only": ("ceiling from true concepts", GREY, ":"),
    "majority": ("majority answer", GREY, "--"),
}


def interventions(
    ax: Axes, results: Results, dataset: str, models: Models, expert: Expert | None = None
) -> None:
    """One curve per model, each with its own entry in the legend."""
    for model in map(variant, models):
        points = results.curve(dataset, model, expert).points
        _line(ax, range(len(points)), points, model, label=model.title)
    _finish(ax, results, dataset)


def variants(ax: Axes, results: Results, dataset: str, models: dict[str, str | Variant]) -> None:
    """The curves of one model's variants, by legend labels that all panels can share."""
    for label, given in models.items():
        model = variant(given)
        points = results.curve(dataset, model).points
        _line(ax, range(len(points)), points, model)
        neutral = _style(model)
        neutral.update(color=GREY, marker="o")
        ax.plot([], [], label=label, **neutral)
        ax.set_title(variant(model.recipe).title, fontsize=10)
    _finish(ax, results, dataset)


def against_concepts(
    ax: Axes, results: Results, datasets: Sequence[ConceptData], models: Models
) -> None:
    """Accuracy without interventions, on datasets that differ in their concepts alone.

    The black box reads no concepts, so the last dataset's stands for all.
    """
    counts = [len(data.concept_names) for data in datasets]

    def accuracies(model: str | Variant) -> list[Sample]:
        used = [datasets[-1]] * len(datasets) if model == "black-box" else datasets
        return [results[data.name, model, "task_accuracy"] for data in used]

    for model in map(variant, models):
        _line(ax, counts, accuracies(model), model, label=model.title)
    for name, (label, colour, style) in REFERENCES.items():
        means = [100 * sample.mean for sample in accuracies(name)]
        ax.plot(counts, means, style, color=colour, linewidth=1.2, label=label)
    ax.set_xscale("log")
    ax.minorticks_off()
    ax.set_xticks(
        counts, [f"{k}\n({len(d.concept_groups)})" for k, d in zip(counts, datasets, strict=True)]
    )
    ax.set(xlabel="concepts (groups)", ylabel="task accuracy (%)", ylim=(-2, 102))


def _line(ax: Axes, x: Sequence[int], points: list[Sample], model: Variant, **label: Any) -> None:
    low, high = 100 * np.transpose([point.interval for point in points])
    ax.fill_between(x, low, high, color=colour_of(model), alpha=0.15, linewidth=0)
    every = 1 + len(points) // 9
    ax.plot(x, [100 * point.mean for point in points], markevery=every, **_style(model), **label)


def _style(model: Variant) -> dict[str, Any]:
    return {
        "color": colour_of(model),
        "linestyle": (0, (3, 1.5)) if model.changes else "-",
        "linewidth": 1.5,
        "marker": marker_of(model),
        "markersize": 5,
        "markerfacecolor": None if model.has_lint else "white",
    }


def _finish(ax: Axes, results: Results, dataset: str) -> None:
    for name, (label, colour, style) in REFERENCES.items():
        accuracy = 100 * results[dataset, name, "task_accuracy"].mean
        ax.axhline(accuracy, color=colour, linestyle=style, linewidth=1.2, label=label, zorder=0)
    ax.xaxis.set_major_locator(MaxNLocator(8, integer=True))
    ax.set(xlabel="groups intervened on", ylabel="task accuracy (%)", ylim=(-2, 102))
    ax.label_outer()
