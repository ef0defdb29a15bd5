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
    intervention with 5 means nothing in particular. With `residual`, the head reads the layer too.
    """

    def __init__(self, spec: Spec, residual: bool = False) -> None:
        super().__init__(spec)
        units, self.residual = spec.concepts + LARGE_SIDE, residual
        self.project = nn.Linear(spec.features, units)  # takes the black box's weights, by name
        self.margins = nn.Linear(units, spec.concepts)

    def hidden(self, features: Tensor) -> Tensor:
        return self.project(features).sigmoid()

    def forward(self, features: Tensor, inputs: Tensor, training: bool) -> Code:
        hidden = self.hidden(features)
        code = self.code(self.margins(hidden), hidden if self.residual else None)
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
        return self.weight, self.linear.bias


def elastic_net(model: ConceptModel, code: Code, batch: Batch, strength: float) -> Tensor:
    """Return the penalty, per weight, that keeps the concepts' weights sparse in training."""
    if not model.training:
        return batch.c.new_zeros(())
    weight = cast(PostHocHead, model.head).linear.weight
    return strength * (0.99 * weight.abs().sum() + 0.01 * weight.norm()) / weight.numel()


def fit_svms(model: ConceptModel, rows: TrainingRows) -> None:
    bottleneck = cast(PostHocBottleneck, model.bottleneck)
    weight, bias = linear_svms(bottleneck.hidden(rows.features()), rows.c)
    bottleneck.margins.load_state_dict({"weight": weight, "bias": bias})


def linear_svms(x: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
    """Weights (k, d) and biases (k,), whose scores are -1 and 1 on the margins.

    The objective is that of scikit-learn's LinearSVC with C = 1 and a free intercept. LinearSVC
    takes the concepts one by one, and needs minutes for CUB's where this needs seconds.
    """
    x, signs = x.cpu().float(), 2 * c.cpu().float().nan_to_num(0.5) - 1  # 0 if blank
    centre = x.mean(0)
    centred = (x - centre).double()
    # Solved in coordinates where the first Hessian is the identity, so that few steps suffice.
    curvature, axes = torch.linalg.eigh(torch.eye(x.shape[1]) + 2 * centred.T @ centred)
    basis = (axes * curvature.rsqrt()).float()
    whitened, bias_unit = (x - centre) @ basis, (2 * len(x)) ** -0.5
    weights = torch.zeros(x.shape[1], c.shape[1], requires_grad=True)
    bias = torch.zeros(c.shape[1], requires_grad=True)
    optimiser = torch.optim.LBFGS(
        [weights, bias], max_iter=SVM_STEPS, history_size=20, line_search_fn="strong_wolfe"
    )

    def objective() -> Tensor:
        optimiser.zero_grad()
        shortfall = (signs.abs() - signs * (whitened @ weights + bias_unit * bias)).relu()
        value = (basis @ weights).square().sum() / 2 + shortfall.square().sum()
        value.backward()
        return value

    optimiser.step(objective)
    weight = (basis @ weights.detach()).T
    return weight, bias_unit * bias.detach() - weight @ centre


RECIPES["pcbm"] = Recipe(
    "PCBM",
    PostHocBottleneck,
    (
        fit_svms,
        fit_states,
        head_with_dropout(loss=partial(elastic_net, strength=1e-3)),
    ),
    PostHocHead,
    starts_from="black-box",
    colour="#DDAA33",
    marker="<",
    has_own_concept_loss=True,
)
RECIPES["residual-pcbm"] = Recipe(
    "Residual PCBM",
    partial(PostHocBottleneck, residual=True),
    (fit_states, head_with_dropout(loss=partial(elastic_net, strength=0.1))),
    PostHocHead,
    starts_from="pcbm",
    colour="#882255",
    marker=">",
)
