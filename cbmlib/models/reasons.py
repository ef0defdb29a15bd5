"""Why a model gave its answer: the states that speak for it or against it, and any doubt.

A variable is a yes/no concept, or a category with all its states. To confirm a variable is to
intervene with its likeliest state. The lead is the predicted class's logit less the runner-up's.

k is the number of concepts, in which each state of a category counts as one. A `Code` is what the
model made of a batch's inputs, with the concepts' logits. `model.decode(code, values)` gives the
class logits after an intervention on each of `values` (rows, k) that is not NaN.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cbmlib.data.base import MANY_CONCEPTS
from cbmlib.models.base import Code, ConceptModel
from cbmlib.models.inference import (
    concept_chances,
    concept_terms,
    decided,
    in_batches,
    is_sum_of_terms,
)
from cbmlib.models.inputs import Inputs, Interventions, completed

MOST_CONFIRMED = 15  # variables of a row, since each costs a pass of the head


@dataclass(frozen=True)
class Reasons:
    """The reasons for some predictions, by variable.

    A state is a reason for the prediction only if it adds to it both as it was read and once it is
    confirmed, and if confirming keeps the prediction. Otherwise, what helps the prediction is the
    model's doubt about that state.
    """

    concepts: np.ndarray  # (rows, k): their probabilities after any intervention
    lead: np.ndarray  # (rows,)
    parts: np.ndarray  # (rows, variables); above 0 helps the predicted class
    is_for: np.ndarray  # (rows, variables)
    is_against: np.ndarray  # (rows, variables)
    doubt: np.ndarray  # (rows, variables): the lead that confirming costs, where doubt counts; or 0
    if_confirmed: np.ndarray  # (rows, variables): the class that is then predicted

    @property
    def rest(self) -> np.ndarray:
        """Where the logits are a sum, the lead (rows,) that the side units and the bias give."""
        return self.lead - self.parts.sum(1)


def reasons(model: ConceptModel, x: Inputs, interventions: Interventions | None = None) -> Reasons:
    """Return each variable's part in each prediction, and whether that makes it a reason.

    The part is the variable's contribution to the lead, or where the logits are no sum, its effect.
    """
    arrays = in_batches(model, x, interventions, lambda *batch: _Explainer(model, *batch).reasons())
    return Reasons(*arrays)


class _Explainer:
    """One batch's predictions, after the `interventions` (rows, k) that are not NaN.

    `best` and `second` (rows,) are the predicted class and the runner-up. `concepts` (rows, k)
    holds the probabilities, and `states` is 1 where a concept is taken to be on and 0 elsewhere.
    """

    def __init__(self, model: ConceptModel, code: Code, interventions: Tensor | None) -> None:
        if interventions is None:
            interventions = torch.full_like(code.logits, torch.nan)
        self.model = model
        self.code = code
        self.interventions = interventions
        variable_of = torch.empty(model.spec.concepts, dtype=torch.long)
        for variable, columns in enumerate(model.spec.variables.values()):
            variable_of[columns] = variable
        self.variable_of = variable_of.to(model.device)  # each concept's
        self.sizes = self.variable_of.bincount()  # each variable's count of concepts

        self.logits = model.decode(code, interventions)
        self.best, self.second = self.logits.argsort(dim=1, descending=True, stable=True)[:, :2].T
        chances = model.concepts_after(code, interventions)
        if chances is None:
            chances = concept_chances(model.spec, code)
        self.concepts = chances.where(interventions.isnan(), interventions)
        is_on = decided(self.concepts.numpy(force=True), list(model.spec.categories.values()))
        self.states = torch.tensor(is_on).to(chances)

    def reasons(self) -> list[Tensor]:
        """Return the fields of `Reasons`, in their order."""
        is_sum = is_sum_of_terms(self.model)
        parts = self.contributions() if is_sum else self.effects()
        lead = self.lead(self.logits)

        rows = torch.arange(len(parts), device=parts.device)
        gains = torch.zeros_like(parts)  # in the lead, from confirming each variable
        labels = self.best[:, None].repeat(1, parts.shape[1])
        is_tried = torch.zeros_like(parts, dtype=torch.bool)
        for variable in self.most_telling(parts).T:  # one for each row
            is_confirmed = (self.variable_of == variable[:, None]) & self.interventions.isnan()
            logits = self.logits_with(self.states, is_confirmed)
            gains[rows, variable] = self.lead(logits) - lead
            labels[rows, variable] = logits.argmax(1)
            is_tried[rows, variable] = True

        once_confirmed = parts + gains if is_sum else parts
        flips = labels != self.best[:, None]
        is_for = is_tried & (parts > 0) & (once_confirmed > 0) & ~flips
        is_against = is_tried & (parts < 0) & (once_confirmed < 0)
        helps_in_doubt = (parts > 0) & (once_confirmed < 0)
        # A flip to a third class ends the whole lead too, whatever becomes of the runner-up.
        costs = torch.where(flips, (-gains).maximum(lead[:, None]).clamp(min=1e-9), -gains)
        doubt = costs.where(flips | helps_in_doubt, 0)
        return [self.concepts, lead, parts, is_for, is_against, doubt, labels]

    def contributions(self) -> Tensor:
        """Return each variable's part in the lead (rows, variables), in logits.

        It is counted from an even mix of the variable's states, unless the head counts from no
        evidence, so that a concept's absence is a reason too.
        """

        def leads(concepts: Tensor) -> Tensor:
            return self.lead(concept_terms(self.model, self.code, concepts))

        parts = leads(self.interventions)
        if not getattr(self.model.head, "from_no_evidence", False):
            all_off = leads(torch.zeros_like(self.states))
            all_on = leads(torch.ones_like(self.states))
            even_share = 1 / self.sizes[self.variable_of].clamp(min=2)
            parts = parts - all_off.lerp(all_on, even_share)
        return self.by_variable(parts)

    def effects(self) -> Tensor:
        """Return each variable's effect (rows, variables) on the predicted class's probability.

        That is the probability with its likeliest state set, minus with the next likeliest.
        """
        # In a category, the likeliest state is set off, and `completed` turns on the next.
        is_in_category = self.sizes[self.variable_of] > 1
        other_states = (1 - self.states).masked_fill(is_in_category & (self.states == 0), torch.nan)
        other_states = completed(self.model.spec, other_states, self.code.logits)

        def chances(states: Tensor) -> Tensor:
            by_variable = self.logits_by_variable(states)
            best = self.best[:, None]
            return torch.cat([logits.softmax(1).gather(1, best) for logits in by_variable], 1)

        return chances(self.states) - chances(other_states)

    def logits_by_variable(self, states: Tensor) -> Iterator[Tensor]:
        """Yield the logits with each variable in turn set to its `states`.

        Among many concepts, a head that offers `after_change` reads only that variable's columns.
        """
        model = self.model
        after_change = getattr(model.head, "after_change", None)
        if after_change is None or model.spec.concepts <= MANY_CONCEPTS:
            for variable in range(len(self.sizes)):
                yield self.logits_with(states, self.variable_of == variable)
            return
        (before,) = model.head_input(self.code, self.interventions)
        (all_set,) = model.head_input(self.code, states)
        changes = all_set - before
        logits_after = after_change(before)
        m = model.bottleneck.size
        for concepts in model.spec.variables.values():
            columns = [concept * m + place for concept in concepts for place in range(m)]
            yield logits_after(columns, changes[:, columns])

    def most_telling(self, parts: Tensor) -> Tensor:
        """Return each row's `MOST_CONFIRMED` variables that are most for, against or uncertain."""
        uncertainty = self.by_variable((self.states - self.concepts).abs())
        orders = torch.stack([parts, -parts, uncertainty]).argsort(dim=2, descending=True)
        best_rank = orders.argsort(2).amin(0)
        return best_rank.argsort(dim=1, stable=True)[:, :MOST_CONFIRMED]

    def logits_with(self, states: Tensor, mask: Tensor) -> Tensor:
        """Return the logits with `states` set where `mask` is, and the interventions elsewhere."""
        return self.model.decode(self.code, states.where(mask, self.interventions))

    def lead(self, terms: Tensor) -> Tensor:
        """Return `terms` (rows, ..., classes) of the predicted class, less the runner-up's."""
        rows = torch.arange(len(terms), device=terms.device)
        by_class = terms.movedim(-1, 1)
        return by_class[rows, self.best] - by_class[rows, self.second]

    def by_variable(self, values: Tensor) -> Tensor:
        """Return the sums (rows, variables) of `values` (rows, k)."""
        return values.new_zeros(len(values), len(self.sizes)).index_add(1, self.variable_of, values)
