import torch
from torch import nn

import quantize_tool as qt
from quantize_tool.fitting.norms import reestimate_norms


def test_statistics_are_those_of_all_batches_and_free_of_dropout():
    model = nn.Sequential(nn.Linear(4, 3), nn.Dropout(0.9), nn.BatchNorm1d(3))
    x = torch.cat([torch.randn(30, 4), torch.randn(10, 4) + 5])
    quantized = qt.convert(model.eval(), (x,))
    # The statistics start at 0 and 1, so this is the layer's own output.
    hidden = quantized(x).detach()
    reestimate_norms(quantized, [{"input": rows} for rows in x.split(30)])
    state = quantized.state_dict()
    torch.testing.assert_close(state["2.running_mean"], hidden.mean(0), rtol=1e-3, atol=1e-4)
    torch.testing.assert_close(
        state["2.running_var"], hidden.var(0, correction=0), rtol=1e-3, atol=1e-4
    )
