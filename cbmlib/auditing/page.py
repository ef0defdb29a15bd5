"""An audit as its reader sees it: titled tables, as text and as one HTML page."""

import base64
import io
import textwrap
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import matplotlib
from jinja2 import Environment, PackageLoader
from matplotlib.figure import Figure
from tabulate import tabulate

from cbmlib import __version__
from cbmlib.auditing import plots
from cbmlib.auditing.findings import Findings, Sides, printable
from cbmlib.environment import atomic_path
from cbmlib.measures.field_scores import NIS_AT_CHANCE

LARGEST_PAIRS = 10
SCORES = {  # the name, and the value for concepts that do not leak
    "ctl": ("CTL, concepts-task leakage", "0"),
    "icl": ("ICL, interconcept leakage", "0"),
    "ois": ("OIS, oracle impurity", "0"),
    "nis": ("NIS, niche impurity", f"{NIS_AT_CHANCE:.3f}, if they are independent"),
}


class Audit(Findings):
    """What `audit` and `audit_model` return. It prints as a sentence and tables.

    Information is in nats. What was not measured is None or empty. `Findings` lists every field.

    Attributes
    ----------
    leakage, ceiling : Estimate
        I(y; representation | c) and its ceiling H(y | c), each with a 95% interval.
    found, informative : bool
        Whether a leak was found, and whether the concepts leave room for one.
    sentence : str
        The verdict, with its caveats.
    by_concept, between_concepts : dict
        What each concept's columns say about the label, and about each other concept.
    sufficiency : Sides or None
    localization : dict of Sides
        Definition 5.1: the two sides of each condition, and their difference.

    Examples
    --------
    >>> import cbmlib
    >>> y = [0, 1] * 50
    >>> result = cbmlib.audit(concepts=y, labels=y, representation=y)
    >>> result.informative, result.to_dict()["rows"]  # the concept fixes the label
    (False, 100)
    """

    def save_html(self, path: str | Path, title: str = "Leakage audit") -> None:
        """Write one file with the tables and their plots, which loads nothing else."""
        write_page(Path(path), title, self)

    def __repr__(self) -> str:
        blocks = [textwrap.fill(text, 100) for text in (self.sentence, _scope(self), *self.notes)]
        return "\n\n".join([*blocks, *map(str, _sections(self))])


@dataclass(frozen=True)
class Section:
    title: str
    reading: str
    header: list[str]
    rows: list[list[str]]
    plot: Callable[[], Figure] | None = None

    def __str__(self) -> str:
        rows = [[printable(cell) for cell in row] for row in self.rows]
        return f"{self.title}\n{tabulate(rows, self.header, disable_numparse=True)}"


def write_page(
    path: Path,
    title: str,
    audit: Audit | None,
    notes: Sequence[str] = (),
    first: Sequence[Section] = (),
) -> None:
    """`notes` and the sections `first` come before the audit's own. Without one, they say why.

    Users' names are escaped, and plots are inert images.
    """
    sections = [*first, *(_sections(audit) if audit else [])]
    template = Environment(loader=PackageLoader(__package__, ""), autoescape=True, trim_blocks=True)
    text = template.get_template("page.html").render(
        title=title,
        audit=audit,
        scope=_scope(audit) if audit else "",
        notes=[*notes, *(audit.notes if audit else ())],
        sections=sections,
        plots={own.title: _image(own.plot) for own in sections if own.plot},
        version=__version__,
    )
    with atomic_path(path) as scratch:
        scratch.write_text(text, "utf-8", errors="replace")


def _image(plot: Callable[[], Figure]) -> str:
    buffer = io.BytesIO()
    # The browser sets the text, in its own fonts: Matplotlib's lacks most scripts.
    with (
        matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "", "text.usetex": False}),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        plot().savefig(buffer, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()


def _scope(audit: Audit) -> str:
    grouped = f" in {audit.groups:,} groups" if audit.groups else ""
    return (
        f"{audit.rows:,} rows{grouped}, {audit.classes} classes, {audit.concepts} concepts; "
        f"the {audit.estimator} estimator, seed {audit.seed}. Brackets are 95% intervals."
    )


def _sections(audit: Audit) -> list[Section]:
    pairs = [(i, j, leak) for i, row in audit.between_concepts.items() for j, leak in row.items()]
    pairs.sort(key=lambda pair: -pair[2].estimate)
    unit = "" if audit.unit == "nats" else ", as a divergence"
    found = [
        Section(
            "Leakage",
            "What the representation says about the label once the true concepts are known. "
            "It is 0 with no leak, and cannot exceed the ceiling.",
            ["Quantity", "Nats"],
            [
                [f"Leakage, I(y; representation | c){unit}", f"{audit.leakage}"],
                ["Ceiling, H(y | c)", f"{audit.ceiling}"],
                ["The label alone, H(y)", f"{audit.label_entropy:.3f}"],
            ],
            partial(plots.leakage, audit),
        ),
        Section(
            "Interventions",
            "Accuracy as concept groups are set to their true values, in a random order.",
            ["Prediction", "Accuracy"],
            _curve_rows(audit),
            partial(plots.curve, audit),
        ),
        Section(
            "Task leakage by concept",
            "What one concept's columns say about the label beyond all the true concepts. "
            "Concepts can carry the same leak, so these do not add up.",
            ["Concept", "Nats"],
            [[name, f"{leak}"] for name, leak in audit.by_concept.items()],
            partial(plots.by_concept, audit),
        ),
        Section(
            "Leakage between concepts",
            "What one concept's columns say about another concept, beyond its own true value. "
            "The largest pairs are listed; of many pairs, some stand out by chance.",
            ["Columns of", "About", "Nats"],
            [[i, j, f"{leak}"] for i, j, leak in pairs[:LARGEST_PAIRS]],
            partial(plots.between_concepts, audit),
        ),
        Section(
            "The field's other scores",
            "They have no published interval, and sampling noise keeps them above the pure value.",
            ["Score", "Value", "Pure concepts give"],
            [
                [SCORES[key][0], f"{value:.3f}", SCORES[key][1]]
                for key, value in audit.scores.items()
            ],
        ),
        Section(
            "Sufficiency",
            "Whether the residual keeps all that the input says about the label beyond the "
            "concepts. It does if the difference is near 0.",
            ["The residual, I(y; R | c)", "The input, I(y; x | c)", "Difference"],
            [_cells(audit.sufficiency)] if audit.sufficiency else [],
            partial(plots.sufficiency, audit),
        ),
        Section(
            "Localization",
            "Whether what a concept alone says about the label is found only in the part that an "
            "intervention overwrites. It is if the difference is near 0.",
            ["Concept", "Its aligned part", "Its true value", "Difference"],
            [[name, *_cells(sides)] for name, sides in audit.localization.items()],
            partial(plots.localization, audit),
        ),
    ]
    return [section for section in found if section.rows]


def _curve_rows(audit: Audit) -> list[list[str]]:
    if not audit.curve:
        return []
    accuracies = {
        "Without interventions": audit.curve[0],
        "With every concept intervened on": audit.curve[-1],
        "The majority answer": audit.baselines["majority"],
        "Looked up from the true concepts": audit.baselines["concepts-only"],
    }
    return [[name, f"{accuracy:.1%}"] for name, accuracy in accuracies.items()]


def _cells(sides: Sides) -> list[str]:
    return [f"{sides.left}", f"{sides.right}", f"{sides.difference}"]
