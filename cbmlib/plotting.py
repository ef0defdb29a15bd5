"""The frame that all figures share."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.backend_bases import RendererBase
    from matplotlib.figure import Figure
    from matplotlib.transforms import Transform

GREY = "#777777"
NAME_SIZE = 8.5  # points, of the name beside a line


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
    """Give the figure one legend, above its panels, for those that have none of their own.

    Markers come before lines.
    """
    entries: list[tuple[Any, str]] = []
    for ax in figure.axes:
        if not ax.get_legend():
            entries += zip(*ax.get_legend_handles_labels(), strict=True)
    entries.sort(key=lambda entry: _is_plain_line(entry[0]))
    handles = {label: handle for handle, label in entries}
    if handles and not figure.legends:
        place: Any = "outside upper center"
        figure.legend(
            handles.values(), handles, loc=place, ncols=columns, frameon=False, fontsize=9
        )


def _is_plain_line(handle: Any) -> bool:
    """Say whether a legend's entry is a line without markers.

    Matplotlib gives such a line's marker as the text "None".
    """
    return hasattr(handle, "get_marker") and handle.get_marker() == "None"


def name_lines(ax: Axes) -> None:
    """Write each labelled line's name to the right of the panel, in place of a legend's entry.

    A name stands level with its line's end, or as near to that as the other names allow.

    Examples
    --------
    >>> _, ax = panels(1)
    >>> _ = ax.plot([0, 1], [2, 3], label="CEM")
    >>> name_lines(ax)
    >>> [text.get_text() for text in ax.texts]
    ['CEM']
    """
    lines: list[Any] = list(ax.lines)
    for line in lines:
        is_unlabelled = line.get_label().startswith("_")  # as matplotlib marks it
        if is_unlabelled or len(line.get_xydata()) == 0:
            continue
        leader = {"arrowstyle": "-", "color": line.get_color(), "linewidth": 0.5, "alpha": 0.6}
        name = ax.annotate(
            line.get_label(),
            xy=line.get_xydata()[-1],
            xycoords=line.get_transform(),
            xytext=(0, 0),
            arrowprops=leader | {"relpos": (0, 0.5), "patchA": None},
            color=line.get_color(),
            fontsize=NAME_SIZE,
            verticalalignment="center",
            annotation_clip=False,
            gid="line name",
        )
        name.set_anncoords(partial(_place_of, name, ax))  # asked when the panel's size is known
        line.set_label(f"_{line.get_label()}")


def _place_of(name: Any, ax: Axes, renderer: RendererBase) -> Transform:
    """Return the shift that takes a line's name to its place among the others, in pixels.

    `name` is an annotation from `name_lines`, whose `xy` is its line's end. Matplotlib calls this
    whenever it draws the name. The place is right of the panel. Isotonic regression finds the lifts
    that never decrease and leave the names nearest to their lines, and clipping keeps them within
    the panel's height.
    """
    from matplotlib.transforms import Affine2D
    from scipy.optimize import isotonic_regression

    def line_end(name: Any) -> float:
        return name.xycoords.transform(name.xy)[1]

    names: list[Any] = [text for text in ax.texts if text.get_gid() == "line name"]
    names.sort(key=line_end)
    row_height = 1.25 * np.asarray(renderer.points_to_pixels(NAME_SIZE))
    heights = row_height * np.array([len(name.get_text().splitlines()) for name in names])
    stacked = np.cumsum(heights) - heights / 2  # their middles, if they stood on one another
    # No two names overlap as long as each is lifted from that stack no less than the one below.
    lifts = isotonic_regression([line_end(name) for name in names] - stacked).x
    lifts = np.clip(lifts, ax.bbox.y0, max(ax.bbox.y0, ax.bbox.y1 - heights.sum()))
    middle = (stacked + lifts)[names.index(name)]
    return Affine2D().translate(ax.bbox.x1 + float(row_height), middle)
