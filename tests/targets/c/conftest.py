import pytest
import torch
from torch import nn

import quantize_tool as qt
from quantize_tool.targets.adjusting import adjusted
from quantize_tool.targets.c import target as c_source
from quantize_tool.targets.c.validation import validate_source
from quantize_tool.targets.exact_sums import with_exact_sums
from quantize_tool.targets.target import Draft
from tests.c_programs import built


@pytest.fixture
def checked(tmp_path):
    """Convert a model and write it as C, which must match PyTorch and pass the sanitizers."""

    def check(model, feed, **choices):
        for norm in model.modules():
            if isinstance(norm, nn.BatchNorm1d | nn.BatchNorm2d):
                norm.running_mean.normal_(0, 0.2)
                nn.init.normal_(norm.weight)
        quantized, path = (
            adjusted(qt.convert(model.eval(), feed, **choices).eval(), [with_exact_sums])[0],
            tmp_path / "net.c",
        )
        code = c_source.generate(quantized, feed, Draft(path))
        built(code, path).run([{name: x[:1] for name, x in feed.items()}])
        found = validate_source(path, code, quantized, feed)
        assert found.compiler and found.largest_difference < 1e-4
        return code

    torch.manual_seed(0)
    return check
