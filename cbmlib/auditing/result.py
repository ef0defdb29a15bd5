"""The result of an audit, with the ways to show it: as text, as JSON and as a page."""

from __future__ import annotations

import base64
import io
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd

from cbmlib.auditing.advice import steps_for
from cbmlib.auditing.answers import Answer, answers_to, as_text
from cbmlib.auditing.findings import VERDICTS, Findings, wrapped
from cbmlib.auditing.page import render_page
from cbmlib.auditing.sections import (
    audit_sections,
    explaining_sections,
    performance_sections,
    scope_of,
)
from cbmlib.data.base import Raw, Texts
from cbmlib.environment import atomic_path

FORMAT_VERSION = 1
THUMBNAIL = 128  # pixels
EXCERPT = 400  # letters


@dataclass(frozen=True, kw_only=True, repr=False)
class Audit(Findings):
    """What `audit` and `audit_model` return. It prints as plain answers, then tables.

    Information is in nats. What was not measured is None or empty. `Findings` lists every field.

    Attributes
    ----------
    answers : list of Answer
        In plain words: is the model any good, does it use its concepts, and what else does it use?
    performance : Performance or None
        The model's skill against guessing, each class's and concept's recall, and its calibration.
    finding : {"found", "none", "inconclusive", "uninformative"}
    benign, sufficient, localized, follows_concepts : {"yes", "no", "unknown"}
    reasons : dict
        Why each of those verdicts is what it is.
    advice : str
        What to try next.
    leakage, ceiling : Estimate
        I(y; representation | c) and its ceiling H(y | c), each with a 95% interval. The first is a
        raw estimate, and no amount to cite, if the finding is "inconclusive".
    found, informative : bool
        Whether a leak was found, and whether the concepts leave room for one.
    sentence : str
        The finding, with its caveats.
    candidates : dict of Candidate
        For each, the share of the leak that it `closes` and whether it `is_read`. The likeliest
        cause of the leak is first.
    label_errors : LabelErrors or None
        The rows whose concept labels the model disputes, if those explain most of the leak.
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

    @property
    def answers(self) -> list[Answer]:
        return answers_to(self)

    @property
    def steps(self) -> list[str]:
        """The advice, as a list of things to do."""
        return steps_for(self)

    @property
    def advice(self) -> str:
        return " ".join(self.steps)

    def asked_through(self, interface: str, table_rows: int | None = None) -> Audit:
        """Return a copy whose advice suits that `Situation.interface`, and a table of that size."""
        situation = replace(self.situation, interface=interface, table_rows=table_rows)
        return replace(self, situation=situation)

    def showing(self, x: Raw) -> Audit:
        """Return a copy whose page holds the examples' own images or texts."""
        rows = [example.row for example in self.examples]
        return replace(self, inputs={row: _excerpt_or_thumbnail(x, row) for row in rows})

    def placed(self, places: pd.DataFrame) -> Audit:
        """Return a copy whose rows name their place. `places` has each row's line and file."""

        def place_of(row: int) -> str:
            file = f" of {Path(places['file'].iloc[row]).name}" if "file" in places else ""
            return f"line {places['line'].iloc[row]}{file}"

        examples = [replace(example, place=place_of(example.row)) for example in self.examples]
        label_errors = self.label_errors
        if label_errors:
            rows = [replace(entry, place=place_of(entry.row)) for entry in label_errors.rows]
            label_errors = replace(label_errors, rows=rows)
        return replace(self, examples=examples, label_errors=label_errors)

    def to_dict(self) -> dict[str, Any]:
        """Return plain JSON values, the answers first. What was not measured is None or empty."""
        numbers = super().to_dict()
        answers = [vars(answer) for answer in self.answers]
        return {
            "format_version": FORMAT_VERSION,
            "answers": answers,
            "advice": self.advice,
        } | numbers

    def details(self) -> str:
        """Return the finding and the verdicts in technical words, for a terminal."""
        verdicts = [
            f"{label}: {getattr(self, name)}. {self.reasons[name]}"
            for name, (label, _) in VERDICTS.items()
        ]
        return f"{wrapped(self.sentence)}\n\n" + "\n".join(map(wrapped, verdicts))

    def save_html(self, path: str | Path, title: str = "Leakage audit") -> None:
        """Write one file with the tables and their plots, which loads nothing else."""
        with atomic_path(Path(path)) as scratch:
            scratch.write_bytes(render_page(title, self))

    def __repr__(self) -> str:
        recalls = performance_sections(self.performance) if self.performance else ()
        parts = [
            as_text(self.answers, self.steps),
            *map(str, explaining_sections(self)),
            *map(str, recalls),
            self.details(),
            wrapped(scope_of(self)),
            *map(str, audit_sections(self)),
            *map(wrapped, self.notes),
        ]
        return "\n\n".join(parts)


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
