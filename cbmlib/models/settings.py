"""The settings that all models share, and the options that a recipe declares for itself."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from functools import partial
from numbers import Integral, Real
from typing import Annotated, Any, NamedTuple

from cbmlib.errors import CbmlibError, require_known

AUTO: Any = "auto"  # leaves a setting open; `training.defaults` says what then fills it
LINT = "+lint"  # ends the name of a model that is trained with L_int
LINT_WEIGHT = 5  # the second paper's choice for its Hybrid CBM and CEM

Check = Callable[[str, Any], Any]  # from a setting's name and value to the value as it is stored


def _check(rule: str, holds: Callable[[Any], bool], stored: Callable = lambda x: x) -> Check:
    """Return a check that refuses a value unless `holds` is true of it, and names the `rule`.

    `rule` is the requirement in words. `stored` converts an accepted value to the form that is
    kept.
    """

    def check(name: str, value: Any) -> Any:
        if not holds(value):
            raise CbmlibError(f"The setting {name} must be {rule}, not {value!r}.")
        return stored(value)  # so that 1 and 1.0 share a cache key

    return check


def _is_number(value: Any) -> bool:
    """Say whether the value is a finite real number."""
    return isinstance(value, Real) and math.isfinite(value)


def _is_count(value: Any) -> bool:
    """Say whether the value is a whole number above 0. True is not one."""
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) > 0


flag = _check("True or False", lambda x: isinstance(x, bool))
count = _check("a whole number above 0", _is_count, int)
weight = _check("a number, 0 or more", lambda x: _is_number(x) and x >= 0, float)
positive = _check("a number above 0", lambda x: _is_number(x) and x > 0, float)
share = _check("a number from 0 to 1", lambda x: _is_number(x) and 0 <= x <= 1, float)
_rate = _check("0 or more, and below 1", lambda x: _is_number(x) and 0 <= x < 1, float)
_network = _check("a timm name such as 'resnet18.tv_in1k'", lambda x: isinstance(x, str))
_widths = _check(
    "a tuple of layer widths, such as (128, 128)",
    lambda x: isinstance(x, tuple | list) and all(map(_is_count, x)),
    lambda x: tuple(map(int, x)),
)
_scaling = _check(
    "True or False, 'wide' or 'floored'", lambda x: isinstance(x, bool) or x in ("wide", "floored")
)
_CHECK_BY_TYPE: dict[type, Check] = {  # for an option that is declared by its default alone
    bool: flag,
    int: _check("a whole number, like its default", lambda x: isinstance(x, Integral), int),
    float: _check("a number", _is_number, float),
    str: _check("text", lambda x: isinstance(x, str)),
    tuple: _check("a tuple", lambda x: isinstance(x, tuple | list), tuple),
}


def one_of(*choices: str) -> Check:
    """Return a check that accepts only the `choices`."""
    return partial(require_known, known=choices)


class Option(NamedTuple):
    """A setting's default and its check."""

    default: Any
    check: Check

    def checked(self, name: str, value: Any) -> Any:
        """Return the value as it is stored. None and "auto" pass where they are the default."""
        if isinstance(value, str | None) and value == self.default:
            return value
        return self.check(name, value)


