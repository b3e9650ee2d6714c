import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import quantize_tool as qt
from quantize_tool.formats.archives import read_json_header
from quantize_tool.graph.quantizer_nodes import quantize_input
from tests.conversion_checks import Net
from tests.small_models import images


def network(forward):
    torch.manual_seed(0)
    layers = {name: nn.Conv2d(32, 32, 3, padding=1) for name in "abc"}
    ends = {"stem": nn.Conv2d(2, 32, 1), "head": nn.Linear(32, 3), "norm": nn.BatchNorm2d(32)}
    return Net(lambda m, x: m.head(forward(m, m.stem(x)).mean((2, 3))), **layers, **ends).eval()


def converted(forward, activations="int8", **options):
    model = network(forward)
    return qt.convert(model, (images(),), "twn", activations=activations, **options)


def roundings(graph):
    nodes = graph.trace.module.graph.nodes
    return [node.args[1] for node in nodes if node.target is quantize_input][1:-1]


def block(m, x):
    y = m.norm(m.b(m.a(x).relu()))
    y += x
    return m.c(y.relu_())


def side_by_side(m, x):
    return (m.a(x) + m.b(x)).relu()


def pooled(m, x):
    return m.b(F.max_pool2d(m.a(x).relu(), 2))


def curved(m, x):
    return m.b(F.silu(m.a(x) * 2))


def pooled_last(m, x):
    return F.max_pool2d(m.a(x).relu(), 2)


def overwritten(m, x):
    x += m.b(m.a(x))
    return x


@pytest.mark.parametrize(
    ("forward", "expected"),
    [
        (block, ["a", "b", "b#sum", "c", "c#output"]),
        (side_by_side, ["a", "a#sum", "b#sum", "a#output"]),
        (pooled, ["a", "b", "b#output"]),
        (pooled_last, ["a", "a#output"]),
        (curved, ["a", "a#sum", "b", "b#output"]),
        (overwritten, ["stem#output", "a", "b", "b#sum", "b#output"]),
    ],
)
def test_each_value_has_one_rounding_and_stays_near_float(forward, expected):
    model = converted(forward)
    assert roundings(model.quantization.eval_graph) == expected
    plain = converted(forward, "float")(images())
    torch.testing.assert_close(model(images()), plain, atol=0.02 * plain.abs().max().item(), rtol=0)


def test_a_layer_with_float_activations_gets_its_input_unrounded():
    model = converted(pooled, keep=["b"])
    assert model.quantization.eval_graph.roundings.sums.keys() == {"stem"}


def test_thresholds_keep_every_sum_exact():
    recipe = qt.Recipe(layers={"b": {"activations": "ternary"}})
    assert not converted(block, recipe=recipe).quantization.on_bytes


def test_training_rounds_the_same_values_under_stochastic_depth():
    def dropped(m, x):
        y = m.b(m.a(x))
        return m.c(x + (y * torch.rand_like(y[:, :1, :1, :1]).round() if m.training else y))

    model = converted(dropped).train()
    assert set(roundings(model.quantization.train_graph)) == {"a", "b", "c", "c#output"}
    model(images()).sum().backward()
    assert model.get_parameter("stem.weight").grad.abs().min() > 0


def test_a_range_ends_where_its_activation_does():
    model = converted(lambda m, x: m.b(F.hardswish(m.a(F.relu6(50 * x)) * 50))).quantization
    assert 5.999 < 255 * model.input_quantizer("a").scale <= 6
    total = model.input_quantizer("a#sum")
    assert total.zero_point * total.scale == pytest.approx(3, abs=float(total.scale))


def test_copies_and_checkpoints_give_the_same_bits(tmp_path):
    model, x, path = converted(block, "int6"), images(), tmp_path / "model.safetensors"
    qt.save(model, path)
    assert read_json_header(path, "checkpoint", 3, "")["checkpoint_version"] == 3
    loaded = qt.load(path, network(block))
    for other in (loaded, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(other(x), model(x))


def test_half_precision_and_back_keeps_the_model():
    model, x = converted(block), images()
    before = model(x)
    torch.testing.assert_close(
        model.half().float()(x), before, atol=0.02 * before.abs().max().item(), rtol=0
    )


def test_a_weight_that_also_serves_a_linear_takes_bytes_only_in_its_convolution():
    def reused(m, x):
        y = m.a(x)
        return y + F.linear(y.new_ones(len(y), 288), m.a.weight.flatten(1))[..., None, None]

    assert list(converted(reused).quantization.on_bytes) == ["stem", "a"]


def test_a_sum_is_settled_only_where_the_file_folds_the_same_steps():
    model = converted(lambda m, x: m.b(F.batch_norm(m.a(x), None, None, training=True)))
    assert [bool(model.quantization.whole_sum(name).steps.any()) for name in "ab"] == [False, True]
