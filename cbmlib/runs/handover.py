"""What a task takes to another process, and what comes back.

The dataset travels through the cache folder and not through the scheduler. Workers then map one
copy, and none of them holds anything that the others would miss if it died.
"""

import os
import threading
import traceback
import uuid
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import joblib
from filelock import FileLock

from cbmlib import store
from cbmlib.cache_contents import remove_abandoned_scratch, remove_scratch
from cbmlib.data import ConceptData
from cbmlib.errors import CbmlibError
from cbmlib.folders import DISK_FULL, atomic_path, cache_folder
from cbmlib.options import precision

_ONE_AT_A_TIME = threading.Lock()  # a Dask worker's threads would share PyTorch's generator


class Outcome(NamedTuple):
    value: Any = None
    error: str = ""
    trace: str = ""  # of an error that cbmlib did not raise on purpose
    warnings: Sequence[str] = ()


def attempt(call: Callable[..., Any], data: ConceptData | None) -> Outcome:
    with warnings.catch_warnings(record=True) as caught:
        try:
            outcome = Outcome(call() if data is None else call(data))
        except CbmlibError as error:
            outcome = Outcome(error=str(error))
        except Exception as error:
            if isinstance(error, OSError) and error.errno in DISK_FULL:
                raise  # every other run would be trained for nothing
            outcome = Outcome(
                error=f"{type(error).__name__}: {error}", trace=traceback.format_exc()
            )
    return outcome._replace(warnings=[str(warning.message) for warning in caught])


@dataclass(frozen=True)
class Handover:
    file: Path
    environment: dict[str, str]
    software: str

    def attempt(self, call: Callable[..., Any]) -> Outcome:
        """In the worker."""
        if not self.file.exists():
            raise CbmlibError(
                f"A worker cannot see {self.file.parent}. Set CBMLIB_CACHE to a folder that every "
                "machine has at the same path, and do not clear it during a run."
            )
        if self.software != _software():
            raise CbmlibError(
                "A worker has other code or package versions than this process. Use one "
                "environment everywhere, and after a change restart the workers and the kernel."
            )
        with _ONE_AT_A_TIME:
            os.environ.update(self.environment)
            return attempt(call, joblib.load(self.file, mmap_mode="c"))


@contextmanager
def handed_over(data: ConceptData | None) -> Iterator[Handover]:
    root = cache_folder() / "scratch"
    root.mkdir(parents=True, exist_ok=True)
    remove_abandoned_scratch()
    folder = root / uuid.uuid4().hex
    try:
        with FileLock(folder.with_suffix(".lock")):
            folder.mkdir(mode=0o700)  # it holds a pickle, which nobody else may replace
            with atomic_path(folder / "data") as scratch:
                joblib.dump(data, scratch)
            environment = {"CBMLIB_CACHE": str(cache_folder()), "CBMLIB_PRECISION": precision()}
            yield Handover(folder / "data", environment, _software())
    finally:
        remove_scratch(folder)


def _software() -> str:
    return store.key_of(store.sources_key(), store.versions())
