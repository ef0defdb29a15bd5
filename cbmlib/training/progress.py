"""How far a stage has come, and the checkpoint from which fine-tuning resumes."""

import math
import time
import warnings
from contextlib import suppress
from dataclasses import dataclass, field

import torch
from torch import Tensor

from cbmlib import store
from cbmlib.models import ConceptModel
from cbmlib.training.optimisers import Optimiser

SECONDS_BETWEEN = 60  # checkpoints, at least: each is several times the network's size


@dataclass
class Progress:
    stage: int
    epochs: int = 0  # finished
    best_epochs: int = 0
    best: tuple[float, float] = (math.inf, math.inf)
    best_state: dict[str, Tensor] = field(default_factory=dict)


class Checkpoint:
    """All that the next epoch depends on, kept in the cache under the run's key, if it has one."""

    def __init__(self, key: str | None) -> None:
        self.path = store.entry_path("checkpoints", key) if key else None
        self.found = store.read(self.path) if self.path else None
        self.saved_at = time.monotonic()

    def is_past(self, stage: int) -> bool:
        return self.found is not None and self.found.record["stage"] > stage

    def resume(self, stage: int, model: ConceptModel, optimiser: Optimiser) -> Progress:
        if self.found is None:
            return Progress(stage)
        record, arrays, self.found = self.found.record, self.found.arrays, None

        def part(prefix: str) -> dict[str, Tensor]:
            own = {name: array for name, array in arrays.items() if name.startswith(prefix)}
            return {name.removeprefix(prefix): torch.tensor(array) for name, array in own.items()}

        model.load_state_dict(part("model/"))
        for name, tensor in part("optimiser/").items():
            optimiser.tensors[name].copy_(tensor)
        optimiser.rate, optimiser.lowest, optimiser.stale = record["schedule"]
        generators = part("random/")
        torch.set_rng_state(generators["cpu"])
        if model.device.type != "cpu":
            torch.get_device_module(model.device).set_rng_state(generators["own"], model.device)
        epochs, best_epochs, best = record["progress"]
        return Progress(stage, epochs, best_epochs, tuple(best), part("best/"))

    def save(self, progress: Progress, model: ConceptModel, optimiser: Optimiser) -> None:
        if self.path is None or time.monotonic() - self.saved_at < SECONDS_BETWEEN:
            return
        generators = {"cpu": torch.get_rng_state()}
        if model.device.type != "cpu":
            generators["own"] = torch.get_device_module(model.device).get_rng_state(model.device)
        parts = {
            "model": model.state_dict(),
            "best": progress.best_state,
            "optimiser": optimiser.tensors,
            "random": generators,
        }
        arrays = {f"{p}/{n}": t.cpu().numpy() for p, part in parts.items() for n, t in part.items()}
        record = {
            "stage": progress.stage,
            "progress": (progress.epochs, progress.best_epochs, progress.best),
            "schedule": (optimiser.rate, optimiser.lowest, optimiser.stale),
        }
        try:
            store.write(self.path, arrays, record | model.provenance)
        except OSError as error:  # no reason to lose the training too
            warnings.warn(f"Fine-tuning goes on without a checkpoint: {error}", stacklevel=2)
        self.saved_at = time.monotonic()


def remove_checkpoint(key: str) -> None:
    """For the caller of the trainer, once the model is safe."""
    with suppress(OSError):
        store.entry_path("checkpoints", key).unlink()
