"""The frame that all figures share."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.figure import Figure

GREY = "#777777"


def panels(
    columns: int, rows: int = 1, size: tuple[float, float] = (3.4, 3.0), **shared: Any
) -> tuple[Figure, Any]:
    """Make a figure outside pyplot's registry, so that a notebook shows it only when asked to.

    Parameters
    ----------
    columns, rows : int
        The grid of panels.
    size : (float, float)
        One panel's width and height, in inches.
    **shared
        For `Figure.subplots`, such as ``sharey=True``.

    Returns
    -------
    figure, axes
        As from `matplotlib.pyplot.subplots`.

    Examples
    --------
    >>> figure, (left, right) = panels(2, sharey=True)
    >>> len(figure.axes)
    2
    """
    from matplotlib.figure import Figure  # which a bare host may lack

    figure = Figure(figsize=(size[0] * columns + 1.2, size[1] * rows + 0.6), layout="constrained")
    axes = figure.subplots(rows, columns, **shared)
    for ax in figure.axes:
        ax.spines[["top", "right"]].set_visible(False)
    return figure, axes


def legend(figure: Figure, columns: int = 4) -> None:
    """Give the figure one legend for all its panels, above them. Markers come before lines."""
    entries: list[tuple[Any, str]] = []
    for ax in figure.axes:
        entries += zip(*ax.get_legend_handles_labels(), strict=True)
    entries.sort(key=lambda entry: entry[0].get_marker() == "None")
    handles = {label: handle for handle, label in entries}
    if handles and not figure.legends:
        place: Any = "outside upper center"
        figure.legend(
            handles.values(), handles, loc=place, ncols=columns, frameon=False, fontsize=9
        )
