"""timm, torchvision and transformers, with tiny random models and no network."""

import json
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch

from quantize_tool.inputs import load_data, options_for
from quantize_tool.support.errors import InputError

timm = pytest.importorskip("timm")
torchvision = pytest.importorskip("torchvision")
transformers = pytest.importorskip("transformers")


def test_timm_as_the_definition(model_from):
    model = timm.create_model("test_resnet", num_classes=3, in_chans=1).eval()
    torch.save(model.state_dict(), "m.pt")
    loaded = model_from("m.pt", "timm:test_resnet", num_classes=3, in_chans=1)
    (x,) = loaded.example.args
    assert x.shape[1:] == (1, *loaded.preprocessing.size) and len(loaded.preprocessing.mean) == 1
    assert torch.equal(loaded.module(x), model(x))
    assert loaded.stem == "m" and loaded.class_names is None


def test_torchvision_as_the_model(model_from):
    loaded = model_from("torchvision:squeezenet1_1", weights=None, num_classes=3)
    assert loaded.stem == "squeezenet1_1" and loaded.module.num_classes == 3
    assert json.loads(json.dumps(loaded.preprocessing.metadata())) == {
        **{"size": [224, 224], "mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]},
        **{"channels": 3, "crop_ratio": 0.875, "interpolation": "bilinear"},
    }


@pytest.mark.parametrize("library", ["timm", "torchvision"])
def test_a_misspelt_name_or_a_missing_library(model_from, monkeypatch, library):
    with pytest.raises(InputError, match="Similar names: resnet18"):
        model_from(f"{library}:resnet-18")
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(InputError, match=f"pip install {library}"):
        model_from(f"{library}:resnet18")


@pytest.fixture
def text_model():
    config = transformers.GPT2Config(
        vocab_size=7, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    config.id2label, config.pad_token_id = {0: "bad", 1: "good"}, 0
    model = transformers.GPT2ForSequenceClassification(config).eval()
    model.save_pretrained("tiny.v1")
    return model


def edit_config(**fields):
    file = Path("tiny.v1/config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))


def test_a_hugging_face_folder(model_from, text_model, tokenizer, capfd):
    assert model_from("tiny.v1").tokenizer is None
    tokenizer.save_pretrained("tiny.v1")
    capfd.readouterr()
    loaded = model_from("tiny.v1")
    assert capfd.readouterr() == ("", "")
    output = loaded.module(**loaded.example.kwargs)
    assert list(output) == ["logits"]
    assert torch.equal(output.logits, text_model(**loaded.example.kwargs).logits)
    assert (loaded.stem, loaded.class_names) == ("tiny.v1", ["bad", "good"])
    assert loaded.tokenizer("good film")["input_ids"] == [2, 4]
    assert Path("tiny.v1/model.safetensors") in loaded.files


def test_hugging_face_as_the_definition(model_from, text_model):
    torch.save(text_model.state_dict(), "m.pt")
    assert torch.equal(
        model_from("m.pt", "hf:tiny.v1").module.score.weight, text_model.score.weight
    )
    with pytest.raises(InputError, match="no field n_layerz"):
        model_from("m.pt", "hf:tiny.v1", n_layerz=2)


def test_a_head_is_never_left_random(model_from, text_model):
    with pytest.raises(InputError, match=r"no weights that fit score\.weight"):
        model_from("tiny.v1", num_labels=5)
    weights = {key: value for key, value in text_model.state_dict().items() if "score" not in key}
    safetensors.torch.save_file(weights, "tiny.v1/model.safetensors", {"format": "pt"})
    with pytest.raises(InputError, match=r"no weights that fit score\.weight"):
        model_from("tiny.v1")


def test_a_folder_cannot_run_its_own_code(model_from, text_model):
    Path("tiny.v1/custom.py").write_text("open('ran', 'w')")
    edit_config(model_type="custom", auto_map={"AutoConfig": "custom.Config"})
    with pytest.raises(InputError, match="--trust"):
        model_from("tiny.v1")
    assert not Path("ran").exists()


def test_a_config_cannot_name_a_kernel_to_download(model_from, text_model, monkeypatch):
    monkeypatch.setattr(transformers.AutoConfig, "from_pretrained", None)  # Never get that far.
    edit_config(_attn_implementation_internal="owner/kernel")
    with pytest.raises(InputError, match="--trust"):
        model_from("tiny.v1")


@pytest.mark.parametrize("pad_token", [None, "[PAD]"])
def test_padding_uses_the_token_that_the_config_names(model_from, text_model, tokenizer, pad_token):
    tokenizer.pad_token, tokenizer.eos_token = pad_token, "[UNK]"
    tokenizer.save_pretrained("tiny.v1")
    edit_config(pad_token_id=6)
    loaded = model_from("tiny.v1")
    padded = loaded.tokenizer(["bad", "very good film"], padding=True, return_tensors="pt")
    alone = loaded.module(torch.tensor([[3]])).logits
    torch.testing.assert_close(loaded.module(**padded).logits[:1], alone)


@pytest.mark.parametrize("head", ["BartForConditionalGeneration", "BartForSequenceClassification"])
def test_a_decoder_gets_what_it_would_make_itself(model_from, tokenizer, head):
    sizes = {"layers": 1, "attention_heads": 1, "ffn_dim": 4}
    sizes = {
        f"{half}_{key}": size for key, size in sizes.items() for half in ("encoder", "decoder")
    }
    config = transformers.BartConfig(vocab_size=7, d_model=4, init_std=1.0, **sizes)
    getattr(transformers, head)(config).save_pretrained("bart")
    tokenizer.save_pretrained("bart")
    Path("d.txt").write_text("very bad good\n")
    loaded = model_from("bart")
    rows = load_data("d.txt", options_for(loaded), trust=False, notify=print).data
    assert rows.take([0]).kwargs["decoder_input_ids"].tolist() == [[2, 5, 3]]
    for given in (rows.take([0]).kwargs, loaded.example.kwargs):
        assert torch.equal(loaded.module(**given).logits, loaded.module(given["input_ids"]).logits)


@pytest.mark.parametrize(
    ("fields", "task"),
    [
        ({}, "classes"),
        ({"problem_type": "multi_label_classification"}, "multilabel"),
        ({"problem_type": "regression"}, "regression"),
        ({"architectures": ["GPT2LMHeadModel"]}, "language-model"),
        ({"architectures": ["GPT2Model"]}, None),
    ],
)
def test_the_task_that_a_config_states(model_from, text_model, fields, task):
    edit_config(**fields)
    assert model_from("tiny.v1").task_hint == task


@pytest.mark.parametrize("form", ["plain", "prefixed", "safetensors"])
def test_a_model_that_needs_the_versions_of_its_layers(model_from, form):
    model = torchvision.models.mnasnet0_5(num_classes=2)
    if form == "safetensors":
        safetensors.torch.save_file(model.state_dict(), "m.pt")
    else:
        saved = torch.nn.DataParallel(model) if form == "prefixed" else model
        torch.save({"state_dict": saved.state_dict()}, "m.pt")
    loaded = model_from("m.pt", "torchvision:mnasnet0_5", num_classes=2)
    torch.testing.assert_close(loaded.module.state_dict(), model.state_dict())
