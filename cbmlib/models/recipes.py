"""Every model as one row: a bottleneck, a head and the stages that train them."""

import uuid
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import cast

from torch import Tensor, nn

from cbmlib.errors import require_known
from cbmlib.models.baselines import EmbeddingBottleneck, ProbabilisticBottleneck, ScalarBottleneck
from cbmlib.models.benign import BenignBottleneck, EvidenceHead, count_prototypes
from cbmlib.models.beyond import EditingModel, ProbedBottleneck
from cbmlib.models.familiarity import fit_familiarity
from cbmlib.models.filtered import FilterBottleneck, FilteredHead, note_contradictions
from cbmlib.models.heads import ClassEmbeddingHead, PostHocHead, chosen_head, hidden_layer_head
from cbmlib.models.mixture import MixtureBottleneck, from_constants
from cbmlib.models.model import Bottleneck, ConceptModel, Spec
from cbmlib.models.settings import Settings
from cbmlib.models.stages import Stage, all_or_none, randint, random_half, random_subsets
from cbmlib.models.static import BenignLeakageBottleneck, StaticBottleneck
from cbmlib.models.unbounded import (
    LARGE_SIDE,
    LogitBottleneck,
    PostHocBottleneck,
    fit_states,
    fit_svms,
)


@dataclass(frozen=True)
class Recipe:
    title: str
    bottleneck: Callable[[Spec], Bottleneck]
    stages: tuple[Stage, ...] = (Stage(),)
    head: Callable[[int, Spec], nn.Module] = chosen_head
    model: type[ConceptModel] = ConceptModel
    starts_from: str | None = None  # a recipe that is trained first, and lends its weights
    token: str = field(
        default_factory=lambda: uuid.uuid4().hex, init=False, repr=False, compare=False
    )

    @property
    def learns_concepts(self) -> bool:
        inherited = self.starts_from is not None and RECIPES[self.starts_from].learns_concepts
        return inherited or any(stage.concept_loss for stage in self.stages)


def _sparsity(weight: float) -> Callable[[ConceptModel], Tensor]:
    return lambda model: weight * cast(PostHocHead, model.head).elastic_net()


def _with(ablation: str) -> Callable[[Settings], bool]:
    return lambda settings: settings.ablation == ablation


def _without(*ablations: str) -> Callable[[Settings], bool]:
    return lambda settings: settings.ablation not in ablations


def _calibrating(stage: Stage) -> Stage:
    learns = ("bottleneck.calibration",)
    return replace(stage, learns=learns, rows="val", epochs=30, stops_early=False)


_CONCEPTS_FIRST = Stage(learns=("encoder", "bottleneck"), task_loss=False)
# A small head on fixed inputs would not converge within the epochs at the joint models' rate.
_head_alone = partial(Stage, learns=("head",), concept_loss=False, learning_rate=0.01)
# "encoder.0" is the input dropout. Left on, it regularises this head as it does a joint model's.
_head_with_dropout = partial(_head_alone, learns=("encoder.0", "head"))
# Its validation accuracy soon reaches the concepts' ceiling, where only ties would pick an epoch.
_HEAD_ON_TRUTH = _head_alone(true_concepts=True, stops_early=False)
_STATES = Stage(fit=fit_states, task_loss=False, concept_loss=False)
_LARGE_HYBRID = partial(ScalarBottleneck, side=LARGE_SIDE)
_MIXCEM = Stage(
    learns=("encoder", "bottleneck.embeddings", "head"),
    corrections=randint,
    by_group=True,
    second_guess=from_constants,
)
_PATH = _head_alone(
    learns=("encoder.0", "bottleneck.evidence", "head"), learning_rate=0.03, epochs=30
)
_RESIDUAL = _head_alone(learns=("encoder.0", "bottleneck.residual"))
_BENIGN = (
    Stage(learns=("encoder", "bottleneck.project"), task_loss=False),
    _calibrating(Stage(task_loss=False, when=_with("calibrated"))),
    Stage(count=count_prototypes, concept_loss=False),
    *(replace(stage, when=_without("joint", "subsets")) for stage in (_PATH, _RESIDUAL)),
    *(
        replace(stage, corrections=random_subsets, by_group=True, when=_with("subsets"))
        for stage in (_PATH, _RESIDUAL)
    ),
    _head_alone(learns=(*_PATH.learns, "bottleneck.residual"), when=_with("joint")),
    Stage(fit=fit_familiarity, concept_loss=False, when=_without("no-shrinking")),
)

