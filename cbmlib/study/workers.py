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
from contextlib import AbstractContextManager, contextmanager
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
    """One piece of work, and what an error message calls it."""

    name: str
    call: Callable[..., Any]  # takes the dataset, if there is one


class Outcome(NamedTuple):
    """What came of a task: its value or its error, and its warnings."""

    value: Any = None
    error: str = ""
    trace: str = ""  # of an error that cbmlib did not raise on purpose
    warnings: Sequence[str] = ()


DIED = Outcome(error="Its process died, perhaps out of memory.")
STRANDED = Outcome(error="A worker cannot get the same code.")  # this process then takes the task


@dataclass(frozen=True)
class Workers:
    """Where tasks run: in `jobs` local processes, or on the cluster of a Dask `scheduler`."""

    jobs: int | None = None
    scheduler: str | None = None

    @classmethod
    def chosen(cls, jobs: int | str | None = None, scheduler: str | None = None) -> "Workers":
        """Check a user's choice. With neither given, CBMLIB_JOBS and CBMLIB_SCHEDULER are read."""
        if jobs is None and scheduler is None:
            jobs = os.environ.get("CBMLIB_JOBS") or None
            scheduler = os.environ.get("CBMLIB_SCHEDULER")
        if jobs is not None and scheduler:
            raise CbmlibError("Give jobs or a scheduler, not both: a cluster has its own workers.")
        return cls(parse_jobs(jobs), scheduler or None)

    def devices(self, name: str | torch.device) -> tuple[torch.device, torch.device]:
        """Return this process's device and the workers'. A login node may lack their GPUs."""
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
        """Run every task, and return their values in order, or raise `RunsFailed` at the end.

        `title` names the progress bar. `default_jobs` caps the processes, unless `jobs` was given.
        """
        if not tasks:
            return []
        require_writable_cache()
        jobs = self.jobs or max(1, min(cpu_count(), default_jobs, MAX_DEFAULT_JOBS))
        outcomes: dict[int, Outcome] = {}
        with self._started(tasks, data, jobs) as finishing:
            for index, outcome in tqdm(finishing, title, len(tasks), mininterval=2):
                if outcome.error == STRANDED.error:
                    warnings.warn(
                        "The workers cannot get your code as this process has it, so it runs "
                        "here. If you edited a module, restart Python.",
                        stacklevel=2,
                    )
                    outcome = _outcome_of(tasks[index].call, data)
                outcomes[index] = outcome
                for message in outcome.warnings:
                    warnings.warn(message, stacklevel=2)
        in_order = [outcomes[index] for index in range(len(tasks))]
        self._require_success(tasks, in_order)
        return [outcome.value for outcome in in_order]

    @contextmanager
    def _started(
        self, tasks: Sequence[Task], data: ConceptData | None, jobs: int
    ) -> Iterator[Iterator[tuple[int, Outcome]]]:
        """Give the block an iterator over each task's index and outcome, as the tasks end.

        With one job they run in this process, one at a time as the iterator is read.
        """
        if jobs == 1 and not self.scheduler:
            yield enumerate(_outcome_of(task.call, data) for task in tasks)
        else:
            with self._backend(jobs), handed_over(data) as handover:
                yield _run_in_workers(tasks, handover)

    def _backend(self, jobs: int) -> AbstractContextManager[object]:
        """Return a context in which joblib uses the cluster, or else `jobs` local processes.

        "loky" is joblib's pool of processes, among which the cores are divided. If a call kills its
        Dask worker, `if_killed` gets the arguments of `_attempt_at` and answers in its place.
        """
        if self.scheduler:
            return on_cluster(self.scheduler, if_killed=lambda index, *_: (index, DIED))
        threads = max(1, cpu_count() // jobs)
        return parallel_config(
            "loky", n_jobs=jobs, inner_max_num_threads=threads, initializer=_exit_with_parent
        )

    def _require_success(self, tasks: Sequence[Task], outcomes: Sequence[Outcome]) -> None:
        """Raise an error that names each failed task, with the first unexpected traceback."""
        failures = [
            f"\n  {task.name}: {outcome.error}"
            for task, outcome in zip(tasks, outcomes, strict=True)
            if outcome.error
        ]
        if not failures:
            return
        where = f" on the workers of {self.scheduler}" if self.scheduler else ""
        error = RunsFailed(
            f"{len(failures)} of {len(tasks)} runs failed{where}, so this grid is not reported. "
            f"Finished runs are cached.{''.join(failures)}"
        )
        if traces := [outcome.trace for outcome in outcomes if outcome.trace]:
            error.add_note(traces[0])
        raise error


def _exit_with_parent() -> None:
    """Make this local worker end when its parent does. It would outlive a killed one by minutes.

    An orphan is adopted by another process, so a change in the parent's id shows that it has ended.
    """
    parent = os.getppid()

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _outcome_of(call: Callable[..., Any], data: ConceptData | None) -> Outcome:
    """Make the call in this process, and catch its warnings and any error but a full disk."""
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
        """Make a call that `packed` has pickled, in a worker that must have the same code."""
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
            if cache.key_of(call) != key:  # or the worker has imported another version of it
                return STRANDED
            os.environ.update(self.environment)
            return _outcome_of(call, joblib.load(self.file, mmap_mode="c"))


def packed(call: Callable[..., Any]) -> bytes:
    """Pickle a call with its code's key, or return no bytes if it cannot be pickled.

    Functions and classes that a notebook defines travel whole.
    """
    try:
        return cloudpickle.dumps((call, cache.key_of(call)))
    except Exception:  # pickling runs the user's own code
        return b""


@contextmanager
def handed_over(data: ConceptData | None) -> Iterator[Handover]:
    """Keep the dataset in the cache folder, where workers can read it, until the block ends."""
    with cache.scratch_folder() as folder:
        with atomic_path(folder / "data") as scratch:
            joblib.dump(data, scratch)
        environment = {"CBMLIB_CACHE": str(cache_folder()), "CBMLIB_PRECISION": precision()}
        yield Handover(folder / "data", environment, cache.software_key())


def _run_in_workers(tasks: Sequence[Task], handover: Handover) -> Iterator[tuple[int, Outcome]]:
    """Yield each task's index and outcome as it ends, even if some kill their process.

    joblib gives up when a local worker dies, without saying which task it had. The first
    unfinished task is then tried alone, and is blamed only if its worker dies again.
    """
    unfinished = {index: packed(task.call) for index, task in enumerate(tasks)}
    suspect = None
    while unfinished:
        indices = list(unfinished) if suspect is None else [suspect]
        calls = [delayed(_attempt_at)(index, handover, unfinished[index]) for index in indices]
        parallel = Parallel(batch_size=1, pre_dispatch="all", return_as="generator_unordered")
        try:
            for index, outcome in parallel(calls):
                del unfinished[index]
                yield index, outcome
        except BrokenExecutor:
            if suspect is None:
                suspect = next(iter(unfinished), None)
                continue
            del unfinished[suspect]
            yield suspect, DIED
        suspect = None


def _attempt_at(index: int, handover: Handover, parcel: bytes) -> tuple[int, Outcome]:
    """Make one call in a worker. Its index goes back with it, since calls end in any order."""
    return index, handover.attempt(parcel)
