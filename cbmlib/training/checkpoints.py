"""The checkpoint from which interrupted fine-tuning resumes."""

import io
import time
import warnings
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from cbmlib import cache

SECONDS_BETWEEN = 60  # checkpoints, at least: each is several times the network's size


class Checkpoint:
    """A stage's state after an epoch, kept in the cache under the run's key, if it has one."""

    def __init__(self, key: str | None) -> None:
        self.path = cache.entry_path("checkpoints", key) if key else None
        self.saved_at = time.monotonic()

    def load(self) -> dict[str, Any]:
        """Return the state that `save` was last given, or an empty one."""
        if self.path and (entry := cache.read(self.path)):
            return torch.load(io.BytesIO(entry.arrays["state"].data), "cpu", weights_only=True)
        return {}

    def is_due(self) -> bool:
        """Return whether checkpoints are kept, and the last one is old enough."""
        return self.path is not None and time.monotonic() - self.saved_at >= SECONDS_BETWEEN

    def save(self, state: dict[str, Any]) -> None:
        """Store the state, or warn if the cache cannot take it."""
        assert self.path
        file = io.BytesIO()
        torch.save(state, file)
        try:
            cache.write(self.path, {"state": np.frombuffer(file.getbuffer(), np.uint8)}, {})
        except OSError as error:  # no reason to lose the training too
            warnings.warn(f"Fine-tuning goes on without a checkpoint: {error}", stacklevel=2)
        self.saved_at = time.monotonic()

    def remove(self) -> None:
        """Delete the checkpoint. The trainer's caller does so once the model is safe."""
        if self.path:
            with suppress(OSError):
                self.path.unlink()
