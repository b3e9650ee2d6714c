"""Against the library's own `encode` and `predict`."""

import json
from pathlib import Path

import pytest
import torch

import quantize_tool as qt
from quantize_tool import inputs
from quantize_tool.hub import folder as hub_folder
from quantize_tool.hub import sentence_embedding
from quantize_tool.hub import settings_files as pretrained_files
from quantize_tool.job.opening import open_job
from quantize_tool.job.sources import Sources
from quantize_tool.support.errors import InputError

library = pytest.importorskip("sentence_transformers")
from sentence_transformers.sentence_transformer import modules  # noqa: E402

from tests import hugging_face_models as tiny  # noqa: E402

PROMPT = {"prompts": {"query": "a cat ", "document": "film "}, "default_prompt_name": "query"}
POOLINGS = ("weightedmean", "cls", "max", "mean", "mean_sqrt_len_tokens", "lasttoken")
PAIRS = list(zip(tiny.TEXTS, reversed(tiny.TEXTS), strict=True))


def encoder(*steps, transformer=None, **settings):
    tiny.bert().save_pretrained("base")
    tiny.tokenizer().save_pretrained("base")
    steps = modules.Transformer("base", **transformer or {}), *(steps or [modules.Pooling(16)])
    return library.SentenceTransformer(modules=list(steps), device="cpu", **settings)


def cross_encoder(**settings):
    tiny.bert("BertForSequenceClassification", num_labels=1).save_pretrained("base")
    tiny.tokenizer().save_pretrained("base")
    return library.CrossEncoder("base", device="cpu", **settings)


def norm():
    layer = modules.LayerNorm(16)
    torch.nn.init.normal_(layer.norm.weight)
    return layer


def both_ways(model, model_from):
    model.save("saved", create_model_card=False)
    return model_from("saved"), inputs.loaded_from(model)


def outputs_on(loaded, data):
    """Of the model to convert, and of the one that its checkpoint would be opened with."""
    read = inputs.load_data(data, inputs.options_for(loaded), trust=False, notify=print)
    feed = read.data.take(range(len(tiny.TEXTS))).kwargs
    extended, metadata = sentence_embedding.with_own_output(loaded, None, takes_tokens=True)
    state, metadata = extended.module.state_dict(), json.loads(json.dumps(metadata))
    reopened = sentence_embedding.as_saved(loaded.module, metadata, state)
    reopened.load_state_dict(state)
    return extended.module(**feed), reopened(**feed)


def saved_for_clients(loaded):
    """What --save-pretrained writes, with float weights in place of the ONNX file."""
    loaded.module.save_pretrained("site")
    files = pretrained_files.config_files(loaded.module, {})
    files |= hub_folder._reader_files(loaded, None, print)
    files |= hub_folder._sentence_files(loaded, {}, print) if loaded.sentence_head else {}
    for name, content in files.items():
        Path("site", name).parent.mkdir(exist_ok=True)
        Path("site", name).write_bytes(content)
    return "site"


ENCODERS = {
    "prompt": lambda: encoder(**PROMPT),
    "prompt left out": lambda: encoder(modules.Pooling(16, POOLINGS, False), **PROMPT),
    "left padding": lambda: encoder(
        modules.Pooling(16, POOLINGS, False),
        transformer={"processor_kwargs": {"padding_side": "left"}},
        **PROMPT,
    ),
    "layers and truncate_dim": lambda: encoder(
        modules.Pooling(16),
        norm(),
        modules.Dropout(),
        modules.Dense(16, 12, activation_function=torch.nn.GELU()),
        modules.Normalize(),
        truncate_dim=5,
    ),
    "length of a call": lambda: encoder(
        transformer={"max_seq_length": 9, "processing_kwargs": {"text": {"max_length": 5}}}
    ),
}


@pytest.mark.parametrize("name", ENCODERS)
def test_an_encoder_gives_what_encode_gives(name, model_from):
    model = ENCODERS[name]()
    Path("texts.txt").write_text("\n".join(tiny.TEXTS))
    wanted = model.encode(tiny.TEXTS, convert_to_tensor=True)
    for loaded in both_ways(model, model_from):
        for outputs in outputs_on(loaded, "texts.txt"):
            assert list(outputs) == ["last_hidden_state", "sentence_embedding"]
            torch.testing.assert_close(outputs["sentence_embedding"], wanted)
        client = library.SentenceTransformer(saved_for_clients(loaded), device="cpu")
        torch.testing.assert_close(client.encode(tiny.TEXTS, convert_to_tensor=True), wanted)


@pytest.mark.parametrize(
    "settings",
    [{}, {"activation_fn": torch.nn.Identity()}, {"activation_fn": torch.nn.Tanh(), **PROMPT}],
)
def test_a_cross_encoder_gives_what_predict_gives(settings, model_from):
    model = cross_encoder(max_length=12, **settings)
    Path("pairs.csv").write_text("\n".join(["sentence1,sentence2", *map(",".join, PAIRS)]))
    wanted = model.predict(PAIRS, convert_to_tensor=True)
    for loaded in both_ways(model, model_from):
        for outputs in outputs_on(loaded, "pairs.csv"):
            torch.testing.assert_close(outputs.get("scores", outputs["logits"][:, 0]), wanted)
        client = library.CrossEncoder(saved_for_clients(loaded), device="cpu")
        torch.testing.assert_close(client.predict(PAIRS, convert_to_tensor=True), wanted)


def dense(**options):
    return encoder(modules.Pooling(16), modules.Dense(16, 16, **options))


REFUSED = {
    "module_input_name": lambda: dense(module_input_name="token_embeddings"),
    "use_residual": lambda: dense(use_residual=True),
    "activation_function": lambda: dense(activation_function=torch.nn.ELU()),
    "CNN": lambda: encoder(modules.CNN(16, 4), modules.Pooling(12)),
    "add_special_tokens": lambda: encoder(
        transformer={"processing_kwargs": {"text": {"add_special_tokens": False}}}
    ),
    "activation_fn": lambda: cross_encoder(activation_fn=torch.nn.Softplus()),
    "StaticEmbedding": lambda: library.SentenceTransformer(
        modules=[modules.StaticEmbedding(tiny.tokenizer(), embedding_dim=4)], device="cpu"
    ),
}


@pytest.mark.parametrize("setting", REFUSED)
def test_what_we_do_not_follow_is_refused_by_name(setting, model_from):
    model = REFUSED[setting]()
    model.save("saved", create_model_card=False)
    for load in (lambda: model_from("saved"), lambda: inputs.loaded_from(model)):
        with pytest.raises(InputError, match=f"sentence-transformers setting .*{setting}"):
            load()


def test_a_refused_model_is_still_the_architecture_of_its_checkpoint():
    REFUSED["use_residual"]().save("saved", create_model_card=False)
    built = inputs.build_architecture(inputs.ModelSource("saved"), trust=False, notify=print)
    assert built.module.pooler is not None and built.sentence_head is None


def test_a_job_gives_the_embedding_without_being_told_the_task():
    sources, listener = Sources(encoder()), qt.Listener()
    job = open_job(sources, sources.load_model(listener), listener, trainable=False)
    assert list(job.interface.output_names) == ["last_hidden_state", "sentence_embedding"]
    assert job.task.output == "sentence_embedding" and "pooler.dense" not in job.sites
