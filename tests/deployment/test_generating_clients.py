"""The folders of models that generate, in Optimum and in transformers.js."""

from pathlib import Path

import numpy as np
import pytest
import soundfile
import transformers

import quantize_tool as qt
from benchmarks.generation import clients
from tests import generating_models as tiny

pytestmark = pytest.mark.deployment
KINDS = {
    "LlamaForCausalLM": "language-model",
    "T5ForConditionalGeneration": "translation",
    "WhisperForConditionalGeneration": "transcription",
    "Wav2Vec2ForCTC": "letters",
}


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    """Each folder with its prompts, and what plain onnxruntime answers."""
    root, found = tmp_path_factory.mktemp("generating"), []
    recordings = [str(root / f"{number}.wav") for number in range(2)]
    for number, path in enumerate(recordings, 1):
        soundfile.write(path, 0.5 * np.sin(np.arange(6000 * number) ** 1.2 * 0.02), 16000)
    for kind, task in KINDS.items():
        (source := root / kind).mkdir()
        model = getattr(transformers, kind).from_pretrained(tiny.save(kind, source))
        if task == "transcription":  # transformers.js has to be told the language.
            model.generation_config.lang_to_id.pop("<|de|>")
        converted = qt.convert(model, tiny.example(kind), "int4")
        qt.save_pretrained(converted, model, root / task)
        prompts = tiny.TEXTS if task in clients.TEXTS else recordings
        found.append(clients.Case(str(root / task), task, prompts, 12))
    expected = list(map(clients.in_onnxruntime, found))
    assert all(any(texts) for texts in expected)
    return found, expected


def test_transformers_js_in_chromium(cases):
    assert clients.in_chromium(cases[0]) == cases[1]


def test_optimum(cases, optimum):
    assert clients.in_optimum(optimum.scripts / "python", cases[0]) == cases[1]


def test_the_oldest_onnxruntime_opens_them(cases, environment):
    environment.install("--no-deps", "onnxruntime==1.20.1", "numpy")
    files = [file for case in cases[0] for file in Path(case.folder).glob("onnx/*.onnx")]
    program = "import sys, onnxruntime as o; print(len([*map(o.InferenceSession, sys.argv[1:])]))"
    assert int(environment.run("python", "-c", program, *files)) == 6
