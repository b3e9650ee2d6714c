from pathlib import Path

import pytest

from benchmarks.browser import chromium

pytestmark = pytest.mark.deployment


def test_onnxruntime_web_matches_pytorch(exports):
    targets = [file.stem for file in exports.folder.glob("*.onnx")]
    assert {"portable", "ort", "portable-coded", "standard-coded"} <= set(targets)
    inputs = {
        name: {"type": x.dtype.name, "shape": x.shape, "values": x.ravel().tolist()}
        for name, x in exports.feed.items()
    }
    site = {"exports": exports.folder, "dist": chromium.package("onnxruntime-web") / "dist"}
    module = Path(__file__).with_name("exported_files.mjs")
    outputs = chromium.run_module(module, {"targets": targets, "inputs": inputs}, site)
    for target in targets:
        exports.check(target, outputs[target])
