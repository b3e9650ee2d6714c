import json

import pytest
import safetensors
import safetensors.torch
import torch
from torch import nn

import quantize_tool as qt
from quantize_tool.graph.kept_ranges import kept_ranges
from quantize_tool.outputs.checkpoint_file import read_header
from tests.small_models import ConvNet, convert_on_levels, images, seeded


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    model = qt.convert(seeded(ConvNet), (images() + 3,), "ttq", activations="ternary")
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
    model.quantization.weight_quantizer("middle").tracking = True
    model.quantization.metadata = {"class_names": ["a", "b", "ü"]}
    path = tmp_path_factory.mktemp("saved") / "model.safetensors"
    qt.save(model, path)
    return model, path


def with_header(source, target, **changes):
    with safetensors.safe_open(source, "pt") as file:
        header = json.loads(file.metadata()["quantize_tool"]) | changes
    tensors = safetensors.torch.load_file(source)
    safetensors.torch.save_file(tensors, target, {"quantize_tool": json.dumps(header)})
    return target


def test_loading_gives_the_saved_model_and_leaves_the_architecture_alone(saved, tmp_path):
    model, path = saved
    architecture = ConvNet()
    before = {name: tensor.clone() for name, tensor in architecture.state_dict().items()}
    loaded = qt.load(path, architecture)
    for name, weight in model.named_parameters():
        assert torch.equal(loaded.get_parameter(name), weight)
    assert torch.equal(loaded(images()), model(images()))
    assert all(torch.equal(architecture.state_dict()[name], before[name]) for name in before)
    qt.save(loaded, tmp_path / "again")
    assert read_header(tmp_path / "again") == read_header(path)


class WithExtraLayer(ConvNet):
    def __init__(self):
        super().__init__()
        self.extra = nn.Linear(3, 3)

    def forward(self, image):
        return self.extra(super().forward(image))


class WithoutHidden(ConvNet):
    def __init__(self):
        super().__init__(12)
        self.hidden = nn.Identity()


@pytest.mark.parametrize(
    ("architecture", "cause"),
    [
        (lambda: ConvNet(width=9), "size mismatch"),
        (lambda: ConvNet(stride=2), r"stride=\[2, 2\]"),
        (lambda: ConvNet(activation=nn.GELU()), "only the model uses gelu"),
        (WithExtraLayer, "extra.weight"),
        (WithoutHidden, "layer hidden that the model lacks"),
        (lambda: nn.Linear(4, 4), "does not fit the model"),
    ],
)
def test_a_wrong_architecture_is_refused(saved, architecture, cause):
    with pytest.raises(qt.InputError, match=f"{cause}.*Give the architecture that was converted"):
        qt.load(saved[1], architecture())


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"checkpoint_version": 4}, "version 4 checkpoint. Upgrade"),
        ({"checkpoint_version": None}, "not a whole quantize-tool checkpoint"),
        ({"plan": [1]}, "damaged"),
        ({"inputs": [{"name": "image"}]}, "damaged"),
        ({"arguments": {"image": {"tensor": "absent"}}}, "damaged"),
        (
            {"plan": {"middle": {"weights": "unheard-of", "activations": "float", "reason": ""}}},
            "Unknown scheme",
        ),
    ],
)
def test_a_header_that_cannot_be_used_is_refused(saved, changes, cause, tmp_path):
    with pytest.raises(qt.InputError, match=cause):
        qt.load(with_header(saved[1], tmp_path / "changed", **changes), ConvNet())


def test_other_files_are_refused(saved, tmp_path):
    (tmp_path / "cut").write_bytes(saved[1].read_bytes()[:-9])
    safetensors.torch.save_file({"weight": torch.ones(2)}, tmp_path / "plain")
    torch.save({}, tmp_path / "pickle")
    for path in [*tmp_path.iterdir(), tmp_path]:
        with pytest.raises(qt.InputError, match="not a whole quantize-tool checkpoint"):
            qt.load(path, ConvNet())
    with pytest.raises(qt.InputError, match="does not exist"):
        qt.load(tmp_path / "absent", ConvNet())


def test_what_cannot_be_saved_or_loaded_into_is_refused(saved, tmp_path, monkeypatch):
    model, path = saved
    with pytest.raises(qt.InputError, match="Only a converted model"):
        qt.save(ConvNet(), tmp_path / "m")
    with pytest.raises(qt.InputError, match="float model as the architecture"):
        qt.load(path, model)
    monkeypatch.setattr(model.quantization, "metadata", {"class_names": {"a set"}})
    with pytest.raises(qt.InputError, match="Cannot store"):
        qt.save(model, tmp_path / "m")
    assert not list(tmp_path.iterdir())


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(9, 4), nn.Linear(4, 9)
        self.head.weight = self.table.weight

    def forward(self, ids, *, gain=1.0):
        return self.head(self.table(ids)) * gain


def test_tied_weights_integer_inputs_and_fixed_arguments(tmp_path):
    ids = torch.tensor([[1, 8, 3], [0, 2, 2]])
    model = qt.convert(Tied().eval(), {"ids": ids, "gain": 2.0}, "binary")
    qt.save(model, tmp_path / "m")
    assert torch.equal(qt.load(tmp_path / "m", Tied())(ids, gain=2.0), model(ids, gain=2.0))


def test_the_output_ranges_of_a_fit_last_until_the_model_changes(tmp_path):
    model, x = seeded(ConvNet), torch.randn(64, *images().shape[1:])
    quantized = convert_on_levels(model, (x[:4],), "twn", activations="int8")
    qt.finetune(quantized, [x], model, epochs=0)
    ranges = kept_ranges(quantized)
    assert ranges["middle"][0] < 0 < ranges["middle"][1]
    qt.save(quantized, tmp_path / "fitted")
    assert kept_ranges(qt.load(tmp_path / "fitted", ConvNet())) == ranges
    quantized.middle.weight.data *= 3
    qt.save(quantized, tmp_path / "trained")
    assert not kept_ranges(quantized) and not read_header(tmp_path / "trained").output_ranges
