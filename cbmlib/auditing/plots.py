"""An audit's plots. A marker is an estimate and its line the 95% interval."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import TYPE_CHECKING

import numpy as np

from cbmlib.auditing.findings import Estimate, Findings, printable
from cbmlib.plotting import GREY, legend, panels

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

BLUE, ORANGE = "#0072B2", "#D55E00"


def leakage(audit: Findings) -> Figure:
    if audit.above_permuted:
        return estimates({"above permuted rows": audit.above_permuted}, "divergence")
    return estimates({"leakage": audit.leakage, "ceiling": audit.ceiling})


def by_concept(audit: Findings) -> Figure:
    return estimates(audit.by_concept)


def sufficiency(audit: Findings) -> Figure:
    assert audit.sufficiency
    return estimates({"the residual": audit.sufficiency.left, "the input": audit.sufficiency.right})


def localization(audit: Findings) -> Figure:
    """Both sides of localization for each concept, from an audit that has them."""
    figure, ax = _rows(list(audit.localization), "nats", 0.34)
    sides = audit.localization.values()
    _marks(ax, [side.left for side in sides], -0.15, BLUE, "o", "its aligned part")
    _marks(ax, [side.right for side in sides], 0.15, ORANGE, "s", "its true value")
    legend(figure)
    return figure


def between_concepts(audit: Findings) -> Figure:
    rows = audit.between_concepts
    names = list(dict.fromkeys([*rows, *(name for row in rows.values() for name in row)]))
    values = [[row[n].estimate if n in row else np.nan for n in names] for row in rows.values()]
    side = min(1.8 + 0.3 * len(names), 18)
    figure, ax = panels(1, size=(side + 0.6, side))
    reach = max(0.05, float(np.nanmax(np.abs(values))))
    ax.set_facecolor("#cccccc")
    image = ax.imshow(values, cmap="RdBu_r", vmin=-reach, vmax=reach)
    ax.set_xticks(range(len(names)), _short(names), rotation=60, ha="right", parse_math=False)
    ax.set_yticks(range(len(rows)), _short(list(rows)), parse_math=False)
    ax.set(xlabel="about the concept", ylabel="the columns of")
    figure.colorbar(image, label="nats", shrink=0.8)
    return figure


def curve(audit: Findings) -> Figure:
    return curves({"the model": audit.curve}, audit.baselines)


def curves(models: Mapping[str, Sequence[Estimate]], baselines: Mapping[str, Estimate]) -> Figure:
    figure, ax = panels(1, size=(5.4, 2.6 + 0.2 * len(models)))
    for (name, points), marker in zip(models.items(), cycle("osD^vP")):
        value, low, high = 100 * np.array([(p.estimate, p.low, p.high) for p in points]).T
        (line,) = ax.plot(value, marker=marker, markersize=4, label=name)
        ax.fill_between(range(len(value)), low, high, color=line.get_color(), alpha=0.12, lw=0)
    lines = {"majority": ("majority answer", "--"), "concepts-only": ("from true concepts", ":")}
    for name, (label, style) in lines.items():
        ax.axhline(100 * baselines[name].estimate, color=GREY, linestyle=style, label=label)
    ax.locator_params("x", integer=True)
    ax.set(xlabel="groups intervened on", ylabel="accuracy (%)")
    legend(figure, columns=3)
    return figure


def estimates(found: Mapping[str, Estimate], unit: str = "nats") -> Figure:
    figure, ax = _rows(list(found), unit, 0.26)
    _marks(ax, list(found.values()), 0, BLUE, "o")
    return figure


def _rows(names: list[str], unit: str, height: float) -> tuple[Figure, Axes]:
    figure, ax = panels(1, size=(5.4, 0.4 + height * len(names)))
    ax.axvline(0, color=GREY, linewidth=0.8)
    ax.plot([0, 0.05], [0, 0], alpha=0)  # so that noise near 0 is not blown up to fill the axis
    ax.set_yticks(range(len(names)), _short(names), parse_math=False)
    ax.set(xlabel=unit, ylim=(len(names) - 0.5, -0.5))
    return figure, ax


def _marks(
    ax: Axes, estimates: Sequence[Estimate], shift: float, colour: str, marker: str, label: str = ""
) -> None:
    rows = np.arange(len(estimates)) + shift
    ax.hlines(rows, [e.low for e in estimates], [e.high for e in estimates], colour)
    ax.plot([e.estimate for e in estimates], rows, marker, color=colour, label=label)


def _short(names: list[str]) -> list[str]:
    """The tables give names in full."""
    return [printable(name if len(name) <= 26 else f"{name[:12]}…{name[-13:]}") for name in names]
