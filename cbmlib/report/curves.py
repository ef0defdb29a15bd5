"""Intervention curves. A line is the mean over seeds, and its band the 95% interval."""

from collections.abc import Mapping

import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from cbmlib.interventions import Expert
from cbmlib.plotting import GREY, name_lines
from cbmlib.report import tidy
from cbmlib.report.figures import colour_of, marker_of
from cbmlib.study import Models, Results, Variant, variant

# The models whose task accuracy is drawn on every plot, each with its label and line style.
REFERENCES = {
    "black-box": ("black box, no intervention", "-."),
    "concepts-only": ("from true concepts", ":"),
    "majority": ("majority answer", "--"),
}


def interventions(
    ax: Axes,
    results: Results,
    dataset: str,
    models: Models | Mapping[str, str | Variant],
    expert: Expert | None = None,
) -> None:
    """Draw each model's intervention curve and the baselines, each named at its right end.

    The names are the models' titles, or the keys if `models` is a dict. They take about an inch
    and a half of the panel's width.
    """
    if not isinstance(models, Mapping):
        models = {variant(model).title.replace(", ", ",\n", 1): model for model in models}
    for label, model in models.items():
        line(ax, tidy.curves(results, dataset, [model], expert), "groups", model, label)
    for name, (label, style) in REFERENCES.items():
        if sample := results.get(dataset, name, "task_accuracy"):
            accuracy = 100 * sample.mean
            ax.axhline(accuracy, color=GREY, linestyle=style, linewidth=1, label=label, zorder=0)
    ax.xaxis.set_major_locator(MaxNLocator(8, integer=True))
    ax.margins(x=0.02)
    ax.set(xlabel="concept groups intervened on", ylabel="task accuracy (%)", ylim=(-2, 102))
    name_lines(ax)


def line(ax: Axes, estimates: pd.DataFrame, x: str, model: str | Variant, label: str) -> None:
    """Draw one model's rows of a tidy table against the column `x`, as a line in its band.

    The line is dashed if the model has changed settings, and its markers are filled with L_int.
    """
    model = variant(model)
    colour = colour_of(model)
    ax.fill_between(
        estimates[x], estimates["low"], estimates["high"], color=colour, alpha=0.15, linewidth=0
    )
    sns.lineplot(
        estimates,
        x=x,
        y="estimate",
        estimator=None,
        label=label,
        legend=False,
        color=colour,
        linestyle=(0, (3, 1.5)) if model.changes else "-",
        marker=marker_of(model),
        markersize=5,
        markevery=1 + len(estimates) // 9,
        markeredgecolor=colour,
        markerfacecolor=colour if model.has_lint else "white",
        ax=ax,
    )
