"""Which device `auto` takes on machines that these tests imitate, and what it says of that."""

import warnings

import pytest
import torch

from cbmlib.device import choose_device, describe_choice, seeded
from cbmlib.errors import CbmlibError, Note


@pytest.fixture
def machine(monkeypatch):
    def imitate(cards=0, starts=False, capability=(9, 0), mps=False):
        monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: cards)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: starts)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "A Card")
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_100", "compute_120"])

    return imitate


def test_a_working_card_is_taken_and_named(machine):
    machine(cards=1, starts=True)
    assert choose_device() == torch.device("cuda")
    assert describe_choice() == "Running on cuda (A Card)."


@pytest.mark.parametrize(
    ("state", "cause"),
    [({"starts": False}, "driver"), ({"starts": True, "capability": (6, 1)}, "sm_61, is too old")],
)
def test_a_card_that_cannot_be_used_is_never_passed_over_in_silence(machine, state, cause):
    machine(cards=1, **state)
    with pytest.warns(Note, match=cause):
        assert choose_device() == torch.device("cpu")
    assert describe_choice().startswith("Running on cpu.") and cause in describe_choice()


def test_without_a_card_the_cpu_is_taken_quietly_and_cuda_is_refused(machine):
    machine()
    with warnings.catch_warnings(action="error"):
        assert choose_device() == torch.device("cpu")
    with pytest.raises(CbmlibError, match="no NVIDIA card"):
        choose_device("cuda")


def test_apples_gpu_is_taken_only_by_name(machine):
    machine(mps=True)
    assert choose_device() == torch.device("cpu") and "device mps" in describe_choice()
    assert choose_device("mps") == torch.device("mps")


def test_cudnn_is_repeatable_in_training_and_the_callers_choice_comes_back(monkeypatch):
    cudnn = torch.backends.cudnn
    monkeypatch.setattr(cudnn, "benchmark", True)
    with seeded(0, torch.device("cpu")):
        assert cudnn.deterministic and not cudnn.benchmark
    assert cudnn.benchmark and not cudnn.deterministic
