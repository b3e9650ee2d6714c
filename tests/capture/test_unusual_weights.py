"""Weights that are frozen, masked, lazy or narrow, or that no plain layer uses."""

import math

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.optim.swa_utils import AveragedModel

import quantize_tool as qt
from quantize_tool.graph.architecture import tracked_norms
from tests.conversion_checks import (
    Net,
    check_conversion,
    float_outputs,
    mlp,
    notes,
    quantized_layers,
)

X = torch.randn(32, 4, generator=torch.Generator().manual_seed(0))
BINS = torch.arange(16.0).view(1, 16)


def with_table(values):
    table = nn.Linear(16, len(values), bias=False).requires_grad_(False)
    table.weight.copy_(values)
    body = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 16))
    return Net(lambda m, x: m.table(m.body(x).softmax(1)), body=body, table=table).eval()


def fixed(model, example=(X,)):
    sites = qt.convert(model, example).quantization.sites
    return {name for name, site in sites.items() if site.is_fixed}


@pytest.mark.parametrize(
    ("values", "scheme", "all_frozen"),
    [(BINS, "int8", False), (BINS / 15, "int8", True), (BINS.sqrt(), "float", False)],
)
def test_a_fixed_table_keeps_its_values(values, scheme, all_frozen, tmp_path):
    model = with_table(values)
    converted = qt.convert(model.requires_grad_(False) if all_frozen else model, (X,))
    qt.finetune(converted, [X], teacher=model, epochs=3)
    schemes = {name: config.scheme for name, config in converted.quantization.plan.items()}
    assert schemes == {"body.0": "int8", "body.2": "ttq", "body.4": "int8", "table": scheme}
    assert torch.equal(converted.table.weight, values)
    if scheme == "int8":
        qt.save(converted, tmp_path / "model.safetensors")
        loaded = qt.load(tmp_path / "model.safetensors", model)
        used = loaded.quantization.quantize_weight("table", loaded.table.weight)
        torch.testing.assert_close(used, values, rtol=1e-6, atol=0)


def test_filters_and_position_tables_are_fixed_but_frozen_word_vectors_are_not():
    def forward(m, ids):
        hidden = m.words(ids) + m.positions(torch.arange(ids.shape[1]))
        return m.net(m.blur(hidden.transpose(1, 2)).transpose(1, 2))

    blur = nn.Conv1d(4, 4, 5, groups=4).requires_grad_(False)
    blur.weight[:] = torch.linspace(-2, 2, 5).square().neg().exp()
    waves = (torch.arange(9.0)[:, None] * torch.tensor([1, 1, 0.1, 0.1]) + math.pi / 2).sin()
    tables = {"words": torch.randn(20, 4), "positions": waves}
    frozen = {name: nn.Embedding.from_pretrained(values) for name, values in tables.items()}
    model = Net(forward, blur=blur, net=mlp(), **frozen)
    assert fixed(model, (torch.randint(20, (2, 7)),)) == {"blur", "positions"}


def test_a_frozen_backbone_is_quantized_and_the_user_is_told():
    backbone = nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(5)))
    converted = qt.convert(nn.Sequential(backbone.requires_grad_(False), mlp()), (X,))
    assert converted.quantization.plan["0.2"].scheme == "ttq"
    assert not converted.get_parameter("0.2.weight").requires_grad
    assert "only the scales of 5 frozen layer(s)" in notes(converted)


def test_a_wholly_frozen_model_trains_its_layers_and_not_its_constants():
    model = Net(lambda m, x: m.net(x - m.mean), net=mlp(), mean=nn.Parameter(torch.ones(1, 4)))
    converted = qt.convert(AveragedModel(model).requires_grad_(False), (X,))
    trainable = {n for n, p in converted.module.named_parameters() if p.requires_grad}
    assert trainable == {name for name, _ in model.named_parameters()} - {"mean"}
    assert "Every parameter was frozen" in notes(converted)


def test_pruned_zeros_stay_zero():
    prune.l1_unstructured((model := mlp())[2], "weight", 0.5)
    converted = qt.convert(model, (X,))
    qt.finetune(converted, [X], teacher=model, epochs=3)
    layer = converted.get_submodule("2")
    used = converted.quantization.quantize_weight("2", layer.weight_orig * layer.weight_mask)
    assert used.any() and not used[model[2].weight_mask == 0].any()


