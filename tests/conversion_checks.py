"""What every converted model must do, and a short way to write a model for a test."""

import copy
import math

import onnx
import torch
from torch import nn

import quantize_tool as qt
from quantize_tool.capture.structure import tensors_in
from quantize_tool.graph.model import QuantizedModel, copy_state, float_view, state_of
from quantize_tool.schemes.layer_config import LayerConfig


class Net(nn.Module):
    """`Net(lambda m, x: m.a(x), a=nn.Linear(4, 4))`: a forward method and its attributes."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def call(model, example):
    return tensors_in(model(**example) if isinstance(example, dict) else model(*example))


def flat(model, example):
    return torch.cat([output.flatten().float() for output in call(model, example)])


def backward(model, example):
    outputs = flat(model, example)
    weights = torch.randn(outputs.shape, generator=torch.Generator().manual_seed(0))
    (outputs * weights).sum().backward()


def quantized_layers(model):
    return set(model.quantization.quantized_sites)


def notes(model):
    return " ".join(model.quantization.capture.notes)


def free_axes(path):
    """For each input of the file, the axes of no fixed size."""
    return [
        [axis for axis, size in enumerate(value.type.tensor_type.shape.dim) if size.dim_param]
        for value in onnx.load(path).graph.input
    ]


def file_outputs(path, example):
    session = qt.open_session(path)
    names = [value.name for value in session.get_inputs()]
    feed = dict(zip(names, (x.numpy() for x in tensors_in(example)), strict=True))
    return [torch.from_numpy(output) for output in session.run(None, feed)]


def float_outputs(converted, example):
    """What the captured graph computes with no quantizer in it."""
    return call(float_view(converted.quantization.capture, state_of(converted)), example)


def mlp(width=8):
    return nn.Sequential(
        nn.Linear(4, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 3)
    ).eval()


def stored(path, data_type):
    """The file's constant tensors of one type, wherever they are."""
    graph = onnx.load(path).graph
    constants = [a.t for node in graph.node for a in node.attribute if a.HasField("t")]
    return [t for t in (*graph.initializer, *constants) if t.data_type == data_type]


def check_conversion(
    model, example, path, scheme="ttq", *, modes_agree=True, smooth=True, **options
):
    """Convert, train a step and export, checking each. The export validates itself."""
    before = copy.deepcopy(model.state_dict())
    converted = qt.convert(model.eval(), example, scheme, quantize_all=True, **options)

    at_eight_bits = _at_eight_bits(converted)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    expected = flat(model, example)
    error = (flat(at_eight_bits, example) - expected).norm() / expected.norm()
    assert error < (0.05 if smooth else 0.5)

    evaluated = flat(converted, example)
    assert not torch.allclose(evaluated, flat(at_eight_bits, example), atol=1e-4)
    with torch.no_grad():
        torch.testing.assert_close(flat(converted, example), evaluated, atol=1e-5, rtol=1e-4)
    if modes_agree:
        torch.testing.assert_close(flat(converted.train(), example), evaluated)

    backward(converted.train(), example)
    sites = [converted.quantization.sites[name] for name in quantized_layers(converted)]
    for site in sites:
        assert converted.get_parameter(site.parameter).grad.abs().sum() > 0, site.name
    torch.optim.Adam(converted.parameters(), 1e-3).step()

    qt.export(converted, example, path)
    # Scales and biases have one value for each channel; a float copy of a weight has more.
    floats = {math.prod(t.dims) for t in stored(path, onnx.TensorProto.FLOAT) if len(t.dims) > 1}
    assert not floats & {site.size for site in sites}
    return converted.eval()


def _at_eight_bits(converted):
    """The same graph with nearly exact weights, which must follow the float model."""
    plan = dict.fromkeys(quantized_layers(converted), LayerConfig("int8"))
    state = copy_state(state_of(converted))
    return QuantizedModel(converted.quantization.capture, state, plan).eval()
