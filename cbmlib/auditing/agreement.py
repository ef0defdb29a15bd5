"""What-if agreement: whether a model's own answer changes as it should when its concepts do.

A row is given the concepts of another row, its *donor*. The agreement is the change that the model
then makes in its class probabilities, over the change that is called for. So it is 0 for a model
that ignores its concepts, and 1 for one that follows them.

`what_if` maps row numbers and sets of concepts (sets, rows, k) to the model's class probabilities
(sets, rows, classes). `case` holds all that the user gave, and `rows` numbers those of its rows
that are audited. `truth` holds their classes `y`, their `folds`, and `given_c`, our own fit of
p(y | c). `folds.margin(values)` is half the width of the 95% interval of a mean over rows.
"""

from collections.abc import Iterator, Mapping

import numpy as np
import torch

from cbmlib.auditing.case import Case, WhatIf
from cbmlib.data import Split
from cbmlib.data.base import MANY_CONCEPTS
from cbmlib.measures import Estimate, Sample
from cbmlib.measures.benign import Truth
from cbmlib.models.anchor import ConceptRule

SWAPS = 5  # how many donors each row has
# For one concept at a time:
NEAR_DONORS = 2
MOST_GROUPS = 32
MOST_ROWS = 2000
MOST_ROWS_BY_CLASSES = 400_000
LEAST_CHANGE = 0.005  # called for, as a mean sum of squares over the classes
IMPLIED_WEIGHT = 10  # in a donor's distance, of what the other concepts imply about this one


def overall(what_if: WhatIf, case: Case, rows: np.ndarray, truth: Truth) -> Estimate | None:
    """Return the agreement when each row gets all the concepts of a random donor.

    Both changes are measured along the change in our own fit of p(y | c). The change called for is
    read off the true labels, so that this fit's errors cancel in the ratio. If the concepts call
    for no clear change, return None.
    """
    rng = np.random.default_rng(truth.folds.seed)
    donors = np.array([rng.permutation(len(rows)) for _ in range(SWAPS)])
    c = case.concepts.to_numpy(np.float32)[rows]
    answers = what_if(rows, np.concatenate([c[None], c[donors]]))
    answers = answers[..., np.unique(case.labels[rows])]  # the classes that these rows have
    changes = answers[1:] - answers[0]  # the first set is each row's own concepts

    expected = truth.given_c.log_p.unseen.exp().numpy()  # our fit of p(y | c), (rows, classes)
    products = (changes * (expected[donors] - expected)).sum(2)  # (swaps, rows)
    made = products.mean(0)
    one_hot = np.eye(truth.folds.classes)[truth.y]
    # With the labels in place of the model's answers, the mean product over all pairs of a row and
    # a donor is twice the covariance of the labels with the fit.
    called_for = 2 * ((one_hot - one_hot.mean(0)) * (expected - expected.mean(0))).sum(1)
    if called_for.mean() <= 2 * truth.folds.margin(called_for):
        return None

    # The interval is the delta method's. A row adds to the numerator as a donor too.
    ratio = made.mean() / called_for.mean()
    made_as_donor = np.bincount(donors.ravel(), products.ravel()) / SWAPS
    margin = truth.folds.margin(made + made_as_donor - ratio * called_for) / called_for.mean()
    return Estimate.around(ratio, margin)


