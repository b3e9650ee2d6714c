import pytest
import torch

from quantize_tool.fitting.products import add_gram, inverse, product, symmetric


@pytest.mark.parametrize("stack", [(), (1, 1), (2, 1)])
@pytest.mark.parametrize("length", [5, 900])
def test_products_and_grams_equal_torchs(stack, length):
    x = torch.randn(*stack, 200, length)
    torch.testing.assert_close(product(x, x.mT), x @ x.mT, atol=1e-2, rtol=1e-4)
    add_gram(total := torch.zeros(*stack, length, length), x)
    torch.testing.assert_close(symmetric(total), x.mT @ x, atol=1e-2, rtol=1e-4)
    matrix = x.mT @ x / 200 + torch.eye(length)
    torch.testing.assert_close(inverse(matrix), matrix.inverse(), atol=1e-4, rtol=0)
