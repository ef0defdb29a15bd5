"""An audit as titled tables of text, for the terminal and the page alike."""

import textwrap
from dataclasses import dataclass

from tabulate import tabulate

from cbmlib.auditing.result import Audit, Sides
from cbmlib.measures.field_scores import NIS_AT_CHANCE

LARGEST_PAIRS = 10
SCORES = {  # the name, and the value for concepts that do not leak
    "ctl": ("CTL, concepts-task leakage", "0"),
    "icl": ("ICL, interconcept leakage", "0"),
    "ois": ("OIS, oracle impurity", "0"),
    "nis": ("NIS, niche impurity", f"{NIS_AT_CHANCE:.3f}, if they are independent"),
}


@dataclass(frozen=True)
class Section:
    key: str  # the field of `Audit` that it shows
    title: str
    reading: str
    header: list[str]
    rows: list[list[str]]


def scope(audit: Audit) -> str:
    grouped = f" in {audit.groups:,} groups" if audit.groups else ""
    return (
        f"{audit.rows:,} rows{grouped}, {audit.classes} classes, {audit.concepts} concepts; "
        f"the {audit.estimator} estimator, seed {audit.seed}. Brackets are 95% intervals."
    )


def sections(audit: Audit) -> list[Section]:
    pairs = [(i, j, leak) for i, row in audit.between_concepts.items() for j, leak in row.items()]
    pairs.sort(key=lambda pair: -pair[2].estimate)
    found = [
        Section(
            "leakage",
            "Leakage",
            "What the representation says about the label once the true concepts are known. "
            "It is 0 with no leak, and cannot exceed the ceiling.",
            ["Quantity", "Nats"],
            [
                [f"Leakage, I(y; representation | c){_if_not_nats(audit)}", f"{audit.leakage}"],
                ["Ceiling, H(y | c)", f"{audit.ceiling}"],
                ["The label alone, H(y)", f"{audit.label_entropy:.3f}"],
            ],
        ),
        Section(
            "curve",
            "Corrections",
            "Accuracy as concept groups are set to their true values, in a random order.",
            ["Prediction", "Accuracy"],
            _curve_rows(audit),
        ),
        Section(
            "by_concept",
            "Task leakage by concept",
            "What one concept's columns say about the label beyond all the true concepts. "
            "Concepts can carry the same leak, so these do not add up.",
            ["Concept", "Nats"],
            [[name, f"{leak}"] for name, leak in audit.by_concept.items()],
        ),
        Section(
            "between_concepts",
            "Leakage between concepts",
            "What one concept's columns say about another concept, beyond its own true value. "
            "The largest pairs are listed; of many pairs, some stand out by chance.",
            ["Columns of", "About", "Nats"],
            [[i, j, f"{leak}"] for i, j, leak in pairs[:LARGEST_PAIRS]],
        ),
        Section(
            "scores",
            "The field's other scores",
            "They have no published interval, and sampling noise keeps them above the pure value.",
            ["Score", "Value", "Pure concepts give"],
            [
                [SCORES[key][0], f"{value:.3f}", SCORES[key][1]]
                for key, value in audit.scores.items()
            ],
        ),
        Section(
            "sufficiency",
            "Sufficiency",
            "Whether the residual keeps all that the input says about the label beyond the "
            "concepts. It does if the difference is near 0.",
            ["The residual, I(y; R | c)", "The input, I(y; x | c)", "Difference"],
            [_cells(audit.sufficiency)] if audit.sufficiency else [],
        ),
        Section(
            "localization",
            "Localization",
            "Whether what a concept alone says about the label is found only in the part that a "
            "correction overwrites. It is if the difference is near 0.",
            ["Concept", "Its aligned part", "Its true value", "Difference"],
            [[name, *_cells(sides)] for name, sides in audit.localization.items()],
        ),
    ]
    return [section for section in found if section.rows]


def as_text(audit: Audit) -> str:
    blocks = [textwrap.fill(text, 100) for text in (audit.sentence, scope(audit), *audit.notes)]
    for section in sections(audit):
        rows = [[printable(cell) for cell in row] for row in section.rows]
        blocks.append(f"{section.title}\n{tabulate(rows, section.header, disable_numparse=True)}")
    return "\n\n".join(blocks)


def printable(name: str) -> str:
    """Without line breaks or a terminal's control codes."""
    return "".join(letter if letter.isprintable() else " " for letter in name)


def _if_not_nats(audit: Audit) -> str:
    return "" if audit.unit == "nats" else ", as a divergence"


def _curve_rows(audit: Audit) -> list[list[str]]:
    if not audit.curve:
        return []
    accuracies = {
        "Without corrections": audit.curve[0],
        "With every concept corrected": audit.curve[-1],
        "The majority answer": audit.baselines["majority"],
        "Looked up from the true concepts": audit.baselines["concepts-only"],
    }
    return [[name, f"{accuracy:.1%}"] for name, accuracy in accuracies.items()]


def _cells(sides: Sides) -> list[str]:
    return [f"{sides.left}", f"{sides.right}", f"{sides.difference}"]
