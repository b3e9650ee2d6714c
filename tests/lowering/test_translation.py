import pytest
import torch
from torch import nn

import quantize_tool as qt
from quantize_tool.job import job
from quantize_tool.lowering.translation import Translator
from quantize_tool.outputs.exporting import write_draft
from quantize_tool.targets.registry import find_target
from quantize_tool.targets.target import Draft
from tests.small_models import images, seeded


@pytest.fixture
def translations(monkeypatch):
    """Grows by one with each call of the PyTorch exporter."""
    calls, export = [], torch.onnx.export
    monkeypatch.setattr(torch.onnx, "export", lambda *a, **k: calls.append(1) or export(*a, **k))
    return calls


@pytest.mark.slow
def test_a_size_search_translates_the_quantized_and_the_float_graph_once_each(
    translations, tmp_path, monkeypatch
):
    trials, trial_size = [], job.trial_size
    monkeypatch.setattr(job, "trial_size", lambda *a: trials.append(1) or trial_size(*a))
    model = seeded(lambda: nn.Sequential(nn.Linear(96, 96), nn.LayerNorm(96), nn.Linear(96, 96)))
    qt.quantize(model, torch.randn(64, 96), max_size="6x", epochs=0, output=tmp_path / "m.onnx")
    assert len(trials) > 1 and len(translations) == 2


def converted(scheme, seed, stride=1):
    """With float weights that the optimiser folds, and a quantizer that is no layer's own."""
    torch.manual_seed(seed)
    first, norm, last = nn.Conv2d(2, 4, 1), nn.BatchNorm2d(4), nn.Conv2d(4, 4, 2, stride)
    nn.init.normal_(norm.weight)
    layers = nn.Sequential(first, norm, nn.Tanh(), nn.ConvTranspose2d(4, 4, 2), last).eval()
    keep = ["0=float"]
    return qt.convert(layers, (images(),), scheme, activations="int8", keep=keep, quantize_all=True)


@pytest.mark.slow
def test_swapped_weights_give_the_file_of_a_new_translation(translations, tmp_path):
    def exported(model, translator):
        draft = Draft(tmp_path / "m.onnx", translator=translator)
        write_draft(model, (images(),), find_target(), draft)
        return draft.path.read_bytes()

    shared, other = Translator(), converted("int4", 1)
    first, swapped = exported(converted("twn", 0), shared), exported(other, shared)
    assert len(translations) == 1
    assert first != swapped == exported(other, Translator())
    exported(converted("twn", 0, stride=2), shared)
    assert len(translations) == 3
