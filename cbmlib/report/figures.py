"""The shared plot style. Small dots are seeds; a marker is their mean, with its 95% interval."""

import colorsys
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

from cbmlib.environment import atomic_path
from cbmlib.measures import Sample
from cbmlib.models import RECIPES
from cbmlib.plotting import GREY, legend
from cbmlib.report.claims import unit
from cbmlib.scoring import METRIC_NAMES, trivial_metric
from cbmlib.study import Models, Results, Variant, variant
from cbmlib.study.results import is_fraction, shown_scale

COLOURS = {name: recipe.colour for name, recipe in RECIPES.items() if recipe.colour}


def colour_of(model: Variant) -> str:
    """Return its recipe's colour, or else a hue that its name fixes. A trivial baseline is grey."""
    if model.recipe not in RECIPES:
        return GREY
    hue = zlib.crc32(model.recipe.encode()) % 360 / 360
    return RECIPES[model.recipe].colour or to_hex(colorsys.hsv_to_rgb(hue, 0.8, 0.7))


def marker_of(model: Variant) -> str:
    """Return its recipe's marker. A trivial baseline gets a circle."""
    return RECIPES[model.recipe].marker if model.recipe in RECIPES else "o"


def marker_style(model: Variant) -> dict[str, Any]:
    """Return the options of `plot` for a model's lone marker, which is filled with L_int."""
    return {
        "color": colour_of(model),
        "linestyle": "none",
        "marker": marker_of(model),
        "markerfacecolor": None if model.has_lint else "none",
    }


def compare(ax: Axes, results: Results, dataset: str, models: Models, metric: str) -> None:
    """Draw a metric in one row for each model, against the trivial baselines."""
    for row, model in enumerate(map(variant, models)):
        if sample := results.get(dataset, model, metric):
            _mark(ax, row, sample, metric, colour=colour_of(model))
    _name_rows(ax, models)
    ax.set_xlabel(_axis_label(metric))
    _trivial_lines(ax, results, dataset, metric)


def pairs(
    ax: Axes,
    results: Results,
    dataset: str,
    models: Models,
    metrics: Mapping[str, str],
    marker: str = "s",
) -> None:
    """Draw two metrics, given by their legend labels, for each model: one hollow, one filled."""
    offsets = (-0.16, 0.16)
    faces = ("white", None)
    for (label, metric), offset, face in zip(metrics.items(), offsets, faces, strict=True):
        for row, model in enumerate(map(variant, models)):
            if sample := results.get(dataset, model, metric):
                colour = colour_of(model)
                _mark(ax, row + offset, sample, metric, colour=colour, marker=marker, face=face)
        ax.plot([], [], marker, color=GREY, markerfacecolor=face, label=label)
    _name_rows(ax, models)
    first, _ = metrics.values()
    is_information = unit(first) in ("nats", "divergence")
    ax.set_xlabel(f"information ({unit(first)})" if is_information else _axis_label(first))
    _trivial_lines(ax, results, dataset, first)


def before_and_after(ax: Axes, results: Results, dataset: str, models: Models) -> None:
    """Draw each model's accuracy before and after an intervention on every concept."""
    metrics = {"as predicted": "task_accuracy", "after all interventions": "intervened_accuracy"}
    pairs(ax, results, dataset, models, metrics=metrics, marker="o")


def sweep(
    ax: Axes, results: Results, dataset: str, variants: Mapping[float, Variant], metric: str
) -> None:
    """Draw a metric against a setting, whose values are spaced evenly."""
    samples = [results[dataset, model, metric] for model in variants.values()]
    colour = colour_of(next(iter(variants.values())))
    ax.plot([shown_scale(metric) * sample.mean for sample in samples], color=colour, linewidth=1)
    for position, sample in enumerate(samples):
        _mark(ax, position, sample, metric, colour=colour, upright=True)
    ax.set_xticks(range(len(variants)), [f"{value:g}" for value in variants])
    ax.set_ylabel(_axis_label(metric))
    _trivial_lines(ax, results, dataset, metric, upright=True)


