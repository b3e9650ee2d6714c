import onnxruntime
import pytest
import torch
from torch import nn

import quantize_tool as qt

EXAMPLE = (torch.randn(16, 2, 6, 6, generator=torch.Generator().manual_seed(0)),)


@pytest.fixture
def trained():
    """Every layer of the package in one model, after some steps from scratch."""
    model = nn.Sequential(
        qt.nn.TernaryConv2d(
            2, 8, 3, padding=1, padding_mode="reflect", scheme="ttq:threshold=0.05"
        ),
        nn.BatchNorm2d(8),
        qt.nn.Sign(),
        qt.nn.BinaryConv2d(8, 8, 3, groups=2),
        nn.Flatten(2),
        qt.nn.TernaryConv1d(8, 6, 3, scheme="twn"),
        qt.nn.Step("bireal"),
        qt.nn.BinaryConv1d(6, 4, 3, stride=2),
        nn.Flatten(),
        qt.nn.TernaryLinear(24, 16, scheme="bitnet"),
        qt.nn.TopK(8),
        qt.nn.TernaryLinear(16, 16),
        qt.nn.Hadamard(16),
        qt.nn.BinaryLinear(16, 12),
        nn.BatchNorm1d(12),
        qt.nn.Round(),
        nn.Linear(12, 3),
    )
    optimizer, losses = torch.optim.Adam(model.parameters(), 1e-2), []
    for _ in range(40):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(*EXAMPLE), torch.arange(16) % 3)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 2
    assert all(p.grad is not None for p in model.parameters() if p.requires_grad)
    return model.eval()


def assert_file_matches(path, model):
    session = onnxruntime.InferenceSession(path)
    (found,) = session.run(None, {session.get_inputs()[0].name: EXAMPLE[0].numpy()})
    torch.testing.assert_close(torch.from_numpy(found), model(*EXAMPLE))


@pytest.mark.slow
def test_export_without_convert_packs_the_weights(trained, path):
    qt.export(trained, EXAMPLE, path)
    encodings = [layer.encoding for layer in qt.read_layers(path)]
    assert encodings == ["ternary", "binary"] * 2 + ["ternary", "ternary", "binary"]
    assert_file_matches(path, trained)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_plain_onnx_export(trained, path):
    torch.onnx.export(trained, EXAMPLE, path, verbose=False)
    assert_file_matches(path, trained)


def test_convert_keeps_each_layers_scheme_and_scales(trained):
    converted = qt.convert(trained, EXAMPLE, "binary", keep=["16=float"])
    assert converted.quantization.plan["0"].scheme == "ttq:threshold=0.05"
    torch.testing.assert_close(converted(*EXAMPLE), trained(*EXAMPLE))
    assert trained[0].weight_quantizer.tracking


def test_the_threshold_follows_the_weights():
    layer = qt.nn.TernaryLinear(4, 1, bias=False, scheme="ttq:threshold=0.3")
    layer.weight.data = torch.tensor([[10.0, 2.9, -3.1, -2.0]])
    assert layer(torch.eye(4)).sign().flatten().tolist() == [1, 0, -1, 0]


def test_binary_weights_have_one_magnitude_in_each_channel():
    layer = qt.nn.BinaryLinear(3, 2, bias=False, dtype=torch.float64)
    layer.weight.data = torch.tensor([[1.0, -5, 0], [-1, -1, 1]], dtype=torch.float64)
    assert layer(torch.eye(3).double()).T.tolist() == [[2, -2, 2], [-1, -1, 1]]


def test_a_scheme_of_the_other_kind_is_refused():
    with pytest.raises(qt.InputError, match="BinaryLinear needs a binary scheme"):
        qt.nn.BinaryLinear(4, 4, scheme="ttq")
