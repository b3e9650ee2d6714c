import pytest
import torch
import torch.distributed as dist

from quantize_tool import InputError
from quantize_tool.run import distributed
from quantize_tool.run.distributed import choose_device


@pytest.fixture
def machine(monkeypatch):
    """Makes up PyTorch's answers about the hardware."""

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


def test_a_group_does_not_meet_the_keys_of_an_earlier_one(machine, monkeypatch):
    machine(processes=2)
    shared, stores = dist.HashStore(), []
    monkeypatch.setattr(distributed, "_rendezvous", lambda: (shared, 0, 2))
    monkeypatch.setattr(dist, "init_process_group", lambda _, store, **__: stores.append(store))
    monkeypatch.setattr(dist, "destroy_process_group", lambda: None)
    for _ in range(2):
        with distributed.process_group(torch.device("cpu")):
            assert not stores[-1].check(["address"])
            stores[-1].set("address", "taken")
    assert not shared.check(["address"])
