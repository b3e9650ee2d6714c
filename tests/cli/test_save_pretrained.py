from pathlib import Path

import pytest

import quantize_tool as qt

transformers = pytest.importorskip("transformers")
from tests import hugging_face_models as tiny  # noqa: E402

pytestmark = pytest.mark.slow


def files_of(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


def test_a_sentence_encoder_from_convert_and_then_from_its_checkpoint(command, folder):
    tiny.save_sentence_encoder(folder / "encoder", type_vocab_size=1)
    Path("texts.txt").write_text("\n".join(tiny.TEXTS))
    line = "convert encoder --data texts.txt --plain-rounding -o small.onnx"
    outcome = command(f"{line} --save-pretrained site/model --json").json
    assert outcome["files"]["pretrained"] == "site/model"
    assert "sentence_head.layers.0.linear" in [layer["name"] for layer in outcome["layers"]]
    written = files_of("site")
    assert not [file for file, content in written.items() if bytes(folder) in content]
    assert written[Path("site/model/onnx/model.onnx")] == Path("small.onnx").read_bytes()
    tokenizer = transformers.AutoTokenizer.from_pretrained("site/model")
    feed = tokenizer("cat " * 50, truncation=True, return_token_type_ids=False, return_tensors="np")
    names = ["last_hidden_state", "sentence_embedding"]
    states, embedding = qt.open_session("small.onnx").run(names, dict(feed))
    assert states.shape == (1, 24, 16) and embedding.shape == (1, 12)

    Path("site/model/config.json").unlink()
    assert command("export small.safetensors --save-pretrained site/model").status == 0
    again = files_of("site")
    assert again.keys() == written.keys()
    assert again[Path("site/model/config.json")] == written[Path("site/model/config.json")]


def test_the_models_own_folder_is_left_as_it_is(command):
    tiny.bert().save_pretrained("bert")
    before = files_of("bert")
    outcome = command(
        "convert bert --plain-rounding -o bert/model.onnx --save-pretrained bert --json"
    ).json
    assert (
        outcome["files"]["pretrained"] == "bert.2"
        and "The new folder is bert.2." in outcome["notes"][-1]
    )
    assert before.items() <= files_of("bert").items()
    assert command("validate bert/model.onnx").status == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("model.pt --save-pretrained web", "Sequential is not a Hugging Face model"),
        ("bert --save-pretrained model.pt/web", "model.pt is no folder"),
        ("bert --save-pretrained x.onnx -o x.onnx", "Choose another name with -o"),
        ("mamba --save-pretrained web", "MambaForCausalLM cannot be exported with a cache"),
    ],
)
def test_refusals_come_before_any_fitting_and_leave_nothing(
    command, folder, monkeypatch, arguments, message
):
    tiny.bert().save_pretrained("bert")
    config = transformers.MambaConfig(vocab_size=8, hidden_size=4, num_hidden_layers=1)
    transformers.MambaForCausalLM(config).save_pretrained("mamba")
    monkeypatch.setattr("quantize_tool.api.quantize.fit", lambda *_: pytest.fail("It fitted."))
    before = files_of(folder), set(folder.iterdir())
    ran = command(f"convert {arguments}")
    assert ran.status == 2 and message in " ".join(ran.err.split())
    assert (files_of(folder), set(folder.iterdir())) == before
