from operator import itemgetter
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import quantize_tool as qt
from quantize_tool.outputs.exporting import write_draft
from quantize_tool.search.sizing import SizeSearch
from quantize_tool.support.listener import Listener
from quantize_tool.support.max_size import MaxSize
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


def test_a_file_that_is_smaller_than_its_plan_says_still_fills_its_size(monkeypatch):
    monkeypatch.setattr(SizeSearch, "_trial", lambda _, plan, settle: 100 + int(0.9 * plan["size"]))
    space = SimpleNamespace(smallest=lambda: {"size": 0}, settle_smallest=None)
    frontier = SimpleNamespace(fills=0.996, bytes_of=itemgetter("size"), settle=None)
    frontier.within, frontier.smallest = lambda most, _: {"size": most}, lambda _: {"size": 10**9}
    plan, rest = SizeSearch(space, MaxSize.parse("100kB"), None, None, 0).choose(
        frontier, Listener()
    )
    assert 99_600 <= plan["size"] + rest <= 100_000
