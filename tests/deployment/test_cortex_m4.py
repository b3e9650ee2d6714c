"""The `c` target, cross-compiled and run on an emulated Cortex-M4."""

import numpy as np
import pytest
import torch
from torch import nn

import quantize_tool as qt
from benchmarks.microcontroller import cortex_m4

pytestmark = pytest.mark.deployment


def test_it_computes_what_pytorch_does_in_the_memory_that_was_reported(tmp_path):
    torch.manual_seed(0)
    layers = nn.Sequential(
        *(nn.Conv1d(8, 16, 3), nn.ReLU(), nn.Conv1d(16, 32, 3), nn.Tanh(), nn.MaxPool1d(2)),
        *(nn.Flatten(), nn.Linear(32 * 8, 10), nn.Softmax(1)),
    )
    x = torch.randn(16, 8, 20)
    model = qt.convert(layers.eval(), (x,), "twn", activations="int8")
    reported = qt.export(model, (x,), tmp_path / "net.c", target="c")
    run = cortex_m4.run(tmp_path, x.numpy())
    np.testing.assert_allclose(run.outputs, model(x).detach(), atol=1e-3)
    # A compiler may build small constants into the code. One variable remembers a NaN.
    assert reported.flash_bytes - 100 <= run.constants <= reported.flash_bytes
    assert run.variables == reported.ram_bytes + 4
    products = 18 * 16 * 8 * 3 + 16 * 32 * 16 * 3 + 256 * 10
    assert products < run.instructions < 12 * products
