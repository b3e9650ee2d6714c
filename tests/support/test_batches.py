import pytest
import torch

from quantize_tool import InputError
from quantize_tool.support.batches import as_batch

A, B, Y = torch.zeros(2), torch.ones(2), torch.arange(2)


@pytest.mark.parametrize(
    ("item", "inputs", "expected"),
    [
        (A, 1, ((A,), {}, None)),
        ([A, Y], 1, ((A,), {}, Y)),
        ([A, B], 2, ((A, B), {}, None)),
        ([A, B, Y], 2, ((A, B), {}, Y)),
        ([(A, B), Y], 2, ((A, B), {}, Y)),
        ({"ids": A, "labels": Y}, 1, ((), {"ids": A}, Y)),
        ([{"ids": A}, Y], 1, ((), {"ids": A}, Y)),
    ],
)
def test_usual_loader_items(item, inputs, expected):
    batch = as_batch(item, inputs)
    assert (batch.args, batch.kwargs, batch.labels) == expected


@pytest.mark.parametrize("item", ["text", [A, B, Y], [], {"text": ["a"]}])
def test_other_items_are_explained(item):
    with pytest.raises(InputError, match="Yield a tensor"):
        as_batch(item)
