"""Bottlenecks that pass on an unbounded score per concept: logit CBMs and post-hoc CBMs."""

from typing import cast

import numpy as np
import torch
from torch import Tensor

from cbmlib.models.layers import Projection
from cbmlib.models.model import Bottleneck, Code, ConceptModel, Spec
from cbmlib.models.svm import linear_svms

FIXED_LOGIT = 5.0  # Espinosa Zarlenga, Appendix B.2
LARGE_SIDE = 500  # k' of the large Hybrid CBM and the black box


class UnboundedBottleneck(Bottleneck):
    """A score has no value that means "on" or "off", so a correction writes a stored one."""

    size = 1
    states: Tensor  # (2, k, 1): off, then on

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.register_buffer("states", _fixed_states(spec.concepts))

    def code(self, scores: Tensor, side: Tensor | None = None) -> Code:
        off, on = self.states
        return Code(scores, scores[None, ..., None], on, off, side)


class LogitBottleneck(UnboundedBottleneck):
    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self.project = Projection(spec.features, spec.concepts)

    def forward(self, features: Tensor, inputs: Tensor, training: bool) -> Code:
        return self.code(self.project(features))


class PostHocBottleneck(UnboundedBottleneck):
    """The black box's last hidden layer, read through one SVM per concept.

    A score is in units of the SVM's margin. A distance would be in the layer's own units, where a
    correction to 5 means nothing in particular. With `residual`, the head reads the layer too.
    """

    def __init__(self, spec: Spec, residual: bool = False) -> None:
        super().__init__(spec)
        units = spec.concepts + LARGE_SIDE
        self.side = units if residual else 0
        self.project = Projection(spec.features, units)  # takes the black box's weights, by name
        self.margins = Projection(units, spec.concepts)

    def hidden(self, features: Tensor) -> Tensor:
        return self.project(features).sigmoid()

    def forward(self, features: Tensor, inputs: Tensor, training: bool) -> Code:
        hidden = self.hidden(features)
        return self.code(self.margins(hidden), hidden[None] if self.side else None)


def fit_svms(model: ConceptModel, features: Tensor, c: Tensor) -> None:
    bottleneck = cast(PostHocBottleneck, model.bottleneck)
    weight, bias = linear_svms(bottleneck.hidden(features), c)
    bottleneck.margins.load_state_dict({"weight": weight, "bias": bias})


def fit_states(model: ConceptModel, features: Tensor, c: Tensor) -> None:
    """Correct to each score's 5th and 95th training percentile, unless -5 and +5 are asked for."""
    bottleneck = cast(UnboundedBottleneck, model.bottleneck)
    settings = model.spec.settings
    if settings.fixed_logits or settings.lint_weight or settings.use_randint:
        bottleneck.states.copy_(_fixed_states(model.spec.concepts))
    else:
        scores = bottleneck(features, features, False).logits.cpu().numpy()
        bottleneck.states.copy_(torch.from_numpy(np.percentile(scores, [5, 95], axis=0))[..., None])


def _fixed_states(concepts: int) -> Tensor:
    return torch.tensor([-FIXED_LOGIT, FIXED_LOGIT]).view(2, 1, 1).repeat(1, concepts, 1)
