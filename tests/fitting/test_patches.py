import pytest
import torch
import torch.nn.functional as F

from quantize_tool.fitting.patches import patches


@pytest.mark.parametrize(
    "named",
    [
        {"stride": [2, 1], "padding": [1, 0], "dilation": [1, 2], "groups": 2},
        {"stride": [1], "padding": "same", "dilation": [1], "groups": 1},
    ],
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_patches_times_weights_are_the_convolution(named):
    x, weight = torch.randn(2, 4, 7, 6), torch.randn(6, 4 // named["groups"], 3, 2)
    rows = patches(x, weight.shape, named, most=10**6)
    found = rows @ weight.reshape(named["groups"], -1, rows.shape[2]).transpose(1, 2)
    expected = F.conv2d(x, weight, None, **named).transpose(0, 1).flatten(1)
    torch.testing.assert_close(
        found.transpose(1, 2).flatten(0, 1).sort().values, expected.sort().values
    )
