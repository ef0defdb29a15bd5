"""A run's surroundings: its folders, its progress bars, and options that arrive as text."""

import errno
import hashlib
import os
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from cbmlib.errors import CbmlibError, require_known

DISK_FULL = (errno.ENOSPC, errno.EDQUOT)
TEMPORARY_PREFIX = ".cbmlib-"  # starts the name of each file and folder that cbmlib means to remove
SCALE_NAMES = ("recorded", "quick", "standard", "paper")


def checkout() -> Path | None:
    """Return the cloned repository, if cbmlib runs from one."""
    root = Path(__file__).resolve().parent.parent
    return root if is_checkout(root) else None


def is_checkout(folder: Path) -> bool:
    """Return whether the folder is a copy of cbmlib's repository."""
    return all((folder / name).exists() for name in ("notebooks", "pyproject.toml", "cbmlib/cli"))


def shipped_folder() -> Path:
    """Return the clone, or else the installed package. Either holds notebooks/ and results/."""
    return checkout() or Path(__file__).resolve().parent


def data_folder() -> Path:
    """Return CBMLIB_DATA, or else data/ in the clone or the working folder."""
    return _path_in_variable("CBMLIB_DATA") or (checkout() or Path.cwd()) / "data"


def cache_folder() -> Path:
    """Return CBMLIB_CACHE, or else cbmlib's folder among the user's caches."""
    if chosen := _path_in_variable("CBMLIB_CACHE"):
        return chosen
    from platformdirs import user_cache_path  # which a bare host may lack

    return user_cache_path("cbmlib")


def require_writable_cache() -> None:
    """Raise if nothing can be stored in the cache. Call it before work that would be lost."""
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
    """Return the scale's folder in CBMLIB_OUT, or else in outputs/."""
    return (_path_in_variable("CBMLIB_OUT") or (checkout() or Path.cwd()) / "outputs") / scale


def _path_in_variable(variable: str) -> Path | None:
    """Return the absolute path that an environment variable names, or None if it is unset."""
    value = os.environ.get(variable)
    return Path(value).expanduser().resolve() if value else None


def lock_path(target: Path) -> Path:
    """Return a lock file for `target`, kept out of the user's own folders."""
    name = hashlib.sha256(bytes(target.resolve())).hexdigest()[:24]
    return cache_folder() / "locks" / name


@contextmanager
def atomic_path(target: Path) -> Iterator[Path]:
    """Yield a scratch path that replaces `target` only if the block succeeds."""
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = target.with_name(f"{TEMPORARY_PREFIX}{uuid.uuid4().hex}{target.suffix}")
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


def progress(steps: Iterable[Any] | None, title: str, **options: Any) -> Any:
    """Return a bar on standard error, shown after two seconds. A log file gets it too."""
    from tqdm import tqdm  # slow to import

    return tqdm(steps, title, **{"delay": 2, "mininterval": 2, "leave": False} | options)


def parse_scale(scale: str | None) -> str:
    """Return the checked name of a scale. The default is CBMLIB_SCALE, or else "quick"."""
    return require_known("scale", scale or os.environ.get("CBMLIB_SCALE") or "quick", SCALE_NAMES)


def parse_seeds(seeds: int | str | Sequence[int]) -> list[int]:
    """Return the seeds. A number is a count from 0. A list, or text with a comma, names them."""
    text = str(seeds).strip()
    if isinstance(seeds, list | tuple | range):
        text = ",".join(map(str, seeds)) + ","
    words = text.strip("[]() ").replace(",", " ").split()
    if text.isdecimal():
        if 1 <= int(text) <= 1000:
            return list(range(int(text)))
    elif all(word.isdecimal() and int(word) < 2**32 for word in words):
        numbers = [int(word) for word in words]
        if numbers and len(set(numbers)) == len(numbers):
            return numbers
    raise CbmlibError(
        f"seeds must be a count from 1 to 1000, or distinct seeds such as 0,1,2, not {seeds!r}."
    )


def precision() -> str:
    """Return the checked value of CBMLIB_PRECISION, which is "auto" if it is unset."""
    name = os.environ.get("CBMLIB_PRECISION") or "auto"
    return require_known("CBMLIB_PRECISION", name, ("auto", "float32", "bfloat16"))


def parse_jobs(jobs: int | str | None) -> int | None:
    """Return the number of local processes, or None if it was left open."""
    return parse_cap("jobs", jobs, also="as must CBMLIB_JOBS")


def parse_cap(name: str, cap: int | str | None, also: str = "or None") -> int | None:
    """Return a limit as a number above 0, or None. `also` goes into the error's message."""
    if cap is None:
        return None
    if not str(cap).isdecimal() or int(cap) < 1:
        raise CbmlibError(f"{name} must be a whole number above 0, {also}, not {cap!r}.")
    return int(cap)
