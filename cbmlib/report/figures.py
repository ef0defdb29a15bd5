"""The shared plot style. Small dots are seeds; a marker is their mean, with its 95% interval.

The interval resamples the rows as well as the seeds, so it can be wider than the dots.
`results[dataset, model, metric]` is a sample: a value for each seed and row, with their `mean`.
`shown_scale` is 100 for a metric that is shown in percent, and otherwise 1. The trivial baselines
need no training, and stand in the results as models do.
"""

import colorsys
import textwrap
import zlib
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

from cbmlib.environment import atomic_path
from cbmlib.models import RECIPES
from cbmlib.plotting import GREY, legend
from cbmlib.report import tidy
from cbmlib.report.claims import baseline_metric, unit
from cbmlib.scoring import METRIC_NAMES
from cbmlib.study import Models, Results, Variant, variant
from cbmlib.study.results import is_fraction, shown_scale

COLOURS = {name: recipe.colour for name, recipe in RECIPES.items() if recipe.colour}
FOOTER_CHARACTERS = 16  # that fit in an inch


def colour_of(model: Variant) -> str:
    """Return its recipe's colour, or else a hue that its name fixes. A trivial baseline is grey."""
    if model.recipe not in RECIPES:
        return GREY
    hue = zlib.crc32(model.recipe.encode()) % 360 / 360
    return RECIPES[model.recipe].colour or to_hex(colorsys.hsv_to_rgb(hue, 0.8, 0.7))


def palette(models: Models) -> dict[str, str]:
    """Return each model's colour by its title, for seaborn to draw a table from `tidy`."""
    return {model.title: colour_of(model) for model in map(variant, models)}


def marker_of(model: Variant) -> str:
    """Return its recipe's marker. A trivial baseline gets a circle."""
    return RECIPES[model.recipe].marker if model.recipe in RECIPES else "o"


def compare(ax: Axes, results: Results, dataset: str, models: Models, metric: str) -> None:
    """Draw a metric in one row for each model, against the trivial baselines."""
    _marks(ax, results, dataset, models, metric)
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
    for (label, metric), offset in zip(metrics.items(), offsets, strict=True):
        hollow = offset < 0
        _marks(ax, results, dataset, models, metric, offset=offset, marker=marker, hollow=hollow)
        ax.plot(
            [], [], marker, color=GREY, markerfacecolor="white" if hollow else GREY, label=label
        )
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
    models = list(variants.values())
    means = [shown_scale(metric) * results[dataset, model, metric].mean for model in models]
    ax.plot(means, color=colour_of(models[0]), linewidth=1)
    _marks(ax, results, dataset, models, metric, upright=True)
    ax.set_xticks(range(len(variants)), [f"{value:g}" for value in variants])
    ax.set_ylabel(_axis_label(metric))
    _trivial_lines(ax, results, dataset, metric, upright=True)


def save(figure: Figure, stem: Path, footer: str) -> None:
    """Add the footer and the legend, and write a PNG and a PDF."""
    footer = textwrap.fill(footer, int(FOOTER_CHARACTERS * figure.get_figwidth()))
    figure.supxlabel(footer, fontsize=8, color=GREY)
    legend(figure)
    for suffix, metadata in ((".png", {}), (".pdf", {"CreationDate": None})):
        with atomic_path(Path(f"{stem}{suffix}")) as scratch:
            figure.savefig(scratch, dpi=130, metadata=metadata)
        figure.set_layout_engine(None)  # laying it out again would take longer than drawing it


def _marks(
    ax: Axes,
    results: Results,
    dataset: str,
    models: Models,
    metric: str,
    *,
    offset: float = 0,
    marker: str = "d",
    hollow: bool = False,
    upright: bool = False,
) -> None:
    """Draw each model's seeds, interval and mean in its own row, or if `upright` its column.

    `tidy` gives tables with the model's title under "model": `estimates` has a row for each
    measured model, and `seeds` one for each seed. `offset` shifts the marks within their row, whose
    height is 1, and the seeds' dots stand a little aside so that the interval does not hide them. A
    hollow marker is a smaller white one on top.
    """
    means = tidy.estimates(results, [dataset], models, [metric])
    if means.empty:
        return
    seeds = tidy.seeds(results, [dataset], models, [metric])
    places = {variant(model).title: place + offset for place, model in enumerate(models)}
    means = means.assign(place=means["model"].map(places), value=means["estimate"])
    seeds = seeds.assign(place=seeds["model"].map(places) + 0.12)
    colours = palette(models)
    labels = ax.get_xlabel(), ax.get_ylabel()

    draw_intervals = ax.vlines if upright else ax.hlines
    draw_intervals(means["place"], means["low"], means["high"], list(means["model"].map(colours)))
    x, y = ("place", "value") if upright else ("value", "place")
    points = partial(sns.scatterplot, x=x, y=y, linewidth=0, legend=False, zorder=3, ax=ax)
    points(seeds, hue="model", palette=colours, s=7, alpha=0.5)
    points(means, hue="model", palette=colours, s=48, marker=marker)
    if hollow:
        points(means, color="white", s=22, marker=marker)
    ax.set(xlabel=labels[0], ylabel=labels[1])  # in place of the columns' names


def _trivial_lines(
    ax: Axes, results: Results, dataset: str, metric: str, *, upright: bool = False
) -> None:
    """Draw the baselines against which a metric is read. It is on the x axis, unless `upright`.

    `references` gives each line's label, baseline, metric and style, and one that was not measured
    is left out. `baseline_metric` names the baselines' counterpart of a model's metric.
    "top5_overlap" counts the concepts that two lists of five share. The three metrics with a
    ceiling are amounts of information, which are read against H(y | c): the entropy that the true
    concepts c leave in the label y. A metric that is no fraction also gets a line at 0.
    """
    draw_line = ax.axhline if upright else ax.axvline
    if not is_fraction(metric):
        draw_line(0, color=GREY, linewidth=0.6, zorder=0)
    metric = baseline_metric(metric)
    if metric == "top5_overlap":
        references = {"five concepts drawn by chance": ("chance", metric, "-.")}
    elif metric in ("leakage", "clm_predictor", "sufficiency_shortfall"):
        references = {"ceiling, H(y | c)": ("concepts-only", "label_entropy", "-.")}
    else:
        references = {
            "majority answer": ("majority", metric, "--"),
            "looked up from true concepts": ("concepts-only", metric, ":"),
        }
    for label, (baseline, its_metric, style) in references.items():
        if sample := results.get(dataset, baseline, its_metric):
            value = shown_scale(metric) * sample.mean
            draw_line(value, color=GREY, linestyle=style, linewidth=1.2, label=label, zorder=0)
    ax.autoscale_view()  # so that a line near the edge gets a margin too


def _name_rows(ax: Axes, models: Models) -> None:
    """Label a row for each model on the y axis, the first at the top.

    A title lists any changed settings after its first comma, and those go on a second line.
    """
    titles = [variant(model).title.replace(", ", "\n", 1) for model in models]
    ax.set_yticks(range(len(models)), titles, fontsize=9)
    ax.locator_params("x", nbins=6)
    ax.set_ylim(len(models) - 0.5, -0.5)


def _axis_label(metric: str) -> str:
    """Return the metric's name, with its unit if it has one."""
    name = METRIC_NAMES.get(metric, metric)
    return f"{name} ({unit(metric)})" if unit(metric) else name
