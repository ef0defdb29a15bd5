"""What every frozen encoder offers, and the fingerprint by which a saved model knows its own.

A fingerprint sums up what the encoder makes of fixed inputs. A hash of the weights would miss a
new tokenizer or pooling, and would change whenever a library renames or regroups its tensors.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

import numpy as np
import torch

from cbmlib import cache
from cbmlib.data.backbone import Backbone
from cbmlib.device import seeded, small_fits
from cbmlib.errors import CbmlibError

CPU = torch.device("cpu")
DIRECTIONS = 16  # a fingerprint holds this many numbers for each fixed input
TOLERANCE = 1e-3  # of a fingerprint's length. Two machines' rounding differs by about 1e-6.


class Encoder(ABC):
    """A frozen network that is loaded, and is checked against any fingerprint of its backbone.

    Its `key` in the cache is a hash of all that decides its features.
    """

    def __init__(self, backbone: Backbone, device: torch.device, in_bfloat16: bool) -> None:
        self.backbone = backbone
        self.device = device
        self.in_bfloat16 = in_bfloat16
        with seeded(0, CPU), _plain_float32():  # the seed fixes any layer that a checkpoint lacks
            self.network = self.load()
            self.fingerprint = _fingerprint(self.fixed_features())
        if backbone.fingerprint and not agree(self.fingerprint, backbone.fingerprint):
            raise CbmlibError(
                f"The frozen encoder {backbone.file or backbone.source()} is not the one that the "
                "model was trained on: its weights or its configuration have changed. Give the "
                "earlier encoder's folder as --weights, or as `weights` to cbmlib.models.load, or "
                "train again."
            )
        self.settings = asdict(backbone.portable()) | {
            "bfloat16": in_bfloat16,
            "device": device.type,
        }
        # The fingerprint stands for the encoder's configuration. Its last digits follow the CPU.
        rough_fingerprint = [f"{value:.1e}" for value in self.fingerprint]
        software = cache.key_with_code(type(self)), cache.versions()["torch"]
        self.key = cache.key_of(self.settings, software, self.identity(), rough_fingerprint)

    @abstractmethod
    def load(self) -> Any:
        """Return the network, on the CPU and in evaluation mode."""

    @abstractmethod
    def fixed_features(self) -> np.ndarray:
        """Return the features of a few inputs that never change, computed on the CPU."""

    @abstractmethod
    def features(self, x: Any, on_rows: Callable[[int], object]) -> np.ndarray:
        """Return (rows, features), and call `on_rows` with the size of each finished batch."""

    @abstractmethod
    def identity(self) -> list[Any]:
        """Return the weights and the versions of libraries that decide the features."""


@contextmanager
def _plain_float32() -> Iterator[None]:
    """Compute in full float32, whatever faster mode the caller's program has switched on.

    It also turns gradients off, and `small_fits` keeps to one thread. A fingerprint is computed so,
    since it must agree between machines.
    """
    uses_onednn = torch.backends.mkldnn.enabled  # it alone may round a CPU's float32 products
    torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
    try:
        with small_fits(), torch.no_grad(), torch.autocast("cpu", enabled=False):
            yield
    finally:
        torch.backends.mkldnn.enabled = uses_onednn


def _fingerprint(features: np.ndarray) -> tuple[float, ...]:
    """Return each row of the features, projected onto a few fixed random directions.

    `features` (rows, width) is the encoder's output on its fixed inputs. The result is flat, with
    `DIRECTIONS` numbers for each row in turn.
    """
    # NumPy promises that RandomState's numbers never change, and does not for default_rng.
    directions = np.random.RandomState(0).standard_normal((features.shape[1], DIRECTIONS))
    return tuple((features @ directions).ravel().tolist())


def agree(first: tuple[float, ...], second: tuple[float, ...]) -> bool:
    """Say whether two fingerprints differ by no more than rounding."""
    if len(first) != len(second):
        return False
    distance = np.linalg.norm(np.subtract(first, second))
    return bool(distance <= TOLERANCE * np.linalg.norm(second))
