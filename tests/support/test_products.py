import pytest
import torch

from quantize_tool.support.products import add_gram, addmm, inverse, linear, product, symmetric


@pytest.mark.parametrize("stack", [(), (1, 1), (2, 1)])
@pytest.mark.parametrize("length", [5, 900])
def test_products_and_grams_equal_torchs(stack, length):
    x = torch.randn(*stack, 200, length)
    torch.testing.assert_close(product(x, x.mT), x @ x.mT, atol=1e-2, rtol=1e-4)
    add_gram(total := torch.zeros(*stack, length, length), x)
    torch.testing.assert_close(symmetric(total), x.mT @ x, atol=1e-2, rtol=1e-4)
    matrix = x.mT @ x / 200 + torch.eye(length)
    torch.testing.assert_close(inverse(matrix), matrix.inverse(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("rows", [(), (3,), (4, 70)])
def test_linear_layers_and_their_gradients_equal_torchs(rows):
    shapes = (*rows, 300), (200, 300), (200,)
    x, weight, bias = (torch.randn(shape, requires_grad=True) for shape in shapes)
    expected, weights = torch.nn.functional.linear(x, weight, bias), torch.randn(*rows, 200)
    wanted = torch.autograd.grad(expected, (x, weight, bias), weights)
    flat = addmm(bias, x.view(-1, 300), weight.T).view_as(expected)
    for found in (linear(x, weight, bias), flat):
        torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)
        gradients = torch.autograd.grad(found.mul_(1), (x, weight, bias), weights)
        torch.testing.assert_close(gradients, wanted, atol=1e-3, rtol=0)


def test_factors_a_bias_for_each_row_and_autocast_are_respected():
    x, matrix, bias = torch.randn(280, 300), torch.randn(300, 200), torch.randn(280, 200)
    assert torch.equal(addmm(bias, x, matrix), torch.addmm(bias, x, matrix))
    assert torch.equal(addmm(bias[0], x, matrix, alpha=2), torch.addmm(bias[0], x, matrix, alpha=2))
    with torch.autocast("cpu", torch.bfloat16):
        assert linear(x, matrix.T).dtype == torch.bfloat16


def test_operands_may_be_views():
    x, weight, bias = torch.randn(300, 560).T[::2], torch.randn(200, 600)[:, ::2], torch.randn(400)
    for view in (bias[::2], bias[0].expand(200)):
        torch.testing.assert_close(linear(x, weight, view), x @ weight.T + view, atol=1e-3, rtol=0)
