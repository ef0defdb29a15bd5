"""Everything that can be set about a model and its training."""

import math
from dataclasses import dataclass, fields, replace
from numbers import Integral, Real
from typing import Any, NoReturn

from cbmlib.errors import CbmlibError, require_known

ABLATIONS = ("joint", "subsets", "calibrated", "no-shrinking")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The defaults are Li et al.'s (A.9), where given. A model ignores what it lacks."""

    backbone: str | None = None  # a timm network to fine-tune, on data that holds images
    image_size: int = 299  # its input, in pixels
    hidden: tuple[int, ...] = ()  # widths of a trainable encoder; none on frozen features
    standardise: bool = True  # scale each input column by its training mean and deviation
    dropout: float = 0.0  # on the inputs
    head: str = "linear"  # or "prototype"
    embedding_size: int = 16  # m
    temperature: float = 1.0  # tau, Eq. 5
    straight_through: bool = False  # whether the task gradient passes the hard choice of Eq. 7
    beta_cib: float = 0.25  # Eq. 12
    beta_lib: float = 0.25  # Eq. 13
    kernel_width: float = 0.5  # of Eq. 22, as a share of the typical distance between two rows
    randint: float = 0.25  # RandInt's chance of showing the head a true concept in training
    use_randint: bool = False  # RandInt for any model; CEM has it regardless
    lint_weight: float = 0.0  # lambda_int, of the task loss with every concept corrected
    fixed_logits: bool = False  # correct unbounded scores to -5 and +5, and not to percentiles
    samples: int = 50  # ProbCBM's draws per row in training
    residual_dropout: float = 0.5  # MixCEM's chance of dropping a concept's residual
    trust: float = 0.5  # BenignCEM's weight of a predicted concept, against 1 for a corrected one
    prototypes: int = 4  # BenignCEM's, per class; with 1, the concepts do not interact
    ablation: str | None = None  # one of ABLATIONS: a change to BenignCEM's design
    concept_weight: float = 1.0  # lambda
    weigh_by_rarity: bool = False  # multiply each concept's loss by its negatives over positives
    optimiser: str = "adamw"  # or "sgd", with momentum and a rate that falls on a plateau
    learning_rate: float = 1e-3
    weight_decay: float = 4e-5
    batch_size: int = 128
    epochs: int = 100  # at most, per stage
    patience: int = 20  # epochs without a better validation result before a stage stops
    monitor: str = "accuracy"  # or "loss": what chooses the epoch to keep; "last" keeps the last
    max_steps: int | None = None  # per stage, for smoke runs

    def __post_init__(self) -> None:
        require_known("head", self.head, ("linear", "prototype"))
        require_known("monitor", self.monitor, ("accuracy", "loss", "last"))
        require_known("optimiser", self.optimiser, ("adamw", "sgd"))
        if self.ablation is not None:
            require_known("ablation", self.ablation, ABLATIONS)
        if not isinstance(self.backbone, str | None):
            self._refuse("backbone", "a timm name such as 'resnet18.a1_in1k', or None")
        if not isinstance(self.hidden, tuple | list) or not all(map(_is_count, self.hidden)):
            self._refuse("hidden", "a tuple of layer widths, such as (128, 128)")
        object.__setattr__(self, "hidden", tuple(map(int, self.hidden)))
        for field in fields(self):
            value = getattr(self, field.name)
            if field.type is bool and not isinstance(value, bool):
                self._refuse(field.name, "True or False")
            elif field.type is int or (field.name == "max_steps" and value is not None):
                if not _is_count(value):
                    self._refuse(field.name, "a whole number above 0")
                object.__setattr__(self, field.name, int(value))
            elif field.type is float:
                if not isinstance(value, Real) or not 0 <= float(value) < math.inf:
                    self._refuse(field.name, "a number, 0 or more")
                object.__setattr__(self, field.name, float(value))  # 1 and 1.0 share a cache key
        for name in ("temperature", "kernel_width", "learning_rate"):
            if getattr(self, name) == 0:
                self._refuse(name, "above 0")
        if self.dropout >= 1:
            self._refuse("dropout", "below 1")
        for name in ("randint", "residual_dropout", "trust"):
            if getattr(self, name) > 1:
                self._refuse(name, "1 at most")

    def changed(self, **changes: Any) -> "Settings":
        for name in changes:
            require_known("setting", name, [field.name for field in fields(self)])
        return replace(self, **changes)

    def plain(self) -> "Settings":
        """Without the options about corrections: what a recipe's starting model is trained with."""
        return self.changed(lint_weight=0, use_randint=False, fixed_logits=False)

    def _refuse(self, name: str, rule: str) -> NoReturn:
        raise CbmlibError(f"The setting {name} must be {rule}, not {getattr(self, name)!r}.")


def _is_count(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) > 0
