"""How the commands' time grows with ten times the concepts. The reference is the smaller table."""

import io
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd

from cbmlib.cli import app
from cbmlib.tables.columns import MAX_CONCEPTS

from .generated import normal
from .timing import Row, compared, in_turn

SPLITS = ["train"] * 150 + ["val"] * 50 + ["test"] * 100
CLASSES = 4
FEATURES = 32
TRAINING = (
    "--model=chain-cbm --setting=epochs=2 --label=label --concepts=c* --features=x* --split=split"
)


def tenfold() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as scratch, patch.dict(os.environ, CBMLIB_JOBS="1"):
        sizes = {"imports": 2, "large": MAX_CONCEPTS, "small": MAX_CONCEPTS // 10}
        folders = {size: _with_tables(Path(scratch, size), count) for size, count in sizes.items()}
        for command, task in {_train: "with its default audit", _predict: "of 100 rows"}.items():
            calls = {size: partial(command, folder) for size, folder in folders.items()}
            times = in_turn(calls, rounds=1, clock=time.process_time)
            name = command.__name__.removeprefix("_")
            note = (
                f"{sizes['large']:,} concepts against {sizes['small']}, in processor time: cbmlib "
                f"{name} {task}. ChainCBM, 2 epochs, {len(SPLITS)} rows in all"
            )
            case = f"{name}-tenfold-concepts"
            yield compared(case, times["large"], times["small"], "s", target=1 / 15, note=note)


def _with_tables(folder: Path, concepts: int) -> Path:
    """Make a folder with a table and its test rows. The label needs two concepts and a feature."""
    x = normal(len(SPLITS), FEATURES)
    c = x[:, 1:] @ normal(concepts, FEATURES - 1, seed=1).T > 0
    label = (2 * c[:, 0] + c[:, 1] + (x[:, 0] > 0)) % CLASSES
    table = pd.DataFrame(x).add_prefix("x").join(pd.DataFrame(c.astype(np.int8)).add_prefix("c"))
    table = table.assign(label=label, split=SPLITS)
    folder.mkdir()
    table.to_csv(folder / "all.csv", index=False)
    table[table["split"] == "test"].to_csv(folder / "test.csv", index=False)
    return folder


def _train(folder: Path) -> None:
    _run("train", folder / "all.csv", *TRAINING.split(), "--out", folder / "model")


def _predict(folder: Path) -> None:
    _run("predict", folder / "model", folder / "test.csv", "--out", folder / "predictions.csv")


def _run(*arguments: str | Path) -> None:
    """Run a command on the processor, in this process, and drop what it prints."""
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        app([*map(str, arguments), "--device=cpu"], standalone_mode=False)
