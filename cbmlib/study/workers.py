"""Running tasks through joblib: here, in local processes, or on a Dask cluster.

A task that fails, or crashes its process, costs no other.
"""

import os
import pickle
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import joblib
import torch
from joblib import Parallel, cpu_count, delayed, parallel_config
from tqdm import tqdm

from cbmlib import cache
from cbmlib.data import ConceptData
from cbmlib.device import choose_device
from cbmlib.environment import (
    DISK_FULL,
    atomic_path,
    cache_folder,
    parse_jobs,
    precision,
    require_writable_cache,
)
from cbmlib.errors import CbmlibError
from cbmlib.study.cluster import on_cluster

MAX_DEFAULT_JOBS = 8  # each process takes some 500 MB
_ONE_AT_A_TIME = threading.Lock()  # a Dask worker's threads would share PyTorch's generator


class RunsFailed(CbmlibError):
    """Some tasks failed, and the others are finished."""


class Task(NamedTuple):
    name: str
    call: Callable[..., Any]  # takes the dataset, if there is one


class Outcome(NamedTuple):
    value: Any = None
    error: str = ""
    trace: str = ""  # of an error that cbmlib did not raise on purpose
    warnings: Sequence[str] = ()


DIED = Outcome(error="Its process died, perhaps out of memory.")
STRANDED = Outcome(error="A worker cannot get the same code.")  # this process then takes the task


