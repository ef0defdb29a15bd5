"""Which concept group an expert should check next: for each row, or in one order for all rows.

A group's *gain* is the expected fall in the label's entropy once its value v is known:

    gain = H(sum_v p(v) p(y | v)) - sum_v p(v) H(p(y | v))

p(v) is the model's own probability of v, and p(y | v) its answer after that intervention. Both are
given what is already known, and neither looks at a true value. The first term mixes the answers,
since a model that rounds its concepts shows none of its doubt about them in its present answer.

A *variable* is a category, or a concept that is in none. A group's value is one state of each of
its variables, which count as independent within the group. A table of concepts is (rows, k), with
NaN where nothing is set. A `code` is what the model made of a batch of rows.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn import functional

from cbmlib.data import ConceptData
from cbmlib.errors import CbmlibError
from cbmlib.interventions.concept_groups import ConceptGroups
from cbmlib.interventions.sums import encoded_in_parts, sums_of
from cbmlib.interventions.what_ifs import as_dict
from cbmlib.models import RECIPES, Code, ConceptModel
from cbmlib.models.base import Spec
from cbmlib.models.foreign import Model
from cbmlib.models.inference import concept_chances
from cbmlib.models.inputs import Inputs, Interventions, as_inputs, completed, intervention_table
from cbmlib.models.wrapping import ForeignModel, as_concept_model
from cbmlib.training.anchoring import sample_of

MOST_VALUES = 16  # of a group, that are tried for a row. They are its likeliest.
MOST_GROUPS = 128  # wherever the time grows with the square of their number
ConceptReader = Callable[[Any], Any]  # a user's: from a batch of inputs to probabilities (rows, k)


@dataclass(frozen=True)
class NextConcept:
    """What each of some rows should have checked next."""

    names: np.ndarray  # (rows,): the group with the largest gain, or "" if all are known
    gain: (
        np.ndarray
    )  # (rows,): that gain in nats, or 0. The rows with the largest need a check most
    gains: pd.DataFrame  # (rows, groups): each group's gain, or NaN if it is known


@torch.no_grad()
def next_concept(
    model: Model,
    x: Inputs,
    known: Interventions | None = None,
    *,
    data: ConceptData | None = None,
    concept_probabilities: ConceptReader | None = None,
) -> NextConcept:
    """Return each row's concept whose true value is expected to say most about the label.

    Parameters
    ----------
    model : ConceptModel, or any callable as for `intervention_curve`
    x : (rows, inputs), or as for `predict`
    known : dict or data frame, optional
        The concepts that were checked already, in the form of `predict`'s interventions.
    data : ConceptData, optional
        The dataset that the model was trained on, which your own model needs. With it, the choice
        is among its concept groups. Without, it is among the categories and the other concepts.
    concept_probabilities : callable, optional
        For your own model: as for `intervention_curve`.

    Returns
    -------
    NextConcept
        `names` (rows,), their `gain` in nats, and a table of all `gains`.

    Examples
    --------
    >>> from cbmlib import data, models, training
    >>> model = training.train("joint-cbm", data.load("xor"), models.Settings(max_steps=1))
    >>> next_concept(model, [[0.9, 0.5]], known={"x1 > 0.5": 1}).names.tolist()
    ['x2 > 0.5']
    """
    if not callable(model):
        raise CbmlibError("next_concept needs a model. Of a ConceptClassifier, give its `model_`.")
    if isinstance(data, ConceptData):
        model = as_concept_model(model, data, sample_of(data["val"], 0), reads_concepts=True)
    elif data is not None or not isinstance(model, ConceptModel):
        raise CbmlibError("Give as `data` the whole ConceptData that the model was trained on.")
    if not model.is_opaque and not RECIPES[model.spec.recipe].learns_concepts:
        raise CbmlibError(
            f"{model.spec.recipe} predicts no concepts, so it cannot say which one to check. "
            "Train a model that does, such as independent-cbm."
        )
    by_name = data.all_concept_groups if data else model.spec.variables
    groups = ConceptGroups(by_name, model.spec, model.device)
    inputs = as_inputs(model, x)
    table = intervention_table(model.spec, len(inputs), as_dict({} if known is None else known))
    users_chances = read_chances(model, inputs, concept_probabilities)

    batches = []
    for rows, code in encoded_in_parts(model, inputs, copies=_most_states(model.spec)):
        chances = _unaided_chances(model, code, users_chances, rows)
        concepts = completed(model.spec, torch.tensor(table[rows], device=model.device), chances)
        is_known = groups.least((~concepts.isnan()).float()).bool()
        gains = _gains(model, code, groups, concepts, chances)
        batches.append(gains.masked_fill(is_known, -torch.inf).cpu())
    all_gains = torch.cat(batches).numpy()
    best = all_gains.max(1)
    names = np.where(best < 0, "", np.array(groups.names, object)[all_gains.argmax(1)])
    by_group = pd.DataFrame(all_gains, columns=groups.names)
    return NextConcept(names, gain=best.clip(min=0), gains=by_group.where(by_group >= 0))


def informative_turns(
    model: ConceptModel,
    x: Inputs,
    values: np.ndarray,
    groups: ConceptGroups,
    chances: Tensor | None,
) -> Tensor:
    """Return each group's turn (rows, groups), if each row takes the largest gain at every step.

    `values` (rows, k) are the expert's answers. A group's are only read once it has been chosen.
    `chances` are those of `read_chances`.
    """
    _require_few(groups, "The order 'informative'")
    batches = []
    for rows, code in encoded_in_parts(model, x, copies=_most_states(model.spec)):
        unaided = _unaided_chances(model, code, chances, rows)
        answers = torch.tensor(values[rows], device=model.device)
        known = torch.full_like(answers, torch.nan)
        last = groups.count - 1
        turns = answers.new_full((len(answers), groups.count), last)
        for turn in range(last):
            gains = _gains(model, code, groups, known, unaided)
            chosen = gains.masked_fill(turns < last, -torch.inf).argmax(1)
            turns.scatter_(1, chosen[:, None], turn)
            known = answers.where(groups.members[chosen], known)
        batches.append(turns.cpu())
    return torch.cat(batches)


@torch.no_grad()
def best_fixed_order(model: Model, data: ConceptData) -> list[str]:
    """Return one order of the concept groups for all rows, chosen on the validation rows.

    Each step takes the group whose true values raise the accuracy most. A tie goes to the one that
    gives the true classes more probability. This is the control for an order that is chosen by row.

    Parameters
    ----------
    model : ConceptModel, or any callable as for `intervention_curve`
    data : ConceptData

    Examples
    --------
    >>> from cbmlib import data
    >>> def own_model(x, concepts, mask):  # it sees the first concept, and not the second
    ...     return -40 * (x[:, 0] - 0.5) * (concepts[:, 1] - 0.5)
    >>> best_fixed_order(own_model, data.load("xor"))
    ['x2 > 0.5', 'x1 > 0.5']
    """
    if not isinstance(data, ConceptData):
        raise CbmlibError("Give best_fixed_order the whole ConceptData of the model.")
    validation = sample_of(data["val"], 0)
    model = as_concept_model(model, data, validation, reads_concepts=True)
    groups = ConceptGroups(data.all_concept_groups, model.spec, model.device)
    _require_few(groups, "The best fixed order")
    truth = torch.tensor(validation.c, device=model.device)
    labels = torch.tensor(validation.y, device=model.device)
    batches = list(encoded_in_parts(model, validation.x))

    order: list[int] = []
    while len(order) < groups.count:
        known = truth.where(groups.members[order].any(0), torch.nan)
        merits = np.zeros((groups.count, 2))  # the rows that are right, and their probabilities
        for rows, code in batches:
            trials = _Trials(model, code, groups, known[rows], states=truth[None, rows])
            for numbers, variables in groups.by_size():
                only_state = variables.new_zeros(len(code.logits), len(numbers), 1, 1)
                logits = trials.logits(variables, only_state.expand(-1, -1, -1, variables.shape[1]))
                merits[numbers.tolist()] += _merits(logits[:, :, 0], labels[rows])
        left = [number for number in range(groups.count) if number not in order]
        order.append(max(left, key=lambda number: tuple(merits[number])))
    return [groups.names[number] for number in order]


def _merits(logits: Tensor, labels: Tensor) -> np.ndarray:
    """Return (groups, 2): how many rows are right, and the true classes' summed probabilities.

    `logits` is (rows, groups, classes).
    """
    is_right = logits.argmax(2) == labels[:, None]
    true_chances = logits.softmax(2).take_along_dim(labels[:, None, None], 2)[..., 0]
    return torch.stack([is_right.sum(0), true_chances.sum(0)], 1).numpy(force=True)


def read_chances(model: ConceptModel, x: Any, reader: ConceptReader | None) -> Tensor | None:
    """Return a user's model's concept probabilities (rows, k), or None for a cbmlib model."""
    if not isinstance(model, ForeignModel):
        if reader is not None:
            raise CbmlibError("A cbmlib model has its own concept_probabilities. Leave them out.")
        return None
    shape = (len(x), model.spec.concepts)
    if not callable(reader):
        raise CbmlibError(
            "cbmlib cannot see how sure your model is of its concepts. Give concept_probabilities, "
            f"a function from a batch of inputs to an array (rows, {shape[1]})."
        )
    chances = model.read(reader, x).float()
    if chances.shape != shape or not ((chances >= 0) & (chances <= 1)).all():
        raise CbmlibError(
            f"concept_probabilities must give numbers from 0 to 1, of shape (rows, {shape[1]}). "
            "Apply a sigmoid to logits."
        )
    return chances


def _unaided_chances(
    model: ConceptModel, code: Code, users_chances: Tensor | None, rows: slice
) -> Tensor:
    """Return a batch's concept probabilities (rows, k), before any intervention."""
    return concept_chances(model.spec, code) if users_chances is None else users_chances[rows]


