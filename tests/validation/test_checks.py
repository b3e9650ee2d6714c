import numpy as np
import onnx
import pytest
import torch
from torch import nn

import quantize_tool as qt
from quantize_tool.runtime import low_memory
from quantize_tool.runtime.session import create_session
from quantize_tool.targets.ort import validation as rounding
from quantize_tool.validation import checks
from quantize_tool.validation.comparison import _attention_noise, difference
from quantize_tool.validation.samples import make_samples
from tests.small_models import ConvNet, change_array, edited_copy, images, seeded


@pytest.fixture(scope="module", params=["portable", "ort"])
def exported(request, tmp_path_factory):
    model = qt.convert(seeded(ConvNet), (images(),), "ttq", activations="ternary")
    for parameter_name, parameter in model.named_parameters():
        if parameter_name.endswith("log_negative"):
            parameter.data += 0.3
    path = tmp_path_factory.mktemp("exported") / "model.onnx"
    result = qt.export(model, (images(),), path, target=request.param)
    assert result.batch_sizes == (1, 2, 5)
    assert result.largest_difference < 1e-4
    return model, path


def other_codes(packed):
    packed[0, 0] = 0 if packed[0, 0] > 121 else 242
    return packed


def one_scale_up(scale):
    scale[0] *= 1.2
    return scale


def one_channel_shifted(thresholds):
    thresholds[:, 0] = 9
    return thresholds


CORRUPTIONS = {
    "packed": other_codes,
    "positive_scale": one_scale_up,
    "negative_scale": lambda scale: scale * np.float32(1.1),
    "bias": lambda bias: bias + np.float32(0.01),
    "input_scale": lambda scale: np.array(scale * np.float32(1.05)),
    "thresholds": one_channel_shifted,
}


@pytest.mark.parametrize("role", CORRUPTIONS)
@pytest.mark.parametrize("layer", ["middle", "hidden"])
def test_a_corrupt_array_is_caught_by_contents_and_by_replay(
    exported, layer, role, tmp_path, monkeypatch
):
    model, path = exported
    corrupt = edited_copy(
        path, tmp_path / "m.onnx", lambda file: change_array(file, layer, role, CORRUPTIONS[role])
    )
    with pytest.raises(qt.ValidationError, match=f"Layer {layer}: `{role}` differs"):
        qt.validate(model, (images(),), corrupt)
    monkeypatch.setattr(checks, "check_contents", lambda stored, expected: None)
    with pytest.raises(qt.ValidationError, match="differs between onnxruntime and PyTorch"):
        qt.validate(model, (images(),), corrupt)


@pytest.mark.parametrize(("right", "wrong"), [("Relu", "Abs"), ("Less", "Greater"), ("Neg", "Abs")])
def test_a_wrong_function_body_is_caught(exported, right, wrong, tmp_path):
    def edit(file):
        for node in (node for function in file.functions for node in function.node):
            node.op_type = wrong if node.op_type == right else node.op_type

    model, path = exported
    with pytest.raises(qt.ValidationError, match="differs between onnxruntime and PyTorch"):
        qt.validate(model, (images(),), edited_copy(path, tmp_path / "m.onnx", edit))


def test_an_invalid_code_is_caught(exported, tmp_path):
    def edit(file):
        change_array(file, "hidden", "packed", lambda packed: np.full_like(packed, 250))

    model, path = exported
    with pytest.raises(qt.ValidationError, match="250"):
        qt.validate(model, (images(),), edited_copy(path, tmp_path / "m.onnx", edit))


def test_a_file_of_another_origin_is_bad_input(exported, tmp_path):
    model, path = exported
    foreign = edited_copy(path, tmp_path / "m.onnx", lambda f: f.ClearField("metadata_props"))
    with pytest.raises(qt.InputError, match="not written by quantize-tool"):
        qt.validate(model, (images(),), foreign)


def test_another_model_does_not_pass(exported):
    other = qt.convert(seeded(ConvNet), (images(),), "xnor")
    with pytest.raises(qt.ValidationError, match="Layer middle is Conv2d_ternary_ternary"):
        qt.validate(other, (images(),), exported[1])


