"""An audit's numbers as titled tables, each with a text on how to read it and perhaps a plot.

y is the label, c the true concepts and x the model's input. The *ceiling* H(y | c) is the most that
a representation could leak. Its *aligned* part is what an intervention overwrites, and its
*residual* R is the rest. An `Estimate` prints as a value with its 95% interval.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from cbmlib.auditing import plots
from cbmlib.auditing.agreement import MOST_GROUPS
from cbmlib.auditing.findings import Candidate, Findings, printable
from cbmlib.auditing.performance import Performance, Recall
from cbmlib.measures.benign import Sides
from cbmlib.measures.field_scores import NIS_AT_CHANCE

if TYPE_CHECKING:
    from matplotlib.figure import Figure

LARGEST_PAIRS = 10
LISTED_ROWS = 20
SCORES = {  # the name, and the value for concepts that do not leak
    "ctl": ("CTL, concepts-task leakage", "0"),
    "icl": ("ICL, interconcept leakage", "0"),
    "ois": ("OIS, oracle impurity", "0"),
    "nis": ("NIS, niche impurity", f"{NIS_AT_CHANCE:.3f}, if they are independent"),
}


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


def explaining_sections(audit: Findings) -> Iterator[Section]:
    """Yield what the leak may be: the candidates, and the rows that may be mislabelled."""
    if audit.candidates:
        yield Section(
            "Candidates for what else it uses",
            "The likeliest come first. Closes is the share of the leak that would go if the column "
            "were a concept. Whatever predicts the label closes a leak, so that does not show that "
            "the model uses it. The last column does: it compares rows of the same concepts and "
            "label. A yes means that the model reads it, or something that goes with it. Only you "
            "can say whether that is a real sign or a shortcut. Brackets are 95% intervals.",
            ["Candidate", "Rows", "Closes", "Is it read?"],
            [[name, *_candidate_cells(candidate)] for name, candidate in audit.candidates.items()],
        )
    if audit.label_errors:
        rows = audit.label_errors.rows
        yield Section(
            "Concept labels to check",
            f"In {len(rows):,} rows the model sees a concept otherwise than it is labelled, and "
            f"that explains {audit.label_errors.closes:.0%} of the leak. Either those labels are "
            "wrong, or the model bends its concepts to fit the class. The most telling rows come "
            "first, and the JSON has them all under label_errors.",
            ["Line" if rows[0].place else "Row, from 0", "Disputed concepts"],
            [
                [entry.place or str(entry.row), ", ".join(entry.concepts)]
                for entry in rows[:LISTED_ROWS]
            ],
        )


def _candidate_cells(candidate: Candidate) -> list[str]:
    """Return a candidate's rows, the share that it closes, and whether it is read."""
    return [
        f"{candidate.rows:,}",
        f"{candidate.closes:z.0%}" if candidate.closes else "",
        f"unknown: {candidate.reason}" if candidate.reason else candidate.is_read,
    ]


def performance_sections(performance: Performance) -> Iterator[Section]:
    """Yield the recall of each class and concept, and the quality of the probabilities."""
    poor = performance.poor_classes
    yield Section(
        "Recall of each class",
        "Of the rows that truly belong to a class, the share that the model puts there. A high "
        "accuracy can hide a class that is mostly missed. Brackets are 95% intervals.",
        ["Class", "Recall", ""],
        [
            [name, _recall_cell(recall), "poor" if name in poor else ""]
            for name, recall in performance.class_recall.items()
        ],
    )

    present = performance.concept_recall
    absent = performance.concept_specificity
    poor = performance.poor_concepts
    if present or absent:
        yield Section(
            "Recall of each concept",
            "How often the model sees a concept where it is truly present, and how often it rules "
            "it out where it is absent. For a concept with several states, each state has a row.",
            ["Concept", "Seen where present", "Ruled out where absent", ""],
            [
                [
                    name,
                    _recall_cell(present.get(name)),
                    _recall_cell(absent.get(name)),
                    "poor" if name in poor or f"not {name}" in poor else "",
                ]
                for name in present | absent
            ],
        )

    error = performance.calibration_error
    noise = performance.calibration_noise
    reading = (
        "This model's error is more than chance explains."
        if error > noise
        else "This model's error is within that, so these rows show no fault, and may hide one."
    )
    yield Section(
        "Can its probabilities be trusted?",
        "A calibrated model is right 8 times in 10 when it is 80% sure. The calibration error is "
        "the average gap between the two. Chance alone leaves a gap, the more so in few rows. "
        f"{reading} Log loss scores the probabilities as a whole, and lower is better. Guessing "
        "gives every row the classes' frequencies.",
        ["Quantity", "Value"],
        [
            ["Calibration error", f"{error:.1%}"],
            [f"What chance can give in {performance.rows:,} rows", f"up to {noise:.1%}"],
            ["How sure it is, on average", f"{performance.confidence:.1%}"],
            ["How often it is right", f"{performance.accuracy:.1%}"],
            ["Its log loss", f"{performance.log_loss:.3f}"],
            ["The log loss of guessing", f"{performance.guessing_log_loss:.3f}"],
            ["Its gain over guessing", f"{performance.skill.gain}"],
        ],
    )


