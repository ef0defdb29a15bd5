"""BeyondCBM (Laguna et al., 2024): a black box whose features an intervention edits."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from cbmlib.data.base import MANY_CONCEPTS, ConceptData, random_share
from cbmlib.models.base import Bottleneck, Code, ConceptModel, Spec, without_blanks
from cbmlib.models.recipes import RECIPES, Recipe, Stage, head_alone
from cbmlib.models.settings import Settings

UNITS = 256
PROBE_SHARE = 0.2  # of the training rows
CONCEPT_PULL = 0.8  # lambda of the edit's objective
EDIT_RATE = 0.01
EDIT_STEPS = 100  # at most


class ProbedBottleneck(Bottleneck):
    """All side channel. The concepts are read off it by a linear probe and never reach the head."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.project = nn.Linear(spec.features, UNITS)
        self.probe = nn.Linear(UNITS, spec.concepts)

    def forward(self, features: Tensor, inputs: Tensor, training: bool) -> Code:
        z = self.project(features).relu()
        logits = self.probe(z)
        nothing = z.new_zeros(*logits.shape, 0)
        return Code(logits, nothing, nothing, nothing, side=z, aligned=logits[..., None])


class EditingModel(ConceptModel):
    """An intervention edits the features z until the probe reads the concepts in them."""

    bottleneck: ProbedBottleneck

    def head_input(
        self, code: Code, concepts: Tensor | None = None, mask: Tensor | None = None
    ) -> Tensor:
        assert code.side is not None
        if concepts is None:
            return code.side
        z = code.side[0].detach()
        concepts = concepts.to(z.dtype).expand_as(code.logits)
        is_set = without_blanks(concepts, mask).to(z.dtype)
        return (z + self._edit(z, concepts.nan_to_num(), is_set))[None]

    @torch.inference_mode(False)
    @torch.enable_grad()
    def _edit(self, z: Tensor, concepts: Tensor, mask: Tensor) -> Tensor:
        """Return the small change to each row of `z` after which the probe reads the concepts.

        Adam minimises the change's length plus the probe's cross entropy under the mask. Each row
        stops by itself, once its loss no longer falls.

        `z` is (rows, UNITS). `concepts` (rows, k) holds the values to set, and `mask` is 1 where
        one is set and 0 elsewhere. The probe is the linear layer that predicts the concepts from
        `z`. The edit needs gradients even in prediction, which the decorators switch back on.
        """
        k = mask.shape[1]
        # Among many concepts, the probe reads only those that some row has set.
        read = mask.any(0) if k > MANY_CONCEPTS else slice(None)
        # These are copied, since autograd refuses inference tensors.
        weight = self.bottleneck.probe.weight[read].detach().clone()
        bias = self.bottleneck.probe.bias[read].detach().clone()
        concepts = concepts[:, read].detach().clone()
        mask = mask[:, read].detach().clone()
        change = torch.zeros(z.shape, device=z.device, requires_grad=True)
        optimiser = torch.optim.Adam([change], lr=EDIT_RATE)
        tolerance = CONCEPT_PULL * (1e-4 if self.training else 1e-6)
        best_change = torch.zeros_like(change)
        last_loss = torch.full_like(z[:, 0], torch.inf)
        is_improving = torch.ones_like(last_loss, dtype=torch.bool)
        for _ in range(EDIT_STEPS + 1):
            errors = functional.binary_cross_entropy_with_logits(
                functional.linear(z + change, weight, bias), concepts, reduction="none"
            )
            mean_error = (mask * errors).sum(1) / k
            loss = change.norm(dim=1) / (2 * UNITS) + CONCEPT_PULL * mean_error
            is_improving &= last_loss - loss.detach() >= tolerance
            if z.is_cpu and not is_improving.any():  # asking would make a GPU wait
                break
            best_change = torch.where(is_improving[:, None], change.detach(), best_change)
            last_loss = loss.detach()
            (change.grad,) = torch.autograd.grad(loss.sum(), change)
            optimiser.step()
        return best_change


def hidden_layer_head(width: int, spec: Spec) -> nn.Module:
    """Build a head with one hidden layer."""
    return nn.Sequential(nn.Linear(width, 256), nn.ReLU(), nn.Linear(256, spec.classes))


def random_half(code: Code, settings: Settings) -> Tensor:
    """Draw a mask over half of the concepts, for each row."""
    return torch.rand_like(code.logits).argsort(1) < code.logits.shape[1] / 2


def probe_rows(data: ConceptData) -> np.ndarray:
    """Return a mask of the training rows that are set aside for the probe."""
    return random_share(data["train"].units, PROBE_SHARE)


def black_box_rows(data: ConceptData) -> np.ndarray:
    """Return a mask of the training rows that are not set aside for the probe."""
    return ~probe_rows(data)


class BeforeTheProbe(Stage):
    """A stage without L_int or RandInt, since an intervention needs a trained probe."""

    def lint_weight(self, settings: Settings) -> float:
        return 0.0

    def intervention_mask(self, model: ConceptModel, code: Code) -> None:
        return None


STAGES = (
    BeforeTheProbe(rows=black_box_rows, concept_loss=False),
    Stage(learns=("bottleneck.probe",), rows=probe_rows, task_loss=False, learning_rate=0.01),
    # Validation scores the unedited model, so it cannot say when this stage is done.
    head_alone(rows=probe_rows, interventions=random_half, learning_rate=1e-4, stops_early=False),
)

RECIPES["beyond-cbm"] = Recipe(
    "BeyondCBM",
    ProbedBottleneck,
    STAGES,
    head=hidden_layer_head,
    model=EditingModel,
    colour="#56B4E9",
)
