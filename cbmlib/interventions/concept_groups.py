"""Concept groups, which an expert sets one at a time, as tensors."""

import numpy as np
import torch
from torch import Tensor

from cbmlib.models.base import Spec


class ConceptGroups:
    """Named groups of a model's k concepts. Groups may overlap, and every concept is in one.

    A *block* is a set of concepts that lie in just the same groups, and so are always set together.
    Where no groups overlap, the blocks are the groups. `block_of` numbers each concept's block.

    A *variable* is a category, or a concept that is in none. `variable_of` numbers each concept's.
    """

    def __init__(self, groups: dict[str, list[int]], spec: Spec, device: torch.device) -> None:
        self.names = list(groups)
        self.count = len(groups)
        members = np.zeros((self.count, spec.concepts), bool)
        for number, columns in enumerate(groups.values()):
            members[number, columns] = True
        self.members = torch.tensor(members, device=device)  # (groups, k), as a mask
        self.memberships = self.members.nonzero().T  # (2, pairs): a group, and a concept in it

        packed = np.packbits(members, axis=0)  # which is quicker to sort
        _, firsts, block_of = np.unique(packed, axis=1, return_index=True, return_inverse=True)
        block_members = members[:, firsts]
        self.block_of = torch.tensor(block_of.ravel(), device=device)  # (k,)
        # Each block's groups, repeated to fill a table (blocks, most groups of a block).
        most = block_members.sum(0).max()
        groups_of = [np.resize(np.flatnonzero(is_in), most) for is_in in block_members.T]
        self.groups_of = torch.tensor(np.array(groups_of), device=device)

        variable_of = np.zeros(spec.concepts, np.int64)
        for number, columns in enumerate(spec.variables.values()):
            variable_of[columns] = number
        self.variable_of = torch.tensor(variable_of, device=device)  # (k,)
        self.variables = [np.unique(variable_of[columns]) for columns in groups.values()]
        self.splits_a_category = any(
            len(set(block_of.ravel()[states])) > 1 for states in spec.categories.values()
        )

    def least(self, values: Tensor) -> Tensor:
        """Return the least of `values` (rows, k) in each group, as (rows, groups)."""
        groups, concepts = self.memberships
        least = values.new_full((len(values), self.count), torch.inf)
        return least.scatter_reduce(1, groups.expand(len(values), -1), values[:, concepts], "amin")

    def turns(self, priorities: Tensor) -> Tensor:
        """Return each block's turn (..., blocks), from 0. It is that of the first of its groups.

        The groups are taken by rising `priorities` (..., groups).
        """
        turns_of_groups = priorities.argsort(dim=-1, stable=True).argsort(-1)
        return turns_of_groups[..., self.groups_of].amin(-1)

    def by_size(self) -> list[tuple[Tensor, Tensor]]:
        """Return the groups in stacks of one size, which can be worked on at once.

        A stack is its groups' numbers (groups,), and their variables' numbers (groups, size).
        """
        sizes = np.array([len(variables) for variables in self.variables])
        stacks = []
        for size in np.unique(sizes):
            numbers = np.flatnonzero(sizes == size)
            variables = np.stack([self.variables[number] for number in numbers])
            device = self.members.device
            stacks.append(
                (torch.tensor(numbers, device=device), torch.tensor(variables, device=device))
            )
        return stacks