@dataclass(frozen=True, init=False)
class Settings:
    """All that can be set about a model and its training, by keyword. Equal ones train alike.

    The shared settings are the attributes below. Each recipe adds its own `options`, such as
    StaticCEM's `temperature`, which are given and read in the same way. A model ignores the
    settings that it lacks.

    A setting at "auto" is open, and so is an option that was given no value. Training fills them
    in: from the data if `epochs` is open too, and otherwise with the papers' values.

    Examples
    --------
    >>> settings = Settings(epochs=20, temperature=0.5).changed(lint_weight=5)
    >>> settings.lint_weight, settings.temperature, settings.beta_cib, settings.learning_rate
    (5.0, 0.5, 0.25, 'auto')
    """

    # The encoder and the head.
    backbone: Annotated[str | None, _network] = None  # to fine-tune, on data that holds images
    image_size: Annotated[int, count] = AUTO  # the backbone's input, in pixels
    last_block: Annotated[bool, flag] = False  # fine-tune that part alone of the data's ResNet
    hidden: Annotated[tuple[int, ...], _widths] = AUTO  # the widths of a trainable encoder
    standardise: Annotated[bool | str, _scaling] = AUTO  # `training.scaling` describes the ways
    dropout: Annotated[float, _rate] = AUTO  # on the inputs
    embedding_size: Annotated[int, count] = 16  # m
    head: Annotated[str, one_of("linear", "prototype")] = "linear"
    # The loss.
    concept_weight: Annotated[float, weight] = AUTO  # lambda_c
    weigh_by_rarity: Annotated[bool, flag] = False  # by each concept's negatives over positives
    lint_weight: Annotated[float, weight] = 0.0  # lambda_int, the weight of L_int
    randint: Annotated[float, share] = 0.25  # RandInt's chance of intervening on a concept
    use_randint: Annotated[bool, flag] = False  # RandInt by row; CEM has its own regardless
    fixed_logits: Annotated[bool, flag] = False  # intervene on a score with -5 or +5
    # The optimiser. `training.optimisers` describes the three.
    optimiser: Annotated[str, one_of("adamw", "scaled-adamw", "sgd")] = AUTO
    learning_rate: Annotated[float, positive] = AUTO
    last_batch_plateau: Annotated[bool, flag] = False  # `Descent._lower_the_rate` describes it
    weight_decay: Annotated[float, weight] = 4e-5
    clip_norm: Annotated[float | None, positive] = None  # a longer gradient is shortened to this
    batch_size: Annotated[int, count] = AUTO
    epochs: Annotated[int, count] = AUTO  # at most, per stage
    head_epochs: Annotated[int | None, count] = None  # at most, for a head that learns alone
    validate_every: Annotated[int, count] = 1  # epochs
    patience: Annotated[int, count] = AUTO  # epochs without a better validation result
    monitor: Annotated[str, one_of("accuracy", "loss", "last")] = AUTO  # picks the epoch
    restore_best: Annotated[bool, flag] = True  # False keeps the weights at which training stopped
    max_steps: Annotated[int | None, count] = None  # per stage, for smoke runs
    # The recipes' options that were given a value.
    options: tuple[tuple[str, Any], ...] = field(default=(), hash=False)

    def __init__(self, *, options: tuple[tuple[str, Any], ...] = (), **values: Any) -> None:
        known = _known_settings()
        checked = dict(options)
        for name, value in values.items():
            require_known("setting", name, known)
            checked[name] = known[name].checked(name, value)
        for name, option in SHARED.items():
            object.__setattr__(self, name, checked.pop(name, option.default))
        object.__setattr__(self, "options", tuple(sorted(checked.items())))

    def __getattr__(self, name: str) -> Any:
        if name in dict(self.options):
            return dict(self.options)[name]
        if name in _DECLARED:
            return _DECLARED[name].default
        raise AttributeError(f"There is no setting {name!r}. Declare it in a Recipe's options.")

    def changed(self, **changes: Any) -> "Settings":
        """Return a copy with other values for some settings."""
        return Settings(**vars(self) | changes)

    def filled_from(self, defaults: "Settings") -> "Settings":
        """Return a copy in which every open setting has its value from `defaults`."""
        fills = {name: getattr(defaults, name) for name in SHARED if getattr(self, name) == AUTO}
        options = dict(defaults.options) | dict(self.options)
        return self.changed(**fills, options=tuple(options.items()))

    def for_model(self, model: str) -> "Settings":
        """Return these settings, with a `lint_weight` of 5 in place of 0 for a "+lint" model."""
        has_lint = str(model).endswith(LINT)
        return self.changed(lint_weight=self.lint_weight or LINT_WEIGHT) if has_lint else self

    def as_dict(self) -> dict[str, Any]:
        """Return every setting's value by name, with the options of all recipes."""
        return {name: getattr(self, name) for name in _known_settings()} | dict(self.options)

    def departures(self) -> dict[str, Any]:
        """Return the settings whose values are not the papers', by name."""
        papers = PAPERS.as_dict().items()
        return dict(item for item in self.as_dict().items() if item not in papers)

    def plain(self) -> "Settings":
        """Return a copy without interventions in training, for a recipe's starting model."""
        return self.changed(lint_weight=0, use_randint=False, fixed_logits=False)


SHARED = {
    setting.name: Option(setting.default, setting.type.__metadata__[0])  # type: ignore[union-attr]
    for setting in fields(Settings)
    if setting.name != "options"
}
_DECLARED: dict[str, Option] = {}  # the recipes' options
_DECLARED_BY: dict[str, str] = {}  # the title of the first recipe to have each option


def _known_settings() -> dict[str, Option]:
    """Return the shared settings and every recipe's options, by name."""
    return SHARED | _DECLARED


# No shared setting is open here. The values are Li et al.'s (A.9) where they give one.
PAPERS = Settings(
    image_size=299,
    hidden=(),
    standardise=True,
    dropout=0,
    concept_weight=1,
    optimiser="adamw",
    learning_rate=1e-3,
    batch_size=128,
    epochs=100,
    patience=20,
    monitor="accuracy",
)


def declare(recipe_title: str, options: Mapping[str, Any]) -> dict[str, Option]:
    """Make a recipe's options known to `Settings`. Each is an `Option`, or a plain default."""
    declared = {name: _as_option(name, option) for name, option in options.items()}
    for name, option in declared.items():
        if not str(name).isidentifier() or hasattr(Settings, name):
            raise CbmlibError(
                f"{recipe_title} cannot have an option {name!r}. Choose another name."
            )
        # The first recipe to declare an option may do so again, as when a cell is run twice.
        if name not in _DECLARED or _DECLARED_BY[name] == recipe_title:
            _DECLARED[name] = option
            _DECLARED_BY[name] = recipe_title
    return declared


def _as_option(name: str, default: Any) -> Option:
    """Return an `Option` as it is, and pair a plain default with the check of its type."""
    if isinstance(default, Option):
        return default
    if type(default) not in _CHECK_BY_TYPE:
        raise CbmlibError(
            f"The option {name} needs a default that is a number, text, True, False or a "
            f"tuple, not {default!r}."
        )
    return Option(default, _CHECK_BY_TYPE[type(default)])
