"""What makes two training runs the same, and the checkpoint from which fine-tuning resumes."""

import io
import time
import warnings
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from cbmlib import cache
from cbmlib.data import ConceptData, Split
from cbmlib.data.backbone import Backbone
from cbmlib.data.base import Raw
from cbmlib.environment import precision
from cbmlib.models import RECIPES, Settings
from cbmlib.models.recipes import lineage

TRAINING_CODE = ("models/**/*.py", "training/*.py", "backbones/*.py", "device.py", "data/base.py")
SECONDS_BETWEEN = 60  # checkpoints, at least: each is several times the network's size


def run_key(recipe: str, data: str, settings: Settings, seed: int, device: torch.device) -> str:
    """`data` is the `data_key`, which is slow to repeat."""
    recipes, values = [RECIPES[name] for name in lineage(recipe)], settings.departures()
    for own in recipes:
        values |= {name: getattr(own.filled(settings), name) for name in own.options}
    parts = [(own.bottleneck, own.stages, own.head, own.model) for own in recipes]
    code = cache.code_key(*TRAINING_CODE, "data/images.py", "data/backbone.py")
    fine_tunes = bool(settings.backbone) or settings.last_block
    packages = ("torch", "numpy", *(("timm", "torchvision") if fine_tunes else ()))
    built_with = [cache.versions()[name] for name in packages], fine_tunes and precision()
    run = recipe, sorted(values.items()), int(seed), device.type
    return cache.key_of(run, data, parts, code, built_with, _folder_stamps(settings.backbone))


def _folder_stamps(backbone: str | None) -> list[tuple[str, int]]:
    """Return the paths and times of the files in a backbone's folder, if its name is a folder's."""
    if not backbone or not (folder := Backbone(backbone).located().folder):
        return []
    return [(str(file), file.stat().st_mtime_ns) for file in sorted(Path(folder).glob("*.*"))]


def data_key(data: ConceptData, weights: str | Path | None = None) -> str:
    """A hash of what training reads: two splits, and any file of a backbone's `weights`."""
    start = weights and np.fromfile(Path(weights).expanduser(), np.uint8)
    names = list(data.concept_names), list(data.class_names)
    groups = [np.asarray(group).tolist() for group in data.concept_groups.values()]
    kind = data.states_compete, data.categories, data.backbone and data.backbone.portable()
    return cache.key_of(names, groups, kind, rows_key([data["train"], data["val"]]), start)


def rows_key(splits: Iterable[Split]) -> str:
    return cache.key_of(
        [(s.x.digest() if isinstance(s.x, Raw) else s.x, s.c, s.y, s.groups) for s in splits]
    )


class Checkpoint:
    """A stage's state after an epoch, kept in the cache under the run's key, if it has one."""

    def __init__(self, key: str | None) -> None:
        self.path = cache.entry_path("checkpoints", key) if key else None
        self.saved_at = time.monotonic()

    def load(self) -> dict[str, Any]:
        """What `save` was last given, or nothing."""
        if self.path and (entry := cache.read(self.path)):
            return torch.load(io.BytesIO(entry.arrays["state"].data), "cpu", weights_only=True)
        return {}

    def is_due(self) -> bool:
        return self.path is not None and time.monotonic() - self.saved_at >= SECONDS_BETWEEN

    def save(self, state: dict[str, Any]) -> None:
        assert self.path
        torch.save(state, file := io.BytesIO())
        try:
            cache.write(self.path, {"state": np.frombuffer(file.getbuffer(), np.uint8)}, {})
        except OSError as error:  # no reason to lose the training too
            warnings.warn(f"Fine-tuning goes on without a checkpoint: {error}", stacklevel=2)
        self.saved_at = time.monotonic()

    def remove(self) -> None:
        """For the trainer's caller, once the model is safe."""
        if self.path:
            with suppress(OSError):
                self.path.unlink()