def test_lazy_layers_with_loaded_weights_convert_and_a_fresh_one_opens_the_checkpoint(tmp_path):
    def lazy():
        return nn.Sequential(nn.LazyLinear(6), nn.LazyBatchNorm1d(), nn.LazyLinear(2)).eval()

    (trained := lazy())(X)
    (model := lazy()).load_state_dict(trained.state_dict())
    converted = qt.convert(model, (X,))
    torch.testing.assert_close(float_outputs(converted, (X,)), [trained(X)])
    qt.finetune(converted, [X], teacher=model, epochs=1)
    qt.save(converted, tmp_path / "model.safetensors")
    assert torch.equal(qt.load(tmp_path / "model.safetensors", fresh := lazy())(X), converted(X))
    assert fresh[0].has_uninitialized_params()


@pytest.mark.parametrize("cast", ["half", "bfloat16", "double"])
def test_other_precisions_become_float32(cast):
    example = (getattr(X, cast)(),)
    model = Net(
        lambda m, x: m.net(getattr(x, cast)().to(m.dtype) * m.gain).to(dtype=example[0].dtype),
        net=getattr(mlp(), cast)(),
        dtype=example[0].dtype,
        gain=example[0][0],
    ).eval()
    converted = qt.convert(model, example)
    expected = [model(*example).float()]
    torch.testing.assert_close(float_outputs(converted, example), expected, atol=0.01, rtol=0)
    assert qt.finetune(converted, [example], teacher=model, epochs=1).losses
    assert torch.equal(converted(*example), converted(example[0].float()))
    assert {p.dtype for p in converted.parameters()} == {torch.float32}
    assert model.net[0].weight.dtype == example[0].dtype


def test_synchronised_and_frozen_batch_norm_are_batch_norms():
    frozen = pytest.importorskip("torchvision").ops.FrozenBatchNorm2d(4, eps=0.1)
    for tensor in frozen.buffers():
        tensor.uniform_(0.5, 2)
    model = nn.Sequential(
        nn.Conv2d(2, 4, 1), nn.SyncBatchNorm(4), nn.Conv2d(4, 4, 1), frozen
    ).eval()
    converted = qt.convert(model, example := (X.view(4, 2, 4, 4),))
    assert len(tracked_norms(converted)) == 2
    torch.testing.assert_close(float_outputs(converted, example), [model(*example)])
    converted.train()(*example)
    assert converted.get_buffer("1.running_mean").any()
    assert torch.equal(converted.get_buffer("3.running_mean"), frozen.running_mean)


@pytest.mark.slow
def test_experts_in_all_their_forms(path):
    def forward(m, x):
        hidden = torch.einsum("bi,eio->ebo", x, m.up).relu()
        hidden = torch.baddbmm(m.shift[:, None, None], torch.bmm(hidden, m.down.mT), m.again)
        hidden = (hidden @ m.stacked).permute(1, 0, 2)
        hidden = torch.bmm(hidden, m.shared.expand(hidden.shape[0], -1, -1)).sum(1)
        hidden = (hidden[:, None] @ m.routed[m.gate(x).argmax(1)])[:, 0]
        return torch.einsum("bi,oi", torch.tensordot(hidden, m.dotted, 1).sum(1), m.flat)

    shapes = {"up": (3, 4, 6), "down": (3, 5, 6), "again": (3, 5, 7), "stacked": (3, 7, 8)}
    shapes |= {"shared": (1, 8, 9), "routed": (3, 9, 10), "dotted": (10, 2, 11), "flat": (12, 11)}
    weights = {name: nn.Parameter(torch.randn(shape) / 2) for name, shape in shapes.items()}
    gate = nn.Linear(4, 3)
    model = Net(forward, gate=gate, shift=nn.Parameter(torch.zeros(3)), **weights)
    converted = check_conversion(model, (X[:4],), path, keep=["gate=float"])
    assert quantized_layers(converted) == set(shapes)
    sites = converted.quantization.sites
    assert [sites[name].channels for name in shapes] == [6, 5, 7, 8, 9, 10, 11, 12]
