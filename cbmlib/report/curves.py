"""Accuracy as lines: against the groups intervened on, or against the number of concepts.

A line is the mean over seeds and its band the 95% interval. Markers are filled with L_int.
"""

from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from cbmlib.data import ConceptData
from cbmlib.interventions import Expert
from cbmlib.measures import Sample
from cbmlib.plotting import GREY
from cbmlib.report.figures import COLOURS, band, colour_of, marker_of
from cbmlib.study import Models, Results, Variant, variant

# The models whose task accuracy is drawn on every plot, each with its label, colour and line style.
REFERENCES = {
    "black-box": ("black box, no intervention", COLOURS["black-box"], "-."),
    "concepts-only": ("ceiling from true concepts", GREY, ":"),
    "majority": ("majority answer", GREY, "--"),
}


def interventions(
    ax: Axes, results: Results, dataset: str, models: Models, expert: Expert | None = None
) -> None:
    """Draw each model's intervention curve, with its own entry in the legend."""
    for model in map(variant, models):
        points = results.curve(dataset, model, expert).points
        _line(ax, range(len(points)), points, model, label=model.title)
    _frame_curves(ax, results, dataset)


def variants(ax: Axes, results: Results, dataset: str, models: dict[str, str | Variant]) -> None:
    """Draw the curves of one model's variants, given by legend labels that all panels can share."""
    for label, model in zip(models, map(variant, models.values()), strict=True):
        points = results.curve(dataset, model).points
        _line(ax, range(len(points)), points, model)
        legend_style = _style(model)
        legend_style.update(color=GREY, marker="o")  # the panels differ in colour and marker
        ax.plot([], [], label=label, **legend_style)
        ax.set_title(variant(model.recipe).title, fontsize=10)
    _frame_curves(ax, results, dataset)


def against_concepts(
    ax: Axes, results: Results, datasets: Sequence[ConceptData], models: Models
) -> None:
    """Draw the accuracy without interventions, on datasets that differ in their concepts alone.

    The black box reads no concepts, so the last dataset's stands for all.
    """
    counts = [len(data.concept_names) for data in datasets]

    def accuracies(model: str | Variant) -> list[Sample]:
        measured_on = [datasets[-1]] * len(datasets) if model == "black-box" else datasets
        return [results[data.name, model, "task_accuracy"] for data in measured_on]

    for model in map(variant, models):
        _line(ax, counts, accuracies(model), model, label=model.title)
    for name, (label, colour, style) in REFERENCES.items():
        means = [100 * sample.mean for sample in accuracies(name)]
        ax.plot(counts, means, style, color=colour, linewidth=1.2, label=label)
    ax.set_xscale("log")
    ax.minorticks_off()
    ticks = [f"{len(data.concept_names)}\n({len(data.concept_groups)})" for data in datasets]
    ax.set_xticks(counts, ticks)
    ax.set(xlabel="concepts (groups)", ylabel="task accuracy (%)", ylim=(-2, 102))


def _line(
    ax: Axes, x: Sequence[int], points: list[Sample], model: Variant, label: str | None = None
) -> None:
    """Draw a model's accuracies as a line in its band, with at most nine markers."""
    band(ax, x, points, markevery=1 + len(points) // 9, label=label, **_style(model))


def _style(model: Variant) -> dict[str, Any]:
    """Return how a model's line looks: dashed with changed settings, and filled with L_int."""
    return {
        "color": colour_of(model),
        "linestyle": (0, (3, 1.5)) if model.changes else "-",
        "linewidth": 1.5,
        "marker": marker_of(model),
        "markersize": 5,
        "markerfacecolor": None if model.has_lint else "white",
    }


def _frame_curves(ax: Axes, results: Results, dataset: str) -> None:
    """Add the reference lines and the axes' labels to a plot of intervention curves."""
    for name, (label, colour, style) in REFERENCES.items():
        accuracy = 100 * results[dataset, name, "task_accuracy"].mean
        ax.axhline(accuracy, color=colour, linestyle=style, linewidth=1.2, label=label, zorder=0)
    ax.xaxis.set_major_locator(MaxNLocator(8, integer=True))
    ax.set(xlabel="groups intervened on", ylabel="task accuracy (%)", ylim=(-2, 102))
    ax.label_outer()
