"""What an audit found, as numbers, as a sentence and as JSON."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any

from cbmlib.measures import Sample

FORMAT_VERSION = 1
MANY_LONE_ROWS = 0.1
NO_ROOM = 0.05  # a ceiling below this many nats, or this share of H(y), leaves nothing to find


@dataclass(frozen=True)
class Estimate:
    """A value, `estimate`, and its 95% interval from `low` to `high`.

    Examples
    --------
    >>> f"{Estimate(0.5, 0.4, 0.6):.0%}"
    '50% [40%, 60%]'
    """

    estimate: float
    low: float
    high: float

    @classmethod
    def of(cls, sample: Sample) -> "Estimate":
        return cls(sample.mean, *sample.interval)

    def __sub__(self, other: "Estimate") -> "Estimate":
        """As for independent errors. Those on the same rows go together, so this is wide."""
        difference = self.estimate - other.estimate
        below = math.hypot(self.estimate - self.low, other.high - other.estimate)
        above = math.hypot(self.high - self.estimate, other.estimate - other.low)
        return Estimate(difference, difference - below, difference + above)

    def __format__(self, form: str) -> str:
        value, low, high = (format(x, form or "z.3f") for x in (self.estimate, self.low, self.high))
        return f"{value} [no interval]" if math.isnan(self.low) else f"{value} [{low}, {high}]"

    def __str__(self) -> str:
        return format(self)


@dataclass(frozen=True)
class Sides:
    """The two sides of a condition of Definition 5.1. It holds where they are about equal.

    Examples
    --------
    >>> print(Sides.of(left=Sample([0.5, 0.5]), right=Sample([0.75, 0.75])).difference)
    -0.250 [-0.250, -0.250]
    """

    left: Estimate
    right: Estimate
    difference: Estimate  # left minus right

    @classmethod
    def of(cls, left: Sample, right: Sample) -> "Sides":
        one, other = Estimate.of(left), Estimate.of(right)
        return cls(one, other, one - other)


@dataclass(frozen=True, kw_only=True, repr=False)
class Findings:
    """The numbers of an `Audit`. Information is in nats. What was not measured is None or empty."""

    rows: int
    classes: int
    concepts: int
    groups: int | None
    blank_concepts: int  # cells
    estimator: str
    seed: int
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
    curve: list[Estimate] = field(default_factory=list)  # accuracy after 0, 1, ... interventions
    baselines: dict[str, Estimate] = field(default_factory=dict)  # accuracies, beside the curve
    notes: list[str] = field(default_factory=list)

    @property
    def unit(self) -> str:
        return "divergence" if "matrix" in self.estimator else "nats"

    @property
    def found(self) -> bool:
        """Whether the whole interval lies above what no leak would give."""
        return (self.above_permuted or self.leakage).low > 0

    @property
    def informative(self) -> bool:
        return self.ceiling.estimate >= NO_ROOM * max(1, self.label_entropy)

    @property
    def sentence(self) -> str:
        ceiling = f"{self.ceiling.estimate:z.3f} nats"
        if self.above_permuted:
            measured = (
                f"the matrix estimator gives {self.leakage}, a divergence and not nats, which is "
                f"{self.above_permuted} above its value on permuted rows"
            )
            caveat = "It depends on the kernel and can miss a leak."
        else:
            measured = (
                f"the representation holds {self.leakage} nats about the label beyond the "
                f"concepts (95% interval), where the ceiling is {ceiling}"
            )
            caveat = "The estimate tends to be low" + (
                "." if self.found else ", so a faint or intricate leak is not ruled out."
            )
        if self.found and self.lone_rows > MANY_LONE_ROWS:
            caveat += (
                f" But {self.lone_rows:.0%} of the rows have concepts met nowhere else, and there "
                "an intricate function of the concepts alone can pass for a leak."
            )
        verdict = "Leakage was found" if self.found else "No leakage was found"
        if self.informative:
            return f"{verdict}: {measured}. {caveat}"
        return (
            "This test is uninformative: the concepts all but fix the label, so any model would "
            f"look nearly leak-free. For what it is worth, {measured}. {caveat}"
        )

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON values. An interval that could not be measured is None."""
        derived = {
            name: getattr(self, name) for name in ("unit", "found", "informative", "sentence")
        }
        return {"format_version": FORMAT_VERSION, **asdict(self, dict_factory=_no_nan), **derived}


def _no_nan(items: list[tuple[str, Any]]) -> dict[str, Any]:
    return {key: None if value != value else value for key, value in items}


def printable(name: str) -> str:
    """Without line breaks or a terminal's control codes."""
    return "".join(letter if letter.isprintable() else " " for letter in name)
