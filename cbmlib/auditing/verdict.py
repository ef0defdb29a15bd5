"""From an audit's numbers to Definition 5.1's verdicts, each with its reason.

A *verdict* is "yes", "no" or "unknown". Definition 5.1 of "In Defense of Information Leakage" calls
a leak *benign* if the first two below hold, and here a "no" to the third rules that out too. The
*aligned* part of the representation is what an intervention overwrites, and the *residual* is the
rest.

- *Sufficient*: the residual keeps what the input says about the label beyond the concepts.
- *Localized*: what a concept alone says about the label is found only in its aligned part.
- *Follows its concepts*: the model's own answer changes as it should when they are changed.

The first two compare `Sides`: the left is what a part of the model says about the label, and the
right is what it should say. They count as equal within `MARGIN` nats. So any model would pass where
the right side is below that, and there the verdict is "unknown".
"""

from dataclasses import replace
from typing import NamedTuple

from cbmlib.auditing.case import Parts
from cbmlib.auditing.checks import Finding
from cbmlib.auditing.findings import FOLLOWS, IGNORES, NOT_COVERED, VERDICTS, listed, quoted
from cbmlib.auditing.result import Audit
from cbmlib.measures.benign import MARGIN

INVERTS = -0.05  # an agreement below this is no mere rounding of 0


class Verdict(NamedTuple):
    answer: str
    reason: str


TOO_CLOSE = Verdict("unknown", "The rows are too few to tell, or the answer lies near the limit.")
WOULD_MISLEAD = "what leaves the leak unsettled would mislead this test too"
MISLED = Verdict("unknown", f"{WOULD_MISLEAD.capitalize()}.")
NO_SKILL = Verdict("unknown", "A model that may be no better than guessing gets no approval.")


def with_verdicts(result: Audit, finding: Finding, parts: Parts) -> Audit:
    """Return the measured `result` with its four verdicts and their reasons."""
    verdicts = {
        "sufficient": MISLED if finding.bars_verdicts else _sufficient(result, parts),
        "localized": MISLED if finding.bars_verdicts else _localized(result, parts),
        "follows_concepts": _follows_concepts(result),
    }
    verdicts["benign"] = _benign(result, verdicts)
    if result.warning:
        verdicts |= {name: NO_SKILL for name in verdicts if verdicts[name].answer == "yes"}
    return replace(
        result,
        sufficient=verdicts["sufficient"].answer,
        localized=verdicts["localized"].answer,
        follows_concepts=verdicts["follows_concepts"].answer,
        benign=verdicts["benign"].answer,
        reasons={name: verdict.reason for name, verdict in verdicts.items()},
    )


def _sufficient(result: Audit, parts: Parts) -> Verdict:
    """Judge whether the residual keeps what the input adds to the concepts."""
    sides = result.sufficiency
    if not sides:
        return Verdict("unknown", "The audit did not have the model's input as a table of numbers.")
    answer = sides.verdict(only_shortfall=True)
    if answer == "no":
        return Verdict("no", "The input says more about the label than the model keeps of it.")
    if sides.right.estimate <= MARGIN or sides.right.low <= 0:
        if result.found:  # so the input does add something
            return Verdict("unknown", "What the input adds to the concepts could not be measured.")
        return Verdict(
            "unknown", "There is nothing to test: the input was not seen to add to the concepts."
        )
    if parts.residual is None:  # an intervention may erase it all
        return Verdict("unknown", "The audit was not told which columns are the residual.")
    if answer == "unknown":
        return TOO_CLOSE
    if not result.found:  # so the residual's side is itself in doubt
        return Verdict("unknown", "No leak was confirmed, so the residual may keep nothing.")
    return Verdict("yes", "The residual keeps about all that the input adds to the concepts.")


def _localized(result: Audit, parts: Parts) -> Verdict:
    """Judge whether each concept's say lies in its aligned part. All concepts must pass."""
    if not result.informative:
        return Verdict("unknown", "It is not tested where the concepts all but fix the label.")
    answers = {
        name: sides.verdict(only_shortfall=True) for name, sides in result.localization.items()
    }
    if failed := [quoted(name) for name, answer in answers.items() if answer == "no"]:
        return Verdict("no", f"For {listed(failed)}, the aligned part says too little by itself.")
    if not result.situation.knows_aligned:
        return Verdict("unknown", "The audit did not measure every concept's aligned columns.")
    if len(answers) < len(parts.concept_groups):
        return Verdict(
            "unknown",
            f"The concepts are too many to test each. None of the {len(answers)} that were tested "
            "was seen to fail.",
        )
    if all(sides.right.estimate <= MARGIN for sides in result.localization.values()):
        return Verdict(
            "unknown", "There is nothing to test: no concept says much that the others do not."
        )
    if "unknown" in answers.values():
        return TOO_CLOSE
    if not result.situation.has_residual:
        return Verdict("yes", "The model has no residual, so an intervention overwrites it all.")
    return Verdict("yes", "No concept was found again outside its aligned part.")


def _follows_concepts(result: Audit) -> Verdict:
    """Judge the what-if agreement: that of all concepts at once, and that of each by itself."""
    if result.model is None:
        return Verdict("unknown", "Testing that takes the model itself, and not only its outputs.")
    agreement = result.what_if_agreement
    answer = agreement.lies_within(FOLLOWS) if agreement else "unknown"
    faults = []
    if answer == "no":
        faults.append("Changing its concepts has less than half the effect that it should have.")
    by_concept = result.what_if_by_concept
    inverted = [name for name in result.ignored_concepts if by_concept[name].high < INVERTS]
    if inverted:
        faults.append(
            f"Changing {listed([*map(quoted, inverted)])} moves its answer the wrong way."
        )
    if ignored := [quoted(name) for name in result.ignored_concepts if name not in inverted]:
        faults.append(f"It largely ignores {listed(ignored)}, on which the label depends.")
    if faults:
        return Verdict("no", " ".join(faults))
    if not agreement:
        return Verdict(
            "unknown", "There is nothing to test: the concepts say too little about the label."
        )
    if answer == "unknown":
        return TOO_CLOSE
    if doubts := [quoted(name) for name in by_concept if by_concept[name].estimate < IGNORES]:
        return Verdict("unknown", f"It follows them on the whole, but may ignore {listed(doubts)}.")
    return Verdict("yes", "When its concepts are changed, its answer moves with them.")


def _benign(result: Audit, verdicts: dict[str, Verdict]) -> Verdict:
    """Judge the leak by the other three `verdicts`."""

    def titles(names: list[str]) -> str:
        return listed([quoted(VERDICTS[name][0]) for name in names])

    if failed := [name for name, verdict in verdicts.items() if verdict.answer == "no"]:
        return Verdict("no", f"It fails {titles(failed)}.")
    if not result.found:
        return Verdict("unknown", "There is nothing to judge: no leak was confirmed.")
    if unknown := [name for name in ("sufficient", "localized") if verdicts[name].answer != "yes"]:
        return Verdict("unknown", f"That depends on {titles(unknown)}.")
    return Verdict("yes", f"The leak is sufficient and localized. {NOT_COVERED}")
