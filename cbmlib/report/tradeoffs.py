"""The scorecard's figures: accuracy before and after interventions, and localization."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from cbmlib.measures import Sample
from cbmlib.report.curves import REFERENCES
from cbmlib.report.figures import GREY, colour_of, marker_of
from cbmlib.report.targets import AFTER, AREA, BEFORE, CHAIN, CONTROL, OURS
from cbmlib.study import Models, Results, Variant, variant
from cbmlib.study.results import shown_scale


def before_against_after(ax: Axes, results: Results, dataset: str, models: Models) -> None:
    """A marker for each measured model, with its 95% intervals. The top right is best."""
    for model in map(variant, models):
        if (dataset, model, BEFORE) in results.samples:
            x, y = (results[dataset, model, metric] for metric in (BEFORE, AFTER))
            faint: dict[str, Any] = {"color": colour_of(model), "linewidth": 0.7, "alpha": 0.35}
            ax.plot(100 * np.array(x.interval), [100 * y.mean] * 2, **faint)
            ax.plot([100 * x.mean] * 2, 100 * np.array(y.interval), **faint)
            ax.plot(100 * x.mean, 100 * y.mean, **_marker(model))
    for name, line in (("black-box", ax.axvline), ("concepts-only", ax.axhline)):
        _, colour, style = REFERENCES[name]
        at = 100 * results[dataset, name, BEFORE].mean
        line(at, color=colour, linestyle=style, linewidth=1, zorder=0)
    ax.autoscale_view()
    ax.autoscale(False)
    ax.axline((0, 0), slope=1, color=GREY, linewidth=0.6, zorder=0)
    majority = 100 * results[dataset, "majority", BEFORE].mean
    ax.set(xlabel=f"no intervention (%); majority {majority:.1f}", ylabel="all intervened on (%)")


def key(ax: Axes, models: Models) -> None:
    """The legend of `before_against_after`, in a panel of its own."""
    plain = dict.fromkeys(variant(variant(model).recipe) for model in models)
    entries = {model.title: ax.plot([], [], **_marker(model))[0] for model in plain}
    (entries["filled: with L_int"],) = ax.plot([], [], "o", color=GREY)
    for label, name in (("black box", "black-box"), ("true concepts", "concepts-only")):
        _, colour, style = REFERENCES[name]
        (entries[label],) = ax.plot([], [], style, color=colour, linewidth=1)
    (entries["no change"],) = ax.plot([], [], color=GREY, linewidth=0.6)
    place: dict[str, Any] = {"loc": "center", "ncols": 2, "columnspacing": 0.6}
    ax.legend(entries.values(), entries, frameon=False, fontsize=8, handletextpad=0.3, **place)
    ax.set_axis_off()


def against_weight(
    axes: Sequence[Axes], results: Results, dataset: str, sweeps: Sequence[Mapping[float, Variant]]
) -> None:
    """Localization above and the area below. Each sweep is one model, by the weight of L_int."""
    panels = {
        "localized_information": ("left side (nats)", "concepts-only", "group_information"),
        AREA: ("area under the curve (%)", "majority", BEFORE),
    }
    for ax, (metric, (label, baseline, its_metric)) in zip(axes, panels.items(), strict=True):
        ax.set_xticks(range(len(sweeps[0])), [f"{weight:g}" for weight in sweeps[0]])
        ax.set_ylabel(label)
        if reference := results.samples.get((dataset, variant(baseline), its_metric)):
            style, name = (":", "majority answer") if metric == AREA else ("--", "right side")
            ax.axhline(
                shown_scale(metric) * reference.mean, color=GREY, linestyle=style, label=name
            )
            for sweep in sweeps:
                samples = [results[dataset, model, metric] for model in sweep.values()]
                _band(ax, samples, shown_scale(metric), variant(next(iter(sweep.values())).recipe))
    axes[-1].set_xlabel("weight of L_int")


def _band(ax: Axes, samples: list[Sample], scale: int, model: Variant) -> None:
    low, high = scale * np.transpose([sample.interval for sample in samples])
    ax.fill_between(range(len(samples)), low, high, color=colour_of(model), alpha=0.15, linewidth=0)
    style: dict[str, Any] = _marker(model) | {"linestyle": "-", "label": model.title}
    ax.plot([scale * sample.mean for sample in samples], **style)


def _marker(model: Variant) -> dict[str, Any]:
    size = {OURS: 13, CHAIN: 13, CONTROL: 9}.get(model.recipe, 5.5)
    return {
        "color": colour_of(model),
        "linestyle": "none",
        "marker": marker_of(model),
        "markersize": size,
        "markerfacecolor": None if model.has_lint else "none",
        "zorder": 20 - size,  # a large marker must not hide its rivals
    }
