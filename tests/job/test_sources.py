import pytest
from torch import nn

from quantize_tool.inputs import LoadedModel
from quantize_tool.job.sources import Sources
from quantize_tool.support.errors import InputError


def test_the_sample_rate_is_given_or_else_the_models_own():
    loaded = LoadedModel(nn.Conv1d(1, 2, 3))
    assert Sources("model.pt").sample_rate_for(loaded) is None
    loaded.module.sample_rate = 8000
    assert Sources("model.pt").sample_rate_for(loaded) == 8000
    assert Sources("model.pt", sample_rate=16000).sample_rate_for(loaded) == 16000
    with pytest.raises(InputError, match=r"--sample-rate 16\. Give the samples of a second"):
        Sources("model.pt", sample_rate=16)
