"""What an audit found, as numbers, as a sentence and as JSON."""

import textwrap
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from cbmlib.auditing.performance import Performance
from cbmlib.measures import Estimate
from cbmlib.measures.benign import Sides

FOLLOWS = 0.5  # of the change that the concepts call for
IGNORES = 0.25
NOT_STORED = ("situation", "inputs")
NOT_COVERED = (
    "That says nothing of shortcuts, such as a watermark or a scanner that gives the label away, "
    "nor of a shift to other data."
)
VERDICTS = {  # each one's title and question
    "sufficient": ("Sufficient", "Does the residual keep all that the concepts lack?"),
    "localized": ("Localized", "Is what a concept says only where an intervention overwrites it?"),
    "follows_concepts": ("Follows its concepts", "Does its own answer change when they do?"),
    "benign": ("Benign", "Is its leak sufficient and localized, with no other answer against it?"),
}


@dataclass(frozen=True, kw_only=True)
class Situation:
    """What the advice must know of the user and their model. It is no part of the JSON."""

    # How the audit was asked for. In Python: "arrays", "own model" or "cbmlib model". By a command:
    # "table", "npz" or "train".
    interface: str = "arrays"
    table_rows: int | None = None  # of the user's whole table, if the audit got only its test rows
    remedy: str = ""  # for an inconclusive finding: "rows", or a key of `advice.REMEDIES`
    has_residual: bool = True  # or may have: the head reads more than interventions overwrite
    knows_aligned: bool = False  # whether every concept's aligned columns are known
    input_names: tuple[str, ...] = ()  # of the columns that are the model's inputs, if known


@dataclass(frozen=True)
class Example:
    """A row whose label the concepts miss, and the leak gives."""

    row: int  # from 0, among the rows that were given
    label: str
    from_concepts: str
    place: str = ""  # in the user's table, if there is one


@dataclass(frozen=True)
class Candidate:
    """What an audit found of a column that is not a concept, and that might explain the leak."""

    # The share of the leak that would go if it were a concept. None if no leak was found, or if too
    # few rows or classes have it. Whatever predicts the label closes a leak, seen or unseen.
    closes: Estimate | None
    # "yes" if the model reads it, or something that goes with it; else "no" or "unknown".
    is_read: str
    reason: str  # for "unknown"
    rows: int  # of those audited, in which it is filled in

    @property
    def closes_some(self) -> bool:
        return self.closes is not None and self.closes.low > 0


@dataclass(frozen=True)
class DisputedRow:
    """A row in which the model sees some concepts otherwise than they are labelled."""

    row: int  # from 0, among the rows that were given
    concepts: list[str]
    place: str = ""  # in the user's table, if there is one

    @property
    def where(self) -> str:
        return self.place or f"row {self.row}"


@dataclass(frozen=True)
class LabelErrors:
    """The rows whose concept labels may be wrong, and the share of the leak that they explain."""

    closes: Estimate
    rows: list[DisputedRow]  # first those in which the leak says most


