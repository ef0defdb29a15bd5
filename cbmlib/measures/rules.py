"""A check for a rule of the concepts that a representation holds and the first model has missed.

The *first model* predicts the label from the true concepts. To it, a rule that counts many 0/1
concepts looks like noise, as does their *parity*, which is their sum modulo 2. But a representation
that holds such a rule gives its value on each row, and the rule can be worked out from those.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from cbmlib.measures.first_model import FirstModel

CONFIRMED = 4.0  # standard deviations above chance


def holds_missed_rule(first: FirstModel, axes: Tensor) -> bool:
    """Return whether the direction of the `axes` that best tells the label is a parity or a count.

    Half of the rows give the rule, which must then go with the first model's errors in the others.
    """
    whitened = functional.normalize(axes, dim=0)
    errors = first.errors.double()
    directions, _, contrasts = torch.linalg.svd(whitened.T @ errors, full_matrices=False)
    telling = (whitened @ directions[:, 0]).numpy()
    error = (errors @ contrasts[0]).numpy()
    solving, testing = np.array_split(first.folds.shuffled(independent=True), 2)

    # One wrong equation spoils a parity, so the rows whose labels bear them out most come first.
    solving = solving[np.argsort(-telling[solving] * error[solving])]
    terms = np.column_stack([np.ones(len(axes), bool), first.switches])
    parity = terms[:, _solve_modulo_2(terms[solving], telling[solving] > 0)].sum(1) % 2
    count = terms.sum(1)
    lean_by_count = np.sign(np.bincount(count[solving], telling[solving], count.max() + 1))

    def is_confirmed(rule: np.ndarray) -> bool:
        products = (rule[testing] - rule[testing].mean()) * error[testing]
        return bool(products.sum() > CONFIRMED * np.linalg.norm(products))

    return is_confirmed(parity) or is_confirmed(lean_by_count[count])


def _solve_modulo_2(terms: np.ndarray, values: np.ndarray) -> list[int]:
    """Return the columns of the boolean `terms` (rows, k) whose parity gives the `values` (rows,).

    This is Gaussian elimination. A row that contradicts earlier ones is passed over.
    """
    equations = np.column_stack([terms, values])
    pivot_rows: dict[int, int] = {}
    for column in range(terms.shape[1]):
        rows = np.flatnonzero(equations[:, column])
        unused = np.setdiff1d(rows, list(pivot_rows.values()))
        if unused.size:
            pivot_rows[column] = unused[0]
            equations[rows[rows != unused[0]]] ^= equations[unused[0]]
    return [column for column, row in pivot_rows.items() if equations[row, -1]]
