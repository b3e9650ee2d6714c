import torch
from torch import nn

import quantize_tool as qt
from tests.conversion_checks import Net, check_conversion, quantized_layers


def test_the_weight_gets_the_gradient_times_the_input():
    layer, x, upstream = qt.nn.Hadamard((2, 3)), torch.randn(4, 2, 3), torch.randn(4, 2, 3)
    layer(x).backward(upstream)
    torch.testing.assert_close(layer.weight.grad, (upstream * x).sum(0))
    torch.testing.assert_close(layer.bias.grad, upstream.sum(0))


def test_it_is_quantized_only_when_a_recipe_asks(path):
    model = Net(
        lambda m, x: m.gate(m.norm(m.linear(x)) * m.layer_scale),
        linear=nn.Linear(5, 6),
        norm=nn.LayerNorm(6),
        layer_scale=nn.Parameter(torch.rand(6)),
        gate=qt.nn.Hadamard((4, 6), bias=False),
    )
    nn.init.normal_(model.gate.weight)
    example = (torch.randn(2, 4, 5),)
    assert quantized_layers(qt.convert(model, example)) == {"linear"}
    recipe = qt.Recipe(layers={"*": {"weights": "twn"}})
    converted = check_conversion(model, example, path, recipe=recipe)
    assert quantized_layers(converted) == {"linear", "gate"}
