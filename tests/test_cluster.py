"""Grids on a real Dask scheduler, and real worker processes, on the loopback address."""

import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import dask
import grids
import pytest
import torch
from distributed import Client, LocalCluster
from grids import entries, wait_until

from cbmlib import CbmlibError
from cbmlib.study import Study, cluster
from cbmlib.study.workers import Task, Workers, handed_over, packed

pytestmark = pytest.mark.slow


@contextmanager
def dask_cluster(count, folder):
    """The scheduler, a client, and the workers, which are not told where the cache is."""
    environment = os.environ | grids.ENVIRONMENT | {"CBMLIB_CACHE": str(folder / "elsewhere")}
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "scheduler_port": 0}
    with (
        LocalCluster(n_workers=0, **loopback) as local,
        Client(local, set_as_default=False) as client,
    ):
        command = [sys.executable, "-m", "dask", "worker", local.scheduler_address, "--no-nanny"]
        command += ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        command += ["--nthreads", "1", "--local-directory", folder]
        workers = [subprocess.Popen(command, env=environment) for _ in range(count)]
        try:
            client.wait_for_workers(count, timeout=120)
            yield local, client, workers
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()


def test_a_task_that_kills_its_workers_is_named_and_costs_no_other(cache, tmp_path):
    tasks = [
        Task(name, partial(grids.note_or_die, tmp_path / name)) for name in ("fatal", "a", "b")
    ]
    with (
        dask.config.set({"distributed.scheduler.allowed-failures": 1}),
        dask_cluster(3, tmp_path) as (local, _, _),
        pytest.raises(CbmlibError, match=r"(?s)fatal: Its process died"),
    ):
        Workers(scheduler=local.scheduler_address).finish(tasks, "test")
    assert (tmp_path / "a").exists() and (tmp_path / "b").exists()


def test_a_grid_outlives_a_worker_and_a_lost_scheduler_is_named(
    cache, serial_table, easy, tmp_path
):
    """One cluster goes through both losses, since each worker takes seconds to start."""
    # On closing, the cluster calls its lost scheduler until this time is up.
    impatient = dask.config.set({"distributed.comm.timeouts.connect": "5s"})
    with (
        impatient,
        dask_cluster(2, tmp_path) as (local, client, workers),
        ThreadPoolExecutor(1) as pool,
    ):
        address = local.scheduler_address
        table = pool.submit(grids.table, scheduler=address)
        wait_until(lambda: len(entries(cache)) >= 2 or table.done())
        assert all(client.processing().values())  # both are at work
        workers[0].kill()
        assert len(entries(cache)) < grids.TRAININGS
        assert table.result(timeout=300) == serial_table
        assert not (tmp_path / "elsewhere").exists()

        remote = Workers(scheduler=address)
        assert remote.finish([Task("", os.getpid)], "test") == [workers[1].pid]
        if not torch.cuda.is_available():  # it is the workers that need the GPU
            with pytest.raises(CbmlibError, match=r"cem on easy, seed 0: .* no device 'cuda'"):
                Study("test", seeds=1, device="cuda", scheduler=address).run(easy, ["cem"])

        endless = Task("", partial(wait_until, bool))
        waiting = pool.submit(remote.finish, [endless], "test")
        wait_until(lambda: any(client.processing().values()))
        local.sync(local.scheduler.close)
        with pytest.raises(CbmlibError, match="was lost"):
            waiting.result(timeout=120)


def test_a_worker_without_the_cache_or_with_other_code_says_so(cache, tmp_path):
    with handed_over(None) as handover:
        assert handover.attempt(packed(lambda: 3)).value == 3
        with pytest.raises(CbmlibError, match="Set CBMLIB_CACHE to a folder that every machine"):
            replace(handover, file=tmp_path / "unshared").attempt(packed(print))
        with pytest.raises(CbmlibError, match="other code or package versions"):
            replace(handover, software="older").attempt(packed(print))


def test_a_silent_address_or_a_missing_extra_fails_before_any_notebook(cli, monkeypatch):
    monkeypatch.setattr(cluster, "CONNECT_SECONDS", 1)
    with socket.socket() as reserved:  # ours, and not listening
        reserved.bind(("127.0.0.1", 0))
        command = ("reproduce", "01", "--scheduler", f"tcp://127.0.0.1:{reserved.getsockname()[1]}")
        code, printed = cli(*command)
        assert "No Dask scheduler answers" in code and "[1/" not in printed.err
        monkeypatch.setitem(sys.modules, "distributed", None)
        assert "`distributed` extra" in cli(*command)[0]
