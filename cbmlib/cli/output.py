"""Where a command may write. It is checked before the work starts, so that none is lost."""

import os
import re
import shutil
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from cbmlib.cli.inputs import InputGuard
from cbmlib.environment import TEMPORARY_PREFIX, atomic_path
from cbmlib.errors import CbmlibError

LAYOUT = "layout.json"
MODEL = "model.safetensors"
NOVELTY = "novelty.safetensors"
METRICS = "metrics.json"
SPLITS = "splits.csv"
PAGE = "audit.html"
RUN_FILES = (LAYOUT, MODEL, NOVELTY, METRICS, SPLITS, PAGE)
COMPARISON_TABLE = "comparison.csv"
COMPARISON_PAGE = "comparison.html"
COMPARISON_FILES = (COMPARISON_TABLE, COMPARISON_PAGE)

LOCK = f"{TEMPORARY_PREFIX}lock"
WRITING = f"{TEMPORARY_PREFIX}writing"  # the folder that holds a run's files until it ends
MOVING = f"{TEMPORARY_PREFIX}moving"  # exists while they are moved into place

# What tells each kind of file in an output folder from a user's file of the same name.
SIGNATURES = {
    ".json": rb'\A\{\s*"format_version": \d+,\s*"(cbmlib|label)"',
    ".csv": rb"\A((file,)?line,split|model,metric,.*,format_version)\r?\n",
    ".safetensors": rb'"cbmlib_(spec|novelty_format_version)"',
    ".html": rb"<footer>Made with cbmlib",
}
SIGNED_BYTES = 10**8  # a signature lies within this many bytes of a file's start


class OutputFile:
    """A file that a command will write. Make it before the command reads anything.

    `inputs` are the paths that the user named, where a folder stands for all the files in it
    but earlier predictions.
    """

    def __init__(self, path: Path, overwrite: bool, inputs: Sequence[Path | None]) -> None:
        if path.exists() and not path.is_file():
            raise CbmlibError(f"{path} is not a file. Name another.")
        self.path = path
        self._guard = InputGuard([path], inputs)
        with self._guard.paused():
            is_users_file = path.exists() and not _holds_predictions(path)
        for folder in filter(None, inputs):
            if is_users_file and path.resolve().is_relative_to(folder.resolve()):
                raise CbmlibError(f"{path} is in the input folder {folder}. Name another place.")
        if not overwrite and path.exists() and path.stat().st_size:
            raise CbmlibError(f"{path} exists. Name another, or add --overwrite.")
        _require_writable(path)

    def write(self, content: bytes) -> None:
        """Write the file, unless it has turned out to be one that the command read."""
        self._guard.require_unread()
        with atomic_path(self.path) as scratch:
            scratch.write_bytes(content)


class OutputFolder:
    """A folder in which a command will write the files `names`. Its other files are left alone."""

    def __init__(
        self, path: Path, overwrite: bool, inputs: Sequence[Path | None], names: Sequence[str]
    ) -> None:
        if path.exists() and not path.is_dir():
            raise CbmlibError(f"{path} is not a folder. Name another.")
        self.path = path
        self._overwrite = overwrite
        self._names = names
        self._guard = InputGuard([path / name for name in names], inputs)
        self._require_free()
        _require_writable(path)

    def require_unread(self) -> None:
        """Stop if the command has read a file that it would replace. Call it before long work."""
        self._guard.require_unread()

    @contextmanager
    def claimed(self) -> Iterator[Path]:
        """Keep other runs out, and yield a place whose files move here if all goes well."""
        from filelock import FileLock, Timeout  # slow to import

        folder = self.path
        new_folders = [place for place in (folder, *folder.parents) if not place.exists()]
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / LOCK, timeout=0)
        try:
            lock.acquire()
        except Timeout:
            raise CbmlibError(f"Another run is writing to {folder}. Name another.") from None
        try:
            self._require_free()  # another run may just have ended
            shutil.rmtree(folder / WRITING, ignore_errors=True)
            (folder / WRITING).mkdir()
            yield folder / WRITING
            self._move_into_place()
        finally:
            shutil.rmtree(folder / WRITING, ignore_errors=True)
            lock.release()
            with suppress(OSError):
                (folder / LOCK).unlink(missing_ok=True)
                for place in new_folders:
                    place.rmdir()  # only if it is still empty

    def _move_into_place(self) -> None:
        """Move the run's files into the folder, or aside if they would replace a user's file.

        They wait in its subfolder `WRITING`. If one would replace a file that the command read, or
        that cbmlib did not write, that subfolder is kept under a new name, which the error gives.
        """
        folder = self.path
        try:
            self.require_unread()
            self._require_only_our_files()  # the user may have saved one during the run
        except CbmlibError as error:
            rescued = folder / f"run-{uuid.uuid4().hex[:8]}"
            (folder / WRITING).rename(rescued)
            raise CbmlibError(f"{error} This run is saved in {rescued}.") from None
        (folder / MOVING).touch()
        for name in self._names:
            (folder / WRITING / name).replace(folder / name)
        (folder / MOVING).unlink()

    def _require_free(self) -> None:
        """Raise if the run would replace a user's file, or needs --overwrite and lacks it.

        It needs that option if the folder holds anything but what a killed run left.
        """
        self._require_only_our_files()
        if not self._overwrite and self.path.exists() and _is_taken(self.path):
            raise CbmlibError(f"{self.path} exists. Name another, or add --overwrite.")

    def _require_only_our_files(self) -> None:
        """Raise if a file that the run would replace was not written by cbmlib.

        The guard takes each file that is opened for an input of the command, so it is paused for
        this look.
        """
        for target in (self.path / name for name in self._names):
            with self._guard.paused():
                is_ours = not target.exists() or _is_written_by_cbmlib(target)
            if not is_ours:
                raise CbmlibError(
                    f"{target} would be replaced, but cbmlib did not write it. Move it away, or "
                    "name another folder."
                )


def _is_written_by_cbmlib(path: Path) -> bool:
    """Say whether the file matches the pattern in `SIGNATURES` for its suffix.

    An empty file counts too, since replacing it loses nothing.
    """
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(SIGNED_BYTES)
    return not start or bool(re.search(SIGNATURES[path.suffix], start))


def _holds_predictions(path: Path) -> bool:
    """Say whether the file starts with the header that `cbmlib predict` writes."""
    with path.open("rb") as file:
        return bool(re.search(rb',prediction,probability,"?class ', file.readline(SIGNED_BYTES)))


def _is_taken(folder: Path) -> bool:
    """Say whether the folder holds anything but what a killed run left.

    Such a run leaves files whose names start with `TEMPORARY_PREFIX`. If `MOVING` is among them, it
    was killed with only some of its files in place, and the folder counts as free.
    """
    names = [path.name for path in folder.iterdir()]
    return MOVING not in names and any(not name.startswith(TEMPORARY_PREFIX) for name in names)


def _require_writable(path: Path) -> None:
    """Raise unless the user may write in that folder, or in the nearest one above the path."""
    nearest = next(parent for parent in path.resolve().parents if parent.exists())
    folder = path if path.is_dir() else nearest
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise CbmlibError(f"Cannot write under {folder}. Name another place.")
