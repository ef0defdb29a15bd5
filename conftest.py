"""Keeps tests, and the notebooks that nbval runs, away from the user's data, cache and outputs."""

import os
import tempfile

import pytest


def pytest_configure(config):
    scratch = tempfile.TemporaryDirectory(prefix="cbmlib-tests-")
    config.add_cleanup(scratch.cleanup)
    for name in ("DATA", "CACHE", "OUT"):
        os.environ[f"CBMLIB_{name}"] = f"{scratch.name}/{name.lower()}"
    for name in ("JOBS", "SCALE", "SCHEDULER", "PRECISION"):
        os.environ.pop(f"CBMLIB_{name}", None)
    os.environ["HF_HUB_OFFLINE"] = "1"
    if hasattr(config, "workerinput"):  # pytest-xdist fills the cores already
        os.environ["LOKY_MAX_CPU_COUNT"] = os.environ["OMP_NUM_THREADS"] = "1"


@pytest.fixture(autouse=True)
def _doctests_run_in_a_temporary_folder(request):
    if isinstance(request.node, pytest.DoctestItem):
        request.getfixturevalue("monkeypatch").chdir(request.getfixturevalue("tmp_path"))
