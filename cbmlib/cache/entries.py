"""A cache entry: arrays and a header in one safetensors file, with a checksum of both."""

import json
import warnings
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from cbmlib.environment import atomic_path, cache_folder

FORMAT_VERSION = 1


class Entry(NamedTuple):
    arrays: dict[str, np.ndarray]
    header: dict[str, str]

    @property
    def record(self) -> dict[str, Any]:
        return json.loads(self.header["record"])


def entry_path(kind: str, name: str) -> Path:
    """Return the file of an entry, in the cache's folder for its `kind`."""
    return cache_folder() / kind / f"{name}.safetensors"


def write(
    path: Path, arrays: Mapping[str, np.ndarray], record: dict[str, Any], **header: str
) -> None:
    """Store an entry. `record` says how it was made, and holds whatever is not an array."""
    contiguous = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    header |= {"entry_version": str(FORMAT_VERSION), "record": json.dumps(record)}
    header["checksum"] = _checksum(contiguous, header)
    with atomic_path(path) as scratch:
        scratch.write_bytes(save(contiguous, header))


def read(path: Path) -> Entry | None:
    """Return the entry, or None if there is none. A damaged one is removed, with a warning."""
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
    """Return the CRC-32 of the header, and of each array's name, type, shape and bytes."""
    crc = zlib.crc32(json.dumps(header, sort_keys=True).encode())
    for name, array in sorted(arrays.items()):
        crc = zlib.crc32(f"{name} {array.dtype} {array.shape}".encode(), crc)
        crc = zlib.crc32(array.ravel().data, crc)
    return f"{crc:08x}"
