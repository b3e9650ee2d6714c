import numpy as np
import pytest
import torch
from torch import nn

import quantize_tool as qt
from quantize_tool.runtime import low_memory
from quantize_tool.runtime.reader import load_onnx
from tests.small_models import seeded

TOKENS = torch.arange(6).reshape(2, 3)


@pytest.fixture(scope="module", params=["portable", "ort"])
def exported(request, tmp_path_factory):
    network = seeded(lambda: nn.Sequential(nn.Embedding(500, 32), nn.Linear(32, 8)))
    model = qt.convert(network.eval(), (TOKENS,), "twn", quantize_all=True)
    path = tmp_path_factory.mktemp("low_memory") / "model.onnx"
    qt.export(model, (TOKENS,), path, target=request.param)
    return path


@pytest.mark.parametrize(("most", "folds"), [(32 * 8, True), (32 * 8 - 1, False)])
def test_only_weights_that_get_unpacked_count(exported, monkeypatch, most, folds):
    monkeypatch.setattr(low_memory, "MOST_WEIGHTS_TO_FOLD", most)
    assert low_memory.can_fold(load_onnx(exported)) is folds


def test_unpacking_late_gives_the_same_outputs(exported):
    early, late = (
        low_memory.low_memory_session(exported, exported.parent, fold=f) for f in (True, False)
    )
    feed = {early.get_inputs()[0].name: TOKENS.numpy()}
    np.testing.assert_allclose(late.run(None, feed)[0], early.run(None, feed)[0], atol=1e-5)
