"""`Scorecard`: a study that gives every model the same small search.

L_int is the intervention loss: the task's loss with every concept set to its true value. A model is
trained with it if its name ends in "+lint". A `Variant` is such a name (`model`) with any changed
settings, and its `recipe` is the name without "+lint". A measure returns `Metrics`: each metric's
values on the rows of one split, by the metric's name.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cbmlib.data import ConceptData
from cbmlib.interventions import Expert
from cbmlib.models import ConceptModel, Settings, predict
from cbmlib.models.recipes import lineage
from cbmlib.models.residual import has_residual
from cbmlib.scales import Scale, scale_of
from cbmlib.scoring import by_group, residual_use, true_concepts
from cbmlib.study import Measure, Models, Results, Search, Study, Variant, measuring
from cbmlib.study.measuring import Metrics
from cbmlib.study.search import Score
from cbmlib.study.study import SettingsOf
from cbmlib.tuning import validation_score


class Scorecard(Study):
    """A study in which every model first gets the same search, with one seed, on validation data.

    Each model tries a few learning rates. Then its version with L_int tries a few weights, at the
    rate that won.

    Parameters
    ----------
    name : str
    settings : Settings or callable, optional
        What the models start from, as in a `Study`.
    scale : str or Scale, optional
    learning_rates, lint_weights : list of float, optional
        What the search tries. The standard scale's are three rates and two weights, and the quick
        scale has only one of each.
    score : callable
        What the search maximises, as in a `Search`.
    **options
        The other arguments of a `Study`.

    Examples
    --------
    >>> from cbmlib.data import load
    >>> scorecard = Scorecard("example", Settings(epochs=1), seeds=1, jobs=1)
    >>> results = scorecard.compare(load("xor"), ["joint-cbm"])
    >>> scorecard.settings(load("xor"), "joint-cbm").learning_rate
    0.03
    """

    def __init__(
        self,
        name: str,
        settings: Settings | SettingsOf | None = None,
        *,
        scale: str | Scale | None = None,
        learning_rates: Sequence[float] | None = None,
        lint_weights: Sequence[float] | None = None,
        score: Score = validation_score,
        **options: Any,
    ) -> None:
        scale = scale if isinstance(scale, Scale) else scale_of(scale)
        learning_rates = learning_rates or scale.choose(
            quick=[0.03], standard=[0.001, 0.003, 0.01], paper=[0.0003, 0.001, 0.003, 0.01]
        )
        lint_weights = lint_weights or scale.choose(quick=[1], standard=[1, 10], paper=[1, 5, 10])
        rates = [{"learning_rate": rate} for rate in learning_rates]
        weights = [{"lint_weight": weight} for weight in lint_weights]
        search = [
            Search(rates, score, seeds=1, searched_as=_source_of_rate),
            Search(weights, score, seeds=1, searched_as=_source_of_weight),
        ]
        super().__init__(name, settings=settings, search=search, scale=scale, **options)

    def compare(
        self, data: ConceptData, models: Models, experts: Sequence[Expert] = (Expert(),)
    ) -> Results:
        """Tune each model, then score it before and after interventions, and under any shift."""
        splits = measuring.scored_splits(data)
        measures = [Measure(measuring.scores, split, (True,)) for split in splits]
        measures += [Measure(measuring.curve, "test", (expert,)) for expert in experts]
        if "shift" in splits and not np.isin(data["shift"].y, data["train"].y).all():
            measures.append(Measure(_unseen_classes, "shift"))
        measures += [Measure(_use_of_residual, split) for split in splits]
        return self.measure(data, models, measures)


def _source_of_rate(model: Variant) -> Variant:
    """Return the model whose search for a learning rate this one shares.

    Some recipes start from another's trained model, and `lineage` lists that chain from its start.
    The first one is searched, without L_int or other changes: "pcbm+lint" shares
    "pcbm-black-box"'s.
    """
    return Variant(lineage(model.recipe)[0])


def _source_of_weight(model: Variant) -> Variant | None:
    """Return the model whose search for a weight of L_int this one shares, or None without L_int.

    That is the same model without its changed settings, so all its variants take one weight.
    """
    return Variant(model.model) if model.has_lint else None


def _use_of_residual(model: ConceptModel, data: ConceptData, split: str) -> Metrics:
    """Measure how much a model leans on its named residual, if it has one.

    A named residual is a term of the class logits that bypasses the concepts, and can be switched
    off. The metrics are its share in the predicted class's lead over the next, and the accuracy
    without it.
    """
    return residual_use(model, data, split) if has_residual(model) else {}


def _unseen_classes(model: ConceptModel, data: ConceptData, split: str) -> Metrics:
    """Measure the accuracy apart on the classes that training had, and on those that it lacked.

    Each is measured unaided, and "intervened" with every concept set to its true value. `by_group`
    keeps each row's group, such as its patient, with its value, for the intervals.
    """
    rows = data[split]
    is_seen = np.isin(rows.y, data["train"].y)
    metrics: Metrics = {}
    for prefix, interventions in {"": None, "intervened_": true_concepts(model, rows)}.items():
        is_right = predict(model, rows.x, interventions).labels == rows.y
        for kind, mask in {"seen": is_seen, "unseen": ~is_seen}.items():
            if mask.any():
                metrics |= by_group({f"{prefix}{kind}_class_accuracy": is_right[mask]}, rows[mask])
    return metrics