def by_concept(
    what_if: WhatIf, split: Split, rule: ConceptRule, groups: Mapping[str, list[int]], seed: int
) -> dict[str, Estimate]:
    """Return the agreement when a row gets only one concept group's values from its donor.

    `groups` gives each one's columns of `split.c`, and `rule` maps concepts to class logits, as
    fitted on other rows. A group that calls for no clear change is left out, since a model is right
    to ignore it. To bound the cost, so are all but the `MOST_GROUPS` that call for the most.
    """
    classes = rule.weights.shape[1]
    count = min(MOST_ROWS, MOST_ROWS_BY_CLASSES // classes)
    rows = np.random.default_rng(seed).permutation(len(split))[:count]
    c = split.c[rows]
    units = None if split.groups is None else split.groups[rows]

    def by_rule(concepts: np.ndarray) -> np.ndarray:
        return rule(torch.tensor(concepts)).softmax(1).numpy()

    def steps_to(sets: np.ndarray) -> np.ndarray:
        return np.stack([by_rule(concepts) for concepts in sets]) - expected

    def sets_of(name: str) -> np.ndarray:
        sets = np.repeat(c[None], NEAR_DONORS, axis=0)
        sets[..., groups[name]] = donated[name]
        return sets

    expected = by_rule(c)
    errors = (split.y[rows, None] == np.arange(classes)) - expected
    donated = dict(_donated_values(c, _weightiest(groups, rule), seed))
    called_for = {}
    for name in donated:
        steps = steps_to(sets_of(name))  # (donors, rows, classes)
        # The first term is the change that the rule calls for. The second corrects it by the true
        # labels: a row and its donor could trade places, so the row's error counts twice.
        change = Sample((steps * (steps - 2 * errors)).sum(2).mean(0), units)
        if change.mean > LEAST_CHANGE and change.interval[0] > change.mean / 2:
            called_for[name] = change
    largest = sorted(called_for, key=lambda name: -called_for[name].mean)[:MOST_GROUPS]
    tested = [name for name in groups if name in largest]
    if not tested:
        return {}

    answers = what_if(rows, np.concatenate([c[None], *map(sets_of, tested)]))
    all_changes = np.split(answers[1:] - answers[0], len(tested))
    agreements = {}
    for name, changes in zip(tested, all_changes, strict=True):
        made = (changes * steps_to(sets_of(name))).sum(2).mean(0)
        change = called_for[name]
        ratio = made.mean() / change.mean
        influence = (made - ratio * change.values) / change.mean  # by the delta method
        agreements[name] = Estimate.of(Sample(ratio + influence, units))
    return agreements


def _weightiest(groups: Mapping[str, list[int]], rule: ConceptRule) -> dict[str, list[int]]:
    """Return the `MANY_CONCEPTS` groups that weigh most in the rule, or all if they are fewer.

    Trying a group takes a pass over all concepts, so this keeps the time in proportion to them.
    """
    k = len(rule.base_rates)
    sizes = rule.weights[1:].norm(dim=1)  # of the concepts, and then of their products
    spreads = (rule.base_rates * (1 - rule.base_rates)).sqrt()
    weights = spreads * (sizes[:k] + sizes[k:] @ rule.products.float())
    ranked = sorted(groups, key=lambda name: -float(weights[groups[name]].sum()))
    chosen = set(ranked[:MANY_CONCEPTS])
    return {name: columns for name, columns in groups.items() if name in chosen}


def _donated_values(
    c: np.ndarray, groups: Mapping[str, list[int]], seed: int
) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each group's name, and the values (donors, rows, columns) that its donors give it.

    A row's donors are the rows nearest to it in all the other concepts, and in what those imply
    about the group by a linear fit. So no row is given a combination that could not occur, and a
    concept that the others fix is never changed. A blank is neither given nor filled.
    """
    states = torch.tensor(np.nan_to_num(c, nan=0.5)).double()
    states -= states.mean(0)
    precision = torch.linalg.inv(states.T @ states + 0.01 * torch.eye(c.shape[1]))
    generator = torch.Generator().manual_seed(seed)
    tie_breaks = 0.1 * torch.rand(len(c), len(c), generator=generator)
    distances = (_squared_distances(states) + tie_breaks).fill_diagonal_(torch.inf)
    for name, columns in groups.items():
        # One inverse gives what a regression on all the other columns leaves of any group.
        unexplained = states @ precision[:, columns] @ precision[columns][:, columns].inverse()
        implied = states[:, columns] - unexplained
        in_others = distances - _squared_distances(states[:, columns])
        in_others += IMPLIED_WEIGHT * _squared_distances(implied)
        donors = in_others.topk(NEAR_DONORS, largest=False).indices.T.numpy()
        donated = c[:, columns][donors]  # (donors, rows, columns)
        is_known = ~np.isnan(donated + c[:, columns]).any(2, keepdims=True)
        yield name, np.where(is_known, donated, c[:, columns])


def _squared_distances(points: torch.Tensor) -> torch.Tensor:
    """Return the squared distance (rows, rows) between each two of the points (rows, any)."""
    return torch.cdist(points.float(), points.float()).square()
