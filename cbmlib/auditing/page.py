"""An audit as its reader sees it: titled tables, as text and as one HTML page.

y is the label, c the true concepts and x the model's input. The *ceiling* H(y | c) is the most that
a representation could leak. Its *aligned* part is what an intervention overwrites, and its
*residual* R is the rest. An `Estimate` prints as a value with its 95% interval.
"""

from __future__ import annotations

import base64
import io
import textwrap
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from jinja2 import Environment, PackageLoader

from cbmlib import __version__
from cbmlib.auditing import plots
from cbmlib.auditing.findings import Findings, printable
from cbmlib.data.base import Raw, Texts
from cbmlib.environment import atomic_path
from cbmlib.measures.benign import Sides
from cbmlib.measures.field_scores import NIS_AT_CHANCE

if TYPE_CHECKING:
    from matplotlib.figure import Figure

LARGEST_PAIRS = 10
THUMBNAIL = 128  # pixels
EXCERPT = 400  # letters
QUESTIONS = {
    "sufficient": ("Sufficient", "Does the residual keep all that the concepts lack?"),
    "localized": ("Localized", "Is what a concept says only where an intervention overwrites it?"),
    "follows_concepts": ("Follows its concepts", "Does its own answer change when they do?"),
    "benign": ("Benign", "Yes if sufficient and localized, and no if any answer is no."),
}
SCORES = {  # the name, and the value for concepts that do not leak
    "ctl": ("CTL, concepts-task leakage", "0"),
    "icl": ("ICL, interconcept leakage", "0"),
    "ois": ("OIS, oracle impurity", "0"),
    "nis": ("NIS, niche impurity", f"{NIS_AT_CHANCE:.3f}, if they are independent"),
}


@dataclass(frozen=True, kw_only=True, repr=False)
class Audit(Findings):
    """What `audit` and `audit_model` return. It prints as a sentence and tables.

    Information is in nats. What was not measured is None or empty. `Findings` lists every field.

    Attributes
    ----------
    finding : {"found", "none", "inconclusive", "uninformative"}
    benign, sufficient, localized, follows_concepts : {"yes", "no", "unknown"}
    advice : str
        What to try next.
    leakage, ceiling : Estimate
        I(y; representation | c) and its ceiling H(y | c), each with a 95% interval.
    found, informative : bool
        Whether a leak was found, and whether the concepts leave room for one.
    sentence : str
        The finding, with its caveats.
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

    inputs: dict[int, dict[str, str]] = field(default_factory=dict)  # of the examples, by row

    def showing(self, x: Raw) -> Audit:
        """Return a copy whose page holds the examples' own images or texts."""
        rows = [example.row for example in self.examples]
        return replace(self, inputs={row: _excerpt_or_thumbnail(x, row) for row in rows})

    def placed(self, places: pd.DataFrame) -> Audit:
        """Return a copy whose examples name their place. `places` has each row's line and file."""
        examples = []
        for example in self.examples:
            place = places.iloc[example.row]
            file = f" of {Path(place['file']).name}" if "file" in place else ""
            examples.append(replace(example, place=f"line {place['line']}{file}"))
        return replace(self, examples=examples)

    def summary(self) -> list[str]:
        """Return the paragraphs that lead the text."""
        verdicts = "; ".join(
            f"{label}: {getattr(self, name)}" for name, (label, _) in QUESTIONS.items()
        )
        return [
            self.sentence,
            f"{self.headline} {verdicts.capitalize()}.",
            f"Advice: {self.advice}",
        ]

    def save_html(self, path: str | Path, title: str = "Leakage audit") -> None:
        """Write one file with the tables and their plots, which loads nothing else."""
        with atomic_path(Path(path)) as scratch:
            scratch.write_bytes(render_page(title, self))

    def __repr__(self) -> str:
        opening = [textwrap.fill(text, 100) for text in [*self.summary(), _scope(self)]]
        tables = [str(section) for section in _sections(self)]
        notes = [textwrap.fill(note, 100) for note in self.notes]
        return "\n\n".join(opening + tables + notes)


