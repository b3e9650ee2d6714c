import pytest
import torch
from torch import nn

from quantize_tool.job.example import example_of_shapes, infer_example


class DeclaredBackwards(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.stem = nn.Linear(4 * 62 * 62, 2), nn.Conv2d(3, 4, 3)

    def forward(self, x):
        return self.head(self.stem(x).flatten(1))


@pytest.mark.parametrize(
    ("model", "shape", "dtype"),
    [
        (nn.Linear(7, 2), (7,), torch.float32),
        (nn.Conv2d(3, 8, 7, 2), (3, 224, 224), torch.float32),
        (DeclaredBackwards(), (3, 64, 64), torch.float32),
        (
            nn.Sequential(nn.Conv1d(2, 3, 3), nn.Flatten(), nn.Linear(105, 1)),
            (2, 37),
            torch.float32,
        ),
        (nn.Embedding(5, 2), (32,), torch.int64),
    ],
)
def test_inferred_inputs(model, shape, dtype):
    example = infer_example(model)
    assert (example.shape[1:], example.dtype) == (shape, dtype)


def test_a_shape_without_a_type_becomes_integers_for_an_embedding():
    assert example_of_shapes(nn.Embedding(5, 2), ["1,9"])[0].dtype == torch.int64
