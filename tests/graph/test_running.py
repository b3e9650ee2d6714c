import pytest
import torch
from torch import nn

from quantize_tool.capture.capture import capture
from quantize_tool.graph.model import float_view
from quantize_tool.graph.running import Runner


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch has no oneDNN here")
def test_large_linear_layers_of_a_float_model_run_in_onednn():
    model = nn.Sequential(nn.Linear(300, 200), nn.ReLU(inplace=True), nn.Linear(200, 300)).eval()
    x = torch.randn(400, 300)
    runner = Runner(float_view(*capture(model, x[:2], trainable=False)))
    with torch.profiler.profile() as profile:
        (found,) = runner({"input": x}).outputs.values()
    torch.testing.assert_close(found, model(x))
    assert sum(event.name == "aten::mkldnn_linear" for event in profile.events()) == 2
