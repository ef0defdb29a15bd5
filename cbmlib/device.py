"""Where tensors live, and the global state under which they are computed."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from threadpoolctl import threadpool_limits

from cbmlib.cache import versions
from cbmlib.environment import precision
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
        raise CbmlibError(
            f"PyTorch finds no device {str(name)!r} on this machine. Use auto or cpu."
        )
    return torch.device(name)


def provenance(device: torch.device, seed: int | None = None) -> dict[str, Any]:
    """How a result was made."""
    card = f" ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else ""
    return {"seed": seed, "device": device.type + card, "versions": versions()}


def has_bfloat16(device: torch.device) -> bool:
    """In hardware. Emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    checks = ("_is_avx512_bf16_supported", "_is_amx_tile_supported")  # private, so they may go
    return device.type == "cpu" and any(getattr(torch.cpu, name, bool)() for name in checks)


def uses_bfloat16(device: torch.device) -> bool:
    return has_bfloat16(device) if precision() == "auto" else precision() == "bfloat16"


def mixed_precision(device: torch.device, wanted: bool = True) -> AbstractContextManager[object]:
    """Products in bfloat16, which has float32's range and so needs no scaling of the loss."""
    if wanted and uses_bfloat16(device):
        return torch.autocast(device.type, torch.bfloat16)
    return nullcontext()


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the CPU's and the device's generators, and hand the caller's back afterwards."""
    accelerators = [] if device.type == "cpu" else [device.index or 0]
    with torch.random.fork_rng(accelerators, device_type=device.type):
        (torch.manual_seed if accelerators else torch.default_generator.manual_seed)(seed)
        yield


def random_state(device: torch.device) -> list[torch.Tensor]:
    """The state of the CPU's generator, and of the device's if it has its own."""
    own = [] if device.type == "cpu" else [torch.get_device_module(device).get_rng_state(device)]
    return [torch.get_rng_state(), *own]


def set_random_state(state: list[torch.Tensor], device: torch.device) -> None:
    torch.set_rng_state(state[0])
    if device.type != "cpu":
        torch.get_device_module(device).set_rng_state(state[1], device)


@contextmanager
def small_fits() -> Iterator[None]:
    """One thread, and PyTorch's own defaults in place of the caller's mode and type.

    Many tiny steps gain little from threads, and on a busy machine threads that wait for each
    other make them twenty times slower.
    """
    dtype, threads = torch.get_default_dtype(), torch.get_num_threads()
    try:
        with torch.inference_mode(False), threadpool_limits(1):
            torch.set_default_dtype(torch.float32)
            torch.set_num_threads(1)
            yield
    finally:
        torch.set_default_dtype(dtype)
        torch.set_num_threads(threads)
