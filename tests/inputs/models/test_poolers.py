import pytest
import torch

from quantize_tool.inputs import loaded_from
from quantize_tool.support.errors import InputError

transformers = pytest.importorskip("transformers")
from tests import hugging_face_models as tiny  # noqa: E402

IDS = torch.tensor([[2, 5, 3]])


def test_a_pooler_without_weights_is_left_out(model_from):
    model = transformers.BertModel(tiny.bert().config, add_pooling_layer=False).eval()
    model.save_pretrained("bert")
    torch.save(model.state_dict(), "weights.pt")
    for loaded in (model_from("bert"), model_from("weights.pt", "hf:bert")):
        torch.testing.assert_close(dict(loaded.module(IDS)), dict(model(IDS)))


def test_a_classifier_needs_its_pooler(model_from):
    model = tiny.bert("BertForSequenceClassification")
    model.bert.pooler = None
    model.save_pretrained("bert")
    with pytest.raises(InputError, match=r"no weights that fit bert\.pooler"):
        model_from("bert")


@pytest.mark.parametrize("trained_by", ["last_hidden_state", "pooler_output"])
def test_a_pooler_is_kept_if_training_reached_it(trained_by):
    model = tiny.bert()
    model(IDS)[trained_by][..., 0].sum().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    outputs = loaded_from(model).module(IDS)
    assert ("pooler_output" in outputs) == (trained_by == "pooler_output")
    assert model.pooler is not None


def test_a_speech_encoder_without_the_vector_that_only_training_reads(model_from):
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = transformers.Wav2Vec2Config(conv_dim=[4] * 7, intermediate_size=4, **sizes)
    model, sound = transformers.Wav2Vec2Model(config).eval(), torch.randn(1, 800)
    del model.masked_spec_embed
    model.save_pretrained("speech")
    torch.testing.assert_close(model_from("speech").module(sound)[0], model(sound)[0])
