"""Why a model gave its answer: the states that speak for it or against it, and any doubt."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from cbmlib.models.base import Code, ConceptModel, Spec
from cbmlib.models.inference import (
    Inputs,
    Interventions,
    concept_chances,
    concept_terms,
    in_batches,
    one_state,
)

CHECKED = 15  # variables of a row whose states are confirmed, since each costs a pass of the head


@dataclass(frozen=True)
class Reasons:
    """A prediction's reasons, by variable: a yes/no concept, or a category with all its states.

    To confirm a state is to intervene with it. A state is a reason for the prediction only if it
    adds to it both as it was read and once it is confirmed, and if confirming keeps the prediction.
    Otherwise, what helps the prediction is the model's doubt about that state.
    """

    kind: str  # "contribution" or "effect"
    variables: list[str]
    concepts: np.ndarray  # (rows, k): their probabilities after any intervention
    parts: np.ndarray  # (rows, variables); above 0 helps the predicted class
    is_for: np.ndarray  # (rows, variables)
    is_against: np.ndarray  # (rows, variables)
    doubt: np.ndarray  # (rows, variables): the lead that confirming costs, where doubt counts; or 0
    if_confirmed: np.ndarray  # (rows, variables): the class that is then predicted
    rest: np.ndarray | None  # (rows,): what no intervention changes: side units and the bias


def variables_of(spec: Spec) -> dict[str, list[int]]:
    """Return the columns of each category and of each other concept, in their order."""
    states = {column for columns in spec.categories.values() for column in columns}
    singles = {name: [i] for i, name in enumerate(spec.concept_names) if i not in states}
    return dict(sorted((spec.categories | singles).items(), key=lambda item: item[1]))


def reasons(model: ConceptModel, x: Inputs, interventions: Interventions | None = None) -> Reasons:
    """Return each variable's part in the predicted class's lead over the runner-up, in logits.

    It is counted from an even mix of the variable's states, or from no evidence, so that a
    concept's absence is a reason too. Where the logits are no sum, it is the effect: the predicted
    class's probability with the state as it is read, minus with the likeliest other.
    """
    variables = variables_of(model.spec)
    owners = torch.empty(model.spec.concepts, dtype=torch.long)
    for number, columns in enumerate(variables.values()):
        owners[columns] = number

    def step(code: Code, concepts: Tensor | None, mask: Tensor | None) -> list[Tensor]:
        set_values = torch.full_like(code.logits, torch.nan)
        if concepts is not None and mask is not None:
            set_values = concepts.where(mask, torch.nan)
        return _Explanation(model, code, set_values, owners.to(model.device)).arrays()

    concepts, parts, is_for, is_against, doubt, labels, lead = in_batches(
        model, x, interventions, step
    )
    is_sum = hasattr(model.head, "terms")
    return Reasons(
        kind="contribution" if is_sum else "effect",
        variables=list(variables),
        concepts=concepts,
        parts=parts,
        is_for=is_for,
        is_against=is_against,
        doubt=doubt,
        if_confirmed=labels,
        rest=lead - parts.sum(1) if is_sum else None,
    )


class _Explanation:
    """One batch's prediction. `owners` (k,) holds the number of each concept's variable."""

    def __init__(
        self, model: ConceptModel, code: Code, interventions: Tensor, owners: Tensor
    ) -> None:
        self.model, self.code, self.interventions, self.owners = model, code, interventions, owners
        self.sizes = owners.bincount()  # of each variable, in concepts
        self.logits = model.decode(code, interventions)
        self.best, self.second = self.logits.argsort(dim=1, descending=True, stable=True)[:, :2].T
        read = model.concepts_after(code, interventions)
        read = concept_chances(model.spec, code) if read is None else read
        self.concepts = read.where(interventions.isnan(), interventions)
        self.states = (self.concepts >= 0.5).to(self.concepts)
        for columns in model.spec.categories.values():
            likeliest = self.concepts[:, columns].argmax(1)
            self.states[:, columns] = functional.one_hot(likeliest, len(columns)).to(self.states)

    def arrays(self) -> list[Tensor]:
        """Return the arrays of `Reasons` in their order, with the whole lead as the last."""
        is_sum = hasattr(self.model.head, "terms")
        parts = self.contributions() if is_sum else self.effects()
        rows, lead = torch.arange(len(parts), device=parts.device), self.lead(self.logits)
        gains = torch.zeros_like(parts)  # in the lead, from confirming each state
        labels = self.best[:, None].repeat(1, parts.shape[1])
        is_checked = torch.zeros_like(parts, dtype=torch.bool)
        for variable in self.most_telling(parts).T:
            confirmed = self.logits_with(variable, self.states, overrules=False)
            gains[rows, variable] = self.lead(confirmed) - lead
            labels[rows, variable] = confirmed.argmax(1)
            is_checked[rows, variable] = True

        once_confirmed = parts + gains if is_sum else parts
        flips = labels != self.best[:, None]
        is_for = is_checked & (parts > 0) & (once_confirmed > 0) & ~flips
        is_against = is_checked & (parts < 0) & (once_confirmed < 0)
        helps_in_doubt = (parts > 0) & (once_confirmed < 0)
        # A flip to a third class ends the whole lead too, whatever becomes of the runner-up.
        costs = torch.where(flips, (-gains).maximum(lead[:, None]).clamp(min=1e-9), -gains)
        doubt = costs.where(flips | helps_in_doubt, 0)
        return [self.concepts, parts, is_for, is_against, doubt, labels, lead]

    def lead(self, terms: Tensor) -> Tensor:
        """Return `terms` (rows, ..., classes) of the predicted class, less the runner-up's."""
        rows = torch.arange(len(terms), device=terms.device)
        by_class = terms.movedim(-1, 1)
        return by_class[rows, self.best] - by_class[rows, self.second]

    def by_variable(self, values: Tensor) -> Tensor:
        """Return the sums (rows, variables) of `values` (rows, k)."""
        return values.new_zeros(len(values), len(self.sizes)).index_add(1, self.owners, values)

    def contributions(self) -> Tensor:
        def leads(concepts: Tensor) -> Tensor:
            return self.lead(concept_terms(self.model, self.code, concepts, None))

        parts = leads(self.interventions)
        if not getattr(self.model.head, "from_no_evidence", False):
            even_share = 1 / self.sizes[self.owners].clamp(min=2)
            off, on = (leads(torch.full_like(self.states, value)) for value in (0, 1))
            parts = parts - off.lerp(on, even_share)
        return self.by_variable(parts)

    def effects(self) -> Tensor:
        others = 1 - self.states  # of a category, `one_state` turns on the likeliest other
        is_in_category = self.sizes[self.owners] > 1
        others = others.masked_fill(is_in_category & (others == 1), torch.nan)
        others = one_state(self.model.spec, others, self.code.logits)
        effects = []
        for number in range(len(self.sizes)):
            variable = torch.full_like(self.best, number)
            as_read = self.logits_with(variable, self.states, overrules=True).softmax(1)
            otherwise = self.logits_with(variable, others, overrules=True).softmax(1)
            effects.append((as_read - otherwise).gather(1, self.best[:, None]))
        return torch.cat(effects, 1)

    def logits_with(self, variable: Tensor, states: Tensor, overrules: bool) -> Tensor:
        """Return the logits with each row's `variable` set too. It may overrule an intervention."""
        is_set = self.owners == variable[:, None]
        if not overrules:
            is_set &= self.interventions.isnan()
        return self.model.decode(self.code, states.where(is_set, self.interventions))

    def most_telling(self, parts: Tensor) -> Tensor:
        """Return the variables (rows, `CHECKED`) that lead in being for, against or uncertain."""
        uncertainty = self.by_variable((self.states - self.concepts).abs())
        orders = torch.stack([parts, -parts, uncertainty]).argsort(dim=2, descending=True)
        best_rank = orders.argsort(2).amin(0)
        return best_rank.argsort(dim=1, stable=True)[:, :CHECKED]
