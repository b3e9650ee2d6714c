"""Models that compute otherwise in train mode, and graphs that need help to be trained."""

import pytest
import torch
from torch import nn

import quantize_tool as qt
from quantize_tool.capture.nodes import arguments, op_name
from quantize_tool.graph.walk import Walk
from tests.conversion_checks import Net, backward, float_outputs, mlp, notes

X = torch.randn(16, 4, generator=torch.Generator().manual_seed(0))


def regularised(m, x):
    hidden = m.drop(m.norm(m.first(x)))
    hidden = hidden + m.depth(m.second(hidden))
    if m.training:
        hidden = hidden / 0.8 * (0.8 + torch.rand(x.shape[0], 1)).floor_()
    return m.head(hidden + torch.randn_like(hidden) if m.training else hidden)


@pytest.mark.parametrize(
    ("forward", "agree"),
    [
        (regularised, True),
        (lambda m, x: (y := m.first(x), m.head(y)) if m.training else m.first(x), True),
        (lambda m, x: m.first(x) if m.training else m.first(x).sigmoid(), False),
        (lambda m, x: m.first(x).log_softmax(1) if m.training else m.first(x), False),
        (lambda m, x: [m.first(x)] if m.training else (m.first(x), m.first(x) * 2), False),
    ],
)
def test_modes_agree_only_up_to_regularisers(forward, agree):
    layers = {"first": nn.Linear(4, 6), "second": nn.Linear(6, 6), "head": nn.Linear(6, 2)}
    depth = pytest.importorskip("torchvision").ops.StochasticDepth(0.5, "row")
    noise = {"drop": nn.Dropout(), "norm": nn.BatchNorm1d(6), "depth": depth}
    converted = qt.convert(Net(forward, **layers, **noise), (X,))
    assert converted.quantization.capture.modes_agree == agree


def test_the_function_that_ships_is_the_one_fitted():
    model = Net(lambda m, x: m.net(x) if m.training else m.net(x).sigmoid(), net=mlp(32)).eval()
    model.net[4].weight.data *= 40
    rows, errors = torch.randn(4480, 4), []
    for epochs in (0, 1):
        converted = qt.convert(model, (X,))
        qt.finetune(converted, list(rows.split(128)), teacher=model, epochs=epochs)
        errors.append((converted(rows) - model(rows)).abs().mean())
    assert errors[1] < 1.1 * errors[0]


def overwrites_a_result(raw):
    found = raw.sigmoid()
    found[:, :2] = found[:, :2] * 2 - 0.5
    return found


def overwrites_an_operand(raw):
    raw[:, :2] = raw[:, :2] ** 2
    return raw


def overwrites_twice(raw):
    raw.sigmoid_()[:, :2] *= 4
    return raw


def overwrites_a_split(raw):
    raw.split([2, 1], dim=1)[0].sigmoid_()
    raw.unbind(1)[2].exp_()
    return raw


@pytest.mark.parametrize(
    ("decode", "functional"),
    [
        (overwrites_a_result, lambda a, b: (a.sigmoid() * 2 - 0.5, b.sigmoid())),
        (overwrites_an_operand, lambda a, b: (a**2, b)),
        (overwrites_twice, lambda a, b: (a.sigmoid() * 4, b.sigmoid())),
        (overwrites_a_split, lambda a, b: (a.sigmoid(), b.exp())),
    ],
)
def test_decoding_in_place_has_the_gradients_of_decoding_into_a_copy(decode, functional):
    net, gradients = mlp(), []
    for head in (decode, lambda raw: torch.cat(functional(raw[:, :2], raw[:, 2:]), 1)):
        converted = qt.convert(Net(lambda m, x, head=head: head(m.net(x)), net=net).eval(), (X,))
        backward(converted, (X,))
        walk = Walk(converted, {"args_0": X})
        list(walk)
        walk.outputs[0].sum().backward()
        gradients.append(converted.get_parameter("net.0.weight").grad)
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("decorator", [torch.no_grad, torch.inference_mode])
def test_a_forward_written_for_inference_can_be_tuned(decorator):
    model = Net(decorator()(lambda m, x: m.net(x)), net=mlp()).eval()
    converted = qt.convert(model, (X,))
    torch.testing.assert_close(float_outputs(converted, (X,)), [model(X)])
    backward(converted, (X,))
    assert converted.get_parameter("net.2.weight").grad.any()


def test_no_grad_around_a_part_is_kept():
    def forward(m, x):
        with torch.no_grad():
            x = m.body(x)
        return m.head(x)

    converted = qt.convert(Net(forward, body=nn.Linear(4, 4), head=nn.Linear(4, 2)), (X,))
    assert converted.quantization.capture.unreached == ("body.weight", "body.bias")
    assert "no_grad" not in notes(converted)


def test_a_block_without_autocast_stays_in_float32():
    def forward(m, x):
        hidden = m.outside(x)
        with torch.autocast("cpu", enabled=False):
            exact = m.inside(x)
            with torch.no_grad():
                table = x @ x.new_ones(4, 4)
            mixed = m.inside(hidden.relu().float())
        return hidden, exact, table, mixed

    model = Net(forward, outside=nn.Linear(4, 4), inside=nn.Linear(4, 4))
    converted = qt.convert(model, (X,))
    with torch.autocast("cpu", torch.bfloat16):
        outputs, walk = converted(X), Walk(converted, {"args_0": X})
        list(walk)
    for found in (outputs, walk.outputs):
        assert [y.dtype for y in found] == [torch.bfloat16, *[torch.float32] * 3]
        assert torch.equal(found[1], converted(X)[1])


def test_recurrent_layers_of_the_eval_graph_ask_cudnn_for_a_backward_pass():
    model = Net(lambda m, x: m.gru(x)[0], gru=nn.GRU(4, 5, 2, dropout=0.5, batch_first=True)).eval()
    converted = qt.convert(model, example := (X.view(4, 4, 4),))
    nodes = converted.quantization.eval_graph.trace.module.graph.nodes
    named = arguments(next(node for node in nodes if op_name(node) == "gru"))
    assert named["train"] and named["dropout"] == 0
    torch.testing.assert_close(float_outputs(converted, example), [model(*example)])
