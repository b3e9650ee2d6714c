from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from quantize_tool.inputs import LoadedModel, Split
from quantize_tool.job.opening import open_job
from quantize_tool.job.sources import Sources
from quantize_tool.support.batches import in_order
from quantize_tool.support.listener import Listener
from tests.conversion_checks import Net

STREAM = """
import torch
class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(torch.ones(20, 4))
"""


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def first_batches(data, model=None, **flags):
    loaded = LoadedModel((model or nn.Sequential(nn.Linear(4, 3))).eval())
    job = open_job(Sources("model", data=data, **flags), loaded, Listener())
    return [next(in_order(job.rows(role), 100)) for role in data]


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ({"train": 5, "val": 6, "test": 7}, [5, 6, 7]),
        ({"train": 5, "val": 6}, [5, 6, 6]),
    ],
)
def test_each_flag_takes_its_own_part_of_one_source(rows, expected):
    np.savez("set.npz", **{f"x_{name}": np.ones((n, 4), "f") for name, n in rows.items()})
    data = dict.fromkeys([Split.TRAINING, Split.VALIDATION, Split.EVALUATION], "set.npz")
    assert list(map(len, first_batches(data))) == expected


def test_a_stream_is_batched_as_asked():
    Path("stream.py").write_text(STREAM)
    assert len(first_batches({Split.TRAINING: "stream.py:Stream"}, batch_size=7)[0]) == 7


def test_a_table_has_no_label_if_the_model_takes_every_column():
    Path("rows.csv").write_text("a,b,c,d\n1,2,3,0\n4,5,6,1\n")
    (batch,) = first_batches({Split.TRAINING: "rows.csv"})
    assert batch.labels is None and batch.args[0].tolist() == [[1, 2, 3, 0], [4, 5, 6, 1]]


def test_labels_are_for_the_first_float_output():
    model = Net(lambda m, x: (m.head(x).argmax(1), m.head(x)), head=nn.Linear(4, 3))
    torch.save((torch.ones(3, 4), torch.tensor([2, 0, 1])), "rows.pt")
    (batch,) = first_batches({Split.TRAINING: "rows.pt"}, model)
    torch.testing.assert_close(batch.labels, torch.tensor([2, 0, 1]))
