"""Concept bottleneck models with one unit a concept (Koh et al., 2020).

The unit is a probability, a rounded probability (the Hard CBM) or a logit. A Hybrid CBM (Mahinpei
et al., 2021) adds side units that stand for no concept. The black box is the large Hybrid without
a concept loss.
"""

from functools import partial
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from cbmlib.models.base import Bottleneck, Code, ConceptModel, Spec
from cbmlib.models.recipes import (
    CONCEPTS_FIRST,
    RECIPES,
    Recipe,
    Stage,
    TrainingRows,
    head_alone,
    head_with_dropout,
)

SMALL_SIDE, LARGE_SIDE = 50, 500  # k' of the Hybrid CBMs: Espinosa Zarlenga, Appendix B.2
FIXED_LOGIT = 5.0  # likewise


class ScalarBottleneck(Bottleneck):
    """Each concept's probability, which may be `rounded` to 0 or 1, and any sigmoid side units."""

    def __init__(self, spec: Spec, rounded: bool = False, side: int = 0) -> None:
        super().__init__()
        self.concepts, self.rounded = spec.concepts, rounded
        self.project = nn.Linear(spec.features, spec.concepts + side)

    def forward(self, features: Tensor, inputs: Tensor, training: bool) -> Code:
        logits, side = self.project(features).tensor_split([self.concepts], dim=1)
        logits = self.competing(logits)
        values = (self.decided(logits) >= 0).to(logits.dtype) if self.rounded else logits.sigmoid()
        on, off = logits.new_ones(1), logits.new_zeros(1)
        return Code(logits, values[..., None], on, off, side.sigmoid() if side.numel() else None)


class ScoreBottleneck(Bottleneck):
    """An unbounded score has no value that means on or off, so an intervention writes a state."""

    states: Tensor  # (2, k, 1): off, then on

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.register_buffer("states", _fixed_states(spec.concepts))

    def code(self, scores: Tensor, side: Tensor | None = None) -> Code:
        off, on = self.states
        return Code(scores, scores[..., None], on, off, side)


class LogitBottleneck(ScoreBottleneck):
    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self.project = nn.Linear(spec.features, spec.concepts)

    def forward(self, features: Tensor, inputs: Tensor, training: bool) -> Code:
        return self.code(self.competing(self.project(features)))


def fit_states(model: ConceptModel, rows: TrainingRows) -> None:
    """Each score's 5th and 95th training percentile; or -5 and +5, if training intervenes."""
    bottleneck, settings = cast(ScoreBottleneck, model.bottleneck), model.spec.settings
    if settings.fixed_logits or settings.lint_weight or settings.use_randint:
        bottleneck.states.copy_(_fixed_states(model.spec.concepts))
    else:
        features = rows.features()
        scores = bottleneck(features, features, False).logits.cpu().numpy()
        bottleneck.states.copy_(torch.from_numpy(np.percentile(scores, [5, 95], axis=0))[..., None])


def _fixed_states(concepts: int) -> Tensor:
    return torch.tensor([-FIXED_LOGIT, FIXED_LOGIT]).view(2, 1, 1).repeat(1, concepts, 1)


class OnTrueConcepts(Stage):
    """A stage whose head reads the true concepts in place of the predicted, in validation too."""

    def intervention_mask(self, model: ConceptModel, code: Code) -> Tensor:
        return torch.ones_like(code.logits, dtype=torch.bool)


# Its validation accuracy soon reaches the concepts' ceiling, where only ties would pick an epoch.
HEAD_ON_TRUTH = OnTrueConcepts(**vars(head_alone(stops_early=False)))
_large_hybrid = partial(ScalarBottleneck, side=LARGE_SIDE)

RECIPES["black-box"] = Recipe(
    "Black box", _large_hybrid, (Stage(concept_loss=False),), colour="#333333"
)
RECIPES["hard-cbm"] = Recipe(
    "Hard CBM",
    partial(ScalarBottleneck, rounded=True),
    (CONCEPTS_FIRST, head_alone()),
    colour="#E69F00",
)
RECIPES["independent-cbm"] = Recipe(
    "Independent CBM",
    ScalarBottleneck,
    (CONCEPTS_FIRST, HEAD_ON_TRUTH),
    colour="#332288",
    marker="s",
)
RECIPES["sequential-cbm"] = Recipe(
    "Sequential CBM",
    ScalarBottleneck,
    (CONCEPTS_FIRST, head_with_dropout()),
    colour="#33BBEE",
    marker="v",
)
RECIPES["joint-cbm"] = Recipe("Joint CBM", ScalarBottleneck, colour="#999933")
RECIPES["independent-logit-cbm"] = Recipe(
    "Independent logit CBM",
    LogitBottleneck,
    (CONCEPTS_FIRST, fit_states, HEAD_ON_TRUTH),
    colour="#6699CC",
    marker="P",
)
RECIPES["sequential-logit-cbm"] = Recipe(
    "Sequential logit CBM",
    LogitBottleneck,
    (CONCEPTS_FIRST, fit_states, head_with_dropout()),
    colour="#997700",
)
RECIPES["logit-cbm"] = Recipe(
    "Joint logit CBM", LogitBottleneck, (Stage(), fit_states), colour="#AA4499", marker="^"
)
RECIPES["small-hybrid-cbm"] = Recipe(
    "Small Hybrid CBM", partial(ScalarBottleneck, side=SMALL_SIDE), colour="#44AA99", marker="d"
)
RECIPES["hybrid-cbm"] = Recipe("Large Hybrid CBM", _large_hybrid, colour="#117733", marker="D")
