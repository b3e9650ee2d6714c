"""The choice of a device, with PyTorch's answers about the hardware made up."""

import pytest
import torch

from quantize_tool import InputError
from quantize_tool.training.distributed import choose_device


@pytest.fixture
def machine(monkeypatch):
    def describe(gpus=0, mps=False, processes=1):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
        for name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE"):
            monkeypatch.setenv(name, str(processes))
        monkeypatch.setenv("LOCAL_RANK", str(processes - 1))

    return describe


def test_each_process_needs_a_gpu_of_its_own(machine):
    machine(gpus=4, processes=4)
    assert choose_device("auto") == torch.device("cuda:3")
    machine(gpus=1, processes=4)
    with pytest.raises(InputError, match=r"4 processes .* finds 1"):
        choose_device("auto")


def test_several_processes_on_a_mac_use_its_cpu(machine):
    machine(mps=True)
    assert choose_device("auto").type == "mps"
    machine(mps=True, processes=2)
    assert choose_device("auto").type == "cpu"
    with pytest.raises(InputError, match="cannot train on mps"):
        choose_device("mps")