def _recall_cell(recall: Recall | None) -> str:
    """Return a recall with its interval and its counts, or an empty cell if there is none."""
    return f"{recall.share:.0%}, {recall.found:,} of {recall.rows:,}" if recall else ""


def scope_of(audit: Findings) -> str:
    """Return the sentences that say which model, layer, rows and estimator were audited.

    `groups` counts the sets of rows that belong together, as one patient's do. L_int is the task
    loss with every concept set to its true value. An audit of plain arrays names no model.
    """
    grouped = f" in {audit.groups:,} groups" if audit.groups else ""
    weight = "" if audit.lint_weight is None else f", with an L_int weight of {audit.lint_weight:g}"
    subject = f"{audit.model}{weight}. The layer scored is {audit.layer}. " if audit.model else ""
    return (
        f"{subject}{audit.rows_used:,} rows{grouped}, {audit.classes} classes, "
        f"{audit.concepts} {'concept' if audit.concepts == 1 else 'concepts'}; "
        f"the {audit.estimator} estimator, seed {audit.seed}. Brackets are 95% intervals."
    )


def audit_sections(audit: Findings) -> Iterator[Section]:
    """Yield a section for each thing that the audit measured.

    A field of the audit that was not measured is None or empty. Each section's second text says
    what its numbers mean. An inconclusive audit shows no amount of leakage, of any kind.
    """
    if audit.by_concept and audit.conclusive:
        yield Section(
            "Which concepts leak",
            "What one concept's columns say about the label beyond all the true concepts. "
            "Concepts can carry the same leak, so these do not add up. Side units are not listed.",
            ["Concept", "Nats"],
            [[name, f"{leak}"] for name, leak in audit.by_concept.items()],
            plot=partial(plots.estimates, audit.by_concept),
        )

    if audit.conclusive:
        yield _leakage_section(audit)

    agreements = [[name, f"{share:z.2f}"] for name, share in audit.what_if_by_concept.items()]
    if audit.what_if_agreement:
        agreements.insert(0, ["All concepts at once", f"{audit.what_if_agreement:z.2f}"])
    if agreements:
        yield Section(
            "What-ifs",
            "Each row is given another row's concepts. The agreement is how much of the change "
            "that those call for the model makes: 0 if it ignores them, and 1 if it follows them. "
            "This tests the model's own answer, and not the anchored one. A concept is listed "
            "only if changing it alone clearly calls for a change. If many do, the "
            f"{MOST_GROUPS} that matter most are tested.",
            ["What is changed", "What-if agreement"],
            agreements,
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

    if audit.between_concepts and audit.conclusive:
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

    if audit.scores and audit.conclusive:
        yield Section(
            "The field's other scores",
            "They have no published interval, and sampling noise keeps them above the pure value.",
            ["Score", "Value", "Pure concepts give"],
            [[name, f"{audit.scores[key]:.3f}", pure] for key, (name, pure) in SCORES.items()],
        )

    if audit.sufficiency and audit.conclusive:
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


def _leakage_section(audit: Findings) -> Section:
    """Return the amount of leakage, beside the most that it could be."""
    # Only the matrix estimator sets this: its value, less that on rows shuffled to remove any leak.
    # It is not in nats, so the ceiling is not drawn beside it.
    if audit.above_permuted:
        quantity = "Leakage, I(y; representation | c), as a divergence"
        drawn = {"above permuted rows": audit.above_permuted}
    else:
        quantity = "Leakage, I(y; representation | c)"
        drawn = {"leakage": audit.leakage, "ceiling": audit.ceiling}
    return Section(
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


def _cells(sides: Sides) -> list[str]:
    """Return a condition's two sides and their difference, as the cells of a table's row.

    The condition is sufficiency or localization. Its left side is what a part of the model says
    about the label, and its right side is what that part should say.
    """
    return [f"{sides.left}", f"{sides.right}", f"{sides.difference}"]
