"""Listing and clearing the cache.

Its folder may also hold a user's files, whose names can be hashes too. So a file is ours only if
its content, or "cbmlib" in its name, says so.
"""

import re
import time
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError, safe_open

from cbmlib.cache import arrays, scratch
from cbmlib.environment import TEMPORARY_PREFIX, cache_folder

KINDS = {
    "features": "frozen backbones' outputs",
    "models": "trained models",
    "scores": "their scores, curves and leakage",
    "trials": "estimators on generated cases",
    "checkpoints": "unfinished fine-tuning",
    "scratch": "datasets handed to workers",
}
SECONDS_TO_WRITE = 600  # for so long, an unfinished file may still have a writer
ENTRY_NAME = re.compile(r"([\w-]+-)?[0-9a-f]{24}\.safetensors")
ARRAY_NAME = re.compile(r"[0-9a-f]{24}\.npy")
UNFINISHED_NAME = re.compile(re.escape(TEMPORARY_PREFIX) + r"[0-9a-f]{32}\.\w+")


def sizes(kind: str) -> dict[Path, int]:
    """Return the bytes of each file of this kind that cbmlib wrote."""
    if kind == "scratch":
        files = [file for folder in scratch.existing_folders() for file in folder.glob("*")]
    else:
        files = [file for file in (cache_folder() / kind).glob("*") if _is_our_file(file)]
    bytes_by_file = {}
    for file in files:
        with suppress(FileNotFoundError):  # another process may be at work
            bytes_by_file[file] = file.stat().st_size
    return bytes_by_file


def clear(kind: str) -> int:
    """Remove a kind's entries, and return the bytes freed."""
    sizes_before = sizes(kind)
    if kind == "scratch":
        scratch.remove_abandoned_folders()
    else:
        for path in sizes_before:
            with suppress(FileNotFoundError):
                is_recent = time.time() - path.stat().st_mtime < SECONDS_TO_WRITE
                if not (is_recent and UNFINISHED_NAME.fullmatch(path.name)):
                    path.unlink()
    return sum(size for path, size in sizes_before.items() if not path.exists())


def _is_our_file(path: Path) -> bool:
    """Return whether cbmlib wrote this file here. A link or a renamed copy is the user's.

    cbmlib writes three kinds: the temporary file of a write that has not finished; an entry, which
    is a safetensors file with these three fields in its header; and a large NumPy array, which
    `is_signed` knows by the bytes that cbmlib appends to it.
    """
    if path.is_symlink() or not path.is_file():
        return False
    if UNFINISHED_NAME.fullmatch(path.name):
        return True
    try:
        if ENTRY_NAME.fullmatch(path.name):
            with safe_open(path, "np") as entry:
                return {"entry_version", "record", "checksum"} <= set(entry.metadata() or {})
        return bool(ARRAY_NAME.fullmatch(path.name)) and arrays.is_signed(path)
    except (OSError, SafetensorError):
        return False
