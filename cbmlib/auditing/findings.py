"""What an audit found, as numbers, as a sentence and as JSON."""

from dataclasses import asdict, dataclass, field, fields
from typing import Any

from cbmlib.measures import Estimate
from cbmlib.measures.benign import Sides

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Example:
    """A row whose label the concepts miss, and the leak gives."""

    row: int  # from 0, among the rows that were given
    label: str
    from_concepts: str
    place: str = ""  # in the user's table, if there is one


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
    smallest_leak: float | None  # that was found when planted, if no real one was
    # Each is "yes", "no" or "unknown".
    benign: str = "unknown"
    sufficient: str = "unknown"
    localized: str = "unknown"
    follows_concepts: str = "unknown"
    advice: str = ""
    leakage: Estimate  # I(y; representation | concepts)
    ceiling: Estimate  # H(y | concepts)
    label_entropy: float  # H(y)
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
    examples: list[Example] = field(default_factory=list)
    curve: list[Estimate] = field(default_factory=list)  # accuracy after 0, 1, ... interventions
    baselines: dict[str, Estimate] = field(default_factory=dict)  # accuracies, beside the curve
    notes: list[str] = field(default_factory=list)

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
    def sentence(self) -> str:
        """The finding, with its amount and its caveats."""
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
            "inconclusive": f"This audit is inconclusive. {self.reason} As measured, {measured}.",
            "uninformative": "This test is uninformative: the concepts all but fix the label, so "
            f"any model would look nearly leak-free. For what it is worth, {measured}.",
        }[self.finding]

    @property
    def headline(self) -> str:
        """The finding and the verdict, in a few words."""
        if self.found:
            endings = {
                "yes": "and it is benign",
                "no": "and it is not benign",
                "unknown": "which may or may not be benign",
            }
            return f"There is a leak, {endings[self.benign]}."
        still = ", but the model is not benign" if self.benign == "no" else ""
        return {
            "none": f"There is no leak of any size that matters{still}.",
            "inconclusive": "These rows cannot tell whether there is a leak.",
            "uninformative": "The concepts leave no room for a leak.",
        }[self.finding]

    def to_dict(self) -> dict[str, Any]:
        """Return plain JSON values. An interval that could not be measured is None."""
        values = asdict(self, dict_factory=_nan_as_none)
        return {
            "format_version": FORMAT_VERSION,
            **{entry.name: values[entry.name] for entry in fields(Findings)},
            "unit": self.unit,
            "found": self.found,
            "informative": self.informative,
            "sentence": self.sentence,
        }


def _nan_as_none(items: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build a dict in which None stands for NaN, the one value that does not equal itself.

    `asdict` calls this with each dataclass's names and values, since JSON cannot hold NaN.
    """
    return {key: None if value != value else value for key, value in items}


def printable(name: str) -> str:
    """Return the name with a space for each line break or terminal control code."""
    return "".join(letter if letter.isprintable() else " " for letter in name)
