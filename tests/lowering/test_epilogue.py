import torch
import torch.nn.functional as F
from torch import nn

import quantize_tool as qt
from quantize_tool.lowering.lowering import lower
from quantize_tool.runtime.reader import load_onnx, read_metadata
from tests.conversion_checks import Net, check_conversion


def norm(channels):
    layer = nn.BatchNorm2d(channels)
    for tensor in (layer.weight, layer.bias, layer.running_mean):
        nn.init.normal_(tensor)
    nn.init.uniform_(layer.running_var, 0.5, 2)
    return layer


def test_batch_norm_is_folded_for_each_call(tmp_path):
    def forward(m, x):
        hidden = m.first(m.conv(x)).relu_()
        hidden = m.second(m.conv(hidden))
        hidden += x
        return F.relu6(hidden)

    torch.manual_seed(0)
    model = Net(forward, conv=nn.Conv2d(4, 4, 3, padding=1), first=norm(4), second=norm(4))
    path = tmp_path / "model.onnx"
    converted = check_conversion(model, (torch.randn(2, 4, 5, 5),), path, modes_agree=False)
    assert list(converted.quantization.quantized_sites) == ["conv"]
    first, second = qt.read_layers(path)
    assert (first.name, first.op_type) == ("conv", "Conv2d_ternary_float_relu")
    assert (second.name, second.op_type) == ("conv#1", "Conv2d_ternary_float_relu6_add")
    assert (first.packed == second.packed).all()
    assert (first.positive_scale != second.positive_scale).all()
    assert read_metadata(load_onnx(path))["format_version"] == 1
    assert b"BatchNormalization" not in path.read_bytes()


def test_what_must_not_be_folded(tmp_path):
    def forward(m, x):
        shared = m.shared(x)
        broadcast = m.broadcast(x) + x[:, :1]
        table = torch.zeros(6)
        table[:2].add_(5)
        filled = m.filled(x) + table
        across = m.across(m.sequence(x))
        changing = x.clone()
        late = m.late(changing)
        changing[:, 0].mul_(3)
        return shared.relu() + shared, broadcast, filled, across, late + changing

    torch.manual_seed(0)
    linears = {
        name: nn.Linear(6, 6) for name in ("shared", "broadcast", "filled", "sequence", "late")
    }
    model = Net(forward, across=nn.BatchNorm1d(6), **linears)
    nn.init.normal_(model.across.weight)
    example = (torch.randn(2, 6, 6),)
    converted = qt.convert(model.eval(), example, quantize_all=True)
    qt.export(converted, example, tmp_path / "model.onnx")
    assert {layer.op_type for layer in lower(converted).layers} == {"Linear_ternary_float_none"}
