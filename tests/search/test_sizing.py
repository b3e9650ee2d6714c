import pytest
import torch
from torch import nn

import quantize_tool as qt
from quantize_tool.outputs.exporting import write_draft
from quantize_tool.targets.registry import find_target
from quantize_tool.targets.target import Draft


@pytest.mark.slow
@pytest.mark.parametrize("packing", ["coded", "fixed"])
def test_a_frozen_model_with_equal_biases_still_fits_its_size(tmp_path, packing):
    torch.manual_seed(0)
    model = nn.Sequential(*(part for _ in range(5) for part in (nn.Linear(96, 96), nn.ReLU())))
    for layer in model[::2]:
        nn.init.zeros_(layer.bias)
    model[:-2].requires_grad_(False)
    path = tmp_path / "sized.onnx"
    result = qt.quantize(
        model, torch.randn(128, 96), max_size=30_200, epochs=0, packing=packing, output=path
    )
    assert 28_690 <= path.stat().st_size <= 30_200
    with pytest.raises(qt.QuantizeError, match="allows 1,000"):
        write_draft(result.model, (torch.randn(2, 96),), find_target(), Draft(path, 1000))
