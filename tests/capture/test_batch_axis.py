import pytest
import torch
from torch import nn

import quantize_tool as qt
from quantize_tool.capture.batch_axis import find_batch_axes
from tests.conversion_checks import Net, check_conversion, file_outputs, free_axes


@pytest.mark.slow
def test_sequence_first_model_with_a_batch_of_one(path):
    def forward(m, x, state):
        x = m.gru(x, state)[0]
        return m.head(m.attention(x, x, x)[0][-1])

    model = Net(
        forward, gru=nn.GRU(5, 8), attention=nn.MultiheadAttention(8, 2), head=nn.Linear(8, 3)
    )
    converted = check_conversion(model, (torch.randn(6, 1, 5), torch.randn(1, 1, 8)), path)
    assert free_axes(path) == [[0, 1], [1]]
    assert converted(torch.randn(9, 4, 5), torch.randn(1, 4, 8)).shape == (4, 3)


@pytest.mark.parametrize(
    ("function", "shapes", "expected"),
    [
        (lambda x: x.cumsum(1), {"x": (4, 4, 4)}, {"x": 0}),
        (lambda x: x.cumsum(0), {"x": (4, 4, 4)}, {"x": 1}),
        (lambda x: x.sum(), {"x": (4, 4)}, {"x": 0}),
        (lambda x, mask: x @ mask, {"x": (4, 4), "mask": (4, 4)}, {"x": 0}),
        (lambda mask, x: x @ mask.view(4, 4), {"mask": (4, 4), "x": (3, 4)}, {"x": 0}),
        (lambda x, h: x + h[1], {"x": (2, 5), "h": (2, 2, 5)}, {"x": 0, "h": 1}),
        (lambda x, t: x * t[:, None], {"x": (1, 5), "t": (1,)}, {"x": 0, "t": 0}),
    ],
)
def test_the_axis_of_independent_rows_is_the_batch(function, shapes, expected):
    feed = {name: torch.randn(shape) for name, shape in shapes.items()}
    assert find_batch_axes(feed, lambda feed: [function(**feed)])[0] == expected


@pytest.mark.parametrize("side", [2, 5])
def test_a_side_that_equals_the_batch_stays_apart_from_it(side, path):
    model = Net(lambda m, mask, x: m.conv(x * mask), conv=nn.Conv2d(1, 4, 3, padding=1)).eval()
    example = torch.rand(side, side), torch.randn(side, 1, side, side)
    qt.export(converted := qt.convert(model, example), example, path)
    other = torch.rand(6, 7), torch.randn(3, 1, 6, 7)
    torch.testing.assert_close(file_outputs(path, other)[0], converted(*other))


class Messages(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(3, 8), nn.Linear(8, 2)

    def forward(self, nodes, edges):
        hidden = self.a(nodes)
        return self.b(hidden.index_add(0, edges[1], hidden[edges[0]]))


@pytest.mark.slow
def test_nodes_and_edges_both_vary(path):
    def graph(nodes, edges):
        return torch.randn(nodes, 3), torch.randint(nodes, (2, edges))

    model, other = Messages().eval(), graph(17, 9)
    graphs = [graph(20 + more, 30 + more) for more in range(4)]
    qt.quantize(model, graphs, "int8", plain_rounding=True, output=path)
    torch.testing.assert_close(file_outputs(path, other)[0], model(*other), atol=0.05, rtol=0)


def test_grey_images_for_a_model_that_adds_their_channel(path):
    model = nn.Sequential(nn.Unflatten(1, (1, -1)), nn.Conv2d(1, 4, 3)).eval()
    result = qt.quantize(model, torch.randn(16, 8, 8), "int8", plain_rounding=True, output=path)
    assert len(result.validation.input_shapes["input"]) == 3
