"""A notebook's figures and tables, each labelled with its scale and saved under its number.

A `Study` trains a notebook's models and holds their results. Its scale says how much is trained.
The recorded scale trains nothing, and shows the record of an earlier run at the standard scale.
"""

import inspect
import io
import re
import textwrap
from collections.abc import Callable, Iterator
from typing import Any

import pandas as pd
from IPython.display import Image, Markdown, display
from matplotlib.figure import Figure

from cbmlib.report import figures, markup, tables
from cbmlib.report.claims import withheld
from cbmlib.study import Dataset, Study
from cbmlib.study.records import record_path

BLUE = "#0072B2"  # of the notice on a recorded run
ORANGE = "#E69F00"  # of the notice on a new run


def announce(study: Study) -> None:
    """Say whether the outputs below are a recorded run's or a new one's, and what follows."""
    device = "a CPU" if study.trained_on == "cpu" else "a GPU"
    how = f"with {_seed_count(study)}, on {device}"
    if study.scale.is_recorded:
        text = (
            f"They come from a standard run {how}. Nothing is trained now: the intervals, verdicts "
            "and figures are computed from what that run measured, so they follow an edit to a "
            "rule or a plot, and not one to the library's models. To train again, set "
            '`scale = "standard"` in the first code cell, or `scale = "quick"` for a brief run '
            "that needs no data, and choose Run All."
        )
        display(markup.notice("These are recorded results.", text, BLUE))
    else:
        title = f"\N{WARNING SIGN} This is a new run at the {study.scale.name} scale, {how}."
        display(markup.notice(title, " ".join(_caveats(study)), ORANGE))


def _caveats(study: Study) -> Iterator[str]:
    """Yield a sentence for each thing that the reader of a new run's outputs must know.

    `stand_ins` is true at the quick scale. `quick_is_whole` marks a notebook whose quick run has
    the standard data and training anyway. `withheld` gives the reason why the study judges no
    claim, such as too few seeds, or else an empty text.
    """
    scale = study.scale
    if scale.stand_ins and not scale.quick_is_whole:
        yield "Training is brief, and generated stand-ins take the place of any real data."
    caps = {name: getattr(scale, name) for name in ("max_steps", "max_rows", "image_size")}
    if stated := [f"`{name} = {cap}`" for name, cap in caps.items() if cap]:
        yield f"It is capped by {' and '.join(stated)}."
    if reason := withheld(study):
        yield f"It gives no verdict on a paper's claims ({reason})."
    if record_path(study.name).is_file():
        yield "The text of this notebook describes the recorded run, and not these outputs."
        yield "Saving the notebook, as autosave does, replaces the results that it showed."
        yield 'To bring them back, set `scale = "recorded"` and choose Run All.'


def show(study: Study, figure: Figure, name: str, *data: Dataset, caption: str = "") -> None:
    """Label the figure with its data and scale, save it as PNG and PDF, and display it."""
    caption = caption or f"{_seed_count(study)} (small dots), their mean and its 95% interval"
    run = "Recorded standard run" if study.scale.is_recorded else f"{study.scale.label} scale"
    footer = f"{run.capitalize()}; {caption}."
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
    figure.savefig(png, format="png", dpi=90, bbox_inches="tight")  # text widens at a low dpi
    display(Image(png.getvalue()))


def show_table(frame: pd.DataFrame, digits: int | None = None) -> None:
    """Display a whole table, with its metrics' names in words and its missing values blank.

    Parameters
    ----------
    frame : DataFrame
        Its index is shown, unless it only numbers the rows. The name of its columns is the caption.
    digits : int, optional
        The decimals of every float. By default a column gets those that it needs, up to four.

    Examples
    --------
    >>> show_table(pd.DataFrame({"model": ["CEM"], "task_accuracy": [71.26]}), digits=1)
    model | task accuracy
    CEM | 71.3
    """
    display(markup.table(frame, digits))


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
