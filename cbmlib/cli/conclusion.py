"""What a comparison of models comes to: a few sentences, and the paired differences behind them.

Models are named by their titles. A `Sample` holds a score for each seed and test row, so that the
difference of two has a paired 95% interval. The *leader* of a score is the model with the highest
mean among those that beat guessing.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from cbmlib.auditing.answers import TONES
from cbmlib.auditing.findings import listed
from cbmlib.auditing.performance import Skill
from cbmlib.cli.training_report import BASELINES
from cbmlib.measures import Estimate, Sample

RANKED = {
    "task_accuracy": "accuracy",
    "balanced_accuracy": "mean recall of the classes",
    "intervention_auc": "accuracy as an expert corrects concepts",
}
ALL = 100  # names that a sentence may list
FLAT = 0.01  # a change of accuracy that is too small to matter


class Remark(NamedTuple):
    """One point of the conclusion."""

    tone: str  # a key of `TONES`, or "" for a plain fact
    sentence: str

    def __str__(self) -> str:
        return f"[{TONES[self.tone]}] {self.sentence}" if self.tone else self.sentence


@dataclass(frozen=True)
class Ranking:
    """One score's leader, and each other model's score less the leader's."""

    leader: str
    score: float
    differences: dict[str, Estimate]

    @classmethod
    def of(cls, scores: Mapping[str, Sample], contenders: list[str]) -> "Ranking":
        """Rank the `scores`, of which only those of the `contenders` may lead."""
        leader = max(contenders, key=lambda title: scores[title].mean)
        differences = {
            title: Estimate.of(score - scores[leader])
            for title, score in scores.items()
            if title != leader
        }
        return cls(leader, scores[leader].mean, differences)


@dataclass(frozen=True)
class Leak:
    """What the audits of one model's seeds found."""

    findings: list[str]
    amount: Estimate | None  # in nats; None if any seed's audit was inconclusive
    at_most: float | None  # in its place, if that is known
    more_rows: int | None  # about how many the table needs to settle it
    reason: str = ""  # why the first inconclusive audit was so


def conclusion_of(
    skills: Mapping[str, Skill],
    rankings: Mapping[str, Ranking],
    corrections: Mapping[str, Estimate],
    leaks: Mapping[str, Leak],
) -> list[Remark]:
    """Return the remarks. Those on models that may only be guessing come first.

    `corrections` holds the accuracy that a model gains when all its concepts are corrected.
    """
    skilled = [title for title, skill in skills.items() if skill.beats_guessing == "yes"]
    remarks = [
        Remark(skill.tone, skill.warning(title))
        for title, skill in skills.items()
        if title not in skilled
    ]
    if not skilled:
        return [*remarks, Remark("bad", "Do not rely on any of these models.")]
    unmoved = [
        title
        for title, gain in corrections.items()
        if title in skilled and gain.lies_within(-FLAT, FLAT) == "yes"
    ]
    # A flat curve only repeats the accuracy, and is no lead under corrections.
    leads = {
        metric: ranking
        for metric, ranking in rankings.items()
        if metric != "intervention_auc" or ranking.leader not in unmoved
    }
    return [
        *remarks,
        *_of_leads(leads, [*skilled, BASELINES["majority"]]),
        *_of_beating_the_concepts(rankings["task_accuracy"]),
        *_of_flat_curves(unmoved),
        *_of_leaks({title: leaks[title] for title in skilled if title in leaks}),
        Remark("", "None of this rules out a shortcut, or a failure at another site or time."),
    ]


def _of_leads(rankings: Mapping[str, Ranking], contenders: list[str]) -> Iterator[Remark]:
    """Say which model leads, and whether clearly. Scores that agree on both share a sentence."""
    scores: dict[tuple[str, str], list[str]] = {}
    for metric, ranking in rankings.items():
        rivals = [title for title in contenders if title in ranking.differences]
        level = [title for title in rivals if not ranking.differences[title].high < 0]
        names = listed(level or rivals, ALL).replace(BASELINES["majority"], "the majority answer")
        lead = f"{'but is not ' if level else ''}clearly ahead of {names}"
        score = f"{RANKED[metric]} ({ranking.score:.1%})"
        scores.setdefault((ranking.leader, lead), []).append(score)
    for (leader, lead), led in scores.items():
        yield Remark("", f"{leader} has the highest {listed(led)}, {lead}.")


def _of_beating_the_concepts(accuracy: Ranking) -> Iterator[Remark]:
    """Warn if the leader is clearly more accurate than a fit to the true concepts."""
    gap = accuracy.differences.get(BASELINES["concepts-only"])
    if gap and gap.high < 0:
        yield Remark(
            "caution",
            f"{accuracy.leader} beats the true concepts by {-100 * gap.estimate:.1f} points, so it "
            "likely uses something else: a real sign, or a shortcut such as the scanner. To find "
            "out what, record each suspect as a column, and give those to cbmlib train as "
            "--candidates.",
        )


def _of_flat_curves(unmoved: list[str]) -> Iterator[Remark]:
    """Name the models whose accuracy an expert's corrections do not move."""
    if unmoved:
        yield Remark(
            "caution",
            f"Correcting every concept changes the accuracy of {listed(unmoved, ALL)} by less than "
            "a point. Such a model reads its concepts right already, or else ignores them.",
        )


def _of_leaks(leaks: Mapping[str, Leak]) -> Iterator[Remark]:
    """Yield a remark on the models of each finding, and on those whose seeds leave it open."""

    def with_only(finding: str) -> list[str]:
        return [title for title, leak in leaks.items() if set(leak.findings) == {finding}]

    leaky = with_only("found")
    leak_free = with_only("none")
    uninformative = with_only("uninformative")
    if leaky:
        names = listed(leaky, ALL)
        yield Remark(
            "caution", f"A leak, which is information that no concept names, is in {names}."
        )
    if leak_free:
        yield Remark("", f"No leak that matters was found in {listed(leak_free, ALL)}.")
    if uninformative:
        yield Remark(
            "unknown",
            "The concepts all but fix the label, so there is no room in which to see a leak.",
        )
    for title, leak in leaks.items():
        if title in (*leaky, *leak_free, *uninformative):
            continue
        if count := leak.findings.count("found"):
            yield Remark("caution", f"{title} leaks with {count} of {len(leak.findings)} seeds.")
            continue
        sentences = [f"These rows do not settle whether {title} leaks.", leak.reason]
        if leak.more_rows:
            sentences.append(f"Add about {leak.more_rows:,} rows to your table.")
        yield Remark("unknown", " ".join(filter(None, sentences)))
