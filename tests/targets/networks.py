"""Layers and networks with every case that the standard and qonnx targets treat apart."""

import collections
import itertools

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import torch
from onnx import numpy_helper
from torch import nn
from torch.nn import functional

import quantize_tool as qt
from quantize_tool.formats.codecs import CODECS
from quantize_tool.formats.layers import OPSET
from quantize_tool.lowering import markers
from quantize_tool.lowering.layer_graph import LayerGraph
from quantize_tool.lowering.lowering import Lowered
from quantize_tool.runtime.session import create_session
from quantize_tool.targets.functions import IR_VERSION
from quantize_tool.targets.registry import find_target
from tests.layer_models import random_layer, single_layer_model, with_weight
from tests.small_models import convert_on_levels, images, seeded


def unit(inputs, outputs, size=3, stride=1, groups=1):
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    norm = nn.BatchNorm2d(outputs)
    with torch.no_grad():
        norm.weight.normal_(2, 0.3).mul_(torch.randn(outputs).sign())
        norm.bias.normal_(0, 0.3)
        # Dead channels, as pretrained networks have them.
        norm.weight[:2] = torch.tensor([0, 1e-12])
    return nn.Sequential(layer, norm)


class Images(nn.Module):
    """Ten convolutions: pooling, both kinds of shortcut, ReLU6, concatenation and SiLU."""

    def __init__(self):
        super().__init__()
        self.stem, self.inner, self.outer = unit(2, 8), unit(8, 8), unit(8, 8)
        self.down, self.shortcut = unit(8, 12, stride=2), unit(8, 12, 1, 2)
        self.expand, self.depthwise = unit(12, 16, 1), unit(16, 16, groups=16)
        self.left, self.right, self.gate = unit(16, 4, 1), unit(16, 4), unit(8, 8, 1)
        self.hidden, self.head = nn.Linear(8, 16), nn.Linear(16, 3)

    def forward(self, image):
        x = functional.max_pool2d(self.stem(image).relu(), 2)
        x = (self.outer(self.inner(x).relu()) + x).relu()
        x = (self.down(x) + self.shortcut(x)).relu()
        x = functional.relu6(self.depthwise(functional.relu6(self.expand(x))))
        x = self.gate(torch.cat([self.left(x).relu(), self.right(x).relu()], 1))
        return self.head(self.hidden(functional.silu(x).mean((2, 3))).relu())


class Sequences(nn.Module):
    """A table tied to the head, a layer called twice, 1-D convolutions both ways, and a GRU."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(20, 12)
        self.twice = nn.Linear(12, 12)
        self.conv = nn.Conv1d(12, 8, 3, padding=2, dilation=2)
        self.up = nn.ConvTranspose1d(8, 6, 2, stride=2)
        self.gru = nn.GRU(6, 12, batch_first=True)
        self.head = nn.Linear(12, 20)
        self.head.weight = self.table.weight

    def forward(self, ids):
        x = self.table(ids)
        x = self.twice(functional.gelu(self.twice(x))) + x
        x = self.up(functional.gelu(self.conv(x.transpose(1, 2))))
        return self.head(self.gru(x.transpose(1, 2))[0])


def integer_images():
    """Every weight format, on 8-bit inputs and with exact sums."""
    widths = {"inner": "ternary2", "outer": "int4", "down": "binary", "left": "int8"}
    return converted(Images, x := images(5, 12), "ttq", "int8", convert_on_levels, **widths), x


def coarse_images():
    """Every other kind of input."""
    inputs = {"inner": "twn/ternary", "down": "ttq/int6", "hidden": "twn/ternary"}
    inputs |= {"gate": "int4/step", "left": "twn/topk:8"}
    return converted(Images, x := images(5, 12), "xnor", **inputs), x


def sequences():
    ids = torch.randint(20, (5, 7), generator=torch.Generator().manual_seed(1))
    return converted(Sequences, ids, "ttq", "int8", gru="ternary2"), ids


def converted(network, example, scheme, activations=None, convert=qt.convert, **layers):
    """`layers` gives `"weights/activations"` by name. TTQ's two scales are set well apart."""
    tables = {
        name: dict(zip(("weights", "activations"), choice.split("/"), strict=False))
        for name, choice in layers.items()
    }
    model = seeded(network)
    for weight in model.parameters():
        weight.data[weight < 0] *= 1.3 if weight.ndim > 1 else 1
    return convert(model, (example,), recipe=qt.Recipe(scheme, activations, layers=tables))


