"""A recipe says how a model is built, and in which stages it is trained."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from cbmlib.data import ConceptData
from cbmlib.errors import CbmlibError, require_known
from cbmlib.models.base import Batch, Bottleneck, Code, ConceptModel, Spec
from cbmlib.models.heads import chosen_head
from cbmlib.models.settings import LINT, PAPERS, Settings, declare


@dataclass(frozen=True, kw_only=True)
class Stage:
    """One stage of gradient descent. By default everything learns, from the task and concepts.

    A family whose stage departs from the usual in another way overrides one of the methods.

    Parameters
    ----------
    learns : tuple of str
        The submodules that learn. The rest is frozen.
    rows : "train", "val" or callable
        The split that it learns from, or a function from the data to a mask of training rows.
    task_loss, concept_loss : bool
        Whether its loss has L_y, and whether it has L_c.
    loss : callable, optional
        A term of your own, which counts in validation too. It gets the model, the batch's `Code`
        and the batch, which has `x`, `c` and `y`. It returns one number as a tensor.
    interventions : callable, optional
        From a `Code` and the settings, it draws a mask of the concepts to intervene on in training.
    learning_rate : float, optional
        In place of the settings' own.
    epochs : int, optional
        The most that it takes, even if the settings allow more.
    stops_early : bool
        False keeps the last epoch, whatever the validation score.

    Examples
    --------
    >>> def small_logits(model, code, batch):
    ...     return 0.1 * code.logits.square().mean()
    >>> stages = (Stage(loss=small_logits), Stage(learns=("head",), concept_loss=False))
    """

    learns: tuple[str, ...] = ("encoder", "bottleneck", "head")
    rows: Literal["train", "val"] | Callable[[ConceptData], np.ndarray] = "train"
    task_loss: bool = True
    concept_loss: bool = True
    loss: Callable[[Any, Any, Batch], Tensor] | None = None  # a family has its own model and code
    interventions: Callable[[Code, Settings], Tensor] | None = None
    learning_rate: float | None = None
    epochs: int | None = None
    stops_early: bool = True

    def lint_weight(self, settings: Settings) -> float:
        """Return lambda_int. L_int is a task loss, so a stage without L_y lacks it too."""
        return settings.lint_weight if self.task_loss else 0.0

    def intervention_mask(self, model: ConceptModel, code: Code) -> Tensor | None:
        """Return the mask of the concepts to intervene on before L_y, or None for no concept."""
        settings = model.spec.settings
        if not model.training:
            return None
        if settings.use_randint:  # RandInt with a draw for each row, which any model can have
            return torch.rand_like(code.logits) < settings.randint
        return self.interventions(code, settings) if self.interventions else None

    def concept_groups(self, data: ConceptData) -> dict[str, list[int]]:
        """Return the concept groups that share one draw of the mask: by default, the categories."""
        return data.competing


class TrainingRows(NamedTuple):
    """The whole training split, as a `Fit` gets it."""

    features: Callable[[], Tensor]  # computes the encoder's output (rows, spec.features)
    c: Tensor
    y: Tensor


# A stage without gradient steps is a function that sets some of the model's tensors.
Fit = Callable[[Any, TrainingRows], None]


def randint(code: Code, settings: Settings) -> Tensor:
    """Draw CEM's RandInt mask (k,): the concepts to intervene on, alike for the whole batch."""
    return torch.rand_like(code.logits[0]) < settings.randint


CONCEPTS_FIRST = Stage(learns=("encoder", "bottleneck"), task_loss=False)
# A small head on fixed inputs would not converge within the epochs at the joint models' rate.
HEAD_RATE = 0.01
head_alone = partial(Stage, learns=("head",), concept_loss=False, learning_rate=HEAD_RATE)
# "encoder.0" is the input dropout. Left on, it regularises this head as it does a joint model's.
head_with_dropout = partial(head_alone, learns=("encoder.0", "head"))


