import pytest
import torch
import torch.nn.functional as F

from quantize_tool.fitting.error_weights import ErrorWeights
from quantize_tool.fitting.patches import Sampler

PLAIN = {"stride": [2, 1], "padding": [1, 0], "dilation": [1, 2], "groups": 2}
SAME = {"stride": [1], "padding": "same", "dilation": [1], "groups": 1}
TRANSPOSED = PLAIN | {"groups": 1, "output_padding": [1, 0]}


def smooth_gradients(shape):
    weights = ErrorWeights()
    weights.add(torch.randn(64, *shape, 3) + 2 * torch.randn(64, 1, 1, 3))
    return weights


@pytest.mark.parametrize("named", [PLAIN, SAME, TRANSPOSED])
@pytest.mark.parametrize(("most", "weighted"), [(10**6, False), (12, False), (12, True)])
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_patches_times_weights_are_the_convolution(named, most, weighted):
    x, weight = torch.randn(2, 4, 7, 6), torch.randn(6, 4 // named["groups"], 3, 2)
    if named is TRANSPOSED:
        y = F.conv_transpose2d(x, weight.transpose(0, 1), None, **named)
    else:
        y = F.conv2d(x, weight, None, **named)
    positions = smooth_gradients(y.shape[2:]) if weighted else None
    found = Sampler((3, 2), named, named is TRANSPOSED, positions)(x, most, torch.Generator(), y)
    product = found.inputs @ weight.reshape(named["groups"], -1, found.inputs.shape[2]).mT
    torch.testing.assert_close(product, found.wanted, atol=1e-4, rtol=1e-4)
    assert len(found.ones) == y[:, 0].numel() if most > 12 else len(found.ones) < 30


@pytest.mark.parametrize("shape", [(2, 3, 4), (6, 4)])
def test_padding_tokens_are_left_out(shape):
    x, mask = torch.randn(shape), torch.tensor([[1, 1, 0], [1, 0, 0]])
    found = Sampler((), {})(x, 100, torch.Generator(), mask=mask)
    assert torch.equal(found.inputs[0], x.view(6, 4)[[0, 1, 3]]) and found.worth == 3


def test_an_error_shared_by_all_positions_counts_more_where_gradients_are_shared():
    root = smooth_gradients((8, 8)).root(1, 8)
    shared, alternating = torch.ones(8), torch.tensor([1.0, -1.0] * 4)
    assert (root @ shared).square().sum() > 10 * (root @ alternating).square().sum()
