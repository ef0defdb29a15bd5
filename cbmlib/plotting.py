"""The frame that all figures share."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, cast

if TYPE_CHECKING:
    from matplotlib.figure import Figure

GREY = "#777777"


def panels(
    columns: int, rows: int = 1, size: tuple[float, float] = (3.4, 3.0), **shared: Any
) -> tuple[Figure, Any]:
    """A figure outside pyplot's registry, so that a notebook shows it only when asked to.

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
    """One legend for all panels, above them."""
    found = [
        pair for ax in figure.axes for pair in zip(*ax.get_legend_handles_labels(), strict=True)
    ]
    found.sort(key=lambda pair: cast(Any, pair[0]).get_marker() == "None")  # markers first
    entries = {label: handle for handle, label in found}
    if entries and not figure.legends:
        place: Any = "outside upper center"
        figure.legend(
            entries.values(), entries, loc=place, ncols=columns, frameon=False, fontsize=9
        )
