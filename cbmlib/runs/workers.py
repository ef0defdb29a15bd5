"""Running tasks through joblib: here, in local processes, or on a Dask cluster.

A task that fails, or crashes its process, costs no other.
"""

import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple
from warnings import warn

import torch
from joblib import Parallel, cpu_count, delayed, parallel_config
from tqdm import tqdm

from cbmlib.data import ConceptData
from cbmlib.device import choose_device
from cbmlib.errors import CbmlibError
from cbmlib.folders import require_writable_cache
from cbmlib.options import parse_jobs
from cbmlib.runs.cluster import on_cluster
from cbmlib.runs.handover import Handover, Outcome, attempt, handed_over

MAX_DEFAULT_JOBS = 8  # each process takes some 500 MB
DIED = Outcome(error="Its process died, perhaps out of memory.")


class Task(NamedTuple):
    name: str
    call: Callable[..., Any]  # takes the dataset, if there is one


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
                outcomes[index] = outcome
                for message in outcome.warnings:
                    warn(message, stacklevel=2)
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


def _surviving(tasks: Sequence[Task], handover: Handover) -> Iterator[tuple[int, Outcome]]:
    """joblib gives up when a local worker dies. The first unfinished task is then tried alone."""
    waiting, alone = dict(enumerate(tasks)), False
    while waiting:
        chosen = list(waiting)[: 1 if alone else None]
        calls = [delayed(_numbered)(index, handover, waiting[index].call) for index in chosen]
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


def _numbered(index: int, handover: Handover, call: Callable[..., Any]) -> tuple[int, Outcome]:
    return index, handover.attempt(call)


def _report_failures(outcomes: list[tuple[str, Outcome]], where: str) -> None:
    failed = [(name, outcome) for name, outcome in outcomes if outcome.error]
    if failed:
        lines = "".join(f"\n  {name}: {outcome.error}" for name, outcome in failed)
        error = CbmlibError(
            f"{len(failed)} of {len(outcomes)} runs failed{where}, so this grid is not reported. "
            f"Finished runs are cached.{lines}"
        )
        if trace := next((outcome.trace for _, outcome in failed if outcome.trace), None):
            error.add_note(trace)
        raise error
