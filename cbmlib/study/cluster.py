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
    """Give the block a Dask client of the scheduler at this address, or say why there is none."""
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
    """Send joblib's calls to the cluster until the block ends.

    `if_killed` gets the arguments of a call that Dask gave up on, and answers in its place.
    """
    with connected(scheduler) as client:
        if not client.nthreads():
            print(f"Waiting for a worker to join {scheduler}.", file=sys.stderr, flush=True)
        with parallel_config(_Backend(client, if_killed), n_jobs=-1):
            yield


class _Backend(ParallelBackendBase):
    """A joblib backend that submits every call to a Dask client.

    joblib's own waits for ever on a call that has killed its workers. With a single worker, it also
    computes in this process. A `batch` is joblib's callable for several calls, whose `items` are
    each one's function, arguments and keywords. `if_killed` is as in `on_cluster`.
    """

    supports_retrieve_callback = True

    def __init__(self, client: Any, if_killed: Callable[..., Any]) -> None:
        super().__init__(nesting_level=0)
        self.client = client
        self.if_killed = if_killed

    def effective_n_jobs(self, n_jobs: int) -> int:
        return 2  # any number but 1: all calls go to the scheduler at once

    def submit(self, batch: Any, callback: Callable[[Any], None]) -> Any:
        """Send a batch of calls. `callback` gets its future and the batch when it has ended."""
        future = self.client.submit(batch, key=f"cbmlib-{uuid.uuid4().hex}")
        future.add_done_callback(lambda done: callback((done, batch)))
        return future

    def retrieve_result_callback(self, finished: tuple[Any, Any]) -> list[Any]:
        """Return the values of a batch that has ended, from what `submit` gave its callback."""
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
