import pytest
import torch

from quantize_tool.capture.interface import InputSpec, ModelInterface
from quantize_tool.fitting.own_text import can_write_own_text, own_text
from quantize_tool.run.run import Run

pytest.importorskip("transformers")
from tests import generating_models as tiny


def test_the_text_is_as_likely_as_the_model_expects_its_own_to_be():
    model, ids = tiny.model("GPT2LMHeadModel"), torch.ones(2, 4, dtype=torch.int32)
    model.generation_config.update(do_sample=True, top_k=2, temperature=0.1)
    specs = (InputSpec.of("input_ids", ids, (0, 1)),)
    interface = ModelInterface(None, specs, (), {}, {}, (), ())
    assert can_write_own_text(model, interface)
    assert not can_write_own_text(tiny.model("MarianMTModel"), interface)
    (tokens,) = own_text(model, interface, Run()).values()
    assert (tokens.shape, tokens.dtype) == ((256, 48), torch.int32)
    expected = torch.distributions.Categorical(logits=model(tokens).logits[:, 1:-1].detach())
    surprise = -expected.log_prob(tokens[:, 2:]).mean()
    assert float(surprise) == pytest.approx(float(expected.entropy().mean()), rel=0.05)
