"""An audit's plots. A marker is an estimate and its line the 95% interval."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple
from itertools import cycle
from typing import TYPE_CHECKING, Any

import numpy as np

from cbmlib.auditing.findings import Findings, printable
from cbmlib.measures import Estimate
from cbmlib.plotting import GREY, legend, panels

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

BLUE = "#0072B2"
ORANGE = "#D55E00"


def estimates(by_name: Mapping[str, Estimate], unit: str = "nats") -> Figure:
    """Draw each estimate in a row of its own."""
    figure, ax = _frame_with_rows(list(by_name), unit, row_height=0.26)
    _draw_in_rows(ax, list(by_name.values()), color=BLUE, marker="o")
    return figure


def localization(audit: Findings) -> Figure:
    """Draw both sides of localization for each concept, from an audit that has them."""
    figure, ax = _frame_with_rows(list(audit.localization), "nats", row_height=0.34)
    lefts = [sides.left for sides in audit.localization.values()]
    rights = [sides.right for sides in audit.localization.values()]
    _draw_in_rows(ax, lefts, shift=-0.15, color=BLUE, marker="o", label="its aligned part")
    _draw_in_rows(ax, rights, shift=0.15, color=ORANGE, marker="s", label="its true value")
    legend(figure)
    return figure


def between_concepts(leaks: Mapping[str, Mapping[str, Estimate]]) -> Figure:
    """Draw a heat map of `leaks[source][target]`. What was not measured is grey."""
    targets = [target for row in leaks.values() for target in row]
    names = list(dict.fromkeys([*leaks, *targets]))
    values = [
        [row[name].estimate if name in row else np.nan for name in names] for row in leaks.values()
    ]
    inches = min(1.8 + 0.3 * len(names), 18)
    figure, ax = panels(1, size=(inches + 0.6, inches))
    limit = max(0.05, float(np.nanmax(np.abs(values))))
    ax.set_facecolor("#cccccc")
    image = ax.imshow(values, cmap="RdBu_r", vmin=-limit, vmax=limit)
    ax.set_xticks(range(len(names)), _shortened(names), rotation=60, ha="right", parse_math=False)
    ax.set_yticks(range(len(leaks)), _shortened(leaks), parse_math=False)
    ax.set(xlabel="about the concept", ylabel="the columns of")
    figure.colorbar(image, label="nats", shrink=0.8)
    return figure


def curves(models: Mapping[str, Sequence[Estimate]], baselines: Mapping[str, Estimate]) -> Figure:
    """Draw each model's intervention curve, over the "majority" and "concepts-only" baselines."""
    figure, ax = panels(1, size=(5.4, 2.6 + 0.2 * len(models)))
    for (name, points), marker in zip(models.items(), cycle("osD^vP")):
        value, low, high = 100 * np.array([astuple(point) for point in points]).T
        (line,) = ax.plot(value, marker=marker, markersize=4, label=name)
        ax.fill_between(range(len(value)), low, high, color=line.get_color(), alpha=0.12, lw=0)
    styles = {"majority": ("majority answer", "--"), "concepts-only": ("from true concepts", ":")}
    for name, (label, style) in styles.items():
        ax.axhline(100 * baselines[name].estimate, color=GREY, linestyle=style, label=label)
    ax.locator_params("x", integer=True)
    ax.set(xlabel="groups intervened on", ylabel="accuracy (%)")
    legend(figure, columns=3)
    return figure


def _frame_with_rows(names: list[str], unit: str, row_height: float) -> tuple[Figure, Axes]:
    """Return an empty plot with a labelled row for each name, from the top, and a line at 0.

    `unit` labels the x axis, and `row_height` is in inches. Row i lies at y = i.
    """
    figure, ax = panels(1, size=(5.4, 0.4 + row_height * len(names)))
    ax.axvline(0, color=GREY, linewidth=0.8)
    ax.plot([0, 0.05], [0, 0], alpha=0)  # so that noise near 0 is not blown up to fill the axis
    # The names are a user's, so a $ in one must not start a formula.
    ax.set_yticks(range(len(names)), _shortened(names), parse_math=False)
    ax.set(xlabel=unit, ylim=(len(names) - 0.5, -0.5))
    return figure, ax


def _draw_in_rows(ax: Axes, points: Sequence[Estimate], shift: float = 0, **style: Any) -> None:
    """Draw a marker and an interval for each of the `points`, `shift` below its row's middle.

    Point i goes in the row at y = i, so `shift` is in rows. `style` is passed to Matplotlib's
    `plot`, and must hold a `color`.
    """
    rows = np.arange(len(points)) + shift
    value, low, high = np.array([astuple(point) for point in points]).T
    ax.hlines(rows, low, high, style["color"])
    ax.plot(value, rows, linestyle="", **style)


def _shortened(names: Iterable[str]) -> list[str]:
    """Cut the middle out of long names, which the tables give in full.

    Line breaks and control codes become spaces too.
    """
    return [printable(name if len(name) <= 26 else f"{name[:12]}…{name[-13:]}") for name in names]
