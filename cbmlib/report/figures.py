"""The shared plot style. Small dots are seeds; a marker is their mean, with its 95% interval."""

import colorsys
import zlib
from collections.abc import Mapping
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


def compare(ax: Axes, results: Results, dataset: str, models: Models, metric: str) -> None:
    """One row per model, against the trivial baseline."""
    for row, model in enumerate(map(variant, models)):
        if sample := results.samples.get((dataset, model, metric)):
            _mark(ax, row, sample, metric, colour_of(model))
    _name_rows(ax, models)
    ax.set_xlabel(_axis_label(metric))
    _trivial_lines(ax, ax.axvline, results, dataset, metric)


def pairs(
    ax: Axes,
    results: Results,
    dataset: str,
    models: Models,
    metrics: Mapping[str, str],
    marker: str = "s",
) -> None:
    """Two metrics per model, by their legend labels: the first hollow, the second filled."""
    for (label, metric), offset, face in zip(
        metrics.items(), (-0.16, 0.16), ("white", None), strict=True
    ):
        for row, model in enumerate(map(variant, models)):
            if sample := results.samples.get((dataset, model, metric)):
                _mark(ax, row + offset, sample, metric, colour_of(model), marker, face)
        ax.plot([], [], marker, color=GREY, markerfacecolor=face, label=label)
    _name_rows(ax, models)
    first = next(iter(metrics.values()))
    ax.set_xlabel(
        f"information ({unit(first)})"
        if unit(first) in ("nats", "divergence")
        else _axis_label(first)
    )
    _trivial_lines(ax, ax.axvline, results, dataset, first)


def before_and_after(ax: Axes, results: Results, dataset: str, models: Models) -> None:
    metrics = {"as predicted": "task_accuracy", "after all interventions": "intervened_accuracy"}
    pairs(ax, results, dataset, models, metrics, marker="o")


def sweep(
    ax: Axes, results: Results, dataset: str, variants: Mapping[float, Variant], metric: str
) -> None:
    """A metric against a setting, whose values are spaced evenly."""
    samples = [results[dataset, model, metric] for model in variants.values()]
    colour = colour_of(next(iter(variants.values())))
    ax.plot([shown_scale(metric) * sample.mean for sample in samples], color=colour, linewidth=1)
    for position, sample in enumerate(samples):
        _mark(ax, position, sample, metric, colour, upright=True)
    ax.set_xticks(range(len(variants)), [f"{value:g}" for value in variants])
    ax.set_ylabel(_axis_label(metric))
    _trivial_lines(ax, ax.axhline, results, dataset, metric)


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
    colour: str,
    marker: str = "d",
    face: str | None = None,
    upright: bool = False,
) -> None:
    def plot(values: Any, shift: float, *style: str, **options: Any) -> None:
        along = shown_scale(metric) * np.atleast_1d(values)
        across = np.full(len(along), position + shift)
        ax.plot(*((across, along) if upright else (along, across)), *style, color=colour, **options)

    plot(sample.per_seed, 0.12, ".", markersize=4, alpha=0.5, markeredgewidth=0)
    plot(sample.interval, 0, "-", linewidth=1.5)
    plot(sample.mean, 0, marker, markerfacecolor=face)


def _trivial_lines(ax: Axes, line: Any, results: Results, dataset: str, metric: str) -> None:
    if not is_fraction(metric):
        line(0, color=GREY, linewidth=0.6, zorder=0)
    metric = trivial_metric(metric)
    references = {
        "majority answer": ("majority", metric, "--"),
        "looked up from true concepts": ("concepts-only", metric, ":"),
    }
    if metric == "top5_overlap":
        references = {"five concepts drawn by chance": ("chance", metric, "-.")}
    if metric in ("leakage", "clm_predictor", "sufficiency_shortfall", "corrected_loss"):
        references = {"ceiling, H(y | c)": ("concepts-only", "label_entropy", "-.")}
    for label, (model, its_metric, style) in references.items():
        if sample := results.samples.get((dataset, variant(model), its_metric)):
            value = shown_scale(metric) * sample.mean
            line(value, color=GREY, linestyle=style, linewidth=1.2, label=label, zorder=0)
    ax.autoscale_view()  # so that a line near the edge gets a margin too


def _name_rows(ax: Axes, models: Models) -> None:
    titles = [variant(model).title.replace(", ", "\n", 1) for model in models]
    ax.set_yticks(range(len(models)), titles, fontsize=9)
    ax.locator_params("x", nbins=6)
    ax.set_ylim(len(models) - 0.5, -0.5)


def colour_of(model: Variant) -> str:
    """Its recipe's colour, or else a hue that its name fixes. The trivial baselines are grey."""
    if model.recipe not in RECIPES:
        return GREY
    hue = zlib.crc32(model.recipe.encode()) % 360 / 360
    own = COLOURS.get(model.recipe) or RECIPES[model.recipe].colour
    return own or to_hex(colorsys.hsv_to_rgb(hue, 0.8, 0.7))


def marker_of(model: Variant) -> str:
    return RECIPES[model.recipe].marker if model.recipe in RECIPES else "o"


def _axis_label(metric: str) -> str:
    return f"{METRIC_NAMES.get(metric, metric)} ({unit(metric)})".removesuffix(" ()")