def test_a_big_model_is_checked_without_folding_and_says_so(exported, tmp_path, monkeypatch):
    model, path = exported
    assert not qt.validate(model, (images(),), path).notes
    monkeypatch.setattr(low_memory, "MOST_WEIGHTS_TO_FOLD", 10)
    assert "layer by layer" in qt.validate(model, (images(),), path).notes[0]


@pytest.mark.slow
def test_flips_at_a_threshold_are_tolerated(tmp_path):
    layers = [nn.Linear(64, 64) for _ in range(4)]
    x = torch.randn(5, 64)
    model = qt.convert(seeded(nn.Sequential, *layers), (x,), "xnor")
    # Put each channel's threshold right on the value that the first row gives it.
    quantizer, seen = model.quantization.input_quantizer("1"), []
    hook = quantizer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    with torch.no_grad():
        model(x)
        quantizer.centre.copy_(seen[0][0] / quantizer.log_scale.exp())
    hook.remove()
    path = tmp_path / "m.onnx"
    assert qt.export(model, (x,), path).largest_difference < 1e-4

    # Noise of a few units in the last place, as another processor would add, flips those values.
    def add_noise(file):
        change_array(file, "0", "bias", lambda bias: bias - np.float32(8e-6) * np.abs(bias))

    noisy = edited_copy(path, tmp_path / "noisy.onnx", add_noise)
    found = torch.from_numpy(create_session(noisy).run(None, {"input": x.numpy()})[0])
    assert difference("", model(x).detach(), found).size > 0.05
    assert qt.validate(model, (x,), noisy).largest_difference < 1e-4


def test_a_product_that_is_wrong_only_when_rounding_is_caught(tmp_path, monkeypatch):
    x = torch.randn(2, 40)
    model = qt.convert(nn.Sequential(nn.Linear(40, 6)), (x,), "twn", quantize_all=True)
    qt.export(model, (x,), tmp_path / "m.onnx", target="ort")
    switch_off = rounding.without_rounding

    def also_change_the_codes(file: onnx.ModelProto):
        file.graph.initializer[0].raw_data = bytes(len(file.graph.initializer[0].raw_data))
        return switch_off(file)

    monkeypatch.setattr(rounding, "without_rounding", also_change_the_codes)
    with pytest.raises(qt.ValidationError, match="8-bit product of layer 0"):
        qt.validate(model, (x,), tmp_path / "m.onnx")


def test_samples_have_distinct_rows_and_another_size(exported):
    samples = make_samples(
        exported[0], {"image": images(1)}, {"image": ["batch", 2, "h", "w"]}, (1, 2, 5)
    )
    shapes = [tuple(sample.feed["image"].shape) for sample in samples]
    assert shapes == [(1, 2, 6, 6), (2, 2, 6, 6), (5, 2, 6, 6), (1, 2, 7, 7)]
    assert len(samples[2].feed["image"].unique(dim=0)) == 5


@pytest.mark.parametrize("masked", [-torch.inf, torch.finfo(torch.float32).min])
def test_a_masked_value_does_not_hide_a_difference(masked):
    expected, found = torch.tensor([masked, 2.0, 1.0]), torch.tensor([masked, 2.0, 1.5])
    assert difference("", expected, found).size == 0.25


def test_nan_never_passes():
    assert difference("", torch.ones(2), torch.tensor([1, torch.nan])).size == torch.inf
    with pytest.raises(qt.ValidationError, match="NaN in PyTorch"):
        difference("", torch.tensor([torch.nan]), torch.tensor([torch.nan]))


def test_attention_is_allowed_only_the_last_bit_of_its_scores():
    query, key, value = torch.randn(3, 1, 2, 40, 16, generator=torch.Generator().manual_seed(0))
    assert _attention_noise(query, key, value, None) < 1e-5
    query = 300 * query[..., :1, :] + query
    key = query[..., :1, :] + key / 300
    attend = torch.nn.functional.scaled_dot_product_attention
    exact = attend(query.double(), key.double(), value.double())
    gap = float((attend(query, key, value) - exact).abs().max())
    assert 1e-3 < gap <= _attention_noise(query, key, value, None) < 100 * gap
