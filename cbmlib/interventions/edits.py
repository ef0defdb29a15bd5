"""What-ifs scored against real edits: rows that are versions of one example."""

from collections.abc import Sequence
from itertools import permutations

import numpy as np
import pandas as pd

from cbmlib.data import ConceptData
from cbmlib.errors import CbmlibError, require_known
from cbmlib.interventions.what_ifs import UnjoinedAnchor, answers, chosen_anchor
from cbmlib.measures import Sample
from cbmlib.models import ConceptModel
from cbmlib.models.anchor import Anchor
from cbmlib.models.foreign import Model
from cbmlib.models.settings import share
from cbmlib.models.wrapping import as_concept_model

LARGEST_GROUP = 1000  # versions of one example; their pairs grow with the square


class Scores(dict[str, Sample]):
    """Scores of what-ifs by name, which say in `answer` and in their repr which they are of."""

    answer: str

    def __repr__(self) -> str:
        return f"Scores of the {self.answer} answer: {super().__repr__()}"


def pairs_of(data: ConceptData, split: str = "test") -> tuple[np.ndarray, np.ndarray]:
    """Return the ordered pairs of rows that are versions of one example, with one concept changed.

    Versions share their entry in `groups`. A category counts as one concept, and both rows must
    have the same blanks.

    Returns
    -------
    first, second : ndarrays of row numbers, of shape (pairs,)

    Examples
    --------
    >>> from cbmlib.data import Split
    >>> rows = Split(np.eye(3), [[0, 0], [0, 1], [1, 1]], [0, 0, 1], groups=[7, 7, 7])
    >>> data = ConceptData("edits", dict.fromkeys(["train", "val", "test"], rows), [*"ab"], [*"01"])
    >>> np.transpose(pairs_of(data)).tolist()
    [[0, 1], [1, 0], [1, 2], [2, 1]]
    """
    rows = data[require_known("split", split, data.splits)]
    versions = pd.Series(rows.units).groupby(rows.units).indices.values()
    most = max(map(len, versions))
    if most > LARGEST_GROUP:
        raise CbmlibError(
            f"A group of {most:,} rows is too large to be one example's versions. Give each "
            "example a group of its own."
        )
    candidates = [pair for numbers in versions for pair in permutations(numbers, 2)]
    first, second = np.array(candidates, int).reshape(-1, 2).T
    differs = rows.states[first] != rows.states[second]
    variables_changed = sum(differs[:, columns].any(1) for columns in data.variables.values())
    is_blank = np.isnan(rows.c)
    is_pair = (variables_changed == 1) & (is_blank[first] == is_blank[second]).all(1)
    return first[is_pair], second[is_pair]


def what_if_scores(
    model: Model,
    data: ConceptData,
    *,
    split: str = "test",
    answer: str = "anchored",
    anchor: UnjoinedAnchor | None = None,
    keep: float = 1.0,
    reads_concepts: bool = True,
) -> Scores:
    """Score what-ifs on `pairs_of(data)`: a model gets the first row and the second's concepts.

    Parameters
    ----------
    model : ConceptModel, or any callable as for `intervention_curve`
    data : ConceptData
    split : str
    answer, anchor, keep
        As for `what_if`. A model that lacks an anchor gets one that is fitted on `data`.
    reads_concepts : bool
        As for `intervention_curve`.

    Returns
    -------
    dict of Sample, with each example's pairs as one unit
        `what_if_accuracy` is how often the model names the second row's class. The others need
        classes in a meaningful order, such as ratings. `what_if_effect` is the mean size of the
        change in the expected class, over that of the true change, so any movement raises it.
        `what_if_signed_effect` counts a change only by how far it goes the true way. The dict's
        attribute `answer` says which answer was scored.

    Examples
    --------
    >>> from cbmlib.data.synthetic import reviews
    >>> ignoring = lambda x, concepts, mask: x[:, :5]
    >>> scores = what_if_scores(ignoring, reviews(), answer="own", reads_concepts=False)
    >>> scores["what_if_effect"].mean
    0.0
    """
    rows = data[require_known("split", split, data.splits)]
    model = as_concept_model(model, data, rows, reads_concepts=reads_concepts and answer == "own")
    joined = chosen_anchor(model, answer, anchor, data)
    scores = Scores(scores_by_keep(model, data, split, joined, [share("keep", keep)])[0])
    scores.answer = "anchored" if joined else "own"
    return scores


def scores_by_keep(
    model: ConceptModel,
    data: ConceptData,
    split: str,
    anchor: Anchor | None,
    keeps: Sequence[float],
) -> list[dict[str, Sample]]:
    """Return `what_if_scores` for each share. Without an anchor, they are of the own answer."""
    first, second = pairs_of(data, split)
    if not len(first):
        raise CbmlibError(
            f"The {split} split has no pairs: rows of one group that differ in one concept. Give "
            "each example's versions the same group. Without pairs, see an audit's agreement."
        )
    rows = data[split]
    sets = np.stack([rows.c[first], rows.c[second]])
    chances = answers(model, rows.x[first], rows.c[first], sets, anchor=anchor, keeps=keeps)
    true_change = rows.y[second] - rows.y[first]
    examples = rows.units[first]

    def share_of_true_change(change: np.ndarray) -> Sample:
        """Return a ratio of sums, in which each pair's value is the ratio plus its influence."""
        sizes = np.abs(true_change)
        ratio = change.sum() / max(sizes.sum(), 1)
        return Sample(ratio + (change - ratio * sizes) / max(sizes.mean(), 1e-12), examples)

    def scored(before: np.ndarray, after: np.ndarray) -> dict[str, Sample]:
        change = (after - before) @ np.arange(model.spec.classes)  # in the expected class
        return {
            "what_if_accuracy": Sample(after.argmax(1) == rows.y[second], examples),
            "what_if_effect": share_of_true_change(np.abs(change)),
            "what_if_signed_effect": share_of_true_change(change * np.sign(true_change)),
        }

    return [scored(before, after) for before, after in chances]