def _require_few(groups: ConceptGroups, what: str) -> None:
    """Stop if there are too many groups for `what`, whose time grows with their square."""
    if groups.count > MOST_GROUPS:
        raise CbmlibError(
            f"{what} takes at most {MOST_GROUPS} concept groups, not {groups.count:,}, since its "
            "time grows with their square. Use fewer, or go by the most uncertain concept."
        )


def _gains(
    model: ConceptModel, code: Code, groups: ConceptGroups, known: Tensor, unaided: Tensor
) -> Tensor:
    """Return each group's gain (rows, groups), from the `unaided` probabilities and the `known`."""
    updated = model.concepts_after(code, known)
    chances = (unaided if updated is None else updated).where(known.isnan(), known)
    state_chances, states = _likeliest_states(model.spec, chances)
    trials = _Trials(model, code, groups, known, states)
    gains = chances.new_zeros(len(chances), groups.count)
    for numbers, variables in groups.by_size():
        value_chances, values = _likeliest_values(state_chances[:, variables])
        answers = trials.logits(variables, values).softmax(3)  # (rows, groups, values, classes)
        mixed = (value_chances[..., None] * answers).sum(2)
        gains[:, numbers] = _entropy(mixed) - (value_chances * _entropy(answers)).sum(2)
    return gains.clamp(min=0)  # rounding can give a little less


