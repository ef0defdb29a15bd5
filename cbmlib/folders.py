"""Where things live on disk, and how to write there without leaving half a file."""

import errno
import hashlib
import os
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from platformdirs import user_cache_path

from cbmlib.errors import CbmlibError

DISK_FULL = (errno.ENOSPC, errno.EDQUOT)


def checkout() -> Path | None:
    """The cloned repository, if cbmlib runs from one."""
    root = Path(__file__).resolve().parent.parent
    return root if (root / "notebooks").is_dir() and (root / "pyproject.toml").is_file() else None


def data_folder() -> Path:
    return _from_environment("CBMLIB_DATA") or (checkout() or Path.cwd()) / "data"


def cache_folder() -> Path:
    return _from_environment("CBMLIB_CACHE") or user_cache_path("cbmlib")


def require_writable_cache() -> None:
    """Before work whose result would be lost."""
    folder = cache_folder()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise CbmlibError(
            f"Cannot write to the cache folder {folder} ({error.strerror}). Mend that, or set "
            "CBMLIB_CACHE to another folder."
        ) from error


def output_folder(scale: str) -> Path:
    return (_from_environment("CBMLIB_OUT") or (checkout() or Path.cwd()) / "outputs") / scale


def _from_environment(variable: str) -> Path | None:
    value = os.environ.get(variable)
    return Path(value).expanduser().resolve() if value else None


def lock_path(target: Path) -> Path:
    """A lock file for `target`, kept out of the user's own folders."""
    name = hashlib.sha256(bytes(target.resolve())).hexdigest()[:24]
    return cache_folder() / "locks" / name


@contextmanager
def atomic_path(target: Path) -> Iterator[Path]:
    """Yield a scratch path that replaces `target` only if the block succeeds."""
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = target.with_name(f".{uuid.uuid4().hex}{target.suffix}")
    try:
        yield scratch
        with scratch.open("rb+") as file:  # some disks say only now that they are full
            os.fsync(file.fileno())
        scratch.replace(target)
    except OSError as error:
        if error.errno not in DISK_FULL:
            raise
        advice = f"{error.strerror} for {target.parent}. Free some space, and repeat the command."
        if target.is_relative_to(cache_folder()):
            advice += " `cbmlib cache` shows what is stored, and CBMLIB_CACHE names another folder."
        raise OSError(error.errno, advice) from error
    finally:
        scratch.unlink(missing_ok=True)
