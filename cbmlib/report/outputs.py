"""A notebook's figures and tables, each labelled with its scale and saved under its number."""

import inspect
import io
import re
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd
from IPython.display import Image, Markdown, display
from matplotlib.figure import Figure

from cbmlib.data import ConceptData
from cbmlib.environment import is_checkout
from cbmlib.errors import CbmlibError
from cbmlib.report import figures, summary, tables
from cbmlib.report.claims import NOT_RUN


class Outputs:
    """The part of a `Study` that shows and writes."""

    def __init__(self, notebook: str, out: Path, seeds: list[int], scale_label: str) -> None:
        if is_checkout(out):
            raise CbmlibError("That would overwrite the committed results. Choose another `out`.")
        for name in tables.COLUMNS:  # fail now, and not after the training
            tables.read_table(out, name)
        self.notebook, self.out, self.seeds = notebook, out, seeds
        self._number, self._scale_label = notebook.split("_")[0], scale_label
        self._seed_count = "1 seed" if len(seeds) == 1 else f"{len(seeds)} seeds"

    def show(self, figure: Figure, name: str, *data: ConceptData, caption: str = "") -> None:
        """Label the figure with its data and scale, save it as PNG and PDF, and display it."""
        caption = caption or f"{self._seed_count} (small dots), their mean and its 95% interval"
        shown = "; ".join(item.title for item in data)
        footer = f"{shown}. {self._scale_label.capitalize()} scale; {caption}.".lstrip(". ")
        figures.save(figure, self.out / "figures" / f"{self._number}_{name}", footer)
        self.display(figure)

    @property
    def bands(self) -> str:
        """The caption of a figure of curves."""
        return f"the mean of {self._seed_count} and its 95% interval"

    def display(self, figure: Figure) -> None:
        """Display the figure, and save nothing."""
        preview = io.BytesIO()
        figure.savefig(preview, format="png", dpi=90)
        display(Image(preview.getvalue()))

    def save_table(self, table: pd.DataFrame, name: str) -> None:
        """Write rows that are no model's metrics to results/, under the notebook's number."""
        table = table.assign(scale=self._scale_label, format_version=tables.FORMAT_VERSION)
        tables.write_table(self.out / "results" / f"{self._number}_{name}.csv", table)

    def _record(self, metrics: pd.DataFrame, claims: list[dict[str, Any]]) -> pd.DataFrame:
        """Replace this notebook's rows of both tables, and return the claims for reading."""
        judged = pd.DataFrame(claims, columns=tables.COLUMNS["claims"])
        for name, rows in (("metrics", metrics), ("claims", judged)):
            tables.update_table(self.out, name, self.notebook, rows.assign(scale=self._scale_label))
        for note in dict.fromkeys(row["note"] for row in claims if row["verdict"] == NOT_RUN):
            print(f"Rows marked 'not run': {note}.")
        return WholeTable(summary.readable(judged).set_index(["Where", "Claim"]))


class WholeTable(pd.DataFrame):
    """A table that a notebook shows whole, where pandas would cut its long cells short."""

    def __repr__(self) -> str:
        return self.to_string()

    def _repr_html_(self) -> str:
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
