import json
import shutil

import numpy as np
import onnx
import pytest

from quantize_tool.formats.layers import KERNEL_DOMAIN
from quantize_tool.runtime import library_path
from tests.deployment.conftest import FILES

pytestmark = pytest.mark.deployment

PROGRAM = """
import importlib.util, json, sys
import numpy, onnxruntime

assert onnxruntime.__version__.startswith("1.20.")
assert not any(map(importlib.util.find_spec, ["torch", "onnx", "quantize_tool"]))
file, *library = sys.argv[1:]
options = onnxruntime.SessionOptions()
for path in library:
    options.register_custom_ops_library(path)
session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
print(json.dumps(session.run(None, dict(numpy.load("feed.npz")))[0].tolist()))
"""


def test_onnxruntime_1_20_alone_matches_pytorch(exports, environment):
    environment.install("--no-deps", "onnxruntime==1.20.1", "numpy")
    np.savez(environment.folder / "feed.npz", **exports.feed)

    def run(*arguments):
        return json.loads(environment.run("python", "-c", PROGRAM, *arguments))

    for name in FILES:
        exports.check(name, run(exports.folder / f"{name}.onnx"))

    # Without the functions of its layers, only the kernels can run the file.
    library = shutil.copy(library_path(), environment.folder)
    for name in ("portable", "portable-coded"):
        file = onnx.load(exports.folder / f"{name}.onnx")
        kept = [function for function in file.functions if function.domain != KERNEL_DOMAIN]
        assert len(kept) < len(file.functions)
        del file.functions[:]
        file.functions.extend(kept)
        onnx.save(file, kernels_only := environment.folder / "kernels_only.onnx")
        for path in (exports.folder / f"{name}.onnx", kernels_only):
            exports.check(name, run(path, library))
