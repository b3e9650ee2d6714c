import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from quantize_tool import inputs
from quantize_tool.support.batches import Batch, in_order
from quantize_tool.support.errors import InputError

X, Y = torch.arange(12.0).view(6, 2), torch.tensor([0, 1] * 3)
DATASET = TensorDataset(X, Y)


def read(value, **options):
    return inputs.data_from(value, inputs.DataOptions(**options), print)


@pytest.mark.parametrize(
    "value",
    [
        (X, Y),
        {"x": X.numpy().astype(np.float64), "label": Y.numpy()},
        DATASET,
        DataLoader(DATASET, batch_size=4, shuffle=True),
        DataLoader(DATASET, sampler=DistributedSampler(DATASET, num_replicas=2, rank=1)),
        [(X[:4], Y[:4]), Batch((X[4:],), {}, Y[4:])],
    ],
)
def test_every_form_gives_the_same_rows(value):
    batches = list(in_order(read(value).data, 4))
    assert torch.equal(torch.cat([batch.args[0] for batch in batches]), X)
    assert torch.equal(torch.cat([batch.labels for batch in batches]), Y)


def test_the_fingerprint_follows_the_values():
    assert read(X).fingerprint == read(X.clone()).fingerprint != read(X + 1).fingerprint


def test_a_list_of_texts(tokenizer):
    rows = read(["good film", " ", "bad"], tokenizer=tokenizer).data
    assert rows.take([0, 1]).kwargs["input_ids"].tolist() == [[2, 4], [3, 0]]
    with pytest.raises(InputError, match="no tokenizer"):
        read(["good film"])


def test_a_generator_is_refused():
    with pytest.raises(InputError, match="only once"):
        read(iter([X]))
