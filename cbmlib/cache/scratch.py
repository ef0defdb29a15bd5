"""Folders in the cache that last for one block, in which a dataset is handed to workers."""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from cbmlib.environment import cache_folder


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Yield a private folder that other processes can read until the block ends."""
    root = cache_folder() / "scratch"
    root.mkdir(parents=True, exist_ok=True)
    remove_abandoned_folders()
    folder = root / f"cbmlib-{uuid.uuid4().hex}"
    try:
        with FileLock(folder.with_suffix(".lock")):
            folder.mkdir(mode=0o700)  # it holds a pickle, which nobody else may replace
            yield folder
    finally:
        _remove_with_lock(folder)


def existing_folders() -> list[Path]:
    """Return the folders that `scratch_folder` has made, in any process."""
    folders = (cache_folder() / "scratch").glob("cbmlib-" + "[0-9a-f]" * 32)
    return [folder for folder in folders if not folder.is_symlink()]


def remove_abandoned_folders() -> None:
    """Remove the folders of killed processes, which are those whose lock is free."""
    for folder in existing_folders():
        with suppress(Timeout, OSError), FileLock(folder.with_suffix(".lock"), timeout=0):
            _remove_with_lock(folder)


def _remove_with_lock(folder: Path) -> None:
    """Remove the folder and the lock file beside it, as far as that is possible."""
    shutil.rmtree(folder, ignore_errors=True)
    with suppress(OSError):
        folder.with_suffix(".lock").unlink()
