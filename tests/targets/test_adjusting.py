import pytest
import torch
from torch import nn

import quantize_tool as qt
from quantize_tool.lowering.lowering import lower
from quantize_tool.lowering.ranges import measure_ranges
from quantize_tool.schemes.weights import Int8Weights
from quantize_tool.targets.adjusting import adjusted
from quantize_tool.targets.standard.target import TARGET
from tests.small_models import convert_on_levels, images, seeded


class Bounded(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.last = (nn.Conv2d(2, 2, 3, padding=1) for _ in range(3))
        self.norm = nn.BatchNorm2d(2)

    def forward(self, x):
        x = nn.functional.relu6(self.first(20 * x))
        return self.last((self.norm(self.second(x)) * 3 + x).relu())


@pytest.fixture(scope="module")
def model():
    return convert_on_levels(seeded(Bounded), (images(),), "ttq", activations="int8")


def test_the_changes_are_small_and_leave_the_model_alone(model):
    first, second, _ = lower(model).layers
    halved, whole, _ = lower(adjusted(model, TARGET.adjustments)[0]).layers
    assert abs(first.codes).max() == 127 and abs(halved.codes).max() in (63, 64)
    errors = (2 * halved.codes.astype(int) - first.codes).reshape(2, -1)
    assert abs(errors.cumsum(1)).max() == 1
    assert whole.negative_scale == pytest.approx(second.negative_scale, rel=0.005)
    assert 255 * second.input_scale > 6 >= 255 * whole.input_scale > 5.999
    assert (lower(model).layers[0].codes == first.codes).all()


def test_ranges_are_taken_before_the_residual_and_not_of_the_last_layer(model):
    float_model, x = seeded(Bounded), images(64)
    first = float_model.first(20 * x).detach()
    ranges = measure_ranges(model, [{"x": part} for part in x.split(32)])
    assert ranges.keys() == {"first", "second"}
    assert ranges["first"] == pytest.approx(tuple(map(float, first.aminmax())), rel=0.1)
    second = 3 * float_model.norm(float_model.second(first.clamp(0, 6))).detach()
    # What the shortcut cannot lift above zero is lost to the ReLU in any case.
    assert second.min() < -8 and ranges["second"][0] == pytest.approx(-6, rel=0.1)
    assert ranges["second"][1] == pytest.approx(float(second.max()), rel=0.35)


class Lopsided(Int8Weights):
    def freeze(self, weight):
        frozen = super().freeze(weight)
        return frozen._replace(negative_scale=frozen.negative_scale * 0.7)


@pytest.mark.parametrize("target", ["standard", "qonnx"])
def test_two_scales_that_do_not_fit_a_byte_are_refused(target, tmp_path):
    x, scheme = torch.randn(2, 4), qt.Scheme("lopsided", Lopsided)
    model = qt.convert(nn.Sequential(nn.Linear(4, 4)), (x,), scheme, quantize_all=True)
    with pytest.raises(qt.InputError, match="This target cannot hold layer 0: its int8"):
        qt.export(model, (x,), tmp_path / "m.onnx", target=target)
    assert not list(tmp_path.iterdir())
