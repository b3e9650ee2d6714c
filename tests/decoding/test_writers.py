from dataclasses import replace

import numpy as np
import pytest
import torch

import quantize_tool as qt
from quantize_tool.decoding.writers import writer_in
from quantize_tool.inputs.examples.example import Example
from quantize_tool.inputs.models.hugging_face import load_hugging_face

TEXTS = ["a very good film .", "the cat", "the dog likes a bad cat and not a film ? " * 3]


@pytest.mark.parametrize(
    ("kind", "rules"),
    [
        ("Gemma3ForCausalLM", {"repetition_penalty": 1.3}),
        ("GPT2LMHeadModel", {"no_repeat_ngram_size": 2}),
        ("T5ForConditionalGeneration", {"forced_bos_token_id": 7, "min_length": 6}),
        ("MarianMTModel", {"forced_eos_token_id": None, "suppress_tokens": [5, 6]}),
    ],
)
def test_a_padded_batch_gets_what_transformers_writes_for_each_text_alone(loading, kind, rules):
    module, writer = loading(kind, **{"num_layers": 2} if "T5" in kind else {})
    module.generation_config.update(**rules)
    pieces = [writer.pieces(Example(text))[0] for text in TEXTS]
    answers = replace(writer, max_new_tokens=14).write_all(writer.float_engine(module), pieces)
    for piece, answer in zip(pieces, answers, strict=True):
        (expected,) = module.generate(torch.tensor([piece]), max_new_tokens=14, use_cache=True)
        assert answer.tokens == expected.tolist()
        assert answer.is_finished == (answer.tokens[-1] == 1)


@pytest.mark.parametrize("language", [None, "english", "<|de|>"])
def test_whisper_names_the_language_as_transformers_does(loading, language):
    module, writer = loading("WhisperForConditionalGeneration")
    module.generation_config.language = language
    clip = torch.randn(9000, generator=torch.Generator().manual_seed(0)) / 5
    (answer,) = replace(writer, max_new_tokens=10).write(writer.float_engine(module), [clip])
    features = writer.batch([clip], [answer.tokens]).kwargs["input_features"]
    options = {"task": "transcribe", "return_dict_in_generate": True, "use_cache": True}
    assert answer.tokens == module.generate(features, max_new_tokens=10, **options)[0][0].tolist()


def test_a_long_text_is_split_between_sentences_and_each_part_has_the_prefix(loading):
    _, writer = loading("T5ForConditionalGeneration")
    writer = replace(writer, prompt="not ", max_length=12)
    parts = writer.pieces(Example("the cat sees a dog . " * 3 + "good " * 14 + "film"))
    texts = [writer.tokenizer.decode(part, skip_special_tokens=True) for part in parts]
    assert texts[:3] == ["not the cat sees a dog ."] * 3
    assert " ".join(text.removeprefix("not ") for text in texts[3:]) == "good " * 14 + "film"
    assert max(map(len, parts)) <= 12
    with pytest.raises(qt.InputError, match="leaves no room"):
        replace(writer, max_length=2).pieces(Example("cat"))


def test_a_long_recording_is_split_in_its_pauses_and_loses_nothing(loading, tmp_path):
    soundfile = pytest.importorskip("soundfile")
    _, writer = loading("WhisperForConditionalGeneration")
    sound = np.sin(np.arange(36_000, dtype=np.float32)) / 2
    sound[12_800:14_400] = 0
    soundfile.write(tmp_path / "long.wav", sound, 16_000, subtype="FLOAT")
    pieces = writer.pieces(Example(tmp_path / "long.wav"))
    assert len(pieces[0]) == 13_600 and max(map(len, pieces)) <= 16_000
    assert np.array_equal(torch.cat(pieces), sound)


def test_a_chat_needs_a_template_and_a_folder_needs_its_files(loading, tmp_path):
    _, writer = loading("GPT2LMHeadModel")
    with pytest.raises(qt.InputError, match=r"Line 3 is a chat, but .* no chat template"):
        writer.pieces(Example(({"role": "user", "content": "cat"},), place="Line 3"))
    with pytest.raises(qt.InputError, match="holds neither"):
        qt.generate(tmp_path, "cat")
    with pytest.raises(qt.InputError, match="has no config"):
        writer_in(tmp_path / "missing")


def test_a_translator_of_many_languages_must_be_told_which_to_write(loading):
    module, writer = loading("MarianMTModel", decoder_start_token_id=1)
    writer.check_languages()
    writer.tokenizer.src_lang = "en"
    with pytest.raises(qt.InputError, match="many languages, and none is chosen"):
        writer.check_languages()
    module.generation_config.forced_bos_token_id = 7
    writer.check_languages()


def test_an_architecture_alone_has_its_rules_for_generating(loading, tmp_path):
    loading("WhisperForConditionalGeneration")
    found = load_hugging_face(str(tmp_path), {}, pretrained=False, trust=False, notify=print)
    assert found.module.generation_config.is_multilingual
