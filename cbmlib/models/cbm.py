"""Concept bottleneck models with one unit a concept (Koh et al., 2020).

The unit is a probability, a rounded probability (the Hard CBM) or a logit. A Hybrid CBM (Mahinpei
et al., 2021) adds side units that stand for no concept. The black box is the large Hybrid without
a concept loss.
"""

from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from cbmlib.models.base import Bottleneck, Code, ConceptModel, Spec
from cbmlib.models.recipes import (
    CONCEPTS_FIRST,
    HEAD_RATE,
    RECIPES,
    Recipe,
    Stage,
    TrainingRows,
    head_alone,
    head_with_dropout,
)

# From Espinosa Zarlenga, Appendix B.2: k' of the two Hybrid CBMs, and the logit of an intervention.
SMALL_SIDE = 50
LARGE_SIDE = 500
FIXED_LOGIT = 5.0


class ScalarBottleneck(Bottleneck):
    """Each concept's probability, which may be `rounded` to 0 or 1, and any sigmoid side units."""

    def __init__(self, spec: Spec, rounded: bool = False, side: int = 0) -> None:
        super().__init__()
        self.concepts = spec.concepts
        self.rounded = rounded
        self.project = nn.Linear(spec.features, spec.concepts + side)

    def forward(self, features: Tensor, inputs: Tensor, training: bool) -> Code:
        logits, side = self.project(features).tensor_split([self.concepts], dim=1)
        logits = self.competing(logits)
        values = (self.decided(logits) >= 0).to(logits.dtype) if self.rounded else logits.sigmoid()
        on = logits.new_ones(1)
        off = logits.new_zeros(1)
        side_units = side.sigmoid() if side.numel() else None
        return Code(logits, values[..., None], on, off, side=side_units)


class ScoreBottleneck(Bottleneck):
    """An unbounded score has no value that means on or off, so an intervention writes a state."""

    states: Tensor  # (2, k, 1): off, then on

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.register_buffer("states", _fixed_states(spec.concepts))

    def code(self, scores: Tensor, side: Tensor | None = None) -> Code:
        """Return the `Code` in which each concept is represented by its score (rows, k)."""
        off, on = self.states
        return Code(scores, scores[..., None], on, off, side=side)


class LogitBottleneck(ScoreBottleneck):
    """The head reads each concept's logit."""

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self.project = nn.Linear(spec.features, spec.concepts)

    def forward(self, features: Tensor, inputs: Tensor, training: bool) -> Code:
        return self.code(self.competing(self.project(features)))


def fit_states(model: ConceptModel, rows: TrainingRows) -> None:
    """Set off and on to each score's 5th and 95th percentile, or to -5 and +5.

    They are fixed if the settings say so, or if training itself intervenes.
    """
    settings = model.spec.settings
    if settings.fixed_logits or settings.lint_weight or settings.use_randint:
        states = _fixed_states(model.spec.concepts)
    else:
        features = rows.features()
        scores = model.bottleneck(features, features, False).logits.cpu().numpy()
        states = torch.from_numpy(np.percentile(scores, [5, 95], axis=0))[..., None]
    model.get_buffer("bottleneck.states").copy_(states)


def _fixed_states(concepts: int) -> Tensor:
    """Return the states (2, concepts, 1) in which off is -5 and on is +5.

    A state is the logit that an intervention writes in place of the predicted one. The last axis is
    the width of a concept's representation, which here is one number.
    """
    return torch.tensor([-FIXED_LOGIT, FIXED_LOGIT]).view(2, 1, 1).repeat(1, concepts, 1)


class OnTrueConcepts(Stage):
    """A stage whose head reads the true concepts in place of the predicted, in validation too."""

    def intervention_mask(self, model: ConceptModel, code: Code) -> Tensor:
        return torch.ones_like(code.logits, dtype=torch.bool)


# Its validation accuracy soon reaches the concepts' ceiling, where only ties would pick an epoch.
HEAD_ON_TRUTH = OnTrueConcepts(
    learns=("head",), concept_loss=False, learning_rate=HEAD_RATE, stops_early=False
)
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
