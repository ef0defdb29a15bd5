"""Where tensors live, and the global state under which they are computed."""

import re
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

import torch
from threadpoolctl import threadpool_limits

from cbmlib.cache import versions
from cbmlib.environment import precision
from cbmlib.errors import CbmlibError, Note

OTHER_BUILDS = "Install a build of PyTorch that suits it, from pytorch.org/get-started."


def choose_device(name: str | torch.device = "auto") -> torch.device:
    """Resolve "auto" to a CUDA card that works, or else to the CPU, and check any other name.

    Apple's MPS is taken only by name, since cbmlib has never been run there.
    """
    kind, _, index = str(name).partition(":")
    if name == "auto":
        obstacle = _cuda_obstacle()
        if obstacle and torch.cuda.device_count():
            warnings.warn(f"The CPU is used. {obstacle}", Note, stacklevel=1)
        return torch.device("cpu" if obstacle else "cuda")
    counts = {
        "cpu": 1,
        "cuda": torch.cuda.device_count() if kind == "cuda" and torch.cuda.is_available() else 0,
        "mps": int(torch.backends.mps.is_available()),
    }
    if kind not in counts or (index and not index.isdigit()):
        raise CbmlibError(f"Unknown device {name!r}. Choose from: auto, cpu, cuda, cuda:N, mps.")
    if int(index or 0) >= counts[kind]:
        obstacle = _cuda_obstacle() if kind == "cuda" else None
        advice = f"{obstacle} Otherwise use auto or cpu." if obstacle else "Use auto or cpu."
        raise CbmlibError(f"PyTorch finds no device {str(name)!r} on this machine. {advice}")
    return torch.device(name)


def describe_choice(name: str | torch.device = "auto") -> str:
    """Return a line that says which device `choose_device` takes, and why."""
    with warnings.catch_warnings(action="ignore", category=Note):
        device = choose_device(name)
    line = f"Running on {provenance(device)['device']}."
    if name != "auto" or device.type == "cuda":
        return line
    if torch.backends.mps.is_available():
        return f"{line} Apple's GPU is untested, and is used only with the device mps."
    return f"{line} {_cuda_obstacle()}"


def _cuda_obstacle() -> str | None:
    """Return a sentence on why no CUDA card can be used, or None if one can.

    A card's architecture is its compute capability, which PyTorch writes as sm_86 for 8.6. A build
    is compiled for a list of those, and cannot run on a card that is older than all of them.
    """
    build = f"PyTorch {torch.__version__}"
    if not torch.backends.cuda.is_built():
        return f"{build} was built without CUDA."
    if not torch.cuda.is_available():
        if not torch.cuda.device_count():  # this asks the driver, and works with an old one
            return "There is no NVIDIA card, or it has no driver."
        return (
            f"{build} cannot start the card, whose driver may be older than CUDA "
            f"{torch.version.cuda}. {OTHER_BUILDS}"
        )
    major, minor = torch.cuda.get_device_capability()
    supported = re.findall(r"sm_(\d+)", " ".join(torch.cuda.get_arch_list()))
    if supported and 10 * major + minor < min(map(int, supported)):
        return f"The card's architecture, sm_{major}{minor}, is too old for {build}. {OTHER_BUILDS}"
    return None


@cache
@torch.inference_mode(False)
def index_on(device: torch.device, *columns: int) -> torch.Tensor:
    """Return the columns as an index on the device. A list would be copied there at every use."""
    return torch.tensor(columns, device=device)


def provenance(device: torch.device, seed: int | None = None) -> dict[str, Any]:
    """Return the record of how a result was made: its seed, device and package versions."""
    card = f" ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else ""
    return {"seed": seed, "device": device.type + card, "versions": versions()}


def has_bfloat16(device: torch.device) -> bool:
    """Return whether the hardware has bfloat16. Emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    checks = ("_is_avx512_bf16_supported", "_is_amx_tile_supported")  # private, so they may go
    return device.type == "cpu" and any(getattr(torch.cpu, name, bool)() for name in checks)


def uses_bfloat16(device: torch.device) -> bool:
    """Return whether backbones run in bfloat16, as CBMLIB_PRECISION or else the hardware says."""
    return has_bfloat16(device) if precision() == "auto" else precision() == "bfloat16"


def mixed_precision(device: torch.device, wanted: bool = True) -> AbstractContextManager[object]:
    """Return a context for products in bfloat16, whose range needs no scaling of the loss."""
    if wanted and uses_bfloat16(device):
        return torch.autocast(device.type, torch.bfloat16)
    return nullcontext()


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the CPU's and the device's generators, and let cuDNN take only repeatable algorithms.

    The caller's generators and choices come back afterwards.
    """
    accelerators = [] if device.type == "cpu" else [device.index or 0]
    cudnn = torch.backends.cudnn
    callers_choices = cudnn.deterministic, cudnn.benchmark
    with torch.random.fork_rng(accelerators, device_type=device.type):
        if accelerators:
            torch.manual_seed(seed)
        else:
            torch.default_generator.manual_seed(seed)
        cudnn.deterministic = True
        cudnn.benchmark = False
        try:
            yield
        finally:
            cudnn.deterministic, cudnn.benchmark = callers_choices


def random_state(device: torch.device) -> list[torch.Tensor]:
    """Return the state of the CPU's generator, and of the device's if it has its own."""
    state = [torch.get_rng_state()]
    if device.type != "cpu":
        state.append(torch.get_device_module(device).get_rng_state(device))
    return state


def set_random_state(state: list[torch.Tensor], device: torch.device) -> None:
    """Put the generators back into a state that `random_state` returned."""
    torch.set_rng_state(state[0])
    if device.type != "cpu":
        torch.get_device_module(device).set_rng_state(state[1], device)


@contextmanager
def small_fits() -> Iterator[None]:
    """Use one thread, and PyTorch's own defaults in place of the caller's mode and type.

    Many tiny steps gain little from threads, and on a busy machine threads that wait for each
    other make them twenty times slower.
    """
    dtype = torch.get_default_dtype()
    threads = torch.get_num_threads()
    try:
        with torch.inference_mode(False), threadpool_limits(1):
            torch.set_default_dtype(torch.float32)
            torch.set_num_threads(1)
            yield
    finally:
        torch.set_default_dtype(dtype)
        torch.set_num_threads(threads)