@dataclass(frozen=True)
class Recipe:
    """A kind of model. Storing it in `RECIPES` under a name is all that registers it.

    Parameters
    ----------
    title : str
        Its name in tables and figures.
    bottleneck : callable
        Builds its `Bottleneck` from a spec.
    stages : tuple
        How it is trained. Each is a `Stage` or a `Fit`. The default is one joint stage.
    head : callable
        Builds the head from its input's width and the spec. By default the settings choose it.
    model : type
        A subclass of `ConceptModel`, for a model that takes interventions in another way.
    starts_from : str, optional
        A recipe that is trained first, and lends each tensor whose name and shape match.
    options : dict
        Its own settings, each with its default.
    colour, marker : str, optional
        Its look in figures, in Matplotlib's terms.
    has_own_concept_loss : bool
        Whether it learns the concepts although none of its stages has L_c.
    most_concepts_by_classes : int, optional
        A limit on their product, for a model whose training holds that many numbers for each row.

    Examples
    --------
    >>> recipe = Recipe("My CEM", RECIPES["cem"].bottleneck, options={"sparsity": 0.1})
    >>> Settings().sparsity, Settings(sparsity=1).sparsity
    (0.1, 1.0)
    """

    title: str
    bottleneck: Callable[[Spec], Bottleneck]
    stages: tuple[Stage | Fit, ...] = (Stage(),)
    head: Callable[[int, Spec], nn.Module] = chosen_head
    model: type[ConceptModel] = ConceptModel
    starts_from: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict, hash=False)
    colour: str | None = None
    marker: str = "o"
    has_own_concept_loss: bool = False
    most_concepts_by_classes: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.stages, tuple | list):
            raise CbmlibError("stages must be a tuple, such as (Stage(),) with its comma.")
        object.__setattr__(self, "options", declare(self.title, self.options))

    @property
    def gradient_stages(self) -> list[Stage]:
        """The stages that take gradient steps."""
        return [stage for stage in self.stages if isinstance(stage, Stage)]

    @property
    def learns_concepts(self) -> bool:
        """Whether its concept logits are trained to predict the concepts."""
        if self.has_own_concept_loss or any(stage.concept_loss for stage in self.gradient_stages):
            return True
        return self.starts_from is not None and RECIPES[self.starts_from].learns_concepts

    def filled(self, settings: Settings) -> Settings:
        """Fill in this recipe's own defaults, since another may have an option of the same name."""
        values = dict(settings.options)
        for name, option in self.options.items():
            values[name] = option.checked(name, values.get(name, option.default))
        return replace(settings, options=tuple(values.items()))


RECIPES: dict[str, Recipe] = {}


def recipe_of(model: str) -> str:
    """Return a model's name without any "+lint", or stop if that is not in `RECIPES`."""
    return require_known("model", str(model).removesuffix(LINT), RECIPES)


def lineage(name: str) -> list[str]:
    """Return the recipes that are trained to get this one, ending with itself."""
    require_known("model", name, RECIPES)
    earlier = RECIPES[name].starts_from
    return [*lineage(earlier), name] if earlier else [name]


def build(spec: Spec) -> ConceptModel:
    """Build an untrained model."""
    recipe = RECIPES[require_known("model", spec.recipe, RECIPES)]
    spec = replace(spec, settings=recipe.filled(spec.settings).filled_from(PAPERS))
    bottleneck = recipe.bottleneck(spec)
    code = _trial_code(bottleneck, spec)
    bottleneck.size = code.predicted.shape[3]
    bottleneck.side = 0 if code.side is None else code.side.shape[2]
    bottleneck.categories = list(spec.categories.values())
    head = recipe.head(spec.concepts * bottleneck.size + bottleneck.side, spec)
    return recipe.model(spec, bottleneck, head)


@torch.no_grad()
def _trial_code(bottleneck: Bottleneck, spec: Spec) -> Code:
    """Return the code of a few rows of zeros, after checking its shapes, which size the head.

    A `Code` is a bottleneck's output for k concepts: their `logits`, each one's `predicted`
    representation of m numbers, the representations `on` and `off` that an intervention writes, and
    any `side` units that the head reads as well. `Code` puts an axis of random samples in front of
    `predicted` and `side`, so they have one more axis than the messages say.

    A bottleneck is called with the encoder's output, the encoder's input, and whether it is
    training.
    """
    k = spec.concepts
    rows = k + 1  # unequal, so that swapped axes show
    bottleneck.eval()
    code = bottleneck(torch.zeros(rows, spec.features), torch.zeros(rows, spec.inputs), False)
    bottleneck.train()
    if not isinstance(code, Code):
        raise CbmlibError(f"The bottleneck of {spec.recipe} must return a Code.")

    def broadcasts(state: Tensor) -> bool:
        pairs = zip(reversed(state.shape), reversed(code.predicted.shape), strict=False)
        return all(length in (1, wanted) for length, wanted in pairs)

    samples_and_rows = code.predicted.shape[:2]
    rules = {
        "logits must be (rows, k)": code.logits.shape == (rows, k),
        "predicted must be (rows, k, m)": code.predicted.shape[1:-1] == (rows, k),
        "on and off must broadcast to (rows, k, m)": broadcasts(code.on) and broadcasts(code.off),
        "side must be (rows, units)": code.side is None or code.side.shape[:-1] == samples_and_rows,
    }
    for rule, holds in rules.items():
        if not holds:
            raise CbmlibError(f"In the Code of {spec.recipe}, {rule}, for k concepts.")
    return code
