import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import quantize_tool as qt
from tests.conversion_checks import Net
from tests.small_models import images, seeded


@pytest.mark.parametrize(("mode", "corners"), [("bicubic", False), ("bilinear", True)])
def test_a_table_is_resized_by_products_at_any_size(mode, corners, tmp_path):
    def forward(m, x):
        return m.conv(x) + F.interpolate(m.table, x.shape[2:], mode=mode, align_corners=corners)

    def build():
        return Net(forward, conv=nn.Conv2d(2, 3, 1), table=nn.Parameter(torch.randn(1, 3, 7, 9)))

    model = qt.convert(seeded(build), (images(),))
    result = qt.export(model, (images(),), path := tmp_path / "m.onnx")
    assert not result.notes
    assert [node.op_type for node in onnx.load(path).graph.node].count("MatMul") == 2
    session = qt.open_session(path)
    for size in ((3, 20), (7, 9), (11, 4)):
        x = torch.randn(2, 2, *size)
        (found,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
        torch.testing.assert_close(torch.tensor(found), model(x), atol=1e-4, rtol=0)
