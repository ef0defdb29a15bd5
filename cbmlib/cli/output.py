"""Where a command may write. It is checked before the work starts, so that none is lost."""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from cbmlib.errors import CbmlibError

OURS = ".cbmlib-"  # starts the names of our own passing files
LOCK, WRITING, MOVING = (OURS + name for name in ("lock", "writing", "moving"))


def require_free(
    path: Path, overwrite: bool, sources: Sequence[Path], names: Sequence[str] = ()
) -> None:
    """`path` is a file, or the folder for the files `names`. No input is ever replaced."""
    if path.exists():
        if not (path.is_dir() if names else path.is_file()):
            raise CbmlibError(f"{path} is not a {'folder' if names else 'file'}. Name another.")
        for target in [path / name for name in names] or [path]:
            if target.exists() and any(own.exists() and target.samefile(own) for own in sources):
                raise CbmlibError(f"{target} is the input. Name another place.")
        if not overwrite and (_is_taken(path) if names else path.stat().st_size):
            raise CbmlibError(f"{path} exists. Name another, or add --overwrite.")
    above = next(parent for parent in path.resolve().parents if parent.exists())
    above = path if path.is_dir() else above
    if not above.is_dir() or not os.access(above, os.W_OK):
        raise CbmlibError(f"Cannot write under {above}. Name another place.")


def _is_taken(folder: Path) -> bool:
    """Not by what a killed run left."""
    found = [path.name for path in folder.iterdir()]
    return MOVING not in found and any(not name.startswith(OURS) for name in found)


@contextmanager
def claimed(
    folder: Path, overwrite: bool, sources: Sequence[Path], names: Sequence[str]
) -> Iterator[Path]:
    """Keep other runs out of `folder`. Yields a place whose files move there if all goes well."""
    from filelock import FileLock, Timeout  # slow to import

    require_free(folder, overwrite, sources, names)
    made = [place for place in (folder, *folder.parents) if not place.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(folder / LOCK, timeout=0))
        except Timeout:
            raise CbmlibError(f"Another run is writing to {folder}. Name another.") from None
        try:
            require_free(folder, overwrite, sources, names)  # that run may just have ended
            shutil.rmtree(folder / WRITING, ignore_errors=True)
            (folder / WRITING).mkdir()
            yield folder / WRITING
            (folder / MOVING).touch()
            for name in names:
                (folder / WRITING / name).replace(folder / name)
            (folder / MOVING).unlink()
        finally:
            shutil.rmtree(folder / WRITING, ignore_errors=True)
            stack.close()
            with suppress(OSError):
                (folder / LOCK).unlink(missing_ok=True)
                for place in made:
                    place.rmdir()  # only if it is still empty
