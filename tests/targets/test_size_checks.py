import pytest
import torch
from torch import nn

import quantize_tool as qt
from tests.conversion_checks import Net, file_outputs


@pytest.mark.parametrize("target", ["portable", "standard"])
def test_a_file_refuses_sizes_outside_its_limits(target, tmp_path):
    def forward(m, x):
        height, width = x.shape[2:]
        hidden = m.conv(x) * (1 if 4 < height <= 8 and height <= width else 2)
        return hidden, hidden.sum()

    torch.manual_seed(0)
    model, x = Net(forward, conv=nn.Conv2d(2, 4, 1)).eval(), torch.randn(4, 2, 8, 8)
    qt.export(
        converted := qt.convert(model, (x,), "int8"),
        (x,),
        path := tmp_path / "m.onnx",
        target=target,
    )
    for side in (5, 8):
        part = x[:3, :, :side, :side].contiguous()
        torch.testing.assert_close(file_outputs(path, (part,))[0], model(part)[0], atol=0.1, rtol=0)
    for sides in ((4, 4), (9, 9), (7, 6)):
        with pytest.raises(Exception, match="must be equal and at least 5 and at most 8"):
            file_outputs(path, (torch.randn(1, 2, *sides),))
    qt.save(converted, tmp_path / "m.safetensors")
    with pytest.raises(qt.InputError, match="at most 8"):
        qt.load(tmp_path / "m.safetensors", model)(torch.randn(1, 2, 9, 9))


@pytest.mark.parametrize("example", [9, 40])
def test_a_slice_that_cuts_only_long_inputs_is_kept(example, tmp_path):
    model = Net(
        lambda m, x: m.a(x[:, :30]).var(1, correction=0) + m.a(x[:, -20:]).sum(1), a=nn.Linear(4, 4)
    )
    x = torch.randn(2, example, 4)
    qt.export(
        converted := qt.convert(model.eval(), (x,), "int8"), (x,), path := tmp_path / "m.onnx"
    )
    for length in (5, 25, 99):
        other = torch.randn(3, length, 4)
        torch.testing.assert_close(file_outputs(path, (other,))[0], converted(other))
