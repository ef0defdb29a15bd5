"""A notebook's figures and tables, each labelled with its scale and saved under its number."""

import inspect
import io
import re
import textwrap
from collections.abc import Callable
from typing import Any

import pandas as pd
from IPython.display import Image, Markdown, display
from matplotlib.figure import Figure

from cbmlib.data import ConceptData
from cbmlib.report import figures, tables
from cbmlib.study import Study


def show(study: Study, figure: Figure, name: str, *data: ConceptData, caption: str = "") -> None:
    """Label the figure with its data and scale, save it as PNG and PDF, and display it."""
    caption = caption or f"{_seed_count(study)} (small dots), their mean and its 95% interval"
    footer = f"{study.scale.label.capitalize()} scale; {caption}."
    if data:
        footer = f"{'; '.join(dataset.title for dataset in data)}. {footer}"
    figures.save(figure, study.out / "figures" / _numbered(study, name), footer)
    preview(figure)


def bands(study: Study) -> str:
    """Return the caption of a figure of curves."""
    return f"the mean of {_seed_count(study)} and its 95% interval"


def preview(figure: Figure) -> None:
    """Display the figure, and save nothing."""
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=90)
    display(Image(png.getvalue()))


def save_table(study: Study, table: pd.DataFrame, name: str) -> None:
    """Write rows that are no model's metrics to results/, under the notebook's number."""
    table = table.assign(scale=study.scale.label, format_version=tables.FORMAT_VERSION)
    tables.write_table(study.out / "results" / f"{_numbered(study, name)}.csv", table)


def _numbered(study: Study, name: str) -> str:
    """Put the notebook's number before a file's name: "07_sufficiency_loss" gives "07_NAME"."""
    return f"{study.name.split('_')[0]}_{name}"


def _seed_count(study: Study) -> str:
    """Return the study's number of seeds in words, such as "3 seeds"."""
    return "1 seed" if len(study.seeds) == 1 else f"{len(study.seeds)} seeds"


class WholeTable(pd.DataFrame):
    """A table that a notebook shows whole, where pandas would cut its long cells short."""

    def __repr__(self) -> str:
        return self.to_string()

    def _repr_html_(self) -> str:
        """Return the whole table as HTML. Jupyter calls this to display it."""
        return self.to_html()


def show_source(*functions: Callable[..., Any]) -> None:
    """Display the code of each function, method or class in a notebook, under its module's name.

    A docstring is cut off before its parameters.

    Examples
    --------
    >>> show_source(show_source)
    <IPython.core.display.Markdown object>
    """
    modules = ", ".join(dict.fromkeys(f"`{function.__module__}`" for function in functions))
    code = "\n\n".join(textwrap.dedent(inspect.getsource(function)) for function in functions)
    code = re.sub(r'\n\n +Parameters\n.*?"""', '"""', code, flags=re.DOTALL)
    display(Markdown(f"From {modules}:\n\n```python\n{code}```"))