@dataclass(frozen=True, kw_only=True, repr=False)
class Findings:
    """The numbers of an `Audit`. Information is in nats. What was not measured is None or empty."""

    rows: int
    rows_used: int
    classes: int
    concepts: int
    groups: int | None
    blank_concepts: int  # cells
    estimator: str
    seed: int
    model: str | None = None
    lint_weight: float | None = None
    layer: str | None = None
    finding: str  # "found", "none", "inconclusive" or "uninformative"
    reason: str  # for "none" and "inconclusive"
    smallest_leak: float | None  # that was found when planted, if the finding is "none"
    # For "inconclusive", where they are known:
    rows_needed: int | None = None  # about how many audited rows in all would settle it
    leakage_at_most: float | None = None
    # Each is "yes", "no" or "unknown".
    benign: str = "unknown"
    sufficient: str = "unknown"
    localized: str = "unknown"
    follows_concepts: str = "unknown"
    reasons: dict[str, str] = field(default_factory=dict)  # for each of those four
    performance: Performance | None = None  # if the model's predictions are known
    leakage: Estimate  # I(y; representation | concepts); not to be cited if "inconclusive"
    ceiling: Estimate  # H(y | concepts)
    label_entropy: float  # H(y)
    predictable: bool  # whether the concepts or the representation were seen to say anything of y
    lone_rows: float  # the share whose concepts no row of the other folds has
    held_out: float | None = None  # the nested estimate on unseen rows alone
    above_permuted: Estimate | None = None  # the matrix estimate, less its value with no leak
    by_concept: dict[str, Estimate] = field(default_factory=dict)  # I(y; its columns | concepts)
    # [i][j] is I(c_j; i's columns | c_i)
    between_concepts: dict[str, dict[str, Estimate]] = field(default_factory=dict)
    scores: dict[str, float] = field(default_factory=dict)  # "ctl", "icl", "ois" and "nis"
    sufficiency: Sides | None = None  # I(y; R | C) and I(y; x | C)
    localization: dict[str, Sides] = field(default_factory=dict)
    what_if_agreement: Estimate | None = None  # 0 if it ignores the concepts, 1 if it follows them
    what_if_by_concept: dict[str, Estimate] = field(default_factory=dict)  # where one matters
    candidates: dict[str, Candidate] = field(default_factory=dict)  # the likeliest cause first
    label_errors: LabelErrors | None = None  # if they may explain most of a found leak
    examples: list[Example] = field(default_factory=list)
    curve: list[Estimate] = field(default_factory=list)  # accuracy after 0, 1, ... interventions
    baselines: dict[str, Estimate] = field(default_factory=dict)  # accuracies, beside the curve
    notes: list[str] = field(default_factory=list)
    # These two are no part of the JSON.
    situation: Situation = Situation()
    inputs: dict[int, dict[str, str]] = field(default_factory=dict)  # of the examples, by row

    @property
    def unit(self) -> str:
        return "divergence" if "matrix" in self.estimator else "nats"

    @property
    def found(self) -> bool:
        return self.finding == "found"

    @property
    def informative(self) -> bool:
        return self.finding != "uninformative"

    @property
    def conclusive(self) -> bool:
        return self.finding != "inconclusive"

    @property
    def leaked_share(self) -> float:
        """The share of the ceiling that a found leak fills, by the audit's own estimator."""
        if not self.found:
            return 0.0
        nats = self.leakage.estimate if self.estimator == "nested" else self.held_out or 0
        return min(max(nats, 0) / self.ceiling.estimate, 1.0)

    @property
    def ignored_concepts(self) -> list[str]:
        """The concepts that the model seems to ignore, and clearly does not follow."""
        return [
            name
            for name, agreement in self.what_if_by_concept.items()
            if agreement.estimate < IGNORES and agreement.high < FOLLOWS
        ]

    @property
    def suspects(self) -> dict[str, Candidate]:
        """The candidates that are read, and the likeliest if it closes some and may be read."""
        return {
            name: candidate
            for place, (name, candidate) in enumerate(self.candidates.items())
            if candidate.is_read == "yes"
            or (place == 0 and candidate.is_read == "unknown" and candidate.closes_some)
        }

    @property
    def more_rows(self) -> int | None:
        """About how many rows the user must add to their table to settle the finding."""
        if not self.rows_needed or self.rows_needed <= self.rows_used:
            return None
        table_rows = self.situation.table_rows or self.rows
        return rows_to_add(self.rows_needed, self.rows_used, table_rows)

    @property
    def warning(self) -> str:
        """The sentence that must precede all others, if the model may be no better than a guess."""
        if self.performance:
            return self.performance.skill.warning("The model")
        if self.predictable or not self.conclusive:  # what left a leak open may hide a skill too
            return ""
        return (
            "The model may be no better than guessing: neither the concepts nor the representation "
            "were seen to say anything of the label."
        )

    @property
    def sentence(self) -> str:
        """The finding, with its amount if it has one, and its caveats."""
        return f"{self.warning} {self._finding_in_full()}".strip()

    def _finding_in_full(self) -> str:
        """Return the `sentence` without any warning on the model's skill."""
        if not self.conclusive:
            parts = ["This audit is inconclusive.", self.reason]
            if self.leakage_at_most is not None:
                parts.append(f"Any leak is at most {self.leakage_at_most:.2f} nats.")
            if self.more_rows:
                parts.append(f"About {self.more_rows:,} more rows would settle it.")
            return " ".join(parts)
        if self.estimator == "nested":
            measured = (
                f"the representation holds {self.leakage} nats about the label beyond the "
                f"concepts, where the ceiling is {self.ceiling.estimate:z.3f}"
            )
            caveat = "The estimate tends to be low, so read it as a lower bound."
        else:
            measured = f"the nested estimator gains {self.held_out:z.3f} nats on unseen rows, and "
            if self.estimator == "matrix":
                measured += (
                    f"the matrix estimator gives {self.leakage}, a divergence and not nats, which "
                    f"is {self.above_permuted} above its value on permuted rows"
                )
            else:
                measured += f"the published predictor estimator gives {self.leakage} nats"
            caveat = "The finding rests on the first."
        return {
            "found": f"Leakage was found: {measured}. {caveat}",
            "none": f"No leakage was found: {measured}. {self.reason}",
            "uninformative": "This test is uninformative: the concepts all but fix the label, so "
            f"any model would look nearly leak-free. For what it is worth, {measured}.",
        }[self.finding]

    def to_dict(self) -> dict[str, Any]:
        """Return plain JSON values. An interval that could not be measured is None."""
        values = as_json(self)
        stored = [entry.name for entry in fields(Findings) if entry.name not in NOT_STORED]
        return {
            "sentence": self.sentence,
            **{name: values[name] for name in stored},
            "unit": self.unit,
            "found": self.found,
            "informative": self.informative,
            "ignored_concepts": self.ignored_concepts,
            "more_rows": self.more_rows,
        }


def rows_to_add(needed: float, audited: int, table_rows: int) -> int:
    """Return how many rows a table must gain, to two digits, for `needed` of them to be audited.

    Of its `table_rows`, only `audited` were: the others trained the model, or had blank concepts.
    """
    return int(float(f"{(needed - audited) * table_rows / audited:.2g}"))


def as_json(result: Any) -> dict[str, Any]:
    """Return a dataclass as plain JSON values."""
    return asdict(result, dict_factory=_nan_as_none)


def _nan_as_none(items: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build a dict in which None stands for NaN, the one value that does not equal itself.

    `asdict` calls this with each dataclass's names and values, since JSON cannot hold NaN.
    """
    return {key: None if value != value else value for key, value in items}


def printable(name: str) -> str:
    """Return the name with a space for each line break or terminal control code."""
    return "".join(letter if letter.isprintable() else " " for letter in name)


def wrapped(text: str, indent: str = "") -> str:
    """Return a paragraph for a terminal. All lines but the first start with the `indent`."""
    return textwrap.fill(printable(text), 100, subsequent_indent=indent, break_on_hyphens=False)


def listed(names: list[str], most: int = 3) -> str:
    """Join the first few names as a sentence would, and count the others if there are several."""
    if len(names) > most + 1:
        names = [*names[:most], f"{len(names) - most:,} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def quoted(name: str) -> str:
    """Return a user's name in quotation marks, so that it stands out from a sentence."""
    return f'"{name}"'
