"""A Dask cluster as joblib's backend. Dask is an extra, so it is imported only when asked for."""

import sys
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from typing import Any

from joblib import ParallelBackendBase, parallel_config

from cbmlib.errors import CbmlibError

CONNECT_SECONDS = 10


@contextmanager
def connected(scheduler: str) -> Iterator[Any]:
    try:
        from distributed import Client
    except ImportError as error:
        raise CbmlibError(
            "A scheduler needs Dask. Install cbmlib's `distributed` extra, or run "
            "`pip install distributed`."
        ) from error
    try:
        client = Client(scheduler, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError, AssertionError) as error:
        raise CbmlibError(
            f"No Dask scheduler answers at {scheduler}. Give the address that `dask scheduler` "
            "prints, such as tcp://HOST:8786."
        ) from error
    with client:
        yield client


@contextmanager
def on_cluster(scheduler: str, if_killed: Callable[..., Any]) -> Iterator[None]:
    """`if_killed` gets the arguments of a call that Dask gave up on, and answers in its place."""
    with connected(scheduler) as client:
        if not client.nthreads():
            print(f"Waiting for a worker to join {scheduler}.", file=sys.stderr, flush=True)
        with parallel_config(_Backend(client, if_killed), n_jobs=-1):
            yield


class _Backend(ParallelBackendBase):
    """joblib's own Dask backend waits for ever on a call that has killed its workers.

    With a single worker, it also computes in this process.
    """

    supports_retrieve_callback = True

    def __init__(self, client: Any, if_killed: Callable[..., Any]) -> None:
        super().__init__(nesting_level=0)
        self.client, self.if_killed = client, if_killed

    def effective_n_jobs(self, n_jobs: int) -> int:
        return 2  # any number but 1: all calls go to the scheduler at once

    def submit(self, batch: Any, callback: Callable[[Any], None]) -> Any:
        future = self.client.submit(batch, key=f"cbmlib-{uuid.uuid4().hex}")
        future.add_done_callback(lambda done: callback((done, batch)))
        return future

    def retrieve_result_callback(self, finished: tuple[Any, Any]) -> list[Any]:
        from distributed import KilledWorker

        future, batch = finished
        try:
            return future.result()
        except KilledWorker:
            return [self.if_killed(*arguments) for _, arguments, _ in batch.items]
        except CancelledError as error:
            raise CbmlibError(
                "The scheduler was lost. Start it again and repeat the command: finished runs "
                "are cached."
            ) from error
