"""What the folder holds and what is refused. tests/deployment runs it in the real clients."""

import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

import quantize_tool as qt
from quantize_tool import inputs
from quantize_tool.hub.client_view import check_free_length, check_kind, client_view
from quantize_tool.hub.folder import check_request
from quantize_tool.hub.image_processor import ImageProcessor
from quantize_tool.hub.settings_files import config_files, tokenizer_files
from quantize_tool.inputs.datasets.image_files import preprocessed
from quantize_tool.targets.registry import find_target

transformers = pytest.importorskip("transformers")
from tests import hugging_face_models as tiny  # noqa: E402


def test_labels_from_the_data_and_a_multilabel_task_reach_the_config():
    model = tiny.bert("BertForSequenceClassification", num_labels=3)
    metadata = {"class_names": ["été", "<b>", "c"], "task": "multilabel"}
    config = json.loads(config_files(model, metadata)["config.json"])
    assert config["id2label"] == {"0": "été", "1": "<b>", "2": "c"}
    assert config["label2id"] == {"été": 0, "<b>": 1, "c": 2}
    assert config["problem_type"] == "multi_label_classification"


def test_a_nested_config_does_not_say_where_it_came_from():
    backbone = transformers.ResNetConfig()
    backbone.name_or_path = "/home/someone/backbone"
    config = transformers.UperNetConfig(backbone_config=backbone)
    assert b"someone" not in config_files(SimpleNamespace(config=config), {})["config.json"]


def test_a_tokenizer_is_limited_by_the_position_table_and_not_by_its_last_call():
    tokenizer = tiny.tokenizer()
    tokenizer(tiny.TEXTS, padding=True, truncation=True, max_length=4)
    sizes = {"hidden_size": 4, "num_hidden_layers": 0, "max_position_embeddings": 34}
    roberta = transformers.RobertaModel(transformers.RobertaConfig(vocab_size=11, **sizes))
    files = tokenizer_files(tokenizer, roberta)
    assert json.loads(files["tokenizer_config.json"])["model_max_length"] == 32
    core = json.loads(files["tokenizer.json"])
    assert core["truncation"] is None and core["padding"] is None


@pytest.mark.parametrize(
    ("own", "flags", "kind"),
    [
        ("SegformerImageProcessor", ((24, 40), None, None), "SegformerImageProcessor"),
        ("ViTImageProcessor", (None, (0.2,), (0.3,)), "BitImageProcessor"),
        ("ConvNextImageProcessor", ((48,), None, None), "BitImageProcessor"),
        (None, ((32,), (0.1, 0.2, 0.3), None), "BitImageProcessor"),
    ],
)
def test_the_saved_processor_prepares_images_as_the_fit_did(own, flags, kind, tmp_path):
    size = {"size": {"shortest_edge": 32}} if own == "ConvNextImageProcessor" else {}
    processor = own and getattr(transformers, own)(**size)
    loaded = inputs.loaded_from(tiny.resnet(), processor=processor)
    used = inputs.merge_preprocessing(loaded.preprocessing, *flags)
    settings = ImageProcessor.of(loaded, {"preprocessing": used.metadata()}).settings
    assert settings["image_processor_type"] == kind
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    saved = transformers.AutoImageProcessor.from_pretrained(tmp_path)
    rows, columns = np.indices((90, 120))
    image = Image.fromarray(np.stack([rows * 2, columns * 2, rows + columns], -1).astype("uint8"))
    (found,) = saved(images=image, return_tensors="pt")["pixel_values"]
    torch.testing.assert_close(found, preprocessed(image, used), atol=0.04, rtol=0)


def test_sizes_that_the_clients_would_not_keep_to():
    check_free_length({"input_ids": ["batch", "size1"]})
    with pytest.raises(qt.InputError, match="input_ids of length 16"):
        check_free_length({"input_ids": ["batch", 16]})
    processor = ImageProcessor({}, [224, 224])
    processor.check_fits(["batch", 3, "size1", "size2"])
    processor.check_fits(["batch", 3, 224, 224])
    with pytest.raises(qt.InputError, match="resize='32,32'"):
        processor.check_fits(["batch", 3, 32, 32])


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        ("WhisperModel", "a decoder that does not generate"),
        ("VisionEncoderDecoderModel", "generates from pixel_values"),
    ],
)
def test_kinds_that_the_clients_cannot_run(kind, message):
    built = getattr(transformers, kind)
    with torch.device("meta"):
        if kind == "VisionEncoderDecoderModel":
            encoder = transformers.ViTModel(transformers.ViTConfig(num_hidden_layers=0))
            model = built(encoder=encoder, decoder=tiny.bert("BertLMHeadModel", is_decoder=True))
        else:
            model = built(built.config_class())
    with pytest.raises(qt.InputError, match=message):
        check_kind(model)


def test_a_target_that_is_not_for_onnxruntime(tmp_path):
    with pytest.raises(qt.InputError, match="cannot run the target qonnx"):
        check_request(tmp_path, inputs.loaded_from(tiny.bert()), find_target("qonnx"))


@pytest.mark.slow
def test_added_inputs_change_nothing_at_their_defaults_and_others_are_refused():
    model, ids = tiny.bert(), torch.arange(10).view(2, 5)
    loaded, converted = inputs.loaded_from(model), qt.convert(model, ids, "ttq", activations="int8")
    with torch.no_grad():  # As training would, so that the float weights could not stand in.
        for parameter in converted.parameters():
            parameter.mul_(1.1)
    captured = converted.quantization.capture
    adapted = client_view(loaded, captured, {}).given_to(converted)
    defaults = {"attention_mask": torch.ones_like(ids), "token_type_ids": torch.zeros_like(ids)}
    expected = converted(ids).last_hidden_state
    torch.testing.assert_close(adapted(ids, **defaults).last_hidden_state, expected)
    for name, other in (("attention_mask", ids % 2), ("token_type_ids", ids % 2)):
        assert not adapted(ids, **defaults | {name: other}).last_hidden_state.allclose(expected)

    specs = captured.interface.inputs
    interface = replace(captured.interface, inputs=(*specs, replace(specs[0], name="position_ids")))
    with pytest.raises(qt.InputError, match=r"converted for the inputs \(input_ids, position_ids"):
        client_view(loaded, replace(captured, interface=interface), {})


def test_the_library_names_its_keyword_and_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(qt.InputError, match="`save_pretrained` cannot be used: Linear is not"):
        qt.quantize(torch.nn.Linear(4, 4), save_pretrained="web", listener=qt.Listener())
    assert not list(Path().iterdir())
