"""Post-hoc CBMs (Yuksekgonul et al., 2023): concepts read off a trained black box by SVMs."""

from dataclasses import replace
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn

from cbmlib.models.base import Batch, Code, ConceptModel, Spec
from cbmlib.models.cbm import LARGE_SIDE, ScoreBottleneck, fit_states
from cbmlib.models.heads import LinearHead
from cbmlib.models.recipes import RECIPES, Recipe, TrainingRows, head_with_dropout

SVM_STEPS = 200  # at most


class PostHocBottleneck(ScoreBottleneck):
    """The black box's last hidden layer, read through one SVM per concept.

    A score is in units of the SVM's margin. A distance would be in the layer's own units, where an
    intervention with 5 means nothing in particular. A residual PCBM's head reads the layer too.
    """

    def __init__(self, spec: Spec, has_residual: bool = False) -> None:
        super().__init__(spec)
        self.has_residual = has_residual
        units = spec.concepts + LARGE_SIDE
        self.project = nn.Linear(spec.features, units)  # takes the black box's weights, by name
        self.margins = nn.Linear(units, spec.concepts)

    def hidden(self, features: Tensor) -> Tensor:
        """Return the black box's last hidden layer."""
        return self.project(features).sigmoid()

    def forward(self, features: Tensor, inputs: Tensor, training: bool) -> Code:
        hidden = self.hidden(features)
        code = self.code(self.margins(hidden), hidden if self.has_residual else None)
        return replace(code, aligned=code.predicted[0])  # which tells an audit that it is derived


class PostHocHead(LinearHead):
    """Linear in the concepts, plus a `residual` that is linear in any side units."""

    def __init__(self, width: int, spec: Spec) -> None:
        super().__init__(spec.concepts, spec.classes)
        self.residual = nn.Parameter(torch.zeros(spec.classes, width - spec.concepts))

    @property
    def weight(self) -> Tensor:
        return torch.cat([self.linear.weight, self.residual], 1)

    def ranking(self) -> tuple[Tensor, Tensor]:
        """Return a linear head's ranking. Only a head that defines its own gets the fast curves."""
        return self.weight, self.linear.bias


def elastic_net(model: ConceptModel, code: Code, batch: Batch, strength: float) -> Tensor:
    """Return the penalty, per weight, that keeps the concepts' weights sparse in training."""
    if not model.training:
        return batch.c.new_zeros(())
    weight = model.get_parameter("head.linear.weight")
    return strength * (0.99 * weight.abs().sum() + 0.01 * weight.norm()) / weight.numel()


def fit_svms(model: ConceptModel, rows: TrainingRows) -> None:
    """Fit one SVM for each concept to the black box's hidden layer."""
    bottleneck = cast(PostHocBottleneck, model.bottleneck)
    weight, bias = linear_svms(bottleneck.hidden(rows.features()), rows.c)
    bottleneck.margins.load_state_dict({"weight": weight, "bias": bias})


def linear_svms(x: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
    """Return weights w (k, d) and biases b (k,), whose scores are -1 and 1 on the margins.

    For each concept they minimise |w|^2 / 2 + sum max(0, 1 - s (w . x + b))^2, over the rows where
    its sign s is known. That is scikit-learn's LinearSVC with C = 1 and a free intercept, which
    takes the concepts one by one, and needs minutes for CUB's where this needs seconds.
    """
    x = x.cpu().float()
    signs = 2 * c.cpu().float().nan_to_num(0.5) - 1  # 0 if blank
    centre = x.mean(0)

    # It is solved in coordinates where the first Hessian is the identity, so few steps suffice.
    centred = (x - centre).double()
    curvature, axes = torch.linalg.eigh(torch.eye(x.shape[1]) + 2 * centred.T @ centred)
    basis = (axes * curvature.rsqrt()).float()
    whitened = (x - centre) @ basis
    bias_unit = (2 * len(x)) ** -0.5
    w = torch.zeros(x.shape[1], c.shape[1], requires_grad=True)
    b = torch.zeros(c.shape[1], requires_grad=True)
    optimiser = torch.optim.LBFGS(
        [w, b], max_iter=SVM_STEPS, history_size=20, line_search_fn="strong_wolfe"
    )

    def objective() -> Tensor:
        optimiser.zero_grad()
        scores = whitened @ w + bias_unit * b
        shortfall = (signs.abs() - signs * scores).relu()
        loss = (basis @ w).square().sum() / 2 + shortfall.square().sum()
        loss.backward()
        return loss

    optimiser.step(objective)
    weight = (basis @ w.detach()).T
    return weight, bias_unit * b.detach() - weight @ centre


RECIPES["pcbm"] = Recipe(
    "PCBM",
    PostHocBottleneck,
    (
        fit_svms,
        fit_states,
        head_with_dropout(loss=partial(elastic_net, strength=1e-3)),
    ),
    head=PostHocHead,
    starts_from="black-box",
    colour="#DDAA33",
    marker="<",
    has_own_concept_loss=True,
)
RECIPES["residual-pcbm"] = Recipe(
    "Residual PCBM",
    partial(PostHocBottleneck, has_residual=True),
    (fit_states, head_with_dropout(loss=partial(elastic_net, strength=0.1))),
    head=PostHocHead,
    starts_from="pcbm",
    colour="#882255",
    marker=">",
)
