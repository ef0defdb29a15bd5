import sys
from unittest.mock import patch

import numpy as np
import pytest
import torch

from cbmlib.data import ConceptData, Split
from cbmlib.models import RECIPES

torch.set_num_threads(1)  # the models here are too small to gain from more


@pytest.fixture(scope="session")
def easy():
    """Three concepts that are plain to see, and a label that is the first two in binary."""
    rng = np.random.default_rng(0)

    def draw(rows):
        c = rng.random((rows, 3)) < 0.5
        x = np.hstack([2 * c - 1, np.zeros((rows, 2))]) + rng.normal(0, 0.2, (rows, 5))
        return Split(x, c, 2 * c[:, 0] + c[:, 1])

    splits = {"train": draw(400), "val": draw(80), "test": draw(120)}
    return ConceptData("easy", splits, ["a", "b", "c"], ["00", "01", "10", "11"])


@pytest.fixture
def recipes():
    """`RECIPES`, which is put back as it was after the test."""
    with patch.dict(RECIPES):
        yield RECIPES


@pytest.fixture
def cache(monkeypatch, tmp_path):
    """An empty cache folder."""
    monkeypatch.setenv("CBMLIB_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def brief_audits(monkeypatch, cache):
    """Stop the leakage estimator's networks early, for tests that do not need them to learn.

    The cache is the test's own, so that no other test reads such an estimate.
    """
    monkeypatch.setattr("cbmlib.measures.networks.MAX_CHECKS", 1)


@pytest.fixture
def no_anchors(monkeypatch):
    """Make `train` fit no anchor, for tests that train many models and ask no what-if."""
    monkeypatch.setattr("cbmlib.training.trainer.anchor_for", lambda *_: None)


@pytest.fixture
def brief_solvers(monkeypatch, cache):
    """Stop a PCBM's SVMs and a Beyond CBM's edits early, for tests that need no converged ones."""
    monkeypatch.setattr("cbmlib.models.pcbm.SVM_STEPS", 20)
    monkeypatch.setattr("cbmlib.models.beyond_cbm.EDIT_STEPS", 5)


@pytest.fixture(scope="session")
def serial_table(tmp_path_factory):
    """The small grid's table, from one undisturbed process."""
    import grids  # here, like the command below, so that a bare host can run the CUDA tests

    with pytest.MonkeyPatch.context() as patched:
        patched.setenv("CBMLIB_CACHE", str(tmp_path_factory.mktemp("serial")))
        return grids.table(jobs=1)


@pytest.fixture
def cli(monkeypatch, capsys):
    """Run the command. Returns what it exits with (0 or a message) and what it printed."""
    from cbmlib.cli import main

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["cbmlib", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code, capsys.readouterr()

    return run