@dataclass(frozen=True)
class Workers:
    jobs: int | None = None
    scheduler: str | None = None

    @classmethod
    def chosen(cls, jobs: int | str | None = None, scheduler: str | None = None) -> "Workers":
        """With neither given, CBMLIB_JOBS and CBMLIB_SCHEDULER are read."""
        if jobs is None and scheduler is None:
            jobs, scheduler = (os.environ.get(f"CBMLIB_{n}") or None for n in ("JOBS", "SCHEDULER"))
        if jobs is not None and scheduler:
            raise CbmlibError("Give jobs or a scheduler, not both: a cluster has its own workers.")
        return cls(parse_jobs(jobs), scheduler or None)

    def devices(self, name: str | torch.device) -> tuple[torch.device, torch.device]:
        """This process's and the workers'. A cluster may have GPUs that its login node lacks."""
        if self.scheduler and str(name) in ("auto", "cuda") and not torch.cuda.is_available():
            return torch.device("cpu"), torch.device("cpu" if name == "auto" else "cuda")
        return choose_device(name), choose_device(name)

    def finish(
        self,
        tasks: Sequence[Task],
        title: str,
        data: ConceptData | None = None,
        default_jobs: int = MAX_DEFAULT_JOBS,
    ) -> list[Any]:
        """Each task's value, in order. `default_jobs` is a cap, unless `jobs` was given."""
        if not tasks:
            return []
        require_writable_cache()
        jobs = self.jobs or max(1, min(cpu_count(), default_jobs, MAX_DEFAULT_JOBS))
        outcomes: dict[int, Outcome] = {}
        with ExitStack() as stack:
            finished: Iterator[tuple[int, Outcome]]
            if jobs == 1 and not self.scheduler:
                finished = enumerate(attempt(task.call, data) for task in tasks)
            else:
                stack.enter_context(self._backend(jobs))
                finished = _surviving(tasks, stack.enter_context(handed_over(data)))
            for index, outcome in tqdm(finished, title, len(tasks), mininterval=2):
                if outcome.error == STRANDED.error:
                    warnings.warn(
                        "The workers cannot get your code as this process has it, so it runs "
                        "here. If you edited a module, restart Python.",
                        stacklevel=2,
                    )
                    outcome = attempt(tasks[index].call, data)
                outcomes[index] = outcome
                for message in outcome.warnings:
                    warnings.warn(message, stacklevel=2)
        named = [(task.name, outcomes[index]) for index, task in enumerate(tasks)]
        _report_failures(named, f" on the workers of {self.scheduler}" if self.scheduler else "")
        return [outcomes[index].value for index in range(len(tasks))]

    def _backend(self, jobs: int) -> AbstractContextManager[object]:
        if self.scheduler:
            return on_cluster(self.scheduler, if_killed=lambda index, *_: (index, DIED))
        threads = max(1, cpu_count() // jobs)
        return parallel_config(
            "loky", n_jobs=jobs, inner_max_num_threads=threads, initializer=_follow_parent
        )


def _follow_parent() -> None:
    """In a local worker. It would otherwise outlive a killed parent by minutes."""
    parent = os.getppid()

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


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
    """What every task takes to another process.

    The dataset travels through the cache folder and not through the scheduler. Workers then map
    one copy, and none of them holds anything that the others would miss if it died.
    """

    file: Path
    environment: dict[str, str]
    software: str

    def attempt(self, parcel: bytes) -> Outcome:
        """In the worker. `parcel` is a call, as `packed` gives it."""
        if not self.file.exists():
            raise CbmlibError(
                f"A worker cannot see {self.file.parent}. Set CBMLIB_CACHE to a folder that every "
                "machine has at the same path, and do not clear it during a run."
            )
        if self.software != cache.software_key():
            raise CbmlibError(
                "A worker has other code or package versions than this process. Use one "
                "environment everywhere, and after a change restart the workers and the kernel."
            )
        with _ONE_AT_A_TIME:
            try:
                call, key = pickle.loads(parcel)
            except Exception:  # the user's module may be missing here, or fail to import
                return STRANDED
            if cache.key_of(call) != key:  # or it may be of another time
                return STRANDED
            os.environ.update(self.environment)
            return attempt(call, joblib.load(self.file, mmap_mode="c"))


def packed(call: Callable[..., Any]) -> bytes:
    """A notebook's functions and classes travel whole. Empty if the call cannot travel."""
    try:
        return cloudpickle.dumps((call, cache.key_of(call)))
    except Exception:  # pickling runs the user's own code
        return b""


@contextmanager
def handed_over(data: ConceptData | None) -> Iterator[Handover]:
    with cache.scratch_folder() as folder:
        with atomic_path(folder / "data") as scratch:
            joblib.dump(data, scratch)
        environment = {"CBMLIB_CACHE": str(cache_folder()), "CBMLIB_PRECISION": precision()}
        yield Handover(folder / "data", environment, cache.software_key())


def _surviving(tasks: Sequence[Task], handover: Handover) -> Iterator[tuple[int, Outcome]]:
    """joblib gives up when a local worker dies. The first unfinished task is then tried alone."""
    waiting, alone = {index: packed(task.call) for index, task in enumerate(tasks)}, False
    while waiting:
        chosen = list(waiting)[: 1 if alone else None]
        calls = [delayed(_numbered)(index, handover, waiting[index]) for index in chosen]
        parallel = Parallel(batch_size=1, pre_dispatch="all", return_as="generator_unordered")
        try:
            for index, outcome in parallel(calls):
                del waiting[index]
                yield index, outcome
            alone = False
        except BrokenExecutor:
            if alone:
                del waiting[chosen[0]]
                yield chosen[0], DIED
            alone = not alone


def _numbered(index: int, handover: Handover, parcel: bytes) -> tuple[int, Outcome]:
    return index, handover.attempt(parcel)


def _report_failures(outcomes: list[tuple[str, Outcome]], where: str) -> None:
    failed = [(name, outcome) for name, outcome in outcomes if outcome.error]
    if failed:
        lines = "".join(f"\n  {name}: {outcome.error}" for name, outcome in failed)
        error = RunsFailed(
            f"{len(failed)} of {len(outcomes)} runs failed{where}, so this grid is not reported. "
            f"Finished runs are cached.{lines}"
        )
        if trace := next((outcome.trace for _, outcome in failed if outcome.trace), None):
            error.add_note(trace)
        raise error