def band(
    ax: Axes, x: Sequence[int], samples: Sequence[Sample], scale: int = 100, **style: Any
) -> None:
    """Draw a line through the means, times `scale`, in a band of their 95% intervals."""
    low, high = scale * np.transpose([sample.interval for sample in samples])
    ax.fill_between(x, low, high, color=style["color"], alpha=0.15, linewidth=0)
    ax.plot(x, [scale * sample.mean for sample in samples], **style)


def cross(ax: Axes, x: Sample, y: Sample, **style: Any) -> None:
    """Draw the 95% intervals of two accuracies, in percent, as lines that cross at their means."""
    ax.plot(100 * np.array(x.interval), [100 * y.mean] * 2, **style)
    ax.plot([100 * x.mean] * 2, 100 * np.array(y.interval), **style)


def save(figure: Figure, stem: Path, footer: str) -> None:
    """Add the footer and the legend, and write a PNG and a PDF."""
    figure.supxlabel(footer, fontsize=8, color=GREY)
    legend(figure)
    for suffix, metadata in ((".png", {}), (".pdf", {"CreationDate": None})):
        with atomic_path(Path(f"{stem}{suffix}")) as scratch:
            figure.savefig(scratch, dpi=130, metadata=metadata)
        figure.set_layout_engine(None)  # laying it out again would take longer than drawing it


def _mark(
    ax: Axes,
    position: float,
    sample: Sample,
    metric: str,
    *,
    colour: str,
    marker: str = "d",
    face: str | None = None,
    upright: bool = False,
) -> None:
    """Draw the seeds, interval and mean in a row at `position`, or if `upright` a column."""

    def plot(values: Any, shift: float, *style: str, **options: Any) -> None:
        along = shown_scale(metric) * np.atleast_1d(values)
        across = np.full(len(along), position + shift)
        x, y = (across, along) if upright else (along, across)
        ax.plot(x, y, *style, color=colour, **options)

    plot(sample.per_seed, 0.12, ".", markersize=4, alpha=0.5, markeredgewidth=0)
    plot(sample.interval, 0, "-", linewidth=1.5)
    plot(sample.mean, 0, marker, markerfacecolor=face)


def _trivial_lines(
    ax: Axes, results: Results, dataset: str, metric: str, *, upright: bool = False
) -> None:
    """Draw the baselines against which a metric is read. It is on the x axis, unless `upright`."""
    draw_line = ax.axhline if upright else ax.axvline
    if not is_fraction(metric):
        draw_line(0, color=GREY, linewidth=0.6, zorder=0)
    metric = trivial_metric(metric)
    if metric == "top5_overlap":
        references = {"five concepts drawn by chance": ("chance", metric, "-.")}
    elif metric in ("leakage", "clm_predictor", "sufficiency_shortfall", "corrected_loss"):
        references = {"ceiling, H(y | c)": ("concepts-only", "label_entropy", "-.")}
    else:
        references = {
            "majority answer": ("majority", metric, "--"),
            "looked up from true concepts": ("concepts-only", metric, ":"),
        }
    for label, (baseline, baseline_metric, style) in references.items():
        if sample := results.get(dataset, baseline, baseline_metric):
            value = shown_scale(metric) * sample.mean
            draw_line(value, color=GREY, linestyle=style, linewidth=1.2, label=label, zorder=0)
    ax.autoscale_view()  # so that a line near the edge gets a margin too


def _name_rows(ax: Axes, models: Models) -> None:
    """Label a row for each model on the y axis, the first at the top."""
    titles = [variant(model).title.replace(", ", "\n", 1) for model in models]
    ax.set_yticks(range(len(models)), titles, fontsize=9)
    ax.locator_params("x", nbins=6)
    ax.set_ylim(len(models) - 0.5, -0.5)


def _axis_label(metric: str) -> str:
    """Return the metric's name, with its unit if it has one."""
    name = METRIC_NAMES.get(metric, metric)
    return f"{name} ({unit(metric)})" if unit(metric) else name
