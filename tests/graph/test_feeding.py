import pytest
import torch
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, TensorDataset

import quantize_tool as qt
from quantize_tool.capture.sequence_first import as_model_takes
from quantize_tool.graph import feeding
from quantize_tool.graph.feeding import Feeder
from quantize_tool.run import distributed
from quantize_tool.support.batches import Batch, TensorRows
from tests.conversion_checks import Net

ROWS = TensorDataset(torch.arange(24.0)[:, None])


def numbers(samples):
    return [int(row) for sample in samples for row in sample.feed["input"]]


@pytest.mark.parametrize("nested", [False, True])
def test_a_sharded_loader_is_not_sharded_again(nested, monkeypatch):
    model, epochs, drawn = qt.convert(nn.Linear(1, 2), ROWS[:2]), [[], []], []
    monkeypatch.setattr(distributed, "world_size", lambda: 2)
    for rank in range(2):
        monkeypatch.setattr(distributed, "rank", lambda rank=rank: rank)
        sampler = DistributedSampler(ROWS, 2, rank)
        batches = {"batch_sampler": BatchSampler(sampler, 4, False)}
        loader = DataLoader(ROWS, **batches if nested else {"batch_size": 4, "sampler": sampler})
        feeder = Feeder(model, loader, 4)
        assert (feeder.batches_per_epoch, feeder.row_count) == (3, 24)
        assert sorted(numbers(feeder)) == list(range(24))
        samples = feeder.shuffled(seed=0)
        for epoch in epochs:
            epoch += numbers(next(samples) for _ in range(3))
        drawn.append(numbers(feeder.draw(8, seed=0)))
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(24)) and epochs[0] != epochs[1]
    assert drawn[0] == drawn[1]


def test_a_share_for_other_processes_than_there_are_is_replaced_by_all_rows():
    loader = DataLoader(ROWS, 4, sampler=DistributedSampler(ROWS, 3, 0))
    feeder = Feeder(qt.convert(nn.Linear(1, 2), ROWS[:2]), loader, 4)
    samples = feeder.shuffled(seed=0)
    assert sorted(numbers(next(samples) for _ in range(6))) == list(range(24))


def test_rows_and_labels_are_moved_to_a_sequence_first_models_batch_axis():
    def forward(m, x, padding):
        return m.attention(x, x + m.positions, x, key_padding_mask=padding)[0]

    model = Net(forward, attention=nn.MultiheadAttention(4, 2), positions=torch.randn(6, 1, 4))
    rows = Batch((torch.randn(6, 6, 4), torch.zeros(6, 6)), {}, torch.randint(4, (6, 6)))
    converted = qt.convert(model, as_model_takes(model, rows))
    sample = Feeder(converted, TensorRows(rows), 6).first
    assert torch.equal(sample.feed["args_0"], rows.args[0].transpose(0, 1))
    assert converted.quantization.interface.batch_axes == {"args_0": 1, "args_1": 0}
    assert torch.equal(sample.labels, rows.labels.T)


def test_an_apple_gpu_gets_no_float64(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, *_, **__: tensor)
    labels = torch.zeros(2, dtype=torch.float64)
    assert feeding.on_device(labels, torch.device("mps")).dtype == torch.float32
    assert feeding.on_device(labels, torch.device("cpu")).dtype == torch.float64
