"""Choosing where tensors live."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from cbmlib.errors import CbmlibError


def choose_device(name: str | torch.device = "auto") -> torch.device:
    """Resolve "auto" to CUDA, MPS or the CPU, in that order, and check any other name."""
    present = {
        "cuda": torch.cuda.device_count() if torch.cuda.is_available() else 0,
        "mps": int(torch.backends.mps.is_available()),
        "cpu": 1,
    }
    if name == "auto":
        return torch.device(next(kind for kind, count in present.items() if count))
    kind, _, index = str(name).partition(":")
    if kind not in present or (index and not index.isdigit()):
        raise CbmlibError(f"Unknown device {name!r}. Choose from: auto, cpu, cuda, cuda:N, mps.")
    if int(index or 0) >= present[kind]:
        raise CbmlibError(f"PyTorch finds no device {name!r} on this machine. Use auto or cpu.")
    return torch.device(name)


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the CPU's and the device's generators, and hand the caller's back afterwards."""
    accelerators = [] if device.type == "cpu" else [device.index or 0]
    with torch.random.fork_rng(accelerators, device_type=device.type):
        (torch.manual_seed if accelerators else torch.default_generator.manual_seed)(seed)
        yield