def _entropy(chances: Tensor) -> Tensor:
    """Return the entropy over the last axis, in nats."""
    return -(chances * chances.clamp(min=torch.finfo(chances.dtype).tiny).log()).sum(-1)


def _most_states(spec: Spec) -> int:
    """Return how many states of a variable are tried, at most."""
    return min(MOST_VALUES, max(map(len, spec.categories.values()), default=2))


def _likeliest_states(spec: Spec, chances: Tensor) -> tuple[Tensor, Tensor]:
    """Return the chances (rows, variables, n) of each variable's n likeliest states, and n tables.

    Table j sets every variable to its state j. A concept that is in no category has the states on
    and off. Where a variable has fewer than n states, the other chances are 0.
    """
    n = _most_states(spec)
    states = chances.new_zeros(n, *chances.shape)
    states[0] = 1
    by_column = functional.pad(torch.stack([chances, 1 - chances], 2), (0, n - 2))
    for columns in spec.categories.values():
        count = min(n, len(columns))
        best_chances, best = chances[:, columns].topk(count)
        states[:count, :, columns] = functional.one_hot(best.T, len(columns)).to(states)
        by_column[:, columns[0], :count] = best_chances
    return by_column[:, [columns[0] for columns in spec.variables.values()]], states


def _likeliest_values(state_chances: Tensor) -> tuple[Tensor, Tensor]:
    """Return the chances (rows, groups, values) of some groups' likeliest values, and the values.

    `state_chances` is (rows, groups, size, n), for groups of `size` variables. The values are
    (rows, groups, values, size), and number each variable's state. Their chances add up to 1.
    """
    rows, groups, _, n = state_chances.shape
    chances = state_chances.new_ones(rows, groups, 1)
    values = chances.new_zeros(rows, groups, 1, 0, dtype=torch.long)
    for of_variable in state_chances.unbind(2):  # a likeliest value extends one that was kept
        extended = (chances[..., None] * of_variable[:, :, None]).flatten(2)
        chances, best = extended.topk(min(MOST_VALUES, extended.shape[2]))
        chances = functional.normalize(chances, p=1, dim=2)
        kept = values.take_along_dim(best[..., None] // n, 2)
        values = torch.cat([kept, best[..., None] % n], 3)
    return chances, values


class _Trials:
    """A batch's class logits, with one more group set beside the concepts that are `known`.

    `states` (n, rows, k) holds n tables, from which each of the group's variables takes its state.
    """

    def __init__(
        self, model: ConceptModel, code: Code, groups: ConceptGroups, known: Tensor, states: Tensor
    ) -> None:
        self.model = model
        self.code = code
        self.variable_of = groups.variable_of
        self.known = known
        self.states = states.where(known.isnan(), known)
        sums = sums_of(model, code)
        self.sums = sums if sums and sums.are_logits else None
        if self.sums is None:
            _require_few(groups, "With this kind of model, the next concept to check")
            return
        terms = self.sums.terms(known)
        self.total = terms.sum(1)  # (rows, width)
        shape = len(states), len(known), len(model.spec.variables), terms.shape[2]
        self.moves = terms.new_zeros(shape)  # what each state of each variable adds to the total
        for moves, table in zip(self.moves, self.states, strict=True):
            moves.index_add_(1, self.variable_of, self.sums.terms(table) - terms)

    def logits(self, variables: Tensor, values: Tensor) -> Tensor:
        """Return the logits (rows, groups, values, classes) after each value of some groups.

        `variables` (groups, size) are theirs, and `values` (rows, groups, values, size) numbers
        the state of each.
        """
        if self.sums is None:
            by_group = zip(variables, values.unbind(1), strict=True)
            return torch.stack([self._decoded(*group) for group in by_group], 1)
        rows = torch.arange(len(values), device=values.device)[:, None, None]
        totals = self.total[:, None, None]
        for variable, state in zip(variables.T, values.unbind(3), strict=True):
            totals = totals + self.moves[state, rows, variable[:, None]]
        return self.sums.scores(totals.flatten(1, 2)).unflatten(1, totals.shape[1:3])

    def _decoded(self, variables: Tensor, values: Tensor) -> Tensor:
        """Return one group's part of `logits`, by a pass of the model for each of its values."""
        columns, places = (self.variable_of[:, None] == variables).nonzero().T
        rows = torch.arange(len(values), device=values.device)[:, None]
        logits = []
        for value in values.unbind(1):
            concepts = self.known.clone()
            concepts[:, columns] = self.states[value[:, places], rows, columns]
            logits.append(self.model.decode(self.code, concepts).float())
        return torch.stack(logits, 1)
