import pytest
import torch
from torch import nn

import quantize_tool as qt
from quantize_tool.fitting.curvature import Curvature, GradientPass
from quantize_tool.fitting.statistics import as_blocks
from quantize_tool.graph.model import copy_state, state_of, with_plan
from quantize_tool.support.batches import FeedBatch
from quantize_tool.tasks.losses import relative_error
from quantize_tool.tasks.regression import Regression
from tests.conversion_checks import Net


def smooth(*shape):
    return torch.randn(shape).cumsum(-1) / 2


def pooled(layer, *shape):
    return Net(lambda m, x: m.layer(x).relu_().flatten(2).mean(2), layer=layer), smooth(512, *shape)


def attention():
    def forward(m, x):
        return m.layer(x, x, x, need_weights=False)[0].mean(1)

    return Net(forward, layer=nn.MultiheadAttention(8, 2, batch_first=True)), smooth(512, 5, 8)


def positions():
    table = nn.Parameter(torch.randn(1, 64, 64))
    model = Net(lambda m, x: m.head(x + m.table).tanh(), table=table, head=nn.Linear(64, 4))
    return model, smooth(128, 64, 64)


CASES = {
    "linear": lambda: (nn.Sequential(nn.Linear(12, 9), nn.Tanh()), smooth(512, 12)),
    "grouped": lambda: pooled(nn.Conv2d(4, 6, 3, 2, 1, groups=2), 4, 9, 9),
    "depthwise": lambda: pooled(nn.Conv2d(4, 4, (3, 2), dilation=2, groups=4), 4, 9, 9),
    "transposed": lambda: pooled(nn.ConvTranspose2d(3, 5, 3, 2, 1), 3, 5, 5),
    "grouped and transposed": lambda: pooled(nn.ConvTranspose1d(4, 4, 3, 2, groups=2), 4, 9),
    "1-D": lambda: pooled(nn.Conv1d(3, 5, 4, padding=2), 3, 200),
    "table": lambda: (
        Net(lambda m, x: m.layer(x).tanh().mean(1), layer=nn.Embedding(9, 6)),
        torch.randint(9, (512, 7)),
    ),
    "attention": attention,
    "recurrent": lambda: (
        Net(lambda m, x: m.layer(x)[0][:, -1], layer=nn.LSTM(4, 6, batch_first=True)),
        smooth(512, 5, 4),
    ),
    "shared": lambda: (
        Net(lambda m, x: torch.cat([m.layer(x), 3 * m.layer(x.flip(1))], 1), layer=nn.Linear(6, 6)),
        smooth(512, 6),
    ),
    "positions": positions,
}


def measured(model, x):
    converted = qt.convert(model.eval(), (x[:4],), quantize_all=True)
    reference = with_plan(converted, copy_state(state_of(converted)), {})
    interface, sites = reference.quantization.interface, reference.quantization.sites
    task, name = Regression(output=interface.output_names[0]), interface.inputs[0].name
    batches = [FeedBatch({name: part}, None) for part in x.split(32)]
    return reference, GradientPass(reference, task, sites, sites, len(x)).measure(batches)


@pytest.mark.parametrize("case", CASES)
@torch.no_grad()
def test_it_foretells_what_an_error_in_a_weight_costs(case):
    torch.manual_seed(0)
    reference, curvature = measured(*(made := CASES[case]()))
    x, state = made[1], state_of(reference)
    expected = reference(x)
    assert case != "positions" or "table" in curvature.layers
    for name, layer in curvature.layers.items():
        site, costs = reference.quantization.sites[name], []
        weight, bias = state[site.parameter], state.get(f"{name}.bias", torch.zeros(site.channels))
        before = weight.clone(), bias.clone()
        for _ in range(12):
            # Smooth along a row, so that the correlations of the inputs count.
            error = 1e-3 * smooth(*site.as_rows(weight).shape)
            blocks = as_blocks(error.view(*layer.importance.shape, -1))
            foretold = ((blocks @ layer.inputs * blocks).sum((1, 3)) * layer.importance).sum() / 2
            weight += site.from_rows(error)
            if layer.centre.any():
                bias -= (blocks[:, 0] @ layer.centre[..., None]).flatten()
            costs.append([foretold, relative_error(reference(x), expected)])
            weight.copy_(before[0]), bias.copy_(before[1])
        foretold, found = torch.tensor(costs).sum(0)
        assert 0.6 < foretold / found < 1.6, name


@pytest.mark.parametrize("place", [0, 300])
def test_one_row_on_a_cliff_does_not_decide_it(place):
    torch.manual_seed(0)
    layers = {"layer": nn.Linear(8, 8, bias=False), "table": nn.Embedding(512, 8)}
    model = Net(lambda m, x: nn.functional.normalize(m.layer(m.table(x)), dim=1), **layers)
    usual = measured(model, torch.arange(512))[1].layers["table"].importance
    model.table.weight.data[place] *= 1e-3
    found = measured(model, torch.arange(512))[1].layers["table"].importance
    assert found.argmax() == place and found.sum() < 1.5 * usual.sum()


def test_it_is_saved_and_loaded_whole():
    _, curvature = measured(*CASES["attention"]())
    again = Curvature.from_entry(curvature.as_entry(), torch.device("cpu"))
    torch.testing.assert_close((again.layers, again.others), (curvature.layers, curvature.others))
    assert (again.idle, again.rows) == (curvature.idle, 512)


def test_a_layer_is_idle_only_if_no_output_that_counts_reads_it():
    layers = {name: nn.Linear(4, 4) for name in ("main", "pooler", "chooser")}
    model = Net(lambda m, x: (m.main(x), m.pooler(x), m.chooser(x).argmax(1)), **layers)
    reference, _ = measured(model, x := torch.randn(32, 4))
    interface = reference.quantization.interface
    main, pooled, _ = interface.output_names
    task = Regression(output=main, others=(Regression(output=pooled, why_idle="it is untrained"),))
    batch = FeedBatch({interface.inputs[0].name: x}, None)
    assert GradientPass(reference, task, layers, (), 32).measure([batch]).idle == {"pooler"}


def test_one_row_on_a_cliff_does_not_decide_it_for_a_free_table():
    torch.manual_seed(0)
    table, x = nn.Parameter(torch.randn(1, 64, 64)), torch.randn(256, 64, 64)
    layers = {"table": table, "head": nn.Linear(64, 4)}
    model = Net(lambda m, x: m.head(nn.functional.normalize(x + m.table, dim=2)), **layers)
    usual = measured(model, x)[1].layers["table"].importance
    x[200] = 1e-3 * x[200] - table.detach()[0]
    assert measured(model, x)[1].layers["table"].importance.sum() < 2 * usual.sum()


def test_a_bias_that_changes_nothing_is_not_moved_by_noise():
    torch.manual_seed(0)
    model = Net(lambda m, x: (m.keys(x).softmax(1) * x).sum(1), keys=nn.Linear(8, 8))
    centre = measured(model, torch.randn(512, 40, 8) + 3)[1].layers["keys"].centre
    torch.testing.assert_close(centre, torch.full((1, 8), 3.0), atol=0.5, rtol=0)