def optimised(path, folder):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.optimized_model_filepath = str(folder / "optimised.onnx")
    onnxruntime.InferenceSession(path, options)
    return onnx.load(options.optimized_model_filepath).graph


def assert_images_run_in_integers(graph):
    """`graph` is the optimised one of `Images`. No kernel may overflow without VNNI."""
    counts = collections.Counter(node.op_type for node in graph.node)
    fused = ("QLinearConv", "QLinearAdd", "MatMulIntegerToFloat", "Conv", "Gather")
    assert [counts[name] for name in fused] == [10, 2, 2, 0, 0]
    arrays = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type in ("QLinearConv", "MatMulIntegerToFloat"):
            weight = arrays[node.input[3 if node.op_type == "QLinearConv" else 1]]
            assert weight.dtype == np.uint8 or np.abs(weight).max() <= 64


def single_layer_file(layer, target, input_shape):
    """What a target writes for a graph of one layer, without the cost of the PyTorch exporter."""
    x_type = ir.DataType.INT64 if layer.kind == "Embedding" else ir.DataType.FLOAT
    x = ir.val("x", x_type, ir.Shape(input_shape))
    node = ir.node("Layer", [x][: layer.kind != "Weight"], {"index": 0}, domain=markers.DOMAIN)
    node.outputs[0].dtype = ir.DataType.FLOAT
    graph = ir.Graph([x], node.outputs, nodes=[node], opset_imports={"": OPSET}, name="single")
    model = ir.Model(graph, ir_version=IR_VERSION)
    steps = LayerGraph(model, Lowered(nn.Identity(), [layer], [input_shape]))
    find_target(target).write(steps)
    return ir.to_proto(model).SerializeToString()


def assert_like_portable(layer, target):
    rng, (rows, length, *kernel) = np.random.default_rng(0), layer.weight_shape
    shape = (2, length * layer.group, *[5] * len(kernel))
    # Within the range of an 8-bit input, beyond which the standard target has one more level.
    x = rng.uniform(-2.5, 2.5, shape).astype(np.float32)
    feed = {"x": rng.integers(rows, size=(2, 3)) if layer.kind == "Embedding" else x}
    portable = single_layer_model(layer).SerializeToString()
    expected = create_session(portable, threads=1, optimize=False).run(None, feed)[0]
    file = single_layer_file(layer, target, feed["x"].shape)
    found = create_session(file, threads=1, optimize=False).run(None, feed)[0]
    np.testing.assert_allclose(found, expected, atol=3e-4 * np.abs(expected).max())


def every_layer():
    """Each format with each kind of layer and of input. Scales differ by sign where they can."""
    inputs = [("float", 0), ("int8", 0), ("int8", -127), ("int6", 0), ("int6", -32)]
    inputs += [(kind, zero_point) for kind in ("binary", "ternary") for zero_point in (0, -1)]
    shapes = {"Linear": (6, 11), "Conv1d": (6, 4, 3), "Conv2d": (6, 2, 3, 3)}
    for encoding in CODECS:
        layers = [random_layer(kind, encoding, (6, 11)) for kind in ("Embedding", "Weight")]
        for (kind, shape), (input_kind, zero_point) in itertools.product(shapes.items(), inputs):
            fields = {"pads": (1, 0, 1, 1), "group": 2} if kind == "Conv2d" else {}
            if (kind, input_kind, zero_point) != ("Linear", "int8", -127):
                fields["zero_point"] = zero_point
                layers.append(random_layer(kind, encoding, shape, input_kind, **fields))
        for number, layer in enumerate(layers):
            ratio = np.float32(2 / 3 if number % 2 and CODECS[encoding].top < 127 else 1)
            if layer.input_kind == "ternary":  # Its quantizer keeps the two one step apart.
                layer.thresholds[1] = layer.thresholds[0] + layer.input_scale
            yield with_weight(layer, negative_scale=layer.negative_scale * ratio)
