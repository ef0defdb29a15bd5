"""One stage of training, and the ways in which a stage may correct concepts at random."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from cbmlib.models.model import Code, ConceptModel
from cbmlib.models.settings import Settings


@dataclass(frozen=True, kw_only=True)
class Stage:
    learns: tuple[str, ...] = ("encoder", "bottleneck", "head")  # submodules; the rest is frozen
    task_loss: bool = True
    concept_loss: bool = True
    # A split; or the fifth of the training split that is set aside for probes, or the other four.
    rows: Literal["train", "val", "probe", "non-probe"] = "train"
    corrections: Callable[[Code, Settings], Tensor] | None = None  # draws a training mask
    by_group: bool = False  # a whole group follows the draw for its first concept
    learning_rate: float | None = None  # in place of the settings' own
    epochs: int | None = None  # at most, if the settings allow more
    stops_early: bool = True
    true_concepts: bool = False  # the head reads them in place of the predictions
    correctable: bool = True  # whether L_int and RandInt apply, where the settings ask for them
    penalty: Callable[[ConceptModel], Tensor] | None = None  # on the weights
    # More logits for the task loss, from the true concepts.
    second_guess: Callable[[ConceptModel, Tensor], Tensor] | None = None
    # In place of gradient steps: called once, with the encoder's output and c for all rows.
    fit: Callable[[ConceptModel, Tensor, Tensor], None] | None = None
    count: Callable[[ConceptModel, Tensor, Tensor], None] | None = None  # likewise, with c and y
    when: Callable[[Settings], bool] | None = None  # whether it runs at all


def randint(code: Code, settings: Settings) -> Tensor:
    return torch.rand_like(code.logits[0]) < settings.randint  # one draw for the whole batch


def all_or_none(code: Code, settings: Settings) -> Tensor:
    return torch.rand_like(code.predicted[:, :, :1, 0]) < 0.5  # per sample and row


def random_half(code: Code, settings: Settings) -> Tensor:
    return torch.rand_like(code.logits).argsort(1) < code.logits.shape[1] / 2


def random_subsets(code: Code, settings: Settings) -> Tensor:
    """L_y and L_int on a random subset, in one pass: half of the rows get a uniform share each."""
    share = 2 * torch.rand_like(code.logits[:, :1]) - 1
    return torch.rand_like(code.logits) < share
