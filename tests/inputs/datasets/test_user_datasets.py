from pathlib import Path

import pytest
import torch

from quantize_tool.support.batches import Rows, in_order
from quantize_tool.support.errors import InputError

CODE = """
import torch
from torch.utils.data import *

X, Y = torch.arange(12.0, dtype=torch.float64).view(6, 2), torch.arange(6, dtype=torch.int32)
dataset = TensorDataset(X, Y)

def loader():
    return DataLoader(dataset, batch_size=4, shuffle=True, drop_last=True)

class Stream(IterableDataset):
    def __iter__(self):
        return zip(X.numpy(), range(6))

class Noisy(Dataset):
    def __len__(self):
        return 6

    def __getitem__(self, index):
        return X[index] + torch.rand(2)

records = [{"x": x, "label": y, "file": "a.png"} for x, y in dataset]
part = DataLoader(dataset, sampler=SubsetRandomSampler([4, 1]))
head = DataLoader(dataset, sampler=RandomSampler(range(3)))
weighted = DataLoader(dataset, sampler=WeightedRandomSampler([1, 0, 0, 2, 0, 1], 2))
doubled = DataLoader(dataset, collate_fn=lambda rows: 2 * default_collate(rows)[0])
pairs = [((x, -x), y) for x, y in dataset]
pixels = TensorDataset(torch.full((2, 5, 6, 3), 51, dtype=torch.uint8))
ragged = [torch.ones(1), torch.ones(2)]
holes = TensorDataset(X.where(X != 10, torch.nan))
empty, once, number = [], (row for row in dataset), 3
"""
X = torch.arange(12.0).view(6, 2)


@pytest.fixture(autouse=True)
def user_file(in_empty_folder):
    Path("mine.py").write_text(CODE)


@pytest.mark.parametrize("name", ["dataset", "loader", "records", "Stream"])
def test_every_kind_gives_the_same_rows_again_and_again(data_from, name):
    data = data_from(f"mine.py:{name}").data
    assert isinstance(data, Rows) == (name != "Stream")
    assert not getattr(data, "repeatable", False)
    for _ in range(2):
        (batch,) = in_order(data, 64)
        torch.testing.assert_close((batch.args[0], batch.labels), (X, torch.arange(6)))


def test_a_loaders_sampler_and_collate_function_are_kept(batch_from):
    assert batch_from("mine.py:part").labels.tolist() == [1, 4]
    assert batch_from("mine.py:head").labels.tolist() == [0, 1, 2]
    assert batch_from("mine.py:weighted").labels.tolist() == [0, 3, 5]
    assert torch.equal(batch_from("mine.py:doubled").args[0], 2 * X)


def test_several_inputs(batch_from):
    batch = batch_from("mine.py:pairs", input_names=("left", "right"), required_inputs=2)
    torch.testing.assert_close(batch.kwargs, {"left": X, "right": -X})


def test_raw_pixels_are_converted_and_announced_once(batch_from, notices):
    (images,) = batch_from("mine.py:pixels", channels=3).args
    torch.testing.assert_close(images, torch.full((2, 3, 5, 6), 0.2))
    assert sum("0..255" in notice for notice in notices) == 1


def test_augmentation_changes_neither_the_fingerprint_nor_the_random_state(data_from):
    first = data_from("mine.py:Noisy").fingerprint
    torch.rand(1)
    state = torch.get_rng_state()
    assert data_from("mine.py:Noisy").fingerprint == first
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("ragged", "of one shape"),
        ("holes", "NaN.*row 5"),
        ("empty", "no rows"),
        ("once", "type generator"),
        ("number", "int\\. Name a Dataset"),
        ("DataLoader", "without arguments"),
    ],
)
def test_bad_datasets(data_from, name, message):
    with pytest.raises(InputError, match=message):
        data_from(f"mine.py:{name}")
