import copy
import re
from pathlib import Path

import pytest
import torch
from torch import nn

import quantize_tool as qt
from quantize_tool.capture.nodes import op_name
from quantize_tool.graph.quantizer_nodes import quantize_input
from quantize_tool.graph.walk import Walk
from quantize_tool.schemes import presets
from tests.conversion_checks import Net, backward, check_conversion

X = torch.randn(8, 2, 5, 5, generator=torch.Generator().manual_seed(0))


def forward(m, x):
    hidden = m.norm(m.stem(x)).relu()
    hidden = hidden + m.outer(m.inner(hidden).relu())
    pooled = hidden.mean((2, 3)).float() + torch.ones(6, dtype=x.dtype, device=x.device)
    return m.head(m.hidden(pooled).relu())


@pytest.fixture
def model():
    """The attributes are not in the order of the graph."""
    torch.manual_seed(0)
    return Net(
        forward,
        inner=nn.Conv2d(6, 6, 3, padding=1),
        head=nn.Linear(9, 3),
        stem=nn.Conv2d(2, 6, 3),
        norm=nn.BatchNorm2d(6),
        hidden=nn.Linear(6, 9),
        outer=nn.Conv2d(6, 6, 1),
    )


def weights(converted):
    return {name: choice.scheme for name, choice in converted.quantization.plan.items()}


def quantized_inputs(converted):
    with torch.no_grad():
        walk = Walk(converted.eval(), {"args_0": X})
        return {node.args[1]: walk.result(node) for node in walk if node.target is quantize_input}


@pytest.mark.parametrize(
    ("scheme", "codes", "levels"),
    [
        ("ttq", 3, None),
        ("twn", 3, None),
        ("bitnet", 3, 255),
        ("tnn", 3, 3),
        ("binary", 2, None),
        ("xnor", 2, 2),
    ],
)
def test_presets(model, scheme, codes, levels):
    converted = qt.convert(model, (X,), scheme)
    inner = dict.fromkeys(("inner", "outer", "hidden"), scheme)
    assert weights(converted) == {"stem": "int8", **inner, "head": "int8"}
    weight = converted.quantization.quantize_weight("inner", converted.inner.weight)
    assert len(weight[0].unique()) == codes
    inputs = quantized_inputs(converted)
    assert [n for n in inputs if "#" not in n] == (["stem", *inner, "head"] if levels else [])
    assert not levels or levels / 4 < len(inputs["outer"].unique()) <= levels


def test_a_quantizer_replaces_only_a_relu_that_feeds_nothing_else(model):
    converted = qt.convert(model, (X,), "xnor")
    for rewritten in (converted.quantization.eval_graph, converted.quantization.train_graph):
        assert rewritten.rectifying == {"outer"}
        assert sum(op_name(node) == "relu" for node in rewritten.trace.module.graph.nodes) == 2
    # After the ReLU that stays, a threshold of zero would give every input the same level.
    assert 0.1 < (quantized_inputs(converted)["inner"] > 0).float().mean() < 0.6


def test_only_a_shortcut_projection_keeps_an_8_bit_input():
    def bottleneck(m, x):
        x = m.stem(x).relu()
        branch = m.expand(m.spatial(m.reduce(x).relu()).relu())
        return m.head((branch + m.norm(m.project(x))).relu().mean((2, 3)))

    pointwise = {name: nn.Conv2d(4, 4, 1) for name in ("reduce", "expand", "project")}
    others = {"spatial": nn.Conv2d(4, 4, 3, padding=1), "norm": nn.BatchNorm2d(4)}
    model = Net(bottleneck, stem=nn.Conv2d(2, 4, 3), head=nn.Linear(4, 3), **pointwise, **others)

    def fine_inputs(scheme, **options):
        layers = qt.summary(qt.convert(model, (X,), scheme, **options)).layers
        return {layer.name: layer.reason for layer in layers if layer.activations == "int8"}

    ends = {"stem": "first layer", "head": "last layer"}
    assert fine_inputs("xnor") == ends | {"project": "8-bit input on a shortcut"}
    assert fine_inputs("xnor", quantize_all=True) == {"stem": ""} and not fine_inputs("ttq")


@pytest.mark.slow
def test_step_activations(model, tmp_path):
    path = tmp_path / "model.onnx"
    converted = check_conversion(model, (X,), path, activations="step", modes_agree=False)
    low, high = quantized_inputs(converted)["outer"].unique()
    assert low == 0 < high


def test_top_k_activations(model, tmp_path):
    path = tmp_path / "model.onnx"
    converted = check_conversion(model, (X,), path, activations="topk:4", modes_agree=False)
    for name in ("inner", "outer", "hidden"):
        assert quantized_inputs(converted)[name].flatten(1).count_nonzero(1).tolist() == [4] * 8


