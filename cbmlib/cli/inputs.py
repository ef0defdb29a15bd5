"""Keeps a command from replacing a file that it read, by whatever name or link it reached it.

Many inputs are not on the command line: a table names its images, and a folder holds tables. So
Python's audit hook reports each file that is opened, and no reader has to remember to.
"""

import functools
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from weakref import WeakSet

from cbmlib.errors import CbmlibError


def named_paths(options: Mapping[str, Any]) -> list[Path]:
    """Return the files and folders among the values of a command's reading options."""
    return [value for value in options.values() if isinstance(value, Path)]


class InputGuard:
    """A watch, for as long as it lives, on whether one of the `targets` is opened.

    The `inputs` count as opened, since a compiled library may read them without Python's knowledge.
    """

    def __init__(self, targets: Sequence[Path], inputs: Sequence[Path | None]) -> None:
        self._targets = {_identity(target): target for target in targets if target.exists()}
        self._opened_target: Path | None = None
        for path in filter(None, inputs):
            self.note_opened(path)
        self.require_unread()
        if self._targets:
            _active_guards().add(self)

    def note_opened(self, path: str | bytes | Path) -> None:
        """Record that a file was opened, if it is one of the targets."""
        if target := self._targets.get(_identity(path)):
            self._opened_target = target

    def require_unread(self) -> None:
        """Raise if one of the targets has been opened."""
        if self._opened_target:
            raise CbmlibError(f"{self._opened_target} is the input. Name another place.")

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Let the block look into a target without making it an input."""
        before = self._opened_target
        try:
            yield
        finally:
            self._opened_target = before


def _identity(path: str | bytes | Path) -> tuple[int, int] | None:
    """Return a file's device and inode, which all its names share, or None if there is no file."""
    try:
        status = os.stat(path)  # noqa: PTH116 - a Path cannot be made from bytes
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino


@functools.cache
def _active_guards() -> WeakSet[InputGuard]:
    """Return the set of guards that hear of each opened file. The first call installs the hook.

    Python cannot remove an audit hook, so the cache makes sure that there is only one. The set is
    weak, so a guard leaves it once nothing else refers to the guard.
    """
    guards: WeakSet[InputGuard] = WeakSet()

    def tell_guards(event: str, arguments: tuple[Any, ...]) -> None:
        # The first argument is the path, or the number of a file that is open already.
        if event == "open" and not isinstance(arguments[0], int):
            for guard in list(guards):
                guard.note_opened(arguments[0])

    sys.addaudithook(tell_guards)
    return guards
