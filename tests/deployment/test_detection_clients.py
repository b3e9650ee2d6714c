"""A detector's folder in the object-detection pipelines of transformers.js and of Optimum."""

import json
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import quantize_tool as qt
from benchmarks.browser import chromium
from tests import detectors

pytestmark = pytest.mark.deployment
HERE = Path(__file__).parent

OPTIMUM = """
import json, sys
from optimum.onnxruntime import ORTModelForCustomTasks
from transformers import AutoImageProcessor, pipeline

root, pictures = json.loads(sys.argv[1]).values()
model = ORTModelForCustomTasks.from_pretrained(f"{root}/detector")
processor = AutoImageProcessor.from_pretrained(f"{root}/detector")
detect = pipeline("object-detection", model, image_processor=processor)
print(json.dumps([detect(f"{root}/{name}", threshold=0.5) for name in pictures]))
"""


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The folder, and a check of a client's boxes against the quantized PyTorch model's."""
    root = tmp_path_factory.mktemp("saved")
    original, processor = detectors.detr()
    original.save_pretrained(root / "float"), processor.save_pretrained(root / "float")
    # At the processor's own sizes, since each client resamples in its own way.
    pictures = detectors.scenes(2, ((48, 80), (80, 48)))
    detectors.save_images(root / "photos", pictures)
    options = {"plain_rounding": True, "save_pretrained": root / "detector"}
    model = qt.quantize(root / "float", root / "photos", "int4", **options).model

    @torch.no_grad()
    def check(found):
        for (image, _), things in zip(pictures, found, strict=True):
            outputs = model(processor(image, return_tensors="pt")["pixel_values"])
            (wanted,) = processor.post_process_object_detection(outputs, 0.5, [image.size[::-1]])
            names = [detectors.COLOURS[label] for label in wanted["labels"]]
            assert names and [thing["label"] for thing in things] == names
            for thing, score, box in zip(things, wanted["scores"], wanted["boxes"], strict=True):
                assert thing["score"] == pytest.approx(float(score), abs=1e-3)
                assert list(thing["box"].values()) == pytest.approx(box.tolist(), abs=1.01)

    job = {"root": str(root), "pictures": ["photos/000.png", "photos/001.png"]}
    return SimpleNamespace(root=root, job=job, check=check)


def test_transformers_js_in_chromium(saved):
    site = {"saved": saved.root, **chromium.transformers_js()}
    saved.check(chromium.run_module(HERE / "detection.mjs", saved.job | {"root": "/saved"}, site))


def test_transformers_js_in_node(saved):
    program = """
    import run from "./detection.mjs";
    console.log(JSON.stringify(await run(JSON.parse(process.argv[1]))));
    """
    command = ["node", "--input-type=module", "--eval", program, json.dumps(saved.job)]
    saved.check(json.loads(subprocess.check_output(command, cwd=HERE)))


def test_optimum(saved, optimum):
    saved.check(json.loads(optimum.run("python", "-c", OPTIMUM, json.dumps(saved.job))))
