import pytest
import torch

import quantize_tool as qt
from quantize_tool.support.seeding import own_randomness, seed_torch
from tests.conversion_checks import mlp


@pytest.fixture
def read_gpus(monkeypatch):
    """A machine with four GPUs, and those whose generators were read."""
    read = []
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.setattr(torch.cuda, "get_rng_state", read.append)
    monkeypatch.setattr(torch.cuda, "set_rng_state", lambda *_: None)
    return read


def test_work_on_the_cpu_leaves_the_gpus_alone(read_gpus):
    model, x = mlp(), torch.randn(8, 4)
    with own_randomness(0):
        qt.convert(model, (x,))
        qt.check_gradients(torch.tanh, x)
    assert read_gpus == []


def test_only_a_gpu_in_use_is_seeded_and_restored(read_gpus, monkeypatch):
    generators = [torch.Generator().manual_seed(1) for _ in range(4)]
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda index: 512 * (index == 2))
    monkeypatch.setattr(torch.cuda, "default_generators", generators)
    with own_randomness(0):
        seed_torch(7)
    assert read_gpus == [2]
    assert [generator.initial_seed() for generator in generators] == [1, 1, 7, 1]
