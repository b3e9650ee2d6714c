import itertools

import pytest
import torch
from torch import nn

import quantize_tool as qt
from quantize_tool.run.run import Run
from quantize_tool.search.width_errors import width_frontier
from quantize_tool.search.widths import WidthFrontier, plan_bytes, sizes_on_offer, width_options
from quantize_tool.training.settings import Settings
from quantize_tool.training.tuning import Tuner


class Unequal(nn.Module):
    """Two like branches, of which one hardly reaches the output."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(8, 40), nn.Linear(30, 3)
        self.loud, self.quiet = nn.Linear(40, 30), nn.Linear(40, 30)

    def forward(self, x):
        x = self.first(x).relu()
        return self.last(self.loud(x).relu() + 0.02 * self.quiet(x).relu())


@pytest.fixture(scope="module")
def measured():
    torch.manual_seed(0)
    model, x = Unequal(), torch.randn(256, 8)
    converted = qt.convert(model, (x,), keep=["first=int4"])
    options = width_options(converted.quantization.sites, converted.quantization.plan, "chosen")
    tuner = Tuner.prepare(converted, model, [x], None, Settings(0), Run())
    return converted.quantization, options, width_frontier(tuner.calibrator, options, Run())


def test_bytes_go_to_the_layer_that_matters_and_a_kept_one_stays(measured):
    quantization, _, frontier = measured
    plan = frontier.within(plan_bytes(quantization.sites, quantization.plan))
    assert plan["loud"].codec.bits > 2 > plan["quiet"].codec.bits
    assert plan["first"].scheme == "int4"


def test_the_choice_is_the_best_of_all_that_fit(measured):
    quantization, options, frontier = measured
    plans = [dict(zip(options, row, strict=True)) for row in itertools.product(*options.values())]
    sizes = [plan_bytes(quantization.sites, plan) for plan in plans]
    errors = [sum(frontier.errors_of(plan).values()) for plan in plans]
    for most in sorted(sizes)[::9]:
        least = min(error for error, size in zip(errors, sizes, strict=True) if size <= most)
        assert errors[plans.index(frontier.within(most))] == pytest.approx(least)
        assert sizes[plans.index(frontier.smallest(least * 1.000001))] <= most
    curve = frontier.curve()
    assert curve[0][0] == min(sizes) and curve[-1][1] == pytest.approx(min(errors))


def test_a_plan_that_fills_the_allowance_goes_before_a_better_one_that_does_not(measured):
    quantization, options, _ = measured
    sites = quantization.sites
    flat = WidthFrontier(sites, options, {n: list(range(len(c))) for n, c in options.items()})
    assert 2000 <= plan_bytes(sites, flat.within(2200, 2000)) <= 2200


def test_sizes_on_offer_rise_with_the_width(measured):
    quantization = measured[0]
    sizes = sizes_on_offer(quantization.sites, quantization.plan, 10_000)
    # 2,490 free weights in 63 rows, of which 60 have 40 weights and 3 have 30.
    assert sizes["int8"] - sizes["int4"] == 1245 and list(sizes.values()) == sorted(sizes.values())