def test_keep(model):
    converted = qt.convert(model, (X,), "twn", keep=["*er", "outer=float"], quantize_all=True)
    assert weights(converted) == {
        **{"stem": "twn", "inner": "int8", "outer": "float", "hidden": "twn", "head": "twn"}
    }


@pytest.mark.parametrize("name", ["table", "head"])
def test_a_tied_table_follows_the_scheme_and_is_kept_by_either_name(name):
    model = Net(lambda m, ids: m.head(m.table(ids)), table=nn.Embedding(9, 4), head=nn.Linear(4, 9))
    model.head.weight = model.table.weight
    example = (torch.randint(9, (2, 3)),)
    assert weights(qt.convert(model, example)) == {"table": "ttq"}
    assert weights(qt.convert(model, example, keep=[name])) == {"table": "int8"}


def test_each_matrix_left_in_float_has_its_reason():
    def forward(m, x):
        x = m.pair(m.linear(x), x) @ m.fixed + m.constant(torch.ones(4))
        return x @ m.mirrored + x @ m.mirrored.flip(0)

    linears = {name: nn.Linear(4, 4) for name in ("linear", "unused", "constant")}
    model = Net(forward, pair=nn.Bilinear(4, 4, 4), mirrored=nn.Parameter(torch.eye(4)), **linears)
    model.register_buffer("fixed", torch.eye(4))
    assert qt.convert(model, (torch.randn(2, 4),)).quantization.capture.left_alone == {
        "pair": (64, "used by bilinear, not as a layer's weight"),
        "fixed": (16, "a constant, not a parameter"),
        "unused": (16, "not used at inference, so not in the file"),
        "constant": (16, "its layer does not depend on the model's inputs"),
        "mirrored": (16, "its layers use differently computed forms of it"),
    }


def test_the_users_model_never_changes(model):
    before, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    model.norm.eval()
    converted = qt.convert(model, (X,), "tnn")
    assert torch.equal(torch.get_rng_state(), random_state)
    assert converted.training and model.training and not model.norm.training
    torch.testing.assert_close(converted.norm.state_dict(), model.norm.state_dict(), rtol=0, atol=0)
    backward(converted, (X,))
    torch.optim.SGD(converted.parameters(), 0.1).step()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_deepcopy_state_dict_and_to(model):
    converted = qt.convert(model.eval(), (X,), "ttq", activations="int8")
    assert set(model.state_dict()) < set(converted.state_dict())
    before, copied = converted(X), copy.deepcopy(converted)
    backward(copied.train(), (X,))
    torch.optim.Adam(copied.parameters(), 0.05).step()
    assert torch.equal(converted(X), before) and not torch.allclose(copied.eval()(X), before)
    converted.load_state_dict(copied.state_dict())
    assert torch.equal(converted(X), copied(X))
    for dtype in (torch.float64, torch.bfloat16):
        result = copy.deepcopy(converted).to(dtype)(X.to(dtype))
        torch.testing.assert_close(result, converted(X).to(dtype), atol=0.1, rtol=0.1)
    assert converted.to("meta")(X.to("meta")).is_meta


def test_max_norm_is_applied_to_the_copy_alone():
    model = nn.Embedding(9, 4, max_norm=0.5)
    converted = qt.convert(model, (torch.arange(9)[None],))
    assert converted.weight.norm(dim=1).max() <= 0.5 < model.weight.norm(dim=1).max()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scheme": "tqq"}, "Unknown scheme 'tqq'"),
        ({"keep": ["iner"]}, "matches no layer. Layers have names like inner"),
        ({"keep": ["*=float"]}, "nothing to quantize. Every layer is kept"),
        ({"model": nn.ReLU()}, "no convolution or linear layer"),
        ({"model": nn.LazyLinear(5)}, "Run the model once"),
        ({"example_inputs": (X[:0],)}, "empty"),
        ({"example_inputs": X.numpy()}, "ndarray cannot be used"),
    ],
)
def test_bad_input(model, options, message):
    with pytest.raises(qt.InputError, match=message):
        qt.convert(**{"model": model, "example_inputs": (X,), **options})


@pytest.mark.slow
def test_the_examples_in_the_docs_run(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "layers.md").read_text()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(presets, "_REGISTERED", {})
    torch.manual_seed(0)
    scope = {}
    for example in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(example, scope)
    assert str(scope["report"]) in page
    middle = qt.read_layers("half.onnx")[1]
    assert (middle.codes == 0).mean() == pytest.approx(0.5, abs=0.1)