def _excerpt_or_thumbnail(x: Raw, row: int) -> dict[str, str]:
    """Return the start of a row's text as {"text": ...}, or its picture as {"image": data URL}.

    `x` holds a dataset's raw texts or images, and `x.open` gives one image in Pillow's form.
    """
    if isinstance(x, Texts):
        text = x.items[row]
        return {"text": text if len(text) <= EXCERPT else f"{text[:EXCERPT]}…"}
    image = x.open(row)
    image.thumbnail((THUMBNAIL, THUMBNAIL))
    buffer = io.BytesIO()
    image.save(buffer, "jpeg", quality=90)
    return {"image": "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()}


@dataclass(frozen=True)
class Section:
    """A titled table. A page also shows how to read it, and its plot."""

    title: str
    reading: str
    header: list[str]
    rows: list[list[str]]
    plot: Callable[[], Figure] | None = None

    def __str__(self) -> str:
        from tabulate import tabulate  # which a bare host may lack, like Matplotlib

        rows = [[printable(cell) for cell in row] for row in self.rows]
        return f"{self.title}\n{tabulate(rows, self.header, disable_numparse=True)}"


def render_page(
    title: str,
    audit: Audit | None,
    notes: Sequence[str] = (),
    first: Sequence[Section] = (),
) -> bytes:
    """Return the page: the verdict, where the leak is, the sections `first`, the rest, and notes.

    Users' names are escaped, and plots are inert images.
    """
    sections = list(_sections(audit)) if audit else []
    leading = [sections.pop(0)] if audit and audit.by_concept else []
    sections = [*first, *sections]
    template = Environment(loader=PackageLoader(__package__, ""), autoescape=True, trim_blocks=True)
    text = template.get_template("page.html").render(
        title=title,
        audit=audit,
        scope=_scope(audit) if audit else "",
        notes=[*notes, *(audit.notes if audit else ())],
        questions=QUESTIONS,
        shares=_shares(audit) if audit else {},
        leading=leading,
        sections=sections,
        plots={part.title: _as_svg_url(part.plot) for part in leading + sections if part.plot},
        version=__version__,
    )
    return text.encode("utf-8", errors="replace")


def _shares(audit: Audit) -> dict[str, float]:
    """Split H(y) into the nats that the concepts give, those of a found leak, and the rest.

    The page draws them as one bar. They are clipped, so that none is negative and they add up to
    the label's entropy H(y). The leak is always by the audit's own, "nested", estimator: where
    another one gave `leakage`, `held_out` has the nested estimate on unseen rows.
    """
    ceiling = float(np.clip(audit.ceiling.estimate, 0, audit.label_entropy))
    nats = audit.leakage.estimate if audit.estimator == "nested" else audit.held_out
    leak = float(np.clip(nats or 0, 0, ceiling)) if audit.found else 0.0
    return {"concepts": audit.label_entropy - ceiling, "leak": leak, "left": ceiling - leak}


def _as_svg_url(plot: Callable[[], Figure]) -> str:
    """Draw a plot, and return it as a data URL that is the same in every run."""
    import matplotlib

    buffer = io.BytesIO()
    # The browser sets the text, in its own fonts: Matplotlib's lacks most scripts, and its warnings
    # of that are moot. A fixed salt for the SVG's ids, and no date, keep the bytes the same.
    with (
        matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "", "text.usetex": False}),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        plot().savefig(buffer, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()


def _scope(audit: Audit) -> str:
    """Return the sentences that say which model, layer, rows and estimator were audited.

    `groups` counts the sets of rows that belong together, as one patient's do. L_int is the task
    loss with every concept set to its true value. An audit of plain arrays names no model.
    """
    grouped = f" in {audit.groups:,} groups" if audit.groups else ""
    weight = "" if audit.lint_weight is None else f", with an L_int weight of {audit.lint_weight:g}"
    subject = f"{audit.model}{weight}. The layer scored is {audit.layer}. " if audit.model else ""
    return (
        f"{subject}{audit.rows_used:,} rows{grouped}, {audit.classes} classes, "
        f"{audit.concepts} concepts; "
        f"the {audit.estimator} estimator, seed {audit.seed}. Brackets are 95% intervals."
    )


def _sections(audit: Audit) -> Iterator[Section]:
    """Yield a section for each thing that the audit measured.

    A field of the audit that was not measured is None or empty. Each section's second text says
    what its numbers mean.
    """
    if audit.by_concept:
        yield Section(
            "Which concepts leak",
            "What one concept's columns say about the label beyond all the true concepts. "
            "Concepts can carry the same leak, so these do not add up. Side units are not listed.",
            ["Concept", "Nats"],
            [[name, f"{leak}"] for name, leak in audit.by_concept.items()],
            plot=partial(plots.estimates, audit.by_concept),
        )

    # Only the matrix estimator sets this: its value, less that on rows shuffled to remove any leak.
    # It is not in nats, so the ceiling is not drawn beside it.
    if audit.above_permuted:
        quantity = "Leakage, I(y; representation | c), as a divergence"
        drawn = {"above permuted rows": audit.above_permuted}
    else:
        quantity = "Leakage, I(y; representation | c)"
        drawn = {"leakage": audit.leakage, "ceiling": audit.ceiling}
    yield Section(
        "Leakage",
        "What the representation says about the label once the true concepts are known. "
        "It is 0 with no leak, and cannot exceed the ceiling.",
        ["Quantity", "Nats"],
        [
            [quantity, f"{audit.leakage}"],
            ["Ceiling, H(y | c)", f"{audit.ceiling}"],
            ["The label alone, H(y)", f"{audit.label_entropy:.3f}"],
        ],
        plot=partial(plots.estimates, drawn, audit.unit),
    )

    if audit.what_if_agreement:
        yield Section(
            "What-ifs",
            "Each row is given another row's concepts. The agreement is how much of the change "
            "that those call for the model makes: 0 if it ignores them, and 1 if it follows them. "
            "This tests the model's own answer, and not the anchored one.",
            ["Quantity", "Value"],
            [["What-if agreement of its own answer", f"{audit.what_if_agreement:z.2f}"]],
        )

    if audit.curve:
        yield Section(
            "Interventions",
            "Accuracy as concept groups are set to their true values, in a random order.",
            ["Prediction", "Accuracy"],
            [
                ["Without interventions", f"{audit.curve[0]:.1%}"],
                ["With every concept intervened on", f"{audit.curve[-1]:.1%}"],
                ["The majority answer", f"{audit.baselines['majority']:.1%}"],
                ["Looked up from the true concepts", f"{audit.baselines['concepts-only']:.1%}"],
            ],
            plot=partial(plots.curves, {"the model": audit.curve}, audit.baselines),
        )

    if audit.between_concepts:
        leaks = audit.between_concepts
        pairs = [(i, j, leak) for i, row in leaks.items() for j, leak in row.items()]
        pairs.sort(key=lambda pair: -pair[2].estimate)
        yield Section(
            "Leakage between concepts",
            "What one concept's columns say about another concept, beyond its own true value. "
            "The largest pairs are listed; of many pairs, some stand out by chance.",
            ["Columns of", "About", "Nats"],
            [[i, j, f"{leak}"] for i, j, leak in pairs[:LARGEST_PAIRS]],
            plot=partial(plots.between_concepts, leaks),
        )

    if audit.scores:
        yield Section(
            "The field's other scores",
            "They have no published interval, and sampling noise keeps them above the pure value.",
            ["Score", "Value", "Pure concepts give"],
            [[name, f"{audit.scores[key]:.3f}", pure] for key, (name, pure) in SCORES.items()],
        )

    if audit.sufficiency:
        drawn = {"the residual": audit.sufficiency.left, "the input": audit.sufficiency.right}
        yield Section(
            "Sufficiency",
            "Whether the residual keeps all that the input says about the label beyond the "
            "concepts. Only a negative difference counts against it.",
            ["The residual, I(y; R | c)", "The input, I(y; x | c)", "Difference"],
            [_cells(audit.sufficiency)],
            plot=partial(plots.estimates, drawn),
        )

    if audit.localization:
        yield Section(
            "Localization",
            "Whether what a concept alone says about the label is found only in the part that an "
            "intervention overwrites. Only a negative difference counts against it.",
            ["Concept", "Its aligned part", "Its true value", "Difference"],
            [[name, *_cells(sides)] for name, sides in audit.localization.items()],
            plot=partial(plots.localization, audit),
        )


def _cells(sides: Sides) -> list[str]:
    """Return a condition's two sides and their difference, as the cells of a table's row.

    The condition is sufficiency or localization. Its left side is what a part of the model says
    about the label, and its right side is what that part should say.
    """
    return [f"{sides.left}", f"{sides.right}", f"{sides.difference}"]
