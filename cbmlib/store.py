"""Cache entries: arrays and a header in one checked file, and the keys that name them."""

import ast
import hashlib
import json
import platform
import warnings
import zlib
from collections.abc import Mapping
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from cbmlib import __version__
from cbmlib.folders import atomic_path, cache_folder

FORMAT_VERSION = 1
PACKAGES = ("torch", "torchvision", "timm", "numpy", "scipy", "scikit-learn", "xgboost")
_PACKAGE = Path(__file__).parent
# Read on import: a file that is edited later is not the code that runs.
_SOURCES = {file: file.read_bytes() for file in sorted(_PACKAGE.rglob("*.py"))}


class Entry(NamedTuple):
    arrays: dict[str, np.ndarray]
    header: dict[str, str]

    @property
    def record(self) -> dict[str, Any]:
        return json.loads(self.header["record"])


def key_of(*parts: object) -> str:
    return hashlib.sha256(repr((FORMAT_VERSION, parts)).encode()).hexdigest()[:24]


def entry_path(kind: str, name: str) -> Path:
    return cache_folder() / kind / f"{name}.safetensors"


def write(
    path: Path, arrays: Mapping[str, np.ndarray], record: dict[str, Any], **header: str
) -> None:
    """`record` says how the entry was made, and holds whatever is no array."""
    packed = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    header |= {"entry_version": str(FORMAT_VERSION), "record": json.dumps(record)}
    with atomic_path(path) as scratch:
        scratch.write_bytes(save(packed, header | {"checksum": _checksum(packed, header)}))


def read(path: Path) -> Entry | None:
    """None if there is no such entry. A damaged one is removed, with a warning."""
    try:
        with safe_open(path, "np") as file:
            header = file.metadata() or {}
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if header.pop("checksum", None) == _checksum(arrays, header):
            return Entry(arrays, header)
    except FileNotFoundError:
        return None
    except OSError as error:  # it may be intact, on a disk that failed for a moment
        warnings.warn(f"Cannot read the cache entry {path.name} ({error}).", stacklevel=2)
        return None
    except (SafetensorError, TypeError, ValueError):
        pass
    warnings.warn(f"The cache entry {path.name} is damaged, and is computed again.", stacklevel=2)
    path.unlink(missing_ok=True)
    return None


def _checksum(arrays: Mapping[str, np.ndarray], header: dict[str, str]) -> str:
    total = zlib.crc32(json.dumps(header, sort_keys=True).encode())
    for name, array in sorted(arrays.items()):
        total = zlib.crc32(f"{name} {array.dtype} {array.shape}".encode(), total)
        total = zlib.crc32(array.ravel().data, total)
    return f"{total:08x}"


def provenance(device: torch.device, seed: int | None = None) -> dict[str, Any]:
    card = f" ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else ""
    return {"seed": seed, "device": device.type + card, "versions": versions()}


@cache
def versions() -> dict[str, str]:
    found = {"cbmlib": __version__, "python": platform.python_version()}
    for name in PACKAGES:
        builds = [*metadata.distributions(name=name), *metadata.distributions(name=f"{name}-cpu")]
        found[name] = builds[0].version if builds else "unknown"
    return found


@cache
def sources_key() -> str:
    """A hash of the whole package, as this process imported it."""
    return key_of(*(source.splitlines() for source in _SOURCES.values()))


@cache
def code_key(*patterns: str, but: tuple[str, ...] = ()) -> str:
    """A hash of the package's files that match. Comments and docstrings do not count."""
    files = {
        file for pattern in patterns for file in _PACKAGE.glob(pattern) if file.name not in but
    }
    trees = [ast.parse(source) for file, source in _SOURCES.items() if file in files]
    for node in [node for tree in trees for node in ast.walk(tree)]:
        documented = isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef)
        if documented and ast.get_docstring(node):  # type: ignore[arg-type]
            del node.body[0]  # type: ignore[attr-defined]
    return key_of(*map(ast.dump, trees))
