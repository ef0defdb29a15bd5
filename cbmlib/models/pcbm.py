"""Post-hoc CBMs (Yuksekgonul et al., 2023): concepts read off a trained black box by SVMs."""

from dataclasses import replace
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from cbmlib.models.base import Batch, Bottleneck, Code, ConceptModel, Spec
from cbmlib.models.cbm import LARGE_SIDE, ScalarBottleneck, ScoreBottleneck, fit_states
from cbmlib.models.heads import LinearHead
from cbmlib.models.recipes import RECIPES, Recipe, Stage, TrainingRows, head_with_dropout
from cbmlib.models.settings import Option, count, flag

SVM_STEPS = 1000
LONGEST_PUSH = 30  # ADMM's 1 / rho, which sets how fast the SVMs converge, and not to what
FLAT = 1e-4  # an SVM with shorter weights gives every row the same score
# The SVMs read k + 500 sigmoid units, as in the second paper's text. Its code has in their place
# a layer of `linear_units`, which they read before its activation.
LAYER_OPTIONS = {"linear_units": Option(None, count)}
OPTIONS = LAYER_OPTIONS | {
    "distance_scores": Option(False, flag),  # divide each SVM's score by the length of its weights
    "sparse_head": Option(True, flag),  # penalise the head's weights on the concepts
}


def hidden_units(spec: Spec) -> int:
    """Return the width of the black box's hidden layer, which has at least a unit per concept."""
    linear_units = spec.settings.linear_units
    return max(linear_units, spec.concepts) if linear_units else spec.concepts + LARGE_SIDE


class LeakyLayer(Bottleneck):
    """A hidden layer of leaky ReLUs. As in any black box, the first k take the concepts' places."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.concepts = spec.concepts
        self.project = nn.Linear(spec.features, hidden_units(spec))

    def forward(self, features: Tensor, inputs: Tensor, training: bool) -> Code:
        hidden = functional.leaky_relu(self.project(features))
        first, rest = hidden.tensor_split([self.concepts], dim=1)
        on = hidden.new_ones(1)
        off = hidden.new_zeros(1)
        return Code(first, first[..., None], on, off, side=rest if rest.numel() else None)


def black_box_layer(spec: Spec) -> Bottleneck:
    """Build the hidden layer of the black box that a PCBM starts from."""
    if spec.settings.linear_units:
        return LeakyLayer(spec)
    return ScalarBottleneck(spec, side=LARGE_SIDE)


class PostHocBottleneck(ScoreBottleneck):
    """The black box's hidden layer, read through one SVM per concept.

    By default a score is in units of the SVM's margin. A distance is in the layer's own units,
    where an intervention with 5 means nothing in particular. A residual PCBM's head reads the layer
    too.
    """

    def __init__(self, spec: Spec, has_residual: bool = False) -> None:
        super().__init__(spec)
        self.has_residual = has_residual
        self.is_linear = bool(spec.settings.linear_units)
        units = hidden_units(spec)
        self.project = nn.Linear(spec.features, units)  # takes the black box's weights, by name
        self.margins = nn.Linear(units, spec.concepts)

    def hidden(self, features: Tensor) -> Tensor:
        """Return what the SVMs read of the black box's hidden layer."""
        projected = self.project(features)
        return projected if self.is_linear else projected.sigmoid()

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
    if not (model.training and model.spec.settings.sparse_head):
        return batch.c.new_zeros(())
    weight = model.get_parameter("head.linear.weight")
    return strength * (0.99 * weight.abs().sum() + 0.01 * weight.norm()) / weight.numel()


def fit_svms(model: ConceptModel, rows: TrainingRows) -> None:
    """Fit one SVM for each concept to the black box's hidden layer."""
    bottleneck = cast(PostHocBottleneck, model.bottleneck)
    weight, bias = linear_svms(bottleneck.hidden(rows.features()), rows.c)
    if model.spec.settings.distance_scores:
        length = weight.norm(dim=1)
        length[length < FLAT] = 1  # a concept that never varies has no boundary to be distant from
        weight = weight / length[:, None]
        bias = bias / length
    bottleneck.margins.load_state_dict({"weight": weight, "bias": bias})


def linear_svms(x: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
    """Return weights w (k, d) and biases b (k,), whose scores are -1 and 1 on the margins.

    For each concept they minimise |w|^2 / 2 + sum max(0, 1 - s (w . x + b)), over the rows where
    its sign s is known. That is scikit-learn's SVC with a linear kernel and C = 1, which takes the
    concepts one by one, and needs minutes for CUB's where this needs seconds.

    The method is ADMM (Boyd et al., 2011). It alternates between a ridge regression on target
    scores, which is the same for all concepts, and moving the targets to lower the hinge loss.
    """
    x = x.cpu().float()
    signs = 2 * c.cpu().float().nan_to_num(0.5) - 1  # 0 if blank
    centre = x.mean(0)
    centred = x - centre
    scatter = centred.double().T @ centred.double()
    ridge = torch.linalg.inv(scatter + LONGEST_PUSH * torch.eye(len(scatter))).float()

    targets = torch.zeros_like(signs)  # (rows, k)
    push = torch.zeros_like(signs)  # towards each row's own side of its margin
    for _ in range(SVM_STEPS):
        weight = ridge @ (centred.T @ targets)
        bias = targets.mean(0)
        unpushed = centred @ weight + bias - push
        push = signs * (1 - signs * unpushed).clamp(0, LONGEST_PUSH)
        targets = unpushed + 2 * push
    return weight.T, bias - centre @ weight


RECIPES["pcbm-black-box"] = Recipe(
    "PCBM's black box",
    black_box_layer,
    (Stage(concept_loss=False),),
    options=LAYER_OPTIONS,
    colour="#777777",
    marker="<",
)
RECIPES["pcbm"] = Recipe(
    "PCBM",
    PostHocBottleneck,
    (
        fit_svms,
        fit_states,
        head_with_dropout(loss=partial(elastic_net, strength=1e-3)),
    ),
    head=PostHocHead,
    starts_from="pcbm-black-box",
    options=OPTIONS,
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
    options=OPTIONS,
    colour="#882255",
    marker=">",
)
