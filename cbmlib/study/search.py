"""A search: settings that a study tries for each model, of which validation rows choose one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from cbmlib.data import ConceptData
from cbmlib.interventions import intervention_curve
from cbmlib.measures import Sample
from cbmlib.models import ConceptModel
from cbmlib.study.measuring import Measure
from cbmlib.study.variants import Variant
from cbmlib.tuning import validation_score

Score = Callable[[ConceptModel, ConceptData], Sample]
VALIDATION_AUC = "validation_intervention_auc"


@dataclass(frozen=True, eq=False)
class Search:
    """Settings to try for each model of a study. The best on the validation rows are kept.

    A model that states one of these settings itself is not searched.

    Parameters
    ----------
    candidates : list of dict
        Each holds changes to the model's settings. A tie goes to the first.
    score : callable
        `score(model, data)` gives a `Sample` from the validation rows, and a higher mean is better.
        The default is the intervention AUC, or the accuracy of a model without concepts.
    seeds : int, optional
        Try the candidates with only that many of the study's seeds.
    searched_as : callable
        From a model to the one whose search it shares, or to None if it needs no search.
    metric : str, optional
        A name under which the results show each candidate's score. They then show the winning
        settings too.

    Examples
    --------
    >>> from cbmlib import data, models, study
    >>> rates = Search([{"learning_rate": 1e-6}, {"learning_rate": 0.05}])
    >>> tuned = study.Study("rates", settings=models.Settings(epochs=3), search=[rates], jobs=1)
    >>> tuned.settings(data.load("dot").subsample(300), "joint-cbm").learning_rate
    0.05
    """

    candidates: Sequence[Mapping[str, Any]]
    score: Score = validation_score
    seeds: int | None = None
    searched_as: Callable[[Variant], Variant | None] = lambda model: model
    metric: str = ""

    def subject_for(self, model: Variant) -> Variant | None:
        """Return the model whose choice this one takes, or None if it takes none."""
        searched = {name for candidate in self.candidates for name in candidate}
        return self.searched_as(model) if searched.isdisjoint(dict(model.changes)) else None

    @property
    def measure(self) -> Measure:
        """The measure that gives the score, as the metric "score"."""
        return Measure(_score_as_metric, "val", (self.score,))


def _score_as_metric(
    model: ConceptModel, data: ConceptData, split: str, score: Score
) -> dict[str, Sample]:
    """Call a search's `score`, and return it in the form that a measure has.

    A measure is called with the model, the data, a split's name and its own options, and returns
    its samples by metric. `split` is unused, since a score picks the validation rows itself.
    """
    return {"score": score(model, data)}


class Choice(NamedTuple):
    """What a search found for one model: its candidates, and the score of each."""

    candidates: Sequence[Mapping[str, Any]]
    scores: list[Sample]

    @property
    def best(self) -> Mapping[str, Any]:
        means = [score.mean for score in self.scores]
        return self.candidates[means.index(max(means))]


def lint_search(weights: Sequence[float], seeds: int | None = None) -> Search:
    """Return the search in which each "+lint" model takes the weight with the best curve.

    `seeds` is as in a `Search`.

    Examples
    --------
    >>> lint_search([1, 10]).candidates
    [{'lint_weight': 1}, {'lint_weight': 10}]
    """
    return Search(
        [{"lint_weight": weight} for weight in weights],
        score=validation_auc,
        seeds=seeds,
        searched_as=lambda model: model if model.has_lint else None,
        metric=VALIDATION_AUC,
    )


def validation_auc(model: ConceptModel, data: ConceptData) -> Sample:
    """Return the intervention AUC on the validation rows."""
    return intervention_curve(model, data, split="val").area
