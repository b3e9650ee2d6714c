"""Runs a stored file on the installed package's kernels. Every wheel must pass this."""

import sys
from pathlib import Path

import numpy as np
import onnx

import quantize_tool as qt
from quantize_tool.formats.layers import KERNEL_DOMAIN
from quantize_tool.runtime.session import create_session

stored = Path(__file__).parents[1] / "fixtures" / "version1"
feed = dict(np.load(stored / "expected.npz"))
expected = feed.pop("output")

# Without the functions of its layers, only the kernels can run the file.
file = onnx.load(stored / "model.onnx")
kept = [function for function in file.functions if function.domain != KERNEL_DOMAIN]
assert len(kept) < len(file.functions)
del file.functions[:]
file.functions.extend(kept)

kernels_only = create_session(file.SerializeToString(), kernels=True)
for session in (qt.open_session(stored / "model.onnx"), kernels_only):
    np.testing.assert_allclose(session.run(None, feed)[0], expected, atol=1e-4)
assert qt.read_layers(stored / "model.onnx")
assert "torch" not in sys.modules