RECIPES = {
    "black-box": Recipe("Black box", _LARGE_HYBRID, (Stage(concept_loss=False),)),
    "hard-cbm": Recipe(
        "Hard CBM", partial(ScalarBottleneck, rounded=True), (_CONCEPTS_FIRST, _head_alone())
    ),
    "independent-cbm": Recipe(
        "Independent CBM", ScalarBottleneck, (_CONCEPTS_FIRST, _HEAD_ON_TRUTH)
    ),
    "sequential-cbm": Recipe(
        "Sequential CBM", ScalarBottleneck, (_CONCEPTS_FIRST, _head_with_dropout())
    ),
    "joint-cbm": Recipe("Joint CBM", ScalarBottleneck),
    "independent-logit-cbm": Recipe(
        "Independent logit CBM", LogitBottleneck, (_CONCEPTS_FIRST, _STATES, _HEAD_ON_TRUTH)
    ),
    "sequential-logit-cbm": Recipe(
        "Sequential logit CBM", LogitBottleneck, (_CONCEPTS_FIRST, _STATES, _head_with_dropout())
    ),
    "logit-cbm": Recipe("Joint logit CBM", LogitBottleneck, (Stage(), _STATES)),
    "small-hybrid-cbm": Recipe("Small Hybrid CBM", partial(ScalarBottleneck, side=50)),
    "hybrid-cbm": Recipe("Large Hybrid CBM", _LARGE_HYBRID),
    "pcbm": Recipe(
        "PCBM",
        PostHocBottleneck,
        (
            Stage(fit=fit_svms, task_loss=False),
            _STATES,
            _head_with_dropout(penalty=_sparsity(1e-3)),
        ),
        PostHocHead,
        starts_from="black-box",
    ),
    "residual-pcbm": Recipe(
        "Residual PCBM",
        partial(PostHocBottleneck, residual=True),
        (_STATES, _head_with_dropout(penalty=_sparsity(0.1))),
        PostHocHead,
        starts_from="pcbm",
    ),
    "cem": Recipe("CEM", EmbeddingBottleneck, (Stage(corrections=randint),)),
    "cem-no-randint": Recipe("CEM without RandInt", EmbeddingBottleneck),
    "probcbm": Recipe(
        "ProbCBM",
        ProbabilisticBottleneck,
        (_CONCEPTS_FIRST, _head_alone(corrections=all_or_none)),
        ClassEmbeddingHead,
    ),
    "beyond-cbm": Recipe(
        "BeyondCBM",
        ProbedBottleneck,
        (
            Stage(concept_loss=False, rows="non-probe", correctable=False),  # no probe yet
            Stage(learns=("bottleneck.probe",), task_loss=False, rows="probe", learning_rate=0.01),
            # Validation scores the unedited model, so it cannot say when this stage is done.
            _head_alone(
                rows="probe", corrections=random_half, learning_rate=1e-4, stops_early=False
            ),
        ),
        hidden_layer_head,
        EditingModel,
    ),
    "static-cem": Recipe("StaticCEM", StaticBottleneck),
    "static-cem-bl": Recipe("StaticCEM+BL", BenignLeakageBottleneck),
    "mixcem": Recipe(
        "MixCEM",
        MixtureBottleneck,
        (_MIXCEM, _calibrating(_MIXCEM)),
    ),
    "filtered-black-box": Recipe(
        "Filtered black box",
        FilterBottleneck,
        (Stage(count=note_contradictions, concept_loss=False),),
        FilteredHead,
        starts_from="black-box",
    ),
    "benign-cem": Recipe("BenignCEM", BenignBottleneck, _BENIGN, EvidenceHead),
}
_SHIPPED = dict(RECIPES)


def added_token(name: str) -> str:
    """Nothing for a shipped recipe. One added at run time has no file to hash, and gets a token."""
    recipe = RECIPES[name]
    own = "" if recipe is _SHIPPED.get(name) else recipe.token
    return own + (added_token(recipe.starts_from) if recipe.starts_from else "")


def build(spec: Spec) -> ConceptModel:
    """An untrained model."""
    require_known("model", spec.recipe, RECIPES)
    recipe = RECIPES[spec.recipe]
    bottleneck = recipe.bottleneck(spec)
    head = recipe.head(spec.concepts * bottleneck.size + bottleneck.side, spec)
    return recipe.model(spec, bottleneck, head)
