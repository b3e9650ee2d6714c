from collections import Counter

import pytest
import torch
from torch import nn

import quantize_tool as qt
from quantize_tool.graph import bundles
from quantize_tool.graph.feeding import Feeder, hold_out
from quantize_tool.support.batches import Batch, TensorRows, spaced_rows

SIZES = [1 + number * 5 % 8 for number in range(60)]


def grouped(sizes):
    """Rows whose one value is their group."""
    groups = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    rows = TensorRows(Batch((groups[:, None].float(),)))
    rows.groups = groups.tolist()
    return rows


@pytest.fixture(scope="module")
def model():
    return qt.convert(nn.Linear(1, 2), (torch.ones(2, 1),))


def contents(batches):
    return [Counter(batch.feed["input"].flatten().int().tolist()) for batch in batches]


def are_whole(counts):
    return all(SIZES[group] == count for group, count in counts.items())


def test_batches_hold_whole_groups_and_each_row_once(model):
    feeder = Feeder(model, grouped(SIZES), 16)
    shuffled = feeder.shuffled(0)
    epochs = [contents(next(shuffled) for _ in range(feeder.batches_per_epoch)) for _ in range(2)]
    for batches in (contents(feeder), *epochs):
        assert all(map(are_whole, batches)) and max(batch.total() for batch in batches) < 32
        assert sum(batches, Counter()) == dict(enumerate(SIZES))
    assert epochs[0] != epochs[1]


def test_a_few_rows_of_large_groups_come_from_many_of_them(model):
    feeder = Feeder(model, grouped([500] * 20), 32)
    assert len(sum(contents(feeder.draw(256, 0)), Counter())) > 8
    assert all(len(batch) == 1 and batch.total() <= 32 for batch in contents(feeder))


def test_whole_groups_are_held_out_and_the_same_ones_at_any_length():
    kept, held = hold_out(grouped(SIZES), 3)
    assert are_whole(Counter(held.groups)) and len(set(held.groups)) == 10
    assert len(kept) + len(held) == sum(SIZES) and not set(kept.groups) & set(held.groups)
    assert set(hold_out(grouped([2] * len(SIZES)), 3)[1].groups) == set(held.groups)
    assert hold_out(grouped([100] * 3), 3)[1] is None


def test_spaced_rows_are_whole_groups():
    rows = spaced_rows(grouped(SIZES), 100)
    assert are_whole(Counter(rows.groups)) and 50 < len(rows) < 120


def test_no_batch_is_empty_however_uneven_the_bundles_are():
    uneven = list(torch.arange(36).split([1, 1, 16, 16, 1, 1]))
    assert [len(batch) for batch in bundles.in_batches(uneven, 6)] == [1, 1, 16, 16, 1, 1]
