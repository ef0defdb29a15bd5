"""A notebook's figures and tables, each labelled with its scale and saved under its number."""

import io
from pathlib import Path
from typing import Any

import pandas as pd
from IPython.display import Image, display
from matplotlib.figure import Figure

from cbmlib.data import ConceptData
from cbmlib.errors import CbmlibError
from cbmlib.folders import checkout
from cbmlib.report import figures, summary, tables
from cbmlib.report.claims import NOT_RUN


class Outputs:
    def __init__(self, notebook: str, out: Path, seeds: list[int], scale_label: str) -> None:
        if out == checkout():
            raise CbmlibError("That would overwrite the committed results. Choose another `out`.")
        for name in tables.COLUMNS:  # fail now, and not after the training
            tables.read_table(out, name)
        self.notebook, self.out, self.seeds = notebook, out, seeds
        self._number, self._scale_label = notebook.split("_")[0], scale_label

    def show(self, figure: Figure, name: str, *data: ConceptData, caption: str = "") -> None:
        """Label the figure with its data and scale, save it as PNG and PDF, and display it."""
        caption = (
            caption or f"{len(self.seeds)} seeds (small dots), their mean and its 95% interval"
        )
        shown = "; ".join(item.title for item in data)
        footer = f"{shown}. {self._scale_label.capitalize()} scale; {caption}.".lstrip(". ")
        figures.save(figure, self.out / "figures" / f"{self._number}_{name}", footer)
        self.display(figure)

    @property
    def bands(self) -> str:
        """The caption of a figure of curves."""
        return f"the mean of {len(self.seeds)} seeds and its 95% interval"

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
        shared = {"notebook": self.notebook, "scale": self._scale_label}
        judged = pd.DataFrame(claims, columns=tables.COLUMNS["claims"]).assign(**shared)
        tables.update_table(self.out, "metrics", metrics.assign(**shared))
        tables.update_table(self.out, "claims", judged)
        for note in dict.fromkeys(row["note"] for row in claims if row["verdict"] == NOT_RUN):
            print(f"Rows marked 'not run': {note}.")
        pd.options.display.max_colwidth = 120  # or the rules are cut off
        return summary.readable(judged).set_index(["Where", "Claim"])
