"""One command from a model that generates to its folder, and from there to a text."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

import quantize_tool as qt
from quantize_tool.support.errors import ValidationError

transformers = pytest.importorskip("transformers")
soundfile = pytest.importorskip("soundfile")
from tests import generating_models as tiny  # noqa: E402

pytestmark = pytest.mark.slow
RANDOM = np.random.default_rng(0)


def sentences(count, most=12):
    lengths = RANDOM.integers(3, most, count)
    return [" ".join(RANDOM.choice(tiny.WORDS[2:], length)) for length in lengths]


def record(folder, seconds):
    Path(folder).mkdir()
    for number, length in enumerate(seconds):
        pitch = np.arange(int(8000 * length)) * (0.05 + 0.1 * number)
        soundfile.write(f"{folder}/{number}.wav", 0.5 * np.sin(pitch + np.sin(pitch / 40)), 8000)


def measures(outcome):
    return {figure["measure"]: figure for figure in outcome["quality"]["measures"]}


def files_of(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


def test_a_chat_model_to_a_size(command, folder, monkeypatch):
    tiny.save("LlamaForCausalLM", folder / "llama", num_hidden_layers=1)
    questions = [[{"role": "user", "content": f"<b> {text}"}] for text in sentences(40)]
    Path("chats.jsonl").write_text("\n".join(json.dumps({"messages": m}) for m in questions))
    Path("texts.txt").write_text("\n".join([*sentences(12), " ".join(sentences(40))]))
    line = "convert llama --data chats.jsonl --eval-data texts.txt --save-pretrained chat -o m.onnx"
    outcome = command(f"{line} --max-size 36kB --epochs 0 --json").json
    saved = Path("chat/onnx/model.onnx")
    assert saved.read_bytes() == Path("m.onnx").read_bytes()
    assert outcome["quantized_bytes"] == saved.stat().st_size <= 36_000
    assert any("1 texts are longer than 160 tokens" in note for note in outcome["notes"])
    assert outcome["token_ms"]["quantized"] > 0
    found = measures(outcome)
    assert 0 < found["KL divergence"]["quantized"] < 0.5
    assert {"perplexity", "answers that neither loop nor are empty"} < found.keys()
    streams = [x for x in onnx.load(saved).graph.initializer if x.data_type == x.UINT8]
    assert len({x.raw_data for x in streams}) == len(streams)
    assert json.loads(Path("chat/generation_config.json").read_text())["use_cache"] is True
    assert command("validate m.onnx").status == 0

    tokenizer = transformers.AutoTokenizer.from_pretrained("chat")
    model = qt.load("m.safetensors", tiny.model("LlamaForCausalLM", num_hidden_layers=1))
    asked = [{"role": "user", "content": "cat"}]
    ids = tokenizer.apply_chat_template(asked, add_generation_prompt=True, return_tensors="pt")
    ids, start = ids["input_ids"], ids["input_ids"].shape[1]
    while ids.shape[1] < start + 4 and ids[0, -1] != 1:
        logits = model(input_ids=ids, attention_mask=torch.ones_like(ids)).logits
        ids = torch.cat([ids, logits[:, -1:].argmax(2)], 1)
    ran = command("generate chat cat --max-tokens 4")
    assert ran.out.strip() == tokenizer.decode(ids[0, start:], skip_special_tokens=True) != ""
    assert ("stopped after 4 tokens" in ran.err) == (ids[0, -1] != 1)
    with pytest.raises(qt.InputError, match="no room in the model's context of 160"):
        qt.generate("chat", "cat " * 200)

    assert not any("A browser" in note for note in outcome["notes"])
    monkeypatch.setattr("quantize_tool.runtime.low_memory.MOST_CODED_WEIGHTS_IN_A_BROWSER", 1000)
    ran = command("export m.safetensors --save-pretrained large -o large.onnx")
    assert "A browser will probably not open" in " ".join((ran.out + ran.err).split())

    def fail(*_):
        raise ValidationError("It is wrong.")

    before = files_of("chat")
    monkeypatch.setattr("quantize_tool.hub.generating.files.GeneratingFiles._check_steps", fail)
    assert command("export m.safetensors --save-pretrained chat -o again.onnx").status == 1
    assert files_of("chat") == before


def test_a_translator_within_one_size_for_both_files(command, folder):
    tiny.save("T5ForConditionalGeneration", folder / "t5", num_decoder_layers=1)
    pairs = zip(sentences(60), sentences(60), strict=True)
    Path("pairs.csv").write_text("source,target\n" + "\n".join(map(",".join, pairs)))
    Path("sources.txt").write_text("\n".join(sentences(30)))
    line = "convert t5 --data pairs.csv --eval-data sources.txt --save-pretrained web -o m.onnx"
    outcome = command(f"{line} --max-size 48kB --epochs 0 --json").json
    sizes = {file.name: file.stat().st_size for file in Path("web/onnx").iterdir()}
    assert sizes.keys() == {"encoder_model.onnx", "decoder_model_merged.onnx"}
    assert 45_000 < outcome["quantized_bytes"] == sum(sizes.values()) <= 48_000
    assert outcome["task"] == "translation"
    assert any("auto. Runtimes may then word" in note for note in outcome["notes"])
    assert outcome["quality"]["measure"] == "chrF against float's text"
    assert outcome["quality"]["rows"] == 30
    assert set(command("generate web cat").out.split()) <= set(tiny.WORDS)


def test_a_transcriber_that_has_collapsed_is_broken(command, folder):
    tiny.save("WhisperForConditionalGeneration", folder / "whisper", decoder_layers=1)
    record("speech", [0.5] * 9 + [2.3])
    line = "convert whisper --eval-data speech --scheme binary --plain-rounding -o m.onnx --json"
    outcome = command(line).json
    assert any("1 recordings are over 1 s, and are split" in note for note in outcome["notes"])
    assert outcome["quality"]["measure"] == "word error rate against float's text"
    assert (outcome["verdict"], outcome["quality"]["rows"]) == ("broken", 10)
    assert ".wav" in Path("m.rows.html").read_text()


def test_a_ctc_model_takes_any_length(command, folder):
    tiny.save("Wav2Vec2ForCTC", (folder / "ctc").mkdir() or folder / "ctc")
    record("speech", [0.4, 0.7, 7])
    for number in range(3):
        Path(f"speech/{number}.txt").write_text("ab c")
    line = "convert ctc --eval-data speech --scheme int8 --plain-rounding --save-pretrained web"
    outcome = command(f"{line} -o m.onnx --json").json
    assert (outcome["task"], outcome["quality"]["measure"]) == ("transcription", "word error rate")
    assert json.loads(Path("web/tokenizer.json").read_text())["decoder"]["type"] == "CTC"
    short, long = (qt.generate("web", f"speech/{number}.wav") for number in (0, 2))
    assert 0 < len(short) < len(long)
    assert "takes a recording" in command("generate web hello").err
