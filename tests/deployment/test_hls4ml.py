"""`qonnx` files in hls4ml's C simulation, prepared as docs/fpga.md says."""

import numpy as np
import pytest

import quantize_tool as qt
from benchmarks.fpga import simulated
from tests.targets import circuits

pytestmark = pytest.mark.deployment


@pytest.mark.parametrize(
    ("network", "scheme"),
    [("dense", "xnor"), ("plain", "xnor"), ("residual", "tnn"), ("residual", "twn")],
)
def test_the_simulation_gives_the_files_results(network, scheme, tmp_path):
    x = circuits.exported(getattr(circuits, network), scheme, path := tmp_path / "m.onnx").numpy()
    session = qt.open_session(path)
    expected = np.concatenate([session.run(None, {"input": row[None]})[0] for row in x])
    assert expected.std(0).min() > 0.01
    gaps = np.abs(simulated(path, x, tmp_path / "project") - expected).max(1)
    # A value on the edge of a level may fall on its other side in fixed point.
    assert np.mean(gaps < 1e-4) > 0.9
