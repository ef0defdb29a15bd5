"""An audit in plain words: is the model any good, does it use its concepts, and what else?

These are the first lines of the text and of the page. Their reader may know nothing of information
theory, so they hold no nats and none of the papers' terms.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from cbmlib.auditing.findings import NOT_COVERED, Findings, listed, quoted, wrapped
from cbmlib.auditing.performance import Performance, Recall

IS_GOOD = "Is the model any good?"
USES_CONCEPTS = "Does it use its concepts?"
USES_ELSE = "What else does it use?"
WHAT_TO_DO = "What should I do?"
UNNAMED = "Something that no concept names: it has a leak."
SHORTCUT = (
    "Unless that is a real sign, to use it is a shortcut: it goes with the label in these rows, "
    "and may not at another site or time."
)
TONES = {"good": "Good", "caution": "Caution", "bad": "Problem", "unknown": "Cannot tell"}


@dataclass(frozen=True)
class Answer:
    """One question, answered in a `short` sentence and then in some `detail`."""

    question: str
    tone: str  # a key of `TONES`
    short: str
    detail: str


def answers_to(audit: Findings) -> list[Answer]:
    """Answer the three questions. Nothing is good news of a model that may be only guessing."""
    if audit.performance:
        quality = is_it_any_good(audit.performance)
    elif audit.warning:
        quality = Answer(IS_GOOD, "bad", audit.warning, "The audit was not given its predictions.")
    else:
        quality = Answer(
            IS_GOOD, "unknown", "Not tested.", "The audit was not given its predictions."
        )
    return [quality, _does_it_use_its_concepts(audit), _what_else_does_it_use(audit)]


def as_text(answers: Sequence[Answer], steps: Sequence[str] = ()) -> str:
    """Return the answers and the advice for a terminal."""
    paragraphs = []
    for answer in answers:
        opening = wrapped(f"{answer.question} [{TONES[answer.tone]}] {answer.short}", "  ")
        paragraphs.append(f"{opening}\n{wrapped('  ' + answer.detail, '  ')}")
    if steps:
        paragraphs.append("\n".join([WHAT_TO_DO, *(wrapped(f"- {step}", "  ") for step in steps)]))
    return "\n\n".join(paragraphs)


def is_it_any_good(performance: Performance) -> Answer:
    """Say whether the model beats guessing, and name the classes that it often misses."""
    answer = partial(Answer, IS_GOOD)
    skill = performance.skill
    detail = (
        f"It was tested on {performance.rows:,} rows, and is right in {performance.accuracy:.0%}. "
        f"Always giving the commonest answer scores {performance.majority_accuracy:.0%}."
    )
    if skill.beats_guessing != "yes" and not skill.separates_classes:
        return answer(skill.tone, skill.warning("The model"), detail)

    if performance.expects_other_frequencies:
        detail += " It misjudges how common the classes are in these rows."
    elif performance.is_overconfident:
        detail += f" It is overconfident: on average it is {performance.confidence:.0%} sure."
    if poor := performance.poor_classes:
        detail += f" It finds only {_counts(poor)}."
    if skill.beats_guessing != "yes":
        return answer(skill.tone, skill.warning("The model"), detail)
    if poor:
        missed = listed([*map(quoted, poor)], most=2)
        return answer("caution", f"It beats guessing, but often misses {missed}.", detail)
    if performance.is_overconfident:
        return answer("caution", "It beats guessing, but is too sure of itself.", detail)
    lowest = min(recall.share.estimate for recall in performance.class_recall.values())
    return answer(
        "good", "It beats guessing.", f"{detail} It finds {lowest:.0%} or more of each class."
    )


def _does_it_use_its_concepts(audit: Findings) -> Answer:
    """Say whether the model follows its concepts, and name those that it often misreads."""
    answer = partial(Answer, USES_CONCEPTS)
    detail = audit.reasons["follows_concepts"]
    poor = audit.performance.poor_concepts if audit.performance else {}
    if poor:
        detail += f" By itself, it recognises only {_counts(poor)}."
    if audit.follows_concepts == "no":
        follows_some = len(audit.ignored_concepts) < len(audit.what_if_by_concept)
        is_partial = follows_some and audit.ignored_concepts
        return answer("bad", "Not all of them." if is_partial else "Not enough.", detail)
    if audit.follows_concepts == "unknown":
        return answer("unknown", "Not tested." if audit.model is None else "Not shown.", detail)
    if poor:
        return answer("caution", "Yes, but it often misreads some.", detail)
    return answer("good", "Yes.", detail)


def _what_else_does_it_use(audit: Findings) -> Answer:
    """Say whether the model draws on anything but its concepts."""
    answer = partial(Answer, USES_ELSE)
    if audit.found:
        return _of_a_leak(audit)
    if audit.suspects:
        finding = "No leak was found." if audit.conclusive else audit.reason
        return answer("caution", _what_is_suspected(audit), f"{SHORTCUT} {finding}")
    if not audit.conclusive:
        return answer("unknown", "These rows do not settle that.", audit.reason)
    if not audit.informative:
        return answer(
            "unknown",
            "There is nothing to test.",
            "The concepts all but fix the label, so whatever else it uses cannot show here.",
        )
    if audit.warning or not audit.performance:
        return answer(
            "unknown",
            "Nothing was found.",
            "That is no merit until the model is shown to beat guessing.",
        )
    return answer(
        "good",
        "Nothing that matters was found.",
        "It could still recognise the concepts themselves by a shortcut, such as the scanner.",
    )


def _of_a_leak(audit: Findings) -> Answer:
    """Describe a leak that was found: its size, and whether it gets in the way of the concepts."""
    suspected = _what_is_suspected(audit)
    short = f"It has a leak. {suspected}" if suspected else UNNAMED
    is_harmful = "no" in (audit.localized, audit.follows_concepts)
    sentences = [SHORTCUT] if audit.suspects else []
    sentences.append(
        f"The leak settles about {max(audit.leaked_share, 0.01):.0%} of the doubt that the "
        "concepts leave about the label."
    )
    if audit.benign == "yes":
        sentences.append("The leak is benign: it adds to the concepts, and does not copy them.")
        sentences.append(NOT_COVERED)
    elif is_harmful:
        sentences.append("A correction of a concept may not have its full effect.")
    elif not audit.suspects:
        sentences.append("It may be a real sign, or a shortcut such as a watermark.")
    return Answer(USES_ELSE, "bad" if is_harmful else "caution", short, " ".join(sentences))


def _what_is_suspected(audit: Findings) -> str:
    """Name what the model was seen to read, and what else may be its leak, or return ""."""
    sentences = []
    if audit.label_errors:
        sentences.append("That may come from errors in the concept labels.")
    read = [quoted(name) for name, suspect in audit.suspects.items() if suspect.is_read == "yes"]
    if unsure := [name for name, suspect in audit.suspects.items() if suspect.is_read != "yes"]:
        sentences.append(f"It may use {quoted(unsure[0])}.")
    if read:
        them = "it" if len(read) == 1 else "them"
        sentences.append(f"It reads {listed(read)}, or something that goes with {them}.")
    return " ".join(sentences)


def _counts(recalls: dict[str, Recall]) -> str:
    """Return the first few recalls in words, such as: 47% of "mild" (8 of 17)."""
    return listed(
        [
            f"{recall.share.estimate:.0%} of {quoted(name)} ({recall.found:,} of {recall.rows:,})"
            for name, recall in recalls.items()
        ],
        most=2,
    )
