import pytest
import torch

import quantize_tool as qt
from quantize_tool.capture.backends import exact_float32
from tests.conversion_checks import mlp

BACKENDS = torch.backends
SWITCHES = (BACKENDS, BACKENDS.cuda.matmul, BACKENDS.cudnn.conv, BACKENDS.mkldnn.matmul)


@pytest.fixture(autouse=True)
def default_switches():
    yield
    for switch in SWITCHES:
        switch.fp32_precision = "none"
    BACKENDS.cudnn.allow_tf32 = True


def precisions():
    return [switch.fp32_precision for switch in SWITCHES]


@pytest.mark.parametrize(
    ("switch", "precision"),
    [(BACKENDS, "ieee"), (BACKENDS.cudnn.conv, "ieee"), (BACKENDS.cuda.matmul, "tf32")],
)
def test_the_precision_switches_are_no_obstacle(switch, precision, path):
    switch.fp32_precision = precision
    model, x, before = mlp(), torch.randn(64, 4), precisions()
    converted = qt.convert(model, (x,))
    qt.finetune(converted, [x], model, epochs=0)
    qt.export(converted, (x,), path)
    assert precisions() == before


@pytest.mark.parametrize(("device", "switch"), [("cuda", SWITCHES[1]), ("cpu", SWITCHES[3])])
def test_reduced_precision_is_off_for_the_block_alone(device, switch):
    BACKENDS.fp32_precision = "tf32"
    with exact_float32(torch.device(device)):
        assert switch.fp32_precision == "ieee"
    assert switch.fp32_precision == "tf32"
    BACKENDS.fp32_precision = "none"
    assert switch.fp32_precision == "none"
