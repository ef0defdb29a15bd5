"""A small grid for tests that interrupt it, and tasks for other processes to import.

As a script, it prints the grid's table.
"""

import os
import signal
import sys
import time
from pathlib import Path

import torch

from cbmlib.interventions import Expert
from cbmlib.scales import scale_of
from cbmlib.study import Study, variant

BRIEF = {"epochs": 3, "dropout": 0.1}
MODELS = [
    variant("cem", **BRIEF),
    variant("static-cem-bl", hidden=(300, 300), **BRIEF),  # the one whose file is large
    variant("pcbm", linear_units=8, **BRIEF),
]
SEEDS = 4
TRAININGS = SEEDS * (len(MODELS) + 1)  # a PCBM trains a black box first
ENVIRONMENT = {"PYTHONPATH": str(Path(__file__).parent), "OMP_NUM_THREADS": "1"}


def table(**workers):
    scale = scale_of("quick", max_rows=1000)
    study = Study("grid", scale=scale, seeds=SEEDS, device="cpu", **workers)
    results = study.run(scale.read("dot"), MODELS, experts=[Expert()])
    return results.table().to_csv(index=False)  # every digit


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)


def entries(cache, kind="models"):
    return sorted((cache / kind).glob("[!.]*.safetensors"))


def note_or_die(path):
    if path.name == "fatal":
        os.kill(os.getpid(), signal.SIGKILL)
    path.touch()


def process_and_threads():
    return os.getpid(), torch.get_num_threads()


if __name__ == "__main__":
    print(table(jobs=int(sys.argv[1])), end="")
