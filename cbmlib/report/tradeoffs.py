"""The scorecard's figures: accuracy before and after interventions, and localization."""

from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.axes import Axes

from cbmlib.plotting import GREY
from cbmlib.report.curves import REFERENCES
from cbmlib.report.figures import band, colour_of, cross, marker_style
from cbmlib.study import Models, Results, Variant, variant
from cbmlib.study.results import shown_scale

# The sizes of the markers of our own models, and of the control.
LARGE_MARKERS = {"benign-cem": 13, "chain-cbm": 13, "filtered-black-box": 9}


def before_against_after(ax: Axes, results: Results, dataset: str, models: Models) -> None:
    """Draw each measured model's accuracy before and after interventions. The top right is best."""
    for model in map(variant, models):
        if before := results.get(dataset, model, "task_accuracy"):
            after = results[dataset, model, "intervened_accuracy"]
            cross(ax, before, after, color=colour_of(model), linewidth=0.7, alpha=0.35)
            ax.plot(100 * before.mean, 100 * after.mean, **_sized_marker(model))
    for name, draw_line in (("black-box", ax.axvline), ("concepts-only", ax.axhline)):
        _, colour, style = REFERENCES[name]
        accuracy = 100 * results[dataset, name, "task_accuracy"].mean
        draw_line(accuracy, color=colour, linestyle=style, linewidth=1, zorder=0)
    ax.autoscale_view()
    ax.autoscale(False)  # or the diagonal would pull the origin into view
    ax.axline((0, 0), slope=1, color=GREY, linewidth=0.6, zorder=0)
    majority = 100 * results[dataset, "majority", "task_accuracy"].mean
    ax.set(xlabel=f"no intervention (%); majority {majority:.1f}", ylabel="all intervened on (%)")


def key(ax: Axes, models: Models) -> None:
    """Draw the legend of `before_against_after`, in a panel of its own."""
    recipes = dict.fromkeys(variant(model).recipe for model in models)
    for model in map(variant, recipes):
        ax.plot([], [], label=model.title, **_sized_marker(model))
    ax.plot([], [], "o", color=GREY, label="filled: with L_int")
    for label, name in (("black box", "black-box"), ("true concepts", "concepts-only")):
        _, colour, style = REFERENCES[name]
        ax.plot([], [], style, color=colour, linewidth=1, label=label)
    ax.plot([], [], color=GREY, linewidth=0.6, label="no change")
    ax.legend(
        loc="center", ncols=2, columnspacing=0.6, frameon=False, fontsize=8, handletextpad=0.3
    )
    for line in ax.get_lines():
        line.set_label(None)  # or the figure's own legend would repeat them
    ax.set_axis_off()


def against_weight(
    axes: Sequence[Axes], results: Results, dataset: str, sweeps: Sequence[Mapping[float, Variant]]
) -> None:
    """Draw localization above and the intervention AUC below, against the weight of L_int.

    Each sweep holds one model's variants by their weight.
    """

    def draw_sweeps(ax: Axes, metric: str) -> None:
        for sweep in sweeps:
            samples = [results[dataset, model, metric] for model in sweep.values()]
            model = variant(next(iter(sweep.values())).recipe)
            style = _sized_marker(model) | {"linestyle": "-", "label": model.title}
            band(ax, range(len(samples)), samples, shown_scale(metric), **style)

    top, bottom = axes
    for ax in axes:
        ax.set_xticks(range(len(sweeps[0])), [f"{weight:g}" for weight in sweeps[0]])
    top.set_ylabel("left side (nats)")
    bottom.set(xlabel="weight of L_int", ylabel="area under the curve (%)")
    if right_side := results.get(dataset, "concepts-only", "group_information"):
        top.axhline(right_side.mean, color=GREY, linestyle="--", label="right side")
        draw_sweeps(top, "localized_information")
    if majority := results.get(dataset, "majority", "task_accuracy"):
        bottom.axhline(100 * majority.mean, color=GREY, linestyle=":", label="majority answer")
        draw_sweeps(bottom, "intervention_auc")


def _sized_marker(model: Variant) -> dict[str, Any]:
    """Return a model's marker style, large for our models and then behind their rivals."""
    size = LARGE_MARKERS.get(model.recipe, 5.5)
    return marker_style(model) | {"markersize": size, "zorder": 20 - size}
