"""What a comparison of models comes to: a few sentences, and the paired differences behind them.

Models are named by their titles. A `Sample` holds a score for each seed and test row, so that the
difference of two has a paired 95% interval. The *leader* of a score is the model with the highest
mean among those that beat guessing.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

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


def conclusion_of(
    skills: Mapping[str, Skill], rankings: Mapping[str, Ranking], leaks: Mapping[str, Leak]
) -> list[str]:
    """Return the sentences. Those on models that may only be guessing come first."""
    skilled = [title for title, skill in skills.items() if skill.beats_guessing == "yes"]
    sentences = [skill.warning(title) for title, skill in skills.items() if title not in skilled]
    if not skilled:
        return [*sentences, "Do not rely on any of these models."]
    contenders = [*skilled, BASELINES["majority"]]
    for metric, ranking in rankings.items():
        rivals = [title for title in contenders if title in ranking.differences]
        sentences.append(_of_ranking(RANKED[metric], ranking, rivals))
    sentences += _of_leaks({title: leaks[title] for title in skilled if title in leaks})
    return [*sentences, "None of this rules out a shortcut, or a failure at another site or time."]


def _of_ranking(score: str, ranking: Ranking, rivals: list[str]) -> str:
    """Say which model leads in the `score`, and whether it is clearly ahead of its `rivals`."""
    opening = f"{ranking.leader} has the highest {score}, {ranking.score:.1%}"
    level = [title for title in rivals if not ranking.differences[title].high < 0]
    names = listed(level or rivals, ALL).replace(BASELINES["majority"], "the majority answer")
    return f"{opening}, {'but is not ' if level else ''}clearly ahead of {names}."


def _of_leaks(leaks: Mapping[str, Leak]) -> Iterator[str]:
    """Yield a sentence for the models of each finding, and for those whose seeds leave it open."""

    def with_only(finding: str) -> list[str]:
        return [title for title, leak in leaks.items() if set(leak.findings) == {finding}]

    found, none, uninformative = map(with_only, ("found", "none", "uninformative"))
    if found:
        yield f"A leak, which is information that no concept names, is in {listed(found, ALL)}."
    if none:
        yield f"No leak that matters was found in {listed(none, ALL)}."
    if uninformative:
        yield "The concepts all but fix the label, so there is no room in which to see a leak."
    for title, leak in leaks.items():
        if title in (*found, *none, *uninformative):
            continue
        if count := leak.findings.count("found"):
            yield f"{title} leaks with {count} of {len(leak.findings)} seeds."
        elif leak.more_rows:
            yield f"To tell whether {title} leaks, add about {leak.more_rows:,} rows to your table."
        else:
            yield f"These rows cannot tell whether {title} leaks. cbmlib train would say why."
