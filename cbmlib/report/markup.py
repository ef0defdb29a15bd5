"""Tables and notices as a notebook shows them. Their bytes depend on nothing but their content."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from cbmlib.scoring import METRIC_NAMES

MAX_DIGITS = 4  # decimals, of a float that nobody has rounded
SHORT = 26  # characters, up to which a cell does not wrap
NUMBER = re.compile(r"[-+]?\d[\d,.]*%?( \[.*\])?")  # with or without an interval


@dataclass(frozen=True, repr=False)
class Shown:
    """An output in two forms: `html` for a browser, and `text` for a terminal or a test."""

    html: str
    text: str

    def __add__(self, below: "Shown") -> "Shown":
        return Shown(f"{self.html}\n{below.html}", f"{self.text}\n{below.text}")

    def __repr__(self) -> str:
        return self.text

    def _repr_html_(self) -> str:
        return self.html


def paragraph(text: str) -> Shown:
    """Return a paragraph, in which `backticks` mark code."""
    return Shown(f"<p>{_with_code(text)}</p>", text)


def notice(title: str, text: str, colour: str) -> Shown:
    """Return a box in a colour like "#0072B2". Its tint suits both a light and a dark page."""
    style = f"border-left: 6px solid {colour}; background: {colour}22; padding: 0.6em 1em"
    html = f'<div style="{style}"><b>{escape(title)}</b> {_with_code(text)}</div>'
    return Shown(html, f"{title} {text}")


def folded(title: str, content: Shown) -> Shown:
    """Return content that a browser hides until the reader clicks on its title."""
    summary = f"<summary>{escape(title)}</summary>"
    html = f'<details style="margin-bottom: 1em">{summary}\n{content.html}\n</details>'
    return Shown(html, f"{title}\n{content.text}")


def table(frame: pd.DataFrame, digits: int | None = None) -> Shown:
    """Return the whole table, as `outputs.show_table` describes it."""
    if frame.empty:
        return paragraph("This table has no rows.")
    index = _index_columns(frame.index)
    header = [_label(name) for name in [*frame.index.names[: len(index)], *frame.columns]]
    columns = index + [_cells(column, digits) for _, column in frame.items()]
    rows = list(zip(*columns, strict=True))
    caption = _label(frame.columns.name)

    sides = [_side_of(column) for column in columns]
    styles = [side + _wrapping_of(column) for side, column in zip(sides, columns, strict=True)]
    html = ['<table class="tex2jax_ignore mathjax_ignore">']  # so that "$" starts no formula
    if caption:
        html.append(
            f'<caption style="text-align: left; font-style: italic">{escape(caption)}</caption>'
        )
    html.append(f"<thead>{_html_row('th', header, sides)}</thead>")
    html += ["<tbody>", *(_html_row("td", row, styles) for row in rows), "</tbody>", "</table>"]
    lines = [caption, *(" | ".join(row).rstrip() for row in [header, *rows])]
    return Shown("\n".join(html), "\n".join(filter(None, lines)))


def _index_columns(index: pd.Index) -> list[list[str]]:
    """Return a column of labels for each level, or none for an index that only numbers the rows.

    An outer level's label is blank where it repeats the row above.
    """
    if index.name is None and pd.api.types.is_integer_dtype(index):
        return []
    keys = list(index) if isinstance(index, pd.MultiIndex) else [(label,) for label in index]
    columns = []
    for level in range(index.nlevels):
        labels = [_label(key[level]) for key in keys]
        if level < index.nlevels - 1:
            for row in range(1, len(keys)):
                if keys[row][: level + 1] == keys[row - 1][: level + 1]:
                    labels[row] = ""
        columns.append(labels)
    return columns


def _label(name: Any) -> str:
    """Return the name of a row or a column as text, and a metric's in words.

    A tuple is the label of a column with several levels. `METRIC_NAMES` maps a name such as
    "task_accuracy" to its words.
    """
    if isinstance(name, tuple):
        return ", ".join(filter(None, map(_label, name)))
    if isinstance(name, float):
        return f"{name:g}"
    return "" if name is None else METRIC_NAMES.get(name, str(name))


def _cells(column: pd.Series, digits: int | None) -> list[str]:
    """Return a column as text. Without `digits`, its floats get the decimals that they need."""
    if digits is None:
        floats = [value for value in column if isinstance(value, float | np.floating)]
        decimals = [f"{value:.{MAX_DIGITS}f}".rstrip("0").partition(".")[2] for value in floats]
        digits = max(map(len, decimals), default=0)
    return [_cell(value, digits) for value in column]


def _cell(value: Any, digits: int) -> str:
    """Return one value as text. A missing one is blank.

    The format "z" writes a negative number that rounds to zero without its sign.
    """
    if pd.api.types.is_scalar(value) and pd.isna(value):
        return ""
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if isinstance(value, Integral):
        return f"{value:,}"
    if isinstance(value, float | np.floating):
        return f"{value:z,.{digits}f}"
    return str(value)


def _side_of(column: list[str]) -> str:
    """Return the CSS that sets a column of numbers on the right, and any other on the left."""
    is_numeric = all(NUMBER.fullmatch(cell) for cell in column if cell)
    return "text-align: right" if is_numeric else "text-align: left"


def _wrapping_of(column: list[str]) -> str:
    """Return the CSS that keeps short cells, such as intervals, on one line."""
    return "; white-space: nowrap" if max(map(len, column)) <= SHORT else ""


def _html_row(tag: str, cells: Sequence[str], styles: list[str]) -> str:
    """Return a row of `th` or `td` cells, with their text escaped."""
    tagged = [
        f'<{tag} style="{style}">{escape(cell, quote=False)}</{tag}>'
        for cell, style in zip(cells, styles, strict=True)
    ]
    return f"<tr>{''.join(tagged)}</tr>"


def _with_code(text: str) -> str:
    """Return the text as HTML, with what stands between backticks as code."""
    return re.sub("`(.+?)`", r"<code>\1</code>", escape(text, quote=False))
