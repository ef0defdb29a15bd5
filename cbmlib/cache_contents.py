"""What the cache folder holds, and clearing it. Files that cbmlib did not name are left alone."""

import re
import shutil
import time
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from cbmlib.folders import cache_folder

KINDS = {
    "features": "frozen backbones' outputs",
    "models": "trained models",
    "scores": "their scores, curves and leakage",
    "trials": "estimators on generated cases",
    "checkpoints": "unfinished fine-tuning",
    "scratch": "datasets handed to workers",
}
WRITING = 600  # seconds for which an unfinished file may still have a writer
ENTRY = re.compile(r"[0-9a-f]{24}(-\d+)?\.(safetensors|npy|json)$|[0-9a-f]{32}[/\\]data$")


def sizes(kind: str) -> dict[Path, int]:
    found = {}
    for path in (cache_folder() / kind).rglob("*"):
        if ENTRY.search(str(path)):
            with suppress(FileNotFoundError):  # another process may be at work
                found[path] = path.stat().st_size
    return found


def clear(kind: str) -> int:
    """Returns the bytes freed."""
    before = sizes(kind)
    if kind == "scratch":
        remove_abandoned_scratch()
    else:
        for path in before:
            with suppress(FileNotFoundError):
                if not path.name.startswith(".") or time.time() - path.stat().st_mtime > WRITING:
                    path.unlink()
    return sum(size for path, size in before.items() if not path.exists())


def remove_abandoned_scratch() -> None:
    """A killed process leaves its folder, and frees its lock."""
    for folder in (cache_folder() / "scratch").glob("[0-9a-f]" * 32):
        with suppress(Timeout, OSError), FileLock(folder.with_suffix(".lock"), timeout=0):
            remove_scratch(folder)


def remove_scratch(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    with suppress(OSError):
        folder.with_suffix(".lock").unlink()
