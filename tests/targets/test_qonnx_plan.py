import pytest
import torch
from torch import nn

import quantize_tool as qt
from quantize_tool.capture.capture import capture
from quantize_tool.graph.plan import make_plan
from quantize_tool.targets.qonnx.plan import with_fixed_ranges


@pytest.fixture(scope="module")
def captured():
    layers = nn.Linear(256, 4), nn.Linear(4, 4), nn.Linear(4, 2)
    return capture(nn.Sequential(*layers).eval(), (torch.zeros(2, 256),))[0]


@pytest.mark.parametrize(
    ("scheme", "expected"), [("tnn", ["int6", "ternary", "int6"]), ("bitnet", ["int8"] * 3)]
)
def test_only_an_int8_that_nobody_asked_for_is_replaced(captured, scheme, expected):
    recipe, notes = qt.Recipe(scheme), []
    plan = with_fixed_ranges(captured.sites, make_plan(captured, recipe), recipe, notes.append)
    assert [config.activations for config in plan.values()] == expected
    assert len(notes) == ("int6" in expected)
