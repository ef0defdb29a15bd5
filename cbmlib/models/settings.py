"""The settings that all models share, and the options that a recipe declares for itself."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from functools import partial
from numbers import Integral, Real
from typing import Annotated, Any, NamedTuple

from cbmlib.errors import CbmlibError, require_known

Check = Callable[[str, Any], Any]  # from a setting's name and value to the value as it is stored


def _check(rule: str, holds: Callable[[Any], bool], stored: Callable = lambda x: x) -> Check:
    def check(name: str, value: Any) -> Any:
        if not holds(value):
            raise CbmlibError(f"The setting {name} must be {rule}, not {value!r}.")
        return stored(value)  # so that 1 and 1.0 share a cache key

    return check


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and math.isfinite(value)


def _is_count(value: Any) -> bool:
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
_scaling = _check("True or False, or 'wide'", lambda x: isinstance(x, bool) or x == "wide")
_LIKE: dict[type, Check] = {  # for an option that is declared by its default alone
    bool: flag,
    int: _check("a whole number, like its default", lambda x: isinstance(x, Integral), int),
    float: _check("a number", _is_number, float),
    str: _check("text", lambda x: isinstance(x, str)),
    tuple: _check("a tuple", lambda x: isinstance(x, tuple | list), tuple),
}


def one_of(*choices: str) -> Check:
    return partial(require_known, known=choices)


class Option(NamedTuple):
    """A setting's default and its check. A default of None may also be given as a value."""

    default: Any
    check: Check

    def checked(self, name: str, value: Any) -> Any:
        return None if value is None and self.default is None else self.check(name, value)


@dataclass(frozen=True, init=False, eq=False)
class Settings:
    """All that can be set about a model and its training, by keyword.

    The shared settings are the attributes below, with Li et al.'s values (A.9) where they give
    one. Each recipe adds its own `options`, such as StaticCEM's `temperature`, which are given and
    read in the same way. A model ignores the settings that it lacks.

    Examples
    --------
    >>> settings = Settings(epochs=20, temperature=0.5).changed(lint_weight=5)
    >>> settings.lint_weight, settings.temperature, settings.beta_cib
    (5.0, 0.5, 0.25)
    """

    # The encoder and the head.
    backbone: Annotated[str | None, _network] = None  # to fine-tune, on data that holds images
    image_size: Annotated[int, count] = 299  # the backbone's input, in pixels
    last_block: Annotated[bool, flag] = False  # fine-tune that part alone of the data's ResNet
    hidden: Annotated[tuple[int, ...], _widths] = ()  # of a trainable encoder
    # By each column's training mean and deviation. `training.scaling` says what "wide" does.
    standardise: Annotated[bool | str, _scaling] = True
    dropout: Annotated[float, _rate] = 0.0  # on the inputs
    embedding_size: Annotated[int, count] = 16  # m
    head: Annotated[str, one_of("linear", "prototype")] = "linear"
    # The loss.
    concept_weight: Annotated[float, weight] = 1.0  # lambda_c
    weigh_by_rarity: Annotated[bool, flag] = False  # by each concept's negatives over positives
    lint_weight: Annotated[float, weight] = 0.0  # lambda_int, the weight of L_int
    randint: Annotated[float, share] = 0.25  # RandInt's chance of intervening on a concept
    use_randint: Annotated[bool, flag] = False  # RandInt by row; CEM has its own regardless
    fixed_logits: Annotated[bool, flag] = False  # intervene on a score with -5 or +5
    # The optimiser. `training.optimisers` describes the three.
    optimiser: Annotated[str, one_of("adamw", "scaled-adamw", "sgd")] = "adamw"
    learning_rate: Annotated[float, positive] = 1e-3
    weight_decay: Annotated[float, weight] = 4e-5
    batch_size: Annotated[int, count] = 128
    epochs: Annotated[int, count] = 100  # at most, per stage; see `training.defaults.completed`
    patience: Annotated[int, count] = 20  # epochs without a better validation result
    monitor: Annotated[str, one_of("accuracy", "loss", "last")] = "accuracy"  # picks the epoch
    max_steps: Annotated[int | None, count] = None  # per stage, for smoke runs
    # The recipes' options that were given a value.
    options: tuple[tuple[str, Any], ...] = ()

    def __init__(self, *, options: tuple[tuple[str, Any], ...] = (), **values: Any) -> None:
        known = _known()
        given = dict(options)
        for name, value in values.items():
            require_known("setting", name, known)
            given[name] = known[name].checked(name, value)
        for name, option in SHARED.items():
            object.__setattr__(self, name, given.pop(name, option.default))
        object.__setattr__(self, "options", tuple(sorted(given.items())))
        object.__setattr__(self, "given", frozenset(values))  # even if that was the default

    def __getattr__(self, name: str) -> Any:
        if name in dict(self.options):
            return dict(self.options)[name]
        if name in _DECLARED:
            return _DECLARED[name][1].default
        raise AttributeError(f"There is no setting {name!r}. Declare it in a Recipe's options.")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Settings) and self.as_dict() == other.as_dict()

    def __hash__(self) -> int:
        return hash(tuple(getattr(self, name) for name in SHARED))

    def changed(self, **changes: Any) -> "Settings":
        """A copy with other values for some settings."""
        shared = {name: value for name, value in self.stated().items() if name in SHARED}
        return Settings(options=self.options, **shared | changes)

    def stated(self) -> dict[str, Any]:
        """Return the settings that were given a value, even if that was the default, by name."""
        shared = {name: getattr(self, name) for name in SHARED if name in self.given}
        return shared | dict(self.options)

    def as_dict(self) -> dict[str, Any]:
        """Every setting's value by name, with the options of all recipes."""
        return {name: getattr(self, name) for name in _known()} | dict(self.options)

    def departures(self) -> dict[str, Any]:
        """The settings that are not at their default, by name."""
        defaults = Settings().as_dict()
        return {n: v for n, v in self.as_dict().items() if n not in defaults or v != defaults[n]}

    def plain(self) -> "Settings":
        """Without interventions in training: how a recipe's starting model is trained."""
        return self.changed(lint_weight=0, use_randint=False, fixed_logits=False)


SHARED = {
    field.name: Option(field.default, field.type.__metadata__[0])  # type: ignore[union-attr]
    for field in fields(Settings)
    if field.name != "options"
}
_DECLARED: dict[str, tuple[str, Option]] = {}  # each with the title of the first recipe to have it


def _known() -> dict[str, Option]:
    return SHARED | {name: option for name, (_, option) in _DECLARED.items()}


def declare(owner: str, options: Mapping[str, Any]) -> dict[str, Option]:
    """Make a recipe's options known to `Settings`. Each is an `Option`, or a plain default."""
    declared = {}
    for name, given in options.items():
        if not str(name).isidentifier() or hasattr(Settings, name):
            raise CbmlibError(f"{owner} cannot have an option {name!r}. Choose another name.")
        if not isinstance(given, Option) and type(given) not in _LIKE:
            raise CbmlibError(
                f"The option {name} needs a default that is a number, text, True, False or a "
                f"tuple, not {given!r}."
            )
        declared[name] = given if isinstance(given, Option) else Option(given, _LIKE[type(given)])
        if name not in _DECLARED or _DECLARED[name][0] == owner:  # a cell may be run again
            _DECLARED[name] = owner, declared[name]
    return declared
