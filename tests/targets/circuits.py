"""Small networks of the kinds that go on FPGAs, and the rules by which FINN reads their files."""

import onnx
import torch
from onnx import numpy_helper
from torch import nn

import quantize_tool as qt
from quantize_tool.api.exporting import export_quietly
from tests.small_models import seeded


def unit(inputs, outputs, padding=1, stride=1, groups=1, activation=nn.ReLU):
    layer = nn.Conv2d(inputs, outputs, 3, stride, padding, groups=groups, bias=False)
    return nn.Sequential(layer, with_both_signs(nn.BatchNorm2d(outputs)), activation())


def with_both_signs(norm):
    with torch.no_grad():
        norm.weight.normal_(2, 0.3)[::2].neg_()
        norm.bias.normal_(0.3, 0.3)
    return norm


class Sum(nn.Sequential):
    def forward(self, x):
        return (super().forward(x) + x).relu()


def dense():
    dead = with_both_signs(nn.BatchNorm1d(16))
    dead.weight.data[:2] = torch.tensor([0, 1e-12])
    layers = nn.Flatten(), nn.Linear(200, 16), with_both_signs(nn.BatchNorm1d(16)), nn.ReLU()
    layers += nn.Linear(16, 16), dead, nn.ReLU(), nn.Linear(16, 16), nn.ReLU()
    return nn.Sequential(*layers, nn.Linear(16, 4))


def plain():
    layers = unit(2, 6), nn.MaxPool2d(2), unit(6, 6), unit(6, 6, padding=0), unit(6, 8, padding=0)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4))


def residual():
    block = Sum(unit(6, 6), unit(6, 6, activation=nn.Identity))
    layers = unit(2, 6), nn.MaxPool2d(3, 2, 1), block, unit(6, 6, groups=6, activation=nn.ReLU6)
    layers += nn.AvgPool2d(2, 1), unit(6, 8, stride=2, activation=nn.ReLU6)
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4))


def exported(network, scheme, path):
    """A validated file, and some images. Where the scheme has none, inputs get a fixed range."""
    x = torch.randn(48, 2, 10, 10, generator=torch.Generator().manual_seed(1))
    model = seeded(network)
    linears = [name for name, layer in model.named_modules() if isinstance(layer, nn.Linear)]
    fixed = linears if scheme == "twn" else [linears[-1], *linears[:1] * (network is dense)]
    tables = {name: {"activations": "int6"} for name in fixed}
    recipe = qt.Recipe(scheme, "int8" if scheme == "twn" else None, layers=tables)
    export_quietly(qt.convert(model, (x,), recipe=recipe), (x,), path, "qonnx")
    return x


def assert_finn_takes(path):
    """What ConvertQONNXtoFINN refuses or gets wrong, from FINN's qonnx_activation_handlers.py."""
    graph = onnx.load(path).graph
    arrays = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    producers = {node.output[0]: node.op_type for node in graph.node}
    read = [name for node in graph.node for name in node.input] + [y.name for y in graph.output]
    for node in (node for node in graph.node if node.op_type in ("Quant", "BipolarQuant")):
        flags = {"signed": 1} | {attribute.name: attribute.i for attribute in node.attribute}
        assert arrays[node.input[1]] == 1
        assert node.op_type == "BipolarQuant" or arrays[node.input[2]] == 0
        if node.input[0] in arrays:
            assert read.count(node.output[0]) == 1
        elif flags["signed"]:
            assert producers.get(node.input[0]) not in ("Relu", "Selu")
        else:
            assert producers[node.input[0]] == "Relu" and not flags["narrow"]
            assert read.count(node.input[0]) == 1, "FINN deletes the Relu"
