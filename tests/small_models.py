"""Models that convert and export in about a second, and edits to their exported files."""

import onnx
import torch
from onnx import numpy_helper
from torch import nn

import quantize_tool as qt
from quantize_tool.capture.capture import capture
from quantize_tool.formats.layers import NODE_INPUTS
from quantize_tool.graph.arithmetic import Arithmetic
from quantize_tool.graph.conversion import build
from quantize_tool.graph.plan import make_plan


class ConvNet(nn.Module):
    def __init__(self, width=8, stride=1, activation=torch.relu):
        super().__init__()
        self.first = nn.Conv2d(2, width, 3, padding=1)
        self.middle = nn.Conv2d(width, width, 3, stride, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(width)
        self.hidden = nn.Linear(width, 12)
        self.last = nn.Linear(12, 3)
        self.activation = activation

    def forward(self, image):
        x = self.activation(self.norm(self.middle(self.first(image))))
        return self.last(self.hidden(x.mean((2, 3))))


def seeded(make, *args, **kwargs):
    torch.manual_seed(0)
    return make(*args, **kwargs).eval()


def images(rows=5, size=6):
    return torch.randn(rows, 2, size, size, generator=torch.Generator().manual_seed(1))


def convert_on_levels(model, example, scheme=None, recipe=None, activations=None, **options):
    """`qt.convert` with exact sums, as for the C target."""
    recipe = recipe or qt.Recipe(scheme, activations, **options)
    captured, state = capture(model, example)
    feed = captured.interface.signature.feed(example)
    return build(captured, state, make_plan(captured, recipe), feed, Arithmetic.LEVELS)


def edited_copy(source, target, edit):
    model = onnx.load(source)
    edit(model)
    onnx.save(model, target)
    return target


def change_array(model, layer, role, change):
    """Replace one of a layer's stored arrays by `change(array)`."""
    node = next(node for node in model.graph.node if node.name == layer)
    name = node.input[NODE_INPUTS.index(role)]
    tensor = next(tensor for tensor in model.graph.initializer if tensor.name == name)
    tensor.CopyFrom(numpy_helper.from_array(change(numpy_helper.to_array(tensor).copy()), name))
